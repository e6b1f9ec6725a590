"""optax's classification losses on jax_ops' kernels. They do not need optax itself.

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
from jax_ops._ops.sigmoid_focal_loss import focused
from jax_ops._speech.batch import has_bad_label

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
    """`-sum(labels * log_softmax(logits))` over `axis`.

    Args:
      logits: floats.
      labels: one-hot or soft labels that broadcast with `logits`.
      axis: the class axis, several axes that together number the classes, or None for all.
      where: False leaves a class out or, if it lacks the class axes, a whole row.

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
        # optax normalises the logits before they broadcast, so these are no rows for the kernel.
        log_p = jax.nn.log_softmax(x, axis, mask)
        return -times_or_zero(targets.astype(dtype), log_p).sum(axis, where=mask)
    x, targets = _expanded(x, shape), _expanded(targets.astype(dtype), shape)
    if mask is not None:
        x, kept = _masked(x, mask, axes)
        targets = jnp.where(mask, targets, 0) if _varies_by_class(mask, axes) else targets
    x, targets = _classes_last(x, axes), _classes_last(targets, axes)
    return jax_ops.softmax_cross_entropy(x, targets, weights=kept).astype(dtype)


def safe_softmax_cross_entropy(logits: ArrayLike | LazyLogits, labels: ArrayLike) -> Array:
    """`softmax_cross_entropy`, in which a logit of -inf with a label of 0 already adds nothing.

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
    """`-log_softmax(logits)[labels]` along `axis`.

    Args:
      logits: floats, or `LazyLogits`.
      labels: integers, shaped as `logits` without `axis`. A negative one counts from the last
        class, and one outside `[-K, K)` gives NaN.
      axis: the class axis, or several axes whose classes are numbered in row-major order.
      where: False leaves a class out or, if it lacks the class axes, a whole row.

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
    # Below, such logits are only asked for their shape and dtype, and handed on.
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
    if targets.ndim != x.ndim - 1:
        raise ValueError(f"labels must have shape {x.shape[:-1]}, one a row, got {targets.shape}")
    rows = _common_shape(x.shape[:-1], targets.shape)
    x, targets = _expanded(x, rows + x.shape[-1:]), _expanded(checks.saturated(targets), rows)
    targets = jnp.where(targets < 0, targets + jnp.int32(x.shape[-1]), targets)
    shortfall = None
    if mask is not None and _varies_by_class(mask, axes):
        unmasked, mask = (_classes_last(_expanded(y, shape), axes) for y in (unmasked, mask))
        targets, shortfall = _off_masked_classes(unmasked, targets, mask)
    losses = jax_ops.softmax_cross_entropy(x, targets, weights=kept, ignore_index=None)
    return (losses if shortfall is None else losses + shortfall).astype(x.dtype)


def sigmoid_binary_cross_entropy(logits: ArrayLike | LazyLogits, labels: ArrayLike) -> Array:
    """`labels * softplus(-logits) + (1 - labels) * softplus(logits)`.

    Args:
      logits: floats.
      labels: probabilities, integers or booleans that broadcast with `logits`.

    Returns:
      One loss an element, in the logits' dtype.

    >>> from jax_ops.compat.optax import sigmoid_binary_cross_entropy
    >>> print(sigmoid_binary_cross_entropy(jnp.array([0, jnp.inf]), jnp.ones(2)).round(2))
    [0.69 0.  ]
    """
    x, targets = _side_by_side(logits, labels)
    return jax_ops.sigmoid_cross_entropy(x, targets, ignore_index=None).astype(x.dtype)


