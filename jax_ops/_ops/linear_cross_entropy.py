"""linear_cross_entropy: the cross entropy of a projection."""

from collections.abc import Hashable, Sequence
from typing import Any

from jax.typing import DTypeLike

from jax_ops._core import ArrayLike, standard_promotion
from jax_ops._linear.projection import Projection
from jax_ops._loss.driver import Driver
from jax_ops._row_losses.cross_entropy import cross_entropy


@standard_promotion
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    chunk_size: int | None = None,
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
    temperature: ArrayLike = 1.0,
    num_classes: int | None = None,
    transpose_kernel: bool = False,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    vocabulary_axes: str | Sequence[str] | None = None,
) -> Any:  # A union type would force typed callers to test what `return_aux` has already decided.
    """Computes `softmax_cross_entropy(hidden @ kernel + bias, labels, ...)` in far less memory.

    The logits are not rounded to 16 bits, and exist for one chunk of rows at a time. Rows that are
    ignored or have weight 0 are skipped. With a `reduction`, the loss and its gradients take three
    matmuls. Without one they take four, unless the logits of all rows are small enough to hold at
    once.

    Hsu et al. describe such chunks in "Liger Kernel: Efficient Triton Kernels for LLM Training"
    (2024).

    Args:
      hidden: `[..., H]` floats.
      kernel: `[H, K]` floats.
      labels: `[...]` integers.
      bias: `[K]` floats.
      chunk_size: the most rows to hold logits for, on all devices together. None chooses from the
        shapes.
      transpose_kernel: whether `kernel` is `[K, H]`, as a tied embedding table is.
      compute_dtype: the dtype that `hidden` and `kernel` are cast to for the matmuls. None promotes
        them. Gradients keep each argument's own dtype.
      logits_dtype: the dtype that the logits are rounded to. None means float32, or float64 for
        float64 inputs.
      vocabulary_axes: on an Auto mesh, the axes that split the classes, or `()`. The other axes
        split the rows. None means `()` if only one axis is longer than 1. With more such axes, None
        splits either the rows or the classes over all of them, whichever moves fewer bytes.
      The other arguments are those of `softmax_cross_entropy`.

    Returns:
      `[...]` losses or a scalar, in float32 (float64 for float64 logits); or `(loss, aux)`.

    >>> hidden, kernel = jnp.ones((6, 8)), jnp.zeros((8, 4))
    >>> loss = jax_ops.linear_cross_entropy(hidden, kernel, [0, 1, 2, 3, 0, 1], reduction="mean")
    >>> print(f"{loss:.4f}")
    1.3863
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
        labels,
        weights,
        ignore_index,
        softcap,
        reduction,
        axis_name,
        temperature=temperature,
        num_classes=num_classes,
    )
    return cross_entropy(driver, None, label_smoothing, prior, class_weights, z_loss, return_aux)
