// Vec<T, N> holds N values and has elementwise operators, so that an operator's math is written
// once for both devices. On the GPU the values are in one thread's registers, and on the CPU in a
// few SIMD registers. A lane is one of the N values, not a thread of a warp.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define NOINLINE __device__ __noinline__
#define INLINE_LAMBDA
// COLD marks a rarely taken function. The GPU inlines it, because a call would make the hot loop
// around it spill registers.
#define COLD INLINE
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define NO_UNROLL _Pragma("unroll 1")
#else
#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
// Without this attribute, GCC may leave a large lambda as a call, even inside a flattened function.
#define INLINE_LAMBDA __attribute__((always_inline))
#define COLD NOINLINE
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_BY_4
#define NO_UNROLL
#endif
// LONG_LAMBDA marks a lambda so long that nvcc would not inline it, and would keep its captures on
// the stack.
#define LONG_LAMBDA __attribute__((always_inline))

namespace jax_ops {

#ifdef __CUDACC__
// Native<T> is the type of one register, and holds kLanes<T> values.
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

// Returns x, and keeps it in a register. The GPU's compiler would otherwise rematerialize it for
// every pack.
INLINE uint32_t pin_in_register(uint32_t x) {
#ifdef __CUDACC__
  x = __shfl_sync(__activemask(), x, threadIdx.x);
#endif
  return x;
}

// Returns x. The GPU's compiler cannot hoist what is computed from the result out of a loop, which
// in a long loop would fill the registers with values that are cheap to compute again.
template <class Integer>
INLINE Integer not_hoisted(Integer x) {
#ifdef __CUDACC__
  asm volatile("" : "+r"(x));
#endif
  return x;
}

// Bit i stands for lane i.
using LaneBits = uint32_t;

INLINE uint32_t low_bits(int count) { return uint32_t((uint64_t{1} << count) - 1); }

#define FOR_REGISTERS(i) UNROLL for (int i = 0; i < N / kLanes<T>; ++i)

// The result of comparing two Vecs, with one truth value per lane.
template <class T, int N>
struct LaneMask {
  decltype(Native<T>{} < Native<T>{}) reg[N / kLanes<T>];

  friend INLINE LaneMask operator&&(LaneMask a, const LaneMask& b) {
    FOR_REGISTERS(i) a.reg[i] = a.reg[i] & b.reg[i];
    return a;
  }
};

template <class T, int N>
struct Vec {
  using Value = T;
  static constexpr int kSize = N;
  static_assert(N % kLanes<T> == 0 && N <= 32, "lanes fill whole registers, and fit LaneBits");
  Native<T> reg[N / kLanes<T>];

  Vec() = default;
  // Broadcasts a scalar. Subtracting zero, unlike adding it, keeps the sign of -0.
  INLINE Vec(T value) {
    FOR_REGISTERS(i) reg[i] = value - Native<T>{};
  }

  template <class F>
  static INLINE Vec generate(F lane_value) {
    Vec out = T(0);
    UNROLL for (int lane = 0; lane < N; ++lane) {
#ifdef __CUDACC__
      out.reg[lane] = lane_value(lane);
#else
      out.reg[lane / kLanes<T>][lane % kLanes<T>] = lane_value(lane);
#endif
    }
    return out;
  }

  // On the GPU `lane` must be known at compile time, or the Vec moves to local memory.
  INLINE T operator[](int lane) const {
#ifdef __CUDACC__
    return reg[lane];
#else
    return reg[lane / kLanes<T>][lane % kLanes<T>];
#endif
  }

  // Applies f to each register.
  template <class F>
  INLINE Vec map(F f) const {
    Vec out;
    FOR_REGISTERS(i) out.reg[i] = f(reg[i]);
    return out;
  }

#define VEC_OPERATOR(Result, op)                                 \
  friend INLINE Result operator op(const Vec& a, const Vec& b) { \
    Result out;                                                  \
    FOR_REGISTERS(i) out.reg[i] = a.reg[i] op b.reg[i];          \
    return out;                                                  \
  }
  using Condition = LaneMask<T, N>;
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

  // Returns the mask that is true in the lanes whose bits are set.
  static INLINE Condition lane_mask(LaneBits bits) {
    Condition out;
#ifdef __CUDACC__
    FOR_REGISTERS(i) out.reg[i] = (bits >> i) & 1;
#else
    using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    const auto lane_bit = Vec<Word, N>::generate([](int lane) { return Word{1} << lane; });
    FOR_REGISTERS(i) out.reg[i] = (lane_bit.reg[i] & Word{bits}) == lane_bit.reg[i];
#endif
    return out;
  }
};

// Excludes an argument from template deduction, so that a scalar converts to its type.
template <class T>
using NonDeduced = typename std::enable_if<true, T>::type;

template <class T, int N>
INLINE Vec<T, N> select(const LaneMask<T, N>& condition, const NonDeduced<Vec<T, N>>& if_true,
                        const NonDeduced<Vec<T, N>>& if_false) {
  Vec<T, N> out;
  FOR_REGISTERS(i) out.reg[i] = condition.reg[i] ? if_true.reg[i] : if_false.reg[i];
  return out;
}

// Returns the bits of the lanes in which `condition` holds.
template <class T, int N>
INLINE LaneBits lane_bits(const LaneMask<T, N>& condition) {
  LaneBits bits = 0;
  FOR_REGISTERS(i) {
#ifdef __CUDACC__
    bits |= LaneBits{condition.reg[i]} << i;
#elif defined(__AVX2__)
    static_assert(sizeof(T) == 4);
    bits |= LaneBits(__builtin_ia32_movmskps256(Native<float>(condition.reg[i]))) << 8 * i;
#else
    for (int j = 0; j < kLanes<T>; ++j)
      bits |= LaneBits(condition.reg[i][j] & 1) << (i * kLanes<T> + j);
#endif
  }
  return bits;
}

// Calls f(lane) for each bit that is set, from the lowest on.
template <class F>
INLINE void for_each_lane(LaneBits bits, F f) {
  NO_UNROLL for (; bits != 0; bits &= bits - 1) {
#ifdef __CUDACC__
    f(__ffs(bits) - 1);
#else
    f(__builtin_ctz(bits));
#endif
  }
}

// Reduces over the lanes, in a fixed order.
template <class T, int N, class F>
INLINE T reduce_lanes(const Vec<T, N>& x, F combine) {
  Native<T> total = x.reg[0];
  UNROLL for (int i = 1; i < N / kLanes<T>; ++i) total = combine(total, x.reg[i]);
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
  return reduce_lanes(x, [](auto a, auto b) { return a + b; });
}

#undef FOR_REGISTERS

}  // namespace jax_ops
