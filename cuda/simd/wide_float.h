// WideFloat holds a non-negative number as mantissa * 2^exponent, for long products of
// probabilities. It cannot underflow, and unlike a logarithm it keeps its relative precision
// however small the number gets.
#pragma once

#include "simd/math.h"

namespace jax_ops {

template <class A>
struct alignas(2 * sizeof(A)) WideFloat {
  A mantissa = 0;
  A exponent = -kInfinity<A>;  // The exponent is an integer, or -inf for zero.

  static INLINE WideFloat one() { return {1, 0}; }
  static INLINE WideFloat from_log2(A log2) {
    const A rounded = std::rint(log2);
    return {rounded == -kInfinity<A> ? A(0) : power_of_two(log2 - rounded), rounded};
  }
  INLINE A log() const { return std::log(mantissa) + exponent * A(kLn2); }

  // Returns this number divided by 2^reference. `reference` must not be much below the exponent.
  INLINE A relative_to(A reference) const {
    const A shift = exponent - larger(reference, kLowest<A>);
#ifdef __CUDACC__
    return mantissa * power_of_two(shift);
#else
    const int biased = int(clamp<A>(shift + kBias, 0, 2 * kBias));
    return mantissa * bit_cast<A>(Bits(biased) << kFractionBits);
#endif
  }

  friend INLINE WideFloat operator+(const WideFloat& a, const WideFloat& b) {
    const A exponent = larger(a.exponent, b.exponent);
    return {a.relative_to(exponent) + b.relative_to(exponent), exponent};
  }
  friend INLINE WideFloat operator*(const WideFloat& a, const WideFloat& b) {
    return {a.mantissa * b.mantissa, a.exponent + b.exponent};
  }

  // Sums over a thread group, as a State of ThreadGroup::reduce.
  template <class Reducer>
  INLINE void combine(const Reducer& reducer) {
    const A max_exponent = reducer.max(exponent);
    *this = {reducer.sum(relative_to(max_exponent)), max_exponent};
  }

  // Returns the same number with its mantissa in [1, 2).
  INLINE WideFloat normalized() const {
    const Bits bits = bit_cast<Bits>(mantissa);
    const Bits fraction = bits & ((Bits{1} << kFractionBits) - 1);
    return {bit_cast<A>(fraction | Bits{kBias} << kFractionBits),
            exponent + A(int(bits >> kFractionBits) - kBias)};
  }

 private:
  using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
  static constexpr int kFractionBits = std::numeric_limits<A>::digits - 1;
  static constexpr int kBias = std::numeric_limits<A>::max_exponent - 1;
};

}  // namespace jax_ops
