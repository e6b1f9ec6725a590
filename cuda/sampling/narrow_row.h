// One thread draws one class of a narrow row. It finds a threshold by stepping down from each
// distinct logit to the next, and it enters every class in the race.
#pragma once

#include "sampling/draw.h"

namespace jax_ops {

class NarrowRowSampler {
  using V = OneRegister;

 public:
  // `x` has room for a whole number of registers.
  INLINE NarrowRowSampler(float* x, int width) : x_(x), width_(width) {
    for (int i = width; i % V::kSize != 0; ++i) x_[i] = -kInfinity<float>;
  }

  INLINE Statistics first_pass(const Options& options, bool with_aux) const {
    const bool with_sum = options.needs_sum(width_, with_aux);
    Statistics statistics;
    for_each([&](const V& x) { statistics.add(options, x, with_sum); });
    return statistics;
  }

  // Draws from a valid row.
  template <class Task>
  INLINE Outcome run(const Task& task, const Weights& weights, float sum_exp) const {
    const Options& options = weights.options;
    const float floor = larger(task.floor(), kLowest<float>);
    float threshold = floor;
    if (options.has_top_k(width_))
      threshold = step_down(weights.max_logit, threshold, options.top_k, [](float) { return 1.f; });
    if (options.top_p < 1) {
      const float total = options.has_top_k(width_) ? kept_weight(weights, threshold, 0) : sum_exp;
      threshold = step_down(weights.max_logit, threshold, options.top_p * total,
                            [&](float logit) { return weights.of_one(logit); });
    }

    Leader leader;
    if (options.is_greedy) {
      for (leader.column = 0; x_[leader.column] != weights.max_logit;) ++leader.column;
    } else {
      const RaceNoise noise = task.noise();
      constexpr int kClasses = RaceNoise::kClasses, kGroupSize = RaceNoise::kGroupSize;
      const int first_class = task.first_class();
      RaceNoise::Least least{};
      NO_UNROLL for (int start = -(first_class % kClasses); start < width_; start += kClasses) {
        const int first = first_class + start;
        if (start <= 0 || first % kGroupSize == 0) least = noise.least_of(first / kGroupSize);
        const auto logits = entrants(start, width_, [&](int column) { return x_[column]; });
        leader.enter(start, weights.kept(logits, threshold, options.min_p),
                     noise.variates(first, least));
      }
    }
    const bool needs_weight = task.with_aux() && (threshold > kLowest<float> || options.min_p > 0);
    return {leader, needs_weight ? kept_weight(weights, threshold, options.min_p) : 0};
  }

 private:
  template <class F>
  INLINE void for_each(F f) const {
    NO_UNROLL for (int i = 0; i < width_; i += V::kSize)
        f(V::generate([&](int lane) { return x_[i + lane]; }));
  }

  INLINE float kept_weight(const Weights& weights, float threshold, float min_p) const {
    V total = 0;
    for_each([&](const V& x) { total = total + weights.kept(x, threshold, min_p); });
    return sum(total);
  }

  // Returns the largest logit from which on the classes weigh `wanted`, but no less than `floor`.
  template <class Weigh>
  INLINE float step_down(float logit, float floor, float wanted, Weigh weigh) const {
    for (float total = 0;;) {
      V ties = 0, next = -kInfinity<float>;
      for_each([&](const V& x) {
        ties = ties + select(x == logit, 1.f, 0.f);
        next = larger(next, select(x < logit, x, -kInfinity<float>));
      });
      total += sum(ties) * weigh(logit);
      if (total >= wanted || largest(next) < floor) return logit;
      logit = largest(next);
    }
  }

  float* const x_;
  const int width_;
};

}  // namespace jax_ops
