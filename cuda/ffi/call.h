// This file declares what a handler sees of one custom call. XLA's FFI header is slow to compile,
// so only binding.cc includes it.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace jax_ops {

enum class DType { kF16, kBF16, kF32, kF64, kU8, kU16, kU32, kU64, kI32, kI64, kOther };

// A dense, row-major operand or result. Booleans, and signed integers of fewer than 32 bits, have
// the unsigned dtype of their size.
struct Buffer {
  void* data = nullptr;
  DType dtype = DType::kOther;
  const int64_t* dims = nullptr;
  int rank = 0;
  const char* name = "";

  // Returns the number of elements in dimensions [first, last).
  int64_t size(int first, int last) const {
    int64_t count = 1;
    for (int i = first; i < last; ++i) count *= dims[i];
    return count;
  }
  int64_t size() const { return size(0, rank); }
  // Returns the size of a dimension, counting from the end: 1 is the last dimension.
  int64_t dim_from_end(int from_end) const {
    require(from_end <= rank, "has too few dimensions");
    return dims[rank - from_end];
  }
  // Throws "<name> <message>" unless `condition` holds.
  void require(bool condition, const char* message) const;
  // Returns this buffer, or throws unless it has `expected` elements.
  const Buffer& require_size(int64_t expected) const;
};

struct Target;

// The body of a parallel loop. It is not a std::function, whose header would slow every file's
// build.
struct LoopBody {
  void (*run)(const void* context, int64_t item);
  const void* context;
};

class Call {
 public:
  virtual ~Call() = default;

  // These functions find a buffer by its name in the Target. Every call also has the operand
  // "origin".
  const Buffer& operand(const char* name) const;
  const Buffer& result(const char* name) const;
  const Buffer& first_operand() const { return operands_[0]; }
  // Returns whether the Target lists this operand or result after a "|" and this call omits it.
  bool lacks(const char* name) const;

  // Returns whether the call has an attribute. Some attributes are optional, and an exported
  // program lacks those that were added after its release.
  virtual bool has(const char* attribute) const = 0;
  virtual int64_t integer(const char* attribute) const = 0;
  virtual double real(const char* attribute) const = 0;
  virtual std::vector<int64_t> integers(const char* attribute) const = 0;

  // Returns an attribute that counts leading dimensions of `buffer`, after checking its range.
  int leading_rank(const char* attribute, const Buffer& buffer) const;

  // Returns the CUDA stream. Only GPU handlers may call this.
  virtual void* stream() const = 0;
  // Runs items 0 to count - 1 on XLA's thread pool, and returns when all are done. Only CPU
  // handlers may call this.
  virtual void parallel_for(int64_t count, LoopBody body) const = 0;

 protected:
  void name_buffers(const Target& target);
  // Throws unless the buffers are one device's shards of the arrays whose global shapes are in the
  // attribute "whole_sizes". All arrays must be split alike, and only at the boundaries of pieces
  // (see jax_ops/_core/layout.py).
  void require_matching_shards() const;

  std::vector<Buffer> operands_, results_;
  const Target* target_ = nullptr;
};

// A handler reports a bad call by throwing.
using Handler = void (*)(const Call&);

// Defining a static Target registers `handler` as the FFI target jax_ops_<name>.
//
// The lists of names give the order of the buffers, which Python reads too, and no release may
// change that order. Buffers after a "|" are optional, because released exports lack them. A call
// may end its operands, and its results, at any "|".
struct Target {
  Target(const std::string& name, const std::string& operands, const char* results,
         Handler handler);

  static std::vector<const Target*>& all();

  std::string name;
  std::vector<std::string> operands, results;
  // These are the numbers of operands, and of results, that come before each "|".
  std::vector<size_t> shorter_counts, shorter_result_counts;
  Handler handler;
};

// Splits `list` into the identifiers that it contains.
std::vector<std::string> names_in(const std::string& list);

// Returns the function that XLA calls for Target::all()[index].
void* entry_point(size_t index, bool cuda);
// Returns the handler for XLA's initialize stage, which precedes every execution of a program. The
// handler calls `initialize`, and all targets share it.
void* initialize_entry_point(void (*initialize)());

}  // namespace jax_ops
