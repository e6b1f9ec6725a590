// A mean and a variance in one pass.
#pragma once

#include "simd/pack.h"

namespace jax_ops {

// Count, mean and sum of squared deviations, merged as in Chan, Golub and LeVeque (1979). Means
// are taken relative to one of the values, so that equal values have exactly their own mean.
template <class A>
struct Moments {
  Total<A> count = 0, mean = 0, squares = 0;

  // kExact says that a sum of equal values in x is exact.
  template <bool kExact, class At, class V>
  static INLINE Moments of(const At& at, const V& x, bool centred) {
    const A share = reciprocal(A(at.count));
    A mean = 0;
    if (centred) mean = kExact ? sum(x) * share : x[0] + sum(inside(at, x - x[0])) * share;
    const V deviation = inside(at, x - mean);
    return {A(at.count), mean, sum(deviation * deviation)};
  }
  INLINE void merge(const Moments& other) {
    const auto gap = other.mean - mean;
    const auto share = count == 0 ? 1 : other.count * reciprocal(count + other.count);
    squares += other.squares + gap * share * count * gap;
    mean += gap * share;
    count += other.count;
  }
  template <class Peers>
  INLINE void combine(const Peers& peers) {
    const auto all = peers.sum(count), pivot = peers.first(mean);
    const auto common =
        pivot + peers.sum(count * (mean - pivot)) * reciprocal(larger<Total<A>>(all, 1));
    squares = peers.sum(squares + count * (mean - common) * (mean - common));
    count = all, mean = common;
  }
};

}  // namespace jax_ops
