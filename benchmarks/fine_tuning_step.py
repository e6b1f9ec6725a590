"""Loss and gradients of a decoder with a tied table, on a batch whose prompts are masked."""

import argparse
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import measure
import numpy as np
import plain_jax as plain
from jax import Array
from workloads import integers, normal

import jax_ops

HEAD_WIDTH = 128


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    width: int
    query_heads: int
    key_heads: int
    inner_width: int
    vocabulary: int


# The sizes of Gemma 3 270M and Qwen3 0.6B. The first has half as many heads, twice as wide.
SIZES = {
    "270M": Size(18, 640, 8, 2, 2048, 262144),
    "0.6B": Size(28, 1024, 16, 8, 3072, 151936),
    "tiny": Size(2, 64, 2, 1, 128, 1000),
}


def _usual_loss(hidden: Array, table: Array, labels: Array, weights: Array) -> Array:
    return (plain.usual_softmax(hidden @ table.T, labels) * weights).sum() / weights.sum()


def _fused_loss(hidden: Array, table: Array, labels: Array, weights: Array) -> Array:
    return jax_ops.linear_cross_entropy(
        hidden, table, labels, weights=weights, transpose_kernel=True, reduction="mean"
    )


def initial_parameters(size: Size) -> Any:
    seeds, h = iter(range(10**6)), size.width

    def weights(*shape: int) -> Array:
        return normal(shape, "bfloat16", next(seeds), 0.02)

    def layer() -> dict[str, Array]:
        return {
            "gains": 1 + weights(2, h),
            "qkv": weights(h, (size.query_heads + 2 * size.key_heads) * HEAD_WIDTH),
            "attention_out": weights(size.query_heads * HEAD_WIDTH, h),
            "gate_and_up": weights(h, 2 * size.inner_width),
            "down": weights(size.inner_width, h),
        }

    layers = [layer() for _ in range(size.layers)]
    return {"tokens": weights(size.vocabulary, h), "layers": layers, "gain": 1 + weights(h)}


def _rms_norm(x: Array, gain: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * gain).astype(x.dtype)


def forward(size: Size, params: Any, tokens: Array, attend: Callable[..., Array]) -> Array:
    """Returns the last hidden states. Each layer calls attend(queries, keys, values)."""
    stream = params["tokens"][tokens]
    for layer in params["layers"]:
        qkv = _rms_norm(stream, layer["gains"][0]) @ layer["qkv"]
        starts = [size.query_heads, size.query_heads + size.key_heads]
        heads = jnp.split(qkv.reshape(*tokens.shape, -1, HEAD_WIDTH), starts, axis=2)
        stream += attend(*heads).reshape(*tokens.shape, -1) @ layer["attention_out"]
        gate, up = jnp.split(_rms_norm(stream, layer["gains"][1]) @ layer["gate_and_up"], 2, -1)
        stream += (jax.nn.silu(gate) * up) @ layer["down"]
    return _rms_norm(stream, params["gain"])


def loss(head: Callable[..., Array], size: Size, params: Any, tokens: Array, kept: Array) -> Array:
    implementation = "cudnn" if measure.on_gpu() else None
    attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation=implementation)
    return head(
        forward(size, params, tokens[:, :-1], attend), params["tokens"], tokens[:, 1:], kept
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", choices=SIZES, default="270M")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--kept", type=float, default=0.45, help="the share of tokens with a loss")
    options = parser.parse_args()
    size, (batch, length) = SIZES[options.size], (options.batch, options.length)
    # Prompts of different lengths, around the mean that leaves that share.
    spread = min(options.kept, 1 - options.kept) * np.linspace(-0.5, 0.5, batch + 2)[1:-1, None]
    kept = jnp.asarray(np.arange(length) >= (1 - options.kept + spread) * length)
    args = initial_parameters(size), integers((batch, length + 1), 0, size.vocabulary), kept

    print("| version | loss | ms | speed / usual | temporary MiB |\n" + "| --- " * 5 + "|")
    times = {}
    for name, head in ("usual", _usual_loss), ("with linear_cross_entropy", _fused_loss):
        f = partial(loss, head, size)
        timing = measure.measure_jax(jax.value_and_grad(f), args)
        times[name] = timing.milliseconds
        print(
            f"| {name} | {jax.jit(f)(*args):.4f} | {timing.milliseconds:.1f} "
            f"| {times['usual'] / timing.milliseconds:.2f} | {timing.temporary_mib:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
