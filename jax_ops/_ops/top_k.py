"""top_k: the k largest logits of each row, without sorting the row."""

import functools
from collections.abc import Hashable
from typing import Any, cast

import jax
from jax import Array

from jax_ops._core import checks, standard_promotion
from jax_ops._lazy import consumers
from jax_ops._lazy.consumers import LogitsLike
from jax_ops._lazy.logits import LazyLogits
from jax_ops._linear.head import Head
from jax_ops._loss.logits import Logits
from jax_ops._loss.scores import Scoring
from jax_ops._sampling import chunks, selection
from jax_ops._sampling.classes import Classes


@standard_promotion
def top_k(
    logits: LogitsLike,
    k: int,
    *,
    num_classes: int | None = None,
    axis_name: Hashable | None = None,
) -> tuple[Array, Array]:
    """Returns the k largest logits of each row and their classes, as `jax.lax.top_k` does.

    The values descend, and of two equal values the lower class comes first. NaN counts as larger
    than inf, and 0.0 as larger than -0.0. For a k that is small beside K, a row is read about once.

    Args:
      logits: `[..., K]` floats. Of `LazyLogits`, one chunk of rows is in memory at a time.
      k: a Python integer from 0 to the number of classes.
      num_classes: the columns from this one on are padding, and are not read.
      axis_name: inside `shard_map`, the mesh axis that splits the classes. The ids and
        `num_classes` then count all shards' columns, and each device gathers every shard's top k.

    Returns:
      `[..., k]` values and their int32 ids. The values are differentiable. They have the dtype of
      the logits, but at least float32 for `LazyLogits`.

    >>> print(*jax_ops.top_k([0.5, 2.0, -1.0, 2.0], 3))
    [2.  2.  0.5] [1 3 0]
    """
    x = consumers.checked("logits", logits)
    source, softcap, count, scale = consumers.resolved(
        x, None, num_classes, allows_padding=axis_name is None
    )
    columns = source.logits_type()[1]
    total = columns * checks.axis_size(axis_name)
    scoring = Scoring.checked(softcap, 1.0, count, source.rows, total)
    k, classes = (
        _checked_k(k, scoring.classes or total),
        Classes.of(scoring.classes, columns, axis_name),
    )
    if isinstance(source, Head):
        return _of_head(source, classes, scoring.replace(inverse_temperature=scale), k, axis_name)
    local = selection.TopK(
        cast(Logits, source).logits, classes, _local(k, columns, axis_name)
    ).bind()
    values, ids = selection.across_shards(local, k, axis_name)
    return values.astype(source.rows.dtype) if isinstance(x, LazyLogits) else values, ids


def _checked_k(value: Any, classes: int) -> int:
    k: Any = value if jax.export.is_symbolic_dim(value) else checks.static_int("k", value)
    if not 0 <= k <= classes:
        raise ValueError(f"k must be from 0 to the number of classes, {classes}, got {k}")
    return k


def _local(k: int, columns: int, axis_name: Hashable | None) -> int:
    return k if axis_name is None else min(k, columns)


@functools.partial(jax.jit, static_argnames=("k", "axis_name"), inline=True)
def _of_head(
    head: Head, classes: Classes, scoring: Scoring, k: int, axis_name: Hashable | None
) -> tuple[Array, Array]:
    """A model's soft cap and its last factor keep the order, so they apply to the top k alone."""
    local_k = _local(k, head.classes, axis_name)
    local = chunks.TopKOfHead(*chunks.prepared(head, classes, axis_name is None), local_k).bind()
    values, ids = selection.across_shards(local, k, axis_name)
    return scoring.over_temperature(scoring.replace(classes=None).scores(values)[0]), ids
