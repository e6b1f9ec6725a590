// These are the kernels of an elementwise loss, which has one term per logit. They handle ignored
// labels, weights, the factor and the sums. The loss is a struct Loss<T> : ElementLoss<T> with
// these methods:
//
//   row_operands(first)           Returns the values of the loss's extra operands at a row's start.
//   variation                     Says how they vary along a row.
//   pack_operands<kVariation>(row, pack)   Returns their values for a pack.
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
  // A GPU's sums have specialized kernels for logits of up to this many bytes, and for operands
  // that vary up to this much. More kernels pay only for a loss with little math.
  static constexpr int kMaxSpecializedBytes = 2;
  static constexpr Variation kMaxSpecializedVariation = kConstant;

  Variation variation = kConstant;

  INLINE int row_operands(int64_t) const { return 0; }
  template <Variation, class Pack>
  INLINE int pack_operands(int, const Pack&) const {
    return 0;
  }
};

// Says what a kernel writes. kLosses is the elementwise losses, and kGradient is dlogits. kSum is
// partial sums of the loss, of the kept weights and of their absolute values.
enum Outputs { kLosses, kGradient, kSum, kSumAndGradient };

// The weights and the loss's operands may vary along a row as kVariation says, or be constant. The
// defaults give the general kernel, which ignores kOutputs and writes what is `requested`.
template <class T, class Loss, Variation kVariation = kArbitrary, Outputs kOutputs = kLosses>
struct ElementKernel : Functor {
  using A = Arithmetic<T>;
  using V = typename Loss::V;
  static constexpr bool kGeneral = kVariation == kArbitrary;
  Outputs requested;
  Rows<V> rows = requested & kSum ? Rows<V>(call, main).split_for(call.result("loss"))
                                  : Rows<V>(call, main).split();
  Array<T> logits = operand("logits");
  Array<T, A, uint8_t, int32_t> labels = operand("labels");
  Loss loss{call};
  Broadcast<T, A, uint8_t> weights = operand("weights");
  Broadcast<A> factor = operand("factor");
  A ignored_label = call.real("ignored_label");  // This is NaN if no label is ignored.
  Variation weight_variation = weights.map.variation_over(rows.width);
  // With these two operands the gradient is multiplied by a mean's correction. Where that is 1, the
  // "earlier" gradient is right already, and is left in place.
  bool corrects = requested == kGradient && !call.lacks("correction");
  Broadcast<A> correction = corrects ? operand("correction") : Broadcast<A>();
  bool is_in_place = corrects && call.operand("earlier").data == call.result("gradient").data;
  bool factor_is_uniform = factor.map.constant_over(rows.width);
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
    const Outputs outputs = kGeneral ? requested : kOutputs;
    const bool weight_is_uniform = kVariation == kConstant || weight_variation == kConstant;
    const Segment segment = rows.segment(task);
    const int64_t first = segment.row * rows.width;
    const A row_correction = kGeneral && corrects ? correction.template get<A>(first) : A(1);
    if (kGeneral && is_in_place && row_correction == 1) return;
    const auto range = Range<V>(threads, segment.begin, segment.length).loading(logits, labels);
    const auto row_values = loss.row_operands(first);
    const A row_factor = factor.template get<A>(first) * row_correction,
            row_weight = weights.template get<A>(first);
    Sums<A, 3> sums;
    const auto step = [&](const auto& pack, const V& x, const V& label) LONG_LAMBDA {
      // The loads come first, so that the loss's math hides their latency.
      const auto pack_values = loss.template pack_operands<kVariation>(row_values, pack);
      V weight;
      if (!weight_is_uniform) weight = weights.template load<V, kVariation>(pack);
      const auto terms = loss.terms(pack_values, x, label);
      const V value = outputs != kGradient ? terms.value() : x;
      const V derivative = outputs & kGradient ? terms.gradient() : x;
      const auto kept = label != ignored_label;
      if (pack.kFastPath && weight_is_uniform) {
        // The factor may exist to bring a tiny weight into range, so these two are multiplied
        // first.
        const A multiplier = row_weight * row_factor;
        if (outputs == kLosses) losses.store(pack, select(kept, multiplier * value, A(0)));
        if (outputs & kGradient) gradient.store(pack, select(kept, multiplier * derivative, A(0)));
        if (outputs & kSum) {
          sums.value[0] += multiplier * sum(select(kept, value, A(0)));
          sums.value[1] += row_weight * sum(select(kept, A(1), A(0)));
        }
        return;
      }
      weight = mask_lanes(pack, select(kept, weight_is_uniform ? V(row_weight) : weight, A(0)));
      const V scale = pack.kFastPath || !kGeneral || factor_is_uniform
                          ? V(row_factor)
                          : factor.template load<V>(pack);
      // A weight or a cotangent of 0 masks a NaN.
      const auto contributes = pack.kFastPath ? weight != A(0) : weight != A(0) && scale != A(0);
      const V multiplier = weight * scale;
      if (outputs == kLosses) losses.store(pack, select(contributes, multiplier * value, A(0)));
      if (outputs & kGradient)
        gradient.store(pack, select(contributes, multiplier * derivative, A(0)));
      if (outputs & kSum) {
        sums.value[0] += sum(select(contributes, multiplier * value, A(0)));
        sums.value[1] += sum(weight), sums.value[2] += sum(abs(weight));
      }
    };
    const bool masks_all = row_factor == 0 || (weight_is_uniform && row_weight == 0);
    range.with_fast_path(factor_is_uniform && !masks_all).for_each(step, logits, labels);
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
    if constexpr (!kGeneral) {
      using Next =
          std::conditional_t<(kVariation < Loss::kMaxSpecializedVariation),
                             ElementKernel<T, Loss, kByColumn, kOutputs>, ElementKernel<T, Loss>>;
      if (std::max(op.weight_variation, op.loss.variation) > kVariation)
        return Next::run(call, requested);
    }
    constexpr int kRegisters = kGeneral && sizeof(T) != 4 ? 128 : Loss::kRegisters;
    if (op.is_in_place) op.rows.split_coarsely();
    Work work = op.rows.work();
    work.threads_to_fill = 65536 / kRegisters / 256 * 256;  // An SM has 65536 registers.
    launch<kRegisters>(call, plan_thread_groups<V>(work, op.logits, op.labels), op);
  }
};

