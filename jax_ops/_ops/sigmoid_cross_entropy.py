"""sigmoid_cross_entropy: `w * (pos_weight * y * softplus(-x) + (1 - y) * softplus(x))`.

Every operator here takes (logits, labels, pos_weight, weights, smoothing, factor). The factor
multiplies the result: it is a normaliser, or for the gradient the cotangent.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import avals, checks
from jax_ops._core.avals import Aval
from jax_ops._core.checks import ArrayLike
from jax_ops._core.derivatives import pullback_rule
from jax_ops._core.guards import masked_by, ratio_or_zero, times_or_zero
from jax_ops._core.launch import Launch
from jax_ops._core.primitive import MaybeArray, Operator
from jax_ops._core.promotion import standard_promotion
from jax_ops._ops.saved_gradient import loss_tangent


@standard_promotion
def sigmoid_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    pos_weight: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    ignore_index: int | None = -100,
    normalize: bool = False,
    reduction: str = "none",
) -> Array:
    """Binary cross entropy from logits.

    With `y = (1 - label_smoothing) * labels + label_smoothing / 2`, an element's loss is
    `weights * (pos_weight * y * softplus(-logits) + (1 - y) * softplus(logits))`.
    With a `reduction`, the loss and its gradient take one pass over the inputs.

    Args:
      logits: a float array of any shape.
      labels: floats, integers or booleans of the same shape.
      pos_weight: weights the positive term. It broadcasts to the logits' shape.
      weights: weights each element. It broadcasts to the logits' shape.
      label_smoothing: a scalar in [0, 1], which may be traced.
      ignore_index: a label with this value gives loss 0 and gradient 0. None ignores nothing.
      normalize: divides every element by the number of labels that are not ignored.
      reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the total of the kept weights.

    Returns:
      The losses, or a scalar, in float32 (float64 for float64 logits).

    >>> print(jax_ops.sigmoid_cross_entropy([0.0, -120.0, 5.0], [1, 1, -100]).round(2))
    [  0.69 120.     0.  ]
    """
    x = checks.floating("logits", logits)
    dtype = avals.arithmetic_type(x.dtype)
    y = checks.real("labels", labels)
    checks.shape("labels", y, x.shape, "that of logits")
    ignored = checks.ignore_index(ignore_index)
    if checks.flag("normalize", normalize) and reduction == "mean":
        raise ValueError(
            "normalize=True already divides by a count: use reduction='sum', not 'mean'"
        )
    y, ignored_label = _kernel_labels(y, ignored, x.dtype)
    one = dtype.type(1)
    return _sigmoid_cross_entropy(
        x,
        y,
        one if pos_weight is None else checks.weights("pos_weight", pos_weight, x.shape),
        one if weights is None else checks.weights("weights", weights, x.shape),
        checks.fraction("label_smoothing", label_smoothing, dtype),
        ignored=ignored_label,
        normalize=bool(normalize),
        reduction=checks.reduction(reduction),
    )


def _kernel_labels(labels: Any, ignored: int | None, logits_dtype: Any) -> tuple[Any, float | None]:
    """Labels in a dtype that the kernel reads, and the float that marks an ignored one."""
    dtype = avals.arithmetic_type(logits_dtype)
    if ignored is not None and not checks.representable(ignored, labels.dtype):
        ignored = None
    narrowed = checks.is_float(labels.dtype) and labels.dtype.itemsize > dtype.itemsize
    if ignored is not None and (narrowed or abs(ignored) >= 2**24):
        # Rounding could make another label equal to this one.
        where: Any = jnp.where if isinstance(labels, jax.Array) else np.where
        return where(checks.equal_to(labels, ignored), -np.inf, labels.astype(dtype)), -np.inf
    if labels.dtype not in (logits_dtype, bool, np.uint8, np.int32):
        labels = labels.astype(dtype)
    return labels, None if ignored is None else float(ignored)


@functools.partial(jax.jit, static_argnames=("ignored", "normalize", "reduction"), inline=True)
def _sigmoid_cross_entropy(
    x: Array,
    labels: Array,
    pos_weight: Array,
    weights: Array,
    smoothing: Array,
    *,
    ignored: float | None,
    normalize: bool,
    reduction: str,
) -> Array:
    dtype = smoothing.dtype
    if weights.dtype not in (x.dtype, bool):
        weights = weights.astype(dtype)
    operands = avals.following(x, labels), labels, pos_weight.astype(dtype), weights, smoothing
    size = jnp.asarray(x.size * 1.0, dtype)
    factor = jnp.ones((), dtype)
    if normalize:
        count_type = np.uint32 if isinstance(x.size, int) and x.size < 2**32 else dtype
        factor = ratio_or_zero(factor, _kept(labels, ignored).sum(dtype=count_type).astype(dtype))
    if reduction == "none":
        return _losses(*operands, factor, ignored=ignored)[0]
    if reduction == "sum":
        return _sum(*operands, factor, ignored=ignored)[0]
    # The divisor is known only after the pass that writes the gradient. Dividing by the size there
    # leaves a correction of exactly 1, which is free, when nothing is ignored or weighted.
    unit = _weight_unit(weights, size)
    over_size, kept_weight = _sum(*operands, ratio_or_zero(unit, size), ignored=ignored)
    correction = ratio_or_zero(size, unit * kept_weight)
    rounding = jnp.where(abs(correction - 1) <= 2 * jnp.finfo(dtype).eps, correction - 1, 0)
    return times_or_zero(correction - lax.stop_gradient(rounding), over_size)


def _weight_unit(weights: Array, size: Array) -> Array:
    """1, or a factor that keeps tiny weights' terms from underflowing. It cancels in a mean."""
    if weights.dtype in (bool, np.float16):
        return jnp.ones_like(size)
    weights, limits = lax.stop_gradient(weights), jnp.finfo(size.dtype)
    # XLA would take seconds to fold this over a large constant.
    magnitudes = abs(lax.optimization_barrier(weights) if weights.ndim else weights)
    step = 1 / float(limits.eps)
    tiny = ((magnitudes > 0) & (magnitudes < float(limits.tiny) ** 0.5)).any()
    return jnp.where(tiny & ~(magnitudes > step).any(), step * jnp.maximum(size, 1), 1)


