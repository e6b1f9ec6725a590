"""label_smooth: the scale kernel, with a bias for each class."""

import jax.numpy as jnp
from jax import Array

from jax_ops._affine import Scale
from jax_ops._core import ArrayLike, avals, checks, standard_promotion


@standard_promotion
def label_smooth(
    labels: ArrayLike, epsilon: ArrayLike = 0.1, *, prior: ArrayLike | None = None
) -> Array:
    """Returns `(1 - epsilon) * labels + epsilon * prior`.

    The losses' `label_smoothing` option does the same without building this array.

    Label smoothing is from Szegedy et al., "Rethinking the Inception Architecture for Computer
    Vision" (2016).

    Args:
      labels: `[..., K]` one-hot or soft labels.
      epsilon: a scalar in [0, 1], which may be traced.
      prior: the `[K]` or `[1, K]` distribution to smooth towards. The default is uniform, `1 / K`.

    Returns:
      An array with the shape of `labels`, and its dtype (float32 for integers and booleans).

    >>> print(jax_ops.label_smooth(jnp.array([0.0, 1.0]), 0.5))
    [0.25 0.75]
    """
    labels = checks.real("labels", labels)
    checks.rank("labels", labels, 1, None, "[..., K]")
    x = checks.on_device(labels if checks.is_float(labels.dtype) else labels.astype(jnp.float32))
    dtype, classes = avals.arithmetic_type(x.dtype), x.shape[-1]
    smoothing = checks.fraction("epsilon", epsilon, dtype)
    if prior is None:
        bias = smoothing / dtype.type(max(classes, 1))
    else:
        bias = smoothing * checks.per_class("prior", prior, classes).astype(dtype)
    return Scale(x, dtype.type(1) - smoothing, bias).bind()
