// The online softmax, which finds in one pass over scores x
//   max = max_k x_k,   sum_exp = sum_k exp(-gap_k),   where gap_k = (max - x_k) / temperature.
// When a larger maximum arrives, every gap so far grows by the same shift:
//   shift = (new_max - max) / temperature,   sum_exp <- sum_exp * exp(-shift),   max <- new_max.
// Threads merge their states by raising each to the largest maximum, and then adding the sums.
// A loss that keeps further sums over the gaps updates them from the same shift.
#pragma once

#include "simd/math.h"

namespace jax_ops {

template <class A>
struct Temperature {
  A inverse = 1;
  // A GPU kernel knows this at compile time, so that one without a temperature pays nothing.
  bool applies = false;

  template <class Values>
  INLINE Values divide(const Values& x) const {
    return applies || !kOnGpu ? unfused_multiply(x, inverse) : x;
  }
};

// Returns a maximum that is safe to subtract. It is finite even if every score is -inf, so that
// such scores add exp(-inf) = 0 and not NaN.
template <class A>
INLINE A safe(A max) {
  return larger(max, kLowest<A>);
}

// A row is confident if its sum_exp - 1 is below this. Only the argmax of such a row has an
// exp(-gap) that is this large.
constexpr float kConfident = 0.5f;

// A pack that has a new argmax adds sum(e) - 1 to sum_exp - 1, where e = exp(-gap). If the result
// is below kCancelled, that subtraction has lost its precision, and sum_without_argmax(e) has not.
// Each loss writes that test itself, after its cheaper conditions. In a shared function GCC would
// test the sum first, with an unpredictable branch that costs up to 15%.
constexpr float kCancelled = 0.0625f;
template <class A, int N>
INLINE A sum_without_argmax(const Vec<A, N>& e) {
  return sum(select(e < A(kConfident), e, A(0)));
}

// The argmax adds exactly 1 to sum_exp, which in a confident row rounds away what the other classes
// add. With kMinusOne the running sum therefore leaves that 1 out.
template <class A, bool kMinusOne = false>
struct OnlineSoftmax {
  A max = -kInfinity<A>;
  RunningSum<A> sum = 0;

  INLINE A safe_max() const { return safe(max); }
  // Both sums are 0 if no score is above -inf.
  INLINE RunningSum<A> sum_exp() const { return kMinusOne ? sum + A(max > -kInfinity<A>) : sum; }
  INLINE RunningSum<A> sum_exp_minus_one() const { return kMinusOne ? sum : sum - (sum != 0); }

  struct Rescaling {
    A shift, scale;  // scale = exp(-shift)
  };
  // Applies the recurrence for a `new_max` of at least max. With kMinusOne, new_max must be the
  // score of another class, because the old argmax's term joins the sum.
  INLINE Rescaling raise_max(A new_max, const Temperature<A>& temperature = {}) {
    const A shift = temperature.divide(safe(new_max) - safe_max()), scale = exponential(-shift);
    sum = unfused_multiply(sum_exp(), RunningSum<A>(scale));
    max = new_max;
    return {shift, scale};
  }

  // Adds a pack of scores at a temperature of 1.
  template <int N>
  INLINE void add(const Vec<A, N>& x) {
    static_assert(!kMinusOne, "the caller must leave out a new argmax's term");
    if (const A pack_max = largest(x); pack_max > max) raise_max(pack_max);
    sum += jax_ops::sum(exponential(x - safe_max()));
  }

  // Merges the states of a warp's threads, given new_max = reducer.max(max). The callback `raise`
  // must bring this state to new_max with raise_max, and may update the loss's further sums. With
  // kMinusOne, the first thread that has the maximum skips it, so that one argmax stays left out.
  template <class Reducer, class Raise>
  INLINE void combine(const Reducer& reducer, A new_max, Raise raise) {
    if (!kMinusOne || !reducer.is_first(max == new_max)) raise();
    sum = reducer.sum(sum);
  }
  // Merges states that have no further sums, at a temperature of 1.
  template <class Reducer>
  INLINE void combine(const Reducer& reducer) {
    const A new_max = reducer.max(max);
    combine(reducer, new_max, [&] { raise_max(new_max); });
  }
};

}  // namespace jax_ops
