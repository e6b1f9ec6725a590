// The two backward matmuls of a linear head. With D for the 16-bit operand unscaled_dlogits, and
// c for a class, their result "out" is
//
//   dhidden[row, h] = sum_c D[row, c] * matrix[h, c]
//   dmatrix[h, c] = scale * sum_row hidden[row, h] * D[row, c] + per_feature[h] * per_class[c]
//
// D is the forward matmul's "stored", which lacks each row's factor; Python applies those. Its
// columns from the attribute `columns` on count as 0. The float32 vectors per_feature and per_class
// may be absent. So may running_sum, which is "out" itself, and is added to if `accumulate` is 1.
//
// Both matmuls stop at the end of the tile that holds row `row_limit`, and so read some rows past
// it. The forward matmul has written those rows, as zeros, because its blocks of rows are whole
// multiples of these tiles. That matters for dmatrix, where an unwritten NaN would reach every
// entry.
//
// H is usually the smallest dimension, so in both matmuls it is M, the shorter side of a tile. With
// split-K, the splits' partial results follow one another along N, each padded to whole tiles, and
// Python adds them up.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/matrix.cuh"
#include "loop/work.h"

namespace jax_ops::head {

using namespace gemm;

// Each step takes its own buffers from these.
struct BackwardArguments {
  const Call& call;
  const Shape& shape;
  const int32_t* accumulate = nullptr;  // If this points to 1, the result is added to the output.
};

struct BackwardState : WarpTile {
  static constexpr bool kHasShortK = false;

  float scale;
  bool accumulate;
};

struct Scale {
  const float* scale;

  explicit Scale(const BackwardArguments& arguments)
      : scale(scalar_data<float>(arguments.call.operand("scale"))) {}

  INLINE void load(BackwardState& state) const { state.scale = *scale; }
  template <class F>
  INLINE void apply(const BackwardState& state, F& x) const {
    UNROLL for (float& value : x.values) value *= state.scale;
  }
};

// Adds label smoothing's share of dmatrix, which has rank one.
struct AddOuterProduct : EpilogueStep {
  const float *per_feature, *per_class;

  explicit AddOuterProduct(const BackwardArguments& arguments)
      : per_feature(optional_data<float>(arguments.call.operand("per_feature"), arguments.shape.m)),
        per_class(data_of<float>(arguments.call.operand("per_class")
                                     .require_size(per_feature ? arguments.shape.n : 1))) {}

  template <class F>
  INLINE void apply(const BackwardState& state, F& x) const {
    if (!per_feature) return;
    const int first = state.first_column(), end_offset = state.shape->n - first;
    float row_factor[F::kRows];
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      row_factor[r] = state.has_row(r) ? per_feature[state.row(r)] : 0;
    }
    UNROLL for (int i = 0; i < F::kSize; ++i) {
      const int offset = F::offset_of(i);
      if (offset < end_offset) x[i] += row_factor[F::row_of(i)] * (per_class + first)[offset];
    }
  }
};

// Writes the result "out", transposed if kTransposed. T is float, or uint16_t for 16 bits. Each
// output tile belongs to one block, so accumulating needs no atomics across blocks, and is
// deterministic.
template <class Gemm, class T, bool kTransposed>
struct Store {
  typename Gemm::template TileStore<T, kTransposed> tile_store;
  const int32_t* accumulate;
  bool is_float16;

  explicit Store(const BackwardArguments& arguments)
      : tile_store({arguments.call.result("out")}, arguments.shape.m,
                   arguments.shape.k_splits * arguments.shape.n),
        accumulate(arguments.accumulate),
        is_float16(arguments.call.result("out").dtype == DType::kF16) {}

