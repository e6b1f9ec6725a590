"""Adam on a mode's loss."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from gpt2 import Params
from modes import FineTuning


class Trainer:
    def __init__(self, mode: FineTuning, steps: int) -> None:
        rate = optax.linear_schedule(mode.learning_rate, mode.learning_rate / 10, steps)
        optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))

        def update(params: Params, state: optax.OptState, inputs: Any) -> Any:
            loss, gradients = jax.value_and_grad(mode.loss)(params, inputs)
            updates, state = optimiser.update(gradients, state)
            return optax.apply_updates(params, updates), state, loss

        # A step overwrites these, and the pretrained ones are still needed.
        self.params = jax.tree.map(jnp.copy, mode.model.params)
        self._state = optimiser.init(self.params)
        self._update = jax.jit(update, donate_argnums=(0, 1))

    def step(self, inputs: Any) -> float:
        """Returns the loss before the update."""
        self.params, self._state, loss = self._update(self.params, self._state, inputs)
        return float(loss)
