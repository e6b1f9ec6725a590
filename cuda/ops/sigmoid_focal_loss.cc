// loss = alpha_t * miss^gamma * cross_entropy, where miss = 1 - p_t and cross_entropy is the
// sigmoid cross entropy. Let s = |x|, e = exp(-s) and r = 1 / (1 + e) = sigmoid(s). Let `agrees` be
// the label's mass on the class that x predicts, and `against` its mass on the other class. Then
//   cross_entropy = log1p(e) + against * s     dcross_entropy/ds = (against - agrees * e) r
//   miss = (against + agrees * e) r            dmiss/ds = (against - agrees) e r^2
// None of these expressions suffers from cancellation for a confident logit.
#include "shared/element_loss.h"

namespace jax_ops {
namespace {

template <class V>
struct Terms {
  using A = typename V::Value;
  V x, against, agrees, exp_neg_abs, sigmoid_abs, softplus;
  V weight, dweight_dmiss;  // `weight` is alpha_t * miss^gamma.

  INLINE Terms(const V& x, const V& y, const V& alpha_t, A gamma)
      : x(x),
        against(select(x < A(0), y, A(1) - y)),
        agrees(select(x < A(0), A(1) - y, y)),
        exp_neg_abs(exponential(-abs(x))),
        sigmoid_abs(reciprocal(A(1) + exp_neg_abs)),
        softplus(log1p_unit(exp_neg_abs)) {
    const V miss = (against + agrees * exp_neg_abs) * sigmoid_abs;
    if (gamma == 2) {
      weight = alpha_t * miss * miss, dweight_dmiss = A(2) * alpha_t * miss;
    } else {
      const V base = at_least(abs(miss), kSmallestNormal<A>);
      weight = alpha_t * exponential(gamma * logarithm(base));
      dweight_dmiss = gamma * weight * reciprocal(base);
    }
  }

  INLINE V value() const { return weight * softplus + times_or_zero(weight * against, abs(x)); }
  INLINE V gradient() const {
    // An infinite |x| is replaced, because it would give NaN when multiplied by exp(-|x|) = 0.
    const V cross_entropy = softplus + against * select(abs(x) < kExpCutoff<A>, abs(x), A(0));
    const V through_miss =
        dweight_dmiss * exp_neg_abs * (against - agrees) * sigmoid_abs * cross_entropy;
    const V dloss_ds = (weight * (against - agrees * exp_neg_abs) + through_miss) * sigmoid_abs;
    return select(x < A(0), -dloss_ds, dloss_ds);
  }
};

template <class T>
struct Focal : ElementLoss<T> {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  static constexpr int kRegisters = sizeof(T) == 4 ? 80 : 128;
  // The attributes "positive" and "negative" are alpha_t for the labels 1 and 0.
  A positive = this->call.real("positive"), negative = this->call.real("negative");
  A gamma = this->call.real("gamma");

  INLINE Terms<V> terms(int, const V& x, const V& y) const {
    const V alpha_t = positive * y + negative * (A(1) - y);
    // A label that is clearly outside [0, 1] gives NaN.
    return {x, y, select(abs(y - A(0.5)) < A(0.51), alpha_t, kNaN<A>), gamma};
  }
};

const ElementTargets<Focal> targets("focal", "logits labels weights factor");

}  // namespace
}  // namespace jax_ops