  INLINE void load(BackwardState& state) const { state.accumulate = accumulate && *accumulate; }
  template <class F>
  INLINE void apply(const BackwardState& state, const F& x) const {
    const auto word_at = [&](int i) {
      if constexpr (sizeof(T) == 4) return bit_cast<uint32_t>(x[i]);
      return is_float16 ? pack<Half>(x[2 * i], x[2 * i + 1]) : pack<BFloat>(x[2 * i], x[2 * i + 1]);
    };
    tile_store.store(state, word_at, state.split * state.shape->n,
                     sizeof(T) == 4 && state.accumulate);
  }
};

// Returns the shape of a backward GEMM. `output_n` is the output's size along N, over all splits.
template <class Gemm>
Shape backward_shape(const Call& call, int features, int output_n, int k, Dimension of_rows) {
  const int splits = std::max<int>(call.integer("k_splits"), 1), n = output_n / splits;
  call.result("out").require(splits == 1 || n % Gemm::kTileN == 0, "must have whole tiles");
  const int32_t* row_limit = scalar_data<int32_t>(call.operand("row_limit"));
  return {features, n, k, of_rows, row_limit, splits};
}

// The GEMM's N is the rows, and its K is the classes.
template <class Gemm>
void launch_hidden_gradient(const Call& call) {
  const Matrix dlogits{call.operand("unscaled_dlogits")};
  const Matrix<float> out{call.result("out")};
  const Shape shape =
      backward_shape<Gemm>(call, out.columns, out.rows, call.integer("columns"), kN);
  const Major matrix_major = call.integer("transposed") ? kMNMajor : kKMajor;
  Gemm::template launch<kEitherMajor, kKMajor>(
      call, shape,
      Epilogue<BackwardState, Store<Gemm, float, true>>(BackwardArguments{call, shape}),
      Operands{{call.operand("matrix"), matrix_major, shape.m, shape.k},
               {dlogits.buffer, kKMajor, dlogits.rows, shape.k}});
}

// The GEMM's N is the classes, and its K is the rows.
template <class Gemm, class T, bool kTransposed>
void launch_matrix_gradient(const Call& call) {
  const Matrix dlogits{call.operand("unscaled_dlogits")}, hidden{call.operand("hidden")};
  const Matrix<T> out{call.result("out")};
  static_assert(Gemm::kClusterSize * Gemm::kTileM % Gemm::kTileK == 0, "it reads unwritten rows");
  const int output_n = kTransposed ? out.rows : out.columns;
  const Shape shape = backward_shape<Gemm>(call, hidden.columns, output_n, dlogits.rows, kK);
  BackwardArguments arguments{call, shape};
  if (const Buffer& sum = call.operand("running_sum"); sum.rank) {
    sum.require(sizeof(T) == 4 && sum.data == out.buffer.data, "must be the float32 result itself");
    arguments.accumulate = scalar_data<int32_t>(call.operand("accumulate"));
  }
  Gemm::template launch<kMNMajor, kMNMajor>(
      call, shape,
      Epilogue<BackwardState, Scale, AddOuterProduct, Store<Gemm, T, kTransposed>>(arguments),
      Operands{{hidden.buffer, kMNMajor, shape.m, shape.k},
               {dlogits.buffer, kMNMajor, int(call.integer("columns")), shape.k}});
}

template <class Gemm>
Target hidden_gradient_target(const char* name) {
  return {name, "unscaled_dlogits matrix row_limit", "out", launch_hidden_gradient<Gemm>};
}

template <class Gemm>
Target matrix_gradient_target(const char* name) {
  return {name,
          "unscaled_dlogits hidden row_limit scale per_feature per_class running_sum accumulate",
          "out", [](const Call& call) {
            const bool transposed = call.integer("transposed");
            if (call.result("out").dtype != DType::kF32) {
              return transposed ? launch_matrix_gradient<Gemm, uint16_t, true>(call)
                                : launch_matrix_gradient<Gemm, uint16_t, false>(call);
            }
            return transposed ? launch_matrix_gradient<Gemm, float, true>(call)
                              : launch_matrix_gradient<Gemm, float, false>(call);
          }};
}

}  // namespace jax_ops::head
