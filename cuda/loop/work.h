// What an operator tells the planner. Plain C++, so that the planner can be tested with no GPU.
#pragma once

#include <cstdint>

namespace jax_ops {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How many packs a GPU thread has in flight.
constexpr int kUsualLookahead = 4;

// Offsets within a range are 32-bit.
constexpr int64_t kMaxRangeLength = (int64_t{1} << 31) - (1 << 20);

struct Work {
  int64_t tasks;
  int64_t length;                   // Elements in a range, at most.
  bool aligned;                     // Every range starts at a multiple of the pack size.
  bool revisited = false;           // Ranges are read twice.
  int column_sums = 0;              // How many ColumnSums a team keeps.
  int64_t side_items = 0;           // Things besides packs that a team shares out.
  int lookahead = kUsualLookahead;  // That of the Range.
  int packs_per_thread = 16;        // At most, if the range is read once and a block is enough.
  int threads_to_fill = 1024;       // How many keep a multiprocessor busy.
  // What a block may take to avoid reading a range twice, before the range is spread over a
  // cluster. Three blocks with these 72 KB share an H100's multiprocessor.
  int resident_planes = 18;
};

}  // namespace jax_ops
