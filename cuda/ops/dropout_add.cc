// total = residual + dropout(x + bias), rounded to the residual's type. The backward pass uses the
// kernel of dropout, or the backward kernel of dropout_add_norm with no norm.
#include "loop/rows.h"
#include "shared/dropout_mask.h"

namespace jax_ops {
namespace {

// T is the type of x, and R is the type of the residual: either T or its arithmetic type.
template <class T, class R>
struct DropoutAdd : Functor {
  using A = Arithmetic<T>;
  using V = VecOf<R>;
  Rows<V> rows = Rows<V>(call, main).split();
  Array<T> x = operand("x");
  Array<R> residual = operand("residual"), total = result("total");
  Broadcast<T, A> bias = operand("bias");
  DropoutMask<A> mask{call};

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = rows.part(task);
    const auto mask_state = mask.state_for_range(part.begin, part.length);
    const A factor = mask_state.factor(true);
    Range<V>(team, part.begin, part.length, mask_state.fast_path)
        .each(
            [&](const auto& at, const V& value, const V& residual_value) {
              const V biased = value + bias.template load<V>(at);
              total.store(at, residual_value + mask.apply(mask_state, at, biased * factor));
            },
            x, residual);
  }

  static void run(const Call& call) {
    DropoutAdd op{call};
    // Philox's round keys take 20 registers.
    launch<Budget<128>>(call, plan_teams<V>(op.rows.work(), op.x, op.residual), op);
  }
};

template <class T>
struct ForResidual {
  static void run(const Call& call) {
    const bool same_dtype = call.operand("residual").dtype == kDType<T>;
    same_dtype ? DropoutAdd<T, T>::run(call) : DropoutAdd<T, Arithmetic<T>>::run(call);
  }
};

const Target add("dropout_add", "x residual bias key0 key1 key2 key3 rate", "total",
                 kForFloats<ForResidual>);

}  // namespace
}  // namespace jax_ops
