"""optax's classification losses on jax_ops' kernels, which work without optax installed.

Every other name of `optax.losses` is optax's own, imported on first use.

Signatures and result dtypes are the originals'. No label is ignored, as optax has no
`ignore_index`: leave rows out with `where`. docs/migration.md lists where results differ.
"""

import importlib
import importlib.util
import numbers
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

import jax_ops
from jax_ops._core import avals, checks
from jax_ops._core.guards import is_plus_infinity, times_or_zero
from jax_ops._lazy import consumers
from jax_ops._lazy.logits import LazyLogits
from jax_ops._loss import masking
from jax_ops._ops.sigmoid_focal_loss import focal_formula
from jax_ops._speech.batch import has_invalid_label

__all__ = [
    "ctc_loss",
    "safe_softmax_cross_entropy",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "smooth_labels",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
]


def __getattr__(name: str) -> Callable[..., Array]:
    # Tools probe modules for names such as __path__, which must not import optax.
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not importlib.util.find_spec("optax"):
        raise AttributeError(f"{__name__} takes {name!r} from optax, which is not installed")
    return getattr(importlib.import_module("optax.losses"), name)


def softmax_cross_entropy(
    logits: ArrayLike | LazyLogits,
    labels: ArrayLike,
    axis: int | tuple[int, ...] | None = -1,
    where: ArrayLike | None = None,
) -> Array:
    """Returns `-sum(labels * log_softmax(logits))` over `axis`.

    Args:
      logits: floats.
      labels: one-hot or soft labels that broadcast with `logits`.
      axis: the class axis, several axes that together number the classes, or None for all.
      where: a mask. False leaves out a class, or a whole row if the mask lacks the class axes.

    Returns:
      The losses, without `axis`, in the dtype of `labels * logits`. A row with no classes gives 0.

    >>> from jax_ops.compat.optax import softmax_cross_entropy
    >>> print(f"{softmax_cross_entropy(jnp.array([-jnp.inf, 0, 0]), jnp.array([0, 1, 0])):.4f}")
    0.6931
    """
    x, targets = _floating("logits", logits), _on_device("labels", labels)
    dtype = jnp.result_type(x, targets)
    axes = _class_axes(axis, x.ndim)
    mask = None if where is None else _mask(where, x.ndim, axes)
    shape, kept = _common_shape(x.shape, targets.shape), None
    if any(x.shape[i] != shape[i] for i in axes) or _class_axes(axis, len(shape)) != axes:
        # optax normalizes the logits before they are broadcast, which the kernel cannot do.
        log_p = jax.nn.log_softmax(x, axis, mask)
        return -times_or_zero(targets.astype(dtype), log_p).sum(axis, where=mask)
    x, targets = _broadcast_to(x, shape), _broadcast_to(targets.astype(dtype), shape)
    if mask is not None:
        x, kept = _masked(x, mask, axes)
        targets = jnp.where(mask, targets, 0) if _varies_by_class(mask, axes) else targets
    x, targets = _classes_last(x, axes), _classes_last(targets, axes)
    return jax_ops.softmax_cross_entropy(x, targets, weights=kept).astype(dtype)


