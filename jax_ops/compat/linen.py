"""`flax.linen.Dropout` on jax_ops' kernel."""

import jax.numpy as jnp
from flax import linen
from jax import Array

import jax_ops

__all__ = ["Dropout"]


# Linen derives a layer's keys from its path, which holds the class name: it must stay "Dropout".
class Dropout(linen.Dropout):
    """`flax.linen.Dropout` with the mask of `jax_ops.dropout_mask`.

    The fields, the automatic names and the keys drawn are the original's.

    >>> from jax_ops.compat.linen import Dropout
    >>> layer = Dropout(0.5, deterministic=False)
    >>> print(jnp.unique(layer.apply({}, jnp.ones(100), rngs={"dropout": jax.random.key(0)})))
    [0. 2.]
    """

    @linen.compact
    def __call__(
        self, inputs: Array, deterministic: bool | None = None, rng: Array | None = None
    ) -> Array:
        """Drops elements of `inputs`, with `rng` or else the next key of `rng_collection`."""
        deterministic = linen.merge_param("deterministic", self.deterministic, deterministic)
        # Flax draws no key in these cases, so callers need not have supplied the stream.
        if deterministic or self.rate == 0:
            return inputs
        if self.rate == 1:
            return jnp.zeros_like(inputs)
        key = self.make_rng(self.rng_collection) if rng is None else rng
        return jax_ops.dropout(key, inputs, self.rate, broadcast_dims=self.broadcast_dims)
