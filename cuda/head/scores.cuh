// The epilogue steps that turn the accumulators of hidden @ matrix into scores, in place:
//
//   score = softcap * tanh((accumulator + bias) / softcap),   or -inf for padding.
#pragma once

#include "head/forward_tile.cuh"

namespace jax_ops::head {

// Loads what every later step knows about a row. A row past the end counts as skipped.
struct LoadRows {
  const int32_t *label, *class_count;
  const float* inverse_temperature;

  explicit LoadRows(const ForwardArguments& arguments)
      : label(data_of<int32_t>(arguments.call.operand("label").require_size(arguments.rows))),
        class_count(scalar_data<int32_t>(arguments.call.operand("classes"))),
        inverse_temperature(arguments.per_row<float>("inverse_temperature")) {}

  template <class F>
  INLINE void load(ForwardTile<F>& tile) const {
    tile.class_count = *class_count;
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      tile.label[r] = tile.has_row(r) ? label[tile.row(r)] : kSkipRow;
      tile.log2_scale[r] = kLog2E;
      if (tile.has_row(r) && inverse_temperature) {
        tile.log2_scale[r] *= inverse_temperature[tile.row(r)];
      }
    }
  }
  template <class F>
  INLINE void apply(const ForwardTile<F>&, F&) const {}
};

struct AddBias {
  const float* bias;

  explicit AddBias(const ForwardArguments& arguments) : bias(arguments.per_class("bias")) {}

  template <class F>
  INLINE void load(const ForwardTile<F>& tile) const {
    tile.prefetch(bias);
  }
  template <class F>
  INLINE void apply(const ForwardTile<F>& tile, F& x) const {
    if (!bias) return;
    UNROLL for (int i = 0; i < F::kSize; ++i) x[i] += (bias + tile.first_column())[F::offset_of(i)];
  }
};

// Gives -inf to the padding classes. A skipped row counts as all padding, so that any NaN in it
// reaches neither a statistic nor the stored values.
struct MaskPadding : EpilogueStep {
  explicit MaskPadding(const ForwardArguments&) {}

  template <class F>
  INLINE void apply(ForwardTile<F>& tile, F& x) const {
    int end_offset[F::kRows], shortest = INT32_MAX;
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      const int end = clamp(tile.class_count, 0, tile.shape.n);
      end_offset[r] = tile.label[r] == kSkipRow ? 0 : end - tile.first_column();
      shortest = smaller(shortest, end_offset[r]);
    }
    tile.has_padding = shortest <= F::offset_of(F::kSize - 1);
    if (!tile.has_padding) return;
    UNROLL for (int i = 0; i < F::kSize; ++i) {
      x[i] = F::offset_of(i) < end_offset[F::row_of(i)] ? x[i] : -kInfinity<float>;
    }
  }
};

// Applies the soft cap, with tanh(u) = 1 - 2 / (1 + exp(2 u)), and leaves -inf as it is. A score is
// off by up to 2e-7 * softcap, which is why the planner sends large caps to another route.
struct SoftCap : EpilogueStep {
  float softcap;

  explicit SoftCap(const ForwardArguments& arguments) : softcap(arguments.call.real("softcap")) {}

  template <class F>
  INLINE void apply(const ForwardTile<F>&, F& x) const {
    const float to_exponent = float(2 * kLog2E) * reciprocal(softcap);
    UNROLL for (int i = 0; i < F::kSize; ++i) {
      const float score = softcap - 2 * softcap * reciprocal(1 + power_of_two(to_exponent * x[i]));
      x[i] = x[i] == -kInfinity<float> ? x[i] : score;
    }
  }
};

}  // namespace jax_ops::head
