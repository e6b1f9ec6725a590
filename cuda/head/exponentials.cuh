// The last step of the forward epilogue, which takes one exponential per score and uses it for both
// the softmax's sums and the gradient. With the scores x and  gap_k = (max - x_k) / temperature,
// it writes the label's score for each row, and for each row and tile
//
//   max,   sum_exp_minus_one = sum_k exp(-gap_k) - 1,   entropy_sum = sum_k exp(-gap_k) * gap_k.
//
// If the call has an `estimated_max` for each row, the step also writes "stored". That has 16 bits
// for each logit, from which Python makes the logits' gradient. They hold, in bfloat16,
//
//   E_k = exp((x_k - estimated_max) / temperature) * (the soft cap's derivative),
//
// or with the attribute stores_tanh, they hold x_k / softcap in fixed point. Either way, the
// label's entry and all of a skipped row are 0.
#pragma once

#include "head/forward_state.cuh"

namespace jax_ops::head {

// A tanh is stored as the uint16 round(kTanhScale * (1 + tanh)). A score of -inf is stored as 0.
constexpr float kTanhScale = 32767;

template <class Gemm, bool kCapped>
class Exponentials {
  using F = typename Gemm::Fragment;
  using State = ForwardState<F>;

 public:
  explicit Exponentials(const ForwardArguments& arguments)
      : max_(arguments.statistic("max")),
        sum_exp_minus_one_(arguments.statistic("sum_exp_minus_one")),
        entropy_sum_(arguments.statistic("entropy_sum")),
        label_score_(
            data_of<float>(arguments.call.result("label_score").require_size(arguments.rows))),
        estimated_max_(arguments.per_row<float>("estimated_max")),
        softcap_(arguments.call.real("softcap")),
        stores_tanh_(arguments.call.integer("stores_tanh")) {
    if (!estimated_max_) return;
    const Buffer& stored = arguments.call.result("stored");
    stored.require(!(kCapped && entropy_sum_.data), "cannot go with a cap and an entropy");
    tile_store_ = {{stored}, arguments.rows, arguments.columns};
  }

  INLINE void load(State& state) const {
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      if (estimated_max_ && state.has_row(r)) state.estimated_max[r] = estimated_max_[state.row(r)];
    }
  }

  INLINE void apply(const State& state, F& x) const {
    Sums sums[F::kRows];
    UNROLL for (int r = 0; r < F::kRows; ++r) sums[r] = take_out_label(state, r, x);
    // Each case has a loop of its own with no branch inside, so that the compiler can fill the
    // latency of the exponentials with the other instructions.
    const bool entropy = entropy_sum_.data;
    if (!estimated_max_) {
      entropy ? sum_and_store<kNothing, true>(state, x, sums)
              : sum_and_store<kNothing, false>(state, x, sums);
    } else if constexpr (kCapped) {
      stores_tanh_ ? sum_and_store<kTanh, false>(state, x, sums)
                   : sum_and_store<kExponentials, false>(state, x, sums);
    } else {
      entropy ? sum_and_store<kExponentials, true>(state, x, sums)
              : sum_and_store<kExponentials, false>(state, x, sums);
    }
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      max_.write(state, r, state.max[r]);
      // A row that is all -inf has no largest term of 1 to leave out, and its sum is defined as 0.
      const bool is_empty = state.max[r] == -kInfinity<float>;
      sum_exp_minus_one_.write(state, r, quad_sum(sums[r].exp_minus_one) + is_empty);
      if (entropy) entropy_sum_.write(state, r, quad_sum(sums[r].entropy_sum) * float(kLn2));
    }
  }

 private:
  enum Stored { kNothing, kExponentials, kTanh };
  // These are one thread's partial sums for a row. The gaps in entropy_sum are still exponents
  // of 2.
  struct Sums {
    float exp_minus_one, entropy_sum;
  };

  // Writes the label's score, replaces it by -inf in the fragment, and returns the initial values
  // of the thread's sums. Exactly one thread of the quad starts with the -1 of sum_exp_minus_one.
  // If the label is in this tile, it is the thread that holds the label. In a confident row, the
  // label's exp(0) and that -1 then cancel exactly, and the other classes' tiny terms are added to
  // 0.
  INLINE Sums take_out_label(const State& state, int r, F& x) const {
    const int column = state.label[r] - state.n, offset = state.label[r] - state.first_column();
    if (column < 0 || column >= F::kWidth) return {state.is_first_in_quad() ? -1.f : 0, 0};
    if (!F::has_offset(offset)) return {};  // Another thread of the quad holds the label.
    float score = 0;
    UNROLL for (int i = 0; i < F::kSize; ++i) {
      if (F::row_of(i) == r && F::offset_of(i) == offset) score = x[i], x[i] = -kInfinity<float>;
    }
    label_score_[state.row(r)] = score;
    const float gap = (state.safe_max[r] - score) * state.log2_scale[r], e = power_of_two(-gap);
    return {e - 1, e * smaller(gap, kExpCutoff<float>)};
  }

  template <Stored kStored, bool kEntropy>
  INLINE void sum_and_store(const State& state, const F& x, Sums (&sums)[F::kRows]) const {
    const float inverse_softcap = kCapped ? 1 / softcap_ : 0;
    // This factor takes an exponential from the tile's max to the estimated max.
    float rescale[F::kRows];
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      const float exponent = (state.safe_max[r] - state.estimated_max[r]) * state.log2_scale[r];
      rescale[r] = state.label[r] == kSkipRow ? 0 : power_of_two(exponent);
    }
    // Adds score i to the sums, and returns the value to store for it.
    const auto add = [&](int i) {
      const int r = F::row_of(i);
      const float exponent = (x[i] - state.safe_max[r]) * state.log2_scale[r];
      const float e = power_of_two(exponent), tanh = larger(x[i] * inverse_softcap, -1.f);
      sums[r].exp_minus_one += e;
      if (kEntropy) sums[r].entropy_sum -= e * larger(exponent, -kExpCutoff<float>);
      // Adding 1.5 * 2^23 to a float leaves its rounded integer value in the low bits.
      if (kStored == kTanh) return tanh * kTanhScale + (0x1.8p23f + kTanhScale);
      return kCapped ? e * rescale[r] * (1 - tanh * tanh) : e * rescale[r];
    };
    if constexpr (kStored == kNothing) {
      UNROLL for (int i = 0; i < F::kSize; ++i) add(i);
    } else {
      tile_store_.store(state, [&](int word) {
        const float low = add(2 * word), high = add(2 * word + 1);
        return kStored == kTanh
                   ? (bit_cast<uint32_t>(low) & 0xffff) | bit_cast<uint32_t>(high) << 16
                   : pack_bfloat16(low, high);
      });
    }
  }

  typename Gemm::template TileStore<BFloat, false> tile_store_ = {};
  TileStatistic<float> max_, sum_exp_minus_one_, entropy_sum_;
  float* label_score_;
  const float* estimated_max_;
  float softcap_;
  bool stores_tanh_;
};

}  // namespace jax_ops::head
