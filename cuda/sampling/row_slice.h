// A narrow row is copied into a block's scratch, and cut into slices of consecutive columns. Each
// slice gets one thread, and a row's threads are neighbors in a warp. On the CPU a row is one
// slice.
#pragma once

#include "loop/thread_group.h"

namespace jax_ops {

struct RowSlice {
  using V = Vec<float, std::max(4, kLanes<float>)>;
  // The scratch has room for this many words of padding at each end of a slice.
  static constexpr int kPadding = kOnGpu ? 3 : 31;
  static constexpr int kMaxLength = kOnGpu ? 96 : 128;
  const Block& block;
  int slices;  // The row has this many.
  float* x;
  int begin, length;  // The slice has these columns, which exclude any padding of the classes.
  int row_width;

  // Merges the states of the row's threads.
  template <class State, class... Context>
  INLINE State reduce(const State& state, const Context&... context) const {
    return block.reduce_among(slices, state, context...);
  }
};

// Says how a block's rows are cut into slices.
class NarrowShape {
 public:
  static constexpr int kThreads = 64, kMaxWidth = kOnGpu ? 1024 : RowSlice::kMaxLength;
  int rows = kThreads;  // A block has this many rows.
  int slice_bits = 0;   // A row has 2^slice_bits slices.
  int length, stride;   // These are a slice's columns, and its words in the scratch.

  NarrowShape(int64_t width, int64_t total_rows) : width_(std::min<int64_t>(width, kMaxWidth)) {
    // Long slices amortize a row's setup, and short ones let a few rows fill a GPU.
    constexpr int64_t kThreadsToFill = 1 << 15;
    length = width_;
    while (kOnGpu && slice_bits < 5 && length > 32 &&
           (length > RowSlice::kMaxLength || total_rows << slice_bits < kThreadsToFill)) {
      // The classes of a slice should share their calls of Philox, which is drawn for groups of 32.
      length = ceil_div(width_, 32 << ++slice_bits) * 32;
    }
    // Several short rows for each thread amortize the cost of starting a block.
    const int64_t rows_per_thread =
        std::min<int64_t>(32 / width_, total_rows / (8 * kThreadsToFill));
    rows = kThreads * std::clamp<int64_t>(rows_per_thread, 1, kOnGpu ? 4 : 1) >> slice_bits;
    // With an odd stride, the threads of a warp read separate banks.
    stride = (length + 2 * RowSlice::kPadding) | 1;
    inverse_width_ = inverse(width_), inverse_length_ = inverse(length);
  }

  int scratch_bytes() const { return 4 * stride * (rows << slice_bits); }
  // These two take an index into the block's rows.
  INLINE int row_of(int index) const { return divide(index, inverse_width_); }
  template <bool kIsSliced>
  INLINE int scratch_index(int index) const {
    const int row = row_of(index);
    const int start = index + row * ((stride << slice_bits) - width_) + RowSlice::kPadding;
    return kIsSliced ? start + divide(index - row * width_, inverse_length_) * (stride - length)
                     : start;
  }

 private:
  // A division is exact if the product of its two numbers is below 2^31.
  static uint32_t inverse(int divisor) { return ceil_div(int64_t{1} << 31, divisor); }
  static INLINE int divide(int n, uint32_t inverse) {
    return uint64_t{uint32_t(2 * n)} * inverse >> 32;
  }

  int width_;
  uint32_t inverse_width_, inverse_length_;
};

}  // namespace jax_ops
