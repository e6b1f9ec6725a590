"""Tokens per second of a decoder's whole generation loop, with each way to sample."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import measure
import plain_sampling as plain
from fine_tuning_step import HEAD_WIDTH, SIZES, Size, forward, initial_parameters
from jax import Array
from workloads import integers

import jax_ops


def generate(
    sample: Callable[..., Array], size: Size, length: int, params: Any, first_tokens: Array
) -> Array:
    """Draws `length` tokens for each sequence, with a cache of keys and values."""

    def step(state: tuple[Array, list], position: Array) -> tuple[tuple[Array, list], Array]:
        (tokens, caches), updated = state, []

        def attend(query: Array, *new: Array) -> Array:
            pairs = zip(caches[len(updated)], new, strict=True)
            updated.append(
                [jax.lax.dynamic_update_slice_in_dim(*pair, position, 1) for pair in pairs]
            )
            is_visible = jnp.arange(length)[None, None, None] <= position
            return jax.nn.dot_product_attention(query, *updated[-1], mask=is_visible)

        logits = forward(size, params, tokens[:, None], attend)[:, 0] @ params["tokens"].T
        drawn = sample(jax.random.fold_in(jax.random.key(0), position), logits)
        return (drawn, updated), drawn

    empty = jnp.zeros((len(first_tokens), length, size.key_heads, HEAD_WIDTH), "bfloat16")
    start = first_tokens, [[empty, empty] for _ in range(size.layers)]
    return jax.lax.scan(step, start, jnp.arange(length))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", choices=SIZES, default="270M")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--top-p", type=float, default=0.95)
    options = parser.parse_args()
    size = SIZES[options.size]
    args = initial_parameters(size), integers((options.batch,), 0, size.vocabulary)

    print("| sampler | ms per step | tokens per second | speed / usual |\n" + "| --- " * 4 + "|")
    times = {}
    samplers = {"usual": plain.usual_sample, "best JAX": plain.best_sample, "ours": jax_ops.sample}
    for name, sample in samplers.items():
        sample = partial(sample, temperature=0.7, top_p=options.top_p)
        loop = measure.measure_jax(partial(generate, sample, size, options.length), args)
        times[name] = loop.milliseconds / options.length
        rate, speed = 1e3 * options.batch / times[name], times["usual"] / times[name]
        print(f"| {name} | {times[name]:.3g} | {rate:.0f} | {speed:.2f} |", flush=True)


if __name__ == "__main__":
    main()
