"""The dropout mask, which no release may change. cuda/shared/dropout_mask.h states it in full."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import avals, guards, words
from jax_ops._core.layout import Layout
from jax_ops._random.philox import philox

_FROM_SHAPE = -1  # kFromShape in dropout_mask.h


class Draw(NamedTuple):
    key0: Array
    key1: Array
    key2: Array
    key3: Array
    rate: Array  # In [0, 1], or NaN.


def draw_of(key: object, rate: Array) -> Draw:
    """From a typed or raw key. Its words are padded with zeros."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX random key, got {type(key).__name__}")
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        if key.ndim != 0:
            raise ValueError(f"key must be a single key, got shape {key.shape}; vmap over several")
        if jax.debug_key_reuse.value:
            jax.random.bits(key, (0,))  # Marks the key as used, which reading its data does not.
        key = jax.random.key_data(key)
    if key.dtype != np.uint32:
        raise TypeError(f"key must be a JAX random key or its uint32 data, got dtype {key.dtype}")
    if key.shape not in ((1,), (2,), (4,)):
        raise ValueError(f"key must be a single key of 1, 2 or 4 words, got shape {key.shape}")
    own = jnp.unstack(avals.settled(cast(Array, key)))
    return Draw._make([*own, *[np.uint32(0)] * (4 - len(own)), rate])


def _strides(shape: Sequence[int], broadcast_dims: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for dim in reversed(range(len(shape))):
        strides.append(0 if dim in broadcast_dims else step)
        step *= 1 if dim in broadcast_dims else shape[dim]
    return tuple(reversed(strides))


def numbered(layout: Layout, broadcast_dims: Sequence[int] = ()) -> Layout:
    """For a kernel that numbers its elements as the mask does."""
    strides = (0,) * layout.vmaps + _strides(layout.shape[layout.vmaps :], broadcast_dims)
    known = [_FROM_SHAPE if jax.export.is_symbolic_dim(stride) else stride for stride in strides]
    # The extra 0 keeps the attribute from being empty for a scalar.
    return layout._replace(origin_strides=strides, attributes=(("mask_strides", (*known, 0)),))


def kept(draw: Draw, shape: Sequence[int], broadcast_dims: Sequence[int] = ()) -> Array:
    """The mask in jax.numpy, with size 1 along `broadcast_dims`."""
    own_shape = [1 if dim in broadcast_dims else size for dim, size in enumerate(shape)]
    low, high = words.strided_index(own_shape, _strides(shape, broadcast_dims))
    nothing = jnp.zeros_like(low) & draw.key0  # Gives the loop's state one type under shard_map.
    counter = [word | nothing for word in (low >> 2 | high << 30, high >> 2, draw.key2, draw.key3)]
    w0, w1, w2, w3 = philox(counter, [draw.key0, draw.key1])
    odd = (low & 1) == 1
    word = jnp.where((low & 2) == 2, jnp.where(odd, w3, w2), jnp.where(odd, w1, w0))
    rate = jax.lax.stop_gradient(draw.rate).astype(np.float32)
    return (word >= jnp.floor(rate * 2.0**32).astype(np.uint32)) & (rate < 1)


def drop(x: Array, draw: Draw, upscale: bool = True, broadcast_dims: Sequence[int] = ()) -> Array:
    """Dropout in jax.numpy, in the rate's dtype."""
    rate = draw.rate
    # Selecting first keeps a dropped inf out of the rate's derivative.
    x = jnp.where(kept(draw, x.shape, broadcast_dims), x.astype(rate.dtype), 0)
    if upscale:
        return x * (1 / jnp.where(rate == 1, 1, 1 - rate))
    return x * guards.or_nan(~jnp.isnan(rate), 1, rate.dtype)
