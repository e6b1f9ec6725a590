// The kernels of a loss that has a term for each logit. They own ignored labels, weights, the
// factor and the sums. The loss is a struct Loss<T> : ElementLoss<T>, which has
//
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

// What a loss has unless it declares its own.
template <class T>
struct ElementLoss : Functor {
  using Functor::Functor;
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  static constexpr int kRegisters = 80;  // For a GPU thread.

  bool uniform(int64_t) const { return true; }
  INLINE int start(int64_t) const { return 0; }
  template <class At>
  INLINE int operands(int, const At&) const {
    return 0;
  }
};

// kSum: partial sums of the loss, of the kept weights and of their absolute values. kGradient: dx.
// Neither: the losses.
enum Outputs { kLosses, kGradient, kSum, kSumAndGradient, kAsked };

template <class T, class Loss, Outputs kOutputs>
struct ElementKernel : Functor {
  using A = Arithmetic<T>;
  using V = typename Loss::V;
  Outputs asked;
  Rows<V> rows = asked & kSum ? Rows<V>(call, main).split_for(call.result("loss"))
                              : Rows<V>(call, main).split();
  Array<T> logits = operand("logits");
  Array<T, A, uint8_t, int32_t> labels = operand("labels");
  Loss loss{call};
  Broadcast<T, A, uint8_t> weights = operand("weights");
  Broadcast<A> factor = operand("factor");
  A ignored_label = call.real("ignored_label");  // NaN for none.
  bool same_weight = weights.map.constant_over(rows.width);
  // No operand but the logits and labels varies along a row.
  bool uniform = loss.uniform(rows.width) && same_weight && factor.map.constant_over(rows.width);
  Array<A> losses = asked == kLosses ? result("losses") : Array<A>();
  Array<T> gradient = asked & kGradient ? result("gradient") : Array<T>();
  A* loss_sums = asked & kSum ? data_of<A>(call.result("loss")) : nullptr;
  A *weight_sums = sums_of("kept_weight"), *magnitude_sums = sums_of("kept_magnitude");

  A* sums_of(const char* name) const {
    const bool wanted = asked & kSum && !call.lacks(name);
    return wanted ? data_of<A>(call.result(name).sized(rows.tasks())) : nullptr;
  }

  INLINE void operator()(Team& team, int64_t task) const {
    const Outputs outputs = kOutputs == kAsked ? asked : kOutputs;
    const Part part = rows.part(task);
    const int64_t first = part.row * rows.width;
    const auto by_row = loss.start(first);
    const A row_factor = factor.template get<A>(first), row_weight = weights.template get<A>(first);
    Sums<A, 3> sums;
    const auto step = [&](const auto& at, const V& x, const V& label) {
      const auto own = loss.operands(by_row, at);
      const V weight = at.kPlain || same_weight ? V(row_weight) : weights.template load<V>(at);
      const V scale =
          at.kPlain || outputs != kGradient ? V(row_factor) : factor.template load<V>(at);
      const auto terms = loss.terms(own, x, label);
      const auto kept = label != ignored_label;
      // The scale may be there to bring a tiny weight into range, so these two multiply first.
      const V multiplier = weight * scale;
      // A weight or a cotangent of 0 masks a NaN.
      const auto counts = at.kPlain ? kept : kept && weight != A(0) && scale != A(0);
      const auto weighted = [&](const V& values) {
        return select(counts, multiplier * values, A(0));
      };
      if (outputs != kGradient) {
        const V value = terms.value();
        if (outputs == kLosses) return losses.store(at, weighted(value));
        if (at.kPlain) {
          sums.value[0] += row_weight * row_factor * sum(select(kept, value, A(0)));
          sums.value[1] += row_weight * sum(select(kept, A(1), A(0)));
        } else {
          const V kept_weights = inside(at, select(kept, weight, A(0)));
          sums.value[0] += sum(inside(at, weighted(value)));
          sums.value[1] += sum(kept_weights), sums.value[2] += sum(abs(kept_weights));
        }
      }
      if (outputs & kGradient) gradient.store(at, weighted(terms.gradient()));
    };
    Range<V>(team, part.begin, part.length, uniform && row_weight != 0 && row_factor != 0)
        .each(step, logits, labels);
    if (outputs & kSum) {
      sums = team.reduce(sums);
      if (team.thread == 0) loss_sums[task] = sums.value[0], weight_sums[task] = sums.value[1];
      if (team.thread == 0 && magnitude_sums)
        magnitude_sums[task] = same_weight ? ::fabs(sums.value[1]) : sums.value[2];
    }
  }

  static void run(const Call& call, Outputs asked) {
    call.operand("logits").require(call.operand("logits").size() > 0, "is empty");
    ElementKernel op{call, asked};
    launch<Budget<Loss::kRegisters>>(call, plan_teams<V>(op.rows.work(), op.logits, op.labels), op);
  }
};

// The targets <name>_loss, _gradient, _sum and _sum_and_gradient.
template <template <class> class Loss>
struct ElementTargets {
  template <Outputs kOutputs>
  struct Kernel {
    // Only bfloat16 on the GPU gains enough from a kernel for each target to compile them.
    template <class T>
    struct For {
      static void run(const Call& call) {
        constexpr bool kOwn = kOnGpu && std::is_same_v<T, BFloat>;
        // A pack of float32 losses is stored fastest if it has 16 bytes.
        using Packed = std::conditional_t<kOwn && kOutputs == kLosses, float, T>;
        ElementKernel<T, Loss<Packed>, kOwn ? kOutputs : kAsked>::run(call, kOutputs);
      }
    };
  };
  Target losses, gradient, sum, both;

  ElementTargets(const std::string& name, const char* operands)
      : losses(name + "_loss", operands, "losses", kForFloats<Kernel<kLosses>::template For>),
        gradient(name + "_gradient", operands, "gradient",
                 kForFloats<Kernel<kGradient>::template For>),
        sum(name + "_sum", operands, "loss kept_weight | kept_magnitude",
            kForFloats<Kernel<kSum>::template For>),
        both(name + "_sum_and_gradient", operands, "loss kept_weight gradient | kept_magnitude",
             dispatch<Kernel<kSumAndGradient>::template For, BFloat, float, double>) {}
};

}  // namespace jax_ops