def sigmoid_focal_loss(
    logits: ArrayLike | LazyLogits,
    labels: ArrayLike,
    *,
    alpha: ArrayLike | None = None,
    gamma: ArrayLike = 2.0,
) -> Array:
    """`(1 - p_t)**gamma * sigmoid_binary_cross_entropy`, weighted by `alpha` or `1 - alpha`.

    Args:
      logits: floats.
      labels: probabilities, integers or booleans that broadcast with `logits`.
      alpha: the positive labels' weight, which may be an array. None weights both kinds by 1.
      gamma: a number that is at least 0. With an array, jax.numpy takes the kernel's place.

    Returns:
      One loss an element, in the logits' dtype.

    >>> from jax_ops.compat.optax import sigmoid_focal_loss
    >>> print(sigmoid_focal_loss(jnp.array([0.0, 100.0]), jnp.ones(2), alpha=0.25).round(3))
    [0.043 0.   ]
    """
    x, targets = _side_by_side(logits, labels)
    wide = avals.arithmetic_type(x.dtype)
    is_plain = isinstance(alpha, float) and 0 <= alpha <= 1 and isinstance(gamma, numbers.Real)
    own = alpha if is_plain else None
    if isinstance(gamma, numbers.Real):
        options: dict = {"alpha": own, "gamma": gamma, "ignore_index": None}
        losses = jax_ops.sigmoid_focal_loss(x, targets, **options)
    else:
        arrays = (y.astype(wide) for y in (x, targets, _on_device("gamma", gamma)))
        losses = masking.elementwise(focused, *arrays)
    if alpha is not None and own is None:
        share, y = _on_device("alpha", alpha).astype(wide), targets.astype(wide)
        losses = masking.elementwise(_balanced, losses, share, y)
    return losses.astype(x.dtype)


