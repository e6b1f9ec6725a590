// Rows divides an operand into rows, and the rows into segments. Each segment is one task.
#pragma once

#include "loop/thread_group.h"

namespace jax_ops {

struct Segment {
  int64_t row;
  int64_t column;  // The segment starts at this column of its row.
  int64_t begin;   // The segment starts at this flat index of the array.
  int length;
};

// The leading `row_rank` dimensions index the rows. Task t is segment t % n of row t / n, where n
// is the number of segments per row.
template <class V>
class Rows {
 public:
  int64_t count, width;

  // Each row is one segment until one of the split functions is called.
  Rows(const Call& call, const Buffer& main) : Rows(main, call.leading_rank("row_rank", main)) {}
  Rows(const Buffer& main, int row_rank)
      : count(main.size(0, row_rank)),
        width(main.size(row_rank, main.rank)),
        segment_length_(width) {}

  // Splits the rows into segments of a good length for streaming. Short segments use the memory
  // bandwidth best, and long ones amortize the cost of starting a task over more packs.
  Rows& split(int packs_per_thread = 8) {
    return split_at(segment_length<V>(count * width, packs_per_thread));
  }
  // Splits the rows for a call whose tasks usually return at once, so that starting them is the
  // whole cost. There are only as many tasks as it takes to use a large GPU's memory bandwidth.
  Rows& split_coarsely() {
    constexpr int64_t kTasks = 256, kStep = 16384;
    return split_at(ceil_div(count * width, kTasks * kStep) * kStep);
  }
  Rows& split_at(int64_t length) {
    segments_per_row_ = Divisor(ceil_div(width, length));
    segment_length_ = std::min(width, length);
    return *this;
  }

  // Makes one segment for each element of `partials`, which has equally many for every row.
  Rows& split_for(const Buffer& partials) {
    segments_per_row_ = Divisor(partials.size() / std::max<int64_t>(count, 1));
    partials.require_size(tasks());
    // 64 elements are a multiple of every pack size, and of a cache line.
    segment_length_ = std::min(width, ceil_div(ceil_div(width, segments_per_row_.value), 64) * 64);
    return *this;
  }

  int64_t tasks() const { return count * segments_per_row_.value; }

  Work work() const {
    if (segment_length_ > kMaxRangeLength) throw std::invalid_argument("a row is too wide");
    return {tasks(), segment_length_, count <= 1 || width % V::kSize == 0};
  }

  INLINE Segment segment(int64_t task) const {
    const int64_t row = segments_per_row_.divide(task);
    const int64_t column = smaller((task - row * segments_per_row_.value) * segment_length_, width);
    return {row, column, row * width + column, int(smaller(segment_length_, width - column))};
  }

 private:
  Divisor segments_per_row_;
  int64_t segment_length_;
};

}  // namespace jax_ops
