"""The sweep's kinds of case at fixed sizes: short rows, norms, shared masks and the focal loss."""

from collections.abc import Iterator

import jax
import sweep_cases as cases
from sweep_cases import MEAN, MEAN_GRAD, VALUE, Case
from workloads import Workload


def _workload(name: str, case: Case, passes: float) -> Workload:
    contenders = {
        who if who in ("ours", "usual") else f"best JAX ({who})": f
        for who, f in case.contenders.items()
    }
    return Workload(name, jax.jit(case.inputs), passes, contenders)


def short_rows(size: int, classes: int, dtype: str, form: str) -> Workload:
    rows = size // classes
    case = cases.softmax_loss((rows, classes), dtype, form)
    return _workload(f"softmax {form}, {rows} x {classes} {dtype}", case, 1 + (form == MEAN_GRAD))


def norm(size: int, width: int, dtype: str, stream: str, rate: float) -> Workload:
    shape, kind = (size // width, width), "layer" if rate else "rms"
    case = cases.dropout_add(shape, dtype, stream, rate, (), True, kind, dtype)
    name = "dropout_add_norm" if rate else "add and RMS norm"
    note = "" if stream == dtype else f", {stream} residual"
    # Four arrays have the branch's type and five the residual's.
    passes = 9 if stream == dtype else 7
    return _workload(f"{name} +grad{note}, {shape[0]} x {width} {dtype}", case, passes)


def shared_masks(size: int, dtype: str) -> Iterator[Workload]:
    shape = size // (197 * 768), 197, 768
    for name, shared in ("stochastic depth", (1, 2)), ("channel dropout", (1,)):
        sizes = " x ".join(map(str, shape))
        yield _workload(f"{name}, {sizes} {dtype}", cases.dropout(shape, dtype, shared), 2)


def focal(size: int, dtype: str, gamma: float) -> Workload:
    case = cases.sigmoid_loss((size // 4096, 4096), dtype, dtype, MEAN_GRAD, False, gamma)
    return _workload(f"focal mean +grad, gamma {gamma:g}, {size // 4096} x 4096 {dtype}", case, 3)


def for_gpu() -> Iterator[Workload]:
    for classes in 2, 3, 10, 17, 21, 64, 171, 256:
        yield short_rows(2**27, classes, "bfloat16", MEAN_GRAD)
    for classes, form in (2, VALUE), (3, VALUE), (3, MEAN), (7, MEAN), (16, VALUE):
        yield short_rows(2**27, classes, "bfloat16", form)
    for width in 128, 768, 4096, 16384:
        for stream, rate in ("bfloat16", 0.0), ("float32", 0.0), ("bfloat16", 0.1):
            if (width, rate) != (4096, 0.1):
                yield norm(2**27, width, "bfloat16", stream, rate)
    yield from shared_masks(2**28, "bfloat16")
    for gamma in 2.0, 1.5:
        yield focal(2**28, "bfloat16", gamma)


def for_cpu() -> Iterator[Workload]:
    for dtype in "float32", "bfloat16":
        for classes in 3, 21:
            yield short_rows(2**23, classes, dtype, MEAN_GRAD)
        yield norm(2**24, 4096, dtype, dtype, 0.0)
        yield focal(2**24, dtype, 2.0)


def tiny() -> Iterator[Workload]:
    for form in MEAN_GRAD, VALUE, MEAN:
        yield short_rows(2**12, 3, "bfloat16", form)
    yield norm(2**12, 128, "bfloat16", "float32", 0.1)
    yield from shared_masks(2**19, "bfloat16")
    yield focal(2**14, "bfloat16", 1.5)
