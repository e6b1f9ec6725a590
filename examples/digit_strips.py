"""Reads strips of scikit-learn's digits with ctc_loss, never being told where each digit is."""

import argparse
import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from tqdm import trange

import jax_ops

Params = list[tuple[Array, Array]]

SIDE = 8  # of a digit, in pixels
MAX_DIGITS, MAX_GAP = 6, 3
WINDOW, STRIDE = 12, 2  # A frame sees WINDOW columns, STRIDE further on than the last frame.
FRAMES = MAX_DIGITS * (SIDE + MAX_GAP) // STRIDE
BLANK = 10
WIDTHS = WINDOW * SIDE, 128, 128, BLANK + 1
BATCH = 32
HELD_OUT = 360
TARGET = 0.10


class Strips(NamedTuple):
    columns: np.ndarray  # [count, width, SIDE]
    frames: np.ndarray  # [count]
    labels: np.ndarray  # [count, MAX_DIGITS]
    lengths: np.ndarray  # [count]


def make_strips(
    rng: np.random.Generator, images: np.ndarray, digits: np.ndarray, count: int
) -> Strips:
    """Random digits side by side, with random gaps, padded to one width."""
    columns = np.zeros((count, FRAMES * STRIDE + WINDOW, SIDE), np.float32)
    chosen = rng.integers(len(images), size=(count, MAX_DIGITS))
    lengths = rng.integers(1, MAX_DIGITS + 1, count)
    ends = np.cumsum(SIDE + rng.integers(MAX_GAP + 1, size=chosen.shape), axis=1)
    for strip, picks, stops, length in zip(columns, chosen, ends, lengths, strict=True):
        for pick, stop in zip(picks[:length], stops, strict=False):
            # The margin lets the first frame be centred on the first column.
            strip[WINDOW // 2 :][stop - SIDE : stop] = images[pick].T
    return Strips(columns, ends[np.arange(count), lengths - 1] // STRIDE, digits[chosen], lengths)


def initial_params(rng: np.random.Generator) -> Params:
    layers = itertools.pairwise(WIDTHS)
    return jax.device_put([(rng.normal(0, m**-0.5, (m, n)), np.zeros(n)) for m, n in layers])


@jax.jit
def read(params: Params, columns: Array) -> Array:
    """`[count, FRAMES, classes]` logits, from one small network slid along the strips."""
    windows = STRIDE * np.arange(FRAMES)[:, None] + np.arange(WINDOW)
    x = jnp.reshape(columns[:, windows], (len(columns), FRAMES, -1))
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    weight, bias = params[-1]
    return x @ weight + bias


def loss(params: Params, strips: Strips) -> Array:
    logits = read(params, strips.columns)
    return jax_ops.ctc_loss(
        logits, strips.frames, strips.labels, strips.lengths, blank=BLANK, reduction="mean"
    )


def decode(params: Params, strips: Strips) -> list[str]:
    """Takes each frame's best class, merges runs, and drops blanks."""
    paths = np.asarray(read(params, strips.columns)).argmax(-1)
    return [
        "".join(str(symbol) for symbol, _ in itertools.groupby(path[:frames]) if symbol != BLANK)
        for path, frames in zip(paths, strips.frames, strict=True)
    ]


def edit_distance(a: Sequence[str], b: Sequence[str]) -> int:
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, got {steps}")
    print(f"backend: {jax.default_backend()} ({jax.devices()[0].device_kind})")

    rng = np.random.default_rng(0)
    pixels, digits = load_digits(return_X_y=True)
    images = pixels.reshape(-1, SIDE, SIDE) / 16
    held_out, training = np.split(rng.permutation(len(images)), [HELD_OUT])
    unseen = make_strips(rng, images[held_out], digits[held_out], 500)
    images, digits = images[training], digits[training]

    optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    params = initial_params(rng)
    state = optimiser.init(params)

    @jax.jit
    def update(
        params: Params, state: optax.OptState, strips: Strips
    ) -> tuple[Params, optax.OptState, Array]:
        value, gradients = jax.value_and_grad(loss)(params, strips)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    for _ in (progress := trange(steps, desc="training")):
        params, state, value = update(params, state, make_strips(rng, images, digits, BATCH))
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)

    guesses = decode(params, unseen)
    truths = ["".join(map(str, x[:n])) for x, n in zip(unseen.labels, unseen.lengths, strict=True)]
    for truth, guess in zip(truths[:5], guesses, strict=False):
        print(f"{truth:>{MAX_DIGITS}} read as {guess}")
    error_rate = sum(map(edit_distance, truths, guesses)) / unseen.lengths.sum()
    print(f"held-out character error rate: {error_rate:.1%}")
    if error_rate >= TARGET:
        sys.exit(f"that is not below the {TARGET:.0%} expected")


if __name__ == "__main__":
    main()
