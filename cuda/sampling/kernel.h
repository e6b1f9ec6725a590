// This file finds each task's row, and plans the launch for wide or for narrow rows.
#pragma once

#include "sampling/segmented_row.h"

namespace jax_ops {

// Calls f with the block's scratch, which on the CPU is on the stack.
template <class F>
INLINE void with_scratch([[maybe_unused]] const Block& block, F f) {
#ifdef __CUDACC__
  uint32_t address = __cvta_generic_to_shared(dynamic_shared());
  // The empty asm keeps the compiler from recomputing the address for every pack.
  asm("" : "+r"(address));
  f(static_cast<int32_t*>(__cvta_shared_to_generic(address)));
#else
  alignas(16) int32_t words[SegmentedShape::kMaxScratchWords];
  f(words);
#endif
}

// An operand that is a scalar, or has the same rows as the results, of which column 0 is read.
// Unlike a Broadcast it takes no branch, so the loads of a row's operands overlap.
template <class T>
struct PerRow {
  const T* values;
  int64_t stride;

  PerRow(BufferAndMain x)
      : values(data_of<T>(x.buffer)), stride(x.buffer.rank ? x.buffer.dim_from_end(1) : 0) {
    if (x.buffer.rank) x.buffer.require_size(x.main.size(0, x.main.rank - 1) * stride);
  }
  INLINE T operator[](int64_t row) const { return values[row * stride]; }
};

// The base of the kernels of top k and of sampling. The logits broadcast to the rows of the result
// "ids". They may be a shard of the classes, whose column 0 is then the class "first_class" plus
// the origin. The operand "classes" is the number of real classes. Any later columns are padding.
struct SelectionKernel : Functor {
  SegmentedShape shape{call.operand("logits")};
  // These are the sizes of the results.
  int64_t columns = main.dim_from_end(1), rows = main.size(0, main.rank - 1);
  IndexMap logits_of_row = row_starts("logits");
  PerRow<int32_t> class_offset = operand("first_class"), classes = operand("classes");
  ShardOrigin origin{call};

  SelectionKernel(const Call& call) : Functor(call, call.result("ids")) {}

  // Returns the map from a row of the results to the start of that row in an operand.
  IndexMap row_starts(const char* name) const {
    call.operand(name).require(call.operand(name).rank == main.rank, "has the wrong rank");
    return IndexMap::broadcasting(call.operand(name),
                                  {nullptr, main.dtype, main.dims, main.rank - 1}, 1);
  }

  // Plans a cluster for each row. A block's scratch has `words` words from the start of the maxima
  // on.
  auto plan(int words) const {
    return plan_clusters(rows, shape.width, 4 * (shape.kHeaderWords + 2 * shape.capacity + words));
  }
  static INLINE int64_t row_of(const Block& block, int64_t task) {
    return task >> bit_width(block.cluster_size() - 1);
  }

  INLINE int64_t begin(int64_t row) const { return logits_of_row.run_at(row).start; }
  // Returns the class that is in the row's column 0.
  INLINE int32_t first_class(int64_t row) const {
    return class_offset[row] + int32_t(origin.get());
  }
  // Returns the number of the row's columns that are not padding.
  INLINE int width(int64_t row) const {
    return clamp(int64_t{classes[row]} - first_class(row), 0, shape.width);
  }

  // Rows of at most this width can get one thread each. A Block then loads kNarrowRows of them.
  static constexpr int kMaxNarrowWidth = 128, kNarrowRows = 64;

  // A single thread takes a long time over a row, so a GPU needs many rows to make up for that.
  bool has_narrow_rows() const {
    const int64_t width = shape.width;
    return width <= kMaxNarrowWidth && (!kOnGpu || width <= 32 || rows >= 2 * width * width);
  }
  auto plan_narrow_rows() const {
    return plan_blocks(ceil_div(rows, kNarrowRows), kNarrowRows, 4 * kNarrowRows * narrow_stride);
  }
  // Calls f(row, x) for each row of a task, where x points to a copy of the row in the scratch. The
  // copy has room for a whole number of registers.
  template <class Logits, class F>
  INLINE void for_each_narrow_row(const Block& block, int64_t task, const Logits& logits,
                                  F f) const {
    with_scratch(block, [&](int32_t* scratch) LONG_LAMBDA {
      float* const copies = reinterpret_cast<float*>(scratch);
      const int64_t first = task * kNarrowRows;
      const int count = smaller<int64_t>(rows - first, kNarrowRows), width = shape.width;
      // Neighboring threads load neighboring elements, and each has a batch of loads in flight.
      constexpr int kBatch = kOnGpu ? 8 : 1;
      const int size = count * width;
      const auto row_of = [&](int i) { return int(uint32_t(i) * narrow_reciprocal >> 20); };
      NO_UNROLL for (int start = block.thread_rank; start < size; start += kBatch * block.size) {
        const auto place = [&](int j) { return smaller(start + j * block.size, size - 1); };
        int64_t indices[kBatch];
        float batch[kBatch];
        UNROLL for (int j = 0; j < kBatch; ++j) indices[j] = first * width + place(j);
        if (logits_broadcast) {
          UNROLL for (int j = 0; j < kBatch; ++j) {
            indices[j] = begin(first + row_of(place(j))) + place(j) - row_of(place(j)) * width;
          }
        }
        logits.visit([&](auto* values) {
          UNROLL for (int j = 0; j < kBatch; ++j) batch[j] = convert<float>(values[indices[j]]);
        });
        UNROLL for (int j = 0; j < kBatch; ++j) {
          const int i = start + j * block.size;
          if (i < size) copies[i + row_of(i) * (narrow_stride - width)] = batch[j];
        }
      }
      block.sync();
      NO_UNROLL for (int row = block.thread_rank; row < count; row += block.size) {
        f(first + row, copies + row * narrow_stride);
      }
    });
  }

 private:
  // With an odd stride, the threads of a warp read separate banks.
  int narrow_stride = ceil_div(shape.width, kLanes<float>) * kLanes<float> | 1;
  // Multiplying by this and shifting by 20 bits divides an index in a task's rows by the width.
  uint32_t narrow_reciprocal = ceil_div(1 << 20, shape.width);
  bool logits_broadcast = call.operand("logits").size() != rows * shape.width;
};

}  // namespace jax_ops
