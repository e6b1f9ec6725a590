// Non-negative numbers as mantissa * 2^exponent, for long products of probabilities. They cannot
// underflow, and unlike logarithms they keep their relative precision however small they get.
#pragma once

#include "simd/math.h"

namespace jax_ops {

template <class A>
struct alignas(2 * sizeof(A)) WideFloat {
  A mantissa = 0;
  A exponent = -kInfinity<A>;  // A whole number, or -inf for zero.

  static INLINE WideFloat one() { return {1, 0}; }
  static INLINE WideFloat from_log2(A log2) {
    const A whole = std::rint(log2);
    return {whole == -kInfinity<A> ? A(0) : power_of_two(log2 - whole), whole};
  }
  INLINE A log() const { return std::log(mantissa) + exponent * A(kLn2); }

  // This over 2^reference, for a reference that is not much below the exponent.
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

  // The sum over a team's threads.
  template <class Peers>
  INLINE void combine(const Peers& peers) {
    const A top = peers.max(exponent);
    *this = {peers.sum(relative_to(top)), top};
  }

  // Brings the mantissa back into [1, 2).
  INLINE WideFloat normalised() const {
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
