"""Timing: compiled ahead, the median of 5 batches of back-to-back calls, one wait a batch."""

import dataclasses
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

BATCH_SECONDS = 0.04


@dataclasses.dataclass
class Measurement:
    milliseconds: float
    temporary_mib: float | None = None


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def milliseconds(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = None  # Frees the last result before the next is allocated.
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    batch(2)
    calls = max(3, min(int(BATCH_SECONDS / batch(2)), 500))
    return 1e3 * statistics.median(batch(calls) for _ in range(5))


def measure_jax(f: Callable[..., Any], args: Sequence[Any]) -> Measurement:
    compiled = jax.jit(f).lower(*args).compile()
    temporary = compiled.memory_analysis().temp_size_in_bytes / 2**20

    def call() -> Any:
        # The CPU backend would run queued calls side by side.
        return compiled(*args) if on_gpu() else jax.block_until_ready(compiled(*args))

    return Measurement(milliseconds(call, jax.block_until_ready), temporary)


def measure_torch(f: Callable[..., Any], args: Sequence[Any]) -> Measurement:
    import torch

    tensors = [torch.from_dlpack(x) for x in args]
    time_taken = milliseconds(lambda: f(*tensors), lambda _: on_gpu() and torch.cuda.synchronize())
    torch.cuda.empty_cache()
    return Measurement(time_taken)


@functools.cache
def copy_rate() -> tuple[float, str]:
    """Bytes read and written a millisecond by a large copy, and what did the copying."""
    x = jax.random.normal(jax.random.key(0), (2**28 if on_gpu() else 2**24,), jnp.float32)
    if on_gpu() and installed("torch"):
        copy = measure_torch(lambda source, out: out.copy_(source), [x, x + 1])
        return 2 * x.nbytes / copy.milliseconds, "PyTorch's copy_"
    return 2 * x.nbytes / measure_jax(lambda x: x * 2, [x]).milliseconds, "JAX's x * 2"
