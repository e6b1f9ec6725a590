"""Log-probabilities with their entropy, and distillation, on logits and on linear heads."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import plain_jax as plain
import torch_peers
from jax import Array
from linear_workloads import bare
from workloads import Workload, integers, normal

import jax_ops

TEMPERATURE, ENTROPY_BONUS = 0.7, 0.01


def _objective(f: Callable[..., Any], gradients: int) -> Callable[..., Any]:
    """`f` gives log-probabilities and entropies."""

    def mean(*args: Array) -> Array:
        found, entropy = f(*args)
        return found @ jnp.linspace(-1, 1, len(found)) + ENTROPY_BONUS * entropy.sum()

    return jax.value_and_grad(mean, range(gradients)) if gradients else f


def _head(rows: int, width: int, classes: int, dtype: str, seed: int = 0) -> list[Array]:
    return [
        normal((rows, width), dtype, seed),
        normal((width, classes), dtype, seed + 1, width**-0.5),
    ]


def _projecting(f: Callable[..., Any], dtype: str) -> dict[str, Callable[..., Any]]:
    """The usual forms of `f(project, *args)`."""
    forms = {"usual": partial(f, jnp.dot)}
    if dtype != "float32":
        wide = partial(jnp.dot, preferred_element_type=jnp.float32)
        forms["usual with float32 logits"] = partial(f, wide)
    return forms


def log_probs(rows: int, classes: int, dtype: str, gradient: bool) -> Workload:
    ours = partial(jax_ops.log_probs, return_entropy=True)
    forms = {"ours": ours, "usual": plain.usual_log_probs, "best JAX": plain.best_log_probs}
    return Workload(
        f"log_probs with entropy{' +grad' * gradient}, {rows} x {classes} {dtype}",
        lambda: [normal((rows, classes), dtype), integers((rows,), 0, classes)],
        3 if gradient else 1,
        {n: _objective(partial(f, temperature=TEMPERATURE), gradient) for n, f in forms.items()},
    )


def linear_log_probs(
    rows: int, width: int, classes: int, dtype: str, gradient: bool, softcap: float | None = None
) -> Workload:
    def usual(project: Callable[..., Array], hidden: Array, kernel: Array, ids: Array) -> Any:
        x = project(hidden, kernel)
        x = softcap * jnp.tanh(x.astype(jnp.float32) / softcap) if softcap else x
        return plain.usual_log_probs(x, ids, TEMPERATURE)

    options = {"temperature": TEMPERATURE, "return_entropy": True, "softcap": softcap}
    ours, note = partial(jax_ops.linear_log_probs, **options), ", softcap" * bool(softcap)
    forms, head = (
        {"ours": ours} | _projecting(usual, dtype),
        partial(_head, rows, width, classes, dtype),
    )
    return Workload(
        f"linear_log_probs with entropy{' +grad' * gradient}{note}, "
        f"{rows} x {width} x {classes} {dtype}",
        lambda: [*head(), integers((rows,), 0, classes)],
        None,
        {name: _objective(f, 2 * gradient) for name, f in forms.items()},
        dict
        if softcap
        else partial(torch_peers.linear_log_probs, gradient, TEMPERATURE, ENTROPY_BONUS),
        (partial(bare, 2 * gradient), head),
    )


def many_ids(rows: int, width: int, classes: int, dtype: str, count: int) -> Workload:
    """The loss is a cross-entropy with a teacher's top classes, as in top-k distillation."""

    def usual(project: Callable[..., Array], hidden: Array, kernel: Array, ids: Array) -> Array:
        x = project(hidden, kernel).astype(jnp.float32)
        return jnp.take_along_axis(x, ids, -1) - jax.nn.logsumexp(x, -1, keepdims=True)

    def loss(f: Callable[..., Array], *args: Array) -> Array:
        return -(f(*args) @ jax.nn.softmax(jnp.linspace(4, 0, count))).mean()

    forms = {"ours": jax_ops.linear_log_probs} | _projecting(usual, dtype)
    head = partial(_head, rows, width, classes, dtype)
    return Workload(
        f"linear_log_probs of {count} ids +grad, {rows} x {width} x {classes} {dtype}",
        lambda: [*head(), integers((rows, count), 0, classes)],
        None,
        {name: jax.value_and_grad(partial(loss, f), (0, 1)) for name, f in forms.items()},
        products=(partial(bare, 2), head),
    )


