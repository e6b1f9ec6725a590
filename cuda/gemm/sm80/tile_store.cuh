// Stores a warp's accumulator fragments to global memory, on a GPU without TMA.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/geometry.h"
#include "gemm/matrix.cuh"
#include "gemm/sm80/instructions.cuh"

namespace jax_ops::gemm::sm80 {

// A warp has several fragments, one below the other.
using Fragment = AccumulatorFragment<Sm80Geometry::kWarpN>;
// Each warp has this much shared memory for its stores, which holds a fragment of 16-bit values.
constexpr int kStagingBytes = 16 * Sm80Geometry::kWarpN * 2;

// Shared memory is written and read in chunks of 16 bytes. This returns a chunk's offset in a tile
// with rows of kRowChunks chunks. The swizzle puts the same chunk of eight consecutive rows into
// different banks.
template <int kRowChunks>
INLINE uint32_t swizzled(uint32_t row, uint32_t chunk) {
  constexpr int kPeriod = kRowChunks < 8 ? kRowChunks : 8;
  return 16 * (row * kRowChunks + (chunk ^ row / (8 / kPeriod) % kPeriod));
}

// This has the interface of sm90::TileStore. The destination's rows must be whole chunks.
template <class T, bool kTransposed>
class TileStore {
 public:
  TileStore() = default;
  TileStore(const Matrix<T>& out, int m, int n)
      : data_(static_cast<T*>(out.buffer.data)),
        stride_((kTransposed ? out.top_left_view(n, m) : out.top_left_view(m, n)).stride),
        m_(m),
        n_(n) {}

  template <class WordAt>
  INLINE void store(const WarpTile& tile, WordAt word_at, int n_offset = 0,
                    bool accumulate = false) const {
    if constexpr (sizeof(T) == 2 && !kTransposed) {
      store_through_shared(tile, word_at, tile.n + n_offset);
    } else {
      store_from_registers(tile, word_at, tile.first_column() + n_offset, accumulate);
    }
  }

 private:
  static constexpr int kRowChunks = Fragment::kWidth / 8, kWords = Fragment::kSize / 2;

  // The forward matmul stores a tile after each short sum over the features, so its stores must
  // fill whole cache lines. The warp regroups its values in shared memory.
  template <class WordAt>
  INLINE void store_through_shared(const WarpTile& tile, WordAt word_at, int first_column) const {
    const int lane = tile.lane, chunk = lane % kRowChunks, n = first_column + 8 * chunk;
    uint32_t words[kWords];
    UNROLL for (int i = 0; i < kWords; ++i) words[i] = word_at(i);
    sync_warp();
    UNROLL for (int i = 0; i < kWords; ++i) {
      const uint32_t offset = swizzled<kRowChunks>(lane / 4 + i % 2 * 8, i / 2) + lane % 4 * 4;
      store_shared(tile.staging + offset, words[i]);
    }
    sync_warp();
    UNROLL for (int first_row = 0; first_row < 16; first_row += 32 / kRowChunks) {
      const int row = first_row + lane / kRowChunks, m = tile.m + row;
      Chunk<uint32_t> values;
      load_shared_16_bytes(values.values, tile.staging + swizzled<kRowChunks>(row, chunk));
      if (m < m_ && n < n_) *reinterpret_cast<Chunk<uint32_t>*>(address_of(m, n)) = values;
    }
  }

  // The backward matmuls store a tile only after a long sum, so this simpler way costs them little.
  template <class WordAt>
  INLINE void store_from_registers(const WarpTile& tile, WordAt word_at, int first_column,
                                   bool accumulate) const {
    constexpr int kValuesPerWord = 4 / sizeof(T);
    uint32_t word;
    UNROLL for (int i = 0; i < Fragment::kSize; ++i) {
      word = i % kValuesPerWord == 0 ? word_at(i / kValuesPerWord) : word >> 16;
      const int m = tile.row(Fragment::row_of(i)), n = first_column + Fragment::offset_of(i);
      if (m >= m_ || n >= n_) continue;
      if constexpr (sizeof(T) == 2) {
        *address_of(m, n) = word;
      } else if (accumulate) {
        add_to_global(address_of(m, n), bit_cast<float>(word));
      } else {
        *address_of(m, n) = bit_cast<float>(word);
      }
    }
  }

  INLINE T* address_of(int m, int n) const {
    return data_ + (kTransposed ? int64_t{n} * stride_ + m : int64_t{m} * stride_ + n);
  }

  T* data_;
  int stride_, m_, n_;
};

}  // namespace jax_ops::gemm::sm80
