// The mixture m = student_share * q + teacher_share * p of the Jensen-Shannon divergence.
#pragma once

#include "ffi/call.h"
#include "simd/math.h"

namespace jax_ops {

template <class A>
struct Shares {
  A student, teacher;
  // With a tiny share the divergence is tiny too, and a plain logarithm near 1 is too coarse.
  bool student_is_tiny = student < A(1) / 32, teacher_is_tiny = teacher < A(1) / 32;

  explicit Shares(const Call& call)
      : student(call.real("student_share")), teacher(call.real("teacher_share")) {}

  // log(m / a), where m = (1 - share) * a + share * b, lead = log(b / a), and `coarse` is that
  // logarithm with a small absolute error. Near 0 the result has a small relative error instead.
  template <class V>
  static INLINE V refined(const V& coarse, A share, const V& lead) {
    const V excess = share * (exponential(-at_least(-lead, A(-87))) - A(1));
    if constexpr (std::is_same_v<A, double>) {
      return select(lead < A(87), log1p_unit(excess), coarse);
    } else {
      const V series =
          excess * polynomial(excess, 1.f, -1 / 2.f, 1 / 3.f, -1 / 4.f, 1 / 5.f, -1 / 6.f);
      return select(excess < 0.0625f, series, coarse);
    }
  }
};

}  // namespace jax_ops
