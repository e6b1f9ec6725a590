// These are the kernels of an elementwise loss, which has one term per logit. They handle ignored
// labels, weights, the factor and the sums. The loss is a struct Loss<T> : ElementLoss<T> with
// these methods:
//
//   is_uniform(width)             Returns whether the loss's extra operands are constant in a row.
//   row_operands(first)           Returns their values at the start of a row.
//   pack_operands(row, pack)      Returns their values for a pack. On the fast path these are the
//                                 values in `row`, which row_operands returned.
//   terms(operands, x, label)     Returns a struct with the pack's value() and gradient().
//
// The results are multiplied by the operand "factor". That is a normalizer, or the cotangent if
// only the gradient is computed. The other operands are "logits", "labels" and "weights".
#pragma once

#include "loop/rows.h"

namespace jax_ops {

// The base class of an elementwise loss. Its defaults suit a loss with no extra operands.
template <class T>
struct ElementLoss : Functor {
  using Functor::Functor;
  using V = VecOf<T>;
  static constexpr int kRegisters = 80;  // A GPU thread may use this many registers.

  bool is_uniform(int64_t) const { return true; }
  INLINE int row_operands(int64_t) const { return 0; }
  template <class Pack>
  INLINE int pack_operands(int, const Pack&) const {
    return 0;
  }
};

// Says what a kernel writes. kLosses is the elementwise losses, and kGradient is dlogits. kSum is
// partial sums of the loss, of the kept weights and of their absolute values. A kernel that is
// compiled for kAtRunTime reads the choice from its member `requested`.
enum Outputs { kLosses, kGradient, kSum, kSumAndGradient, kAtRunTime };

template <class T, class Loss, Outputs kOutputs>
struct ElementKernel : Functor {
  using A = Arithmetic<T>;
  using V = typename Loss::V;
  Outputs requested;
  Rows<V> rows = requested & kSum ? Rows<V>(call, main).split_for(call.result("loss"))
                                  : Rows<V>(call, main).split();
  Array<T> logits = operand("logits");
  Array<T, A, uint8_t, int32_t> labels = operand("labels");
  Loss loss{call};
  Broadcast<T, A, uint8_t> weights = operand("weights");
  Broadcast<A> factor = operand("factor");
  A ignored_label = call.real("ignored_label");  // This is NaN if no label is ignored.
  bool weight_is_uniform = weights.map.constant_over(rows.width);
  // `uniform` says that no operand but the logits and the labels varies along a row.
  bool uniform =
      loss.is_uniform(rows.width) && weight_is_uniform && factor.map.constant_over(rows.width);
  Array<A> losses = requested == kLosses ? result("losses") : Array<A>();
  Array<T> gradient = requested & kGradient ? result("gradient") : Array<T>();
  A *loss_sums = sums_of("loss"), *weight_sums = sums_of("kept_weight"),
    *magnitude_sums = sums_of("kept_magnitude");

  // Released exports omit the result "kept_magnitude".
  A* sums_of(const char* name) const {
    const bool wanted = requested & kSum && !call.lacks(name);
    return wanted ? data_of<A>(call.result(name).require_size(rows.tasks())) : nullptr;
  }

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const Outputs outputs = kOutputs == kAtRunTime ? requested : kOutputs;
    const Segment segment = rows.segment(task);
    const int64_t first = segment.row * rows.width;
    const auto row_values = loss.row_operands(first);
    const A row_factor = factor.template get<A>(first), row_weight = weights.template get<A>(first);
    Sums<A, 3> sums;
    const auto step = [&](const auto& pack, const V& x, const V& label) {
      const auto pack_values = loss.pack_operands(row_values, pack);
      const V weight =
          pack.kFastPath || weight_is_uniform ? V(row_weight) : weights.template load<V>(pack);
      const V scale =
          pack.kFastPath || outputs != kGradient ? V(row_factor) : factor.template load<V>(pack);
      const auto terms = loss.terms(pack_values, x, label);
      const auto kept = label != ignored_label;
      // The scale may exist to bring a tiny weight into range, so these two are multiplied first.
      const V multiplier = weight * scale;
      // A weight or a cotangent of 0 masks a NaN.
      const auto contributes = pack.kFastPath ? kept : kept && weight != A(0) && scale != A(0);
      const auto weighted = [&](const V& values) {
        return select(contributes, multiplier * values, A(0));
      };
      if (outputs != kGradient) {
        const V value = terms.value();
        if (outputs == kLosses) return losses.store(pack, weighted(value));
        if (pack.kFastPath) {
          sums.value[0] += row_weight * row_factor * sum(select(kept, value, A(0)));
          sums.value[1] += row_weight * sum(select(kept, A(1), A(0)));
        } else {
          const V kept_weights = mask_lanes(pack, select(kept, weight, A(0)));
          sums.value[0] += sum(mask_lanes(pack, weighted(value)));
          sums.value[1] += sum(kept_weights), sums.value[2] += sum(abs(kept_weights));
        }
      }
      if (outputs & kGradient) gradient.store(pack, weighted(terms.gradient()));
    };
    Range<V>(threads, segment.begin, segment.length, uniform && row_weight != 0 && row_factor != 0)
        .for_each(step, logits, labels);
    if (outputs & kSum) {
      sums = threads.reduce(sums);
      if (threads.thread_rank == 0)
        loss_sums[task] = sums.value[0], weight_sums[task] = sums.value[1];
      if (threads.thread_rank == 0 && magnitude_sums)
        magnitude_sums[task] = weight_is_uniform ? ::fabs(sums.value[1]) : sums.value[2];
    }
  }

  static void run(const Call& call, Outputs requested) {
    call.operand("logits").require(call.operand("logits").size() > 0, "is empty");
    ElementKernel op{call, requested};
    launch<Loss::kRegisters>(call, plan_thread_groups<V>(op.rows.work(), op.logits, op.labels), op);
  }
};

// Registers the targets <name>_loss, <name>_gradient, <name>_sum and <name>_sum_and_gradient.
template <template <class> class Loss>
struct ElementTargets {
  template <Outputs kOutputs>
  struct Kernel {
    // Only bfloat16 on the GPU gains enough from one kernel per target to be worth the build time.
    template <class T>
    struct For {
      static void run(const Call& call) {
        constexpr bool kSpecialized = kOnGpu && std::is_same_v<T, BFloat>;
        // The losses are float32, and a pack of them is stored fastest if it has 16 bytes.
        using PackElement = std::conditional_t<kSpecialized && kOutputs == kLosses, float, T>;
        ElementKernel<T, Loss<PackElement>, kSpecialized ? kOutputs : kAtRunTime>::run(call,
                                                                                       kOutputs);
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
