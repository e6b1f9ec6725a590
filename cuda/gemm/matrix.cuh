// The buffers of a product's target.
#pragma once

#include "ffi/dispatch.h"
#include "gemm/product.cuh"

namespace jax_ops::hopper {

// A tanh in 16 bits is round(kTanhUnit * (1 + tanh)), so a class with no score gets bfloat16's 0.
constexpr float kTanhUnit = 32767;

// Rows of T. bfloat16 may come as uint16, to hold what was never written unseen by jax.debug_nans.
template <class T = BFloat>
struct Matrix {
  const Buffer& buffer;
  int rows = buffer.size(0, std::max(buffer.rank - 1, 0)), stride = buffer.extent(1);

  // Of the first rows and columns.
  TensorMap map(int used_rows, int used_columns, int box_rows = kBox,
                int box_columns = kBox) const {
    const bool bits = sizeof(T) == 2 && buffer.dtype == DType::kU16;
    buffer.require(bits || buffer.dtype == kDType<T>, "has the wrong dtype");
    buffer.require(stride * sizeof(T) % 16 == 0, "must have rows of a multiple of 16 bytes");
    buffer.require(used_rows <= rows && used_columns <= stride, "is too small");
    return tensor_map(buffer.data, sizeof(T), used_rows, used_columns, stride, box_rows,
                      box_columns);
  }
  // As a Product's factor.
  TensorMap factor(bool transposed, int size, int depth) const {
    return transposed ? map(depth, size) : map(size, depth);
  }
};
Matrix(const Buffer&) -> Matrix<>;

// A scalar in an array's place means that there is none.
template <class T>
T* optional_data(const Buffer& buffer, int64_t size) {
  return buffer.rank ? data_of<T>(buffer.sized(size)) : nullptr;
}

template <class T>
const T* scalar_data(const Buffer& buffer) {
  return data_of<T>(buffer.sized(1));
}

}  // namespace jax_ops::hopper
