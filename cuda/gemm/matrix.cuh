// Checked host-side views of the buffers that a GEMM and its epilogue take.
#pragma once

#include <algorithm>

#include "ffi/dispatch.h"

namespace jax_ops::gemm {

// The dimension along which an operand is contiguous. A K-major operand is stored as [M, K] or
// [N, K], and an MN-major one as [K, M] or [K, N].
enum Major { kKMajor, kMNMajor };

// A row-major matrix of T. A buffer of more than two dimensions has its leading ones flattened.
template <class T = BFloat>
struct Matrix {
  const Buffer& buffer;
  int rows = buffer.size(0, std::max(buffer.rank - 1, 0)), columns = buffer.dim_from_end(1);
  int stride = columns;

  // Returns a view of the first rows and columns. A GEMM reads what lies outside it as 0, and does
  // not write there.
  Matrix top_left_view(int view_rows, int view_columns) const {
    // Python passes partly unwritten bfloat16 buffers as uint16, to hide them from jax.debug_nans.
    const bool is_raw_bits = sizeof(T) == 2 && buffer.dtype == DType::kU16;
    buffer.require(is_raw_bits || buffer.dtype == kDType<T>, "has the wrong dtype");
    buffer.require(stride * sizeof(T) % 16 == 0, "must have rows of a multiple of 16 bytes");
    buffer.require(view_rows <= rows && view_columns <= columns, "is too small");
    return {buffer, view_rows, view_columns, stride};
  }
  // Returns the view that serves as a GEMM operand with `size` entries along M or N.
  Matrix operand(Major major, int size, int k) const {
    return major == kKMajor ? top_left_view(size, k) : top_left_view(k, size);
  }
};
Matrix(const Buffer&) -> Matrix<>;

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
