// The epilogue steps that read the scores x and write a statistic for each row. They need no
// exponential. As in the row kernels,  gap_k = (max - x_k) / temperature.
#pragma once

#include "head/forward_state.cuh"

namespace jax_ops::head {

// Finds each row's maximum in the tile, for the later steps.
struct RowMax : EpilogueStep {
  explicit RowMax(const ForwardArguments&) {}

  template <class F>
  static INLINE void apply(ForwardState<F>& state, const F& x) {
    // Each row has two running maxima, so that an instruction need not wait for the one before it.
    float running[F::kRows][2];
    UNROLL for (auto& pair : running) pair[0] = pair[1] = -kInfinity<float>;
    UNROLL for (int i = 0; i < F::kSize; ++i) {
      running[F::row_of(i)][i % 2] = larger(running[F::row_of(i)][i % 2], x[i]);
    }
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      const float local_max = larger(running[r][0], running[r][1]);
      state.max[r] = quad_reduce(local_max, [](float a, float b) { return larger(a, b); });
      state.safe_max[r] = larger(state.max[r], kLowest<float>);
    }
  }
};

// Writes the first class that has the row's largest logit, and that logit. A soft cap can round
// different logits to one score, so this step goes before it. It needs the maxima of RowMax, and
// runs that step itself if it goes first.
enum ArgmaxOrder { kAfterRowMax, kBeforeRowMax };
template <ArgmaxOrder kOrder>
struct Argmax : EpilogueStep {
  TileStatistic<int32_t> argmax;
  TileStatistic<float> max_logit;

  explicit Argmax(const ForwardArguments& arguments)
      : argmax(arguments.statistic<int32_t>("argmax")),
        max_logit(arguments.statistic("max_logit")) {}

  template <class F>
  INLINE void apply(ForwardState<F>& state, const F& x) const {
    if (!argmax.data) return;
    if (kOrder == kBeforeRowMax) RowMax::apply(state, x);
    int offset[F::kRows];
    UNROLL for (int& row_offset : offset) row_offset = F::kWidth;
    UNROLL for (int i = F::kSize - 1; i >= 0; --i) {
      if (x[i] == state.safe_max[F::row_of(i)]) offset[F::row_of(i)] = F::offset_of(i);
    }
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      const int local_argmax = offset[r] < F::kWidth ? state.first_column() + offset[r] : INT32_MAX;
      argmax.write(state, r, quad_reduce(local_argmax, [](int a, int b) { return smaller(a, b); }));
      max_logit.write(state, r, state.max[r]);
    }
  }
};

// Writes label smoothing's share of the loss,  smoothing_gap_sum = sum_k smoothing_mass_k * gap_k.
// A class with no mass adds 0 even if its gap is infinite.
struct SmoothingGapSum {
  TileStatistic<float> smoothing_gap_sum;
  const float* smoothing_mass;
  bool is_uniform;  // Every class but the padding has the same mass, so one load is enough.

  explicit SmoothingGapSum(const ForwardArguments& arguments)
      : smoothing_gap_sum(arguments.statistic("smoothing_gap_sum")),
        smoothing_mass(arguments.per_class("smoothing_mass")),
        is_uniform(arguments.call.integer("uniform_smoothing")) {}

  template <class F>
  INLINE void load(const ForwardState<F>& state) const {
    state.prefetch(smoothing_mass);
  }
  template <class F>
  INLINE void apply(const ForwardState<F>& state, const F& x) const {
    if (!smoothing_mass) return;
    const float* masses = smoothing_mass + state.first_column();
    const auto below_max = [&](int i) { return state.safe_max[F::row_of(i)] - x[i]; };
    float sums[F::kRows] = {};
    if (is_uniform && !state.has_padding) {
      if (const float mass = *masses; mass != 0) {
        UNROLL for (int i = 0; i < F::kSize; ++i) sums[F::row_of(i)] += mass * below_max(i);
      }
    } else {
      UNROLL for (int i = 0; i < F::kSize; ++i) {
        const float mass = masses[F::offset_of(i)];
        if (mass != 0) sums[F::row_of(i)] += mass * below_max(i);
      }
    }
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      smoothing_gap_sum.write(state, r, quad_sum(sums[r]) * (state.log2_scale[r] * float(kLn2)));
    }
  }
};

// Writes the score of one more class per row besides the label. Only the thread that holds that
// class writes, so the result is undefined for a row whose id is negative.
struct PickExtraScore {
  const int32_t* extra_id;
  float* extra_score;

  explicit PickExtraScore(const ForwardArguments& arguments)
      : extra_id(arguments.per_row<int32_t>("extra_id")),
        extra_score(data_of<float>(
            arguments.call.result("extra_score").require_size(extra_id ? arguments.rows : 1))) {}

  template <class F>
  INLINE void load(const ForwardState<F>& state) const {
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      if (extra_id && state.has_row(r)) prefetch_into_l1(extra_id + state.row(r));
    }
  }
  template <class F>
  INLINE void apply(const ForwardState<F>& state, const F& x) const {
    if (!extra_id) return;
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      const uint32_t id = state.has_row(r) ? extra_id[state.row(r)] : -1;
      const uint32_t offset = id - state.first_column();
      if (!F::has_offset(offset)) continue;
      // Indexing the fragment with a variable would move it from registers to local memory.
      float score = 0;
      UNROLL for (int i = 0; i < F::kSize; ++i) {
        if (F::row_of(i) == r && F::offset_of(i) == offset) score = x[i];
      }
      extra_score[state.row(r)] = score;
    }
  }
};

}  // namespace jax_ops::head
