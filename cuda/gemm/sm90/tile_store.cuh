// Stores a warp's accumulator fragments to global memory, through shared memory and TMA. TMA writes
// whole cache lines, and works while the warp goes on. A store straight from the registers would
// fill only a fraction of each line.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/geometry.h"
#include "gemm/matrix.cuh"
#include "gemm/sm90/instructions.cuh"

namespace jax_ops::gemm::sm90 {

// A warp has 16 of its warpgroup's 64 rows, and all of the tile's columns.
using Fragment = AccumulatorFragment<Sm90Geometry::kWarpN>;
// Each consumer warp has this much shared memory for its stores, aligned to 1024 bytes.
constexpr int kStagingBytes = 4096;

template <class T>
TensorMap tensor_map_of(const Matrix<T>& matrix, int box_rows, int box_columns) {
  return make_tensor_map(matrix.buffer.data, sizeof(T), matrix.rows, matrix.columns, matrix.stride,
                         box_rows, box_columns);
}

// The destination is an [M, N] matrix of T, or with kTransposed an [N, M] one. A warp sends its 16
// rows a few columns at a time, and double-buffers those boxes in its staging memory.
template <class T, bool kTransposed>
class TileStore {
 public:
  TileStore() = default;
  TileStore(const Matrix<T>& out, int m, int n, Eviction eviction = kEvictNormal)
      : map_(kTransposed ? tensor_map_of(out.top_left_view(n, m), kBoxWidth, 16)
                         : tensor_map_of(out.top_left_view(m, n), 16, kBoxWidth)),
        evicts_first_(eviction == kEvictFirst) {}

  // `word_at(i)` gives the thread's ith 32-bit word, which is value i of the fragment if T is
  // float, and else values 2 i and 2 i + 1. It is called once for each word, in order. The tile
  // goes `n_offset` further along N than it was computed, and with `accumulate` it is added to what
  // is there.
  template <class WordAt>
  INLINE void store(const WarpTile& tile, WordAt word_at, int n_offset = 0,
                    bool accumulate = false) const {
    UNROLL for (int box = 0; box < Fragment::kWidth / kBoxWidth; ++box) {
      uint32_t words[kWords];
      UNROLL for (int i = 0; i < kWords; ++i) words[i] = word_at(box * kWords + i);
      const uint32_t buffer = tile.staging + box % 2 * kStagingBytes / 2;
      write_box_to_shared(words, buffer, tile.lane);
      if (tile.lane > 0) continue;
      const int n = tile.n + n_offset + kBoxWidth * box;
      const int row = kTransposed ? n : tile.m, column = kTransposed ? tile.m : n;
      accumulate ? tma_reduce_add(buffer, map_, row, column)
                 : tma_store(buffer, map_, row, column, evicts_first_);
    }
  }

 private:
  // Each thread contributes kWords words to a box, which is kBoxWidth columns of the warp's tile.
  static constexpr int kWords = 16, kBoxWidth = kWords * 8 / sizeof(T);
  static constexpr int kRowBytes = (kTransposed ? 16 : kBoxWidth) * sizeof(T);

  // Writes one box to shared memory, once TMA has read the box that was there before.
  static INLINE void write_box_to_shared(const uint32_t (&words)[kWords], uint32_t buffer,
                                         int lane) {
    if (lane == 0) tma_store_wait<1>();
    sync_warp();
    if constexpr (sizeof(T) == 4) {
      UNROLL for (int i = 0; i < kWords; ++i) {
        const int m = lane / 4 + 8 * Fragment::row_of(i), n = lane % 4 * 2 + Fragment::offset_of(i);
        store_shared(buffer + swizzled(m, n), words[i]);
      }
    } else {
      UNROLL for (int i = 0; i < kWords; i += 4) {
        // The lane addresses this row of the 8 x 8 matrix that starts at (m, n).
        const int row = lane % 8, m = lane & 8, n = 4 * i + lane / 16 * 8;
        const uint32_t offset = kTransposed ? swizzled(m, n + row) : swizzled(m + row, n);
        stmatrix_x4<kTransposed>(buffer + offset, words + i);
      }
    }
    fence_proxy_async();
    sync_warp();
  }

  // Returns the byte offset of element (m, n) in a box. TMA's swizzle avoids bank conflicts: it
  // XORs the index of each 16 bytes in a row with the index of the 128 bytes that they lie in.
  static INLINE uint32_t swizzled(uint32_t m, uint32_t n) {
    const uint32_t offset =
        kTransposed ? n * kRowBytes + m * sizeof(T) : m * kRowBytes + n * sizeof(T);
    return offset ^ offset / 128 % (kRowBytes / 16) * 16;
  }

  TensorMap map_;
  bool evicts_first_;
};

}  // namespace jax_ops::gemm::sm90
