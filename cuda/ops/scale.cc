// out = factor * x + bias, or factor * (x + bias). The factor is constant along a row.
#include "core/rows.h"

namespace jax_ops {
namespace {

// Unsigned arithmetic wraps to the same bits as signed.
Tensor as_unsigned(Tensor tensor) {
  if (tensor.dtype == DType::kI32) tensor.dtype = DType::kU32;
  if (tensor.dtype == DType::kI64) tensor.dtype = DType::kU64;
  return tensor;
}

template <class T>
struct Scale {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Rows<V> rows;
  Array<T> x, out;
  Broadcast<A> factor, bias;
  bool bias_first, bias_varies;

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = rows.part(task);
    const A a = factor.template get<A>(part.begin), row_bias = bias.template get<A>(part.begin);
    // Rescaling a saved gradient by 1 is the usual case, and costs nothing.
    if (x.data == out.data && a == 1 && row_bias == 0 && !bias_varies) return;
    Range<V>(team, part.begin, part.length, !bias_varies)
        .each(
            [&](const auto& at, const V& value) {
              const V b = !at.kPlain && bias_varies ? bias.template load<V>(at) : V(row_bias);
              out.store(at, bias_first ? a * (value + b) : a * value + b);
            },
            x);
  }

  static void run(const Call& call) {
    const auto [x, factor, bias, origin] = call.operands("x", "factor", "bias", "origin");
    const auto [out] = call.results("out");
    Scale op{{call, x}, Array<T>(as_unsigned(x)),       {as_unsigned(out), x.size()}, {factor, x},
             {bias, x}, call.integer("bias_first") != 0};
    if (x.size() == 0) return;
    op.bias_varies = !op.bias.map.constant_over(op.rows.width);
    // In place, most calls return at once, and then starting the teams is the whole cost.
    const int64_t length = part_length<V>(x.size(), 4);
    op.rows.split_at(x.data == out.data ? std::max(length, x.size() / 1024 / length * length)
                                        : length);
    Work work = op.rows.work();
    work.packs_per_thread = 4;
    launch(call, plan_teams<V>(work, op.x), op);
  }
};

// dx = factor * cotangent, and partial sums of dfactor = sum(cotangent * x) for each row.
template <class T>
struct ScaleBackward {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Rows<V> rows;
  Array<T> x, cotangent, dx;
  Broadcast<A> factor;
  A* dfactor;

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
    if (team.rank == 0) dfactor[task] = dot.value[0];
  }

  static void run(const Call& call) {
    const auto [x, factor, cotangent, origin] = call.operands("x", "factor", "cotangent", "origin");
    const auto [dx, dfactor] = call.results("dx", "dfactor");
    x.require(x.size() > 0, "is empty");
    ScaleBackward op{Rows<V>(call, x).split_for(dfactor),
                     Array<T>(x),
                     {cotangent, x.size()},
                     {dx, x.size()},
                     {factor, x},
                     data_of<A>(dfactor)};
    Work work = op.rows.work();
    work.packs_per_thread = 4;
    launch(call, plan_teams<V>(work, op.x, op.cotangent), op);
  }
};

template <class T>
using ScaleAny =
    Scale<std::conditional_t<std::is_same_v<T, int32_t>, uint32_t,
                             std::conditional_t<std::is_same_v<T, int64_t>, uint64_t, T>>>;

const Target scale("scale", dispatch<ScaleAny, Half, BFloat, float, double, uint8_t, uint16_t,
                                     uint32_t, uint64_t, int32_t, int64_t>);
const Target backward("scale_backward", kForFloats<ScaleBackward>);

}  // namespace
}  // namespace jax_ops
