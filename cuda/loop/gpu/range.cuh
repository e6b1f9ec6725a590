// Reads a range on the GPU. Each thread copies its next few packs into shared memory
// asynchronously, which keeps enough bytes in flight without registers or an unrolled loop body.
#pragma once

#include "loop/gpu/team.cuh"

namespace jax_ops {

// Into shared memory. Before sm_80 a copy is a plain load and store, with nothing to wait for.
// kSharesSectors says that other copies by this thread take the rest of its 32-byte sector.
template <int Bytes, bool kSharesSectors = false>
INLINE void start_copy(uint32_t to, const void* from) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16, "cp.async moves no other size");
#if __CUDA_ARCH__ < 800
  using Burst = typename Raw<uint8_t, Bytes>::Burst;
  *static_cast<Burst*>(__cvta_shared_to_generic(to)) = *static_cast<const Burst*>(from);
#else
  if constexpr (Bytes == 16 && !kSharesSectors) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(Bytes)
                 : "memory");
  }
#endif
}

INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int Pending>
INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// A pack in a thread's own shared memory, one burst to a plane.
template <class S, int N>
class Staged {
 public:
  using Stored = Raw<S, N>;

  INLINE Staged(const Team& team, uint32_t address)
      : address_(address), stride_(team.plan.plane_bytes) {}

  INLINE Stored read() const {
    Stored raw;
    UNROLL for (int i = 0; i < Stored::kBursts; ++i) raw.burst[i] = burst(i);
    return raw;
  }
  INLINE void write(const Stored& raw) const {
    UNROLL for (int i = 0; i < Stored::kBursts; ++i) burst(i) = raw.burst[i];
  }
  INLINE void start_copy(const S* from) const {
    UNROLL for (int i = 0; i < Stored::kBursts; ++i) {
      jax_ops::start_copy<Stored::kBurstBytes, (Stored::kBursts > 1)>(
          address_ + i * stride_, reinterpret_cast<const char*>(from) + 16 * i);
    }
  }

 private:
  INLINE auto& burst(int i) const {
    return *static_cast<typename Stored::Burst*>(__cvta_shared_to_generic(address_ + i * stride_));
  }
  uint32_t address_, stride_;
};

// Packs lie on aligned addresses, so a range may have a short one at each end, which is not staged.
// Thread r has packs r, r + size, ... Its slots form a ring, and its copies run Lookahead packs
// ahead.
template <class V, int Lookahead = kUsualLookahead>
class Range {
  static constexpr int N = V::kSize;
  static_assert((N & (N - 1)) == 0, "a pack's aligned address is found by masking");
  static_assert(Lookahead >= 1, "a thread waits for the oldest of its copies");

 public:
  INLINE Range(const Team& team, int64_t begin, int length, bool plain = true)
      : team_(team), begin_(begin), length_(length), plain_(plain && team.plan.allows_plain) {}

  template <class F, class... Arrays>
  INLINE void each(F f, const Arrays&... arrays) const {
    walk(f, true, arrays...);
  }

  template <class F, class... Arrays>
  INLINE void again(F f, const Arrays&... arrays) const {
    walk(f, !team_.plan.resident, arrays...);
  }

  // Stores x for `again` to read, and returns it as rounded. `output` takes over the plane of an
  // input of its type.
  template <class Output, class At>
  INLINE V store_and_keep(const Output& output, const At& at, const V& x) const {
    return output.visit([&](auto* values) {
      const auto place = staged(values, at.slot + output.plane);
      const auto raw = decltype(place)::Stored::narrow(x);
      raw.write(values + at.index, at.count);
      if (team_.plan.resident) place.write(raw);
      return raw.template widen<typename V::Value>();
    });
  }

  // Starts moving the range into L2. Elements must have at least two bytes.
  template <class... Arrays>
  INLINE void prefetch(const Arrays&... arrays) const {
#if __CUDA_ARCH__ >= 900
    if (begin_ % 8 == 0 && length_ % 8 == 0) {
      if (team_.thread == 0) (prefetch_all(arrays), ...);
      return;
    }
#endif
    NO_UNROLL for (int offset = team_.thread * 16; offset < length_; offset += team_.size * 16) {
      (prefetch_at(arrays, offset), ...);
    }
  }

 private:
  // How far the first pack's aligned address lies before the range.
  INLINE int lead() const { return length_ < N ? 0 : int(begin_ & (N - 1)); }
  INLINE int step() const { return team_.size * N; }

  template <class S>
  INLINE Staged<S, N> staged(const S*, uint32_t address) const {
    return {team_, address};
  }

