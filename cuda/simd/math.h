// This file has elementary functions on scalars and Vecs. The float32 versions are branch-free and
// accurate to a few units in the last place. The float64 versions call the math library.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>

#include "simd/vec.h"

namespace jax_ops {

template <class A>
constexpr A kInfinity = std::numeric_limits<A>::infinity();
template <class A>
constexpr A kLowest = std::numeric_limits<A>::lowest();
template <class A>
constexpr A kNaN = std::numeric_limits<A>::quiet_NaN();
template <class A>
constexpr A kSmallestNormal = std::numeric_limits<A>::min();
// exp(-kExpCutoff) is 0 in every type. Unlike infinity, kExpCutoff times that 0 is 0 and not NaN.
template <class A>
constexpr A kExpCutoff = 1000;
constexpr double kLog2E = 1.4426950408889634, kLn2 = 0.6931471805599453;

// The type of a running sum. One CPU thread adds up a whole row, for which float32 is not precise
// enough.
#ifdef __CUDACC__
template <class A>
using RunningSum = A;
#else
template <class A>
using RunningSum = double;
#endif

template <class To, class From>
INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Returns the maximum. If one argument is NaN, either argument may be returned.
template <class T>
INLINE T larger(T a, T b) {
#ifdef __CUDACC__
  if constexpr (std::is_floating_point_v<T>) return fmax(a, b);
#endif
  return a > b ? a : b;
}

template <class T>
INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T clamp(T x, NonDeduced<T> low, NonDeduced<T> high) {
  return smaller(larger(x, low), high);
}

// Returns the maximum over the lanes.
template <class A, int N>
INLINE A largest(const Vec<A, N>& x) {
  return reduce_lanes(x, [](auto a, auto b) { return larger(a, b); });
}

// Returns the maximum over the lanes, or NaN if any lane is NaN.
template <int N>
INLINE float largest_or_nan(const Vec<float, N>& x) {
#if __CUDA_ARCH__ >= 800
  return reduce_lanes(x, [](float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  });
#else
  return lane_bits(x != x) ? kNaN<float> : largest(x);
#endif
}

template <class A, int N>
INLINE Vec<A, N> larger(Vec<A, N> a, const Vec<A, N>& b) {
  UNROLL for (int i = 0; i < N / kLanes<A>; ++i) a.reg[i] = larger(a.reg[i], b.reg[i]);
  return a;
}

// Returns max(x, low) in each lane, and `low` where x is NaN.
template <class A, int N>
INLINE Vec<A, N> at_least(const Vec<A, N>& x, NonDeduced<A> low) {
  return x.map([&](auto lanes) { return larger(lanes, low - Native<A>{}); });
}

// Returns a * b, except that the result is 0 where a is 0, even if b is infinite or NaN.
template <class A>
INLINE A times_or_zero(A a, A b) {
  return a == 0 ? A(0) : a * b;
}
template <class A, int N>
INLINE Vec<A, N> times_or_zero(const Vec<A, N>& a, const Vec<A, N>& b) {
  return select(a == A(0), A(0), a * b);
}

// Returns a * b, and keeps the compiler from contracting it into an FMA with a later addition. All
// uses of the result then see the same rounded value.
template <class Register, class A>
INLINE Register unfused_multiply(Register a, A b) {
#ifdef __CUDACC__
  if constexpr (std::is_same_v<A, float>) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  Register product = a * b;
#if defined(__FMA__)
  asm("" : "+x"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#endif
  return product;
#endif
}

template <class A, int N>
INLINE Vec<A, N> unfused_multiply(const Vec<A, N>& a, A b) {
  return a.map([&](auto lanes) { return unfused_multiply(lanes, b); });
}

// Evaluates c0 + c1 x + c2 x^2 + ... by Horner's rule.
template <class V, class... Higher>
INLINE V polynomial(const V& x, float c0, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return V(c0);
  } else {
    return polynomial(x, higher...) * x + c0;
  }
}

// The GPU overloads these three functions for float32, with its approximate instructions.
template <class A>
INLINE A exponential(A x) {
  return std::exp(x);
}
template <class A>
INLINE A power_of_two(A x) {
  return std::exp2(x);
}
template <class T>
INLINE T reciprocal(T x) {
  return 1 / x;
}

#ifdef __CUDACC__

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float exponential(float x) { return power_of_two(x * float(kLog2E)); }
INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class A, int N>
INLINE Vec<A, N> abs(const Vec<A, N>& x) {
  return x.map([](A value) { return fabs(value); });
}
template <int N>
INLINE Vec<float, N> exponential(const Vec<float, N>& x) {
  return x.map([](float value) { return exponential(value); });
}
// Near x = 1, the error of this logarithm is about 1e-7 in absolute terms, not in relative ones.
template <int N>
INLINE Vec<float, N> logarithm(const Vec<float, N>& x) {
  return x.map([](float value) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value * float(kLn2);
  });
}

#else

template <class A, int N>
INLINE Vec<A, N> abs(const Vec<A, N>& x) {
  return x.map([](auto value) { return larger(value, -value); });
}

