"""`equinox.nn.Dropout` on jax_ops' kernel."""

import warnings

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

import jax_ops

__all__ = ["Dropout"]


class Dropout(eqx.nn.Dropout):
    """`equinox.nn.Dropout` with the mask of `jax_ops.dropout_mask`.

    The arguments and the leaves are the original's, so `eqx.nn.inference_mode` and existing
    checkpoints work as before.

    >>> import equinox as eqx
    >>> from jax_ops.compat.equinox import Dropout
    >>> layer = Dropout(0.5)
    >>> print(layer(jnp.ones(4), key=jax.random.key(0)))
    [0. 2. 2. 2.]
    >>> print(eqx.nn.inference_mode(layer)(jnp.ones(4)))
    [1. 1. 1. 1.]
    """

    def __call__(
        self,
        x: Array,
        *,
        key: Array | None = None,
        inference: bool | None = None,
        deterministic: bool | None = None,
    ) -> Array:
        """Drops elements of `x`. `inference` overrides the layer's own."""
        if deterministic is not None:
            warnings.warn("deterministic is deprecated: pass inference instead", stacklevel=2)
            inference = deterministic
        if inference is None:
            inference = self.inference
        if inference or (isinstance(self.p, int | float) and self.p == 0):
            return x
        if key is None:
            raise RuntimeError("Dropout requires a key in training, got None")
        # An array `p` is a leaf of the model, which an optimizer must not update.
        rate = lax.stop_gradient(self.p) if isinstance(self.p, Array) else self.p
        return jax_ops.dropout(key, jnp.asarray(x, jnp.result_type(x, rate, 1.0)), rate)
