"""The dropout mask, which no release may change. cuda/shared/dropout_mask.h states it in full."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Lowering, Operator, Record, Static, avals, checks, guards, words
from jax_ops._core.layout import Layout
from jax_ops._random.philox import philox

_FROM_SHAPE = -1  # kFromShape in dropout_mask.h


class Draw(Record):
    key0: Array
    key1: Array
    key2: Array
    key3: Array
    rate: Array  # In [0, 1], or NaN.
    shared: Static[tuple[int, ...]] = ()  # The dimensions along which the mask is.
    is_idle: Static[bool] = False  # Whether the rate is known to be 0.

    @staticmethod
    def checked(key: object, rate: Array, rank: int, shared: tuple[int, ...]) -> "Draw":
        """Checks the key, which may be None at a known rate of 0."""
        if not checks.is_known(rate, 0):
            return Draw(*key_words(key), rate, shared)
        if key is not None:
            key_words(key)
        return Draw.keeping_all(rate, rank)

    @staticmethod
    def keeping_all(zero: Array, rank: int) -> "Draw":
        """`zero` is the rate, which may be traced, and then NaN."""
        word = cast(Array, np.uint32(0))
        return Draw(word, word, word, word, zero, tuple(range(rank)), checks.is_known(zero, 0))


def key_words(key: object) -> tuple[Array, Array, Array, Array]:
    """Those of a typed or raw key, padded with zeros."""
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
    own: list = [*jnp.unstack(avals.settled(cast(Array, key))), *[np.uint32(0)] * 3]
    return own[0], own[1], own[2], own[3]


def checked_dims(broadcast_dims: object, shape: Sequence[int]) -> tuple[int, ...]:
    """Without those of size 1, which change no mask."""
    if not isinstance(broadcast_dims, Sequence | np.ndarray):
        raise TypeError(f"broadcast_dims must be a sequence of integers, got {broadcast_dims!r}")
    dims, rank = [checks.static_int("broadcast_dims", dim) for dim in broadcast_dims], len(shape)
    if any(not -rank <= dim < rank for dim in dims):
        raise ValueError(f"broadcast_dims must be in [{-rank}, {rank}), got {tuple(dims)}")
    return tuple(sorted({dim % rank for dim in dims if shape[dim] != 1}))


def _strides(shape: Sequence[int], shared: Sequence[int] = ()) -> tuple[int, ...]:
    strides, step = [], 1
    for dim in reversed(range(len(shape))):
        strides.append(0 if dim in shared else step)
        step *= 1 if dim in shared else shape[dim]
    return tuple(reversed(strides))


def numbered(layout: Layout, draw: Draw) -> Layout:
    """For a kernel that numbers its elements as the mask does."""
    strides = (0,) * layout.vmaps + _strides(layout.shape[layout.vmaps :], draw.shared)
    known = [_FROM_SHAPE if jax.export.is_symbolic_dim(stride) else stride for stride in strides]
    # The extra 0 keeps the attribute from being empty for a scalar.
    return layout._replace(origin_strides=strides, attributes=(("mask_strides", (*known, 0)),))


class _DropoutMask(Operator[Array]):
    """A mask with an entry for each element."""

    draw: Draw
    shape: Static[avals.Shape]

    def formula(self) -> Array:
        draw = self.draw
        low, high = words.strided_index(self.shape, _strides(self.shape))
        nothing = (
            jnp.zeros_like(low) & draw.key0
        )  # Gives the loop's state one type under shard_map.
        counter = low >> 2 | high << 30, high >> 2, draw.key2, draw.key3
        w0, w1, w2, w3 = philox([word | nothing for word in counter], [draw.key0, draw.key1])
        odd = (low & 1) == 1
        word = jnp.where((low & 2) == 2, jnp.where(odd, w3, w2), jnp.where(odd, w1, w0))
        return (word >= jnp.floor(draw.rate * 2.0**32).astype(np.uint32)) & (draw.rate < 1)

    def results(self) -> Array:
        return avals.like(self.draw.key0, bool, extra=self.shape)

    def lower(self, lowering: Lowering) -> Array:
        layout = numbered(lowering.layout(of_result=True), self.draw)
        out = {"out": (layout.shape, bool)}
        return layout.call("dropout_mask", {}, out, row_rank=layout.vmaps)["out"]


def kept(draw: Draw, shape: Sequence[int]) -> Array:
    """The mask, with size 1 where it is shared."""
    own_shape = tuple(1 if dim in draw.shared else size for dim, size in enumerate(shape))
    rate = jax.lax.stop_gradient(draw.rate).astype(np.float32)
    return _DropoutMask(draw.replace(rate=rate, shared=()), own_shape).bind()


def drop(x: Array, draw: Draw, upscale: bool = True) -> Array:
    """Dropout that XLA can fuse, in the rate's dtype."""
    rate, x = draw.rate, x.astype(draw.rate.dtype)
    if draw.is_idle:
        return x
    # Selecting first keeps a dropped inf out of the rate's derivative.
    x = jnp.where(kept(draw, x.shape), x, 0)
    if upscale:
        return x * (1 / jnp.where(rate == 1, 1, 1 - rate))
    return x * guards.or_nan(~jnp.isnan(rate), 1, rate.dtype)
