"""`flax.nnx.Dropout` on jax_ops' kernel."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

import jax_ops

__all__ = ["Dropout"]


class Dropout(nnx.Dropout):
    """`flax.nnx.Dropout` with the mask of `jax_ops.dropout_mask`.

    The arguments, the state and the keys drawn are the original's, so `train`, `eval`, `nnx.view`
    and existing checkpoints work as before.

    >>> from flax import nnx
    >>> from jax_ops.compat.nnx import Dropout
    >>> layer = Dropout(0.5, rngs=nnx.Rngs(dropout=0))
    >>> print(jnp.unique(layer(jnp.ones(100))))
    [0. 2.]
    >>> layer.eval()
    >>> print(layer(jnp.ones(4)))
    [1. 1. 1. 1.]
    """

    def __call__(
        self,
        inputs: Array,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    ) -> Array:
        """Drops elements of `inputs`. `deterministic` and `rngs` override the layer's own."""
        if deterministic is None:
            deterministic = self.deterministic
        if deterministic is None:
            raise ValueError("deterministic must be given to Dropout or to its call, got None")
        # Flax draws no key in these cases, and drawing one would shift every later key.
        if deterministic or self.rate == 0:
            return inputs
        if self.rate == 1:
            return jnp.zeros_like(inputs)
        key = self._next_key(self.rngs if rngs is None else rngs)
        return jax_ops.dropout(key, inputs, self.rate, broadcast_dims=self.broadcast_dims)

    def _next_key(self, source: object) -> Array:
        if isinstance(source, nnx.Rngs):
            source = source[self.rng_collection]
        if isinstance(source, nnx.RngStream):
            return source()
        if isinstance(source, Array):
            return source
        if source is None:
            raise ValueError("rngs must be given to Dropout or to its call in training, got None")
        raise TypeError(f"rngs must be an Rngs, an RngStream or a key, got {type(source).__name__}")
