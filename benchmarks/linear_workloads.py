"""The linear loss's workloads. Their floor is XLA's bare matmuls, with no loss at all."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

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
    with_torch: bool = True,
) -> Workload:
    """`form` is "mean", "unreduced then weighted" or "vmap of means"."""

    def operands(rows: int, classes: int, kernel_dtype: str) -> list[Array]:
        return [
            normal((rows, width), dtype),
            normal((width, classes), kernel_dtype, 1, width**-0.5),
        ]

    def inputs() -> list[Array]:
        ignored = np.random.default_rng(1).permutation(rows) >= kept * rows
        labels = jnp.where(ignored, -100, integers((rows,), 0, classes))
        return [*operands(rows, classes, "float32" if master else dtype), labels]

    def usual(
        hidden: Array, kernel: Array, y: Array, reduction: str, logits_dtype: Any = None
    ) -> Array:
        x = jnp.dot(hidden, kernel.astype(dtype), preferred_element_type=logits_dtype)
        if softcap:
            x = softcap * jnp.tanh(x.astype(jnp.float32) / softcap)
        losses = plain.usual_softmax(x, jnp.maximum(y, 0), smoothing) * (y >= 0)
        return losses if reduction == "none" else losses.sum() / (y >= 0).sum()

    def in_form(f: Callable[..., Array], hidden: Array, kernel: Array, y: Array) -> Array:
        if form == "mean":
            return f(hidden, kernel, y, reduction="mean")
        if form == "vmap of means":
            examples = hidden.reshape(16, -1, width), kernel, y.reshape(16, -1)
            return jax.vmap(partial(f, reduction="mean"), (0, None, 0))(*examples).mean()
        return f(hidden, kernel, y, reduction="none") @ jnp.linspace(0.5, 1.5, rows)

    options = {"compute_dtype": dtype, "softcap": softcap, "label_smoothing": smoothing}
    losses = {"ours": partial(jax_ops.linear_cross_entropy, **options), "usual": usual}
    if dtype != "float32":
        losses["usual with float32 logits"] = partial(usual, logits_dtype=jnp.float32)
    contenders = {name: partial(in_form, f) for name, f in losses.items()}
    notes = {
        f"{kept:.0%} kept": kept < 1,
        "float32 kernel": master,
        "softcap": softcap,
        "smoothed": smoothing,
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
        torch if with_torch and form == "mean" else dict,
        (partial(bare, gradients), aligned),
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


def for_cpu() -> Iterator[Workload]:
    for dtype in "float32", "bfloat16":
        sized = partial(linear, 2048, 256, 16384, dtype)
        yield from (sized(), sized(kept=0.45), sized(gradients=0))
        yield sized(form="unreduced then weighted")


def tiny() -> Iterator[Workload]:
    sized = partial(linear, 64, 16, 128)
    yield from (sized(), sized(gradients=0), sized(gradients=1, kept=0.45))
    yield sized(master=True, softcap=30.0, smoothing=0.1)
    yield from (sized(form=form) for form in ("unreduced then weighted", "vmap of means"))
