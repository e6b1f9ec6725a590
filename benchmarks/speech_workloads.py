"""CTC, the transducer, alignment and decoding. Examples have full length unless ragged."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import plain_speech as plain
import torch_peers
from jax import Array
from workloads import Workload, each, integers, normal

import jax_ops


def transcripts(batch: int, frames: int, classes: int, labels: int, ragged: bool) -> list[Array]:
    """Ragged lengths run evenly from a half of the longest."""
    shares = np.linspace(1, 0.5 if ragged else 1, batch)
    lengths, counts = (jnp.asarray(np.int32(np.rint(size * shares))) for size in (frames, labels))
    return [lengths, integers((batch, labels), 1, classes), counts]


def on_frames(batch: int, frames: int, classes: int, labels: int, dtype: str) -> Iterator[Workload]:
    size = f"B {batch} T {frames} K {classes} L {labels} {dtype}"

    def inputs() -> list[Array]:
        logits = normal((batch, frames, classes), dtype)
        return [logits, *transcripts(batch, frames, classes, labels, False)]

    losses = {"ours": partial(jax_ops.ctc_loss, reduction="sum"), "usual": plain.usual_ctc}
    losses = each(jax.value_and_grad, losses)
    yield Workload(f"ctc +grad, {size}", inputs, None, losses, torch_peers.ctc)
    aligners = {"ours": jax_ops.ctc_align, "usual": jax.vmap(plain.usual_alignment)}
    yield Workload(f"ctc_align, {size}", inputs, None, aligners, torch_peers.ctc_align)
    decoders = {"ours": jax_ops.ctc_greedy_decode}
    yield Workload(f"ctc_greedy_decode, {size}", lambda: inputs()[:2], 1, decoders)


def transducer(batch: int, frames: int, classes: int, labels: int, dtype: str) -> Workload:
    def inputs() -> list[Array]:
        logits = normal((batch, frames, labels + 1, classes), dtype)
        return [logits, *transcripts(batch, frames, classes, labels, False)]

    losses = {"ours": partial(jax_ops.rnnt_loss, reduction="sum"), "usual": plain.usual_transducer}
    return Workload(
        f"rnnt +grad, B {batch} T {frames} K {classes} L {labels} {dtype}",
        inputs,
        3,
        each(jax.value_and_grad, losses),
        # It has no kernel for bfloat16.
        torch_peers.transducer if dtype == "float32" else dict,
    )


def linear_transducer(
    batch: int, frames: int, classes: int, labels: int, width: int, dtype: str, ragged: bool = False
) -> Workload:
    """Here "usual" is XLA's matmul followed by `rnnt_loss`."""

    def inputs() -> list[Array]:
        hidden = normal((batch, frames, labels + 1, width), dtype)
        kernel = normal((width, classes), dtype, 1, width**-0.5)
        return [hidden, kernel, *transcripts(batch, frames, classes, labels, ragged)]

    def dense(hidden: Array, kernel: Array, *others: Array, reduction: str) -> Array:
        return jax_ops.rnnt_loss(hidden @ kernel, *others, reduction=reduction)

    size = f"B {batch} T {frames} K {classes} L {labels} H {width} {dtype}"
    return Workload(
        f"linear_rnnt +grad, {'ragged, ' * ragged}{size}",
        inputs,
        None,
        each(
            lambda f: jax.value_and_grad(partial(f, reduction="sum"), (0, 1)),
            {"ours": jax_ops.linear_rnnt_loss, "usual": dense},
        ),
    )


def for_gpu() -> Iterator[Workload]:
    for sizes in (32, 500, 1024, 100), (64, 1000, 32, 200), (256, 64, 6625, 25):
        yield from on_frames(*sizes, "float32")
    for sizes in (16, 400, 1024, 80), (32, 250, 500, 60), (8, 1000, 29, 300):
        yield transducer(*sizes, "float32")
    yield transducer(32, 250, 1025, 60, "bfloat16")
    for ragged in False, True:
        yield linear_transducer(32, 400, 4096, 80, 512, "bfloat16", ragged)
    yield linear_transducer(32, 250, 1025, 60, 640, "bfloat16")


def for_cpu() -> Iterator[Workload]:
    for dtype in "float32", "bfloat16":
        yield from on_frames(16, 500, 1024, 100, dtype)
        yield transducer(4, 150, 500, 40, dtype)
        yield linear_transducer(4, 100, 2048, 20, 128, dtype)


def tiny() -> Iterator[Workload]:
    yield from on_frames(2, 12, 8, 3, "float32")
    yield transducer(2, 6, 8, 3, "float32")
    yield linear_transducer(2, 6, 8, 3, 16, "bfloat16", ragged=True)