def smooth_labels(
    labels: ArrayLike,
    alpha: ArrayLike,
    *,
    axis: int | tuple[int, ...] | None = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`(1 - alpha) * labels + alpha / K`.

    Args:
      labels: one-hot or soft labels, as floats.
      alpha: the share to spread: a scalar, or an array that broadcasts with `labels`.
      axis: the class axis, several axes that together number the classes, or None for all.
      where: the classes that count towards `K`. As in optax, the others get `alpha / K` too.

    Returns:
      The smoothed labels.

    >>> from jax_ops.compat.optax import smooth_labels
    >>> print(smooth_labels(jnp.array([0.0, 1.0]), 0.5))
    [0.25 0.75]
    """
    x = _floating("labels", labels)
    # A Python scalar stays weakly typed, and known.
    share = cast(Array, alpha) if isinstance(alpha, int | float) else checks.real("alpha", alpha)
    if where is None:
        spread = share / max(jnp.size(x, _class_axes(axis, x.ndim)), 1)
    else:
        classes = jnp.sum(_on_device("where", where), axis, keepdims=True)
        spread = jnp.where(classes > 0, share / jnp.maximum(classes, 1), 0)
    x = x.astype(jnp.result_type(x, spread))
    if jnp.ndim(spread) == 0:
        return jax_ops.scale(x, 1 - share, spread)
    # The kernel takes only scalars, and XLA does this in one pass too.
    return (1 - share) * x + spread


def ctc_loss(
    logits: ArrayLike | LazyLogits,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
) -> Array:
    """Connectionist temporal classification, with padding arrays in place of lengths.

    Padded frames may be anywhere, so this copies the logits to bring the real ones to the front.
    `jax_ops.ctc_loss` takes lengths and needs no copy.

    Args:
      logits: `[B, T, K]` floats, not normalised.
      logit_paddings: `[B, T]`, 1 at padded frames and 0 at real ones.
      labels: `[B, L]` integers, padded at the end.
      label_paddings: `[B, L]`, 1 at padded labels and 0 at real ones.
      blank_id: the class that stands for no label.
      log_epsilon: minus the loss of an example that has no possible alignment, or that has the
        blank or no class among its labels. Such an example's gradient is 0.

    Returns:
      `[B]` losses, in JAX's default float type.

    >>> from jax_ops.compat.optax import ctc_loss
    >>> loss = ctc_loss(jnp.zeros((1, 3, 3)), jnp.array([[0, 1, 0]]), jnp.array([[1]]), [[0]])
    >>> print(f"{jnp.exp(-loss[0]):.4f}")  # 3 of the 9 paths over two frames spell the label.
    0.3333
    """
    x, symbols = _floating("logits", logits), checks.integers("labels", labels)
    if x.ndim != 3:
        raise ValueError(f"logits must have shape [B, T, K], got {x.shape}")
    if symbols.ndim != 2:
        raise ValueError(f"labels must have shape [B, L], got {symbols.shape}")
    if not 0 <= checks.static_int("blank_id", blank_id) < x.shape[2]:
        raise ValueError(f"blank_id must be in [0, {x.shape[2]}), got {blank_id}")
    real_frames = _unpadded("logit_paddings", logit_paddings, x.shape[:2])
    real_labels = _unpadded("label_paddings", label_paddings, symbols.shape)
    x = avals.with_auto_axes(lambda xs: jax.vmap(_real_frames_first)(*xs), (x, real_frames), x)
    symbols, counts = checks.saturated(symbols), real_labels.sum(1)
    bad = has_bad_label(symbols, counts, x.shape[2], blank_id)
    counts = jnp.where(bad, 0, counts)
    losses = jax_ops.ctc_loss(x, real_frames.sum(1), symbols, counts, blank=blank_id)
    impossible = 0 - checks.scalar("log_epsilon", log_epsilon).astype(losses.dtype)
    losses = jnp.where(bad | is_plus_infinity(losses), impossible, losses)
    return losses.astype(jnp.result_type(float))


def _is_one_label_for_each_row(
    logits: LazyLogits, labels: Array, axis: int | tuple[int, ...], where: ArrayLike | None
) -> bool:
    """Whether the classes are last and unmasked, and the logits need not broadcast."""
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
    x = _on_device(name, consumers.without_linear_form(value, "this call of compat.optax"))
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a float dtype, got {x.dtype}")
    return x


def _side_by_side(logits: ArrayLike | LazyLogits, labels: ArrayLike) -> tuple[Array, Array]:
    x, targets = _floating("logits", logits), checks.array("labels", labels)
    shape = _common_shape(x.shape, targets.shape)
    return _expanded(x, shape), _expanded(targets, shape)


def _common_shape(of_logits: tuple[int, ...], of_labels: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(of_logits, of_labels)
    except (TypeError, ValueError) as error:
        raise ValueError(f"labels must broadcast with {of_logits}, got {of_labels}") from error


def _expanded(x: checks.Values, shape: tuple[int, ...]) -> checks.Values:
    if x.shape == shape:
        return x
    return jnp.broadcast_to(x, shape) if isinstance(x, Array) else np.broadcast_to(x, shape)


def _class_axes(axis: int | tuple[int, ...] | None, rank: int) -> tuple[int, ...]:
    """`axis` counted from the end, which broadcasting does not change."""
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
    """`where` as booleans of the logits' rank."""
    mask = _on_device("where", where).astype(bool)
    if mask.ndim not in (rank, rank - len(axes)):
        raise ValueError(f"where must have rank {rank} or {rank - len(axes)}, got {mask.shape}")
    return mask if mask.ndim == rank else jnp.expand_dims(mask, axes)


def _varies_by_class(mask: Array, axes: tuple[int, ...]) -> bool:
    return any(mask.shape[i] != 1 for i in axes)


def _masked(logits: Array, mask: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The logits with -inf at masked classes, and which rows have a class left."""
    # Weights of 0 leave whole rows out with no pass over the logits.
    x = jnp.where(mask, logits, -jnp.inf) if _varies_by_class(mask, axes) else logits
    return x, mask.any(axes)


def _balanced(losses: Array, alpha: Array, labels: Array) -> Array:
    return losses * (alpha * labels + (1 - alpha) * (1 - labels))


def _off_masked_classes(logits: Array, labels: Array, mask: Array) -> tuple[Array, Array]:
    """Moves each label of a masked class to the most probable class that counts.

    It also returns what to add to the loss for that. optax leaves a masked class out of the
    normaliser alone, so a padding label there has a finite loss.
    """
    classes = jnp.arange(logits.shape[-1])
    is_masked_label = (classes == labels[..., None]) & ~mask
    wide = logits.astype(avals.arithmetic_type(logits.dtype))
    counted = jnp.where(mask, wide, -np.inf)
    top = counted.argmax(-1).astype(labels.dtype)
    is_top = (classes == top[..., None]) & (counted > -np.inf)
    moves = is_masked_label.any(-1) & is_top.any(-1)
    terms = jnp.where(is_top, wide, jnp.where(is_masked_label, -wide, 0))
    return jnp.where(moves, top, labels), jnp.where(moves, terms.sum(-1), 0)


def _unpadded(name: str, paddings: ArrayLike, shape: tuple[int, ...]) -> Array:
    marks = _on_device(name, paddings)
    if marks.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {marks.shape}")
    return marks == 0


def _real_frames_first(logits: Array, real: Array) -> Array:
    # Declaring a permutation keeps atomics out of the gradient.
    logits, order = avals.indexable((logits, jnp.argsort(~real, stable=True)), 0)
    return avals.indexable(logits.at[order].get(unique_indices=True, mode="promise_in_bounds"), 0)
