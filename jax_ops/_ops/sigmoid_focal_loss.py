"""sigmoid_focal_loss: `balance * (1 - p_t)**gamma * sigmoid_cross_entropy`."""

import jax.numpy as jnp
from jax import Array

from jax_ops._core import ArrayLike, Static, checks, guards, standard_promotion
from jax_ops._element_loss import ElementLoss
from jax_ops._lazy.consumers import LogitsLike, dense_logits


@standard_promotion
def sigmoid_focal_loss(
    logits: LogitsLike,
    labels: ArrayLike,
    *,
    alpha: float | None = None,
    gamma: float = 2.0,
    weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    reduction: str = "none",
) -> Array:
    """Computes the focal loss: binary cross entropy with less weight on well-classified elements.

    With `p = sigmoid(logits)` and `y` the label, an element's loss is its `sigmoid_cross_entropy`
    times `weights * (alpha * y + (1 - alpha) * (1 - y)) * (y * (1 - p) + (1 - y) * p)**gamma`.
    With a `reduction`, the loss and its gradient take one pass over the inputs.

    The loss is from Lin et al., "Focal Loss for Dense Object Detection" (2017).

    Args:
      logits: a float array of any shape.
      labels: floats, integers or booleans of the same shape. A label more than 0.01 outside [0, 1]
        gives NaN, unless it is ignored.
      alpha: the positive labels' weight, a Python number in [0, 1]. None weights both kinds by 1.
      gamma: a Python number, at least 0.
      weights, ignore_index, reduction: as for `sigmoid_cross_entropy`.

    Returns:
      The losses, or a scalar, in float32 (float64 for float64 logits).

    >>> print(jax_ops.sigmoid_focal_loss([0.0, 100.0, -3.0], [1, 1, 1]).round(2))
    [0.17 0.   2.77]
    """
    x = dense_logits(logits, "sigmoid_focal_loss")
    positive = negative = 1.0
    if alpha is not None:
        positive = checks.static_float("alpha", alpha)
        if positive > 1:
            raise ValueError(f"alpha must be in [0, 1] or None, got {alpha}")
        negative = 1 - positive
    loss = Focal(positive, negative, checks.static_float("gamma", gamma))
    return loss.run(x, labels, weights, ignore_index, False, reduction)


class Focal(ElementLoss):
    positive: Static[float]
    negative: Static[float]
    gamma: Static[float]
    targets = "focal"

    def losses(self, x: Array, labels: Array) -> Array:
        balance = self.positive * labels + self.negative * (1 - labels)
        return focal_formula(x, labels, self.gamma, balance)


def focal_formula(x: Array, y: Array, gamma: Array | float, balance: Array | float = 1.0) -> Array:
    """Computes the focal loss as sigmoid_focal_loss.cc does, except that `gamma` may be traced.

    Nothing in this form cancels for a confident logit.
    """
    # Unlike abs and maximum, these selects have the right derivatives at 0. The two masses are
    # those of the label on the side that x disfavors, and on the side that it favors.
    abs_x, opposing_mass, agreeing_mass = (
        jnp.where(x < 0, *pair) for pair in ((-x, x), (y, 1 - y), (1 - y, y))
    )
    decay = jnp.exp(-abs_x)
    decay = jnp.where(decay == 0, 0, decay)  # The cotangent of `decay` may be infinite at 0.
    one_minus_pt = abs((opposing_mass + agreeing_mass * decay) / (1 + decay))
    tiny = jnp.finfo(x.dtype).tiny
    weight = balance * jnp.exp(gamma * jnp.log(jnp.where(one_minus_pt < tiny, tiny, one_minus_pt)))
    weight *= guards.nan_unless(abs(y - 0.5) < 0.51, 1, x.dtype)
    linear_weight = weight * opposing_mass
    return weight * jnp.log1p(decay) + guards.times_finite_grad(
        linear_weight, guards.masked_by(linear_weight, abs_x)
    )
