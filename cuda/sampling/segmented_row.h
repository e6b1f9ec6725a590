// A row that a Block reads in full only once, although a search takes several passes over it.
//
// The first pass stores the maximum of each segment of 32 or more columns. If k of the maxima are
// at least t, then so are k elements, and no segment with a maximum below t can hold one of the top
// k. So a search over the maxima leaves about k segments for all later passes to read.
//
// If rows are few, each gets a cluster. Its blocks divide the passes over the whole row between
// them, and merge what they found. Each block repeats all other steps, with the same outcome.
#pragma once

#include "sampling/radix_select.h"

namespace jax_ops {

// The sizes of a row's arrays in the scratch. They depend only on the width of the buffer.
struct SegmentedShape {
  static constexpr int kMaxSegments = 8192, kMaxCapacity = 2048;
  // The scratch starts with the lists' counter. The header's other words are the kernel's.
  static constexpr int kHeaderWords = 16;
  // This fits the shared memory of every GPU. It allows for a second list.
  static constexpr int kMaxScratchWords = kMaxSegments + 3 * kMaxCapacity + kHeaderWords;
  int64_t width;
  int segment_shift = 5;  // A segment has 2^segment_shift columns.
  int segments;           // This is rounded up to a multiple of 4.
  int capacity = 32;      // The histogram has this many bins, and a list this many entries.

  explicit SegmentedShape(const Buffer& logits) : width(logits.dim_from_end(1)) {
    logits.require(0 < width && width <= kMaxRangeLength, "has too few or too many classes");
    // Segments start at aligned addresses, so a row may have a partial one at each end.
    const int64_t covered = width % 16 ? width + 15 : width;
    while (ceil_div(covered, int64_t{1} << segment_shift) > kMaxSegments) ++segment_shift;
    segments = 4 * ceil_div(covered, int64_t{4} << segment_shift);
    while (capacity < kMaxCapacity && (capacity < 256 ? 8 : 32) * capacity < width) capacity *= 2;
  }
};

// A thread reads packs of N elements. Order defines their keys, with these members:
//   comparable(x)    converts a Vec of floats to a Vec that compares as the keys do.
//   key(x)           returns the key of one lane of such a Vec.
//   value(key)       is its inverse.
//   lowest()         returns the float that fills the unused lanes of a pack.
template <int N, class Order, class Logits>
class SegmentedRow {
 public:
  using V = Vec<float, N>;

  // The columns whose addresses make up an aligned pack. The row's ends may cut it short.
  struct Pack {
    int start, width;
    bool is_full;

    INLINE int column() const { return larger(start, 0); }  // This is lane 0's.
    INLINE int count() const { return larger(smaller(start + N, width) - column(), 0); }
  };

  const Order order;
  const Block& block;
  const int width;
  const Histogram histogram;
  int32_t* const maxima;  // These are keys. The scratch after them is the caller's.

  // The row has the `width` elements from index `begin` on.
  INLINE SegmentedRow(const Block& block, const SegmentedShape& shape, int32_t* scratch,
                      const Logits& logits, int64_t begin, int width)
      : order(logits),
        block(block),
        width(width),
        histogram{block, reinterpret_cast<uint32_t*>(scratch + shape.kHeaderWords), shape.capacity},
        maxima(scratch + shape.kHeaderWords + 2 * shape.capacity),
        logits_(logits),
        bytes_(static_cast<const char*>(logits.data) + begin * logits.element_bytes),
        misalignment_(kOnGpu ? begin % N : 0),
        shift_(shape.segment_shift),
        listed_{block, scratch, scratch + shape.kHeaderWords + shape.capacity, shape.capacity} {
#ifdef __CUDACC__
    asm("" : "+l"(bytes_));  // This keeps the compiler from recomputing the address for every pack.
    __builtin_assume(__isGlobal(bytes_));
#endif
  }

  INLINE int segments() const { return width ? segment_of(width - 1) + 1 : 0; }
  INLINE int segment_of(int column) const { return (column + misalignment_) >> shift_; }
  INLINE float at(int column) const {
    return with_elements([&](auto at) { return at(column); });
  }

  // Calls f(at), where at(column) returns an element. The dtype is then tested once for all of
  // them.
  template <class F>
  INLINE auto with_elements(F f) const {
    return logits_.visit([&](auto* type) {
      return f([&](int column) { return convert<float>(as_type_of(type, bytes_)[column]); });
    });
  }

  // Returns an empty list with room for `capacity` entries at `entries`.
  template <class Entry>
  INLINE SharedList<Entry> list_at(Entry* entries, int capacity) const {
    return {block, listed_.counter, entries, capacity};
  }

  // Runs the first pass. f(pack, x) must return the pack's largest key.
  template <class F>
  INLINE void find_maxima(F f) const {
    const int count = (segments() + 3) & -4;
    NO_UNROLL for (int i = block.thread_rank; i < count; i += block.size) maxima[i] = INT32_MIN;
    block.sync();
    for_each_pack(/*divides=*/true, [&](const Pack& pack, const V& x) INLINE_LAMBDA {
      block.atomic_max(maxima + segment_of(pack.start), f(pack, x));
    });
    block.cluster_merge(maxima, count, [](int32_t a, int32_t b) { return larger(a, b); });
  }

  // Calls f(maximum, segment) for each of this thread's segments.
  template <class F>
  INLINE void for_each_maximum(F f) const {
    NO_UNROLL for (int i = block.thread_rank; i < segments(); i += block.size) f(maxima[i], i);
  }

