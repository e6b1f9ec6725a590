"""log_probs and linear_log_probs: the log-softmax at chosen classes, and the entropy."""

from collections.abc import Hashable, Sequence
from typing import Any

from jax.typing import DTypeLike

from jax_ops._core import ArrayLike, standard_promotion
from jax_ops._lazy import consumers
from jax_ops._lazy.consumers import LogitsLike
from jax_ops._linear.projection import Projection
from jax_ops._loss.driver import NO_LABELS, Driver
from jax_ops._row_losses.log_probs import log_probs_of


@standard_promotion
def log_probs(
    logits: LogitsLike,
    ids: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    num_classes: int | None = None,
    ignore_index: int | None = -100,
    return_entropy: bool = False,
    axis_name: Hashable | None = None,
    # A union type would force typed callers to test what `return_entropy` has already decided.
) -> Any:
    """Returns `log_softmax(x)` at `ids`, for `x = softcap * tanh(logits / softcap) / temperature`.

    The value takes one pass over the logits and the gradient one more, with or without the entropy.

    These are the terms of policy losses such as those of Rafailov et al., "Direct Preference
    Optimization" (2023), and Shao et al., "DeepSeekMath" (2024).

    Args:
      logits: `[..., K]` floats. `LazyLogits` run as `linear_log_probs`.
      ids: `[...]` integers, or `[..., n]` for several per row, which may repeat. An id outside
        `[0, K)` gives NaN, and an id whose logit is -inf gives -inf.
      mask: booleans that broadcast to `[...]`. A row that is False is not read, and gives 0.
      temperature: positive numbers that broadcast to `[...]`. They may be traced.
      softcap: the soft cap of the logits. None leaves them as they are.
      num_classes: the columns from this one on are padding, and are not read.
      ignore_index: an id that gives 0. A row with no other id is masked. None ignores nothing.
      return_entropy: whether to return the `[...]` entropy of `softmax(x)` too, in nats.
      axis_name: inside `shard_map`, the mesh axis that splits the classes. `ids` and `num_classes`
        then count all shards' columns.

    Returns:
      An array with the shape of `ids`, in float32 (float64 for float64 logits), or a pair of that
      array and the entropy. Both are differentiable.

    >>> found, entropy = jax_ops.log_probs([0.0, 0.0, -jnp.inf], [1, 2], return_entropy=True)
    >>> print(found.round(3), entropy.round(3))
    [-0.693   -inf] 0.693
    """
    x = consumers.checked("logits", logits)
    resolved = consumers.resolved(x, softcap, num_classes, allows_padding=axis_name is None)
    driver = Driver.checked(
        resolved.source,
        NO_LABELS,
        None,
        ignore_index,
        resolved.softcap,
        "none",
        axis_name,
        temperature=temperature,
        num_classes=resolved.num_classes,
        logits_scale=resolved.logits_scale,
    )
    return log_probs_of(driver, ids, mask, return_entropy)


@standard_promotion
def linear_log_probs(
    hidden: ArrayLike,
    kernel: ArrayLike,
    ids: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    num_classes: int | None = None,
    ignore_index: int | None = -100,
    return_entropy: bool = False,
    axis_name: Hashable | None = None,
    bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    transpose_kernel: bool = False,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    vocabulary_axes: str | Sequence[str] | None = None,
) -> Any:
    """Computes `log_probs(hidden @ kernel + bias, ids, ...)` in far less memory.

    The logits are not rounded to 16 bits, and masked rows are skipped. The value takes one matmul.
    With the gradients it takes three if all rows fit in 4 GiB per device, and otherwise four.

    Args:
      hidden: `[..., H]` floats.
      kernel: `[H, K]` floats.
      The arguments from `bias` on are those of `linear_cross_entropy`, and the others those of
      `log_probs`.

    >>> hidden, table = jnp.ones((2, 8)), jnp.zeros((4, 8))
    >>> found = jax_ops.linear_log_probs(
    ...     hidden, table, [0, 3], mask=[True, False], transpose_kernel=True
    ... )
    >>> print(found.round(3))
    [-1.386  0.   ]
    """
    source = Projection.checked(
        hidden,
        kernel,
        bias,
        chunk_size,
        transpose_kernel=transpose_kernel,
        compute_dtype=compute_dtype,
        logits_dtype=logits_dtype,
        vocabulary_axes=vocabulary_axes,
    )
    driver = Driver.checked(
        source,
        NO_LABELS,
        None,
        ignore_index,
        softcap,
        "none",
        axis_name,
        temperature=temperature,
        num_classes=num_classes,
    )
    return log_probs_of(driver, ids, mask, return_entropy)