def _kept(labels: Array, ignored: float | None) -> Array:
    if ignored is None:
        return jnp.ones_like(labels, bool)
    return labels.astype(jnp.promote_types(labels.dtype, np.float32)) != ignored


def _formula(*operands: Array, ignored: float | None) -> Any:
    logits, labels, pos_weight, weights, smoothing, factor = operands
    x, weights = logits.astype(factor.dtype), weights.astype(factor.dtype)
    kept = _kept(labels, ignored)
    x = jnp.where(kept, masked_by(weights, x), 0)
    y = jnp.where(kept, masked_by(weights, labels.astype(x.dtype)), 0)
    y = (1 - smoothing) * y + smoothing / 2
    positive, negative = pos_weight * y, 1 - y
    # Unlike abs and maximum, these selects have the right derivatives at 0.
    size = jnp.where(x < 0, -x, x)
    loss = (positive + negative) * jnp.log1p(jnp.exp(-size))
    loss += times_or_zero(jnp.where(x < 0, positive, negative), size)
    return [jnp.where(kept, times_or_zero(weights * factor, loss), 0)]


def _sum_formula(*operands: Array, ignored: float | None) -> Any:
    logits, labels, pos_weight, weights, smoothing, factor = operands
    # One cast, so that the two sums' cotangents cancel before they are rounded.
    weights = weights.astype(factor.dtype)
    [losses] = _formula(logits, labels, pos_weight, weights, smoothing, factor, ignored=ignored)
    return losses.sum(), jnp.where(_kept(labels, ignored), weights, 0).sum()


def _gradient_formula(*operands: Array, ignored: float | None) -> Any:
    ones = jnp.ones_like(operands[0], operands[-1].dtype)
    return _losses.formula_cotangents(operands, [0], [ones], ignored=ignored)


def _kernel(target: str, launch: Launch, *operands: Array, ignored: float | None) -> Any:
    logits, labels, *others = operands
    grid, dtype = launch.grid(), others[-1].dtype
    parts = grid.parts(grid.depth)
    partials, gradient = ((*grid.partials(grid.depth), parts), dtype), (grid.shape, logits.dtype)
    results = {
        "sigmoid_loss": [(grid.shape, dtype)],
        "sigmoid_gradient": [gradient],
        "sigmoid_sum": [partials, partials],
        "sigmoid_sum_and_gradient": [partials, partials, gradient],
    }[target]
    out = grid.call(
        target,
        [grid.dense(logits), grid.dense(labels), *others],
        results,
        row_rank=grid.depth,
        ignored_label=np.nan if ignored is None else ignored,
    )
    return [
        x.sum(range(grid.depth, x.ndim)) if result is partials else x
        for x, result in zip(out, results, strict=True)
    ]


def _operator(target: str, formula: Any, results: Any) -> Operator:
    kernel = functools.partial(_kernel, target)
    return Operator(target, formula, lambda x, *_, **__: results(x), kernel)


def _sums(x: Aval) -> list[Aval]:
    return [avals.wide(x, avals.SCALAR)] * 2


_losses = _operator("sigmoid_loss", _formula, lambda x: [avals.wide(x)])
_gradient = _operator("sigmoid_gradient", _gradient_formula, lambda x: [avals.like(x)])
_sum = _operator("sigmoid_sum", _sum_formula, _sums)
_sum_and_gradient = _operator(
    "sigmoid_sum_and_gradient",
    lambda *xs, **params: [*_sum_formula(*xs, **params), *_gradient_formula(*xs, **params)],
    lambda x: [*_sums(x), avals.like(x)],
)


def _pullback(
    operands: Sequence[Array], saved: Any, cotangents: Any, moving: Any, **params: Any
) -> Any:
    if cotangents[0] is None:
        return [None]
    return _gradient(*operands[:-1], operands[-1] * cotangents[0], **params)


_two_pass_jvp = pullback_rule(_sum, _pullback)


def _sum_jvp(operands: Sequence[Array], tangents: Sequence[MaybeArray], **params: Any) -> Any:
    # A float16 gradient would underflow before a loss scale could reach it.
    if operands[0].dtype == np.float16:
        return _two_pass_jvp(operands, tangents, **params)
    loss, kept_weight, gradient = _sum_and_gradient(*operands, **params)
    return [loss, kept_weight], [loss_tangent(loss, [gradient], tangents), None]


_losses.define_jvp([0], pullback_rule(_losses, _pullback))
_sum.define_jvp([0], _sum_jvp)
