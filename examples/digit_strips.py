"""Reads strips of scikit-learn's digits with CTC or a transducer, never told where each one is."""

import argparse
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

Params = dict[str, Array]

SIDE = 8  # of a digit, in pixels
MAX_DIGITS, MAX_GAP = 6, 3
WINDOW, STRIDE = 12, 2  # A frame sees WINDOW columns, STRIDE further on than the last frame.
FRAMES = MAX_DIGITS * (SIDE + MAX_GAP) // STRIDE
BLANK, CLASSES = 10, 11
WIDTH = 128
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
    sizes = {"first": (WINDOW * SIDE, WIDTH), "second": (WIDTH, WIDTH), "head": (WIDTH, CLASSES)}
    params = {name: rng.normal(0, size[0] ** -0.5, size) for name, size in sizes.items()}
    params |= {f"{name}_bias": np.zeros(size[1]) for name, size in sizes.items()}
    tables = {"frame": FRAMES, "last": CLASSES, "count": MAX_DIGITS + 1}
    return jax.device_put(params | {name: np.zeros((n, WIDTH)) for name, n in tables.items()})


def layer(params: Params, name: str, x: Array) -> Array:
    return x @ params[name] + params[f"{name}_bias"]


def encode(params: Params, strips: Strips) -> Array:
    """`[count, FRAMES, WIDTH]`, from one small network slid along the strips."""
    windows = STRIDE * np.arange(FRAMES)[:, None] + np.arange(WINDOW)
    x = jnp.reshape(strips.columns[:, windows], (len(strips.columns), FRAMES, -1))
    return layer(params, "second", jax.nn.relu(layer(params, "first", x))) + params["frame"]


class Ctc:
    @staticmethod
    def logits(params: Params, strips: Strips) -> Array:
        return layer(params, "head", jax.nn.relu(encode(params, strips)))

    def loss(self, params: Params, strips: Strips) -> Array:
        logits = self.logits(params, strips)
        return jax_ops.ctc_loss(logits, *strips[1:], blank=BLANK, reduction="mean")

    def read(self, params: Params, strips: Strips) -> tuple[Array, Array]:
        """The digits, with -1 for none, and the true digits' alignment to the frames."""
        logits = self.logits(params, strips)
        digits, _ = jax_ops.ctc_greedy_decode(logits, strips.frames, blank=BLANK)
        return digits, jax_ops.ctc_align(logits, *strips[1:], blank=BLANK)[0]


class Transducer:
    @staticmethod
    def joint(params: Params, encoded: Array, last: Array, count: Array) -> Array:
        """The predictor knows the last digit and the count so far, which tells repeats apart."""
        return jax.nn.relu(encoded + params["last"][last] + params["count"][count])

    def loss(self, params: Params, strips: Strips) -> Array:
        last = jnp.pad(strips.labels, [(0, 0), (1, 0)], constant_values=BLANK)[:, None]
        encoded = encode(params, strips)[:, :, None]
        return jax_ops.linear_rnnt_loss(
            self.joint(params, encoded, last, jnp.arange(MAX_DIGITS + 1)),
            params["head"],
            *strips[1:],
            bias=params["head_bias"],
            blank=BLANK,
            reduction="mean",
        )

    def read(self, params: Params, strips: Strips) -> tuple[Array, Array]:
        """Greedily, with at most one digit a frame. The alignment is that of the digits read."""

        def step(state: Array, encoded: Array) -> tuple[Array, Array]:
            best = layer(params, "head", self.joint(params, encoded, *state)).argmax(-1)
            emitted = jnp.stack([best, jnp.minimum(state[1] + 1, MAX_DIGITS)])
            return jnp.where(best == BLANK, state, emitted), best

        start = jnp.tile(jnp.array([[BLANK], [0]]), len(strips.frames))
        _, paths = jax.lax.scan(step, start, encode(params, strips).swapaxes(0, 1))
        paths = jnp.where(np.arange(FRAMES) < strips.frames[:, None], paths.T, -1)
        return jnp.where(paths == BLANK, -1, paths), paths


MODELS: dict[str, Ctc | Transducer] = {"ctc": Ctc(), "transducer": Transducer()}


def draw(columns: np.ndarray, path: np.ndarray) -> None:
    """A strip, with each frame's class under the middle of its window."""
    path = path[path >= 0]
    for row in columns[WINDOW // 2 :][: len(path) * STRIDE + 1].T:
        print("".join(" .:*#"[round(4 * pixel)] for pixel in row))
    print("".join(f"{'-' if symbol == BLANK else symbol:<{STRIDE}}" for symbol in path))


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
    parser.add_argument("--loss", choices=MODELS, default="ctc", help="default: %(default)s")
    options = parser.parse_args()
    steps, model = options.steps, MODELS[options.loss]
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
        value, gradients = jax.value_and_grad(model.loss)(params, strips)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    for _ in (progress := trange(steps, desc="training")):
        params, state, value = update(params, state, make_strips(rng, images, digits, BATCH))
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)

    found, paths = jax.device_get(jax.jit(model.read)(params, unseen))
    guesses = ["".join(map(str, row[row >= 0])) for row in found]
    longest = unseen.lengths.argmax()
    draw(unseen.columns[longest], paths[longest])
    truths = ["".join(map(str, x[:n])) for x, n in zip(unseen.labels, unseen.lengths, strict=True)]
    for truth, guess in zip(truths[:5], guesses, strict=False):
        print(f"{truth:>{MAX_DIGITS}} read as {guess}")
    error_rate = sum(map(edit_distance, truths, guesses)) / unseen.lengths.sum()
    print(f"held-out character error rate: {error_rate:.1%}")
    if error_rate >= TARGET:
        sys.exit(f"that is not below the {TARGET:.0%} expected")


if __name__ == "__main__":
    main()