def safe_softmax_cross_entropy(logits: ArrayLike | LazyLogits, labels: ArrayLike) -> Array:
    """Calls `softmax_cross_entropy`, in which a logit of -inf with a label of 0 already adds 0.

    >>> from jax_ops.compat.optax import safe_softmax_cross_entropy as loss
    >>> print(loss(jnp.array([-jnp.inf, 0.0]), jnp.array([0.0, 1.0])))
    0.0
    """
    return softmax_cross_entropy(logits, labels)


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike | LazyLogits,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
) -> Array:
    """Returns `-log_softmax(logits)[labels]` along `axis`.

    Args:
      logits: floats, or `LazyLogits`.
      labels: integers, shaped as `logits` without `axis`. A negative label counts from the last
        class, and a label outside `[-K, K)` gives NaN.
      axis: the class axis, or several axes whose classes are numbered in row-major order.
      where: a mask. False leaves out a class, or a whole row if the mask lacks the class axes.

    Returns:
      The losses, without `axis`, in the logits' dtype. A row with no classes gives 0.

    >>> from jax_ops.compat.optax import softmax_cross_entropy_with_integer_labels as loss
    >>> labels = jnp.array([3, -100])
    >>> print(loss(jnp.zeros((2, 4)), labels, where=labels >= 0).round(2))
    [1.39 0.  ]
    """
    targets = checks.array("labels", labels)
    stays_lazy = isinstance(logits, LazyLogits) and _is_one_label_for_each_row(
        logits, targets, axis, where
    )
    # The code below only reads the shape and dtype of lazy logits, and passes them on.
    x = cast(Array, logits) if stays_lazy else _floating("logits", logits)
    if not jnp.issubdtype(targets.dtype, jnp.integer):
        raise TypeError(f"labels must have an integer dtype, got {targets.dtype}")
    if axis is None:
        raise ValueError("axis must be an integer or a tuple of integers, got None")
    axes, kept, unmasked = _class_axes(axis, x.ndim), None, x
    mask = None if where is None else _mask(where, x.ndim, axes)
    if mask is not None:
        x, kept = _masked(x, mask, axes)
    shape, x = x.shape, _classes_last(x, axes)
    checks.rank("labels", targets, x.ndim - 1, x.ndim - 1, f"{x.shape[:-1]}, one a row")
    rows = _common_shape(x.shape[:-1], targets.shape)
    x = _broadcast_to(x, rows + x.shape[-1:])
    targets = _broadcast_to(checks.saturated(targets), rows)
    targets = jnp.where(targets < 0, targets + jnp.int32(x.shape[-1]), targets)
    correction = None
    if mask is not None and _varies_by_class(mask, axes):
        unmasked, mask = (_classes_last(_broadcast_to(y, shape), axes) for y in (unmasked, mask))
        targets, correction = _redirect_masked_labels(unmasked, targets, mask)
    losses = jax_ops.softmax_cross_entropy(x, targets, weights=kept, ignore_index=None)
    return (losses if correction is None else losses + correction).astype(x.dtype)


def sigmoid_binary_cross_entropy(logits: ArrayLike | LazyLogits, labels: ArrayLike) -> Array:
    """Returns `labels * softplus(-logits) + (1 - labels) * softplus(logits)`.

    Args:
      logits: floats.
      labels: probabilities, integers or booleans that broadcast with `logits`.

    Returns:
      One loss per element, in the logits' dtype.

    >>> from jax_ops.compat.optax import sigmoid_binary_cross_entropy
    >>> print(sigmoid_binary_cross_entropy(jnp.array([0, jnp.inf]), jnp.ones(2)).round(2))
    [0.69 0.  ]
    """
    x, targets = _broadcast_together(logits, labels)
    return jax_ops.sigmoid_cross_entropy(x, targets, ignore_index=None).astype(x.dtype)


def sigmoid_focal_loss(
    logits: ArrayLike | LazyLogits,
    labels: ArrayLike,
    *,
    alpha: ArrayLike | None = None,
    gamma: ArrayLike = 2.0,
) -> Array:
    """Returns `(1 - p_t)**gamma * sigmoid_binary_cross_entropy`, times `alpha` or `1 - alpha`.

    Args:
      logits: floats.
      labels: probabilities, integers or booleans that broadcast with `logits`.
      alpha: the positive labels' weight, which may be an array. None weights both kinds by 1.
      gamma: a number that is at least 0. With an array, jax.numpy takes the kernel's place.

    Returns:
      One loss per element, in the logits' dtype.

    >>> from jax_ops.compat.optax import sigmoid_focal_loss
    >>> print(sigmoid_focal_loss(jnp.array([0.0, 100.0]), jnp.ones(2), alpha=0.25).round(3))
    [0.043 0.   ]
    """
    x, targets = _broadcast_together(logits, labels)
    dtype = avals.arithmetic_type(x.dtype)
    kernel_takes_alpha = (
        isinstance(alpha, float) and 0 <= alpha <= 1 and isinstance(gamma, numbers.Real)
    )
    kernel_alpha = alpha if kernel_takes_alpha else None
    if isinstance(gamma, numbers.Real):
        options: dict = {"alpha": kernel_alpha, "gamma": gamma, "ignore_index": None}
        losses = jax_ops.sigmoid_focal_loss(x, targets, **options)
    else:
        arrays = (y.astype(dtype) for y in (x, targets, _on_device("gamma", gamma)))
        losses = masking.elementwise(focal_formula, *arrays)
    if alpha is not None and kernel_alpha is None:
        positive_weight, y = _on_device("alpha", alpha).astype(dtype), targets.astype(dtype)
        losses = masking.elementwise(_alpha_weighted, losses, positive_weight, y)
    return losses.astype(x.dtype)


