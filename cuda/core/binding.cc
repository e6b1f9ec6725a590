// Adapts XLA's FFI to Call, once for all targets.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "core/call.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ops {

namespace ffi = xla::ffi;

namespace {

// XLA's large CPU buffers are fresh mappings, and faulting them in page by page takes longer than
// most handlers' own work. NumPy gives the same advice for its arrays.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 4 * kHugePage) return;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (begin + kHugePage - 1) & -kHugePage, last = (begin + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

DType dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::F16: return DType::kF16;
    case ffi::BF16: return DType::kBF16;
    case ffi::F32: return DType::kF32;
    case ffi::F64: return DType::kF64;
    case ffi::PRED:
    case ffi::S8:
    case ffi::U8: return DType::kU8;
    case ffi::S16:
    case ffi::U16: return DType::kU16;
    case ffi::U32: return DType::kU32;
    case ffi::U64: return DType::kU64;
    case ffi::S32: return DType::kI32;
    case ffi::S64: return DType::kI64;
    default: return DType::kOther;
  }
}

Tensor tensor_of(const ffi::AnyBuffer& buffer) {
  const auto dims = buffer.dimensions();
  return {buffer.untyped_data(), dtype_of(buffer.element_type()), dims.begin(),
          static_cast<int>(dims.size())};
}

template <class T>
T value_of(ffi::ErrorOr<T> result) {
  if (!result.has_value()) throw std::invalid_argument(result.error().message());
  return *result;
}

// The caller works too, and waits only for items that a running thread has claimed. So it cannot
// deadlock when it is itself on the pool and the helpers never get a thread.
struct SharedLoop {
  int64_t count;
  const std::function<void(int64_t)>* body;
  std::atomic<int64_t> next{0}, finished{0};
  std::mutex mutex;
  std::condition_variable all_finished;

  void work() {
    for (int64_t item; (item = next.fetch_add(1)) < count;) {
      (*body)(item);
      if (finished.fetch_add(1) + 1 == count) {
        std::lock_guard lock(mutex);
        all_finished.notify_all();
      }
    }
  }
  void wait() {
    std::unique_lock lock(mutex);
    all_finished.wait(lock, [&] { return finished == count; });
  }
};

class XlaCall final : public Call {
 public:
  XlaCall(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes,
          void* stream, ffi::ThreadPool* pool)
      : attributes_(attributes), stream_(stream), pool_(pool) {
    operands_.reserve(args.size());
    results_.reserve(rets.size());
    // Guides are operands for XLA's partitioner alone.
    for (size_t i = has("guides") ? integer("guides") : 0; i < args.size(); ++i) {
      operands_.push_back(tensor_of(value_of(args.get<ffi::AnyBuffer>(i))));
    }
    for (size_t i = 0; i < rets.size(); ++i) {
      const ffi::AnyBuffer result = *value_of(rets.get<ffi::AnyBuffer>(i));
      if (pool) prefer_huge_pages(result.untyped_data(), result.size_bytes());
      results_.push_back(tensor_of(result));
    }
    require_matching_shards();
  }

  bool has(const char* name) const override { return attributes_.contains(name); }
  int64_t integer(const char* name) const override {
    return value_of(attributes_.get<int64_t>(name));
  }
  double real(const char* name) const override { return value_of(attributes_.get<double>(name)); }
  std::vector<int64_t> integers(const char* name) const override {
    const auto span = value_of(attributes_.get<ffi::Span<const int64_t>>(name));
    return {span.begin(), span.end()};
  }
  void* stream() const override { return stream_; }

  void parallel_for(int64_t count, const std::function<void(int64_t)>& body) const override {
    if (count == 1) return body(0);
    const auto loop = std::make_shared<SharedLoop>();
    loop->count = count;
    loop->body = &body;
    const int64_t helpers = std::min<int64_t>(count, pool_->num_threads()) - 1;
    for (int64_t i = 0; i < helpers; ++i) pool_->Schedule([loop] { loop->work(); });
    loop->work();
    loop->wait();
  }

 private:
  ffi::Dictionary attributes_;
  void* stream_;
  ffi::ThreadPool* pool_;
};

struct Registered {
  std::string name;
  Handler handler;

  ffi::Error run(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes,
                 void* stream, ffi::ThreadPool* pool) const {
    try {
      handler(XlaCall(args, rets, attributes, stream, pool));
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(name + ": " + error.what());
    } catch (const std::exception& error) {
      return ffi::Error::Internal(name + ": " + error.what());
    }
  }
};

std::vector<Registered>& registry() {
  static std::vector<Registered> targets;
  return targets;
}

ffi::Ffi* bind(const Registered& target, bool cuda) {
  const auto common = [] { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); };
  if (cuda) {
    const auto run = [target](auto args, auto rets, auto attributes, void* stream) {
      return target.run(args, rets, attributes, stream, nullptr);
    };
    return common()
        .Ctx<ffi::PlatformStream<void*>>()
        .To(run, {ffi::Traits::kCmdBufferCompatible})
        .release();
  }
  const auto run = [target](auto args, auto rets, auto attributes, ffi::ThreadPool pool) {
    return target.run(args, rets, attributes, nullptr, &pool);
  };
  return common().Ctx<ffi::ThreadPool>().To(run).release();
}

// XLA takes a bare function pointer, so each target gets its own trampoline.
constexpr size_t kMaxTargets = 48;
std::array<ffi::Ffi*, kMaxTargets> bound;

template <size_t... Slot>
std::array<XLA_FFI_Handler*, kMaxTargets> trampolines(std::index_sequence<Slot...>) {
  return {+[](XLA_FFI_CallFrame* frame) { return bound[Slot]->Call(frame); }...};
}

}  // namespace

Target::Target(const char* name, Handler handler) {
  registry().push_back({std::string("jax_ops_") + name, handler});
}

std::vector<std::pair<std::string, void*>> entry_points(bool cuda) {
  const auto entries = trampolines(std::make_index_sequence<kMaxTargets>());
  std::vector<std::pair<std::string, void*>> out;
  for (const Registered& target : registry()) {
    const size_t slot = out.size();
    if (!bound.at(slot)) bound[slot] = bind(target, cuda);
    out.emplace_back(target.name, reinterpret_cast<void*>(entries[slot]));
  }
  return out;
}

}  // namespace jax_ops
