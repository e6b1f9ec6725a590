"""Classifies scikit-learn's digits, with dropout, label_smooth and sigmoid_cross_entropy."""

import argparse
import itertools
import sys

import jax
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from tqdm import trange

import jax_ops

Params = list[tuple[Array, Array]]

WIDTHS = 64, 256, 256, 10
BATCH = 128
HELD_OUT = 360
TARGET = 0.95


def initial_params(rng: np.random.Generator) -> Params:
    layers = itertools.pairwise(WIDTHS)
    return jax.device_put([(rng.normal(0, m**-0.5, (m, n)), np.zeros(n)) for m, n in layers])


@jax.jit
def classify(params: Params, x: Array, key: Array | None = None) -> Array:
    """One logit for each digit. Without a key there is no dropout."""
    for i, (weight, bias) in enumerate(params[:-1]):
        x = jax.nn.relu(x @ weight + bias)
        if key is not None:
            x = jax_ops.dropout(jax.random.fold_in(key, i), x, 0.2)
    weight, bias = params[-1]
    return x @ weight + bias


def loss(params: Params, images: Array, digits: Array, key: Array) -> Array:
    targets = jax_ops.label_smooth(jax.nn.one_hot(digits, 10), 0.05)
    return jax_ops.sigmoid_cross_entropy(classify(params, images, key), targets, reduction="mean")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="default: %(default)s")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, got {steps}")
    print(f"backend: {jax.default_backend()} ({jax.devices()[0].device_kind})")

    rng = np.random.default_rng(0)
    pixels, digits = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32)
    held_out, training = np.split(rng.permutation(len(images)), [HELD_OUT])

    optimiser = optax.adam(optax.cosine_decay_schedule(5e-3, steps))
    params = initial_params(rng)
    state = optimiser.init(params)

    @jax.jit
    def update(
        params: Params, state: optax.OptState, images: Array, digits: Array, step: int
    ) -> tuple[Params, optax.OptState, Array]:
        key = jax.random.fold_in(jax.random.key(0), step)
        value, gradients = jax.value_and_grad(loss)(params, images, digits, key)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    for step in (progress := trange(steps, desc="training")):
        batch = rng.choice(training, BATCH)
        params, state, value = update(params, state, images[batch], digits[batch], step)
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)

    accuracy = np.mean(np.argmax(classify(params, images[held_out]), -1) == digits[held_out])
    print(f"held-out accuracy: {accuracy:.1%}")
    if accuracy < TARGET:
        sys.exit(f"that is below the {TARGET:.0%} expected")


if __name__ == "__main__":
    main()