  template <class F, class... Arrays>
  INLINE void walk(F& f, bool stage, const Arrays&... arrays) const {
    const Plan& plan = team_.plan;
    const uint32_t first_slot = team_.first_slot();
    const auto next = [&](uint32_t slot) {
      slot += plan.slot_bytes;
      return slot == first_slot + plan.shared_bytes ? first_slot : slot;
    };
    const uint32_t whole_starts = max(length_ - N + 1, 0);
    const auto is_whole = [&](int start) { return uint32_t(start) < whole_starts; };
    const auto copy = [&](int start, uint32_t slot) {
      if (is_whole(start)) (start_copy(arrays, start, slot), ...);
      commit_copies();
    };

    int start = team_.thread * N - lead();
    uint32_t slot = first_slot, ahead = first_slot;
    if (stage && whole_starts > 0) {
      NO_UNROLL for (int i = 0; i < Lookahead; ++i, ahead = next(ahead)) {
        copy(start + i * step(), ahead);
      }
    }
    const auto turn = [&](auto visit) {
      if (stage) wait_for_copies<Lookahead - 1>();
      visit();
      if (stage) copy(start + Lookahead * step(), ahead), ahead = next(ahead);
      start += step(), slot = next(slot);
    };
    // The short pack at the end would otherwise keep the whole team waiting for memory.
    if (stage && team_.thread == 0 && (begin_ + length_) % N)
      (prefetch_at(arrays, length_ - 1), ...);
    // A short first pack comes before the inner loop, so that its warp runs that loop together.
    NO_UNROLL while (start < length_) {
      if (!plain_ || !is_whole(start)) {
        turn([&] {
          const int offset = max(start, 0);
          const Pack<int> at{begin_ + offset, offset, min(start + N, length_) - offset, slot};
          f(at, read_any(arrays, at)...);
        });
      }
      NO_UNROLL while (plain_ && is_whole(start)) {
        turn([&] { f(Pack<Whole<N>>{begin_ + start, start, {}, slot}, read(arrays, slot)...); });
      }
    }
  }

  template <class Input>
  INLINE void start_copy(const Input& input, int start, uint32_t slot) const {
    if (Input::kOptional && !input.data) return;
    input.visit([&](auto* values) {
      staged(values, slot + input.plane).start_copy(values + begin_ + start);
    });
  }

  template <class Input>
  INLINE V read(const Input& input, uint32_t slot) const {
    if (Input::kOptional && !input.data) return V(0);
    return input.visit([&](auto* values) {
      return staged(values, slot + input.plane).read().template widen<typename V::Value>();
    });
  }

  template <class Input>
  INLINE V read_any(const Input& input, const Pack<int>& at) const {
    if (Input::kOptional && !input.data) return V(0);
    return input.visit([&](auto* values) {
      const auto place = staged(values, at.slot + input.plane);
      const auto raw = at.count == N
                           ? place.read()
                           : decltype(place)::Stored::read_lanes(values + at.index, at.count);
      return raw.template widen<typename V::Value>();
    });
  }

  template <class Input>
  INLINE void prefetch_at(const Input& input, int offset) const {
    if (Input::kOptional && !input.data) return;
    jax_ops::prefetch(static_cast<char*>(input.data) + (begin_ + offset) * input.element_bytes);
  }

  template <class Input>
  INLINE void prefetch_all(const Input& input) const {
    if (Input::kOptional && !input.data) return;
    const char* address = static_cast<char*>(input.data) + begin_ * input.element_bytes;
    const uint32_t bytes = min(length_, 1 << 16) * input.element_bytes;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
  }

  const Team& team_;
  int64_t begin_;
  int length_;
  bool plain_;
};

// Adds up ranges of one length, column by column, into a row that belongs to the team. The sums
// stay in shared memory where each thread always has the same columns. Otherwise they are in the
// row itself, a reduce must come between ranges, and no range is plain.
template <class V>
class ColumnSums {
  using A = typename V::Value;
  using Stored = Raw<A, V::kSize>;

 public:
  INLINE ColumnSums(const Team& team, int which, A* row, int length)
      : team_(team), row_(row), length_(length) {
    const Plan& plan = team.plan;
    plane_ = plan.first_sum < 0 ? -1 : plan.first_sum + which * Stored::kBursts * plan.plane_bytes;
    own_packs([&](const auto& at) { write(at, V(0)); });
  }
  template <class At>
  INLINE void add(const At& at, const V& x) const {
    if (row_) write(at, read(at) + x);
  }
  INLINE void finish() const {
    if (plane_ < 0) return;
    own_packs([&](const auto& at) { store(row_ + at.offset, at.count, read(at)); });
  }

 private:
  template <class F>
  INLINE void own_packs(F f) const {
    if (row_) Range<V>(team_, 0, length_, false).each(f);
  }
  template <class At>
  INLINE V read(const At& at) const {
    if (!at.kPlain && plane_ < 0) return load<V>(row_ + at.offset, int(at.count));
    return Staged<A, V::kSize>(team_, at.slot + plane_).read().template widen<A>();
  }
  template <class At>
  INLINE void write(const At& at, const V& x) const {
    if (!at.kPlain && plane_ < 0) return store(row_ + at.offset, int(at.count), x);
    Staged<A, V::kSize>(team_, at.slot + plane_).write(Stored::narrow(x));
  }

  const Team& team_;
  A* row_;
  int length_, plane_;
};

}  // namespace jax_ops
