"""softmax_cross_entropy, and the single pass that gives its total and gradient together."""

from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ops._core import avals, checks
from jax_ops._core.checks import ArrayLike
from jax_ops._core.launch import Launch, or_large
from jax_ops._core.primitive import Operator
from jax_ops._core.promotion import standard_promotion
from jax_ops._ops import softmax_loss
from jax_ops._ops import softmax_statistics as rows


@standard_promotion
def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    label_smoothing: ArrayLike = 0.0,
    prior: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    z_loss: float = 0.0,
    softcap: float | None = None,
    reduction: str = "none",
    return_aux: bool = False,
    axis_name: Hashable | None = None,
) -> Any:
    """Cross entropy from logits, for integer or soft labels.

    With `x = softcap * tanh(logits / softcap)` and `q = label_smooth(target, label_smoothing)`, a
    row's loss is `weights * (-sum(class_weights * q * log_softmax(x)) + z_loss * logsumexp(x)**2)`.
    Classes masked with -inf are fine, unless `q` has mass there, which gives +inf.

    Pass `weights` and `reduction` rather than applying them yourself: then the loss and its
    gradient take one pass over the logits.

    Args:
      logits: `[..., K]` floats.
      labels: `[...]` integers, or `[..., K]` floats. An integer outside `[0, K)` makes its row NaN.
      label_smoothing: a scalar in [0, 1], which may be traced.
      prior: `[K]`, the distribution to smooth towards. The default is uniform.
      class_weights: `[K]`.
      weights: broadcasts to `[...]`.
      ignore_index: an integer label that gives loss 0 and gradient 0. None ignores nothing.
      z_loss: the weight of `logsumexp(x)**2`.
      softcap: bounds the logits. None leaves them as they are.
      reduction: `"none"`, `"sum"`, or `"mean"`. The mean divides by the kept rows' total of
        `weights`, times `class_weights[label]` for integer labels.
      return_aux: whether to return a `SoftmaxAux` too.
      axis_name: inside `shard_map`, the mesh axis that splits the classes. Integer labels and the
        prediction are then global, and every array with a class axis is this shard's slice.

    Returns:
      `[...]` losses or a scalar, in float32 (float64 for float64 logits); or `(loss, aux)`.

    >>> logits = jnp.array([[-jnp.inf, 0.0, 0.0], [0.0, 200.0, 0.0]])
    >>> print(jax_ops.softmax_cross_entropy(logits, [1, 0]).round(2))
    [  0.69 200.  ]
    """
    x = checks.floating("logits", logits)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"logits must have shape [..., K], K > 0, got {x.shape}")
    checks.short_enough("logits", x, -1, "classes")
    given = checks.real("labels", labels)
    if isinstance(labels, list | tuple) and given.size == 0 and given.ndim < x.ndim:
        given = given.astype(int)  # An empty list has no dtype of its own.
    targets, options = softmax_loss.checked(
        x.shape,
        x.dtype,
        given,
        label_smoothing=label_smoothing,
        prior=prior,
        class_weights=class_weights,
        weights=weights,
        ignore_index=ignore_index,
        z_loss=z_loss,
        softcap=softcap,
        reduction=reduction,
        return_aux=return_aux,
        axis_name=axis_name,
    )
    return softmax_loss.loss(_HEAD, [x], targets, options)


def _formula(
    *operands: Array, z_loss: float, moving: Any, in_place: bool = False, **params: Any
) -> Any:
    *inputs, weights = operands
    stats = rows.statistics(*inputs, **params)
    cotangents = softmax_loss.total_cotangents(stats, inputs[1], weights, z_loss)
    by_row = rows.gradient_operands(stats, cotangents)
    return *stats, *rows.gradient(*inputs, *by_row, softcap=params["softcap"], in_place=in_place)


def _kernel(
    launch: Launch, *operands: Array, moving: Any, in_place: bool = False, **params: Any
) -> Any:
    logits, label, *others, weights = operands
    grid = launch.grid()
    few_wide_rows = or_large(grid.piece_size(avals.ROWS)) < 64 and or_large(grid.shape[-1]) > 65536
    if grid.pieces[-1] > 1 or few_wide_rows:
        return None
    if not params["find_argmax"]:
        label = jnp.where(weights == 0, rows.SKIP_ROW, label)
    *stats, gradient = rows.call(
        grid,
        "softmax_statistics_and_gradient",
        [logits, label, *others, weights],
        [*rows.result_types(grid, weights.dtype, 1), (grid.shape, logits.dtype)],
        rest=True,
        in_place={0: 5} if in_place else None,
        **params,
    )
    return *rows.with_loss(*(x[..., 0] for x in stats)), gradient


single_pass = Operator(
    "softmax_statistics_and_gradient",
    _formula,
    lambda x, *others, **_: [*rows.row_results(x, others[-1].dtype), avals.like(x)],
    _kernel,
)
_HEAD = softmax_loss.Head("softmax", 1, rows.statistics, single_pass)
