"""linear_cross_entropy: the cross entropy of a projection."""

from collections.abc import Hashable
from typing import Any

from jax_ops._core import ArrayLike
from jax_ops._core.promotion import standard_promotion
from jax_ops._loss.cross_entropy import cross_entropy
from jax_ops._loss.driver import Driver
from jax_ops._loss.projection import Projection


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
) -> Any:  # A union would make typed callers test what `return_aux` has settled.
    """`softmax_cross_entropy(hidden @ kernel + bias, labels, ...)`, in far less memory.

    Logits exist for one chunk of rows at a time, and their gradient overwrites them. With a
    `reduction`, the loss and its gradients take three matrix products; without, four.

    Hsu et al. describe such chunks in "Liger Kernel: Efficient Triton Kernels for LLM Training"
    (2024).

    Args:
      hidden: `[..., H]` floats.
      kernel: `[H, K]` floats. The logits have the dtype of `hidden @ kernel`.
      labels: `[...]` integers.
      bias: `[K]` floats.
      chunk_size: the most rows to hold logits for. None chooses from the shapes.
      The other arguments are those of `softmax_cross_entropy`.

    Returns:
      `[...]` losses or a scalar, in float32 (float64 for float64 logits); or `(loss, aux)`.

    >>> hidden, kernel = jnp.ones((6, 8)), jnp.zeros((8, 4))
    >>> loss = jax_ops.linear_cross_entropy(hidden, kernel, [0, 1, 2, 3, 0, 1], reduction="mean")
    >>> print(f"{loss:.4f}")
    1.3863
    """
    source = Projection.checked(hidden, kernel, bias, chunk_size)
    driver = Driver.checked(source, labels, weights, ignore_index, softcap, reduction, axis_name)
    return cross_entropy(driver, None, label_smoothing, prior, class_weights, z_loss, return_aux)
