// loss = weight * (positive * softplus(-x) + negative * softplus(x))
// dx   = weight * (negative * sigmoid(x) - positive * sigmoid(-x))
// where positive = pos_weight * y, negative = 1 - y, and y is the smoothed label.
// Both are multiplied by `factor`: a normaliser, or for dx alone the cotangent.
#include "core/rows.h"

namespace jax_ops {
namespace {

template <class V>
struct SigmoidLoss {
  using A = typename V::Value;
  V x, positive, negative, decay;

  INLINE SigmoidLoss(const V& x, const V& y, const V& pos_weight)
      : x(x), positive(pos_weight * y), negative(A(1) - y), decay(exponential(-abs(x))) {}

  // softplus(x) = max(x, 0) + log1p(exp(-|x|))
  INLINE V value() const {
    return (positive + negative) * log1p_unit(decay) +
           times_or_zero(select(x < A(0), positive, negative), abs(x));
  }
  INLINE V gradient() const {
    const V unscaled = select(x < A(0), negative * decay - positive, negative - positive * decay);
    return unscaled * reciprocal(A(1) + decay);
  }
};

// kSum: partial sums of the loss and of the kept weights. kGradient: dx. Neither: the losses.
template <class T, bool kSum, bool kGradient>
struct Sigmoid {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Rows<V> rows;
  Array<T> logits;
  Array<T, A, uint8_t, int32_t> labels;
  Broadcast<A> pos_weight;
  Broadcast<T, A, uint8_t> weights;
  Broadcast<A> smoothing, factor;
  A ignored_label;  // NaN for none.
  bool uniform;     // No operand but the logits and labels varies along a row.
  Array<std::conditional_t<kGradient, T, A>> out;
  A *loss_sums, *weight_sums;

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = rows.part(task);
    const int64_t first = part.row * rows.width;
    const A epsilon = smoothing.template get<A>(first), row_factor = factor.template get<A>(first);
    const A row_boost = pos_weight.template get<A>(first);
    const A row_weight = weights.template get<A>(first);
    Sums<A, 2> sums;
    const auto step = [&](const auto& at, const V& x, const V& label) {
      const V boost = at.kPlain ? V(row_boost) : pos_weight.template load<V>(at);
      const V weight = at.kPlain ? V(row_weight) : weights.template load<V>(at);
      const V scale = at.kPlain || kSum || !kGradient ? V(row_factor) : factor.template load<V>(at);
      const SigmoidLoss<V> loss(x, (1 - epsilon) * label + epsilon / 2, boost);
      const auto kept = label != ignored_label;
      const auto counts = at.kPlain ? kept : kept && weight != A(0);
      const auto weighted_sum = [&](A factor, const V& terms) {
        // The factor goes first: it may be there to bring a tiny weight into range.
        if (at.kPlain) return row_weight * factor * sum(select(kept, terms, A(0)));
        return sum(inside(at, select(counts, weight * factor * terms, A(0))));
      };
      if constexpr (kSum) {
        sums.value[0] += weighted_sum(row_factor, loss.value());
        sums.value[1] += weighted_sum(1, A(1));
      }
      if constexpr (kGradient || !kSum) {
        const V result = kGradient ? loss.gradient() : loss.value();
        out.store(at, select(counts, weight * scale * result, A(0)));
      }
    };
    Range<V>(team, part.begin, part.length, uniform && row_weight != 0).each(step, logits, labels);
    if constexpr (kSum) {
      sums = team.reduce(sums);
      if (team.rank == 0) {
        loss_sums[task] = sums.value[0];
        weight_sums[task] = sums.value[1];
      }
    }
  }

  static void run(const Call& call) {
    const auto [x, labels, pos_weight, weights, smoothing, factor, origin] = call.operands(
        "logits", "labels", "pos_weight", "weights", "label_smoothing", "factor", "origin");
    x.require(x.size() > 0, "is empty");
    Sigmoid op{{call, x},    Array<T>(x),    {labels, x.size()}, {pos_weight, x},
               {weights, x}, {smoothing, x}, {factor, x},        A(call.real("ignored_label"))};
    op.uniform = op.pos_weight.map.constant_over(op.rows.width) &&
                 op.weights.map.constant_over(op.rows.width) &&
                 op.factor.map.constant_over(op.rows.width);
    if constexpr (kSum) {
      const auto results = [&] {
        if constexpr (kGradient) {
          return call.results("loss_sums", "weight_sums", "gradient");
        } else {
          return call.results("loss_sums", "weight_sums");
        }
      }();
      op.rows.split_for(results[0]);
      op.loss_sums = data_of<A>(results[0]);
      op.weight_sums = data_of<A>(results[1].sized(op.rows.tasks()));
      if (kGradient) op.out = {results.back(), x.size()};
    } else {
      op.rows.split();
      op.out = {call.results("out")[0], x.size()};
    }
    launch<Budget<80>>(call, plan_teams<V>(op.rows.work(), op.logits, op.labels), op);
  }
};

template <class T>
using Losses = Sigmoid<T, false, false>;
template <class T>
using Gradient = Sigmoid<T, false, true>;
template <class T>
using Sum = Sigmoid<T, true, false>;
template <class T>
using SumAndGradient = Sigmoid<T, true, true>;

const Target losses("sigmoid_loss", kForFloats<Losses>);
const Target gradient("sigmoid_gradient", kForFloats<Gradient>);
const Target total("sigmoid_sum", kForFloats<Sum>);
const Target both("sigmoid_sum_and_gradient", dispatch<SumAndGradient, BFloat, float, double>);

}  // namespace
}  // namespace jax_ops
