// This file adapts XLA's FFI to the interface in call.h, once for all targets.
#include <algorithm>
#include <array>
#include <memory>

#include "ffi/call.h"
#include "ffi/host.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ops {

namespace ffi = xla::ffi;

namespace {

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

Buffer buffer_of(const ffi::AnyBuffer& buffer) {
  const auto dims = buffer.dimensions();
  return {buffer.untyped_data(), dtype_of(buffer.element_type()), dims.begin(),
          static_cast<int>(dims.size())};
}

template <class T>
T value_of(ffi::ErrorOr<T> result) {
  if (!result.has_value()) throw std::invalid_argument(result.error().message());
  return *result;
}

class XlaCall final : public Call {
 public:
  XlaCall(const Target& target, ffi::RemainingArgs args, ffi::RemainingRets rets,
          ffi::Dictionary attributes, void* stream, ffi::ThreadPool* pool)
      : attributes_(attributes), stream_(stream), pool_(pool) {
    operands_.reserve(args.size());
    results_.reserve(rets.size());
    // The attribute "guides" counts leading operands that only steer XLA's partitioner. See
    // jax_ops/_core/custom_call.py.
    for (size_t i = has("guides") ? integer("guides") : 0; i < args.size(); ++i) {
      operands_.push_back(buffer_of(value_of(args.get<ffi::AnyBuffer>(i))));
    }
    for (size_t i = 0; i < rets.size(); ++i) {
      const ffi::AnyBuffer result = *value_of(rets.get<ffi::AnyBuffer>(i));
      if (pool) prefer_huge_pages(result.untyped_data(), result.size_bytes());
      results_.push_back(buffer_of(result));
    }
    name_buffers(target);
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

  void parallel_for(int64_t count, LoopBody body) const override {
    if (count == 1) return body.run(body.context, 0);
    const auto loop = std::make_shared<SharedLoop>(count, body);
    const int64_t workers = std::min<int64_t>(count, pool_->num_threads()) - 1;
    for (int64_t i = 0; i < workers; ++i) pool_->Schedule([loop] { loop->work(); });
    loop->work();
    loop->wait();
  }

 private:
  ffi::Dictionary attributes_;
  void* stream_;
  ffi::ThreadPool* pool_;
};

ffi::Error handle(const Target& target, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary attributes, void* stream, ffi::ThreadPool* pool) {
  try {
    target.handler(XlaCall(target, args, rets, attributes, stream, pool));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(target.name + ": " + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(target.name + ": " + error.what());
  }
}

ffi::Ffi* bind(const Target& target, bool cuda) {
  const auto common = [] { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); };
  if (cuda) {
    const auto run = [&target](auto args, auto rets, auto attributes, void* stream) {
      return handle(target, args, rets, attributes, stream, nullptr);
    };
    return common()
        .Ctx<ffi::PlatformStream<void*>>()
        .To(run, {ffi::Traits::kCmdBufferCompatible})
        .release();
  }
  const auto run = [&target](auto args, auto rets, auto attributes, ffi::ThreadPool pool) {
    return handle(target, args, rets, attributes, nullptr, &pool);
  };
  return common().Ctx<ffi::ThreadPool>().To(run).release();
}

// XLA takes a plain function pointer with no context, so each target needs a separate trampoline.
constexpr size_t kMaxTargets = 96;
std::array<ffi::Ffi*, kMaxTargets> bound_handlers;

template <size_t... Index>
std::array<XLA_FFI_Handler*, kMaxTargets> trampolines(std::index_sequence<Index...>) {
  return {+[](XLA_FFI_CallFrame* frame) { return bound_handlers[Index]->Call(frame); }...};
}

}  // namespace

void* entry_point(size_t index, bool cuda) {
  if (index >= kMaxTargets) {
    throw std::length_error("jax_ops has more than " + std::to_string(kMaxTargets) +
                            " FFI targets: raise kMaxTargets in cuda/ffi/binding.cc");
  }
  if (!bound_handlers[index]) bound_handlers[index] = bind(*Target::all()[index], cuda);
  return reinterpret_cast<void*>(trampolines(std::make_index_sequence<kMaxTargets>())[index]);
}

void* initialize_entry_point(void (*initialize)()) {
  const auto run = [initialize](auto /*args*/, auto /*rets*/, auto /*attributes*/) {
    try {
      return initialize(), ffi::Error::Success();
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string("jax_ops: ") + error.what());
    }
  };
  static ffi::Ffi* const handler = ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                                       .RemainingArgs()
                                       .RemainingRets()
                                       .Attrs()
                                       .To(run, {ffi::Traits::kCmdBufferCompatible})
                                       .release();
  return reinterpret_cast<void*>(+[](XLA_FFI_CallFrame* frame) { return handler->Call(frame); });
}

}  // namespace jax_ops
