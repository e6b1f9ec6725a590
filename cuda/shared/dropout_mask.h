// This file defines the dropout mask, which no release may change. The key has the words w0 to w3.
// The element with mask index i takes word i % 4 of Philox4x32-10, with
//   key = (w0, w1)   and   counter = (low32(i / 4), high32(i / 4), w2, w3).
// The element is kept when that word is at least floor(float32(rate) * 2^32).
#pragma once

#include "ffi/array.h"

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

// The key and the rate that apply to a range of elements, and what follows from them.
template <class A>
struct MaskState {
  KeySchedule key;
  uint32_t threshold;
  bool keeps_any;
  // On the fast path, an element's mask index is its array index plus `shift`, and each full pack
  // covers whole Philox counters.
  bool fast_path;
  uint64_t shift;
  A rate, dropped;  // A dropped element becomes 0, or NaN if the rate is invalid.

  INLINE A factor(bool upscale) const { return upscale ? 1 / (1 - rate) : A(1); }
};

// This value stands for a stride that was symbolic when the program was exported.
constexpr int64_t kFromShape = -1;

// Returns the strides of the mask index. They are 0 along the dimensions that share the mask.
inline std::vector<int64_t> mask_strides(const Call& call, const Buffer& main) {
  std::vector<int64_t> strides = call.integers("mask_strides");
  int64_t inner = 1;
  for (int i = std::min<int>(main.rank, strides.size()) - 1; i >= 0; --i) {
    if (strides[i] == kFromShape) strides[i] = inner;
    if (strides[i] != 0) inner *= main.dims[i];
  }
  return strides;
}

// The dropout mask over the main buffer. With kPerRow, all elements of a row share one mask entry,
// so Philox runs once per row and not for each pack.
template <class A, bool kPerRow = false>
struct DropoutMask : Functor {
  Broadcast<uint32_t> key[4] = {operand("key0"), operand("key1"), operand("key2"), operand("key3")};
  Broadcast<A> rate = operand("rate");
  ShardOrigin origin{call};
  IndexMap mask_indices{main, mask_strides(call, main)};

  // Returns the state for a range of elements that have one key and one rate.
  INLINE MaskState<A> state_for_range(int64_t begin, int64_t length) const {
    MaskState<A> state;
    if constexpr (!kPerRow) state.key = key_at(begin), state.key.hold_in_registers();
    state.rate = rate.template get<A>(begin);
    const bool valid = state.rate >= 0 && state.rate <= 1;
    state.dropped = valid ? A(0) : kNaN<A>;
    state.keeps_any = valid && float(state.rate) < 1;
    state.threshold = state.keeps_any ? uint32_t(float(state.rate) * 0x1p32f) : 0;
    state.fast_path = kPerRow;
    if constexpr (!kPerRow) locate(state, mask_indices.run_at(begin), begin, length);
    return state;
  }

  // Narrows a state to one row of its range. The row may take the fast path even if the range
  // cannot.
  INLINE MaskState<A> state_for_row(MaskState<A> state, int64_t begin, int width) const {
    if (kPerRow ? state.threshold == 0 : state.fast_path) return state;
    const StridedRun run = mask_indices.run_at(begin);
    if (!kPerRow && run.step != 0) return locate(state, run, begin, width), state;
    if (state.threshold != 0) {
      const uint64_t mask_index = uint64_t(origin.get()) + run.start;
      const Philox<kOnGpu ? 4 : 32> words(kPerRow ? key_at(begin) : state.key, mask_index / 4);
      state.keeps_any = words.bits_at_least(state.threshold) >> (mask_index % 4) & 1;
    }
    state.threshold = 0, state.fast_path = kPerRow || state.keeps_any;
    return state;
  }

  // Returns `value` in the lanes that the mask keeps. kSkipAtRateZero skips Philox when the rate is
  // 0, but on the GPU that branch keeps earlier loads from overlapping with Philox.
  template <bool kSkipAtRateZero = true, class Pack, class V>
  INLINE V apply(const MaskState<A>& state, const Pack& pack, const V& value) const {
    constexpr int N = V::kSize;
    if constexpr (kPerRow) {
      return state.keeps_any ? value : V(state.dropped);
    } else if constexpr (Pack::kFastPath) {
      if (kSkipAtRateZero && state.threshold == 0) return value;
      const Philox<N> words(state.key, (state.shift + pack.index) / 4);
      return select(words.template at_least<V>(state.threshold), value, state.dropped);
    } else {
      return select(V::lane_mask(kept_lanes<N>(state, pack.index, pack.count)), value,
                    state.dropped);
    }
  }

 private:
  INLINE KeySchedule key_at(int64_t index) const {
    uint32_t words[4];
    UNROLL for (int i = 0; i < 4; ++i) words[i] = key[i].template get<uint32_t>(index);
    return KeySchedule(words);
  }

  // Sets the state's `shift` and `fast_path` for a range whose mask indices start with `run`.
  INLINE void locate(MaskState<A>& state, const StridedRun& run, int64_t begin,
                     int64_t length) const {
    state.shift = uint64_t(origin.get()) + run.start - begin;
    // The GPU's packs are aligned in the array, and the CPU's packs start where the range does.
    const bool whole_counters = (state.shift + (kOnGpu ? 0 : begin)) % 4 == 0;
    state.fast_path = state.keeps_any && run.step == 1 && run.length >= length && whole_counters;
  }

  // Returns the kept lanes of any pack, even one that starts inside a Philox counter or spans a
  // jump in the mask index.
  template <int N>
  COLD LaneBits kept_lanes(const MaskState<A>& state, int64_t index, int count) const {
    if (state.threshold == 0) return state.keeps_any ? ~0u : 0;
    LaneBits bits = 0;
    NO_UNROLL for (int lane = 0; lane < count;) {
      const StridedRun run = mask_indices.run_at(index + lane);
      const uint64_t mask_index = uint64_t(origin.get()) + run.start;
      const Philox<N> words(state.key, mask_index / 4);
      LaneBits kept = words.bits_at_least(state.threshold) >> (mask_index % 4);
      int length = int(smaller<int64_t>(run.length, N));
      if (run.step == 0) {
        kept = 0 - (kept & 1);
      } else {
        length = smaller(length, run.step == 1 ? N - int(mask_index % 4) : 1);
      }
      bits |= (kept & low_bits(length)) << lane;
      lane += length;
    }
    return bits;
  }
};

}  // namespace jax_ops
