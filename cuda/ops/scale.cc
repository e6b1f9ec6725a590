// out = factor * x + bias, or factor * (x + bias). The factor is constant along a row.
#include "loop/rows.h"

namespace jax_ops {
namespace {

// Unsigned arithmetic wraps to the same bits as signed.
Buffer as_unsigned(Buffer buffer) {
  if (buffer.dtype == DType::kI32) buffer.dtype = DType::kU32;
  if (buffer.dtype == DType::kI64) buffer.dtype = DType::kU64;
  return buffer;
}

template <class T>
struct Scale : Functor {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Rows<V> rows{call, main};
  Array<T> x{as_unsigned(main)}, out = BufferAndMain{as_unsigned(call.result("out")), main};
  Broadcast<A> factor = operand("factor"), bias = operand("bias");
  bool bias_first = call.integer("bias_first"), bias_varies = !bias.map.constant_over(rows.width);
  // zero_clears is set when a saved gradient is scaled. A factor of 0 then also clears NaN and
  // infinite entries.
  bool zero_clears = call.has("zero_clears") && call.integer("zero_clears");

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const Segment segment = rows.segment(task);
    const A row_factor = factor.template get<A>(segment.begin),
            row_bias = bias.template get<A>(segment.begin);
    // Scaling a saved gradient in place by 1 is the usual case, and needs no work.
    if (x.data == out.data && row_factor == 1 && row_bias == 0 && !bias_varies) return;
    const bool clears = zero_clears && row_factor == 0;
    Range<V>(threads, segment.begin, segment.length, !bias_varies && !clears)
        .for_each(
            [&](const auto& pack, const V& value) {
              if (!pack.kFastPath && clears) return out.store(pack, V(A(0)));
              const V pack_bias =
                  !pack.kFastPath && bias_varies ? bias.template load<V>(pack) : V(row_bias);
              out.store(pack, bias_first ? row_factor * (value + pack_bias)
                                         : row_factor * value + pack_bias);
            },
            x);
  }

  static void run(const Call& call) {
    Scale op{call};
    const int64_t size = op.main.size();
    if (size == 0) return;
    // Most in-place calls return at once, and then starting the thread groups is the whole cost. So
    // those calls get long segments.
    const int64_t length = segment_length<V>(size, 4),
                  longest = std::max(length, size / 1024 / length * length);
    op.rows.split_at(op.x.data == op.out.data ? longest : length);
    Work work = op.rows.work();
    work.packs_per_thread = 4;
    launch(call, plan_thread_groups<V>(work, op.x), op);
  }
};

// Computes dx = factor * cotangent, and partial sums of each row's dfactor = sum(cotangent * x).
template <class T>
struct ScaleBackward : Functor {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Rows<V> rows = Rows<V>(call, main).split_for(call.result("dfactor"));
  Array<T> x = operand("x"), cotangent = operand("cotangent"), dx = result("dx");
  Broadcast<A> factor = operand("factor");
  A* dfactor = data_of<A>(call.result("dfactor"));

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const Segment segment = rows.segment(task);
    const A row_factor = factor.template get<A>(segment.row * rows.width);
    Sums<A, 1> dot;
    Range<V>(threads, segment.begin, segment.length)
        .for_each(
            [&](const auto& pack, const V& value, const V& dout) {
              dx.store(pack, row_factor * dout);
              dot.value[0] += sum(dout * value);
            },
            x, cotangent);
    dot = threads.reduce(dot);
    if (threads.thread_rank == 0) dfactor[task] = dot.value[0];
  }

  static void run(const Call& call) {
    call.operand("x").require(call.operand("x").size() > 0, "is empty");
    ScaleBackward op{call};
    Work work = op.rows.work();
    work.packs_per_thread = 4;
    launch(call, plan_thread_groups<V>(work, op.x, op.cotangent), op);
  }
};

template <class T>
using ScaleAny =
    Scale<std::conditional_t<std::is_same_v<T, int32_t>, uint32_t,
                             std::conditional_t<std::is_same_v<T, int64_t>, uint64_t, T>>>;

const Target scale("scale", "x factor bias", "out",
                   dispatch<ScaleAny, Half, BFloat, float, double, uint8_t, uint16_t, uint32_t,
                            uint64_t, int32_t, int64_t>);
const Target backward("scale_backward", "x factor cotangent", "dx dfactor",
                      kForFloats<ScaleBackward>);

}  // namespace
}  // namespace jax_ops
