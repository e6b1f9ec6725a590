// The tile sizes of each architecture's GEMM. module.cc exports them to Python, which sizes the
// kernels' buffers and chooses the split-K factor.
#pragma once

namespace jax_ops::gemm {

// A thread block computes kTileM x kTileN outputs, and a pipeline stage holds kTileK of K. Each of
// the block's warps has kWarpM x kWarpN of the outputs. The blocks of a cluster compute adjacent
// tiles.
struct Sm80Geometry {
  static constexpr int kTileM = 128, kTileN = 256, kTileK = 32;
  static constexpr int kWarpM = 64, kWarpN = 64;
  static constexpr int kClusterSize = 1;
};

struct Sm90Geometry {
  static constexpr int kTileM = 128, kTileN = 256, kTileK = 64;
  static constexpr int kWarpM = 16, kWarpN = 256;
  static constexpr int kClusterSize = 2;
};

}  // namespace jax_ops::gemm
