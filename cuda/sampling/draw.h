// The math of `sample`, which the kernels for wide and for narrow rows share. With x the scores,
//   weight_c = exp((x_c - max) / temperature),
// and of the classes that are kept, the one with the largest weight_c / E_c is drawn.
// exponential_race.h defines the random variates E_c.
#pragma once

#include "ffi/record.h"
#include "sampling/exponential_race.h"
#include "simd/online_softmax.h"

namespace jax_ops {

using OneRegister = Vec<float, kLanes<float>>;

// One row's options.
struct Options {
  float softcap, inverse_temperature, top_p, min_p;
  int top_k;
  bool is_greedy, is_valid;

  INLINE bool has_top_k(int width) const { return 0 < top_k && top_k < width; }
  // After top k, top p needs only the sum over the classes that are left.
  INLINE bool needs_sum(int width, bool with_aux) const {
    return with_aux || (top_p < 1 && !has_top_k(width));
  }
  template <class V>
  INLINE V scores(const V& logits) const {
    if (softcap == 0) return logits;
    if constexpr (kOnGpu && V::kSize > 4) {
      // Capping one half after the other takes far fewer registers.
      struct Halves {
        Vec<float, V::kSize / 2> low, high;
      };
      const auto x = bit_cast<Halves>(logits);
      return bit_cast<V>(Halves{scores(x.low), scores(x.high)});
    } else {
      return SoftCap<V>(logits, softcap, reciprocal(softcap)).value;
    }
  }
};

// The result of the first pass. Even without the softmax's sum, that is NaN if a logit is.
struct Statistics {
  OnlineSoftmax<float, /*kMinusOne=*/true> softmax;
  float max_logit = -kInfinity<float>, minus_min_logit = -kInfinity<float>;

  INLINE bool is_valid(const Options& options) const {
    const bool is_finite = max_logit < kInfinity<float> || options.softcap != 0;
    return options.is_valid && is_finite && softmax.sum < kInfinity<float>;
  }

  // Returns the largest of the logits.
  template <class V>
  INLINE float add(const Options& options, const V& logits, bool with_sum) {
    const float largest_logit = largest_or_nan(logits);
    max_logit = larger(largest_logit, max_logit);
    if (with_sum) add_to_sum(options, logits, largest_logit);
    if (!with_sum && largest_logit != largest_logit) softmax.sum = kNaN<float>;
    return largest_logit;
  }

  template <class V>
  INLINE void add_to_sum(const Options& options, const V& logits, float largest_logit) {
    const Temperature<float> temperature{options.inverse_temperature, true};
    const V x = options.scores(logits);
    const float pack_max = options.softcap != 0 ? largest(x) : largest_logit;
    const bool has_new_max = pack_max > softmax.max;
    if (has_new_max) softmax.raise_max(pack_max, temperature);
    const V e = exponential_of_product(x - softmax.safe_max(), temperature.inverse);
    const float terms = sum(e) - float(has_new_max);
    softmax.sum += has_new_max && terms < kCancelled ? sum_without_argmax(e) : terms;
  }

  template <class Reducer>
  INLINE void combine(const Reducer& reducer, const Options& options) {
    const float new_max = reducer.max(softmax.max);
    softmax.combine(reducer, new_max,
                    [&] { softmax.raise_max(new_max, {options.inverse_temperature, true}); });
    max_logit = reducer.max(max_logit), minus_min_logit = reducer.max(minus_min_logit);
  }
};

// Computes weight = exp((score - max) / temperature).
struct Weights {
  Options options;
  float max_logit, max_score;

  INLINE Weights(const Options& options, float max_logit)
      : options(options),
        max_logit(max_logit),
        max_score(options.scores(OneRegister(max_logit))[0]) {}

  // Returns score - max. Rounding in the soft cap must not lift a score above the largest logit's.
  template <class V>
  INLINE V shifted(const V& logits) const {
    if (options.softcap == 0) return logits - max_logit;
    const V difference = options.scores(logits) - max_score;
    return select(logits < max_logit && difference < 0.f, difference, 0.f);
  }
  template <class V>
  INLINE V of(const V& logits) const {
    return exponential_of_product(shifted(logits), options.inverse_temperature);
  }
  INLINE float of_one(float logit) const { return of(OneRegister(logit))[0]; }
  // Returns 0 for a logit below the threshold, and for a weight below min_p.
  template <class V>
  INLINE V kept(const V& logits, float threshold, float min_p) const {
    const V e = of(logits);
    return select(logits >= threshold && e >= min_p, e, 0.f);
  }
};

// The class that leads the race. Of two with the same rate, the one in the lower column leads.
struct Leader {
  float rate = 0;  // This is weight / E, the inverse of the arrival time.
  int column = INT32_MAX;

  INLINE void offer(float new_rate, int new_column) {
    if (new_rate > rate || (new_rate == rate && new_column < column))
      rate = new_rate, column = new_column;
  }
  // Enters the RaceNoise::kClasses classes from column `start` on, with the weights that they have
  // kept. Both Vecs have their lanes in the order of RaceNoise::variates.
  using Classes = Vec<float, RaceNoise::kClasses>;
  INLINE void enter(int start, const Classes& weights, const Classes& variates) {
    const Classes rates = weights * reciprocal(variates);
    const float best = largest(rates);
    for_each_lane(lane_bits(rates == best),
                  [&](int lane) { offer(best, start + RaceNoise::class_in(lane)); });
  }

  // Acts like `enter` for classes that come after all earlier ones, and so lose every tie.
  INLINE void enter_after(int start, const Classes& weights, const Classes& variates) {
    if constexpr (!kOnGpu) return enter(start, weights, variates);
    const Classes rates = weights * reciprocal(variates);
    UNROLL for (int lane = 0; lane < Classes::kSize; ++lane) {
      if (rates[lane] > rate) rate = rates[lane], column = start + lane;
    }
  }

  template <class Reducer>
  INLINE void combine(const Reducer& reducer) {
    const float best = reducer.max(rate);
    column = -reducer.max(rate == best ? -column : -INT32_MAX), rate = best;
  }
};

struct Outcome {
  Leader winner;
  float kept_weight = 0;  // This is 0 if every class is kept, or if the call has no use for it.
};

// The results, which start as those of a row without classes. Those from `gap` on let the caller
// merge the draws from shards of the classes.
struct Draw {
  int32_t ids = -1;
  float log_probs = kNaN<float>, truncated_log_probs = kNaN<float>;
  float gap = 0;  // This is -log(weight) of the drawn class.
  float max = -kInfinity<float>, sum_exp_minus_one = 0, kept_weight = 0;
  // This is the winner's log(weight / E), or in a greedy row its logit.
  float log_rate = -kInfinity<float>;
  FIELDS(ids, log_probs, truncated_log_probs, gap, max, sum_exp_minus_one, kept_weight, log_rate)

  // Sets the remaining results, once `max` and `sum_exp_minus_one` are set. The winner has `logit`.
  INLINE void set_aux(const Weights& weights, const Outcome& outcome, float logit) {
    const float kept = outcome.kept_weight;
    const float log_sum = ::log1pf(sum_exp_minus_one);
    gap = -weights.shifted(OneRegister(logit))[0] * weights.options.inverse_temperature;
    kept_weight = kept > 0 ? kept : 1 + sum_exp_minus_one;
    log_probs = -gap - log_sum;
    truncated_log_probs = -gap - (kept > 0 ? clamp(::logf(kept), 0, log_sum) : log_sum);
    log_rate = weights.options.is_greedy ? logit : ::logf(outcome.winner.rate);
  }
};

}  // namespace jax_ops
