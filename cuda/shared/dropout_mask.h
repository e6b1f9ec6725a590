// The dropout mask, which no release may change. Element i takes word i % 4 of Philox4x32-10 with
// key (w0, w1) and counter (low32(i / 4), high32(i / 4), w2, w3), and is kept when that word is at
// least floor(float32(rate) * 2^32).
#pragma once

#include "ffi/array.h"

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
#elif defined(__CUDACC__)
    // Left to itself, the compiler multiplies twice.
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

// A key's ten rounds, and the two words of it that go in the counter.
struct KeySchedule {
  uint32_t first[10], second[10], tail[2];

  KeySchedule() = default;
  INLINE explicit KeySchedule(const uint32_t (&key)[4]) : tail{key[2], key[3]} {
    UNROLL for (uint32_t round = 0; round < 10; ++round) {
      first[round] = key[0] + round * 0x9E3779B9;
      second[round] = key[1] + round * 0xBB67AE85;
    }
  }
  INLINE void hold_in_registers() {
    UNROLL for (uint32_t round = 0; round < 10; ++round) {
      first[round] = computed_once(first[round]), second[round] = computed_once(second[round]);
    }
  }
};

// Philox's four output words for N / 4 consecutive counters.
template <int N>
struct RandomWords {
  using Words = Vec<uint32_t, N / 4>;
  Words word[4];

  INLINE RandomWords(const KeySchedule& key, uint64_t counter) {
    Words c0 = Words::generate([](int i) { return i; }) + uint32_t(counter);
    Words c1 = select(c0 < uint32_t(counter), 1u, 0u) + uint32_t(counter >> 32);
    Words c2 = key.tail[0], c3 = key.tail[1];
    UNROLL for (uint32_t round = 0; round < 10; ++round) {
      const WideProduct<N / 4> first(c0, 0xD2511F53), second(c2, 0xCD9E8D57);
      c0 = second.high ^ c1 ^ key.first[round];
      c1 = second.low;
      c2 = first.high ^ c3 ^ key.second[round];
      c3 = first.low;
    }
    word[0] = c0, word[1] = c1, word[2] = c2, word[3] = c3;
  }

  INLINE LaneBits bits_at_least(uint32_t threshold) const {
    Words bits = 0u;
    UNROLL for (int k = 0; k < 4; ++k) {
      const Words own = Words::generate([&](int i) { return 1u << (4 * i + k); });
      bits = bits + select(word[k] >= threshold, own, 0u);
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
    return V::lanes(bits_at_least(threshold));
#endif
  }
};

// One key and rate, over a stretch of elements.
template <class A>
struct Draw {
  KeySchedule key;
  uint32_t threshold;
  bool keeps_any;
  // The stretch is numbered index + shift, with whole counters in each whole pack.
  bool plain;
  uint64_t shift;
  A rate, dropped;

  INLINE A factor(bool upscale) const { return upscale ? 1 / (1 - rate) : A(1); }
};

// Stands for a stride that was symbolic when the program was exported.
constexpr int64_t kFromShape = -1;

// The strides that number the mask's elements. They are 0 along dimensions that share the mask.
inline std::vector<int64_t> mask_strides(const Call& call, const Buffer& main) {
  std::vector<int64_t> strides = call.integers("mask_strides");
  int64_t inner = 1;
  for (int i = std::min<int>(main.rank, strides.size()) - 1; i >= 0; --i) {
    if (strides[i] == kFromShape) strides[i] = inner;
    if (strides[i] != 0) inner *= main.dims[i];
  }
  return strides;
}

// The mask over a main operand. With kByRow each row shares one entry, so no pack runs Philox.
template <class A, bool kByRow = false>
struct DropoutMask : Functor {
  Broadcast<uint32_t> key[4] = {operand("key0"), operand("key1"), operand("key2"), operand("key3")};
  Broadcast<A> rate = operand("rate");
  ShardOrigin origin{call};
  IndexMap numbering{main, mask_strides(call, main)};

