// The dropout mask, which no release may change. Element i takes word i % 4 of Philox4x32-10 with
// key (w0, w1) and counter (low32(i / 4), high32(i / 4), w2, w3), and is kept when that word is at
// least floor(float32(rate) * 2^32).
#pragma once

#include "core/array.h"

namespace jax_ops {

template <int N>
struct WideProduct {
  Vec<uint32_t, N> high, low;

  INLINE WideProduct(const Vec<uint32_t, N>& x, uint32_t factor) {
#ifdef __AVX2__
    const __m256i words = bit_cast<__m256i>(x), factors = _mm256_set1_epi32(factor);
    const __m256i even = _mm256_mul_epu32(words, factors);
    const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(words, 32), factors);
    high = bit_cast<Vec<uint32_t, N>>(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa));
    low = bit_cast<Vec<uint32_t, N>>(_mm256_blend_epi32(even, _mm256_slli_epi64(odd, 32), 0xaa));
#else
    high = high.generate([&](int i) { return uint32_t(uint64_t{x[i]} * factor >> 32); });
    low = low.generate([&](int i) { return uint32_t(uint64_t{x[i]} * factor); });
#endif
  }
};

// One key and rate.
template <class A>
struct Draw {
  uint32_t key[4], threshold;
  int64_t origin;
  bool valid, keeps_any;
  A rate;

  // What kept values are multiplied by, and what the others become.
  INLINE A factor(bool upscale) const { return upscale ? 1 / (1 - rate) : A(1); }
  INLINE A dropped() const { return valid ? A(0) : kNaN<A>; }

  // Which of the N elements from 4 * counter on are kept.
  template <int N>
  INLINE LaneBits kept_from(uint64_t counter) const {
    using Words = Vec<uint32_t, N / 4>;
    Words c0 = Words::generate([](int i) { return i; }) + uint32_t(counter);
    Words c1 = select(c0 < uint32_t(counter), 1u, 0u) + uint32_t(counter >> 32);
    Words c2 = key[2], c3 = key[3];
    UNROLL for (uint32_t round = 0; round < 10; ++round) {
      const WideProduct<N / 4> first(c0, 0xD2511F53), second(c2, 0xCD9E8D57);
      c0 = second.high ^ c1 ^ (key[0] + round * 0x9E3779B9);
      c1 = second.low;
      c2 = first.high ^ c3 ^ (key[1] + round * 0xBB67AE85);
      c3 = first.low;
    }
    const auto bit = [&](const Words& word, int position) {
      return select(word >= threshold,
                    Words::generate([&](int i) { return 1u << (4 * i + position); }), 0u);
    };
    return sum(bit(c0, 0) + bit(c1, 1) + bit(c2, 2) + bit(c3, 3));
  }
};

// The mask over a main operand. The attribute mask_strides numbers its elements.
template <class A>
struct DropoutMask {
  Broadcast<uint32_t> key[4];
  Broadcast<A> rate;
  Origin origin;
  IndexMap numbering;

  DropoutMask(const Call& call, const Tensor& main, const std::array<Tensor, 4>& words,
              const Tensor& rate, const Tensor& origin)
      : key{{words[0], main}, {words[1], main}, {words[2], main}, {words[3], main}},
        rate(rate, main),
        origin(origin),
        numbering(main, call.integers("mask_strides")) {}

  // The key and rate of the element at `index`.
  INLINE Draw<A> draw_at(int64_t index) const {
    Draw<A> draw;
    UNROLL for (int i = 0; i < 4; ++i) draw.key[i] = key[i].template get<uint32_t>(index);
    draw.origin = origin.get();
    draw.rate = rate.template get<A>(index);
    draw.valid = draw.rate >= 0 && draw.rate <= 1;
    draw.keeps_any = draw.valid && float(draw.rate) < 1;
    draw.threshold = draw.keeps_any ? uint32_t(float(draw.rate) * 0x1p32f) : 0;
    return draw;
  }

  template <int N>
  INLINE LaneBits kept(const Draw<A>& draw, const Pack& at) const {
    if (draw.threshold == 0) return draw.keeps_any ? ~LaneBits{0} : 0;
    LaneBits bits = 0;
    // One turn, unless the pack starts inside a counter or spans a jump in the numbering.
    NO_UNROLL for (int lane = 0; lane < at.count;) {
      const Run run = numbering.run_at(at.index + lane);
      const uint64_t number = uint64_t(draw.origin) + run.start;
      LaneBits drawn = draw.template kept_from<N>(number / 4) >> (number % 4);
      int length = int(smaller<int64_t>(run.length, N));
      if (run.step == 0) {
        drawn = 0 - (drawn & 1);
      } else {
        length = smaller(length, run.step == 1 ? N - int(number % 4) : 1);
      }
      bits |= (drawn & first_lanes(length)) << lane;
      lane += length;
    }
    return bits;
  }

  template <class V>
  INLINE V apply(const Draw<A>& draw, const Pack& at, const V& scaled) const {
    return select(V::lanes(kept<V::kSize>(draw, at)), scaled, draw.dropped());
  }
};

}  // namespace jax_ops
