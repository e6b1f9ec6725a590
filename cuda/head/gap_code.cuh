// A 16-bit code for a gap, which is  (max - score) / temperature  with the max of the score's tile.
//
// The gap's absolute error is the relative error of its exponential, so the code must be finest for
// small gaps. The soft cap's derivative also needs the scores whose exponential is 0, so the code
// must reach large gaps. It is therefore the float  gap + 2^-8,  with no sign, 5 bits of exponent
// and 11 of mantissa. A gap of 0 is exact, and gaps from kMaxGap on, infinity among them, become
// kMaxGap.
#pragma once

#include "gemm/intrinsics.cuh"

namespace jax_ops::head {

constexpr float kMaxGap = 0x1p23f;

// Returns the codes of two gaps as one word. Each argument is -gap / ln 2, an exponent of 2.
INLINE uint32_t encode_gaps(float low, float high) {
  // The values from 2^-31 to 1 differ only in the lowest 5 of their 8 exponent bits.
  const auto bits = [](float exponent) {
    return bit_cast<uint32_t>(gemm::saturate(exponent * (float(-kLn2) / kMaxGap) + 0x1p-31f));
  };
  return gemm::upper_halves(bits(low) << 4, bits(high) << 4);
}

// Takes codes that were loaded as if they were bfloat16, and returns their gaps. Encoding
// truncates, so this gives the middle of each code's interval.
template <class V>
INLINE V decode_gaps(const V& codes) {
  constexpr uint32_t kUpperExponentBits = 96 << 23, kHalfStep = 1 << 11;
  const V scaled = codes.map([](auto lanes) {
    return bit_cast<Native<float>>((bit_cast<Native<uint32_t>>(lanes) >> 4) +
                                   (kUpperExponentBits + kHalfStep));
  });
  return scaled * kMaxGap - 0x1.001p-8f;
}

}  // namespace jax_ops::head
