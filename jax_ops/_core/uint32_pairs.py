"""64-bit arithmetic on pairs of uint32, since JAX has no 64-bit integers by default."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _split(value: int) -> tuple[np.uint32, np.uint32] | tuple[Array, Array]:
    if isinstance(value, int):
        return np.uint32(value % 2**32), np.uint32(value // 2**32 % 2**32)
    # The value is a symbolic size, which has 64 bits only with jax_enable_x64.
    size = jnp.asarray(value)
    return size.astype(np.uint32), (size >> 16 >> 16).astype(np.uint32)


def multiply_wide(x: Array, factor: int) -> tuple[Array, Array]:
    """Returns the low and high words of `x * factor`, modulo 2^64."""
    low_word, high_word = _split(factor)
    x_low, x_high = x & 0xFFFF, x >> 16
    f_low, f_high = low_word & 0xFFFF, low_word >> 16
    middle = x_high * f_low + (x_low * f_low >> 16)
    other_middle = x_low * f_high + (middle & 0xFFFF)
    return x * low_word, x_high * f_high + (middle >> 16) + (other_middle >> 16) + x * high_word


def strided_index(shape: Sequence[int], strides: Sequence[int]) -> tuple[Array, Array]:
    """Returns the low and high words of `sum(index * strides)`, for every index in `shape`."""
    low = high = jnp.zeros(shape, np.uint32)
    for dim, stride in enumerate(strides):
        if stride != 0:
            more_low, more_high = multiply_wide(lax.broadcasted_iota(np.uint32, shape, dim), stride)
            low = low + more_low
            high = high + more_high + (low < more_low)
    return low, high
