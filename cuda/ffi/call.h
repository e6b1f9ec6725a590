// What a handler sees of one custom call. XLA's header is slow to compile, so only binding.cc
// includes it.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace jax_ops {

enum class DType { kF16, kBF16, kF32, kF64, kU8, kU16, kU32, kU64, kI32, kI64, kOther };

// Dense and row-major. Booleans and signed types under 32 bits arrive as unsigned ones.
struct Buffer {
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
  const Buffer& sized(int64_t expected) const;
};

struct Target;

// Not a std::function, whose header would slow every file's build.
struct LoopBody {
  void (*run)(const void* context, int64_t item);
  const void* context;
};

class Call {
 public:
  virtual ~Call() = default;

  // By the names in the Target. Every call also has the operand "origin".
  const Buffer& operand(const char* name) const;
  const Buffer& result(const char* name) const;
  const Buffer& first_operand() const { return operands_[0]; }
  // Whether the Target lists this operand or result after a "|", and the call leaves it out.
  bool lacks(const char* name) const;

  // Stored programs lack the attributes that were added after them.
  virtual bool has(const char* attribute) const = 0;
  virtual int64_t integer(const char* attribute) const = 0;
  virtual double real(const char* attribute) const = 0;
  virtual std::vector<int64_t> integers(const char* attribute) const = 0;

  // The attribute, checked to count leading dimensions of `buffer`.
  int leading_rank(const char* attribute, const Buffer& buffer) const;

  // CUDA only.
  virtual void* stream() const = 0;
  // CPU only: runs items 0 to count - 1 on XLA's threads, and returns when all are done.
  virtual void parallel_for(int64_t count, LoopBody body) const = 0;

 protected:
  void name_buffers(const Target& target);
  // Throws unless the buffers are one device's shards of the arrays in the attribute whole_sizes,
  // all split alike and between pieces.
  void require_matching_shards() const;

  std::vector<Buffer> operands_, results_;
  const Target* target_ = nullptr;
};

// A handler reports a bad call by throwing.
using Handler = void (*)(const Call&);

// A static one of these makes `handler` the FFI target jax_ops_<name>.
//
// The lists of names give the order of the buffers, for Python too, and no release may change it.
// Buffers after a "|" were added later. A call may end its operands, and its results, at any "|".
struct Target {
  Target(const std::string& name, const std::string& operands, const char* results,
         Handler handler);

  static std::vector<const Target*>& all();

  std::string name;
  std::vector<std::string> operands, results;
  // How many operands, and how many results, come before each "|".
  std::vector<size_t> shorter_counts, shorter_result_counts;
  Handler handler;
};

// The identifiers in `list`.
std::vector<std::string> names_in(const std::string& list);

// What XLA calls for Target::all()[index].
void* entry_point(size_t index, bool cuda);
// The handler for XLA's initialize stage, which precedes every execution of a program. It calls
// `initialize`, and serves all targets.
void* initialize_entry_point(void (*initialize)());

}  // namespace jax_ops