// Registers the targets <name>_loss, <name>_gradient, <name>_sum and <name>_sum_and_gradient.
template <template <class> class Loss>
struct ElementTargets {
  template <Outputs kOutputs>
  struct Kernel {
    // Only the GPU's sums gain enough from a kernel per target to be worth the build time.
    template <class T>
    struct For {
      static void run(const Call& call) {
        if constexpr (kOnGpu && kOutputs & kSum && sizeof(T) <= Loss<T>::kMaxSpecializedBytes) {
          ElementKernel<T, Loss<T>, kConstant, kOutputs>::run(call, kOutputs);
        } else {
          ElementKernel<T, Loss<T>>::run(call, kOutputs);
        }
      }
    };
  };
  Target losses, gradient, sum, both;

  ElementTargets(const std::string& name, const char* operands)
      : losses(name + "_loss", operands, "losses", kForFloats<Kernel<kLosses>::template For>),
        gradient(name + "_gradient", operands + std::string(" | earlier correction"), "gradient",
                 kForFloats<Kernel<kGradient>::template For>),
        sum(name + "_sum", operands, "loss kept_weight | kept_magnitude",
            kForFloats<Kernel<kSum>::template For>),
        both(name + "_sum_and_gradient", operands, "loss kept_weight gradient | kept_magnitude",
             kForFloats<Kernel<kSumAndGradient>::template For>) {}
};

}  // namespace jax_ops
