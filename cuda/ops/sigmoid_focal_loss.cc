// loss = balance * miss^gamma * surprise, where surprise is the sigmoid cross entropy and miss is
// 1 - p_t. With s = |x|, e = exp(-s), r = 1 / (1 + e), and `against` the label's mass on the side
// that x does not favour,
//   surprise = log1p(e) + against * s          dsurprise/ds = (against - agrees * e) r
//   miss = (against + agrees * e) r            dmiss/ds = (against - agrees) e r^2
// Nothing in those cancels for a confident logit.
#include "shared/element_loss.h"

namespace jax_ops {
namespace {

template <class V>
struct Terms {
  using A = typename V::Value;
  V x, against, agrees, decay, share, softplus;
  V weight, rise;  // balance * miss^gamma, and its derivative for miss.

  INLINE Terms(const V& x, const V& y, const V& balance, A gamma)
      : x(x),
        against(select(x < A(0), y, A(1) - y)),
        agrees(select(x < A(0), A(1) - y, y)),
        decay(exponential(-abs(x))),
        share(reciprocal(A(1) + decay)),
        softplus(log1p_unit(decay)) {
    const V miss = (against + agrees * decay) * share;
    if (gamma == 2) {
      weight = balance * miss * miss, rise = A(2) * balance * miss;
    } else {
      const V base = at_least(abs(miss), kTiny<A>);
      weight = balance * exponential(gamma * logarithm(base));
      rise = gamma * weight * reciprocal(base);
    }
  }

  INLINE V value() const { return weight * softplus + times_or_zero(weight * against, abs(x)); }
  INLINE V gradient() const {
    // An infinite logit has no decay.
    const V surprise = softplus + against * select(abs(x) < kFar<A>, abs(x), A(0));
    const V through_miss = rise * decay * (against - agrees) * share * surprise;
    const V slope = (weight * (against - agrees * decay) + through_miss) * share;
    return select(x < A(0), -slope, slope);
  }
};

template <class T>
struct Focal : ElementLoss<T> {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  static constexpr int kRegisters = sizeof(T) == 4 ? 80 : 128;
  A positive = this->call.real("positive"), negative = this->call.real("negative");
  A gamma = this->call.real("gamma");

  INLINE Terms<V> terms(int, const V& x, const V& y) const {
    const V balance = positive * y + negative * (A(1) - y);
    return {x, y, select(abs(y - A(0.5)) < A(0.51), balance, kNaN<A>), gamma};
  }
};

const ElementTargets<Focal> targets("focal", "logits labels weights factor");

}  // namespace
}  // namespace jax_ops