def distillation(
    rows: int, classes: int, dtype: str, divergence: str, temperature: float = 1.0
) -> Workload:
    options = {"divergence": divergence, "temperature": temperature}
    forms = {
        "ours": partial(jax_ops.distillation_loss, reduction="mean"),
        "usual": plain.usual_distillation,
    }
    note = ", temperature" * (temperature != 1)
    return Workload(
        f"distillation {divergence} mean +grad{note}, {rows} x {classes} {dtype}",
        lambda: [normal((rows, classes), dtype, seed) for seed in range(2)],
        3,
        {n: jax.value_and_grad(partial(f, **options)) for n, f in forms.items()},
        dict if note else partial(torch_peers.distillation, divergence),
    )


def linear_distillation(
    rows: int,
    widths: tuple[int, int],
    classes: int,
    dtype: str,
    divergence: str = "forward_kl",
    rounded: bool = False,
) -> Workload:
    def inputs() -> list[Array]:
        return [x for i in range(2) for x in _head(rows, widths[i], classes, dtype, 2 * i)]

    def usual(project: Callable[..., Array], *arrays: Array) -> Array:
        return plain.usual_distillation(project(*arrays[:2]), project(*arrays[2:]), divergence)

    logits_dtype, note = (dtype, f", {dtype} logits") if rounded else (None, "")
    ours = partial(
        jax_ops.linear_distillation_loss,
        divergence=divergence,
        reduction="mean",
        logits_dtype=logits_dtype,
    )
    return Workload(
        f"linear_distillation {divergence} +grad{note}, "
        f"{rows} x {widths[0]} and {widths[1]} x {classes} {dtype}",
        inputs,
        None,
        {
            n: jax.value_and_grad(f, (0, 1))
            for n, f in ({"ours": ours} | _projecting(usual, dtype)).items()
        },
        dict if rounded else partial(torch_peers.linear_distillation, divergence),
        (lambda *arrays: (bare(2, *arrays[:2]), bare(0, *arrays[2:])), inputs),
    )


def _each(rows: int, widths: tuple[int, int], classes: int, dtype: str) -> Iterator[Workload]:
    for gradient in False, True:
        yield log_probs(rows, classes, dtype, gradient)
    for divergence in "forward_kl", "reverse_kl", "jsd":
        yield distillation(rows, classes, dtype, divergence)
    for gradient in False, True:
        yield linear_log_probs(rows, widths[0], classes, dtype, gradient)
    yield linear_distillation(rows, widths, classes, dtype)


def for_gpu() -> Iterator[Workload]:
    yield from _each(8192, (1024, 4096), 151936, "bfloat16")
    yield linear_distillation(8192, (1024, 4096), 151936, "bfloat16", rounded=True)
    for divergence in "reverse_kl", "jsd":
        yield linear_distillation(8192, (1024, 4096), 151936, "bfloat16", divergence)
    yield linear_log_probs(8192, 1024, 151936, "bfloat16", True, softcap=30.0)
    for count in 64, 256:
        yield many_ids(8192, 1024, 151936, "bfloat16", count)
    yield distillation(8192, 151936, "bfloat16", "forward_kl", temperature=2.0)
    for classes in 50257, 128256, 262144:
        yield distillation(8192, classes, "bfloat16", "forward_kl")
    for gradient in False, True:
        yield linear_log_probs(8192, 4096, 131072, "bfloat16", gradient)


def for_cpu() -> Iterator[Workload]:
    for dtype in "float32", "bfloat16":
        yield from _each(1024, (128, 256), 16384, dtype)


def tiny() -> Iterator[Workload]:
    yield from _each(16, (8, 16), 128, "bfloat16")
    yield many_ids(16, 8, 128, "bfloat16", 4)
