"""sequence_scale: spread each sequence's scale over its rows, then run the scale kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import avals, checks
from jax_ops._core.avals import Aval
from jax_ops._core.checks import ArrayLike
from jax_ops._core.launch import Launch, or_large
from jax_ops._core.primitive import Operator
from jax_ops._core.promotion import standard_promotion
from jax_ops._ops.scale import multiply

_TILE = 256  # kTile in sequence_scale.cc


@standard_promotion
def sequence_scale(x: ArrayLike, offsets: ArrayLike, scales: ArrayLike) -> Array:
    """Multiplies rows `offsets[i]:offsets[i + 1]` of `x` by `scales[i]`.

    Rows before the first offset, and from the last one on, are unchanged.

    Args:
      x: `[rows, ...]` floats: sequences packed end to end.
      offsets: `[S + 1]` integers in `[0, rows]` that do not decrease. Python and NumPy values are
        checked. A bad one in a JAX array affects only the sequences that it bounds.
      scales: `[S]`.

    Returns:
      An array with the shape and dtype of `x`.

    >>> print(jax_ops.sequence_scale(jnp.ones(4), [0, 1, 3], [5.0, 7.0]))
    [5. 7. 7. 1.]
    """
    x = checks.floating("x", x)
    checks.rank("x", x, 1, None, "[rows, ...]")
    bounds, factors = checks.integers("offsets", offsets), checks.real("scales", scales)
    checks.rank("scales", factors, 1, 1, "[S]")
    checks.shape("offsets", bounds, [factors.shape[0] + 1], "one longer than scales")
    if not isinstance(bounds, jax.Array):
        rows = x.shape[0]
        too_far = isinstance(rows, int) and bounds[-1] > rows
        if bounds[0] < 0 or too_far or (bounds[1:] < bounds[:-1]).any():
            raise ValueError(f"offsets must be in [0, {rows}] and not decrease, got {bounds}")
        bounds = bounds.astype(np.uint32 if bounds[-1] < 2**32 else np.int64)
        if jax.dtypes.canonicalize_dtype(bounds.dtype) != bounds.dtype:
            raise ValueError(f"offsets past 2^32 need jax_enable_x64, got {bounds[-1]}")
    return _sequence_scale(x, bounds, factors.astype(avals.arithmetic_type(x.dtype)))


@functools.partial(jax.jit, inline=True)
def _sequence_scale(x: Array, offsets: Array, scales: Array) -> Array:
    rows = avals.like(jax.typeof(x), dims=slice(1))
    offsets = checks.saturated(offsets, np.int64 if offsets.dtype.itemsize == 8 else np.uint32)
    if or_large(scales.size) > 1:
        offsets = _without_outliers(offsets)
    factors = _spread(scales, offsets, rows=(rows.shape, avals.spec_of(rows), rows.sharding.mesh))
    return multiply(x, factors[0])


def _without_outliers(offsets: Array) -> Array:
    """Moves an offset that is out of order next to a neighbour, so that it misleads no search."""

    def shifted(x: Array, by: int, fill: Any) -> Array:
        return jax.lax.pad(x, x.dtype.type(fill), [(by, -by, 0)])

    limits = np.iinfo(offsets.dtype)
    too_high = offsets > jnp.maximum(*(shifted(offsets, by, limits.max) for by in (-1, -2)))
    offsets = jnp.where(too_high, shifted(offsets, 1, 0), offsets)
    return jnp.maximum(offsets, shifted(offsets, 1, 0))


def _sequence_of(offsets: Array, rows: int) -> Array:
    """For each row, 1 + the number of its sequence: 0 and S + 1 are padding."""
    return jnp.searchsorted(offsets, jnp.arange(rows, dtype=offsets.dtype), side="right")


def _spread_formula(values: Array, offsets: Array, *, rows: Any, padding: float = 1.0) -> Any:
    return [jnp.pad(values, 1, constant_values=padding)[_sequence_of(offsets, *rows[0])]]


def _spread_kernel(
    launch: Launch, values: Array, offsets: Array, *, rows: Any, padding: float = 1.0
) -> Any:
    grid = launch.grid(of_result=True, extra=(1,))
    results = [(grid.shape, values.dtype)]
    [out] = grid.call(
        "sequence_spread", [values, offsets], results, origin_strides=(1, 0), padding=padding
    )
    return [out[..., 0]]


def _spread_results(values: Aval, offsets: Aval, *, rows: Any, **_: Any) -> list[Aval]:
    return [avals.reshaped(values, *rows)]


# `rows` is the shape, spec and mesh of the result.
_spread = Operator("sequence_spread", _spread_formula, _spread_results, _spread_kernel)


def _sum_formula(values: Array, offsets: Array) -> Any:
    sequences = _sequence_of(offsets, values.size)
    return [jax.ops.segment_sum(values, sequences, offsets.size + 1)[1:-1]]


def _sum_kernel(launch: Launch, values: Array, offsets: Array) -> Any:
    grid = launch.grid(extra=(1,))
    pieces = grid.partials(grid.depth)[:-1]
    tiles = grid.piece_size(slice(-2, None)) // _TILE + 1
    partials, _ = grid.call(
        "sequence_sum",
        [grid.dense(values[..., None]), offsets],
        [((*pieces, offsets.shape[-1] - 1), values.dtype), ((*pieces, tiles), values.dtype)],
        origin_strides=(1, 0),
    )
    return [partials.sum(-2)]


def _sum_results(values: Aval, offsets: Aval) -> list[Aval]:
    return [avals.like(values, dims=avals.SCALAR, extra=(offsets.shape[0] - 1,))]


# The transpose of _spread. Unlike a scatter-add, it adds in a fixed order.
_sum = Operator("sequence_sum", _sum_formula, _sum_results, _sum_kernel)


def _spread_jvp(operands: Sequence[Array], tangents: Any, *, rows: Any, **params: Any) -> Any:
    out = _spread(*operands, rows=rows, **params)
    return out, _spread(tangents[0], operands[1], rows=rows, padding=0.0)


_spread.define_jvp([0], _spread_jvp)
_spread.define_transpose(lambda cotangents, operands, **_: _sum(cotangents[0], operands[1]))
