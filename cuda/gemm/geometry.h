// The tile sizes of each architecture's GEMM. module.cc exports them to Python, which sizes the
// kernels' buffers and chooses the split-K factor.
#pragma once

namespace jax_ops::gemm {

struct Sm90Geometry {
  // A thread block computes kTileM x kTileN outputs, and a pipeline stage holds kTileK of K.
  static constexpr int kTileM = 128, kTileN = 256, kTileK = 64;
  // The blocks of a cluster compute adjacent tiles.
  static constexpr int kClusterSize = 2;
};

}  // namespace jax_ops::gemm
