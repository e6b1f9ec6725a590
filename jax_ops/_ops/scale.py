"""scale: `scale * x + bias`."""

from jax import Array

from jax_ops._affine import Scale, coefficient
from jax_ops._core import ArrayLike, checks, standard_promotion


@standard_promotion
def scale(
    x: ArrayLike, scale: ArrayLike = 1.0, bias: ArrayLike = 0.0, *, bias_after_scale: bool = True
) -> Array:
    """Returns `scale * x + bias`, or `scale * (x + bias)`.

    Args:
      x: a float or integer array of any shape. Integers are exact, and wrap on overflow.
      scale: a scalar, which may be traced. For integer `x` it must be a whole number.
      bias: a scalar, with the same rules as `scale`.
      bias_after_scale: whether to add the bias last.

    Returns:
      An array with the shape and dtype of `x`.

    >>> print(jax_ops.scale(jnp.array([1.0, 2.0]), 3.0, 1.0))
    [4. 7.]
    """
    x = checks.on_device(checks.real("x", x))
    if x.dtype == bool:
        raise TypeError("x must be a float or integer array, got dtype bool")
    bias_first = not checks.flag("bias_after_scale", bias_after_scale)
    factor, bias = coefficient("scale", scale, x.dtype), coefficient("bias", bias, x.dtype)
    return Scale(x, factor, bias, bias_first).bind()
