"""What the benchmark times. Inputs are made only when a workload runs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import plain_jax as plain
import torch_peers
from jax import Array

import jax_ops

Contenders = dict[str, Callable[..., Any]]


@dataclasses.dataclass
class Workload:
    name: str
    inputs: Callable[[], Sequence[Array]]
    # Passes over the largest input that the job cannot do without, or None if memory is no limit.
    passes: float | None
    contenders: Contenders
    torch: Callable[[], Contenders] = dict
    # In place of passes: matmuls that the job cannot do without, and their inputs.
    products: tuple[Callable[..., Any], Callable[[], Sequence[Array]]] | None = None
    # A program repeats a short job this often, on separate inputs, to hide the host's cost.
    steps: int = 1


@functools.partial(jax.jit, static_argnums=(0, 1))
def normal(shape: tuple[int, ...], dtype: str, seed: int = 0, scale: float = 1.0) -> Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def integers(shape: tuple[int, ...], low: int, high: int) -> Array:
    return jnp.asarray(np.random.default_rng(0).integers(low, high, shape, np.int32))


def with_backward(f: Callable[..., Any], *wrt: int) -> Callable[..., Any]:
    """Takes the cotangents after the arguments, and gives the outputs and the gradients."""

    def run(*args: Any) -> Any:
        def g(*chosen: Array) -> Any:
            given = dict(zip(wrt, chosen, strict=True))
            return f(*(given.get(i, x) for i, x in enumerate(args[:-1])))

        outputs, pullback = jax.vjp(g, *(args[i] for i in wrt))
        return outputs, pullback(args[-1])

    return run


def each(transform: Callable[[Any], Any], contenders: Contenders) -> Contenders:
    return {name: transform(f) for name, f in contenders.items()}


def scaling(rows: int, width: int, dtype: str) -> Iterator[Workload]:
    x = partial(normal, (rows, width), dtype)
    yield Workload(
        f"scale, {rows} x {width} {dtype}",
        lambda: [x()],
        2,
        {"ours": lambda x: jax_ops.scale(x, 1.5, 0.5), "usual": lambda x: 1.5 * x + 0.5},
    )
    yield Workload(
        f"label_smooth with prior, {rows} x {width} {dtype}",
        lambda: [x(), normal((width,), dtype)],
        2,
        {
            "ours": lambda y, prior: jax_ops.label_smooth(y, prior=prior),
            "usual": lambda y, prior: 0.9 * y + 0.1 * prior,
        },
    )


def sequences(rows: int, dtype: str) -> Iterator[Workload]:
    def inputs(first_share: float) -> list[Array]:
        count = rows // 64
        inner = np.random.default_rng(0).integers(int(first_share * rows), rows, count - 1)
        offsets = jnp.asarray([0, *np.sort(inner), rows])
        return [normal((rows, 1024), dtype), offsets, normal((count,), "float32")]

    forward = {"ours": jax_ops.sequence_scale, "usual": plain.sequence_scale}
    backward = each(lambda f: lambda *args: with_backward(f, 0, 2)(*args)[1], forward)
    for note, share in ("", 0.0), (", one long sequence", 0.9):
        size = f"{note}, {rows} x 1024 {dtype}"
        yield Workload(f"sequence_scale{size}", partial(inputs, share), 2, forward)
        yield Workload(
            f"sequence_scale gradient{size}",
            lambda share=share: [*inputs(share), normal((rows, 1024), dtype, 1)],
            3,
            backward,
        )


def dropouts(rows: int, width: int, dtype: str) -> Iterator[Workload]:
    def inputs() -> list[Array]:
        return [jax.random.PRNGKey(0), normal((rows, width), dtype)]

    forward = each(
        lambda f: partial(f, rate=0.1),
        {"ours": jax_ops.dropout, "usual": plain.usual_dropout, "best JAX": plain.best_dropout},
    )
    yield Workload(f"dropout, {rows} x {width} {dtype}", inputs, 2, forward, torch_peers.dropout)
    backward = each(lambda f: lambda key, x: with_backward(f, 1)(key, x, x)[1], forward)
    yield Workload(f"dropout backward, {rows} x {width} {dtype}", inputs, 2, backward)


def norms(rows: int, width: int, dtype: str) -> Iterator[Workload]:
    def inputs() -> list[Any]:
        streams = [normal((rows, width), dtype, seed) for seed in range(2)]
        return [jax.random.PRNGKey(0), *streams, *(normal((width,), dtype, s) for s in range(3))]

    def ours(
        key: Array, x: Array, residual: Array, bias: Array, scale: Array, offset: Array
    ) -> Any:
        return jax_ops.dropout_add_norm(
            key, x, residual, 0.1, bias=bias, scale=scale, offset=offset
        )

    forward = {
        "ours": ours,
        "usual": partial(plain.dropout_add_norm, plain.usual_dropout),
        "best JAX": partial(plain.dropout_add_norm, plain.best_dropout),
    }
    size = f"{rows} x {width} {dtype}"
    yield Workload(f"dropout_add_norm, {size}", inputs, 4, forward)
    yield Workload(
        f"dropout_add_norm +grad, {size}",
        lambda: [*inputs(), tuple(normal((rows, width), dtype, seed) for seed in (2, 3))],
        9,
        each(lambda f: with_backward(f, 1, 2, 3, 4, 5), forward),
    )


def sigmoids(rows: int, width: int, dtype: str) -> Iterator[Workload]:
    def inputs(ignores: bool = False) -> list[Array]:
        shape = rows, width
        noise = normal(shape, dtype, 1)
        labels = jnp.where(ignores & (noise > 1.28), -100, noise > 0).astype(dtype)
        return [normal(shape, dtype), labels]

    value = {
        "ours": partial(jax_ops.sigmoid_cross_entropy, reduction="mean"),
        "usual": plain.usual_sigmoid,
    }
    size, both = f"{rows} x {width} {dtype}", each(jax.value_and_grad, value)
    yield Workload(f"sigmoid mean, {size}", inputs, 2, value)
    with_best = {**both, "best JAX": plain.best_sigmoid}
    yield Workload(f"sigmoid mean +grad, {size}", inputs, 3, with_best, torch_peers.sigmoid)
    ignoring = {**both, "usual": jax.value_and_grad(partial(plain.usual_sigmoid, ignores=True))}
    yield Workload(
        f"sigmoid mean +grad, a tenth ignored, {size}", partial(inputs, True), 5, ignoring
    )


def _logits_and_labels(rows: int, classes: int, dtype: str) -> list[Array]:
    return [normal((rows, classes), dtype), integers((rows,), 0, classes)]


def smoothed_softmax(rows: int, classes: int, dtype: str, with_torch: bool = True) -> Workload:
    ours = partial(jax_ops.softmax_cross_entropy, label_smoothing=0.1, reduction="mean")
    return Workload(
        f"softmax smoothed mean +grad, {rows} x {classes} {dtype}",
        partial(_logits_and_labels, rows, classes, dtype),
        2,
        {
            "ours": jax.value_and_grad(ours),
            "usual": jax.value_and_grad(lambda x, y: plain.usual_softmax(x, y, 0.1).mean()),
            "best JAX": partial(plain.best_softmax, smoothing=0.1),
        },
        partial(torch_peers.softmax, 0.1) if with_torch else dict,
    )


def other_softmaxes(rows: int, classes: int, dtype: str) -> Iterator[Workload]:
    inputs, size = partial(_logits_and_labels, rows, classes, dtype), f"{rows} x {classes} {dtype}"
    unreduced = {"ours": jax_ops.softmax_cross_entropy, "usual": plain.usual_softmax}
    mean = partial(jax_ops.softmax_cross_entropy, reduction="mean")
    yield Workload(f"softmax value, {size}", inputs, 1, unreduced)
    yield Workload(
        f"softmax unreduced then weighted +grad, {size}",
        lambda: [*inputs(), normal((rows,), "float32")],
        3,
        each(lambda f: jax.value_and_grad(lambda x, y, w: (f(x, y) * w).sum()), unreduced),
    )
    yield Workload(
        f"softmax soft labels mean +grad, {size}",
        lambda: [inputs()[0], abs(normal((rows, classes), dtype, 1, 1 / classes))],
        3,
        each(
            jax.value_and_grad, {"ours": mean, "usual": lambda *a: plain.usual_softmax(*a).mean()}
        ),
    )
    yield Workload(
        f"softmax z-loss and softcap mean +grad, {size}",
        inputs,
        2,
        each(
            lambda f: jax.value_and_grad(partial(f, softcap=30.0, z_loss=1e-4)),
            {"ours": mean, "usual": plain.usual_capped_softmax},
        ),
    )


def for_gpu() -> Iterator[Workload]:
    yield from scaling(8192, 32768, "bfloat16")
    yield from sequences(262144, "bfloat16")
    for dtype in "bfloat16", "float32":
        yield from dropouts(65536, 4096, dtype)
    yield from sigmoids(65536, 4096, "bfloat16")
    for shape in (8192, 32768), (8192, 50257), (8192, 128256), (4096, 262144), (262144, 1000):
        yield smoothed_softmax(*shape, "bfloat16")
    for shape in (2**24, 2), (2**22, 32), (1024, 2**20 + 1), (8, 2**24):
        yield smoothed_softmax(*shape, "bfloat16", with_torch=False)
    yield from other_softmaxes(8192, 128256, "bfloat16")
    for shape in (32768, 4096), (131072, 1024):
        yield from norms(*shape, "bfloat16")


def for_cpu() -> Iterator[Workload]:
    for dtype in "float32", "bfloat16":
        yield from scaling(512, 32768, dtype)
        yield from sequences(16384, dtype)
        yield from dropouts(4096, 4096, dtype)
        yield from sigmoids(4096, 4096, dtype)
        for shape in (512, 32768), (16384, 1000):
            yield smoothed_softmax(*shape, dtype)
        yield from other_softmaxes(512, 32768, dtype)
        yield from norms(4096, 4096, dtype)


def tiny() -> Iterator[Workload]:
    dtype = "bfloat16"
    for kind in scaling, dropouts, sigmoids, other_softmaxes, norms:
        yield from kind(8, 128, dtype)
    yield from sequences(64, dtype)
    yield smoothed_softmax(8, 128, dtype)
