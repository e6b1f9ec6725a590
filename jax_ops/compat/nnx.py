"""`flax.nnx.Dropout` on jax_ops' kernel."""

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
        inference = self.deterministic if deterministic is None else deterministic
        source = self.rngs if rngs is None else rngs
        # Flax's own layer takes the cases that draw no key, and so gives its own errors.
        draws = inference is not None and not inference and self.rate not in (0, 1)
        if not (draws and isinstance(source, nnx.Rngs | nnx.RngStream | Array)):
            return super().__call__(inputs, deterministic=deterministic, rngs=rngs)
        if isinstance(source, nnx.Rngs):
            source = source[self.rng_collection]
        key = source() if isinstance(source, nnx.RngStream) else source
        return jax_ops.dropout(key, inputs, self.rate, broadcast_dims=self.broadcast_dims)
