"""A sampler for KerasHub's `generate`. It is apart from keras.py because it needs KerasHub."""

from typing import Any

import jax
import keras
import keras_hub
import numpy as np
from jax import Array

import jax_ops


@keras.saving.register_keras_serializable("jax_ops")
class Sampler(keras_hub.samplers.Sampler):
    """Draws each token with `jax_ops.sample`. Pass it as `model.compile(sampler=...)`.

    It replaces KerasHub's `RandomSampler`, `TopKSampler` and `TopPSampler`. For one seed it draws
    other tokens than they do, and it keeps all the classes that tie at a limit.

    Args:
      seed: a Python integer. As in Keras, each call of `generate` goes on where the last one ended.
      The other arguments are those of `jax_ops.sample`, and each is one number.
    """

    def __init__(
        self,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if (backend := keras.config.backend()) != "jax":
            raise RuntimeError(f"Keras must run on JAX, not on {backend}. Set KERAS_BACKEND=jax")
        super().__init__(temperature)
        self.top_k, self.top_p, self.min_p, self.seed = top_k, top_p, min_p, seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        # A bad option raises here, and not in the middle of `generate`.
        jax.eval_shape(self._sample, np.zeros(2, np.uint32), np.zeros(1, np.float32))

    def compute_probabilities(self, logits: Array) -> Array:
        """Passes the logits on to `get_next_token`, which needs no softmax."""
        return logits

    def get_next_token(self, logits: Array) -> Array:
        return self._sample(self.seed_generator.next(), logits)

    def get_config(self) -> dict[str, Any]:
        return self._options() | {"seed": self.seed}

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "min_p")}

    def _sample(self, key: Array, logits: Array) -> Array:
        return jax_ops.sample(key, logits, **self._options())


# A saved configuration names the public module, so that this file can move.
Sampler.__module__ = "jax_ops.compat.keras"
