// Checked host-side views of the buffers that a GEMM and its epilogue take.
#pragma once

#include <algorithm>

#include "ffi/dispatch.h"

namespace jax_ops::gemm {

// The dimension along which an operand is contiguous. A K-major operand is stored as [M, K] or
// [N, K], and an MN-major one as [K, M] or [K, N]. A kernel for kEitherMajor has a main loop for
// both.
enum Major { kKMajor, kMNMajor, kEitherMajor };

// A row-major matrix of float32, or with T = uint16_t of any 16-bit type. A buffer of more than two
// dimensions has its leading ones flattened.
template <class T = uint16_t>
struct Matrix {
  const Buffer& buffer;
  int rows = buffer.size(0, std::max(buffer.rank - 1, 0)), columns = buffer.dim_from_end(1);
  int stride = columns;

  // Returns a view of the first rows and columns. A GEMM reads what lies outside it as 0, and does
  // not write there.
  Matrix top_left_view(int view_rows, int view_columns) const {
    // Python passes partly unwritten 16-bit buffers as uint16, to hide them from jax.debug_nans.
    const bool is_16_bit_float = buffer.dtype == DType::kBF16 || buffer.dtype == DType::kF16;
    buffer.require(is_16_bit_float ? sizeof(T) == 2 : buffer.dtype == kDType<T>,
                   "has the wrong dtype");
    buffer.require(stride * sizeof(T) % 16 == 0, "must have rows of a multiple of 16 bytes");
    buffer.require(view_rows <= rows && view_columns <= columns, "is too small");
    return {buffer, view_rows, view_columns, stride};
  }
};
Matrix(const Buffer&) -> Matrix<>;

// The view of a buffer that serves as a GEMM's operand, with `size` entries along M or N.
struct Operand : Matrix<> {
  Major major;

  Operand(const Buffer& buffer, Major major, int size, int k)
      : Matrix(major == kKMajor ? Matrix{buffer}.top_left_view(size, k)
                                : Matrix{buffer}.top_left_view(k, size)),
        major(major) {}
};

// The layouts of a GEMM's operands, and their type, which is bfloat16 or float16.
struct Format {
  Major a, b;
  bool is_float16;
};

struct Operands {
  Operand a, b;

  Format format() const {
    const DType dtype = a.buffer.dtype;
    a.buffer.require(dtype != DType::kU16, "has the wrong dtype");
    b.buffer.require(b.buffer.dtype == dtype || b.buffer.dtype == DType::kU16,
                     "has the wrong dtype");
    return {a.major, b.major, dtype == DType::kF16};
  }
};

template <Major kMajorA, Major kMajorB, class T>
struct StaticFormat {
  static constexpr Major kA = kMajorA, kB = kMajorB;
  using Type = T;
};

// Calls f with the StaticFormat that equals `format`. The main loops are short and the epilogues
// long, so one kernel with a main loop for each format builds much faster than a kernel for each.
template <Major kMajorA, Major kMajorB, class F>
INLINE void dispatch_format(const Format& format, F f) {
  if constexpr (kMajorA == kEitherMajor) {
    format.a == kKMajor ? dispatch_format<kKMajor, kMajorB>(format, f)
                        : dispatch_format<kMNMajor, kMajorB>(format, f);
  } else if constexpr (kMajorB == kEitherMajor) {
    format.b == kKMajor ? dispatch_format<kMajorA, kKMajor>(format, f)
                        : dispatch_format<kMajorA, kMNMajor>(format, f);
  } else {
    format.is_float16 ? f(StaticFormat<kMajorA, kMajorB, Half>{})
                      : f(StaticFormat<kMajorA, kMajorB, BFloat>{});
  }
}

// Returns null for an absent array, in whose place Python passes a scalar.
template <class T>
T* optional_data(const Buffer& buffer, int64_t size) {
  return buffer.rank ? data_of<T>(buffer.require_size(size)) : nullptr;
}

template <class T>
const T* scalar_data(const Buffer& buffer) {
  return data_of<T>(buffer.require_size(1));
}

}  // namespace jax_ops::gemm
