// The kernels of a loss that has a term for each logit. They own ignored labels, weights, the
// factor and the sums. The loss is a struct Loss<T> : Functor, which has
//
//   Logit                      T
//   uniform(width)             whether its own operands are constant along a row
//   start(first)               their values at the start of a row
//   operands(started, at)      their values for a pack; a plain one has those of the start
//   terms(operands, x, label)  a struct with the pack's value() and gradient()
//
// Results are multiplied by the operand "factor": a normaliser, or for the gradient alone the
// cotangent. The other operands are "logits", "labels" and "weights".
#pragma once

#include "loop/rows.h"

namespace jax_ops {

// kSum: partial sums of the loss and of the kept weights. kGradient: dx. Neither: the losses.
template <class Loss, bool kSum, bool kGradient>
struct ElementKernel : Functor {
  using T = typename Loss::Logit;
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Rows<V> rows =
      kSum ? Rows<V>(call, main).split_for(call.result("loss")) : Rows<V>(call, main).split();
  Array<T> logits = operand("logits");
  Array<T, A, uint8_t, int32_t> labels = operand("labels");
  Loss loss{call};
  Broadcast<T, A, uint8_t> weights = operand("weights");
  Broadcast<A> factor = operand("factor");
  A ignored_label = call.real("ignored_label");  // NaN for none.
  // No operand but the logits and labels varies along a row.
  bool uniform = loss.uniform(rows.width) && weights.map.constant_over(rows.width) &&
                 factor.map.constant_over(rows.width);
  Array<std::conditional_t<kGradient, T, A>> out;
  A* loss_sums = kSum ? data_of<A>(call.result("loss")) : nullptr;
  A* weight_sums = kSum ? data_of<A>(call.result("kept_weight").sized(rows.tasks())) : nullptr;

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = rows.part(task);
    const int64_t first = part.row * rows.width;
    const auto by_row = loss.start(first);
    const A row_factor = factor.template get<A>(first), row_weight = weights.template get<A>(first);
    Sums<A, 2> sums;
    const auto step = [&](const auto& at, const V& x, const V& label) {
      const auto own = loss.operands(by_row, at);
      const V weight = at.kPlain ? V(row_weight) : weights.template load<V>(at);
      const V scale = at.kPlain || kSum || !kGradient ? V(row_factor) : factor.template load<V>(at);
      const auto terms = loss.terms(own, x, label);
      const auto kept = label != ignored_label;
      const auto counts = at.kPlain ? kept : kept && weight != A(0);
      const auto weighted_sum = [&](A factor, const V& values) {
        // The factor goes first: it may be there to bring a tiny weight into range.
        if (at.kPlain) return row_weight * factor * sum(select(kept, values, A(0)));
        return sum(inside(at, select(counts, weight * factor * values, A(0))));
      };
      if constexpr (kSum) {
        sums.value[0] += weighted_sum(row_factor, terms.value());
        sums.value[1] += weighted_sum(1, A(1));
      }
      if constexpr (kGradient || !kSum) {
        const V result = kGradient ? terms.gradient() : terms.value();
        out.store(at, select(counts, weight * scale * result, A(0)));
      }
    };
    Range<V>(team, part.begin, part.length, uniform && row_weight != 0).each(step, logits, labels);
    if constexpr (kSum) {
      sums = team.reduce(sums);
      if (team.thread == 0) loss_sums[task] = sums.value[0], weight_sums[task] = sums.value[1];
    }
  }

  static void run(const Call& call) {
    call.operand("logits").require(call.operand("logits").size() > 0, "is empty");
    ElementKernel op{call};
    if (kGradient || !kSum) op.out = op.result(kGradient ? "gradient" : "losses");
    launch<Budget<80>>(call, plan_teams<V>(op.rows.work(), op.logits, op.labels), op);
  }
};

// The targets <name>_loss, _gradient, _sum and _sum_and_gradient.
template <template <class> class Loss>
struct ElementTargets {
  template <bool kSum, bool kGradient>
  struct Kernel {
    template <class T>
    using For = ElementKernel<Loss<T>, kSum, kGradient>;
  };
  Target losses, gradient, sum, both;

  ElementTargets(const std::string& name, const char* operands)
      : losses(name + "_loss", operands, "losses", kForFloats<Kernel<false, false>::template For>),
        gradient(name + "_gradient", operands, "gradient",
                 kForFloats<Kernel<false, true>::template For>),
        sum(name + "_sum", operands, "loss kept_weight",
            kForFloats<Kernel<true, false>::template For>),
        both(name + "_sum_and_gradient", operands, "loss kept_weight gradient",
             dispatch<Kernel<true, true>::template For, BFloat, float, double>) {}
};

}  // namespace jax_ops
