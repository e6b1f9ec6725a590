// This file has typed views of a call's buffers. Each view checks its buffer when it is
// constructed.
#pragma once

#include "ffi/dispatch.h"
#include "ffi/index_map.h"
#include "simd/pack.h"

namespace jax_ops {

// Pairs a buffer with the kernel's main buffer, whose size or shape it must match.
struct BufferAndMain {
  const Buffer &buffer, &main;
};

// The base class of a kernel's functor. The functor binds each member to a buffer by name, in the
// member's initializer. `main` is the buffer whose shape the kernel loops over. `call` and `main`
// live on the host, so device code may use only what the members copied from them.
struct Functor {
  const Call& call;
  const Buffer& main;

  Functor(const Call& call) : Functor(call, call.first_operand()) {}
  Functor(const Call& call, const Buffer& main) : call(call), main(main) {}
  BufferAndMain operand(const char* name) const { return {call.operand(name), main}; }
  BufferAndMain result(const char* name) const { return {call.result(name), main}; }
};

// A dense array whose element type is one of `Types`. The type is chosen by a branch at run time,
// which saves compiling a kernel for each.
template <class... Types>
struct Array {
  static constexpr bool kOptional = false;
  void* data = nullptr;
  DType dtype = DType::kOther;
  int element_bytes = 0;
  // On the GPU, this is the array's byte offset within a pipeline stage of shared memory.
  // plan_thread_groups sets it.
  int shared_offset = -1;

  Array() = default;
  explicit Array(const Buffer& buffer) : data(buffer.data), dtype(buffer.dtype) {
    ((dtype == kDType<Types> ? element_bytes = sizeof(Types) : 0), ...);
    buffer.require(element_bytes > 0, "has the wrong dtype");
#ifdef __CUDACC__
    buffer.require(reinterpret_cast<uintptr_t>(data) % 16 == 0, "is not aligned to 16 bytes");
#endif
  }
  Array(BufferAndMain x) : Array(x.buffer.require_size(x.main.size())) {}

  template <class T>
  INLINE bool holds() const {
    return (std::is_same_v<T, Types> || ...) && (sizeof...(Types) == 1 || dtype == kDType<T>);
  }

  // Calls f with a pointer of the array's element type.
  template <class F>
  INLINE auto visit(F f) const {
    return visit_among<F, Types...>(f);
  }

  template <class A>
  INLINE A get(int64_t index) const {
    return visit([&](auto* values) { return convert<A>(values[index]); });
  }
  template <class A>
  INLINE void set(int64_t index, A value) const {
    visit([&](auto* values) {
      values[index] = convert<std::remove_pointer_t<decltype(values)>>(value);
    });
  }
  template <class V, class Count>
  INLINE V load(int64_t index, Count count) const {
    return visit([&](auto* values) { return jax_ops::load<V>(values + index, count); });
  }
  template <class Pack, class V>
  INLINE void store(const Pack& pack, const V& x) const {
    visit([&](auto* values) { jax_ops::store(values + pack.index, pack.count, x); });
  }

 private:
  template <class F, class First, class... Rest>
  INLINE auto visit_among(F& f) const {
    if constexpr (sizeof...(Rest) == 0) {
      return f(static_cast<First*>(data));
    } else if constexpr ((std::is_same_v<First, Rest> || ...)) {
      return visit_among<F, Rest...>(f);
    } else {
      if (dtype == kDType<First>) return f(static_cast<First*>(data));
      return visit_among<F, Rest...>(f);
    }
  }
};

// An array that a call may omit by passing a scalar in its place. An omitted array reads as zeros.
template <class Base>
struct Optional : Base {
  static constexpr bool kOptional = true;

  Optional(BufferAndMain x) : Base(x.buffer.rank ? Base(x) : Base()) {}
};

// An optional array that is known at compile time to be omitted.
template <class T>
struct Absent : Array<T> {
  static constexpr bool kOptional = true;
  static constexpr void* data = nullptr;

  Absent() = default;
  Absent(BufferAndMain) {}
};

// An operand that broadcasts to the shape of the main buffer. Its methods take flat indices into
// the main buffer.
template <class... Types>
struct Broadcast {
  Array<Types...> values;
  IndexMap map;

  Broadcast() = default;
  Broadcast(BufferAndMain x) : values(x.buffer), map(IndexMap::broadcasting(x.buffer, x.main)) {}

  template <class A>
  INLINE A get(int64_t index) const {
    return values.template get<A>(map.run_at(index).start);
  }

  // Returns where the values are for the row of `width` elements that starts at index `first`.
  INLINE StridedRun along_row(int64_t first, int64_t width) const {
    StridedRun run = map.run_at(first);
    run.step = run.step == 1 && width > 1;
    return run;
  }

  // Loads one pack of a range whose values `run` describes. The run's step must be 0 or 1. On the
  // fast path, the run must also have the same alignment within a pack as the range.
  template <class V, class Pack>
  INLINE V load(const StridedRun& run, const Pack& pack) const {
    if (run.step == 0) return values.template get<typename V::Value>(run.start);
    return values.template load<V>(run.start + pack.offset, pack.count);
  }

  // Loads any pack. A caller that knows the operand to be kByColumn saves registers by saying so.
  template <class V, Variation kVariation = kArbitrary, class Pack>
  INLINE V load(const Pack& pack) const {
    if (const int period = map.period(); kVariation == kByColumn || period) {
      const int column = map.column_of(pack.index);
      // With short rows, some pack in a GPU warp often spans two rows, and the divergent warp would
      // execute both branches. So all packs take the branch that can span rows.
      const bool diverges = kOnGpu && period < 32 * V::kSize && period % V::kSize != 0;
      return diverges || period - column < pack.count
                 ? load_wrapping<V>(column)
                 : values.template load<V>(column, int(pack.count));
    }
    const StridedRun run = map.run_at(pack.index);
    if (run.length < pack.count || run.step > 1) return gather<V>(pack.index, pack.count);
    return load<V>(run, PackPosition<int>{pack.index, 0, pack.count});
  }

 private:
  // Loads a pack of an operand that has one value per column. The pack may span rows.
  template <class V>
  COLD V load_wrapping(int column) const {
    return values.visit([&](auto* first) {
      return V::generate([&](int) {
        const auto value = convert<typename V::Value>(first[column]);
        column = column + 1 == map.period() ? 0 : column + 1;
        return value;
      });
    });
  }

  template <class V>
  COLD V gather(int64_t index, int count) const {
    V out = typename V::Value(0);
    NO_UNROLL for (int lane = 0; lane < count; ++lane) {
      out = select(V::lane_mask(1u << lane), get<typename V::Value>(index + lane), out);
    }
    return out;
  }
};

// The position at which this device's shard starts in the global array, read from the operand
// "origin". The lowering chooses the unit. See jax_ops/_core/layout.py.
struct ShardOrigin {
  const uint32_t* words;

  explicit ShardOrigin(const Call& call) : words(data_of<uint32_t>(call.operand("origin"))) {
    call.operand("origin").require(call.operand("origin").size() >= 2, "must hold two words");
  }
  INLINE int64_t get() const { return int64_t(uint64_t{words[1]} << 32 | words[0]); }
};

}  // namespace jax_ops
