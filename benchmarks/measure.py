"""Timing: compiled ahead, the median of 5 batches of back-to-back calls, one wait a batch."""

import bisect
import collections
import dataclasses
import functools
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

BATCH_SECONDS = 0.04
PROFILED_CALLS = 20


@dataclasses.dataclass
class Measurement:
    milliseconds: float
    temporary_mib: float | None = None


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def milliseconds(
    call: Callable[[], Any], wait: Callable[[Any], Any], seconds: float = BATCH_SECONDS
) -> float:
    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = None  # Frees the last result before the next is allocated.
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    batch(2)
    calls = max(3, min(int(seconds / batch(2)), 500))
    return 1e3 * statistics.median(batch(calls) for _ in range(5))


def jax_milliseconds(call: Callable[[], Any], seconds: float = BATCH_SECONDS) -> float:
    # The CPU backend would run queued calls side by side.
    queued = call if on_gpu() else lambda: jax.block_until_ready(call())
    return milliseconds(queued, jax.block_until_ready, seconds)


def kernel_milliseconds(
    calls: Iterable[tuple[str, Callable[[], Any]]],
) -> dict[str, dict[str, float]]:
    """For each labelled call, the time of each of its GPU kernels, from the profiler."""
    options, labels = jax.profiler.ProfileOptions(), []
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            for label, call in calls:
                jax.block_until_ready(call())
                # The pauses allow for the skew between the host's clock and the GPU's.
                time.sleep(0.001)
                with jax.profiler.TraceAnnotation(f"call {len(labels)}"):
                    time.sleep(0.001)
                    for _ in range(PROFILED_CALLS - 1):
                        call()
                    jax.block_until_ready(call())
                    time.sleep(0.001)
                time.sleep(0.001)
                labels.append(label)
        trace = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    lines = [line for plane in trace.planes for line in plane.lines]
    spans = {e.name: e for line in lines for e in line.events if e.name.startswith("call ")}
    on_streams = (e for line in lines if line.name.startswith("Stream") for e in line.events)
    kernels = sorted((e.start_ns, e.name, e.duration_ns) for e in on_streams)
    times = {}
    for index, label in enumerate(labels):
        span, kernel_times = spans[f"call {index}"], collections.Counter()
        first, last = (bisect.bisect(kernels, (time,)) for time in (span.start_ns, span.end_ns))
        for _, name, nanoseconds in kernels[first:last]:
            kernel_times[name] += nanoseconds / 1e6 / PROFILED_CALLS
        times[label] = dict(kernel_times)
    return times


def measure_jax(f: Callable[..., Any], args: Sequence[Any]) -> Measurement:
    compiled = jax.jit(f).lower(*args).compile()
    temporary = compiled.memory_analysis().temp_size_in_bytes / 2**20
    return Measurement(jax_milliseconds(lambda: compiled(*args)), temporary)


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
