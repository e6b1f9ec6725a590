"""Arithmetic that keeps NaN out of masked values and their derivatives, and puts it in bad ones."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_ops._core.promotion import standard_promotion


def masked_by(weight: Array, x: Array) -> Array:
    """`x`, with 0 for an inf or NaN whose weight is 0. Finite values stay, for d/dweight."""
    return jnp.where((weight == 0) & ~jnp.isfinite(x), 0, x)


def times_or_zero(a: Array, b: Array) -> Array:
    """`a * b`, where an `a` of 0 wins over an infinite or NaN `b`."""
    return a * masked_by(a, b)


def times(a: Array, b: Array) -> Array:
    """`a * b`. Where `b` is not finite `a` counts as a constant, lest a masked row give it NaN."""
    usable = jnp.isfinite(b)
    return jnp.where(usable, a * jnp.where(usable, b, 0), lax.stop_gradient(a) * b)


def not_negative(x: Array) -> Array:
    """For what only rounding can take below 0. The derivative stays that of `x`."""
    return x - lax.stop_gradient(jnp.minimum(x, 0))


def finite(maximum: Array) -> Array:
    """A constant to take from a row's scores, such that those of -inf add 0 and not NaN."""
    limit = jnp.finfo(maximum.dtype).max
    return lax.stop_gradient(maximum).clip(-limit, limit)


@jax.custom_jvp
def ratio_or_zero(a: Array, b: Array) -> Array:
    """`a / b`, or 0 with gradient 0 where `b` is 0. A `b` that has overflowed gives NaN."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b + or_nan(jnp.isfinite(b), 0, b.dtype)))


@ratio_or_zero.defjvp
@standard_promotion
def _ratio_or_zero_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    # JAX's rule squares b, which leaves the range long before the derivative does.
    ratio = ratio_or_zero(*primals)
    b = primals[1]
    return ratio, jnp.where(
        b == 0, 0, (tangents[0] - ratio * tangents[1]) / jnp.where(b == 0, 1, b)
    )


def mean_divisor(total: Array, has_weight: Array) -> Array:
    """The weights' `total`, or NaN where weights that are not all 0 cancel."""
    return total + or_nan((total != 0) | ~has_weight, 0, total.dtype)


# These hold no NaN or infinite constant, which would set off jax.debug_nans or jax.debug_infs.


def or_nan(good: Array, value: float, dtype: DTypeLike) -> Array:
    """`value` where `good`, and NaN elsewhere."""
    return either(good, value, np.nan, dtype)


def either(condition: Array, yes: float, no: float, dtype: DTypeLike) -> Array:
    bits = np.array([yes, no], dtype).view(f"u{np.dtype(dtype).itemsize}")
    return lax.bitcast_convert_type(jnp.where(condition, bits[0], bits[1]), dtype)


def is_plus_infinity(x: Array) -> Array:
    return x > jnp.finfo(x.dtype).max


def is_minus_infinity(x: Array) -> Array:
    return x < jnp.finfo(x.dtype).min
