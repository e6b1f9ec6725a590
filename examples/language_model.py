"""Trains a small transformer on a file's bytes, with dropout_add_norm and linear_cross_entropy.

To try --mesh 2x2 on a CPU, set XLA_FLAGS=--xla_force_host_platform_device_count=4.
"""

import argparse
import pydoc_data.topics
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import trange

import jax_ops

Params = dict[str, Any]

VOCABULARY = 256
WIDTH, HEADS, LAYERS = 64, 4, 2
BATCH, CONTEXT = 16, 64
RATE = 0.05
HELD_OUT_SHARE = 10  # The last tenth of the file is held out.


def initial_params(rng: np.random.Generator, mesh: Mesh, fsdp: bool) -> Params:
    """The head is split by vocabulary, and with `fsdp` every parameter over the data axis too.

    The model's code never sees the mesh.
    """
    data = "data" if fsdp else None

    def placed(x: np.ndarray, *axes: str | None) -> Array:
        return jax.device_put(x.astype(np.float32), NamedSharding(mesh, P(*axes)))

    def matrix(rows: int, columns: int, column_axis: str | None = None) -> Array:
        return placed(rng.normal(0, 0.5 * rows**-0.5, (rows, columns)), data, column_axis)

    def layer() -> Params:
        return {
            "qkv": matrix(WIDTH, 3 * WIDTH),
            "out": matrix(WIDTH, WIDTH),
            "up": matrix(WIDTH, 4 * WIDTH),
            "down": matrix(4 * WIDTH, WIDTH),
            "gains": placed(np.ones((2, WIDTH)), None, data),
        }

    return {
        "bytes": matrix(VOCABULARY, WIDTH),
        "positions": matrix(CONTEXT, WIDTH),
        "layers": [layer() for _ in range(LAYERS)],
        "head": matrix(WIDTH, VOCABULARY, "vocabulary"),
    }


def attention(layer: Params, x: Array) -> Array:
    q, k, v = jnp.split((x @ layer["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["out"]


def feed_forward(layer: Params, x: Array) -> Array:
    return jax.nn.relu(x @ layer["up"]) @ layer["down"]


@jax.jit
def loss(params: Params, text: Array, key: Array | None = None) -> Array:
    """The mean loss of each next byte, in nats. Without a key there is no dropout."""
    keys = iter([None] * (2 * LAYERS + 1) if key is None else jax.random.split(key, 2 * LAYERS + 1))

    def join(branch: Array, stream: Array, gain: Array | None = None) -> tuple[Array, Array]:
        # One call ends a branch and normalises the input of the next.
        return jax_ops.dropout_add_norm(
            next(keys), branch, stream, RATE, scale=gain, norm="rms", deterministic=key is None
        )

    embedded = params["bytes"][text[:, :-1]]
    x, stream = join(embedded, jnp.broadcast_to(params["positions"], embedded.shape))
    for layer in params["layers"]:
        x, stream = join(attention(layer, x), stream, layer["gains"][0])
        x, stream = join(feed_forward(layer, x), stream, layer["gains"][1])
    return jax_ops.linear_cross_entropy(x, params["head"], text[:, 1:], reduction="mean")


def read_text(name: str) -> np.ndarray:
    try:
        text = Path(name).read_bytes()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error.strerror}") from error
    if len(text) < (least := HELD_OUT_SHARE * (CONTEXT + 1)):
        raise argparse.ArgumentTypeError(f"{name} is too short: {len(text)} bytes, needs {least}")
    return np.frombuffer(text, np.uint8)


def make_mesh(shape: str) -> Mesh:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", shape)):
        raise argparse.ArgumentTypeError(f"expected two positive sizes such as 2x2, got {shape}")
    data, vocabulary = map(int, match.groups())
    if BATCH % data or VOCABULARY % vocabulary:
        raise argparse.ArgumentTypeError(
            f"{shape} must divide the batch of {BATCH} and the vocabulary of {VOCABULARY}"
        )
    if (count := data * vocabulary) > jax.device_count():
        raise argparse.ArgumentTypeError(
            f"{shape} needs {count} devices, but JAX has {jax.device_count()}. On a CPU, set "
            f"XLA_FLAGS=--xla_force_host_platform_device_count={count}"
        )
    return Mesh(np.reshape(jax.devices()[:count], (data, vocabulary)), ("data", "vocabulary"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file",
        nargs="?",
        type=read_text,
        default=pydoc_data.topics.__file__,
        help="default: the text of Python's help()",
    )
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument(
        "--mesh", type=make_mesh, default="1x1", metavar="DATAxVOCAB", help="default: %(default)s"
    )
    parser.add_argument("--fsdp", action="store_true", help="split the parameters over DATA too")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    print(f"backend: {jax.default_backend()}, mesh: {dict(args.mesh.shape)}")

    rng = np.random.default_rng(0)
    training, held_out = np.split(args.file, [-(len(args.file) // HELD_OUT_SHARE)])

    def sample(text: np.ndarray, count: int) -> Array:
        starts = rng.integers(len(text) - CONTEXT, size=(count, 1))
        passages = text[starts + np.arange(CONTEXT + 1)].astype(np.int32)
        return jax.device_put(passages, NamedSharding(args.mesh, P("data")))

    unseen = sample(held_out, 4 * BATCH)
    optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, args.steps, 0.1))
    params = initial_params(rng, args.mesh, args.fsdp)
    with jax.set_mesh(args.mesh):
        state = optimiser.init(params)

    @jax.jit
    def update(
        params: Params, state: optax.OptState, text: Array, step: int
    ) -> tuple[Params, optax.OptState, Array]:
        key = jax.random.fold_in(jax.random.key(0), step)
        value, gradients = jax.value_and_grad(loss)(params, text, key)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    print(f"step 0: held-out loss {loss(params, unseen):.4f}")
    for step in (progress := trange(1, args.steps + 1, desc="training")):
        params, state, value = update(params, state, sample(training, BATCH), step)
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)
        if step % max(args.steps // 5, 1) == 0 or step == args.steps:
            progress.write(f"step {step}: held-out loss {loss(params, unseen):.4f}")


if __name__ == "__main__":
    main()
