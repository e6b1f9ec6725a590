// Vec<T, N>: N values with elementwise operators, so that an operator's math is written once.
// On the GPU they are one thread's registers; on the CPU, a few SIMD registers.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__
#define COLD INLINE  // A call would make the hot loop around it spill.
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define NO_UNROLL _Pragma("unroll 1")
#else
#define INLINE inline __attribute__((always_inline))
#define OUTLINE __attribute__((noinline))
#define COLD OUTLINE
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_BY_4
#define NO_UNROLL
#endif

namespace jax_ops {

#ifdef __CUDACC__
constexpr bool kOnGpu = true;
template <class T>
constexpr int kLanes = 1;
template <class T>
using Native = T;
#else
constexpr bool kOnGpu = false;
#ifdef __AVX2__
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
template <class T, int Lanes>
struct Simd {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Native = typename Simd<T, kLanes<T>>::type;
#endif

// Keeps x in a register, where the GPU's compiler would derive it again for every pack.
INLINE uint32_t computed_once(uint32_t x) {
#ifdef __CUDACC__
  x = __shfl_sync(__activemask(), x, threadIdx.x);
#endif
  return x;
}

// Bit i stands for lane i.
using LaneBits = uint32_t;

INLINE LaneBits first_lanes(int count) { return LaneBits((uint64_t{1} << count) - 1); }

#define FOR_PARTS(i) UNROLL for (int i = 0; i < N / kLanes<T>; ++i)

template <class T, int N>
struct Mask {
  decltype(Native<T>{} < Native<T>{}) part[N / kLanes<T>];

  friend INLINE Mask operator&&(Mask a, const Mask& b) {
    FOR_PARTS(i) a.part[i] = a.part[i] & b.part[i];
    return a;
  }
};

template <class T, int N>
struct Vec {
  using Value = T;
  static constexpr int kSize = N;
  Native<T> part[N / kLanes<T>];

  Vec() = default;
  // Subtracting keeps the sign of a zero.
  INLINE Vec(T value) {
    FOR_PARTS(i) part[i] = value - Native<T>{};
  }

  template <class F>
  static INLINE Vec generate(F lane_value) {
    Vec out = T(0);
    UNROLL for (int lane = 0; lane < N; ++lane) {
#ifdef __CUDACC__
      out.part[lane] = lane_value(lane);
#else
      out.part[lane / kLanes<T>][lane % kLanes<T>] = lane_value(lane);
#endif
    }
    return out;
  }

  // On the GPU `lane` must be known when compiling, or the vector leaves the registers.
  INLINE T operator[](int lane) const {
#ifdef __CUDACC__
    return part[lane];
#else
    return part[lane / kLanes<T>][lane % kLanes<T>];
#endif
  }

  // Applies a function of registers.
  template <class F>
  INLINE Vec map(F f) const {
    Vec out;
    FOR_PARTS(i) out.part[i] = f(part[i]);
    return out;
  }

#define VEC_OPERATOR(Result, op)                                 \
  friend INLINE Result operator op(const Vec& a, const Vec& b) { \
    Result out;                                                  \
    FOR_PARTS(i) out.part[i] = a.part[i] op b.part[i];           \
    return out;                                                  \
  }
  using Condition = Mask<T, N>;
  VEC_OPERATOR(Vec, +)
  VEC_OPERATOR(Vec, -)
  VEC_OPERATOR(Vec, *)
  VEC_OPERATOR(Vec, ^)
  VEC_OPERATOR(Condition, <)
  VEC_OPERATOR(Condition, >=)
  VEC_OPERATOR(Condition, ==)
  VEC_OPERATOR(Condition, !=)
#undef VEC_OPERATOR

  INLINE Vec operator-() const {
    return map([](auto x) { return -x; });
  }

  static INLINE Condition lanes(LaneBits bits) {
    Condition out;
#ifdef __CUDACC__
    FOR_PARTS(i) out.part[i] = (bits >> i) & 1;
#else
    using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    const auto own_bit = Vec<Word, N>::generate([](int lane) { return Word{1} << lane; });
    FOR_PARTS(i) out.part[i] = (own_bit.part[i] & Word{bits}) == own_bit.part[i];
#endif
    return out;
  }
};

// Keeps an argument out of template deduction, so that a scalar converts to it.
template <class T>
using Like = typename std::enable_if<true, T>::type;

template <class T, int N>
INLINE Vec<T, N> select(const Mask<T, N>& condition, const Like<Vec<T, N>>& yes,
                        const Like<Vec<T, N>>& no) {
  Vec<T, N> out;
  FOR_PARTS(i) out.part[i] = condition.part[i] ? yes.part[i] : no.part[i];
  return out;
}

// Combines the lanes in a fixed order.
template <class T, int N, class F>
INLINE T fold(const Vec<T, N>& x, F combine) {
  Native<T> total = x.part[0];
  UNROLL for (int i = 1; i < N / kLanes<T>; ++i) total = combine(total, x.part[i]);
#ifdef __CUDACC__
  return total;
#else
  UNROLL for (int step = kLanes<T> / 2; step > 0; step /= 2) {
    Native<T> swapped{};
    UNROLL for (int i = 0; i < kLanes<T>; ++i) swapped[i] = total[i ^ step];
    total = combine(total, swapped);
  }
  return total[0];
#endif
}

template <class T, int N>
INLINE T sum(const Vec<T, N>& x) {
  return fold(x, [](auto a, auto b) { return a + b; });
}

#undef FOR_PARTS

}  // namespace jax_ops
