"""What the lattices' formulas and lowerings share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named
from jax_ops._core.layout import Layout


def log_add(a: Array, b: Array) -> Array:
    """logaddexp whose derivatives are 0, not NaN, where both are -inf."""
    top = lax.stop_gradient(jnp.maximum(a, b))
    nothing = top == -np.inf
    top = jnp.where(nothing, 0, top)
    total = jnp.where(nothing, 1, jnp.exp(a - top) + jnp.exp(b - top))
    return jnp.where(nothing, -np.inf, top + jnp.log(total))


def behind(x: Array, fill: float = -np.inf) -> Array:
    """For each position, the value of the one before."""
    return jnp.pad(x[..., :-1], [(0, 0)] * (x.ndim - 1) + [(1, 0)], constant_values=fill)


def at_start(like: Array) -> Array:
    """The log-probabilities of being at each position, before any step."""
    return jnp.where(jnp.arange(like.shape[-1]) == 0, 0, jnp.full_like(like, -np.inf))


def as_loss(log_probability: Array) -> Array:
    """Never negative, and with a derivative of 0 where it is infinite."""
    loss = jnp.where(log_probability == -np.inf, np.inf, -log_probability)
    return loss - lax.stop_gradient(jnp.minimum(loss, 0))


def by_example(layout: Layout, operands: Named, whole: int) -> Named:
    """Gives each operand all of the examples, and exactly `whole` dimensions after them."""
    rank, examples = len(layout.shape), layout.shape[:-whole]

    def aligned(x: Array) -> Array:
        x = jnp.expand_dims(x, range(len(examples), len(examples) + rank - x.ndim))
        return jnp.broadcast_to(x, examples + x.shape[-whole:])

    return jax.tree.map(aligned, operands)
