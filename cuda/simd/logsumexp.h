// log(sum(exp(x))) in one pass, as a maximum and a sum taken relative to it.
#pragma once

#include "simd/math.h"

namespace jax_ops {

template <class A>
struct LogSumExp {
  A max = -kInfinity<A>;
  Total<A> sum = 0;  // Of exp(x - reference()).

  // Finite, so that a stretch of -inf adds 0 and not NaN.
  INLINE A reference() const { return larger(max, kLowest<A>); }

  // `new_max` is at least max.
  INLINE void raise(A new_max) {
    const A before = reference();
    max = new_max;
    sum *= exponential(before - reference());
  }

  template <int N>
  INLINE void add(const Vec<A, N>& x) {
    const A top = largest(x);
    if (top > max) raise(top);
    sum += jax_ops::sum(exponential(x - reference()));
  }

  template <class Peers>
  INLINE void combine(const Peers& peers) {
    raise(peers.max(max));
    sum = peers.sum(sum);
  }
};

}  // namespace jax_ops
