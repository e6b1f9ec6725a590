"""Weights a loss so that a weight of 0, or a cotangent of 0, keeps NaN out of every derivative."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._core import avals, guards
from jax_ops._core.derivatives import product, stand_in

_Inputs = TypeVar("_Inputs")


def weighted(
    f: Callable[[_Inputs], Array], inputs: _Inputs, skipped: Array, weights: Array
) -> Array:
    """`weights * f(inputs)`, and 0 where `skipped`.

    `f` computes each entry from the inputs' entries at that index. It and its derivative must be
    finite where every input is 1.
    """
    unguarded = f(harmless(lax.stop_gradient(inputs), skipped))
    # A weight of 0 masks an entry whatever it holds. Finite entries stay, for d/dweights.
    void = skipped | ((weights == 0) & ~jnp.isfinite(unguarded))
    spoiled = ~void & jnp.isnan(unguarded)

    def finite(x: Array) -> Array:
        return stand_in(x, avals.spread(spoiled, x)) if avals.is_floating(x) else x

    values = jnp.where(void, 0, f(jax.tree.map(finite, harmless(inputs, void))))
    # The NaN comes back as a factor, so it reaches the derivatives unless the cotangent is 0.
    return product(jnp.where(void, 0, weights) + guards.or_nan(~spoiled, 0, values.dtype), values)


def elementwise(f: Callable[..., Array], *inputs: Array) -> Array:
    """`f` of arrays that broadcast together, under the conditions of `weighted`."""
    arrays = jnp.broadcast_arrays(*inputs)
    ones = jnp.ones_like(arrays[0])
    return weighted(lambda xs: f(*xs), arrays, jnp.zeros_like(ones, bool), ones)


def harmless(inputs: _Inputs, where: Array) -> _Inputs:
    """The inputs with the constant 1 at the leading indices `where`."""
    return jax.tree.map(lambda x: jnp.where(avals.spread(where, x), 1, x), inputs)


def with_bad_labels(weights: Array, bad: Array) -> Array:
    """Gives a row with a bad label the weight NaN, unless its weight is 0."""
    return jnp.where(bad, 0, weights) + guards.or_nan(~bad | (weights == 0), 0, weights.dtype)
