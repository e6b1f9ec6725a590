// Cuts an operand into rows, and rows into the parts that teams take.
#pragma once

#include "loop/team.h"

namespace jax_ops {

struct Part {
  int64_t row;
  int64_t column;  // Where the part starts in its row,
  int64_t begin;   // and in the array.
  int length;
};

// The attribute row_rank counts the leading dimensions that number the rows. Task t is part
// t % splits of row t / splits.
template <class V>
class Rows {
 public:
  int64_t count, width;

  // Whole rows.
  Rows(const Call& call, const Buffer& main) : Rows(main, call.leading_rank("row_rank", main)) {}
  Rows(const Buffer& main, int row_rank)
      : count(main.size(0, row_rank)), width(main.size(row_rank, main.rank)), length_(width) {}

  // Short parts stream best, and long ones spread the cost of starting a task over more packs.
  Rows& split(int packs_per_thread = 8) {
    return split_at(part_length<V>(count * width, packs_per_thread));
  }
  Rows& split_at(int64_t length) {
    splits_ = Divisor(ceil_div(width, length));
    length_ = std::min(width, length);
    return *this;
  }

  // One part for each element of `partials`, which has the same number for every row.
  Rows& split_for(const Buffer& partials) {
    splits_ = Divisor(partials.size() / std::max<int64_t>(count, 1));
    partials.sized(tasks());
    // A multiple of any pack size, and of a cache line.
    length_ = std::min(width, ceil_div(ceil_div(width, splits_.value), 64) * 64);
    return *this;
  }

  int64_t tasks() const { return count * splits_.value; }

  Work work() const {
    if (length_ > kMaxRangeLength) throw std::invalid_argument("a row is too wide");
    return {tasks(), length_, count <= 1 || width % V::kSize == 0};
  }

  INLINE Part part(int64_t task) const {
    const int64_t row = splits_.divide(task);
    const int64_t column = smaller((task - row * splits_.value) * length_, width);
    return {row, column, row * width + column, int(smaller(length_, width - column))};
  }

 private:
  Divisor splits_;
  int64_t length_;
};

}  // namespace jax_ops
