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
  Array<T> x{as_unsigned(main)}, out = Beside{as_unsigned(call.result("out")), main};
  Broadcast<A> factor = operand("factor"), bias = operand("bias");
  bool bias_first = call.integer("bias_first"), bias_varies = !bias.map.constant_over(rows.width);
  // For a saved gradient: a factor of 0 also clears its NaN and infinite entries.
  bool zero_clears = call.has("zero_clears") && call.integer("zero_clears");

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = rows.part(task);
    const A a = factor.template get<A>(part.begin), row_bias = bias.template get<A>(part.begin);
    // Rescaling a saved gradient by 1 is the usual case, and costs nothing.
    if (x.data == out.data && a == 1 && row_bias == 0 && !bias_varies) return;
    const bool clears = zero_clears && a == 0;
    Range<V>(team, part.begin, part.length, !bias_varies && !clears)
        .each(
            [&](const auto& at, const V& value) {
              if (!at.kPlain && clears) return out.store(at, V(A(0)));
              const V b = !at.kPlain && bias_varies ? bias.template load<V>(at) : V(row_bias);
              out.store(at, bias_first ? a * (value + b) : a * value + b);
            },
            x);
  }

  static void run(const Call& call) {
    Scale op{call};
    const int64_t size = op.main.size();
    if (size == 0) return;
    // In place, most calls return at once, and then starting the teams is the whole cost.
    const int64_t length = part_length<V>(size, 4),
                  longest = std::max(length, size / 1024 / length * length);
    op.rows.split_at(op.x.data == op.out.data ? longest : length);
    Work work = op.rows.work();
    work.packs_per_thread = 4;
    launch(call, plan_teams<V>(work, op.x), op);
  }
};

// dx = factor * cotangent, and partial sums of dfactor = sum(cotangent * x) for each row.
template <class T>
struct ScaleBackward : Functor {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Rows<V> rows = Rows<V>(call, main).split_for(call.result("dfactor"));
  Array<T> x = operand("x"), cotangent = operand("cotangent"), dx = result("dx");
  Broadcast<A> factor = operand("factor");
  A* dfactor = data_of<A>(call.result("dfactor"));

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = rows.part(task);
    const A a = factor.template get<A>(part.row * rows.width);
    Sums<A, 1> dot;
    Range<V>(team, part.begin, part.length)
        .each(
            [&](const auto& at, const V& value, const V& upstream) {
              dx.store(at, a * upstream);
              dot.value[0] += sum(upstream * value);
            },
            x, cotangent);
    dot = team.reduce(dot);
    if (team.thread == 0) dfactor[task] = dot.value[0];
  }

  static void run(const Call& call) {
    call.operand("x").require(call.operand("x").size() > 0, "is empty");
    ScaleBackward op{call};
    Work work = op.rows.work();
    work.packs_per_thread = 4;
    launch(call, plan_teams<V>(work, op.x, op.cotangent), op);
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
