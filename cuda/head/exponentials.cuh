// The last step of the forward epilogue, which takes one exponential per score and uses it for both
// the softmax's sums and the gradient. With the scores x and  gap_k = (max - x_k) / temperature,
// it writes the label's score for each row, and for each row and tile
//
//   max,   sum_exp_minus_one = sum_k exp(-gap_k) - 1,   exp_weighted_gap = sum_k exp(-gap_k) gap_k.
//
// Only an entropy needs the third. If the call has a `reference` for each row, the step also stores
// a [rows, classes] array of 16-bit values, from which Python makes the logits' gradient:
//
//   E_k = exp((x_k - reference) / temperature) * (the soft cap's derivative),   in bfloat16,
//
// or with the attribute stores_tanh, x_k / softcap in fixed point. The label's entry is stored as
// 0.
#pragma once

#include "head/forward_tile.cuh"

namespace jax_ops::head {

// A tanh is stored as the uint16 round(kTanhScale * (1 + tanh)). A score of -inf is stored as 0.
constexpr float kTanhScale = 32767;

template <class Gemm, bool kCapped>
class Exponentials {
  using F = typename Gemm::Fragment;
  using Tile = ForwardTile<F>;

 public:
  explicit Exponentials(const ForwardArguments& arguments)
      : max_(arguments.statistic("max")),
        sum_exp_minus_one_(arguments.statistic("sum_exp_minus_one")),
        exp_weighted_gap_(arguments.statistic("exp_weighted_gap")),
        label_score_(
            data_of<float>(arguments.call.result("label_score").require_size(arguments.rows))),
        reference_(arguments.per_row<float>("reference")),
        softcap_(arguments.call.real("softcap")),
        stores_tanh_(arguments.call.integer("stores_tanh")) {
    if (!reference_) return;
    const Buffer& stored = arguments.call.result("stored");
    stored.require(!(kCapped && exp_weighted_gap_.data), "cannot go with a cap and an entropy");
    tile_store_ = {{stored}, arguments.rows, arguments.classes};
  }

  INLINE void load(Tile& tile) const {
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      if (reference_ && tile.has_row(r)) tile.reference[r] = reference_[tile.row(r)];
    }
  }

  INLINE void apply(const Tile& tile, F& x) const {
    Sums sums[F::kRows];
    UNROLL for (int r = 0; r < F::kRows; ++r) sums[r] = take_out_label(tile, r, x);
    // Each case has a loop of its own with no branch inside, so that the compiler can fill the
    // latency of the exponentials with the other instructions.
    const bool entropy = exp_weighted_gap_.data;
    if (!reference_) {
      entropy ? sum_and_store<kNothing, true>(tile, x, sums)
              : sum_and_store<kNothing, false>(tile, x, sums);
    } else if constexpr (kCapped) {
      stores_tanh_ ? sum_and_store<kTanh, false>(tile, x, sums)
                   : sum_and_store<kExponentials, false>(tile, x, sums);
    } else {
      entropy ? sum_and_store<kExponentials, true>(tile, x, sums)
              : sum_and_store<kExponentials, false>(tile, x, sums);
    }
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      max_.write(tile, r, tile.max[r]);
      // A row that is all -inf has no largest term of 1 to leave out, and its sum is defined as 0.
      const bool is_empty = tile.max[r] == -kInfinity<float>;
      sum_exp_minus_one_.write(tile, r, quad_sum(sums[r].exp_minus_one) + is_empty);
      if (entropy) exp_weighted_gap_.write(tile, r, quad_sum(sums[r].exp_gap) * float(kLn2));
    }
  }

 private:
  enum Stored { kNothing, kExponentials, kTanh };
  // These are one thread's partial sums for a row. The gaps in exp_gap are exponents of 2.
  struct Sums {
    float exp_minus_one, exp_gap;
  };

  // Writes the label's score, replaces it by -inf in the fragment, and returns the initial values
  // of the thread's sums. One thread of the quad subtracts the 1. If the label is in this tile,
  // that is the thread that holds the label's term. Where the label has nearly all of the
  // probability, the two cancel exactly, and the other classes' tiny terms are added to 0 and keep
  // their precision.
  INLINE Sums take_out_label(const Tile& tile, int r, F& x) const {
    const int column = tile.label[r] - tile.n, offset = tile.label[r] - tile.first_column();
    if (column < 0 || column >= F::kWidth) return {tile.is_first_in_quad() ? -1.f : 0, 0};
    if (!F::has_offset(offset)) return {};
    float score = 0;
    UNROLL for (int i = 0; i < F::kSize; ++i) {
      if (F::row_of(i) == r && F::offset_of(i) == offset) score = x[i], x[i] = -kInfinity<float>;
    }
    label_score_[tile.row(r)] = score;
    const float gap = (tile.finite_max[r] - score) * tile.log2_scale[r], e = power_of_two(-gap);
    return {e - 1, e * smaller(gap, kExpCutoff<float>)};
  }

  template <Stored kStored, bool kEntropy>
  INLINE void sum_and_store(const Tile& tile, const F& x, Sums (&sums)[F::kRows]) const {
    const float inverse_softcap = kCapped ? 1 / softcap_ : 0;
    // This factor takes an exponential from the tile's max to the reference.
    float to_reference[F::kRows];
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      const float exponent = (tile.finite_max[r] - tile.reference[r]) * tile.log2_scale[r];
      to_reference[r] = tile.label[r] == kSkipRow ? 0 : power_of_two(exponent);
    }
    // Adds score i to the sums, and returns the value to store for it.
    const auto add = [&](int i) {
      const int r = F::row_of(i);
      const float exponent = (x[i] - tile.finite_max[r]) * tile.log2_scale[r];
      const float e = power_of_two(exponent), tanh = larger(x[i] * inverse_softcap, -1.f);
      sums[r].exp_minus_one += e;
      if (kEntropy) sums[r].exp_gap -= e * larger(exponent, -kExpCutoff<float>);
      // Adding 1.5 * 2^23 to a float leaves its rounded integer value in the low bits.
      if (kStored == kTanh) return tanh * kTanhScale + (0x1.8p23f + kTanhScale);
      return kCapped ? e * to_reference[r] * (1 - tanh * tanh) : e * to_reference[r];
    };
    if constexpr (kStored == kNothing) {
      UNROLL for (int i = 0; i < F::kSize; ++i) add(i);
    } else {
      tile_store_.store(tile, [&](int word) {
        const float low = add(2 * word), high = add(2 * word + 1);
        return kStored == kTanh
                   ? (bit_cast<uint32_t>(low) & 0xffff) | bit_cast<uint32_t>(high) << 16
                   : pack_bfloat16(low, high);
      });
    }
  }

  typename Gemm::template TileStore<BFloat, false> tile_store_ = {};
  TileStatistic<float> max_, sum_exp_minus_one_, exp_weighted_gap_;
  float* label_score_;
  const float* reference_;
  float softcap_;
  bool stores_tanh_;
};

}  // namespace jax_ops::head
