// How an epilogue stores a tile. The copy engine takes whole cache lines, and works while the warp
// goes on. A store straight from the registers would fill only a fraction of each line.
#pragma once

#include "gemm/matrix.cuh"

namespace jax_ops::hopper {

// A matrix of T with a row for each m, or if it is transposed, for each n. A warp sends its 16 rows
// of sums a few columns at a time, through two boxes of its scratch that take turns.
template <class T, bool kTransposed>
struct Outlet {
  static constexpr int kWords = 16;  // That a thread has of a box.
  static constexpr int kSums = kWords * 4 / sizeof(T), kBoxes = 128 / kSums;
  static constexpr int kSpan = kTileN / kBoxes, kRowBytes = (kTransposed ? 16 : kSpan) * sizeof(T);

  TensorMap map;

  static Outlet to(const Matrix<T>& out, int m, int n) {
    return {kTransposed ? out.map(n, m, kSpan, 16) : out.map(m, n, 16, kSpan)};
  }

  // `words` stand for the sums from kSums * box on. (m, n) is the tile's place in the matrix.
  INLINE void send(const Seat& seat, int m, int n, int box, const uint32_t (&words)[kWords],
                   bool adds = false) const {
    const uint32_t scratch = seat.scratch + box % 2 * kScratchBytes / 2;
    if (seat.lane == 0) wait_for_stores<1>();
    sync_warp();
    if constexpr (sizeof(T) == 4) {
      UNROLL for (int i = 0; i < kWords; ++i) {
        const int own_m = seat.lane / 4 + 8 * Seat::side(i);
        store_word(scratch + swizzled(own_m, seat.first_column() + Seat::offset(i)), words[i]);
      }
    } else {
      UNROLL for (int i = 0; i < kWords; i += 4) {
        const int row = seat.lane % 8, own_m = seat.lane & 8, own_n = 4 * i + seat.lane / 16 * 8;
        const uint32_t place =
            kTransposed ? swizzled(own_m, own_n + row) : swizzled(own_m + row, own_n);
        store_four_matrices<kTransposed>(scratch + place, words + i);
      }
    }
    show_writes_to_copies();
    sync_warp();
    if (seat.lane > 0) return;
    m += 16 * seat.warp, n += kSpan * box;
    const int row = kTransposed ? n : m, column = kTransposed ? m : n;
    adds ? add_box(scratch, map, row, column) : store_box(scratch, map, row, column);
  }

 private:
  // The number of each 128 bytes of a box reorders the groups of 16 in their rows.
  static INLINE uint32_t swizzled(uint32_t m, uint32_t n) {
    const uint32_t place =
        kTransposed ? n * kRowBytes + m * sizeof(T) : m * kRowBytes + n * sizeof(T);
    return place ^ place / 128 % (kRowBytes / 16) * 16;
  }
};

}  // namespace jax_ops::hopper
