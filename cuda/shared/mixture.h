// What the distillation kernels for long and short rows share: the kinds of divergence, and the
// mixture m = student_share * q + teacher_share * p of the Jensen-Shannon divergence (JSD).
#pragma once

#include "ffi/call.h"
#include "simd/math.h"

namespace jax_ops {

// The values of the attribute `divergence`, in the order of DIVERGENCES in distillation.py.
enum Divergence { kForwardKl, kReverseKl, kJsd };

template <class A>
struct MixtureShares {
  A student, teacher;
  // A tiny share makes the divergence tiny too, and `logarithm` near 1 is too coarse for that.
  bool student_is_tiny = student < A(1) / 32, teacher_is_tiny = teacher < A(1) / 32;

  explicit MixtureShares(const Call& call)
      : student(call.real("student_share")), teacher(call.real("teacher_share")) {}

  // Returns log(m / a) for m = (1 - share) * a + share * b and log_ratio = log(b / a). `coarse` is
  // that logarithm with a small absolute error. Near 0 the result has a small relative error too.
  template <class V>
  static INLINE V refine_log(const V& coarse, A share, const V& log_ratio) {
    const V excess = share * (exponential(-at_least(-log_ratio, A(-87))) - A(1));  // m / a - 1
    if constexpr (std::is_same_v<A, double>) {
      return select(log_ratio < A(87), log1p_unit(excess), coarse);
    } else {
      const V series =
          excess * polynomial(excess, 1.f, -1 / 2.f, 1 / 3.f, -1 / 4.f, 1 / 5.f, -1 / 6.f);
      return select(excess < 0.0625f, series, coarse);
    }
  }
};

}  // namespace jax_ops
