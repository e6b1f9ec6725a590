"""The dropout mask, which no release may change. cuda/core/dropout_mask.h states it in full."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import avals, words
from jax_ops._core.guards import or_nan
from jax_ops._core.launch import Grid

_FROM_SHAPE = -1  # kFromShape in dropout_mask.h


def key_words(key: Any) -> list[Any]:
    """The four words of a typed or raw key, padded with zeros."""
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
    return [*jnp.unstack(avals.settled(key)), *[np.uint32(0)] * (4 - len(key))]


def _strides(shape: Sequence[int], broadcast_dims: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for dim in reversed(range(len(shape))):
        strides.append(0 if dim in broadcast_dims else step)
        step *= 1 if dim in broadcast_dims else shape[dim]
    return tuple(reversed(strides))


def numbering(grid: Grid, broadcast_dims: Sequence[int] = ()) -> dict[str, Any]:
    """The options of `grid.call` that number a kernel's elements as the mask does."""
    strides = (0,) * grid.depth + _strides(grid.shape[grid.depth :], broadcast_dims)
    known = [_FROM_SHAPE if jax.export.is_symbolic_dim(stride) else stride for stride in strides]
    # The extra 0 keeps the attribute from being empty for a scalar.
    return {"origin_strides": strides, "mask_strides": (*known, 0)}


def _philox(counter: Sequence[Array], key: Sequence[Array]) -> Sequence[Array]:
    def one_round(step: Array, state: Sequence[Array]) -> Sequence[Array]:
        c0, c1, c2, c3 = state
        low0, high0 = words.wide_product(c0, 0xD2511F53)
        low2, high2 = words.wide_product(c2, 0xCD9E8D57)
        # Without jit, `step` is a NumPy scalar, whose own product would warn as it wraps.
        k0 = key[0] + jnp.multiply(step, np.uint32(0x9E3779B9))
        k1 = key[1] + jnp.multiply(step, np.uint32(0xBB67AE85))
        return [high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0]

    # Unrolled, XLA fuses the rounds and recomputes each shared term exponentially often.
    return jax.lax.fori_loop(np.uint32(0), np.uint32(10), one_round, list(counter))


def kept(
    key: Sequence[Array], rate: Array, shape: Sequence[int], broadcast_dims: Sequence[int] = ()
) -> Array:
    """The mask in jax.numpy, with size 1 along `broadcast_dims`."""
    own_shape = [1 if dim in broadcast_dims else size for dim, size in enumerate(shape)]
    low, high = words.strided_index(own_shape, _strides(shape, broadcast_dims))
    nothing = jnp.zeros_like(low) & key[0]  # Gives the loop's state one type under shard_map.
    counter = [word | nothing for word in (low >> 2 | high << 30, high >> 2, *key[2:])]
    w0, w1, w2, w3 = _philox(counter, key)
    odd = (low & 1) == 1
    word = jnp.where((low & 2) == 2, jnp.where(odd, w3, w2), jnp.where(odd, w1, w0))
    rate = jax.lax.stop_gradient(rate).astype(np.float32)
    return (word >= jnp.floor(rate * 2.0**32).astype(np.uint32)) & (rate < 1)


def drop(
    x: Array, key: Sequence[Array], rate: Array, upscale: bool, broadcast_dims: Sequence[int] = ()
) -> Array:
    """Dropout in jax.numpy, in the rate's dtype. The rate is in [0, 1] or NaN."""
    # Selecting first keeps a dropped inf out of the rate's derivative.
    x = jnp.where(kept(key, rate, x.shape, broadcast_dims), x.astype(rate.dtype), 0)
    if upscale:
        return x * (1 / jnp.where(rate == 1, 1, 1 - rate))
    return x * or_nan(~jnp.isnan(rate), 1, rate.dtype)
