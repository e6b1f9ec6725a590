"""The three kinds of training: what a step learns from, its loss, and the held-out figure."""

import difflib
from functools import partial
from typing import Any, NamedTuple

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from gpt2 import TABLE, Config, Model, Params
from jax import Array
from prompts import Batch

import jax_ops

GROUP = 8  # Samples of each prompt.
CLIP, KL_PENALTY, ENTROPY_BONUS = 0.2, 0.02, 0.001

_hidden_states = jax.jit(gpt2.hidden_states, static_argnums=0)
_sample = jax.jit(gpt2.sample, static_argnums=0)


def _labels(batch: Batch) -> Array:
    """Each position's next token, and -100 where that is the prompt's or padding."""
    return jnp.where(batch.is_completion, batch.tokens, -100)[:, 1:]


@partial(jax.jit, static_argnums=0)
def token_log_probs(config: Config, params: Params, batch: Batch) -> tuple[Array, Array]:
    """Of the completions' tokens, and the entropy before each. Both are 0 elsewhere."""
    hidden = gpt2.hidden_states(config, params, batch.tokens[:, :-1])
    return jax_ops.linear_log_probs(
        hidden, params[TABLE], _labels(batch), transpose_kernel=True, return_entropy=True
    )


class FineTuning:
    """Supervised, on the completions alone."""

    figure, prompts, learning_rate = "loss", 16, 1e-4

    def __init__(self, model: Model) -> None:
        self.model, self.config = model, model.config
        self._jitted_loss = jax.jit(self.loss)

    def inputs(self, params: Params, batch: Batch, key: Array) -> Any:
        """The constants of `loss`."""
        return batch

    def loss(self, params: Params, batch: Any) -> Array:
        hidden = gpt2.hidden_states(self.config, params, batch.tokens[:, :-1])
        return jax_ops.linear_cross_entropy(
            hidden, params[TABLE], _labels(batch), transpose_kernel=True, reduction="mean"
        )

    def held_out(self, params: Params, batch: Batch, key: Array) -> tuple[float, int]:
        """The figure, and how many things it is the mean of."""
        loss = self._jitted_loss(params, self.inputs(params, batch, key))
        return float(loss), batch.is_completion.sum()


class Distillation(FineTuning):
    """Towards the teacher's distribution at each token of the completions."""

    figure, learning_rate = "KL to the teacher", 5e-5

    def __init__(self, model: Model, teacher: Model) -> None:
        super().__init__(model)
        self.teacher = teacher

    def inputs(self, params: Params, batch: Batch, key: Array) -> Any:
        hidden = _hidden_states(self.teacher.config, self.teacher.params, batch.tokens[:, :-1])
        return batch, hidden, self.teacher.params[TABLE]

    def loss(self, params: Params, inputs: Any) -> Array:
        batch, *teacher = inputs
        hidden = gpt2.hidden_states(self.config, params, batch.tokens[:, :-1])
        return jax_ops.linear_distillation_loss(
            hidden, params[TABLE], *teacher, _labels(batch), transpose_kernel=True, reduction="mean"
        )


class Rollout(NamedTuple):
    batch: Batch
    advantages: np.ndarray  # [B, 1]
    sampler_log_probs: Array
    reference_log_probs: Array


class Grpo(FineTuning):
    """Samples that score above their prompt's mean become more likely (Shao et al., 2024)."""

    figure, prompts, learning_rate = "reward", 4, 3e-5

    def inputs(self, params: Params, batch: Batch, key: Array) -> Rollout:
        drawn, rewards = self._attempt(params, Batch(*(x.repeat(GROUP, 0) for x in batch)), key)
        groups = rewards.reshape(-1, GROUP)
        advantages = (groups - groups.mean(1, keepdims=True)) / (
            groups.std(1, keepdims=True) + 1e-4
        )
        log_probs = (token_log_probs(self.config, p, drawn)[0] for p in (params, self.model.params))
        return Rollout(drawn, advantages.reshape(-1, 1), *log_probs)

    def loss(self, params: Params, rollout: Rollout) -> Array:
        log_probs, entropy = token_log_probs(self.config, params, rollout.batch)
        ratio, advantages = jnp.exp(log_probs - rollout.sampler_log_probs), rollout.advantages
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        drift = rollout.reference_log_probs - log_probs
        losses = KL_PENALTY * (jnp.expm1(drift) - drift) - gain - ENTROPY_BONUS * entropy
        return losses.mean(where=rollout.batch.is_completion[:, 1:])

    def held_out(self, params: Params, batch: Batch, key: Array) -> tuple[float, int]:
        return self._attempt(params, batch, key)[1].mean(), len(batch.tokens)

    def _attempt(self, params: Params, batch: Batch, key: Array) -> tuple[Batch, np.ndarray]:
        """Sampled completions, no longer than the given ones, and how like those they are."""
        tokens = np.asarray(_sample(self.config, params, key, *batch))
        ends = batch.is_completion & (tokens == self.config.eos_token_id)
        drawn = Batch(tokens, batch.is_completion & (ends.cumsum(1) == ends))
        rewards = [
            difflib.SequenceMatcher(None, tokens[kept], right[given], autojunk=False).ratio()
            for tokens, kept, right, given in zip(*drawn, *batch, strict=True)
        ]
        return drawn, np.float32(rewards)
