// Completes the mean of an elementwise loss, from the partial sums of shared/element_loss.h. That
// kernel multiplied the losses and their gradient by `factor`, an estimate of 1 / divisor. So
//   correction = 1 / (factor * divisor)
//   mean = correction * loss
//   rescaled = correction * gradient
// Unless a label is ignored, the correction is 1, and the gradient stays in place untouched.
#include "loop/rows.h"

namespace jax_ops {
namespace {

template <class T>
struct ElementMean : Functor {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  // A call without a gradient passes a scalar in its place.
  Optional<Array<T>> gradient = operand("gradient"), rescaled = result("rescaled");
  Rows<V> rows{main, 0};
  int64_t count = call.operand("loss").size();
  const A *losses = partials("loss"), *weights = partials("kept_weight"),
          *magnitudes = partials("kept_magnitude");
  const A* factor = data_of<A>(call.operand("factor").require_size(1));
  A* mean = data_of<A>(call.result("mean").require_size(1));
  A* correction_out = data_of<A>(call.result("correction").require_size(1));

  const A* partials(const char* name) const {
    return data_of<A>(call.operand(name).require_size(count));
  }

  // Every thread group adds up the weights itself, in the same order, so none waits for another.
  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const A given_factor = *factor;
    Sums<A, 3> sums;
    UNROLL_BY_4 for (int64_t i = threads.thread_rank; i < count; i += threads.size) {
      sums.value[0] += task == 0 ? losses[i] : A(0);
      sums.value[1] += weights[i], sums.value[2] += magnitudes[i];
    }
    sums = threads.reduce(sums);
    const A inverse = given_factor * A(sums.value[1]);
    // Weights that cancel, or whose sum overflows, leave the mean undefined.
    const bool cancels = sums.value[1] == 0 && sums.value[2] != 0;
    A correction = inverse == 0 ? A(0) : 1 / inverse;
    if (cancels || !(::fabs(inverse) < kInfinity<A>)) correction = kNaN<A>;
    if (::fabs(correction - 1) <= 8 * kEpsilon) correction = 1;
    if (task == 0 && threads.thread_rank == 0)
      *mean = times_or_zero(correction, A(sums.value[0])), *correction_out = correction;
    if (!gradient.data || (correction == 1 && gradient.data == rescaled.data)) return;
    const Segment segment = rows.segment(task);
    Range<V>(threads, segment.begin, segment.length)
        .for_each([&](const auto& pack,
                      const V& x) { rescaled.store(pack, times_or_zero(V(correction), x)); },
                  gradient);
  }

  static constexpr A kEpsilon = std::numeric_limits<A>::epsilon();

  static void run(const Call& call) {
    ElementMean op{call};
    op.main.require(op.main.size() > 0, "is empty");
    op.rows.split_coarsely();
    Work work = op.rows.work();
    work.extra_items = 16 * op.count;  // Each partial sum gets a thread, as far as there are any.
    launch(call, plan_thread_groups<V>(work, op.gradient), op);
  }
};

const Target target("element_mean", "gradient loss kept_weight kept_magnitude factor",
                    "rescaled mean correction", kForFloats<ElementMean>);

}  // namespace
}  // namespace jax_ops
