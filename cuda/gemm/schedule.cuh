// The sizes of a GEMM, and the persistent tile scheduler that shares its tiles among thread blocks.
//
// In this folder M, N and K are the dimensions of  C[m, n] = sum_k A[m, k] * B[n, k].
#pragma once

#include <algorithm>
#include <stdexcept>

#include "gemm/intrinsics.cuh"
#include "loop/work.h"

namespace jax_ops::gemm {

enum Dimension { kM, kN, kK };

struct Shape {
  int m, n, k;
  // One dimension ends early, at a size that only the device knows. This is how the linear head
  // skips masked rows without a round trip to the host.
  Dimension dynamic_dimension;
  const int32_t* dynamic_size;
  // The split-K factor. Each split sums its own range of K, and leaves a partial result.
  int k_splits = 1;
  // If not null, this has one flag for each cluster's rows along M, and rows flagged 0 are skipped.
  const int32_t* row_block_mask = nullptr;
  // A launch of two GEMMs computes each output tile twice in a row, the second time with this K.
  int second_k = 0;
  // The launch has at most this many thread blocks.
  int max_blocks = INT32_MAX;

  // Returns how many thread blocks to launch on a GPU with that many multiprocessors.
  template <class Geometry>
  int blocks(int multiprocessors) const {
    constexpr int kCluster = Geometry::kClusterSize;
    const int64_t tiles = ceil_div(m, Geometry::kTileM) * ceil_div(n, Geometry::kTileN) * k_splits;
    if (tiles > INT32_MAX / 4) throw std::invalid_argument("too many tiles for one launch");
    const int clusters = std::min(multiprocessors, max_blocks) / kCluster;
    return kCluster * std::min<int64_t>(ceil_div(tiles, kCluster), clusters);
  }
};

// One thread block's work: the output tile that starts at (m, n), summed over some tiles of K.
struct WorkTile {
  int m, n, split, first_k_tile, k_tiles;
  int gemm;       // This is 1 for the second of two GEMMs, and otherwise 0.
  bool shares_a;  // The other block of the cluster has the next tile along N, and not along M.
};

// Iterates over one block's tiles, in the grouped order of Triton's GROUP_M or CUTLASS's swizzled
// rasterization. The output is divided into bands that are kBandHeight cluster tiles high along M.
// Clusters go down a band before they go across it, so that those which run at the same time find
// each other's operands in the L2 cache.
//
// A cluster's two tiles are adjacent along M, so that its blocks share the larger operand. If M has
// an odd number of tiles, that leaves one block without work at the end of each column. With
// kPairsLastTiles, one cluster instead takes the last tiles of two adjacent columns.
template <class Geometry, int kGemms = 1, bool kPairsLastTiles = false>
class TileScheduler {
 public:
  // `dynamic_size` is the value that the shape points to.
  INLINE TileScheduler(const Shape& shape, int dynamic_size) : shape_(shape) {
    const auto size = [&](Dimension dimension, int static_size) {
      return shape.dynamic_dimension == dimension ? clamp(dynamic_size, 0, static_size)
                                                  : static_size;
    };
    const int tiles_m = divide_up(size(kM, shape.m), Geometry::kTileM);
    cluster_tiles_m_ = divide_up(tiles_m, kClusterSize), is_odd_ = kPairsLastTiles && tiles_m % 2;
    tiles_n_ = divide_up(size(kN, shape.n), Geometry::kTileN);
    tiles_k_ = divide_up(size(kK, shape.k), Geometry::kTileK);
    k_tiles_per_split_ = divide_up(tiles_k_, shape.k_splits);
  }

  // Advances `tile` to the block's next tile, or returns false if there is none. This is on the
  // critical path between two tiles, so a full band divides by a constant.
  INLINE bool next(WorkTile& tile) {
    if (kGemms == 2 && has_started_ && tile.gemm == 0) {
      tile.gemm = 1, tile.k_tiles = divide_up(shape_.second_k, Geometry::kTileK);
      return true;
    }
    has_started_ = true;
    while (split_ < shape_.k_splits) {
      const int height = smaller(kBandHeight, cluster_tiles_m_ - band_start_);
      // In a band that ends with the odd tile, two columns have this many cluster tiles.
      const bool is_odd_band = is_odd_ && band_start_ + height == cluster_tiles_m_;
      const int per_two_columns = 2 * height - 1;
      const int count = is_odd_band ? per_two_columns * divide_up(tiles_n_, 2) : height * tiles_n_;
      if (index_in_band_ >= count) {
        index_in_band_ -= count, band_start_ += kBandHeight;
        if (band_start_ >= cluster_tiles_m_) band_start_ = 0, ++split_;
        continue;
      }
      int n = height == kBandHeight ? index_in_band_ / kBandHeight : index_in_band_ / height;
      int m = index_in_band_ - n * height;
      if (is_odd_band) {
        n = index_in_band_ / per_two_columns * 2, m = index_in_band_ % per_two_columns;
        if (m >= height) ++n, m -= height;
      }
      const bool shares_a = is_odd_band && m == height - 1;
      m += band_start_, index_in_band_ += block_count() / kClusterSize;
      // A `continue` at this point would make ptxas spill registers in the forward epilogue.
      const bool is_wanted = !shape_.row_block_mask || shape_.row_block_mask[m];
      const int rank = block_index() % kClusterSize, first_k_tile = split_ * k_tiles_per_split_;
      m = m * kClusterSize + (shares_a ? 0 : rank), n += shares_a ? rank : 0;
      tile = {m * Geometry::kTileM,
              n * Geometry::kTileN,
              split_,
              first_k_tile,
              clamp(tiles_k_ - first_k_tile, 0, k_tiles_per_split_),
              0,
              shares_a};
      if (is_wanted) return true;
    }
    return false;
  }

 private:
  static constexpr int kClusterSize = Geometry::kClusterSize, kBandHeight = 16 / kClusterSize;
  static INLINE int divide_up(int size, int tile) { return (size + tile - 1) / tile; }

  const Shape& shape_;
  int cluster_tiles_m_, tiles_n_, tiles_k_, k_tiles_per_split_;
  int split_ = 0, band_start_ = 0, index_in_band_ = block_index() / kClusterSize;
  bool is_odd_, has_started_ = false;
};

}  // namespace jax_ops::gemm
