// Draws one class of a narrow row. It finds a threshold by bisection, and it enters every kept
// class in the race.
#pragma once

#include "sampling/draw.h"
#include "sampling/row_slice.h"

namespace jax_ops {

// Visits every logit of a slice, a pack at a time.
struct AllLogits {
  using V = RowSlice::V;
  const RowSlice& slice;

  template <class F>
  INLINE void for_each(F f) const {
    NO_UNROLL for (int i = 0; i < slice.length; i += V::kSize)
        f(V::generate([&](int lane) { return slice.x[i + lane]; }));
  }
};

// Visits only the logits from a threshold on, one at a time. That is faster if they are few.
struct KeptLogits {
  using V = OneRegister;
  static constexpr int kWords = RowSlice::kMaxLength / 32;
  const RowSlice& slice;
  LaneBits is_kept[kWords] = {};

  INLINE KeptLogits(const RowSlice& slice, float threshold) : slice(slice) {
    UNROLL for (int word = 0; word < kWords; ++word) {
      UNROLL_BY_4 for (int i = 32 * word; i < smaller(32 * word + 32, slice.length); ++i)
          is_kept[word] |= LaneBits(slice.x[i] >= threshold) << i % 32;
    }
  }
  template <class F>
  INLINE void for_each(F f) const {
    UNROLL for (int word = 0; word < kWords; ++word) {
      for_each_lane(is_kept[word], [&](int i) {
        f(V::generate([&](int lane) { return lane ? -kInfinity<float> : slice.x[32 * word + i]; }));
      });
    }
  }
};

class NarrowRowSampler {
 public:
  INLINE explicit NarrowRowSampler(const RowSlice& slice) : slice_(slice) {
    UNROLL for (int i = 0; i < RowSlice::kPadding; ++i) slice.x[-1 - i] =
        slice.x[slice.length + i] = -kInfinity<float>;
  }

  INLINE Statistics first_pass(const Options& options, bool with_aux) const {
    const bool with_sum = options.needs_sum(slice_.row_width, with_aux);
    Statistics statistics;
    all().for_each([&](const auto& x) { statistics.add(options, x, with_sum); });
    return slice_.reduce(statistics, options);
  }

  // Draws from a valid row.
  template <class Task>
  INLINE Outcome run(const Task& task, const Weights& weights, float sum_exp) const {
    const Options& options = weights.options;
    const bool has_top_k = options.has_top_k(slice_.row_width);
    float threshold = larger(task.floor(), kLowest<float>);
    if (has_top_k) threshold = bisect(all(), threshold, weights.max_logit, options.top_k, Count());
    const auto apply_top_p = [&](const auto& logits) LONG_LAMBDA {
      const float total = has_top_k ? kept_weight(logits, weights, threshold, 0) : sum_exp;
      return bisect(logits, threshold, weights.max_logit, options.top_p * total,
                    [&](const auto& x) { return weights.of(x); });
    };
    if (options.top_p < 1) {
      const bool keeps_few = has_top_k && options.top_k <= slice_.row_width / 4;
      threshold = keeps_few ? apply_top_p(KeptLogits(slice_, threshold)) : apply_top_p(all());
    }
    const Leader leader =
        options.is_greedy ? first_with(weights.max_logit) : race(task, weights, threshold);
    const bool needs_weight = task.with_aux() && (threshold > kLowest<float> || options.min_p > 0);
    return {slice_.reduce(leader),
            needs_weight ? kept_weight(all(), weights, threshold, options.min_p) : 0};
  }

 private:
  // The weight of the classes from a pivot on, and the two logits that are nearest to the pivot.
  struct Split {
    float weight, minus_lowest_above, highest_below;

    template <class Reducer>
    INLINE void combine(const Reducer& reducer) {
      weight = reducer.sum(weight), minus_lowest_above = reducer.max(minus_lowest_above);
      highest_below = reducer.max(highest_below);
    }
  };

  // Gives every class the weight 1.
  struct Count {
    INLINE float operator()(const AllLogits::V&) const { return 1; }
  };

  INLINE AllLogits all() const { return {slice_}; }

  template <class Logits, class V = typename Logits::V>
  INLINE float kept_weight(const Logits& logits, const Weights& weights, float threshold,
                           float min_p) const {
    V total = 0;
    logits.for_each([&](const V& x) { total = total + weights.kept(x, threshold, min_p); });
    return slice_.reduce(Sums<float, 1>{{sum(total)}}).value[0];
  }

  // Returns the largest logit from which on the classes weigh `wanted`, but no less than `low`.
  // Each step moves one end to a logit, so the steps are about log2 of the logits in between.
  template <class Logits, class Weigh, class V = typename Logits::V>
  INLINE float bisect(const Logits& logits, float low, float high, float wanted,
                      Weigh weigh) const {
    float low_root = 0, high_root = 0, fraction = 0.5f;
    NO_UNROLL while (low < high) {
      const float guess = low * (1 - fraction) + high * fraction,
                  pivot = low < guess && guess < high ? guess : high;
      V weight = 0, minus_above = -high, below = -kInfinity<float>;
      logits.for_each([&](const V& x) {
        weight = select(x >= pivot, weight + weigh(x), weight);
        minus_above = select(x >= pivot, larger(minus_above, -x), minus_above);
        below = select(x >= pivot, below, larger(below, x));
      });
      const Split split = slice_.reduce(Split{sum(weight), largest(minus_above), largest(below)});
      split.weight >= wanted ? low = -split.minus_lowest_above : high = split.highest_below;
      if constexpr (std::is_same_v<Weigh, Count>) {
        // The square root of a count is about linear in the logit, so interpolating it saves about
        // a quarter of the steps. Weights are too uneven for that.
        if (split.weight == wanted) break;
        (split.weight > wanted ? low_root : high_root) = ::sqrtf(split.weight);
        if (low_root > 0)
          fraction = clamp((low_root - ::sqrtf(wanted)) / (low_root - high_root), 0.125f, 0.875f);
      }
    }
    return low;
  }

  // These two return the leader of this thread's slice.
  INLINE Leader first_with(float logit) const {
    for (int i = 0; i < slice_.length; ++i) {
      if (slice_.x[i] == logit) return {1, slice_.begin + i};
    }
    return {};
  }
  template <class Task>
  INLINE Leader race(const Task& task, const Weights& weights, float threshold) const {
    constexpr int kClasses = RaceNoise::kClasses, kGroupSize = RaceNoise::kGroupSize;
    const RaceNoise noise = task.noise();

    const int first_class = task.first_class() + slice_.begin, length = slice_.length;
    Leader leader;
    RaceNoise::Least least{};
    NO_UNROLL for (int start = -(first_class & (kClasses - 1)), group = -1; start < length;
                   start += kClasses) {
      // The threads of a warp skip ahead separately, and then call Philox together.
      Leader::Classes logits;
      NO_UNROLL for (;; start += kClasses) {
        logits = Leader::Classes::generate(
            [&](int lane) { return slice_.x[start + RaceNoise::class_in(lane)]; });
        if (largest(logits) >= threshold || start + kClasses >= length) break;
      }
      const int first = first_class + start;
      if (const int next = uint32_t(first) / kGroupSize; next != group)
        least = noise.least_of(group = next);
      leader.enter_after(slice_.begin + start,
                         weights.kept(logits, threshold, weights.options.min_p),
                         noise.variates(first, least));
    }
    return leader;
  }

  const RowSlice& slice_;
};

}  // namespace jax_ops
