// Moves packs between memory and Vecs.
#pragma once

#include "simd/storage.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace jax_ops {

// The count of a pack that is known, when compiling, to be full and aligned.
template <int N>
struct Whole {
  INLINE constexpr operator int() const { return N; }
};

// Where a pack lies. Lanes from `count` on are outside it: they load as 0 and are not stored.
template <class Count>
struct Pack {
  static constexpr bool kPlain = !std::is_same_v<Count, int>;
  int64_t index;  // Of its first element, in the whole array.
  int offset;     // The same, from the start of the range being read.
  Count count;
  uint32_t slot;  // Its address in shared memory (GPU).
};

// Starts moving a line into the GPU's L2.
INLINE void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDACC__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// A pack as the GPU stores it, in bursts that one instruction moves.
template <class S, int N>
struct Raw;

#ifdef __CUDACC__

template <class S, int N>
struct Raw {
  static constexpr int kBytes = N * sizeof(S);
  static constexpr int kBurstBytes = kBytes < 16 ? kBytes : 16, kBursts = kBytes / kBurstBytes;
  using Burst = std::conditional_t<kBurstBytes == 16, uint4,
                                   std::conditional_t<kBurstBytes == 8, uint2, uint32_t>>;
  union {
    Burst burst[kBursts];
    uint32_t word[kBytes / 4];
    S element[N];
  };

  static INLINE bool fits(const S* address, int count) {
    return count == N && reinterpret_cast<uintptr_t>(address) % kBurstBytes == 0;
  }
  static INLINE bool fits(const S*, Whole<N>) { return true; }

  template <class Count>
  static INLINE Raw read(const S* from, Count count) {
    Raw raw;
    if (fits(from, count)) {
      UNROLL for (int i = 0; i < kBursts; ++i) {
        raw.burst[i] = reinterpret_cast<const Burst*>(from)[i];
      }
      return raw;
    }
    return read_lanes(from, count);
  }
  static INLINE Raw read_lanes(const S* from, int count) {
    Raw raw = {};
    UNROLL for (int i = 0; i < N; ++i) {
      if constexpr (sizeof(S) < 4) {
        using Bits = std::conditional_t<sizeof(S) == 1, uint8_t, uint16_t>;
        const uint32_t bits = i < count ? reinterpret_cast<const Bits*>(from)[i] : 0;
        raw.word[i * sizeof(S) / 4] |= bits << (i * sizeof(S) % 4 * 8);
      } else if (i < count) {
        raw.element[i] = from[i];
      }
    }
    return raw;
  }
  template <class Count>
  INLINE void write(S* to, Count count) const {
    if (fits(to, count)) {
      UNROLL for (int i = 0; i < kBursts; ++i) reinterpret_cast<Burst*>(to)[i] = burst[i];
    } else {
      UNROLL for (int i = 0; i < N; ++i) {
        if (i < count) to[i] = element[i];
      }
    }
  }

  template <class A>
  INLINE Vec<A, N> widen() const {
    return Vec<A, N>::generate([&](int i) {
      if constexpr (std::is_same_v<S, BFloat>) {
        return A(__uint_as_float(i % 2 ? word[i / 2] & 0xffff0000 : word[i / 2] << 16));
      } else {
        return convert<A>(element[i]);
      }
    });
  }
  template <class A>
  static INLINE Raw narrow(const Vec<A, N>& x) {
    Raw raw;
    if constexpr (kIs16BitFloat<S>) {
      UNROLL for (int i = 0; i < N / 2; ++i) raw.word[i] = round_pair<S>(x[2 * i], x[2 * i + 1]);
    } else {
      UNROLL for (int i = 0; i < N; ++i) raw.element[i] = S(x[i]);
    }
    return raw;
  }
};

template <class V, class S, class Count>
INLINE V load(const S* from, Count count) {
  return Raw<S, V::kSize>::read(from, count).template widen<typename V::Value>();
}

template <class S, class V, class Count>
INLINE void store(S* to, Count count, const V& x) {
  Raw<S, V::kSize>::narrow(x).write(to, count);
}

#else

template <class A, class S>
INLINE Native<A> load_register(const S* from) {
  Native<A> out{};
  if constexpr (std::is_same_v<A, S>) {
    memcpy(&out, from, sizeof(out));
#ifdef __F16C__
  } else if constexpr (std::is_same_v<A, float> && kIs16BitFloat<S>) {
    const __m128i raw = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    if constexpr (std::is_same_v<S, Half>) return _mm256_cvtph_ps(raw);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(raw), 16));
  } else if constexpr (std::is_same_v<A, float> && std::is_same_v<S, uint8_t>) {
    const __m128i raw = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(raw));
#endif
  } else {
    for (int i = 0; i < kLanes<A>; ++i) out[i] = convert<A>(from[i]);
  }
  return out;
}

template <class A, class S>
INLINE void store_register(S* to, Native<A> x) {
  if constexpr (std::is_same_v<A, S>) {
    memcpy(to, &x, sizeof(x));
#ifdef __F16C__
  } else if constexpr (std::is_same_v<A, float> && std::is_same_v<S, Half>) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  } else if constexpr (std::is_same_v<A, float> && std::is_same_v<S, BFloat>) {
    const auto bits = bit_cast<__m256i>(bfloat_bits(bit_cast<Native<uint32_t>>(x)));
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(to),
        _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
#endif
  } else {
    for (int i = 0; i < kLanes<A>; ++i) to[i] = convert<S>(x[i]);
  }
}

template <class V, class S>
INLINE V load_whole(const S* from) {
  using A = typename V::Value;
  V x;
  UNROLL for (int i = 0; i < V::kSize / kLanes<A>; ++i) {
    x.reg[i] = load_register<A>(from + i * kLanes<A>);
  }
  return x;
}

template <class S, class V>
INLINE void store_whole(S* to, const V& x) {
  using A = typename V::Value;
  UNROLL for (int i = 0; i < V::kSize / kLanes<A>; ++i) {
    store_register<A>(to + i * kLanes<A>, x.reg[i]);
  }
}

template <class V, class S>
OUTLINE V load_any(const S* from, int count) {
  if (count == V::kSize) return load_whole<V>(from);
  S padded[V::kSize] = {};
  memmove(padded, from, count * sizeof(S));
  return load_whole<V>(padded);
}

template <class S, class V>
OUTLINE void store_any(S* to, int count, V x) {
  if (count == V::kSize) return store_whole(to, x);
  S padded[V::kSize];
  store_whole(padded, x);
  memmove(to, padded, count * sizeof(S));
}

// Only the common case is inlined, which keeps the build short.
template <class V>
constexpr bool kInlineMoves = kVectorBytes == 32 && sizeof(typename V::Value) == 4;

template <class V, class S>
INLINE V load(const S* from, int count) {
  if (kInlineMoves<V> && __builtin_expect(count == V::kSize, 1)) return load_whole<V>(from);
  return load_any<V>(from, count);
}

template <class S, class V>
INLINE void store(S* to, int count, const V& x) {
  if (kInlineMoves<V> && __builtin_expect(count == V::kSize, 1)) return store_whole(to, x);
  store_any(to, count, x);
}

#endif

// x in the pack's lanes, and `fill` outside them.
template <class At, class V>
INLINE V inside(const At& at, const V& x, typename V::Value fill = 0) {
  return at.count == V::kSize ? x : select(V::lanes(low_bits(at.count)), x, fill);
}

}  // namespace jax_ops
