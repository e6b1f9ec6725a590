// This file moves packs between memory and Vecs. A pack is the consecutive elements that one thread
// handles at once, and a lane is one of those elements.
#pragma once

#include "simd/storage.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace jax_ops {

// The lane count of a pack that is known at compile time to be full and aligned.
template <int N>
struct FullCount {
  INLINE constexpr operator int() const { return N; }
};

// The position of a pack. Lanes from `count` on are unused: they load as 0 and are not stored.
template <class Count>
struct PackPosition {
  static constexpr bool kFastPath = !std::is_same_v<Count, int>;
  int64_t index;  // This is the first element's index in the whole array.
  int offset;     // This is the first element's index within the range.
  Count count;
  // On the GPU, this is the shared-memory address of the pack's pipeline stage.
  uint32_t stage;
};

// Prefetches a cache line into the GPU's L2. It does nothing on the CPU.
INLINE void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDACC__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// A pack in its storage type S, which the GPU moves in vector accesses of up to 16 bytes.
template <class S, int N>
struct RawPack;

#ifdef __CUDACC__

template <class S, int N>
struct RawPack {
  static constexpr int kBytes = N * sizeof(S);
  static constexpr int kAccessBytes = kBytes < 16 ? kBytes : 16, kAccesses = kBytes / kAccessBytes;
  using AccessType = std::conditional_t<kAccessBytes == 16, uint4,
                                        std::conditional_t<kAccessBytes == 8, uint2, uint32_t>>;
  union {
    AccessType access[kAccesses];
    uint32_t word[kBytes / 4];
    S element[N];
  };

  static INLINE bool is_vectorizable(const S* address, int count) {
    return count == N && reinterpret_cast<uintptr_t>(address) % kAccessBytes == 0;
  }
  static INLINE bool is_vectorizable(const S*, FullCount<N>) { return true; }

  template <class Count>
  static INLINE RawPack read(const S* from, Count count) {
    RawPack raw;
    if (is_vectorizable(from, count)) {
      UNROLL for (int i = 0; i < kAccesses; ++i) {
        raw.access[i] = reinterpret_cast<const AccessType*>(from)[i];
      }
      return raw;
    }
    return read_lanes(from, count);
  }
  static INLINE RawPack read_lanes(const S* from, int count) {
    RawPack raw = {};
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
    if (is_vectorizable(to, count)) {
      UNROLL for (int i = 0; i < kAccesses; ++i) reinterpret_cast<AccessType*>(to)[i] = access[i];
    } else {
      UNROLL for (int i = 0; i < N; ++i) {
        if (i < count) to[i] = element[i];
      }
    }
  }

  // Converts to the arithmetic type A.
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
  // Rounds to the storage type.
  template <class A>
  static INLINE RawPack narrow(const Vec<A, N>& x) {
    RawPack raw;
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
  return RawPack<S, V::kSize>::read(from, count).template widen<typename V::Value>();
}

template <class S, class V, class Count>
INLINE void store(S* to, Count count, const V& x) {
  RawPack<S, V::kSize>::narrow(x).write(to, count);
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
INLINE V load_full(const S* from) {
  using A = typename V::Value;
  V x;
  UNROLL for (int i = 0; i < V::kSize / kLanes<A>; ++i) {
    x.reg[i] = load_register<A>(from + i * kLanes<A>);
  }
  return x;
}

template <class S, class V>
INLINE void store_full(S* to, const V& x) {
  using A = typename V::Value;
  UNROLL for (int i = 0; i < V::kSize / kLanes<A>; ++i) {
    store_register<A>(to + i * kLanes<A>, x.reg[i]);
  }
}

template <class V, class S>
NOINLINE V load_full_or_partial(const S* from, int count) {
  if (count == V::kSize) return load_full<V>(from);
  S padded[V::kSize] = {};
  memmove(padded, from, count * sizeof(S));
  return load_full<V>(padded);
}

template <class S, class V>
NOINLINE void store_full_or_partial(S* to, int count, V x) {
  if (count == V::kSize) return store_full(to, x);
  S padded[V::kSize];
  store_full(padded, x);
  memmove(to, padded, count * sizeof(S));
}

// Only full packs of 32-bit values under AVX2 are loaded and stored inline, which keeps the build
// short.
template <class V>
constexpr bool kInlineLoadsAndStores = kVectorBytes == 32 && sizeof(typename V::Value) == 4;

template <class V, class S>
INLINE V load(const S* from, int count) {
  if (kInlineLoadsAndStores<V> && __builtin_expect(count == V::kSize, 1)) return load_full<V>(from);
  return load_full_or_partial<V>(from, count);
}

template <class S, class V>
INLINE void store(S* to, int count, const V& x) {
  if (kInlineLoadsAndStores<V> && __builtin_expect(count == V::kSize, 1)) return store_full(to, x);
  store_full_or_partial(to, count, x);
}

#endif

// Returns x in the lanes that the pack uses, and `fill` in the others.
template <class Pack, class V>
INLINE V mask_lanes(const Pack& pack, const V& x, typename V::Value fill = 0) {
  return pack.count == V::kSize ? x : select(V::lane_mask(low_bits(pack.count)), x, fill);
}

}  // namespace jax_ops
