"""Selects the k largest logits of each row. cuda/ops/top_k.cc has the kernel.

If the classes are split, each shard selects k of its own, and a second selection merges those.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Lowering, Named, Operator, Static, avals
from jax_ops._core.layout import tuning_size
from jax_ops._sampling.classes import Classes, gathered

# The kernel sorts at most this many values. This is kMaxSorted in top_k.cc.
_MAX_SORTED = 4096


class Selected(NamedTuple):
    values: Array
    ids: Array


class TopK(Operator[Selected]):
    """If a shard has fewer than k classes, its last values are the lowest NaN."""

    logits: Array
    classes: Classes
    k: Static[int]
    # If this is set, the kernel gets whole rows even where a mesh splits them.
    gathers: Static[bool] = False

    jvp_fields = ("logits",)

    def formula(self) -> Selected:
        # On a GPU, the order that lax.top_k gives to special floats depends on k and on the dtype.
        keys = _keys(self.logits)
        _, columns = lax.top_k(self.classes.masked(keys, np.iinfo(keys.dtype).min), self.k)
        bits = _take(self.classes.masked(_as_integers(self.logits), -1), columns)
        values = lax.bitcast_convert_type(bits, self.logits.dtype)
        return Selected(values, columns + self.classes.first)

    def results(self) -> Selected:
        values = avals.like(self.logits, dims=avals.ROWS, extra=(self.k,))
        return Selected(values, avals.like(values, np.int32))

    def jvp(self, tangents: Named) -> tuple[Selected, Selected]:
        results = self.bind()
        values = _take(tangents["logits"], results.ids - self.classes.first)
        return results, Selected(values, None)  # type: ignore[arg-type]

    def lower(self, lowering: Lowering) -> Selected | None:
        k, columns = self.k, tuning_size(self.logits.shape[-1])
        if self.logits.dtype == np.float64 or jax.export.is_symbolic_dim(k):
            return None
        sorts = k <= _MAX_SORTED
        if not sorts and 2 * k > columns:
            return None  # Sorting the whole row costs little more.
        layout = lowering.layout()
        if self.gathers or 2 * k * layout.pieces[-1] > columns:
            layout = lowering.layout(whole=1)
        shape = *layout.shape[:-1], k * layout.pieces[-1]
        out = layout._replace(origin_strides=(1,)).call(
            "top_k",
            {"logits": self.logits} | self.classes.operands(layout),
            {"values": (shape, self.logits.dtype), "ids": (shape, np.int32)},
            k=k,
            sorts=sorts,
        )
        if not sorts:
            return _sorted(Selected(**out), k)
        return Selected(**out) if layout.pieces[-1] == 1 else merged(Selected(**out), k)


def merged(candidates: Selected, k: int) -> Selected:
    """Selects among the shards' candidates, which stand in the order of the shards."""
    values, places = TopK(candidates.values, Classes.of(None, 0, None), k, gathers=True).bind()
    return Selected(values, _take(candidates.ids, places))


def across_shards(local: Selected, k: int, axis_name: Hashable | None) -> Selected:
    """Returns the top k of whole rows, where `axis_name` may split the classes."""
    if axis_name is None:
        return local
    return merged(Selected(*(gathered(x, axis_name) for x in local)), k)


def _take(x: Array, columns: Array) -> Array:
    """Returns the given columns of each row. They differ, and one that is out of range gives 0."""

    def take(arrays: Sequence[Array]) -> Array:
        x, columns = avals.safe_to_gather(arrays, arrays[0].ndim - 1)
        taken = jnp.take_along_axis(x, columns, -1, mode="fill", fill_value=0)
        return avals.safe_to_gather(taken, x.ndim - 1)

    return avals.with_auto_axes(take, (x, columns), avals.like(columns, x.dtype))


def _as_integers(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))


def _keys(x: Array) -> Array:
    """Returns integers that are in the total order of the floats."""
    bits = _as_integers(x)
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _sorted(candidates: Selected, k: int) -> Selected:
    """Returns the first k candidates by descending value, and then by ascending id."""
    operands = ~_keys(candidates.values), candidates.ids, _as_integers(candidates.values)
    _, ids, bits = lax.sort(operands, is_stable=False, num_keys=2)
    return Selected(lax.bitcast_convert_type(bits[..., :k], candidates.values.dtype), ids[..., :k])