def smooth_labels(
    labels: ArrayLike,
    alpha: ArrayLike,
    *,
    axis: int | tuple[int, ...] | None = -1,
    where: ArrayLike | None = None,
) -> Array:
    """Returns `(1 - alpha) * labels + alpha / K`.

    Args:
      labels: one-hot or soft labels, as floats.
      alpha: the probability mass to spread: a scalar, or an array that broadcasts with `labels`.
      axis: the class axis, several axes that together number the classes, or None for all.
      where: the classes that count towards `K`. As in optax, the others get `alpha / K` too.

    Returns:
      The smoothed labels.

    >>> from jax_ops.compat.optax import smooth_labels
    >>> print(smooth_labels(jnp.array([0.0, 1.0]), 0.5))
    [0.25 0.75]
    """
    x = _floating("labels", labels)
    # A Python scalar stays weakly typed, and known while tracing.
    smoothing = (
        cast(Array, alpha) if isinstance(alpha, int | float) else checks.real("alpha", alpha)
    )
    if where is None:
        per_class = smoothing / max(jnp.size(x, _class_axes(axis, x.ndim)), 1)
    else:
        classes = jnp.sum(_on_device("where", where), axis, keepdims=True)
        per_class = jnp.where(classes > 0, smoothing / jnp.maximum(classes, 1), 0)
    x = x.astype(jnp.result_type(x, per_class))
    if jnp.ndim(per_class) == 0:
        return jax_ops.scale(x, 1 - smoothing, per_class)
    # The kernel takes only scalars, and XLA does this in one pass too.
    return (1 - smoothing) * x + per_class


def ctc_loss(
    logits: ArrayLike | LazyLogits,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
) -> Array:
    """Computes the CTC loss, with padding arrays in place of lengths.

    Padded frames may be anywhere, so this copies the logits to bring the real ones to the front.
    `jax_ops.ctc_loss` takes lengths and needs no copy.

    Args:
      logits: `[B, T, K]` floats, not normalized.
      logit_paddings: `[B, T]`, 1 at padded frames and 0 at real ones.
      labels: `[B, L]` integers, padded at the end.
      label_paddings: `[B, L]`, 1 at padded labels and 0 at real ones.
      blank_id: the class that stands for no label.
      log_epsilon: minus the loss of an example that has no possible alignment, or that has the
        blank or an out-of-range id among its labels. Such an example's gradient is 0.

    Returns:
      `[B]` losses, in JAX's default float type.

    >>> from jax_ops.compat.optax import ctc_loss
    >>> loss = ctc_loss(jnp.zeros((1, 3, 3)), jnp.array([[0, 1, 0]]), jnp.array([[1]]), [[0]])
    >>> print(f"{jnp.exp(-loss[0]):.4f}")  # 3 of the 9 paths over two frames spell the label.
    0.3333
    """
    x, ids = _floating("logits", logits), checks.integers("labels", labels)
    checks.rank("logits", x, 3, 3, "[B, T, K]")
    checks.rank("labels", ids, 2, 2, "[B, L]")
    if not 0 <= checks.static_int("blank_id", blank_id) < x.shape[2]:
        raise ValueError(f"blank_id must be in [0, {x.shape[2]}), got {blank_id}")
    real_frames = _unpadded("logit_paddings", logit_paddings, x.shape[:2])
    real_labels = _unpadded("label_paddings", label_paddings, ids.shape)
    x = avals.with_auto_axes(lambda xs: jax.vmap(_real_frames_first)(*xs), (x, real_frames), x)
    ids, counts = checks.saturated(ids), real_labels.sum(1)
    invalid = has_invalid_label(ids, counts, x.shape[2], blank_id)
    counts = jnp.where(invalid, 0, counts)
    losses = jax_ops.ctc_loss(x, real_frames.sum(1), ids, counts, blank=blank_id)
    impossible = 0 - checks.scalar("log_epsilon", log_epsilon).astype(losses.dtype)
    losses = jnp.where(invalid | is_plus_infinity(losses), impossible, losses)
    return losses.astype(jnp.result_type(float))


def _is_one_label_for_each_row(
    logits: LazyLogits, labels: Array, axis: int | tuple[int, ...], where: ArrayLike | None
) -> bool:
    """Returns whether the classes are last and unmasked, and the logits need no broadcast."""
    if (axes := _class_axes(axis, logits.ndim)) != (-1,):
        return False
    if where is not None and _varies_by_class(_mask(where, logits.ndim, axes), axes):
        return False
    return _common_shape(logits.shape[:-1], labels.shape) == logits.shape[:-1]


