// This file has the types in which arrays are stored, and their conversions.
#pragma once

#include "simd/math.h"

namespace jax_ops {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <class T>
constexpr bool kIs16BitFloat = std::is_same_v<T, Half> || std::is_same_v<T, BFloat>;

// Arithmetic on values that are stored as T is done in this type.
template <class T>
using Arithmetic =
    std::conditional_t<std::is_integral_v<T>, std::conditional_t<sizeof(T) == 8, T, uint32_t>,
                       std::conditional_t<sizeof(T) == 8, double, float>>;

// The Vec that holds one pack of T. On the GPU a pack has at least 16 bytes or 8 values.
#ifdef __CUDACC__
template <class T>
using VecOf = Vec<Arithmetic<T>, (sizeof(T) <= 2 ? 8 : 4)>;
#else
template <class T>
using VecOf = Vec<Arithmetic<T>, 4 * kLanes<float>>;
#endif

INLINE float to_float(BFloat x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

// Rounds a float's bits to bfloat16, to nearest with ties to even. Bits may also be a SIMD
// register.
template <class Bits>
INLINE Bits bfloat_bits(Bits bits) {
  const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return (bits & 0x7fffffff) > 0x7f800000 ? (bits >> 16) | 0x40 : rounded;
}

#ifdef __CUDACC__

INLINE float to_float(Half x) {
  float out;
  asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(x.bits));
  return out;
}

// Rounds two values to the 16-bit type S, and packs them into one word.
template <class S>
INLINE uint32_t round_pair(float low, float high) {
  uint32_t out;
#if __CUDA_ARCH__ < 800
  if constexpr (std::is_same_v<S, Half>) {
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(out)
        : "f"(low), "f"(high));
  } else {
    out = bfloat_bits(__float_as_uint(low)) | bfloat_bits(__float_as_uint(high)) << 16;
  }
#else
  if constexpr (std::is_same_v<S, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
  }
#endif
  return out;
}

template <class S>
INLINE S from_float(float x) {
  return {uint16_t(round_pair<S>(x, 0))};
}

#else

INLINE float to_float(Half x) {
  const uint32_t magnitude = x.bits & 0x7fff;
  const float value = magnitude < 0x400     ? float(magnitude) * 0x1p-24f
                      : magnitude >= 0x7c00 ? bit_cast<float>(magnitude << 13 | 0x7f800000)
                                            : bit_cast<float>((magnitude << 13) + (112 << 23));
  return x.bits >> 15 ? -value : value;
}

template <class S>
INLINE S from_float(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  if constexpr (std::is_same_v<S, BFloat>) return {uint16_t(bfloat_bits(bits))};
  const float absolute = std::fabs(x);
  const uint32_t rebiased = (bits & 0x7fffffff) - (112 << 23);
  // Adding 0.5 aligns a value that is subnormal in float16 with the low bits, and rounds it.
  const uint32_t magnitude = x != x                ? 0x7e00
                             : absolute >= 65520.f ? 0x7c00
                             : absolute < 0x1p-14f
                                 ? bit_cast<uint32_t>(absolute + 0.5f) & 0x7ff
                                 : (rebiased + 0xfff + ((rebiased >> 13) & 1)) >> 13;
  return {uint16_t(magnitude | (bits >> 31 << 15))};
}

#endif

template <class To, class From>
INLINE To convert(From x) {
  if constexpr (kIs16BitFloat<From>) {
    return To(to_float(x));
  } else if constexpr (kIs16BitFloat<To>) {
    return from_float<To>(float(x));
  } else {
    return To(x);
  }
}

}  // namespace jax_ops
