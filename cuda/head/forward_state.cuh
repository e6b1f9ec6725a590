// What the steps of the forward epilogue share: their arguments on the host, and each thread's
// state for one tile. The GEMM's M is the rows, and its N is the classes.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/matrix.cuh"
#include "loop/work.h"

namespace jax_ops::head {

using namespace gemm;

// A row with this label is masked, and any of its inputs may be NaN. Python calls the same value
// SKIP_ROW.
constexpr int32_t kSkipRow = -2;

// A result with one value for each row in each tile of classes, as [tiles, rows]. Python merges the
// tiles. The pointer is null if the caller does not want this statistic.
template <class T>
struct TileStatistic {
  T* data;

  // Writes the value for the thread's row r. All four threads of the quad must have that value.
  template <class State>
  INLINE void write(const State& state, int r, T value) const {
    if (data && state.has_row(r) && state.is_first_in_quad()) {
      data[int64_t{state.n / State::kWidth} * state.shape.m + state.row(r)] = value;
    }
  }
};

// Each step takes its own buffers from these. All three methods give null for an absent buffer.
struct ForwardArguments {
  const Call& call;
  int rows, columns, tile_width;

  template <class T>
  const T* per_row(const char* name) const {
    return optional_data<T>(call.operand(name), rows);
  }
  // Such an operand is padded to whole tiles, so that a step can read it without a bounds check.
  const float* per_class(const char* name) const {
    return optional_data<float>(call.operand(name), ceil_div(columns, tile_width) * tile_width);
  }
  template <class T = float>
  TileStatistic<T> statistic(const char* name) const {
    return {optional_data<T>(call.result(name), ceil_div(columns, tile_width) * rows)};
  }
};

// One thread's registers for one tile. Each array has one entry for each of the thread's rows.
template <class Fragment>
struct ForwardState : WarpTile {
  static constexpr int kRows = Fragment::kRows, kWidth = Fragment::kWidth;

  // LoadRows sets these three. A difference of scores times log2_scale, which is
  // log2(e) / temperature, is an exponent of 2. The classes from padding_start on are padding.
  int label[kRows], padding_start;
  float log2_scale[kRows];
  // MaskPadding sets this if any of the thread's scores is padding.
  bool has_padding;
  // RowMax sets these two, which are maxima over this tile. safe_max has the lowest float in place
  // of -inf, so that subtracting it from a score never gives NaN.
  float max[kRows], safe_max[kRows];
  // Exponentials loads this estimate of the max over all tiles, for the values that it stores.
  float estimated_max[kRows];

  // Prefetches the tile's entries of an operand that has one entry per class, one line per lane.
  INLINE void prefetch(const float* per_class) const {
    if (per_class && lane < kWidth / 32) prefetch_into_l1(per_class + n + 32 * lane);
  }
};

INLINE float quad_sum(float x) {
  return quad_reduce(x, [](float a, float b) { return a + b; });
}

}  // namespace jax_ops::head
