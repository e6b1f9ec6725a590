// Moments computes a mean and a variance in one pass.
#pragma once

#include "simd/pack.h"

namespace jax_ops {

// Holds a count, a mean and a sum of squared deviations, which are merged as in Chan, Golub and
// LeVeque (1979). Means are computed relative to one of the values, so that the mean of equal
// values is exactly that value.
template <class A>
struct Moments {
  Total<A> count = 0, mean = 0, squares = 0;

  // Returns the moments of one pack. kExact says that summing equal values of x has no rounding
  // error. Without `centered`, the mean is taken to be 0.
  template <bool kExact, class At, class V>
  static INLINE Moments of_pack(const At& at, const V& x, bool centered) {
    const A inverse_count = reciprocal(A(at.count));
    A mean = 0;
    if (centered)
      mean = kExact ? sum(x) * inverse_count : x[0] + sum(inside(at, x - x[0])) * inverse_count;
    const V deviation = inside(at, x - mean);
    return {A(at.count), mean, sum(deviation * deviation)};
  }
  INLINE void merge(const Moments& other) {
    const auto delta = other.mean - mean;
    const auto fraction = count == 0 ? 1 : other.count * reciprocal(count + other.count);
    squares += other.squares + delta * fraction * count * delta;
    mean += delta * fraction;
    count += other.count;
  }
  template <class Peers>
  INLINE void combine(const Peers& peers) {
    const auto total_count = peers.sum(count), pivot = peers.first(mean);
    const auto total_mean =
        pivot + peers.sum(count * (mean - pivot)) * reciprocal(larger<Total<A>>(total_count, 1));
    squares = peers.sum(squares + count * (mean - total_mean) * (mean - total_mean));
    count = total_count, mean = total_mean;
  }
};

}  // namespace jax_ops
