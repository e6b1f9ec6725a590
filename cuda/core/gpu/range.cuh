// Reads a range on the GPU. Each thread copies several packs into shared memory asynchronously,
// which keeps enough bytes in flight without registers or an unrolled loop body.
#pragma once

#include "core/gpu/team.cuh"

namespace jax_ops {

// A pack in a thread's own shared memory, one chunk to a plane.
template <class S, int N>
class Staged {
 public:
  using Stored = Raw<S, N>;

  INLINE Staged(const Team& team, uint32_t address) : address_(address), stride_(team.plan.plane_bytes) {}

  INLINE Stored read() const {
    Stored raw;
    UNROLL for (int i = 0; i < Stored::kChunks; ++i) raw.chunk[i] = *chunk(i);
    return raw;
  }
  INLINE void write(const Stored& raw) const {
    UNROLL for (int i = 0; i < Stored::kChunks; ++i) *chunk(i) = raw.chunk[i];
  }
  INLINE void start_copy(const S* from) const {
    UNROLL for (int i = 0; i < Stored::kChunks; ++i) {
      const uint32_t to = address_ + i * stride_;
      const char* source = reinterpret_cast<const char*>(from) + 16 * i;
      if constexpr (Stored::kChunkBytes == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(source) : "memory");
      } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(source),
                     "n"(Stored::kChunkBytes)
                     : "memory");
      }
    }
  }

 private:
  INLINE auto* chunk(int i) const {
    return static_cast<typename Stored::Chunk*>(__cvta_shared_to_generic(address_ + i * stride_));
  }
  uint32_t address_, stride_;
};

// Packs lie on aligned addresses, so a range may have a short one at each end. Thread r has packs
// r, r + size, ... A tile is as many as the team stages at once.
template <class V>
class Range {
  static constexpr int N = V::kSize;

 public:
  INLINE Range(const Team& team, int64_t begin, int length, bool plain = true)
      : team_(team), begin_(begin), length_(length), plain_(plain) {}

  template <class F, class... Arrays>
  INLINE void each(F f, const Arrays&... arrays) const {
    walk(f, true, arrays...);
  }

  template <class F, class... Arrays>
  INLINE void again(F f, const Arrays&... arrays) const {
    walk(f, lead() + length_ > team_.plan.slots * step(), arrays...);
  }

  // Stores x, for `again` to read. `output` takes over the plane of an input of its type.
  template <class Output, class At>
  INLINE void store_and_keep(const Output& output, const At& at, const V& x) const {
    output.visit([&](auto* values) {
      const auto place = staged(values, at.slot + output.plane);
      const auto raw = decltype(place)::Stored::narrow(x);
      raw.write(values + at.index, at.count);
      place.write(raw);
    });
  }

  // Starts moving the range into L2.
  template <class... Arrays>
  INLINE void prefetch(const Arrays&... arrays) const {
    (prefetch_one(arrays), ...);
  }

 private:
  // How far the first pack's aligned address lies before the range.
  INLINE int lead() const { return length_ < N ? 0 : int(begin_ & (N - 1)); }
  INLINE int step() const { return team_.size * N; }

  template <class S>
  INLINE Staged<S, N> staged(const S*, uint32_t address) const {
    return {team_, address};
  }

  INLINE Pack<int> pack_at(int start, uint32_t slot) const {
    const int offset = max(start, 0);
    return {begin_ + offset, offset, min(start + N, length_) - offset, slot};
  }

  template <class F, class... Arrays>
  INLINE void walk(F& f, bool stage, const Arrays&... arrays) const {
    const int slot_bytes = team_.plan.slot_bytes;
    NO_UNROLL for (int start = team_.rank * N - lead(); start < length_;) {
      const int end = min(start + team_.plan.slots * step(), length_);
      const int whole_end = min(end, length_ - N + 1);
      uint32_t slot = team_.first_slot();
      if (stage) {
        (stage_tile(arrays, start, whole_end, end, slot), ...);
        asm volatile("cp.async.wait_all;" ::: "memory");
      }
      do {
        if (plain_ && start >= 0) {
          NO_UNROLL for (; start < whole_end; start += step(), slot += slot_bytes) {
            f(Pack<Whole<N>>{begin_ + start, start, {}, slot}, read(arrays, slot)...);
          }
          if (start >= end) break;
        }
        f(pack_at(start, slot), read(arrays, slot)...);
        start += step(), slot += slot_bytes;
      } while (start < end);
    }
  }

  template <class Input>
  INLINE void stage_tile(const Input& input, int first, int whole_end, int end,
                         uint32_t first_slot) const {
    if (Input::kOptional && !input.data) return;
    input.visit([&](auto* values) {
      int start = first;
      uint32_t slot = first_slot + input.plane;
      if (first < 0) start += step(), slot += team_.plan.slot_bytes;
      const auto* source = values + begin_ + start;
      NO_UNROLL for (; start < whole_end; start += step(), slot += team_.plan.slot_bytes) {
        staged(values, slot).start_copy(source);
        source += step();
      }
      // Short packs go last, so that waiting for them overlaps the copies above.
      NO_UNROLL for (bool head = first < 0; head || start < end; head = false) {
        const Pack<int> at = head ? pack_at(first, first_slot + input.plane) : pack_at(start, slot);
        const auto place = staged(values, at.slot);
        place.write(decltype(place)::Stored::read_lanes(values + at.index, at.count));
        if (!head) break;
      }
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
  INLINE void prefetch_one(const Input& input) const {
    if (Input::kOptional && !input.data) return;
    const char* first = static_cast<char*>(input.data) + begin_ * input.element_bytes;
    const int64_t bytes = int64_t{length_} * input.element_bytes;
    NO_UNROLL for (int64_t at = team_.rank * 32; at < bytes; at += team_.size * 32) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(first + at));
    }
  }

  const Team& team_;
  int64_t begin_;
  int length_;
  bool plain_;
};

// Adds up ranges of one length, column by column, into a row that belongs to the team. The sums
// stay in shared memory where each thread always has the same columns. Otherwise they are in the
// row itself, and the team must sync between ranges.
template <class V>
class ColumnSums {
  using A = typename V::Value;
  using Stored = Raw<A, V::kSize>;

 public:
  INLINE ColumnSums(const Team& team, int which, A* row, int length)
      : team_(team), row_(row), length_(length) {
    const Plan& plan = team.plan;
    plane_ = plan.first_sum < 0 ? -1 : plan.first_sum + which * Stored::kChunks * plan.plane_bytes;
    own_packs([&](const auto& at) { write(at, V(0)); });
  }
  template <class At>
  INLINE void add(const At& at, const V& x) const {
    if (row_) write(at, read(at) + x);
  }
  INLINE void finish() const {
    if (plane_ >= 0) own_packs([&](const auto& at) { store(row_ + at.offset, at.count, read(at)); });
  }

 private:
  template <class F>
  INLINE void own_packs(F f) const {
    if (row_) Range<V>(team_, 0, length_, false).each(f);
  }
  template <class At>
  INLINE V read(const At& at) const {
    if (plane_ < 0) return load<V>(row_ + at.offset, int(at.count));
    return Staged<A, V::kSize>(team_, at.slot + plane_).read().template widen<A>();
  }
  template <class At>
  INLINE void write(const At& at, const V& x) const {
    if (plane_ < 0) return store(row_ + at.offset, int(at.count), x);
    Staged<A, V::kSize>(team_, at.slot + plane_).write(Stored::narrow(x));
  }

  const Team& team_;
  A* row_;
  int length_, plane_;
};

}  // namespace jax_ops
