"""Arithmetic that keeps NaN out of masked values and their derivatives, and marks invalid ones."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_ops._core.promotion import standard_promotion


def masked_by(weight: Array, x: Array) -> Array:
    """Replaces inf and NaN in `x` by 0 where `weight` is 0.

    Finite values stay, because they are the derivative with respect to the weight.
    """
    return jnp.where((weight == 0) & ~jnp.isfinite(x), 0, x)


def times_or_zero(a: Array, b: Array) -> Array:
    """Returns `a * b`, but 0 where `a` is 0, even if `b` is infinite or NaN."""
    return a * masked_by(a, b)


def times_finite_grad(a: Array, b: Array) -> Array:
    """Returns `a * b`, with no derivative for `a` where `b` is not finite.

    Otherwise the zero cotangent of a masked row would make the gradient of `a` NaN.
    """
    is_finite = jnp.isfinite(b)
    return jnp.where(is_finite, a * jnp.where(is_finite, b, 0), lax.stop_gradient(a) * b)


def clamp_negative(x: Array) -> Array:
    """Clamps at 0 a value that only rounding can make negative, and leaves its derivative alone."""
    return x - lax.stop_gradient(jnp.minimum(x, 0))


def clamp_to_finite(maximum: Array) -> Array:
    """Clamps a row's maximum to the finite range, and stops its gradient.

    Subtracting the result from a score of -inf gives -inf and not NaN, even if the whole row is
    -inf.
    """
    limit = jnp.finfo(maximum.dtype).max
    return lax.stop_gradient(maximum).clip(-limit, limit)


@jax.custom_jvp
def ratio_or_zero(a: Array, b: Array) -> Array:
    """Returns `a / b`, or 0 with gradient 0 where `b` is 0. A `b` that has overflowed gives NaN."""
    return jnp.where(
        b == 0, 0, a / jnp.where(b == 0, 1, b + nan_unless(jnp.isfinite(b), 0, b.dtype))
    )


@ratio_or_zero.defjvp
@standard_promotion
def _ratio_or_zero_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    # JAX's rule squares b, which overflows or underflows long before the derivative does.
    ratio = ratio_or_zero(*primals)
    b = primals[1]
    return ratio, jnp.where(
        b == 0, 0, (tangents[0] - ratio * tangents[1]) / jnp.where(b == 0, 1, b)
    )


def mean_divisor(total: Array, has_weight: Array) -> Array:
    """Returns the weights' `total`, or NaN where weights that are not all 0 cancel."""
    return total + nan_unless((total != 0) | ~has_weight, 0, total.dtype)


# The functions below put no NaN or infinite constant in the program, because such a constant would
# set off jax.debug_nans or jax.debug_infs.


def nan_unless(is_valid: Array, value: float, dtype: DTypeLike) -> Array:
    """Returns `value` where `is_valid`, and NaN elsewhere."""
    return select_constant(is_valid, value, np.nan, dtype)


def select_constant(condition: Array, if_true: float, if_false: float, dtype: DTypeLike) -> Array:
    """Selects between two constants by their bit patterns, so that they may be NaN or infinite."""
    bits = np.array([if_true, if_false], dtype).view(f"u{np.dtype(dtype).itemsize}")
    return lax.bitcast_convert_type(jnp.where(condition, bits[0], bits[1]), dtype)


def is_plus_infinity(x: Array) -> Array:
    return x > jnp.finfo(x.dtype).max


def is_minus_infinity(x: Array) -> Array:
    return x < jnp.finfo(x.dtype).min
