"""Weights a loss so that a weight of 0, or a cotangent of 0, keeps NaN out of every derivative."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._core import avals, guards
from jax_ops._core.derivatives import times_zero_safe_grad, with_placeholder

_Inputs = TypeVar("_Inputs")


def weighted(
    f: Callable[[_Inputs], Array], inputs: _Inputs, skipped: Array, weights: Array
) -> Array:
    """Returns `weights * f(inputs)`, and 0 where `skipped`.

    `f` must compute each element from the inputs at that index alone. A masked or NaN element gets
    the placeholder 1 for every input, so `f` and its derivative must be finite there.
    """
    raw_values = f(ones_where(skipped, lax.stop_gradient(inputs)))
    # A weight of 0 masks a value that is not finite. A finite value stays, because it is the
    # derivative with respect to its weight.
    masked = skipped | ((weights == 0) & ~jnp.isfinite(raw_values))
    is_nan = ~masked & jnp.isnan(raw_values)

    def safe_input(x: Array) -> Array:
        return with_placeholder(x, avals.expand_trailing(is_nan, x)) if avals.is_floating(x) else x

    values = jnp.where(masked, 0, f(jax.tree.map(safe_input, ones_where(masked, inputs))))
    # The NaN comes back as a factor, so it reaches the derivatives unless the cotangent is 0.
    return times_zero_safe_grad(
        jnp.where(masked, 0, weights) + guards.nan_unless(~is_nan, 0, values.dtype), values
    )


def elementwise(f: Callable[..., Array], *inputs: Array) -> Array:
    """Returns `f(*inputs)` for inputs that broadcast together. `f` is as for `weighted`."""
    arrays = jnp.broadcast_arrays(*inputs)
    ones = jnp.ones_like(arrays[0])
    return weighted(lambda xs: f(*xs), arrays, jnp.zeros_like(ones, bool), ones)


def ones_where(mask: Array, inputs: _Inputs) -> _Inputs:
    """Returns the inputs with the constant 1 where `mask`, which has their leading dimensions."""
    return jax.tree.map(lambda x: jnp.where(avals.expand_trailing(mask, x), 1, x), inputs)


def nan_for_bad_labels(weights: Array, out_of_range: Array) -> Array:
    """Gives a row whose label is out of range the weight NaN, unless its weight is 0."""
    return jnp.where(out_of_range, 0, weights) + guards.nan_unless(
        ~out_of_range | (weights == 0), 0, weights.dtype
    )
