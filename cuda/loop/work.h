// Work is what an operator tells the planner. This file is plain C++, so that the planner can be
// tested without a GPU. thread_group.h defines the terms.
#pragma once

#include <cstdint>

namespace jax_ops {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The prefetch depth is the number of packs that a GPU thread has in flight.
constexpr int kDefaultPrefetchDepth = 4;

// Offsets within a range are 32-bit.
constexpr int64_t kMaxRangeLength = (int64_t{1} << 31) - (1 << 20);

struct Work {
  int64_t tasks;
  int64_t length;          // No range has more elements than this.
  bool aligned;            // Every range starts at a multiple of the pack size.
  bool revisited = false;  // Each range is read twice.
  int column_sums = 0;     // A thread group keeps this many ColumnSums.
  // A group also divides this many items of other work among its threads.
  int64_t extra_items = 0;
  // This must equal the PrefetchDepth of the kernel's Range.
  int prefetch_depth = kDefaultPrefetchDepth;
  // A thread gets at most this many packs of a range that is read once, if one block suffices.
  int packs_per_thread = 16;
  int threads_to_fill = 1024;  // This many threads keep a multiprocessor busy.
  // A block may use this many staging buffers (see gpu/planner.h) to keep a revisited range in
  // shared memory. A longer range is spread over a cluster. 18 buffers are 72 KB, with which three
  // blocks fit on an H100's multiprocessor.
  int resident_buffers = 18;
};

}  // namespace jax_ops
