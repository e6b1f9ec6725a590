"""The linear loss's workloads. Their floor is XLA's bare matmuls, with no loss at all."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import plain_jax as plain
import torch_peers
from jax import Array
from workloads import Workload, integers, normal

import jax_ops

_ASKED = {0: "value", 1: "+grad of hidden", 2: "+grad"}


def bare(gradients: int, hidden: Array, kernel: Array) -> Any:
    logits = hidden @ kernel
    return (logits @ kernel.T, hidden.T @ logits)[:gradients] or logits


def linear(
    rows: int,
    width: int,
    classes: int,
    dtype: str = "bfloat16",
    *,
    form: str = "mean",
    gradients: int = 2,
    kept: float = 1.0,
    master: bool = False,
    softcap: float | None = None,
    smoothing: float = 0.0,
    temperature: float = 1.0,
    hidden_dtype: str | None = None,
    ampere: bool = False,
    with_torch: bool = True,
) -> Workload:
    """`form` is "mean", "unreduced then weighted" or "vmap of means".

    The matmuls are in `dtype`, and so are the inputs unless `master` or `hidden_dtype` is given.
    """

    def operands(rows: int, classes: int, kernel_dtype: str) -> list[Array]:
        return [
            normal((rows, width), dtype),
            normal((width, classes), kernel_dtype, 1, width**-0.5),
        ]

    def inputs() -> list[Array]:
        ignored = np.random.default_rng(1).permutation(rows) >= kept * rows
        labels = jnp.where(ignored, -100, integers((rows,), 0, classes))
        hidden, kernel = operands(rows, classes, "float32" if master else dtype)
        return [hidden.astype(hidden_dtype or dtype), kernel, labels]

    def usual(
        hidden: Array, kernel: Array, y: Array, reduction: str, logits_dtype: Any = None
    ) -> Array:
        x = jnp.dot(hidden, kernel.astype(dtype), preferred_element_type=logits_dtype)
        if softcap:
            x = softcap * jnp.tanh(x.astype(jnp.float32) / softcap)
        if temperature != 1:
            x = x.astype(jnp.float32) / temperature
        losses = plain.usual_softmax(x, jnp.maximum(y, 0), smoothing) * (y >= 0)
        return losses if reduction == "none" else losses.sum() / (y >= 0).sum()

    def in_form(f: Callable[..., Array], hidden: Array, kernel: Array, y: Array) -> Array:
        if form == "mean":
            return f(hidden, kernel, y, reduction="mean")
        if form == "vmap of means":
            examples = hidden.reshape(16, -1, width), kernel, y.reshape(16, -1)
            return jax.vmap(partial(f, reduction="mean"), (0, None, 0))(*examples).mean()
        return f(hidden, kernel, y, reduction="none") @ jnp.linspace(0.5, 1.5, rows)

    def ours(*args: Array, reduction: str) -> Array:
        options = {"softcap": softcap, "label_smoothing": smoothing, "temperature": temperature}
        with mock.patch.dict(os.environ, {"JAX_OPS_TENSOR_CORES": "ampere"} if ampere else {}):
            return jax_ops.linear_cross_entropy(
                *args, reduction=reduction, compute_dtype=dtype if master else None, **options
            )

    losses = {"ours": ours, "usual": usual}
    if dtype != "float32":
        losses["usual with float32 logits"] = partial(usual, logits_dtype=jnp.float32)
    contenders = {name: partial(in_form, f) for name, f in losses.items()}
    notes = {
        f"{kept:.0%} kept": kept < 1,
        "float32 kernel": master,
        "softcap": softcap,
        "smoothed": smoothing,
        "temperature": temperature != 1,
        f"{hidden_dtype} hidden": hidden_dtype,
        "ampere route": ampere,
    }
    if form == "mean" and not any(notes.values()):
        contenders["best JAX"] = lambda hidden, kernel, y: plain.best_softmax_mean(
            hidden @ kernel, y
        )
    if gradients:
        contenders = {n: jax.value_and_grad(f, range(gradients)) for n, f in contenders.items()}
    words = [f"linear {form} {_ASKED[gradients]}", *filter(notes.get, notes)]
    aligned = partial(operands, -(-int(kept * rows) // 64) * 64, -(-classes // 128) * 128, dtype)
    torch = partial(torch_peers.linear, gradients, softcap, smoothing)
    return Workload(
        f"{', '.join(words)}, {rows} x {width} x {classes} {dtype}",
        inputs,
        None,
        contenders,
        torch if with_torch and form == "mean" and temperature == 1 and not hidden_dtype else dict,
        (partial(bare, gradients), aligned),
    )


def lora(rows: int, width: int, classes: int, dtype: str, rank: int) -> Workload:
    """The head is frozen, so the floor is its first matmul and the one for hidden's gradient."""

    def head() -> list[Array]:
        return [normal((rows, width), dtype), normal((width, classes), dtype, 1, width**-0.5)]

    def inputs() -> list[Array]:
        down, up = (
            normal((width, rank), dtype, 2, width**-0.5),
            normal((rank, classes), dtype, 3, 0.1),
        )
        return [*head(), down, up, integers((rows,), 0, classes)]

    def model(hidden: Array, kernel: Array, down: Array, up: Array) -> Array:
        return hidden @ kernel + hidden @ down @ up

    def ours(*args: Array) -> Array:
        logits = jax_ops.lazy_logits(model, *args[:-1])
        return jax_ops.softmax_cross_entropy(logits, args[-1], reduction="mean")

    def usual(*args: Array) -> Array:
        return plain.usual_softmax(model(*args[:-1]), args[-1]).mean()

    return Workload(
        f"linear mean +grad, LoRA of rank {rank}, {rows} x {width} x {classes} {dtype}",
        inputs,
        None,
        {n: jax.value_and_grad(f, (0, 2, 3)) for n, f in {"ours": ours, "usual": usual}.items()},
        products=(partial(bare, 1), head),
    )


