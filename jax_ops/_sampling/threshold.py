"""Finds each row's lowest kept logit with sums over the classes, which need not be on one device.

The kernel finds this threshold by itself if it has whole rows. This file serves split classes, and
the formula.
"""

from collections.abc import Callable, Hashable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import avals
from jax_ops._sampling import selection
from jax_ops._sampling.classes import Classes
from jax_ops._sampling.settings import Settings

# Each round of a search decides this many bits of the threshold.
_DIGIT_BITS = 4


def lowest_kept(
    logits: Array, classes: Classes, settings: Settings, axis_name: Hashable | None = None
) -> Array:
    """Returns the threshold in the arithmetic type. `axis_name` may split the classes."""

    def over_shards(how: str, x: Array) -> Array:
        return x if axis_name is None else getattr(lax, f"p{how}")(x, axis_name)

    def summed(x: Array) -> Array:
        return over_shards("sum", x.sum(-1, dtype=x.dtype))

    logits, rows = classes.masked(logits, -np.inf), logits.shape[:-1]
    keys, scores = _ordered_keys(logits), settings.scores(logits)
    row_max = over_shards("max", scores.max(-1))
    weights = jnp.exp(-settings.gaps(scores, row_max))
    # Top p searches these keys and weights, and adds them up with `add`.
    candidates, add, least_key = (keys, weights), summed, jnp.zeros(rows, keys.dtype)
    if k := settings.known_top_k:
        local = selection.TopK(logits, Classes.of(None, 0, None), min(k, logits.shape[-1])).bind()
        top = selection.across_shards(local, k, axis_name).values
        least_key = _ordered_keys(top[..., -1])
        # Every device has the top k, so their search needs no collective.
        candidates = _ordered_keys(top), jnp.exp(-settings.gaps(settings.scores(top), row_max))
        add = lambda x: x.sum(-1)  # noqa: E731
    elif settings.top_k is not None:
        wanted = jnp.where(settings.top_k > 0, settings.top_k, np.iinfo(np.int32).max)
        least_key = _search(
            keys, jnp.ones(keys.shape, np.int32), jnp.broadcast_to(wanted, rows), summed
        )
    if settings.top_p is not None:
        top_p = jnp.broadcast_to(settings.top_p, rows)
        total = summed(jnp.where(keys >= least_key[..., None], weights, 0))
        # The best classes have a weight of 1, and are always kept.
        found = _search(*candidates, jnp.maximum(top_p * total, 0.5), add)
        least_key = jnp.where(top_p < 1, jnp.maximum(least_key, found), least_key)
    is_kept = keys >= least_key[..., None]
    if settings.min_p is not None:
        is_kept &= weights >= jnp.broadcast_to(settings.min_p, rows)[..., None]
    widened = logits.astype(scores.dtype)
    lowest = over_shards("min", jnp.where(is_kept, widened, np.inf).min(-1))
    # Rounding must not exclude the largest logit.
    return jnp.minimum(lowest, over_shards("max", widened.max(-1)))


def _ordered_keys(x: Array) -> Array:
    """Returns unsigned integers that are ordered as the floats are, so that -0 ties with 0."""
    bits = lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))
    sign = bits.dtype.type(1 << 8 * x.dtype.itemsize - 1)
    return jnp.where(bits >= sign, -bits, bits | sign)


def _search(keys: Array, weights: Array, wanted: Array, add: Callable[[Array], Array]) -> Array:
    """Returns the largest key from which on the weights add up to `wanted`, or 0 if none does."""
    digits = np.arange(1, 2**_DIGIT_BITS, dtype=keys.dtype).reshape(-1, *(1,) * wanted.ndim)

    def with_next_digit(prefix: Array, shift: Array) -> tuple[Array, None]:
        pivots = prefix[None] | jnp.left_shift(digits, shift)
        sums = add(jnp.where(keys[None] >= pivots[..., None], weights[None], 0))
        return prefix | (sums >= wanted[None]).sum(0, dtype=keys.dtype) << shift, None

    shifts = np.arange(0, 8 * keys.dtype.itemsize, _DIGIT_BITS, dtype=keys.dtype)[::-1]
    # The carry must start with the sharding and the varying axes that a comparison has.
    comparison = add(jnp.where(keys > 0, weights, 0)) >= wanted
    start, _ = avals.match_varying_axes(jnp.zeros_like(comparison, keys.dtype), comparison)
    return lax.scan(with_next_digit, start, jnp.asarray(shifts))[0]
