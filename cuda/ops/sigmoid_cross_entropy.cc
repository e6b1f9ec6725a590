// loss = positive * softplus(-x) + negative * softplus(x)
// dx   = negative * sigmoid(x) - positive * sigmoid(-x)
// where positive = pos_weight * y, negative = 1 - y, and y is the smoothed label.
#include "shared/element_loss.h"

namespace jax_ops {
namespace {

template <class V>
struct Terms {
  using A = typename V::Value;
  V x, positive, negative, exp_neg_abs;

  INLINE Terms(const V& x, const V& y, const V& pos_weight)
      : x(x), positive(pos_weight * y), negative(A(1) - y), exp_neg_abs(exponential(-abs(x))) {}

  // This uses softplus(x) = max(x, 0) + log1p(exp(-|x|)).
  INLINE V value() const {
    return (positive + negative) * log1p_unit(exp_neg_abs) +
           times_or_zero(select(x < A(0), positive, negative), abs(x));
  }
  INLINE V gradient() const {
    const V unscaled =
        select(x < A(0), negative * exp_neg_abs - positive, negative - positive * exp_neg_abs);
    return unscaled * reciprocal(A(1) + exp_neg_abs);
  }
};

template <class T>
struct Sigmoid : ElementLoss<T> {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  static constexpr int kMaxSpecializedBytes = 4;
  static constexpr Variation kMaxSpecializedVariation = kByColumn;
  Broadcast<A> pos_weight = this->operand("pos_weight"), smoothing = this->operand("smoothing");

  Variation variation = pos_weight.map.variation_over(Rows<V>(this->call, this->main).width);

  template <class Values>
  struct Operands {
    A smoothing;
    Values pos_weight;
  };
  INLINE Operands<A> row_operands(int64_t first) const {
    return {smoothing.template get<A>(first), pos_weight.template get<A>(first)};
  }
  template <Variation kVariation, class Pack>
  INLINE Operands<V> pack_operands(const Operands<A>& row, const Pack& pack) const {
    if (kVariation == kConstant || variation == kConstant) return {row.smoothing, row.pos_weight};
    return {row.smoothing, pos_weight.template load<V, kVariation>(pack)};
  }
  INLINE Terms<V> terms(const Operands<V>& operands, const V& x, const V& label) const {
    return {x, (1 - operands.smoothing) * label + operands.smoothing / 2, operands.pos_weight};
  }
};

const ElementTargets<Sigmoid> targets("sigmoid",
                                      "logits labels pos_weight weights smoothing factor");

}  // namespace
}  // namespace jax_ops
