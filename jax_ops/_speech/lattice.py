"""Helpers for the formulas and lowerings of the CTC and transducer lattices.

A position in a lattice is the number of labels that have been emitted so far.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Layout, Named, guards


def log_add(a: Array, b: Array) -> Array:
    """Returns `logaddexp(a, b)`, with derivatives of 0 instead of NaN where both are -inf."""
    maximum = lax.stop_gradient(jnp.maximum(a, b))
    both_impossible = maximum == -np.inf
    maximum = jnp.where(both_impossible, 0, maximum)
    total = jnp.where(both_impossible, 1, jnp.exp(a - maximum) + jnp.exp(b - maximum))
    return jnp.where(both_impossible, -np.inf, maximum + jnp.log(total))


def shift_right(x: Array, fill: float = -np.inf) -> Array:
    """Shifts `x` right by one along its last axis, so each position gets the previous value."""
    return jnp.pad(x[..., :-1], [(0, 0)] * (x.ndim - 1) + [(1, 0)], constant_values=fill)


def initial_log_probs(like: Array) -> Array:
    """Returns the initial log-probabilities: 0 at position 0, and -inf elsewhere."""
    return jnp.where(jnp.arange(like.shape[-1]) == 0, 0, jnp.full_like(like, -np.inf))


def as_loss(log_probability: Array) -> Array:
    """Returns `-log_probability`, clamped at 0, and with a derivative of 0 where it is infinite."""
    return guards.clamp_negative(jnp.where(log_probability == -np.inf, np.inf, -log_probability))


def per_example(layout: Layout, operands: Named, whole: int) -> Named:
    """Broadcasts each operand over the examples, with exactly `whole` dimensions after them."""
    rank, examples = len(layout.shape), layout.shape[:-whole]

    def aligned(x: Array) -> Array:
        x = jnp.expand_dims(x, range(len(examples), len(examples) + rank - x.ndim))
        return jnp.broadcast_to(x, examples + x.shape[-whole:])

    return jax.tree.map(aligned, operands)
