"""The rule that decides between the package's kernels and XLA's fusion of the same math.

On a GPU, a 16- or 32-bit call takes a kernel only if the kernel saves work: a pass over main
memory, or most of the instructions. Any other call is written in jax.numpy, which XLA compiles for
its exact shape and fuses with the operations around it.
"""

import contextlib
from collections.abc import Iterator
from typing import Literal

import jax
import numpy as np

from jax_ops._core import avals
from jax_ops._core.lowering import Lowering

# An array of up to this size stays in a large GPU's L2 cache, so only one pass reads main memory.
MAX_CACHED_BYTES = 32 * 2**20

Choice = Literal["formula", "kernel", "fusion"]
forced_choice: Choice | None = None


@contextlib.contextmanager
def forced(choice: Choice | None) -> Iterator[None]:
    """Overrides the rule on every platform, for tests and self-checks. This is not thread-safe.

    "formula" lowers every operator to its formula. With "kernel" or "fusion", an operator that has
    both takes that one.
    """
    global forced_choice
    jax.clear_caches()
    previous, forced_choice = forced_choice, choice
    try:
        yield
    finally:
        forced_choice = previous
        jax.clear_caches()


def is_chosen(lowering: Lowering, *, kernel_saves_work: bool = False) -> bool:
    """Returns whether a call is left to XLA's fusion."""
    if any(x.dtype == np.float64 for x in lowering.operands.values()):
        return False
    if forced_choice:
        return forced_choice == "fusion"
    return lowering.platform == "cuda" and not kernel_saves_work


def is_cached(x: avals.Aval) -> bool:
    """Returns whether a second pass over `x` would find it in the cache."""
    return isinstance(x.size, int) and x.size * x.dtype.itemsize <= MAX_CACHED_BYTES
