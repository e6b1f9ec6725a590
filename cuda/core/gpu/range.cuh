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

  INLINE Staged(const Team& team, int slot, int plane)
      : first_(team.own_bytes(slot, plane)), stride_(team.plan.block * 16) {}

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
      const uint32_t to = __cvta_generic_to_shared(chunk(i));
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
    return reinterpret_cast<typename Stored::Chunk*>(first_ + i * stride_);
  }
  char* first_;
  int stride_;
};

// Packs lie on aligned addresses, so a range may have a short one at each end. Thread r has packs
// r, r + size, ... A tile is as many as the team stages at once.
template <class V>
class Range {
  static constexpr int N = V::kSize;

 public:
  INLINE Range(const Team& team, int64_t begin, int length)
      : team_(team), begin_(begin), length_(length) {
    lead_ = length < N ? 0 : int(begin & (N - 1));
    start_ = team.rank * N - lead_;
    step_ = team.size * N;
  }

  template <class F, class... Arrays>
  INLINE void each(F f, const Arrays&... arrays) const {
    walk(f, true, arrays...);
  }

  template <class F, class... Arrays>
  INLINE void again(F f, const Arrays&... arrays) const {
    walk(f, lead_ + length_ > team_.plan.slots * step_, arrays...);
  }

  // Stores x, for `again` to read. `output` takes over the plane of an input of its type.
  template <class Output>
  INLINE void store_and_keep(const Output& output, const Pack& at, const V& x) const {
    output.visit([&](auto* values) {
      const auto place = staged(values, at.slot, output.plane);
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
  template <class S>
  INLINE Staged<S, N> staged(const S*, int slot, int plane) const {
    return {team_, slot, plane};
  }

  INLINE Pack pack_at(int start, int slot) const {
    const int offset = max(start, 0);
    return {begin_ + offset, offset, min(start + N, length_) - offset, slot};
  }

  template <class F, class... Arrays>
  INLINE void walk(F& f, bool stage, const Arrays&... arrays) const {
    NO_UNROLL for (int tile = start_; tile < length_; tile += team_.plan.slots * step_) {
      const int end = min(tile + team_.plan.slots * step_, length_);
      if (stage) {
        (stage_tile(arrays, tile, end), ...);
        asm volatile("cp.async.wait_all;" ::: "memory");
      }
      NO_UNROLL for (int start = tile, slot = 0; start < end; start += step_, ++slot) {
        f(pack_at(start, slot), read(arrays, slot)...);
      }
    }
  }

  template <class Input>
  INLINE void stage_tile(const Input& input, int tile, int end) const {
    if (!input.data) return;
    input.visit([&](auto* values) {
      const auto* first = values + begin_;
      int start = tile, slot = 0;
      if (start < 0) start += step_, ++slot;
      NO_UNROLL for (; start < end && start + N <= length_; start += step_, ++slot) {
        staged(values, slot, input.plane).start_copy(first + start);
      }
      // Short packs go last, so that waiting for them overlaps the copies above.
      NO_UNROLL for (bool head = tile < 0; head || start < end; head = false) {
        const Pack at = head ? pack_at(tile, 0) : pack_at(start, slot);
        const auto place = staged(values, at.slot, input.plane);
        place.write(decltype(place)::Stored::read_lanes(values + at.index, at.count));
        if (!head) break;
      }
    });
  }

  template <class Input>
  INLINE V read(const Input& input, int slot) const {
    if (!input.data) return V(0);
    return input.visit([&](auto* values) {
      return staged(values, slot, input.plane).read().template widen<typename V::Value>();
    });
  }

  template <class Input>
  INLINE void prefetch_one(const Input& input) const {
    if (!input.data) return;
    const char* first = static_cast<char*>(input.data) + begin_ * input.element_bytes;
    const int64_t bytes = int64_t{length_} * input.element_bytes;
    NO_UNROLL for (int64_t at = team_.rank * 32; at < bytes; at += team_.size * 32) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(first + at));
    }
  }

  const Team& team_;
  int64_t begin_;
  int length_, lead_, start_, step_;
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
    plane_ = team.plan.first_sum < 0 ? -1 : team.plan.first_sum + which * Stored::kChunks;
    own_packs([&](const Pack& at) { write(at, V(0)); });
  }
  INLINE void add(const Pack& at, const V& x) const {
    if (row_) write(at, read(at) + x);
  }
  INLINE void finish() const {
    if (plane_ >= 0) own_packs([&](const Pack& at) { store(row_ + at.offset, at.count, read(at)); });
  }

 private:
  template <class F>
  INLINE void own_packs(F f) const {
    if (row_) Range<V>(team_, 0, length_).each(f);
  }
  INLINE V read(const Pack& at) const {
    if (plane_ < 0) return load<V>(row_ + at.offset, at.count);
    return Staged<A, V::kSize>(team_, at.slot, plane_).read().template widen<A>();
  }
  INLINE void write(const Pack& at, const V& x) const {
    if (plane_ < 0) return store(row_ + at.offset, at.count, x);
    Staged<A, V::kSize>(team_, at.slot, plane_).write(Stored::narrow(x));
  }

  const Team& team_;
  A* row_;
  int length_, plane_;
};

}  // namespace jax_ops
