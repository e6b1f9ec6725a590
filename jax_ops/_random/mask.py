"""The dropout mask, which no release may change. cuda/shared/dropout_mask.h defines it."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import (
    Layout,
    Lowering,
    Operator,
    Record,
    Static,
    avals,
    checks,
    guards,
    uint32_pairs,
)
from jax_ops._random.keys import key_words
from jax_ops._random.philox import philox

_FROM_SHAPE = -1  # This is kFromShape in dropout_mask.h, which stands for a symbolic stride.


class MaskSpec(Record):
    """The key and the rate that determine a dropout mask. The array names are FFI buffer names."""

    key0: Array
    key1: Array
    key2: Array
    key3: Array
    rate: Array  # The rate is in [0, 1], or NaN.
    broadcast_dims: Static[tuple[int, ...]] = ()  # The mask is shared along these dimensions.
    rate_is_zero: Static[bool] = False  # This says whether the rate is known to be 0.

    @staticmethod
    def checked(key: object, rate: Array, rank: int, broadcast_dims: tuple[int, ...]) -> "MaskSpec":
        """Checks the key, which may be None if the rate is known to be 0."""
        if not checks.is_known(rate, 0):
            return MaskSpec(*key_words(key), rate, broadcast_dims)
        if key is not None:
            key_words(key)
        return MaskSpec.keeping_all(rate, rank)

    @staticmethod
    def keeping_all(zero: Array, rank: int) -> "MaskSpec":
        """Returns a mask that drops nothing. The rate `zero` is 0, or NaN if traced and invalid."""
        word = cast(Array, np.uint32(0))
        return MaskSpec(word, word, word, word, zero, tuple(range(rank)), checks.is_known(zero, 0))


def checked_broadcast_dims(broadcast_dims: object, shape: Sequence[int]) -> tuple[int, ...]:
    """Checks `broadcast_dims`, and drops the dimensions of size 1, which change no mask."""
    if not isinstance(broadcast_dims, Sequence | np.ndarray):
        raise TypeError(f"broadcast_dims must be a sequence of integers, got {broadcast_dims!r}")
    dims, rank = [checks.static_int("broadcast_dims", dim) for dim in broadcast_dims], len(shape)
    if any(not -rank <= dim < rank for dim in dims):
        raise ValueError(f"broadcast_dims must be in [{-rank}, {rank}), got {tuple(dims)}")
    return tuple(sorted({dim % rank for dim in dims if shape[dim] != 1}))


def _strides(shape: Sequence[int], broadcast_dims: Sequence[int] = ()) -> tuple[int, ...]:
    """Returns the row-major strides of the mask, which are 0 along `broadcast_dims`."""
    strides, step = [], 1
    for dim in reversed(range(len(shape))):
        strides.append(0 if dim in broadcast_dims else step)
        step *= 1 if dim in broadcast_dims else shape[dim]
    return tuple(reversed(strides))


def with_mask_strides(layout: Layout, mask: MaskSpec) -> Layout:
    """Adds the strides from which a kernel computes each element's index in the mask."""
    strides = (0,) * layout.vmaps + _strides(layout.shape[layout.vmaps :], mask.broadcast_dims)
    known = [_FROM_SHAPE if jax.export.is_symbolic_dim(stride) else stride for stride in strides]
    # The extra 0 keeps the attribute from being empty for a scalar.
    return layout._replace(origin_strides=strides, attributes=(("mask_strides", (*known, 0)),))


class _DropoutMask(Operator[Array]):
    """Generates the mask as a boolean array."""

    mask: MaskSpec
    shape: Static[avals.Shape]

    def formula(self) -> Array:
        mask = self.mask
        low, high = uint32_pairs.strided_index(self.shape, _strides(self.shape))
        # Mixing this into each word gives the loop's carry one type under shard_map.
        zero = jnp.zeros_like(low) & mask.key0
        counter = low >> 2 | high << 30, high >> 2, mask.key2, mask.key3
        w0, w1, w2, w3 = philox([word | zero for word in counter], [mask.key0, mask.key1])
        odd = (low & 1) == 1
        word = jnp.where((low & 2) == 2, jnp.where(odd, w3, w2), jnp.where(odd, w1, w0))
        return (word >= jnp.floor(mask.rate * 2.0**32).astype(np.uint32)) & (mask.rate < 1)

    def results(self) -> Array:
        return avals.like(self.mask.key0, bool, extra=self.shape)

    def lower(self, lowering: Lowering) -> Array:
        layout = with_mask_strides(lowering.layout(of_result=True), self.mask)
        out = {"out": (layout.shape, bool)}
        return layout.call("dropout_mask", {}, out, row_rank=layout.vmaps)["out"]


def keep_mask(mask: MaskSpec, shape: Sequence[int]) -> Array:
    """Returns True where an element is kept, with size 1 along the broadcast dimensions."""
    mask_shape = tuple(1 if dim in mask.broadcast_dims else size for dim, size in enumerate(shape))
    rate = jax.lax.stop_gradient(mask.rate).astype(np.float32)
    return _DropoutMask(mask.replace(rate=rate, broadcast_dims=()), mask_shape).bind()


def apply_dropout(x: Array, mask: MaskSpec, upscale: bool = True) -> Array:
    """Applies dropout with operations that XLA can fuse, and returns the rate's dtype."""
    rate, x = mask.rate, x.astype(mask.rate.dtype)
    if mask.rate_is_zero:
        return x
    # Selecting first keeps a dropped inf out of the rate's derivative.
    x = jnp.where(keep_mask(mask, x.shape), x, 0)
    if upscale:
        return x * (1 / jnp.where(rate == 1, 1, 1 - rate))
    return x * guards.nan_unless(~jnp.isnan(rate), 1, rate.dtype)