  // Lets later passes skip the segments for which keeps(maximum, segment) is false. They skip
  // nothing if too many segments are kept to list them.
  template <class Keeps>
  INLINE void restrict_to(Keeps keeps) {
    listed_.fill([&](auto append) {
      for_each_maximum([&](int32_t maximum, int segment) {
        if (keeps(maximum, segment)) append(segment);
      });
    });
    is_restricted_ = listed_.is_complete();
  }
  INLINE bool is_restricted() const { return is_restricted_; }

  // Calls f(pack, x) for each of this thread's packs. With `divides`, each block of the cluster
  // gets only its share of them. The row must then be unrestricted, because the blocks' lists
  // differ in order.
  template <class F>
  INLINE void for_each_pack(bool divides, F f) const {
    const int width = not_hoisted(this->width), pack_shift = not_hoisted(shift_) - bit_width(N - 1);
    const int packs =
        is_restricted() ? listed_.size << pack_shift : (width + misalignment_ + N - 1) / N;
    const int rank =
        not_hoisted(block.thread_rank) + (divides ? block.cluster_rank() * block.size : 0);
    const int threads = not_hoisted(block.size) * (divides ? block.cluster_size() : 1);
    const uint32_t full_pack_limit = larger(width - N + 1, 0);
    // An unrestricted pass asks the L2 cache for what it will read a few iterations later.
    const int bytes_ahead = kPrefetchBytes * threads;
    const int64_t bytes = is_restricted() ? 0 : int64_t{width} * logits_.element_bytes;
    const int prefetch_limit = (bytes - bytes_ahead) >> logits_.element_bytes / 2;
    UNROLL for (int offset = 0; offset < kPrefetchBytes; offset += 32) {
      if (rank * kPrefetchBytes + offset < bytes) prefetch(bytes_ + rank * kPrefetchBytes + offset);
    }
    // A pack's load starts before the previous pack's arithmetic.
    Pack next{0, width, false};
    Loaded loaded;
    const auto start_load = [&](int i) {
      if (is_restricted())
        i = listed_.entries[i >> pack_shift] << pack_shift | (i & low_bits(pack_shift));
      next.start = i * N - misalignment_, next.is_full = uint32_t(next.start) < full_pack_limit;
      const char* const address = bytes_ + int64_t{next.start} * logits_.element_bytes;
      if (next.start < prefetch_limit) prefetch(address + bytes_ahead);
      if (next.is_full) loaded.start(address, logits_.element_bytes);
    };
    if (rank < packs) start_load(rank);
    NO_UNROLL for (int i = rank; i < packs;) {
      const Pack pack = next;
      const V x = pack.is_full ? logits_.visit([&](auto* type) { return loaded.widen(type); })
                               : load_partial_pack(pack);
      if ((i += threads) < packs) start_load(i);
      f(pack, x);
    }
  }

  // Calls f(key, column) for each of this thread's elements whose key is in the interval.
  template <class F>
  INLINE void for_each_in(const Interval& interval, bool divides, F f) const {
    const auto low = order.value(interval.low), high = order.value(interval.high);
    for_each_pack(divides, [&](const Pack& pack, const V& floats) INLINE_LAMBDA {
      const auto x = order.comparable(floats);
      for_each_lane(lane_bits(x >= low && high >= x) & low_bits(pack.count()), [&](int lane) {
        // Indexing x by a variable would move it out of the GPU's registers.
        const Vec<float, kLanes<float>> element = at(pack.column() + lane);
        f(order.key(order.comparable(element)[0]), pack.column() + lane);
      });
    });
  }

 private:
  // Each thread has this many bytes on their way to the L2 cache.
  static constexpr int kPrefetchBytes = 64;

  template <class T>
  static INLINE const T* as_type_of(T*, const char* address) {
    return reinterpret_cast<const T*>(address);
  }

#ifdef __CUDACC__
  // A full pack of 16 or 32 bytes, in the registers that it is loaded into.
  struct Loaded {
    uint4 halves[2] = {};

    INLINE void start(const char* address, int element_bytes) {
      halves[0] = __ldg(reinterpret_cast<const uint4*>(address));
      if (N == 16 || element_bytes == 4)
        halves[1] = __ldg(reinterpret_cast<const uint4*>(address) + 1);
    }
    template <class T>
    INLINE V widen(T*) const {
      RawPack<T, N> raw;
      UNROLL for (int i = 0; i < raw.kAccesses; ++i) raw.access[i] = halves[i];
      return raw.template widen<float>();
    }
  };
#else
  // The CPU overlaps its loads by itself.
  struct Loaded {
    const char* address = nullptr;

    INLINE void start(const char* from, int) { address = from; }
    template <class T>
    INLINE V widen(T* type) const {
      return load<V>(as_type_of(type, address), N);
    }
  };
#endif

  // A row has at most two of these, so short code matters more than speed.
  COLD V load_partial_pack(const Pack& pack) const {
    V x = order.lowest();
    NO_UNROLL for (int lane = 0; lane < pack.count(); ++lane) x =
        select(V::lane_mask(1u << lane), at(pack.column() + lane), x);
    return x;
  }

  const Logits& logits_;
  const char* bytes_;  // The row starts here.
  const int misalignment_, shift_;
  SharedList<int32_t> listed_;
  bool is_restricted_ = false;
};

}  // namespace jax_ops
