// The checks on a call's buffers.
#include "core/call.h"

#include <algorithm>

namespace jax_ops {

void Tensor::require(bool condition, const char* complaint) const {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + complaint);
}

const Tensor& Tensor::sized(int64_t expected) const {
  if (size() != expected) {
    throw std::invalid_argument(std::string(name) + " has " + std::to_string(size()) +
                                " elements, expected " + std::to_string(expected));
  }
  return *this;
}

void Call::require_count(const char* kind, size_t given, size_t expected) {
  if (given != expected) {
    throw std::invalid_argument("got " + std::to_string(given) + " " + kind + ", expected " +
                                std::to_string(expected));
  }
}

int Call::leading_rank(const char* attribute, const Tensor& tensor) const {
  const int64_t rank = integer(attribute);
  tensor.require(0 <= rank && rank <= tensor.rank, "has too few dimensions");
  return static_cast<int>(rank);
}

void Call::require_matching_shards() const {
  if (!has("whole_sizes")) return;
  const std::vector<int64_t> whole = integers("whole_sizes");
  const std::vector<int64_t> pieces = has("pieces") ? integers("pieces") : std::vector<int64_t>();
  std::vector<int64_t> shards(pieces.size());  // As the first array with that dimension has it.
  size_t next = 0;
  const auto fits = [&](const Tensor& tensor) {
    for (size_t dim = 0; dim < size_t(tensor.rank); ++dim) {
      if (next == whole.size()) return false;
      const int64_t size = whole[next++], own = tensor.dims[dim];
      if (dim < pieces.size() && shards[dim] == 0 && own > 0) shards[dim] = size / own;
      const int64_t count = dim < pieces.size() ? shards[dim] : 1;
      if (count < 1 || own * count != size) return false;
      if (count > 1 && pieces[dim] % count != 0) return false;
    }
    return true;
  };
  if (std::all_of(operands_.begin(), operands_.end(), fits) &&
      std::all_of(results_.begin(), results_.end(), fits) && next == whole.size()) {
    return;
  }
  throw std::invalid_argument(
      "XLA split this call's arrays into shards that do not belong together. This release of "
      "jax_ops does not support this release of JAX on Auto mesh axes: upgrade jax_ops, or use "
      "Explicit axes or shard_map");
}

}  // namespace jax_ops
