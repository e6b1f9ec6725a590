// The epilogue steps that turn the accumulators of hidden @ matrix into scores, in place:
//
//   score = softcap * tanh((accumulator + bias) / softcap),   or -inf for padding.
#pragma once

#include "head/forward_state.cuh"

namespace jax_ops::head {

// Loads what every later step knows about a row. A row past the end counts as skipped.
struct LoadRows {
  const int32_t *label, *padding_start;
  const float* inverse_temperature;

  explicit LoadRows(const ForwardArguments& arguments)
      : label(data_of<int32_t>(arguments.call.operand("label").require_size(arguments.rows))),
        padding_start(scalar_data<int32_t>(arguments.call.operand("padding_start"))),
        inverse_temperature(arguments.per_row<float>("inverse_temperature")) {}

  template <class F>
  INLINE void load(ForwardState<F>& state) const {
    state.padding_start = *padding_start;
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      state.label[r] = state.has_row(r) ? label[state.row(r)] : kSkipRow;
      state.log2_scale[r] = kLog2E;
      if (state.has_row(r) && inverse_temperature) {
        state.log2_scale[r] *= inverse_temperature[state.row(r)];
      }
    }
  }
  template <class F>
  INLINE void apply(ForwardState<F>& state, F&) const {
    // A skipped row's temperature may be NaN. Testing the label in `load` would delay the main
    // loop.
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      if (state.label[r] == kSkipRow) state.log2_scale[r] = kLog2E;
    }
  }
};

struct AddBias {
  PerGemm<const float*> biases;

  explicit AddBias(const ForwardArguments& arguments)
      : biases(arguments.per_gemm("bias", "teacher_bias",
                                  [&](const char* name) { return arguments.per_class(name); })) {}

  template <class F>
  INLINE void load(const ForwardState<F>& state) const {
    state.prefetch(biases.of(state));
  }
  template <class F>
  INLINE void apply(const ForwardState<F>& state, F& x) const {
    const float* bias = biases.of(state);
    if (!bias) return;
    UNROLL for (int i = 0; i < F::kSize; ++i) x[i] +=
        (bias + state.first_column())[F::offset_of(i)];
  }
};

// Gives -inf to the padding classes. A skipped row counts as all padding, so that any NaN in it
// reaches neither a statistic nor the stored values.
struct MaskPadding : EpilogueStep {
  explicit MaskPadding(const ForwardArguments&) {}

  template <class F>
  INLINE void apply(ForwardState<F>& state, F& x) const {
    int end_offset[F::kRows], shortest = INT32_MAX;
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      const int end = clamp(state.padding_start, 0, state.shape->n);
      end_offset[r] = state.label[r] == kSkipRow ? 0 : end - state.first_column();
      shortest = smaller(shortest, end_offset[r]);
    }
    state.has_padding = shortest <= F::offset_of(F::kSize - 1);
    if (!state.has_padding) return;
    UNROLL for (int i = 0; i < F::kSize; ++i) {
      x[i] = F::offset_of(i) < end_offset[F::row_of(i)] ? x[i] : -kInfinity<float>;
    }
  }
};

// Applies the soft cap, with tanh(u) = 1 - 2 / (1 + exp(2 u)), and leaves -inf as it is. A score is
// off by up to 2e-7 * softcap, which is why the planner sends large caps to another route.
struct SoftCap : EpilogueStep {
  PerGemm<float> softcaps;

  explicit SoftCap(const ForwardArguments& arguments)
      : softcaps(arguments.per_gemm("softcap", "teacher_softcap", [&](const char* name) {
          return float(arguments.call.real(name));
        })) {}

  template <class F>
  INLINE void apply(ForwardState<F>& state, F& x) const {
    const float softcap = softcaps.of(state);
    if (softcap == 0) return;
    state.has_max = false;
    const float to_exponent = float(2 * kLog2E) * reciprocal(softcap);
    UNROLL for (int i = 0; i < F::kSize; ++i) {
      const float share = reciprocal(1 + power_of_two(to_exponent * x[i]));
      if (x[i] != -kInfinity<float>) x[i] = softcap - 2 * softcap * share;
    }
  }
};

}  // namespace jax_ops::head
