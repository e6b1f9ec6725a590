// What the steps of the forward epilogue share: their arguments on the host, and each thread's
// state for one tile. The GEMM's M is the rows, and its N is the classes. In this folder, a tile
// is one warp's share of a thread block's outputs.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/matrix.cuh"
#include "loop/work.h"
#include "shared/labels.h"

namespace jax_ops::head {

using namespace gemm;

// A result with one value for each row in each tile of classes, as [tiles, rows]. Python merges the
// tiles. The pointer is null if the caller does not want this statistic.
template <class T>
struct TileStatistic {
  T* data;

  // Writes `value_of(r)` for each of the thread's rows r, if the statistic is wanted. The whole
  // warp then calls `value_of`, which must give all four threads of a quad the same value.
  template <class State, class ValueOf>
  INLINE void write(const State& state, ValueOf value_of) const {
    if (!data) return;
    T* const first = data + state.tile_offset() + state.row(0);
    UNROLL for (int r = 0; r < State::kRows; ++r) {
      const T value = value_of(r);
      if (state.has_row(r) && state.is_first_in_quad()) first[8 * r] = value;
    }
  }
};

// An option that has a value for each of a launch's GEMMs. The teacher's GEMM, if any, is the
// first.
template <class T>
struct PerGemm {
  T values[2];

  INLINE T of(const WarpTile& tile) const { return values[tile.gemm]; }
};

// Each step takes its own buffers from these. An absent buffer gives null.
struct ForwardArguments {
  const Call& call;
  int rows, columns, tile_width;
  bool has_teacher;

  // `get` takes the name of an operand or attribute, and returns its value.
  template <class Get>
  auto per_gemm(const char* name, const char* teacher_name, Get get) const {
    return PerGemm<decltype(get(name))>{{get(has_teacher ? teacher_name : name), get(name)}};
  }

  template <class T>
  const T* per_row(const char* name) const {
    return optional_data<T>(call.operand(name), rows);
  }
  // Such an operand is padded to whole tiles, so that a step can read it without a bounds check.
  const float* per_class(const char* name) const {
    return optional_data<float>(call.operand(name), tiles() * tile_width);
  }
  template <class T = float>
  TileStatistic<T> statistic(const char* name) const {
    return {optional_data<T>(call.result(name), tiles() * rows)};
  }
  int64_t tiles() const { return ceil_div(columns, tile_width); }
};

// One thread's registers for one tile. Each array has one entry for each of the thread's rows.
template <class Fragment>
struct ForwardState : WarpTile {
  static constexpr int kRows = Fragment::kRows, kWidth = Fragment::kWidth;
  static constexpr bool kHasShortK = true;

  // LoadRows sets these three. A difference of scores times log2_scale, which is
  // log2(e) / temperature, is an exponent of 2. The classes from padding_start on are padding.
  int label[kRows], padding_start;
  float log2_scale[kRows];
  // MaskPadding sets this if any of the thread's scores is padding.
  bool has_padding;
  // RowMax sets these maxima over the tile, unless `has_max` says that they are still right.
  float max[kRows];
  bool has_max;
  // Exponentials loads this estimate of the max over all tiles, for the values that it stores.
  float estimated_max[kRows];

  // This has the lowest float in place of -inf, so that subtracting it never gives NaN.
  INLINE float safe_max(int r) const { return larger(max[r], kLowest<float>); }
  // Returns (score - max) / temperature as an exponent of 2. Every use sees the same rounding.
  INLINE float exponent(int r, float score) const {
    return unfused_multiply(score - safe_max(r), log2_scale[r]);
  }
  // Returns where this tile's entries start in an array of shape [tiles, rows].
  INLINE int64_t tile_offset() const { return int64_t{uint32_t(n) / kWidth} * shape->m; }

  // Prefetches the tile's entries of an operand that has one entry per class, one line per lane.
  INLINE void prefetch(const float* per_class) const {
    if (per_class && lane < kWidth / 32) prefetch_into_l1(per_class + n + 32 * lane);
  }
};

// Takes the largest term of 1 out of a sum of exponentials. If all the scores are -inf, the sum has
// no such term, and stays 0.
INLINE float minus_largest_term(float sum) { return sum == 0 ? 0 : sum - 1; }

INLINE float quad_sum(float x) {
  return quad_reduce(x, [](float a, float b) { return a + b; });
}

}  // namespace jax_ops::head
