// This file maps a buffer's dtype to a C++ type.
#pragma once

#include "ffi/call.h"
#include "simd/storage.h"

namespace jax_ops {

template <class T>
constexpr DType kDType = std::is_same_v<T, Half>       ? DType::kF16
                         : std::is_same_v<T, BFloat>   ? DType::kBF16
                         : std::is_same_v<T, float>    ? DType::kF32
                         : std::is_same_v<T, double>   ? DType::kF64
                         : std::is_same_v<T, uint8_t>  ? DType::kU8
                         : std::is_same_v<T, uint16_t> ? DType::kU16
                         : std::is_same_v<T, uint32_t> ? DType::kU32
                         : std::is_same_v<T, uint64_t> ? DType::kU64
                         : std::is_same_v<T, int32_t>  ? DType::kI32
                                                       : DType::kI64;

template <class T>
T* data_of(const Buffer& buffer) {
  buffer.require(buffer.dtype == kDType<T>, "has the wrong dtype");
  return static_cast<T*>(buffer.data);
}

// Calls Op<T>::run(call), where T is the element type of the first operand. The function is static
// because GCC would otherwise merge its instantiations for operators of the same name in two files.
template <template <class> class Op, class... Types>
static void dispatch(const Call& call) {
  const DType dtype = call.first_operand().dtype;
  const bool found = ((dtype == kDType<Types> && (Op<Types>::run(call), true)) || ...);
  if (!found) throw std::invalid_argument("the first operand has the wrong dtype");
}

template <template <class> class Op>
static constexpr Handler kForFloats = dispatch<Op, Half, BFloat, float, double>;

}  // namespace jax_ops
