// Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
#pragma once

#include "simd/pack.h"

namespace jax_ops {

// The high and low words of a 32 x 32-bit multiplication in each lane (Philox's mulhilo).
template <int N>
struct MulHiLo {
  Vec<uint32_t, N> high, low;

  INLINE MulHiLo(const Vec<uint32_t, N>& x, uint32_t factor) {
#ifdef __AVX2__
    const __m256i words = bit_cast<__m256i>(x), factors = _mm256_set1_epi32(factor);
    const __m256i even = _mm256_mul_epu32(words, factors);
    const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(words, 32), factors);
    high = bit_cast<Vec<uint32_t, N>>(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa));
    low = bit_cast<Vec<uint32_t, N>>(_mm256_blend_epi32(even, _mm256_slli_epi64(odd, 32), 0xaa));
#elif defined(__CUDACC__)
    // Without the asm, the compiler multiplies twice.
    UNROLL for (int i = 0; i < N; ++i) {
      asm("{ .reg .u64 p; mul.wide.u32 p, %2, %3; mov.b64 {%0, %1}, p; }"
          : "=r"(low.reg[i]), "=r"(high.reg[i])
          : "r"(x[i]), "r"(factor));
    }
#else
    high = high.generate([&](int i) { return uint32_t(uint64_t{x[i]} * factor >> 32); });
    low = low.generate([&](int i) { return uint32_t(uint64_t{x[i]} * factor); });
#endif
  }
};

// Holds Philox's ten round keys, and the two words of the key that go into the counter.
struct KeySchedule {
  uint32_t k0[10], k1[10], counter_high[2];

  KeySchedule() = default;
  INLINE explicit KeySchedule(const uint32_t (&key)[4]) : counter_high{key[2], key[3]} {
    UNROLL for (uint32_t round = 0; round < 10; ++round) {
      k0[round] = key[0] + round * 0x9E3779B9;
      k1[round] = key[1] + round * 0xBB67AE85;
    }
  }
  INLINE void hold_in_registers() {
    UNROLL for (uint32_t round = 0; round < 10; ++round) {
      k0[round] = pin_in_register(k0[round]), k1[round] = pin_in_register(k1[round]);
    }
  }
};

// Computes Philox's four output words for each of N / 4 consecutive counters.
template <int N>
struct Philox {
  using Words = Vec<uint32_t, N / 4>;
  Words word[4];

  INLINE Philox(const KeySchedule& key, uint64_t counter) {
    Words c0 = Words::generate([](int i) { return i; }) + uint32_t(counter);
    Words c1 = select(c0 < uint32_t(counter), 1u, 0u) + uint32_t(counter >> 32);
    Words c2 = key.counter_high[0], c3 = key.counter_high[1];
    UNROLL for (uint32_t round = 0; round < 10; ++round) {
      const MulHiLo<N / 4> product0(c0, 0xD2511F53), product1(c2, 0xCD9E8D57);
      c0 = product1.high ^ c1 ^ key.k0[round];
      c1 = product1.low;
      c2 = product0.high ^ c3 ^ key.k1[round];
      c3 = product0.low;
    }
    word[0] = c0, word[1] = c1, word[2] = c2, word[3] = c3;
  }

  INLINE LaneBits bits_at_least(uint32_t threshold) const {
    Words bits = 0u;
    UNROLL for (int k = 0; k < 4; ++k) {
      const Words lane_bits = Words::generate([&](int i) { return 1u << (4 * i + k); });
      bits = bits + select(word[k] >= threshold, lane_bits, 0u);
    }
    return sum(bits);
  }

  template <class V>
  INLINE typename V::Condition at_least(uint32_t threshold) const {
#ifdef __CUDACC__
    typename V::Condition out;
    UNROLL for (int i = 0; i < N; ++i) out.reg[i] = word[i % 4][i / 4] >= threshold;
    return out;
#else
    return V::lane_mask(bits_at_least(threshold));
#endif
  }
};

}  // namespace jax_ops
