// Radix select finds a threshold without sorting. Every element has an integer key and an integer
// weight. The threshold is the largest key for which the elements with at least that key weigh at
// least `wanted`. With weights of 1 it is the k-th largest key, and with probabilities as weights
// it is the threshold of top p.
//
// One round adds up the weights in a histogram over an interval of keys, and narrows the interval
// to the bin that has the threshold. Integer sums do not depend on the order of the threads, so the
// results repeat to the bit.
//
// Every thread of the Block must make the same calls, with the same arguments.
#pragma once

#include "loop/thread_group.h"

namespace jax_ops {

// Returns the number of bits that x needs, which is 0 for 0.
INLINE int bit_width(uint32_t x) {
#ifdef __CUDACC__
  return 32 - __clz(x);
#else
  return x ? 32 - __builtin_clz(x) : 0;
#endif
}

// The keys from `low` to `high`, one of which is the threshold.
struct Interval {
  int32_t low, high;
  uint32_t weight_above = 0;     // This is the weight of the keys above `high`.
  uint32_t weight_from_low = 0;  // This is the weight of the keys from `low` on, or 0 if unknown.

  INLINE bool contains(int32_t key) const { return low <= key && key <= high; }
  // Returns whether `low` can serve as the threshold, if `slack` more than `wanted` may be kept.
  INLINE bool is_settled(uint32_t wanted, uint32_t slack = 0) const {
    return low == high || (weight_from_low >= wanted && weight_from_low - wanted <= slack);
  }
};

// The number of bins is a power of two. They are in the block's scratch.
struct Histogram {
  const Block& block;
  uint32_t* weights;
  int bins;

  // The bin that has the threshold, and the weights of the bins above it, without it and with it.
  struct Crossing {
    uint32_t depth = 0;  // This counts the bins from the highest to this one, or is 0 for none.
    uint32_t weight_above = 0, weight_from_low = 0;

    // All three grow with the depth, so their maxima belong to one bin.
    template <class Reducer>
    INLINE void combine(const Reducer& reducer) {
      depth = reducer.max(depth), weight_above = reducer.max(weight_above);
      weight_from_low = reducer.max(weight_from_low);
    }
  };

  INLINE void clear() const {
    NO_UNROLL for (int bin = not_hoisted(block.thread_rank); bin < bins; bin += block.size)
        weights[bin] = 0;
    block.sync();
  }
  INLINE void add(int bin, uint32_t weight) const { block.atomic_add(weights + bin, weight); }

  // Finds the bin in which the sum from the highest bin down reaches `wanted`. The sum starts at
  // `weight_above`. If it never gets there, the result is the lowest bin that has any weight.
  // `is_divided` says that each block of the cluster has added only its share of the elements.
  INLINE Crossing find(uint32_t wanted, uint32_t weight_above, bool is_divided) const {
    is_divided ? block.cluster_merge(weights, bins, [](uint32_t a, uint32_t b) { return a + b; })
               : block.sync();
    const int share = uint32_t(not_hoisted(bins) + block.size - 1) / block.size;
    const int first = block.thread_rank * share + 1, last = smaller(first + share - 1, bins);
    uint32_t total = 0;
    if constexpr (kOnGpu) {
      NO_UNROLL for (int depth = first; depth <= last; ++depth) total += weights[bins - depth];
    }
    uint32_t sum = weight_above + block.sum_before(total);
    Crossing crossing;
    NO_UNROLL for (int depth = first; depth <= last && sum < wanted; ++depth) {
      const uint32_t weight = weights[bins - depth];
      if (weight != 0) crossing = {uint32_t(depth), sum, sum + weight};
      sum += weight;
    }
    return block.reduce(crossing);
  }

  // Runs one round. for_each(add) must call add(key, weigh) for every element in the interval,
  // where weigh() returns the element's weight. It may do so for other elements too. `is_divided`
  // is as in `find`.
  template <class ForEach>
  INLINE Interval narrowed(const Interval& interval, uint32_t wanted, bool is_divided,
                           ForEach for_each) const {
    const uint32_t low = interval.low, span = interval.high - low;
    const int shift = larger(bit_width(span) - bit_width(bins - 1), 0);
    clear();
    for_each([&](int32_t key, auto weigh) {
      if (key - low <= span) add((key - low) >> shift, weigh());
    });
    const Crossing crossing = find(wanted, interval.weight_above, is_divided);
    if (crossing.depth == 0)
      return {interval.low, interval.low, interval.weight_above, interval.weight_above};
    const uint32_t start = (bins - crossing.depth) << shift;
    return {int32_t(low + start), int32_t(low + smaller(start + low_bits(shift), span)),
            crossing.weight_above, crossing.weight_from_low};
  }
};

// A list in the block's scratch, which the threads fill together, in no fixed order.
template <class Entry>
struct SharedList {
  const Block& block;
  int32_t* counter;
  Entry* entries;
  int capacity;
  int size = INT32_MAX;  // This counts the entries that did not fit too.

  // Replaces the entries. for_each(append) calls append(entry) for each of this thread's, which
  // returns the entry's index.
  template <class ForEach>
  INLINE void fill(ForEach for_each) {
    block.sync();  // Every thread has read the old entries and the counter.
    if (block.thread_rank == 0) *counter = 0;
    block.sync();
    for_each([&](const Entry& entry) {
      const int index = block.atomic_add(counter, 1);
      if (index < capacity) entries[index] = entry;
      return index;
    });
    block.sync();
    size = *counter;
  }
  INLINE bool is_complete() const { return size <= capacity; }
};

}  // namespace jax_ops
