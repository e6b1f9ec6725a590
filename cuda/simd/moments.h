// Moments computes a mean and a variance in one pass.
#pragma once

#include "simd/pack.h"

namespace jax_ops {

// Holds a count, a mean and a sum of squared deviations, which are merged as in Chan, Golub and
// LeVeque (1979). Means are computed relative to one of the values, so that the mean of equal
// values is exactly that value.
template <class A>
struct Moments {
  RunningSum<A> count = 0, mean = 0, squares = 0;

  // Returns the moments of one pack. kExact says that summing equal values of x has no rounding
  // error. Without `centered`, the mean is taken to be 0.
  template <bool kExact, class Pack, class V>
  static INLINE Moments of_pack(const Pack& pack, const V& x, bool centered) {
    const A inverse_count = reciprocal(A(pack.count));
    A mean = 0;
    if (centered)
      mean =
          kExact ? sum(x) * inverse_count : x[0] + sum(mask_lanes(pack, x - x[0])) * inverse_count;
    const V deviation = mask_lanes(pack, x - mean);
    return {A(pack.count), mean, sum(deviation * deviation)};
  }
  INLINE void merge(const Moments& other) {
    const auto delta = other.mean - mean;
    const auto fraction = count == 0 ? 1 : other.count * reciprocal(count + other.count);
    squares += other.squares + delta * fraction * count * delta;
    mean += delta * fraction;
    count += other.count;
  }
  template <class Reducer>
  INLINE void combine(const Reducer& reducer) {
    const auto total_count = reducer.sum(count), pivot = reducer.first(mean);
    const auto total_mean = pivot + reducer.sum(count * (mean - pivot)) *
                                        reciprocal(larger<RunningSum<A>>(total_count, 1));
    squares = reducer.sum(squares + count * (mean - total_mean) * (mean - total_mean));
    count = total_count, mean = total_mean;
  }
};

}  // namespace jax_ops
