"""sigmoid_cross_entropy: `pos_weight * y * softplus(-x) + (1 - y) * softplus(x)`."""

import jax.numpy as jnp
from jax import Array

from jax_ops._core import ArrayLike, avals, checks, guards, standard_promotion
from jax_ops._core.derivatives import times_zero_safe_grad
from jax_ops._element_loss import ElementLoss
from jax_ops._lazy.consumers import LogitsLike, dense_logits


@standard_promotion
def sigmoid_cross_entropy(
    logits: LogitsLike,
    labels: ArrayLike,
    *,
    pos_weight: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    ignore_index: int | None = -100,
    normalize: bool = False,
    reduction: str = "none",
) -> Array:
    """Computes the binary cross entropy from logits.

    With `y = (1 - label_smoothing) * labels + label_smoothing / 2`, an element's loss is
    `weights * (pos_weight * y * softplus(-logits) + (1 - y) * softplus(logits))`.
    With a `reduction`, the loss and its gradient take one pass over the inputs.

    Args:
      logits: a float array of any shape.
      labels: floats, integers or booleans of the same shape.
      pos_weight: the weight of the positive term, which broadcasts to the logits' shape.
      weights: the elements' weights, which broadcast to the logits' shape.
      label_smoothing: a scalar in [0, 1], which may be traced.
      ignore_index: a label with this value gives loss 0 and gradient 0. None ignores nothing.
      normalize: whether to divide every element by the number of labels that are not ignored.
      reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the total weight of the elements
        that are not ignored.

    Returns:
      The losses, or a scalar, in float32 (float64 for float64 logits).

    >>> print(jax_ops.sigmoid_cross_entropy([0.0, -120.0, 5.0], [1, 1, -100]).round(2))
    [  0.69 120.     0.  ]
    """
    x = dense_logits(logits, "sigmoid_cross_entropy")
    dtype = avals.arithmetic_type(x.dtype)
    positive_weight = dtype.type(1)
    if pos_weight is not None:
        positive_weight = checks.weights("pos_weight", pos_weight, x.shape)
    loss = _Sigmoid(positive_weight, checks.fraction("label_smoothing", label_smoothing, dtype))
    return loss.run(x, labels, weights, ignore_index, normalize, reduction)


class _Sigmoid(ElementLoss):
    pos_weight: Array
    smoothing: Array
    targets = "sigmoid"

    def losses(self, x: Array, labels: Array) -> Array:
        y = (1 - self.smoothing) * labels + self.smoothing / 2
        positive, negative = self.pos_weight * y, 1 - y
        # Unlike abs and maximum, these selects have the right derivatives at 0.
        abs_x = jnp.where(x < 0, -x, x)
        loss = (positive + negative) * jnp.log1p(jnp.exp(-abs_x))
        linear_weight = jnp.where(x < 0, positive, negative)
        return loss + times_zero_safe_grad(linear_weight, guards.masked_by(linear_weight, abs_x))