def _on_device(name: str, value: object) -> Array:
    x = checks.array(name, value)
    # A Python scalar stays weakly typed.
    return jnp.asarray(value) if isinstance(value, int | float) else checks.on_device(x)


def _floating(name: str, value: ArrayLike | LazyLogits) -> Array:
    x = _on_device(
        name, consumers.materialized(value, "this call of compat.optax has no linear form")
    )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a float dtype, got {x.dtype}")
    return x


def _broadcast_together(logits: ArrayLike | LazyLogits, labels: ArrayLike) -> tuple[Array, Array]:
    x, targets = _floating("logits", logits), checks.array("labels", labels)
    shape = _common_shape(x.shape, targets.shape)
    return _broadcast_to(x, shape), _broadcast_to(targets, shape)


def _common_shape(of_logits: tuple[int, ...], of_labels: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(of_logits, of_labels)
    except (TypeError, ValueError) as error:
        raise ValueError(f"labels must broadcast with {of_logits}, got {of_labels}") from error


def _broadcast_to(x: checks.Values, shape: tuple[int, ...]) -> checks.Values:
    if x.shape == shape:
        return x
    return jnp.broadcast_to(x, shape) if isinstance(x, Array) else np.broadcast_to(x, shape)


def _class_axes(axis: int | tuple[int, ...] | None, rank: int) -> tuple[int, ...]:
    """Returns `axis` as negative indices, which stay valid when the logits are broadcast."""
    try:
        axes = range(rank) if axis is None else normalize_axis_tuple(axis, rank, "axis")
    except TypeError as error:
        raise TypeError(f"axis must be an integer or a tuple of integers, got {axis!r}") from error
    return tuple(i - rank for i in axes)


def _classes_last(x: Array, axes: tuple[int, ...]) -> Array:
    if axes == (-1,):
        return x
    first = x.ndim - len(axes)
    return jax.lax.collapse(jnp.moveaxis(x, axes, range(first, x.ndim)), first)


def _mask(where: ArrayLike, rank: int, axes: tuple[int, ...]) -> Array:
    """Returns `where` as booleans of the logits' rank."""
    mask = _on_device("where", where).astype(bool)
    if mask.ndim not in (rank, rank - len(axes)):
        raise ValueError(f"where must have rank {rank} or {rank - len(axes)}, got {mask.shape}")
    return mask if mask.ndim == rank else jnp.expand_dims(mask, axes)


def _varies_by_class(mask: Array, axes: tuple[int, ...]) -> bool:
    return any(mask.shape[i] != 1 for i in axes)


def _masked(logits: Array, mask: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns the logits with -inf at masked classes, and the mask of rows with a class left."""
    # Weights of 0 leave whole rows out with no pass over the logits.
    x = jnp.where(mask, logits, -jnp.inf) if _varies_by_class(mask, axes) else logits
    return x, mask.any(axes)


def _alpha_weighted(losses: Array, alpha: Array, labels: Array) -> Array:
    return losses * (alpha * labels + (1 - alpha) * (1 - labels))


def _redirect_masked_labels(logits: Array, labels: Array, mask: Array) -> tuple[Array, Array]:
    """Replaces each label of a masked class by the most probable unmasked class.

    Returns the new labels, and the correction to add to their losses. optax leaves a masked class
    out of the normalizer only, so a padding label at such a class has a finite loss.
    """
    classes = jnp.arange(logits.shape[-1])
    is_masked_label = (classes == labels[..., None]) & ~mask
    x = logits.astype(avals.arithmetic_type(logits.dtype))
    unmasked = jnp.where(mask, x, -np.inf)
    argmax = unmasked.argmax(-1).astype(labels.dtype)
    is_max = (classes == argmax[..., None]) & (unmasked > -np.inf)
    is_redirected = is_masked_label.any(-1) & is_max.any(-1)
    terms = jnp.where(is_max, x, jnp.where(is_masked_label, -x, 0))
    return jnp.where(is_redirected, argmax, labels), jnp.where(is_redirected, terms.sum(-1), 0)


def _unpadded(name: str, paddings: ArrayLike, shape: tuple[int, ...]) -> Array:
    marks = _on_device(name, paddings)
    if marks.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {marks.shape}")
    return marks == 0


def _real_frames_first(logits: Array, real: Array) -> Array:
    # Declaring a permutation keeps atomics out of the gradient.
    logits, order = avals.safe_to_gather((logits, jnp.argsort(~real, stable=True)), 0)
    return avals.safe_to_gather(
        logits.at[order].get(unique_indices=True, mode="promise_in_bounds"), 0
    )
