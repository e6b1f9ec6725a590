"""Loss and gradients of GPT-2 small: one model, run with the usual operators and with ours."""

import argparse
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import measure
import plain_jax as plain
from jax import Array
from workloads import integers, normal

import jax_ops


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int = 12
    width: int = 768
    vocabulary: int = 50304
    batch: int = 32
    length: int = 512
    head_width: int = 64


@dataclasses.dataclass(frozen=True)
class Version:
    add_norm: Callable[..., tuple[Array, Array]]
    loss: Callable[[Array, Array, Array], Array]


def _fused_add_norm(key: Array, x: Array, residual: Array, *parameters: Array, rate: float) -> Any:
    bias, scale, offset = parameters
    return jax_ops.dropout_add_norm(key, x, residual, rate, bias=bias, scale=scale, offset=offset)


def _usual_loss(hidden: Array, table: Array, labels: Array) -> Array:
    return plain.usual_softmax(hidden @ table.T, labels).mean()


_usual_add_norm = partial(plain.dropout_add_norm, plain.usual_dropout)
_fused_loss = partial(jax_ops.linear_cross_entropy, transpose_kernel=True, reduction="mean")
VERSIONS = {
    "usual": Version(_usual_add_norm, _usual_loss),
    "best JAX": Version(
        partial(plain.dropout_add_norm, plain.best_dropout),
        lambda hidden, table, labels: plain.best_softmax_mean(hidden @ table.T, labels),
    ),
    "with dropout_add_norm": Version(_fused_add_norm, _usual_loss),
    "with linear_cross_entropy": Version(_usual_add_norm, _fused_loss),
    "with both": Version(_fused_add_norm, _fused_loss),
}


def initial_parameters(size: Size, dtype: str) -> Any:
    seeds, h = iter(range(10**6)), size.width

    def weights(*shape: int) -> Array:
        return normal(shape, dtype, next(seeds), 0.02)

    def joint() -> list[Array]:
        """A branch's output bias, and the scale and offset of the norm after it."""
        return [weights(h), 1 + weights(h), weights(h)]

    def layer() -> dict[str, Any]:
        return {
            "qkv": (weights(h, 3 * h), weights(3 * h)),
            "attention_out": (weights(h, h), joint()),
            "up": (weights(h, 4 * h), weights(4 * h)),
            "down": (weights(4 * h, h), joint()),
        }

    return {
        "tokens": weights(size.vocabulary, h),
        "positions": weights(size.length, h),
        "first_norm": joint()[1:],
        "layers": [layer() for _ in range(size.layers)],
    }


def loss(
    version: Version, size: Size, rate: float, params: Any, key: Array, tokens: Array
) -> Array:
    keys = iter(jax.random.split(key, 2 * size.layers))
    stream = params["tokens"][tokens[:, :-1]] + params["positions"]
    x = plain.layer_norm(stream, *params["first_norm"]).astype(stream.dtype)
    attention = "cudnn" if measure.on_gpu() else None
    for layer in params["layers"]:
        qkv = x @ layer["qkv"][0] + layer["qkv"][1]
        heads = jnp.unstack(qkv.reshape(*x.shape[:2], 3, -1, size.head_width), axis=2)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True, implementation=attention)
        kernel, joint = layer["attention_out"]
        branch = mixed.reshape(x.shape) @ kernel
        x, stream = version.add_norm(next(keys), branch, stream, *joint, rate=rate)
        kernel, joint = layer["down"]
        branch = jax.nn.gelu(x @ layer["up"][0] + layer["up"][1]) @ kernel
        x, stream = version.add_norm(next(keys), branch, stream, *joint, rate=rate)
    return version.loss(x, params["tokens"], tokens[:, 1:])


def step(version: Version, size: Size, rate: float) -> Callable[..., Any]:
    return jax.value_and_grad(partial(loss, version, size, rate))


def inputs(size: Size, dtype: str) -> list[Any]:
    tokens = integers((size.batch, size.length + 1), 0, size.vocabulary)
    return [initial_parameters(size, dtype), jax.random.PRNGKey(0), tokens]


def difference_without_dropout(name: str, size: Size, dtype: str) -> tuple[float, float]:
    """From the usual version: in the loss, and in the worst gradient, relative to their norms."""
    args = inputs(size, dtype)
    usual, other = (jax.jit(step(VERSIONS[n], size, 0.0))(*args) for n in ("usual", name))

    def relative(a: Array, b: Array) -> float:
        a, b = jax.device_get(a).astype(float), jax.device_get(b).astype(float)
        return float((((a - b) ** 2).sum() / (a**2).sum()) ** 0.5)

    in_loss, *in_gradients = jax.tree.leaves(jax.tree.map(relative, usual, other))
    return in_loss, max(in_gradients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in dataclasses.fields(Size):
        parser.add_argument(f"--{field.name}", type=int, default=field.default)
    size = Size(**vars(parser.parse_args()))
    args = inputs(size, "bfloat16")
    print(
        "| version | ms | speed / usual | temporary MiB | memory / usual |\n" + "| --- " * 5 + "|"
    )
    results: dict[str, Any] = {}
    for name, version in VERSIONS.items():
        timing = results[name] = measure.measure_jax(step(version, size, 0.1), args)
        speed = results["usual"].milliseconds / timing.milliseconds
        memory = timing.temporary_mib / results["usual"].temporary_mib
        print(
            f"| {name} | {timing.milliseconds:.1f} | {speed:.2f} | {timing.temporary_mib:.0f} "
            f"| {memory:.2f} |",
            flush=True,
        )
    in_loss, in_gradients = difference_without_dropout("with both", size, "bfloat16")
    print(f"\nWith dropout off, ours differs from usual by {in_loss:.1e} in the loss, ", end="")
    print(f"and by at most {in_gradients:.1e} in a parameter's gradient.")
    if not (in_loss < 1e-3 and in_gradients < 5e-2):
        raise SystemExit("That is more than bfloat16 rounding explains.")


if __name__ == "__main__":
    main()
