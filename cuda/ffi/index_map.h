// IndexMap turns a flat row-major index into a strided offset, without a division instruction.
#pragma once

#include "ffi/call.h"
#include "simd/vec.h"

namespace jax_ops {

// Divides non-negative 64-bit integers by a fixed divisor with a multiplication and a shift
// (Granlund and Montgomery, 1994).
struct Divisor {
  int64_t value = 1;
  uint64_t magic = 1;
  int shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(divisor > 0 ? divisor : 1) {
    while ((uint64_t{1} << shift) < uint64_t(value)) ++shift;
    magic = uint64_t((__uint128_t((uint64_t{1} << shift) - value) << 64) / value) + 1;
  }
  INLINE int64_t divide(int64_t n) const {
#ifdef __CUDACC__
    return (__umul64hi(magic, n) + n) >> shift;
#else
    return (uint64_t((__uint128_t(magic) * uint64_t(n)) >> 64) + n) >> shift;
#endif
  }
};

// Says that `length` consecutive indices map to the offsets start, start + step, and so on.
struct StridedRun {
  int64_t start, step, length;
};

// Says how an operand varies along a row, from the simplest case to the most general one.
enum Variation { kConstant, kByColumn, kArbitrary };

class IndexMap {
 public:
  IndexMap() = default;
  IndexMap(const Buffer& main, const std::vector<int64_t>& strides) {
    main.require(strides.size() >= size_t(main.rank), "has more dimensions than strides");
    for (int i = main.rank - 1; i >= 0; --i) {
      if (main.dims[i] == 1) continue;
      main.require(strides[i] >= 0, "has a negative stride");
      if (rank_ > 0 && strides[i] == strides_[rank_ - 1] * sizes_[rank_ - 1].value) {
        sizes_[rank_ - 1] = Divisor(sizes_[rank_ - 1].value * main.dims[i]);
      } else {
        main.require(rank_ < kMaxRank, "alternates too often between broadcast and other axes");
        sizes_[rank_] = Divisor(main.dims[i]);
        strides_[rank_++] = strides[i];
      }
    }
    if (rank_ == 2 && strides_[0] == 1 && strides_[1] == 0 && sizes_[0].value <= INT32_MAX)
      period_ = sizes_[0].value;
  }

  // Returns the map that broadcasts `buffer` to the shape of `main`. Along a dimension where their
  // sizes differ, only entry 0 is read. Any other entries are copies that were made for other
  // shards. If `buffer` has `inner_rank` more dimensions at its end, the map leads to their start.
  static IndexMap broadcasting(const Buffer& buffer, const Buffer& main, int inner_rank = 0) {
    return {main, broadcast_strides(buffer, main, inner_rank)};
  }
  static std::vector<int64_t> broadcast_strides(const Buffer& buffer, const Buffer& main,
                                                int inner_rank = 0) {
    buffer.require(buffer.rank == 0 || buffer.rank == main.rank + inner_rank, "has the wrong rank");
    buffer.require(buffer.size() > 0 || main.size() == 0, "is empty");
    std::vector<int64_t> strides(main.rank, 0);
    for (int i = 0; i < buffer.rank - inner_rank; ++i) {
      if (buffer.dims[i] == main.dims[i]) strides[i] = buffer.size(i + 1, buffer.rank);
    }
    return strides;
  }

  // Returns the run that starts at `index` and ends with the innermost merged dimension.
  INLINE StridedRun run_at(int64_t index) const {
    if (rank_ <= 1) return {index * strides_[0], strides_[0], INT64_MAX};
    int64_t outer = sizes_[0].divide(index);
    const int64_t column = index - outer * sizes_[0].value;
    int64_t start = column * strides_[0];
    NO_UNROLL for (int i = 1; i < rank_ - 1; ++i) {
      const int64_t next = sizes_[i].divide(outer);
      start += (outer - next * sizes_[i].value) * strides_[i];
      outer = next;
    }
    return {start + outer * strides_[rank_ - 1], strides_[0], sizes_[0].value - column};
  }

  // Returns n if every index i maps to i % n, and 0 otherwise.
  INLINE int period() const { return period_; }
  // Returns index % period().
  INLINE int column_of(int64_t index) const {
    return uint32_t(index) - uint32_t(sizes_[0].divide(index)) * period_;
  }

  // Returns whether each aligned block of `width` indices maps to a single offset.
  bool constant_over(int64_t width) const {
    return width <= 1 || (strides_[0] == 0 && sizes_[0].value % width == 0);
  }
  Variation variation_over(int64_t width) const {
    return constant_over(width) ? kConstant : period_ ? kByColumn : kArbitrary;
  }

 private:
  static constexpr int kMaxRank = 8;
  int rank_ = 0, period_ = 0;
  // The dimensions are stored innermost first, and neighbors are merged where their strides allow
  // it.
  int64_t strides_[kMaxRank] = {};
  Divisor sizes_[kMaxRank];
};

}  // namespace jax_ops
