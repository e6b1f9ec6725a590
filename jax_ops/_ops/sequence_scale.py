"""sequence_scale: gives each row the scale of its sequence, and then runs the scale kernel."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._affine import multiply
from jax_ops._core import (
    ArrayLike,
    Lowering,
    Named,
    Operator,
    Static,
    avals,
    checks,
    standard_promotion,
)
from jax_ops._core.layout import tuning_size

_TILE = 256  # This is kTile in sequence_scale.cc.


@standard_promotion
def sequence_scale(x: ArrayLike, offsets: ArrayLike, scales: ArrayLike) -> Array:
    """Multiplies rows `offsets[i]:offsets[i + 1]` of `x` by `scales[i]`.

    Rows before the first offset, and from the last one on, are unchanged.

    Args:
      x: `[rows, ...]` floats: sequences packed end to end.
      offsets: `[S + 1]` integers in `[0, rows]` that do not decrease. Python and NumPy values are
        checked. An invalid offset in a JAX array affects only the sequences that it bounds.
      scales: `[S]` numbers, one per sequence.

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
    offsets = checks.saturated(offsets, np.int64 if offsets.dtype.itemsize == 8 else np.uint32)
    if tuning_size(scales.size) > 1:
        offsets = _without_outliers(offsets)
    return multiply(x, _SequenceSpread(scales, offsets, avals.like(x, dims=slice(1)), 1.0).bind())


def _without_outliers(offsets: Array) -> Array:
    """Replaces each out-of-order offset by a neighbor, so that it misleads no binary search."""

    def shifted(x: Array, by: int, fill: int) -> Array:
        return jax.lax.pad(x, x.dtype.type(fill), [(by, -by, 0)])

    limits = np.iinfo(offsets.dtype)
    too_high = offsets > jnp.maximum(*(shifted(offsets, by, limits.max) for by in (-1, -2)))
    offsets = jnp.where(too_high, shifted(offsets, 1, 0), offsets)
    return jnp.maximum(offsets, shifted(offsets, 1, 0))


def _sequence_of(offsets: Array, rows: int) -> Array:
    """Returns 1 + the index of each row's sequence. Rows outside the offsets get 0 or S + 1."""
    index = jnp.arange(rows, dtype=offsets.dtype)
    return avals.safe_to_gather(
        jnp.searchsorted(avals.safe_to_gather(offsets, 0), index, side="right"), 0
    )


class _SequenceSpread(Operator[Array]):
    """Gives each row the value of its sequence."""

    values: Array
    offsets: Array
    rows: Static[avals.Aval]  # This aval has the shape and sharding of the result.
    padding: Static[float]  # Rows outside every sequence get this value.
    jvp_fields = ("values",)

    def formula(self) -> Array:
        padded = jnp.pad(self.values, 1, constant_values=self.padding)
        return avals.safe_to_gather(padded, 0)[_sequence_of(self.offsets, self.rows.size)]

    def results(self) -> Array:
        rows = self.rows
        return avals.with_shape_and_spec(
            self.values, rows.shape, avals.spec_of(rows), avals.mesh_of(rows)
        )

    def lower(self, lowering: Lowering) -> Array:
        layout = lowering.layout(of_result=True, extra=(1,))._replace(origin_strides=(1, 0))
        out = {"out": (layout.shape, self.values.dtype)}
        return layout.call("sequence_spread", {}, out, padding=self.padding)["out"][..., 0]

    def jvp(self, tangents: Named) -> tuple[Array, Array]:
        return self.bind(), self.replace(**tangents, padding=0.0).bind()

    def transpose(self, cotangents: Array, unknown: Sequence[str]) -> Named:
        return {"values": _SequenceSum(cotangents, self.offsets).bind()}


class _SequenceSum(Operator[Array]):
    """Adds up each sequence's rows. Unlike a scatter-add, it does so in a fixed order."""

    values: Array
    offsets: Array

    def formula(self) -> Array:
        sequences = _sequence_of(self.offsets, self.values.size)
        sums = jax.ops.segment_sum(
            avals.safe_to_gather(self.values, 0), sequences, self.offsets.size + 1
        )
        return avals.safe_to_gather(sums, 0)[1:-1]

    def results(self) -> Array:
        return avals.like(self.values, dims=avals.SCALAR, extra=(self.offsets.shape[0] - 1,))

    def lower(self, lowering: Lowering) -> Array:
        layout = lowering.layout(extra=(1,))._replace(origin_strides=(1, 0))
        pieces, tiles = layout.partials(layout.vmaps)[:-1], layout.piece_size(slice(-2, None))
        sizes = {"out": self.offsets.shape[-1] - 1, "tiles": tiles // _TILE + 1}
        results = {name: ((*pieces, size), self.values.dtype) for name, size in sizes.items()}
        operands = {"values": layout.dense(self.values[..., None])}
        return layout.call("sequence_sum", operands, results)["out"].sum(-2)
