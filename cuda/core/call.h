// What a handler sees of one custom call. XLA's header is slow to compile, so only binding.cc
// includes it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace jax_ops {

enum class DType { kF16, kBF16, kF32, kF64, kU8, kU16, kU32, kU64, kI32, kI64, kOther };

// A dense row-major buffer. Booleans and signed types under 32 bits arrive as unsigned ones.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kOther;
  const int64_t* dims = nullptr;
  int rank = 0;
  const char* name = "";

  // Elements in dimensions [first, last).
  int64_t size(int first, int last) const {
    int64_t count = 1;
    for (int i = first; i < last; ++i) count *= dims[i];
    return count;
  }
  int64_t size() const { return size(0, rank); }
  // Counts from the end: extent(1) is the last dimension.
  int64_t extent(int from_end) const {
    require(from_end <= rank, "has too few dimensions");
    return dims[rank - from_end];
  }
  void require(bool condition, const char* complaint) const;
  const Tensor& sized(int64_t expected) const;
};

class Call {
 public:
  virtual ~Call() = default;

  template <class... Names>
  std::array<Tensor, sizeof...(Names)> operands(Names... names) const {
    return named(operands_, "operands", names...);
  }
  template <class... Names>
  std::array<Tensor, sizeof...(Names)> results(Names... names) const {
    return named(results_, "results", names...);
  }
  // For choosing a kernel. One that is missing has no dtype.
  Tensor operand(size_t index) const {
    return index < operands_.size() ? operands_[index] : Tensor();
  }

  // For attributes that stored programs may lack.
  virtual bool has(const char* attribute) const = 0;
  virtual int64_t integer(const char* attribute) const = 0;
  virtual double real(const char* attribute) const = 0;
  virtual std::vector<int64_t> integers(const char* attribute) const = 0;

  // The attribute, checked to count leading dimensions of `tensor`.
  int leading_rank(const char* attribute, const Tensor& tensor) const;

  // Throws unless the buffers are one device's shards of the arrays in the attribute whole_sizes,
  // all split alike and between pieces.
  void require_matching_shards() const;

  // CUDA only.
  virtual void* stream() const = 0;
  // CPU only: runs body(0) to body(count - 1) on XLA's threads, and returns when all are done.
  virtual void parallel_for(int64_t count, const std::function<void(int64_t)>& body) const = 0;

 protected:
  std::vector<Tensor> operands_, results_;

 private:
  static void require_count(const char* kind, size_t given, size_t expected);

  template <class... Names>
  static std::array<Tensor, sizeof...(Names)> named(const std::vector<Tensor>& tensors,
                                                    const char* kind, Names... names) {
    require_count(kind, tensors.size(), sizeof...(Names));
    std::array<Tensor, sizeof...(Names)> out;
    size_t i = 0;
    ((out[i] = tensors[i], out[i].name = names, ++i), ...);
    return out;
  }
};

// A handler reports a bad call by throwing.
using Handler = void (*)(const Call&);

// A static one of these makes `handler` the FFI target jax_ops_<name>.
struct Target {
  Target(const char* name, Handler handler);
};

// Each target's name and XLA entry point.
std::vector<std::pair<std::string, void*>> entry_points(bool cuda);

}  // namespace jax_ops
