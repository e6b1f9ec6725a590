"""Times a training step of Tunix's and KerasHub's own models, with or without the patch.

The weights are random. Each run measures one program, so that no compilation reuses the work of
another. It needs the environment of `make test-trainers`.
"""

import argparse
import dataclasses
import functools
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ.update(KERAS_BACKEND="jax", WANDB_MODE="disabled", NO_GCE_CHECK="true")

import jax
import jax.numpy as jnp
import measure
import numpy as np


class Step(NamedTuple):
    function: Callable[..., Any]  # Its first result is the loss.
    arguments: tuple[Any, ...]
    patch: Callable[[], Any]


def _tokens(counted: np.ndarray, classes: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).integers(0, classes, counted.shape, np.int32))


def _tunix(model_class: Any, config: Any, classes: int, counted: np.ndarray) -> Step:
    """The loss and gradients of `PeftTrainer`, in bfloat16."""
    from flax import nnx
    from tunix.sft import peft_trainer, utils

    from jax_ops.compat import tunix

    graphdef, types = nnx.split(nnx.eval_shape(lambda: model_class(config, rngs=nnx.Rngs(0))))
    normal = jax.jit(
        lambda key, shape: 0.02 * jax.random.normal(key, shape, jnp.bfloat16), static_argnums=1
    )
    leaves, tree = jax.tree.flatten(types)
    weights = tree.unflatten(normal(jax.random.key(i), x.shape) for i, x in enumerate(leaves))
    everywhere = jnp.ones(counted.shape, bool)
    inputs = (
        _tokens(counted, classes),
        jnp.asarray(counted),
        utils.build_positions_from_mask(everywhere),
        utils.make_causal_attn_mask(everywhere),
    )

    def loss(weights: Any, *inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = peft_trainer._default_loss_fn(nnx.merge(graphdef, weights), *inputs).primary_loss
        return result.unreduced_sum, result.compute()

    def step(*arguments: Any) -> Any:
        return jax.grad(loss, has_aux=True)(*arguments)[::-1]

    return Step(step, (weights, *inputs), tunix.patch)


def gemma3(counted: np.ndarray, tiny: bool) -> Step:
    from tunix.models.gemma3 import model

    config = model.ModelConfig.gemma3_270m()
    if tiny:
        config = dataclasses.replace(config, num_layers=1, num_embed=256, hidden_dim=64)
    return _tunix(model.Gemma3, config, config.num_embed, counted)


def qwen3(counted: np.ndarray, tiny: bool) -> Step:
    from tunix.models.qwen3 import model

    config = dataclasses.replace(model.ModelConfig.qwen3_0p6b(), dtype=jnp.bfloat16)
    if tiny:
        config = dataclasses.replace(config, num_layers=1, vocab_size=256, hidden_dim=64)
    return _tunix(model.Qwen3, config, config.vocab_size, counted)


def gpt2(counted: np.ndarray, tiny: bool, dropout: float = 0.1) -> Step:
    """Keras's whole `train_step`, with KerasHub's default Adam, loss and accuracy."""
    import keras
    import keras_hub

    from jax_ops.compat.keras import patch

    layers, classes = (1, 256) if tiny else (12, 50257)
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.GPT2Backbone(
        classes, layers, 12, 768, 3072, dropout, dtype="mixed_bfloat16"
    )
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    x = {"token_ids": _tokens(counted, classes), "padding_mask": jnp.ones(counted.shape, bool)}
    data = x, _tokens(counted, classes, 1), jnp.asarray(counted, np.float32)
    model._symbolic_build(data_batch=data)
    state = model._get_jax_state(True, True, True, True)

    def step(*arguments: Any) -> Any:
        logs, new_state = model.train_step(*arguments)
        return logs["loss"], logs, new_state

    return Step(step, (state, data), lambda: patch(model))


MODELS = {
    "gemma3": ("Tunix, Gemma 3 270M", gemma3),
    "qwen3": ("Tunix, Qwen3 0.6B", qwen3),
    "gpt2": ("KerasHub, GPT-2 small", gpt2),
    "gpt2-no-dropout": ("KerasHub, GPT-2 small, no dropout", functools.partial(gpt2, dropout=0.0)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--patch", action="store_true", help="without it, the stock step runs")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--kept", type=float, default=0.45, help="the share of tokens with a loss")
    parser.add_argument("--tiny", action="store_true", help="only checks that the script runs")
    options = parser.parse_args()
    counted = np.tile(
        np.arange(options.length) >= (1 - options.kept) * options.length, (options.batch, 1)
    )
    name, build = MODELS[options.model]
    step = build(counted, options.tiny)
    if options.patch:
        step.patch()
    start = time.perf_counter()
    compiled = jax.jit(step.function).lower(*step.arguments).compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis().temp_size_in_bytes
    milliseconds = measure.jax_milliseconds(lambda: compiled(*step.arguments), 0.25)
    print(
        f"{name}, {'patched' if options.patch else 'stock'}: "
        f"loss {compiled(*step.arguments)[0]:.4f}, {milliseconds:.1f} ms a step, "
        f"{memory / 2**20:.0f} MiB of temporary memory, {seconds:.1f} s to trace and compile"
    )


if __name__ == "__main__":
    main()