  INLINE Draw<A> draw_over(int64_t begin, int64_t length) const {
    Draw<A> draw;
    if constexpr (!kByRow) draw.key = key_at(begin), draw.key.hold_in_registers();
    draw.rate = rate.template get<A>(begin);
    const bool valid = draw.rate >= 0 && draw.rate <= 1;
    draw.dropped = valid ? A(0) : kNaN<A>;
    draw.keeps_any = valid && float(draw.rate) < 1;
    draw.threshold = draw.keeps_any ? uint32_t(float(draw.rate) * 0x1p32f) : 0;
    draw.plain = kByRow;
    if constexpr (!kByRow) aim(draw, numbering.run_at(begin), begin, length);
    return draw;
  }

  // For one row of the draw's stretch. It may be plain where the stretch is not.
  INLINE Draw<A> for_row(Draw<A> draw, int64_t begin, int width) const {
    if (kByRow ? draw.threshold == 0 : draw.plain) return draw;
    const Run run = numbering.run_at(begin);
    if (!kByRow && run.step != 0) return aim(draw, run, begin, width), draw;
    if (draw.threshold != 0) {
      const uint64_t number = uint64_t(origin.get()) + run.start;
      const RandomWords<kOnGpu ? 4 : 32> words(kByRow ? key_at(begin) : draw.key, number / 4);
      draw.keeps_any = words.bits_at_least(draw.threshold) >> (number % 4) & 1;
    }
    draw.threshold = 0, draw.plain = kByRow || draw.keeps_any;
    return draw;
  }

  // `value` where the mask keeps it. kShortcut skips Philox at rate 0, but on the GPU its branch
  // keeps earlier loads from overlapping with Philox.
  template <bool kShortcut = true, class At, class V>
  INLINE V apply(const Draw<A>& draw, const At& at, const V& value) const {
    constexpr int N = V::kSize;
    if constexpr (kByRow) {
      return draw.keeps_any ? value : V(draw.dropped);
    } else if constexpr (At::kPlain) {
      if (kShortcut && draw.threshold == 0) return value;
      const RandomWords<N> words(draw.key, (draw.shift + at.index) / 4);
      return select(words.template at_least<V>(draw.threshold), value, draw.dropped);
    } else {
      return select(V::lanes(kept<N>(draw, at.index, at.count)), value, draw.dropped);
    }
  }

 private:
  INLINE KeySchedule key_at(int64_t index) const {
    uint32_t words[4];
    UNROLL for (int i = 0; i < 4; ++i) words[i] = key[i].template get<uint32_t>(index);
    return KeySchedule(words);
  }

  INLINE void aim(Draw<A>& draw, const Run& run, int64_t begin, int64_t length) const {
    draw.shift = uint64_t(origin.get()) + run.start - begin;
    // The GPU's packs are aligned in the array, and the CPU's start where the stretch does.
    const bool whole_counters = (draw.shift + (kOnGpu ? 0 : begin)) % 4 == 0;
    draw.plain = draw.keeps_any && run.step == 1 && run.length >= length && whole_counters;
  }

  // For packs that start inside a counter, or span a jump in the numbering.
  template <int N>
  COLD LaneBits kept(const Draw<A>& draw, int64_t index, int count) const {
    if (draw.threshold == 0) return draw.keeps_any ? ~0u : 0;
    LaneBits bits = 0;
    NO_UNROLL for (int lane = 0; lane < count;) {
      const Run run = numbering.run_at(index + lane);
      const uint64_t number = uint64_t(origin.get()) + run.start;
      const RandomWords<N> words(draw.key, number / 4);
      LaneBits drawn = words.bits_at_least(draw.threshold) >> (number % 4);
      int length = int(smaller<int64_t>(run.length, N));
      if (run.step == 0) {
        drawn = 0 - (drawn & 1);
      } else {
        length = smaller(length, run.step == 1 ? N - int(number % 4) : 1);
      }
      bits |= (drawn & low_bits(length)) << lane;
      lane += length;
    }
    return bits;
  }
};

}  // namespace jax_ops