def for_gpu() -> Iterator[Workload]:
    usual = (16384, 768, 50304), (16384, 1024, 151936), (8192, 2304, 256000), (8192, 4096, 128256)
    for gradients in 2, 0:
        yield from (linear(*sizes, gradients=gradients) for sizes in usual)
    yield linear(65536, 4096, 128256, with_torch=False)
    yield linear(16384, 768, 50257)
    yield linear(8192, 1024, 151936, gradients=1)
    yield linear(8192, 1024, 151936, master=True)
    yield linear(8192, 1024, 151936, softcap=30.0, smoothing=0.1)
    for rows in 8192, 16384:
        yield linear(rows, 1024, 151936, form="unreduced then weighted")
    yield linear(16384, 1024, 151936, form="vmap of means")
    for kept in 0.45, 0.15:
        yield linear(16384, 1024, 151936, kept=kept)
    qwen = partial(linear, 8192, 1024, 151936)
    yield from (qwen(), qwen("float16"), qwen("float32"), qwen("float32", gradients=0))
    yield qwen("float32", hidden_dtype="bfloat16")
    yield linear(16384, 1024, 151936, "float16")
    yield linear(8192, 896, 151936, softcap=30.0, smoothing=0.1)
    yield qwen(softcap=30.0, smoothing=0.1, temperature=0.7)
    yield lora(8192, 1024, 151936, "bfloat16", rank=16)
    forced = partial(qwen, ampere=True, with_torch=False)
    yield from (forced(), forced(gradients=0), forced(kept=0.45))


def for_cpu() -> Iterator[Workload]:
    for dtype in "float32", "bfloat16":
        sized = partial(linear, 2048, 256, 16384, dtype)
        yield from (sized(), sized(kept=0.45), sized(gradients=0))
        yield sized(form="unreduced then weighted")


def tiny() -> Iterator[Workload]:
    sized = partial(linear, 64, 16, 128)
    yield from (sized(), sized(gradients=0), sized(gradients=1, kept=0.45))
    yield sized(master=True, softcap=30.0, smoothing=0.1, temperature=0.7)
    yield lora(64, 16, 128, "bfloat16", rank=4)
    yield from (sized(form=form) for form in ("unreduced then weighted", "vmap of means"))
