// This file gives a call's buffers their names, and checks them.
#include "ffi/call.h"

#include <algorithm>
#include <cstring>

namespace jax_ops {
namespace {

const Buffer* find(const std::vector<Buffer>& buffers, const char* name) {
  for (const Buffer& buffer : buffers) {
    if (std::strcmp(buffer.name, name) == 0) return &buffer;
  }
  return nullptr;
}

const Buffer& find_or_throw(const std::vector<Buffer>& buffers, const char* name) {
  if (const Buffer* found = find(buffers, name)) return *found;
  throw std::logic_error(std::string("the Target names no such buffer: ") + name);
}

// Returns, for each "|" in `list`, the number of names before it.
std::vector<size_t> counts_before_bars(const std::string& list) {
  std::vector<size_t> counts;
  for (size_t bar = 0; (bar = list.find('|', bar)) != list.npos; ++bar) {
    counts.push_back(names_in(list.substr(0, bar)).size());
  }
  return counts;
}

// Names all buffers but the last `unlisted` ones. Throws unless their number is the number of names
// or one of the `shorter` counts.
void assign_names(const char* kind, std::vector<Buffer>& buffers, size_t unlisted,
                  const std::vector<std::string>& names, const std::vector<size_t>& shorter) {
  const size_t count = buffers.size() - unlisted;
  if (count != names.size() && !std::count(shorter.begin(), shorter.end(), count)) {
    throw std::invalid_argument("got " + std::to_string(buffers.size()) + " " + kind +
                                ", expected " + std::to_string(names.size() + unlisted));
  }
  for (size_t i = 0; i < count; ++i) buffers[i].name = names[i].c_str();
}

}  // namespace

std::vector<std::string> names_in(const std::string& list) {
  std::vector<std::string> names;
  for (size_t end = 0, begin; (begin = list.find_first_not_of(" ,|", end)) != list.npos;) {
    end = list.find_first_of(" ,|", begin);
    names.push_back(list.substr(begin, end - begin));
  }
  return names;
}

Target::Target(const std::string& name, const std::string& operands, const char* results,
               Handler handler)
    : name("jax_ops_" + name),
      operands(names_in(operands)),
      results(names_in(results)),
      shorter_counts(counts_before_bars(operands)),
      shorter_result_counts(counts_before_bars(results)),
      handler(handler) {
  all().push_back(this);
}

std::vector<const Target*>& Target::all() {
  static std::vector<const Target*> targets;
  return targets;
}

void Buffer::require(bool condition, const char* message) const {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + message);
}

const Buffer& Buffer::require_size(int64_t expected) const {
  if (size() != expected) {
    throw std::invalid_argument(std::string(name) + " has " + std::to_string(size()) +
                                " elements, expected " + std::to_string(expected));
  }
  return *this;
}

void Call::name_buffers(const Target& target) {
  target_ = &target;
  assign_names("operands", operands_, 1, target.operands, target.shorter_counts);
  assign_names("results", results_, 0, target.results, target.shorter_result_counts);
  operands_.back().name = "origin";
}

const Buffer& Call::operand(const char* name) const { return find_or_throw(operands_, name); }
const Buffer& Call::result(const char* name) const { return find_or_throw(results_, name); }

bool Call::lacks(const char* name) const {
  const auto left_out = [&](const auto& buffers, const std::vector<std::string>& names) {
    return !find(buffers, name) && std::count(names.begin(), names.end(), name);
  };
  return left_out(operands_, target_->operands) || left_out(results_, target_->results);
}

int Call::leading_rank(const char* attribute, const Buffer& buffer) const {
  const int64_t rank = integer(attribute);
  buffer.require(0 <= rank && rank <= buffer.rank, "has too few dimensions");
  return static_cast<int>(rank);
}

void Call::require_matching_shards() const {
  // Released exports of 0.1.0 lack this attribute, and so do calls with symbolic shapes.
  if (!has("whole_sizes")) return;
  const std::vector<int64_t> global_sizes = integers("whole_sizes");
  const std::vector<int64_t> pieces = has("pieces") ? integers("pieces") : std::vector<int64_t>();
  // The first array that has a dimension determines that dimension's number of shards.
  std::vector<int64_t> shards(pieces.size());
  size_t next = 0;
  const auto fits = [&](const Buffer& buffer) {
    for (size_t dim = 0; dim < size_t(buffer.rank); ++dim) {
      if (next == global_sizes.size()) return false;
      const int64_t global_size = global_sizes[next++], local_size = buffer.dims[dim];
      if (dim < pieces.size() && shards[dim] == 0 && local_size > 0)
        shards[dim] = global_size / local_size;
      const int64_t count = dim < pieces.size() ? shards[dim] : 1;
      if (count < 1 || local_size * count != global_size) return false;
      if (count > 1 && pieces[dim] % count != 0) return false;
    }
    return true;
  };
  if (std::all_of(operands_.begin(), operands_.end(), fits) &&
      std::all_of(results_.begin(), results_.end(), fits) && next == global_sizes.size()) {
    return;
  }
  throw std::invalid_argument(
      "XLA split this call's arrays into shards that do not belong together. This release of "
      "jax_ops does not support this release of JAX on Auto mesh axes: upgrade jax_ops, or use "
      "Explicit axes or shard_map");
}

}  // namespace jax_ops