// Computes exp(x) = 2^n exp(r) for x up to 88, with n = round(x / ln 2) and r = x - n ln 2.
template <int N>
INLINE Vec<float, N> exponential(const Vec<float, N>& x) {
  // Adding kRounder rounds to an integer, and leaves the biased exponent of 2^n in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const auto rounded = x * float(kLog2E) + kRounder;
  const auto n = rounded - kRounder;
  const auto r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const auto scale = rounded.map([](auto value) {
    return bit_cast<Native<float> >(bit_cast<Native<uint32_t> >(value) << 23);
  });
  const auto series =
      polynomial(r, 1.f, 1.f, 0.5f, 0.166665778f, 0.0416669436f, 0.0083631305f, 0.00138938322f);
  return select(x < -87.3f, 0.f, series * scale);
}

// Computes log(x) for a positive, normal x = 2^n m, where m is within a factor of sqrt(2) of 1.
template <int N>
INLINE Vec<float, N> logarithm(const Vec<float, N>& x) {
  const auto exponent = [](auto value) {
    return (bit_cast<Native<int32_t> >(value) - bit_cast<int32_t>(0.70710678f)) >> 23;
  };
  const auto n =
      x.map([&](auto value) { return __builtin_convertvector(exponent(value), Native<float>); });
  const auto m = x.map([&](auto value) {
    return bit_cast<Native<float> >(bit_cast<Native<int32_t> >(value) -
                                    exponent(value) * (1 << 23));
  });
  const auto z = m.map([](auto value) { return (value - 1) / (value + 1); });
  return n * float(kLn2) + z * polynomial(z * z, 2.f, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
}

#endif

// Applies a library function to each lane. It is not inlined, so that a file has one copy of the
// unrolled calls, which keeps the build short.
template <int N, class F>
NOINLINE Vec<double, N> map_lanes(Vec<double, N> x, F f) {
  return x.generate([&](int lane) { return f(x[lane]); });
}

template <int N>
INLINE Vec<double, N> exponential(const Vec<double, N>& x) {
  return map_lanes(x, [](double value) { return ::exp(value); });
}

// Returns exp(x * factor), where `factor` is a scalar or a Vec. In float32 on the GPU the factor is
// free, because it folds into the multiplication by log2(e).
template <class A, int N, class Factor>
INLINE Vec<A, N> exponential_of_product(const Vec<A, N>& x, const Factor& factor) {
  if constexpr (kOnGpu && std::is_same_v<A, float>) {
    return (x * (factor * float(kLog2E))).map([](auto value) { return power_of_two(value); });
  } else {
    return exponential(x * factor);
  }
}

template <int N>
INLINE Vec<double, N> logarithm(const Vec<double, N>& x) {
  return map_lanes(x, [](double value) { return ::log(value); });
}

template <class A, int N>
INLINE Vec<A, N> reciprocal(const Vec<A, N>& x) {
  return x.map([](auto value) { return reciprocal(value); });
}

// Returns log(1 + x) for x in [0, 1], with a small relative error even for a tiny x.
template <class Floats>
INLINE Floats log1p_unit(const Floats& x) {
  return x * polynomial(x, 0.99999994f, -0.499994367f, 0.333179355f, -0.248339459f, 0.190713093f,
                        -0.135905996f, 0.0773807392f, -0.0289919563f, 0.00510582561f);
}
INLINE double log1p_unit(double x) { return ::log1p(x); }
template <int N>
INLINE Vec<double, N> log1p_unit(const Vec<double, N>& x) {
  return map_lanes(x, [](double value) { return ::log1p(value); });
}

// Computes the soft cap, value = cap * tanh(x / cap), except that -inf stays -inf.
template <class V>
struct SoftCap {
  using A = typename V::Value;
  V value, tanh;

  INLINE SoftCap(const V& x, A cap, A inverse_cap) {
    const V u = x * inverse_cap;
    if constexpr (std::is_same_v<A, double>) {
      tanh = map_lanes(u, [](double lane) { return ::tanh(lane); });
      value = cap * tanh;
    } else {
      constexpr float kSeriesLimit = 0.39f;
      const V square = u * u;
      // The series approximates tanh(u) / u.
      const V ratio = polynomial(square, 1.f, -0.333333284f, 0.133327603f, -0.0538498573f,
                                 0.0209932681f, -0.00609218841f);
      if (largest(square) < kSeriesLimit) {
        value = x * ratio, tanh = u * ratio;
        return;
      }
      const V exp_minus_2u = exponential(-2.f * abs(u));
      const V magnitude = (1.f - exp_minus_2u) * reciprocal(1.f + exp_minus_2u);
      tanh = select(square < kSeriesLimit, u * ratio, select(u < 0.f, -magnitude, magnitude));
      // A logit must get the same value whatever else its pack holds, so that ties stay ties.
      value = select(square < kSeriesLimit, x * ratio, cap * tanh);
    }
    value = select(x == -kInfinity<A>, x, value);
  }
  INLINE V derivative() const { return A(1) - tanh * tanh; }
};

}  // namespace jax_ops
