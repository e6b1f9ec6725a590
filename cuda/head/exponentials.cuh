// The last step of the forward epilogue, which takes one exponential per score and uses it for both
// the softmax's sums and the gradient. With the scores x and  gap_k = (max - x_k) / temperature,
// it writes for each row and tile
//
//   max,   sum_exp_minus_one = sum_k exp(-gap_k) - 1,   entropy_sum = sum_k exp(-gap_k) * gap_k.
//
// If the call has the result "stored", the step writes 16 bits for each logit there, from which
// Python makes the logits' gradient. With an `estimated_max` for each row they hold, in bfloat16,
//
//   E_k = exp((x_k - estimated_max) / temperature) * (the soft cap's derivative),
//
// which is 0 in a skipped row. Without one, they hold the gaps in the code of gap_code.cuh.
#pragma once

#include "head/forward_state.cuh"
#include "head/gap_code.cuh"

namespace jax_ops::head {

// Returns sum_exp_minus_one for row r, where a difference of scores times `log2_scale` is an
// exponent of 2. It counts the terms of 1 apart, and so keeps its relative precision however small
// it is.
template <class F>
INLINE float precise_sum_exp_minus_one(const ForwardState<F>& state, int r, const F& x,
                                       float log2_scale) {
  float below_max = 0, at_max = 0, max = state.safe_max(r);
  // The shuffle changes nothing, but keeps the compiler from holding the differences of an earlier
  // loop in registers for this one.
  max = shuffle_xor(max, 1);
  UNROLL for (int i = 0; i < F::kSize; ++i) {
    if (F::row_of(i) != r) continue;
    const float difference = x[i] - max, e = power_of_two(difference * log2_scale);
    difference == 0 ? at_max += 1 : below_max += e;
  }
  return quad_sum(below_max) + larger(quad_sum(at_max) - 1, 0.f);
}

template <class Gemm>
class Exponentials {
  using F = typename Gemm::Fragment;
  using State = ForwardState<F>;

 public:
  explicit Exponentials(const ForwardArguments& arguments)
      : max_(arguments.statistic("max")),
        sum_exp_minus_one_(arguments.statistic("sum_exp_minus_one")),
        entropy_sum_(arguments.statistic("entropy_sum")),
        estimated_max_(arguments.per_row<float>("estimated_max")) {
    const Buffer& stored = arguments.call.result("stored");
    if (!stored.rank) return;
    tile_store_ = {{stored}, arguments.rows, arguments.columns};
    const float softcap = arguments.call.real("softcap");
    inverse_softcap_ = softcap ? 1 / softcap : 0;
    stored_ = !estimated_max_ ? kGaps : softcap ? kCappedExponentials : kExponentials;
    stored.require(!(stored_ == kCappedExponentials && entropy_sum_.data),
                   "must hold gaps for a soft cap with an entropy");
  }

  INLINE void load(State& state) const {
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      if (estimated_max_ && state.has_row(r)) state.estimated_max[r] = estimated_max_[state.row(r)];
    }
  }

  INLINE void apply(const State& state, const F& x) const {
    // Each case has a loop of its own with no branch inside, so that the compiler can fill the
    // latency of the exponentials with the other instructions.
    Sums sums[F::kRows] = {};
    const bool entropy = entropy_sum_.data;
    if (stored_ == kExponentials) {
      entropy ? sum_and_store<kExponentials, true>(state, x, sums)
              : sum_and_store<kExponentials, false>(state, x, sums);
    } else if (stored_ == kNothing) {
      entropy ? sum_and_store<kNothing, true>(state, x, sums)
              : sum_and_store<kNothing, false>(state, x, sums);
    } else if (stored_ == kGaps) {
      entropy ? sum_and_store<kGaps, true>(state, x, sums)
              : sum_and_store<kGaps, false>(state, x, sums);
    } else {
      sum_and_store<kCappedExponentials, false>(state, x, sums);
    }

    float minus_one[F::kRows];
    bool is_confident[F::kRows], any_is_confident = false;
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      minus_one[r] = minus_largest_term(quad_sum(sums[r].exp));
      is_confident[r] = minus_one[r] < kConfident && state.max[r] != -kInfinity<float>;
      any_is_confident |= is_confident[r];
    }
    if (any_lane(any_is_confident)) {
      UNROLL for (int r = 0; r < F::kRows; ++r) {
        if (!any_lane(is_confident[r])) continue;
        const float precise = precise_sum_exp_minus_one(state, r, x, state.log2_scale[r]);
        if (is_confident[r]) minus_one[r] = precise;
      }
    }
    max_.write(state, [&](int r) { return state.max[r]; });
    sum_exp_minus_one_.write(state, [&](int r) { return minus_one[r]; });
    entropy_sum_.write(state, [&](int r) { return quad_sum(sums[r].entropy) * float(kLn2); });
  }

 private:
  enum Stored { kNothing, kExponentials, kCappedExponentials, kGaps };
  // A sum that includes the max's term of 1 has an absolute error of a few times 1e-7. If the other
  // terms are less than this together, which is rare, they are summed again without that term.
  static constexpr float kConfident = 0x1p-7f;

  // These are one thread's partial sums for a row. The gaps in `entropy` are still exponents of 2.
  struct Sums {
    float exp, entropy;
  };

  template <Stored kStored, bool kEntropy>
  INLINE void sum_and_store(const State& state, const F& x, Sums (&sums)[F::kRows]) const {
    // This factor takes an exponential from the tile's max to the estimated max.
    float rescale[F::kRows];
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      const float exponent = (state.safe_max(r) - state.estimated_max[r]) * state.log2_scale[r];
      rescale[r] = state.label[r] == kSkipRow ? 0 : power_of_two(exponent);
    }
    // Adds score i to the sums, and returns the value to store for it.
    const auto add = [&](int i) {
      const int r = F::row_of(i);
      const float tanh = x[i] * inverse_softcap_;
      const float exponent = state.exponent(r, x[i]), e = power_of_two(exponent);
      sums[r].exp += e;
      if (kEntropy) sums[r].entropy -= e * larger(exponent, -kExpCutoff<float>);
      if (kStored == kCappedExponentials) return e * rescale[r] * saturate(1 - tanh * tanh);
      return kStored == kGaps ? exponent : e * rescale[r];
    };
    if constexpr (kStored == kNothing) {
      UNROLL for (int i = 0; i < F::kSize; ++i) add(i);
    } else {
      tile_store_.store(state, [&](int word) {
        const float low = add(2 * word), high = add(2 * word + 1);
        return kStored == kGaps ? encode_gaps(low, high) : pack<BFloat>(low, high);
      });
    }
  }

  typename Gemm::template TileStore<uint16_t, false> tile_store_ = {};
  TileStatistic<float> max_, sum_exp_minus_one_, entropy_sum_;
  const float* estimated_max_;
  float inverse_softcap_ = 0;
  Stored stored_ = kNothing;
};

}  // namespace jax_ops::head
