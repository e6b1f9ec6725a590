"""Runs a function of logits on a linear head, with one chunk of rows in memory at a time."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array

from jax_ops._core import Named, Operator, Static, avals, records
from jax_ops._core.layout import tuning_size
from jax_ops._linear.chunk_sizes import MIN_MATMUL_ROWS
from jax_ops._linear.head import Head
from jax_ops._linear.slicing import Slicing
from jax_ops._sampling.classes import Classes
from jax_ops._sampling.selection import Selected, TopK

_Out = TypeVar("_Out")
# A chunk of this size leaves room in 1 GiB for the results and the matmul's workspace.
_CHUNK_BYTES = 3 * 2**28


def over_chunks(f: Callable[[Array, Named], _Out], head: Head, row_arrays: Named) -> _Out:
    """Calls f(logits, row_arrays) on each chunk, and joins the results. No axis may be Explicit."""
    mesh = avals.mesh_of(head.hidden, head.matrix)
    devices, rows = avals.shard_count(mesh, mesh.auto_axes), head.rows.shape
    row_bytes = tuning_size(head.classes) * max(head.logits_dtype.itemsize, 4)
    limit = head.chunk_size or max(_CHUNK_BYTES // row_bytes, 1) * devices
    is_symbolic = jax.export.is_symbolic_dim(head.rows.size)

    def step(_: Named, chunk: Named) -> tuple[Named, _Out]:
        return {}, f(_logits(head.replace(hidden=chunk["hidden"])), chunk)

    slicing = Slicing() if is_symbolic else Slicing.of(rows, devices, limit)
    return slicing.scan(step, {}, row_arrays | {"hidden": head.hidden}, {})[1]


def prepared(head: Head, classes: Classes, may_pad: bool) -> tuple[Head, Classes]:
    """Casts the matrix once for all chunks, and pads it if that makes the matmul faster."""
    head = head.replace(matrix=head.matrix.astype(head.compute_dtype))
    # cuBLAS is several times slower on rows that are not aligned to 16 bytes.
    is_worth_a_copy = tuning_size(head.rows.size) >= MIN_MATMUL_ROWS["cuda"]
    is_one_device = avals.non_manual_devices(avals.mesh_of(head.hidden, head.matrix)) == 1
    if may_pad and is_worth_a_copy and is_one_device and tuning_size(head.classes) % 8:
        padded = head.with_classes(head.classes + -head.classes % 64)
        return padded, classes.replace(count=classes.count or head.classes)
    return head, classes


def _logits(head: Head) -> Array:
    """An adapter gets a matmul of its own, because joining it would copy the whole matrix."""
    if head.adapter is None:
        return head.logits()
    features = head.matrix.shape[head.feature_axis]
    adapter = head.replace(hidden=head.hidden[..., features:], matrix=head.adapter, bias=None)
    return head.replace(hidden=head.hidden[..., :features]).logits() + adapter.logits()


class TopKOfHead(Operator[Selected]):
    head: Head
    classes: Classes
    k: Static[int]

    jvp_fields = ("head",)

    def formula(self) -> Selected:
        def select(logits: Array, _: Named) -> Selected:
            values, ids = TopK(logits, self.classes, self.k).bind()
            return Selected(values.astype(self.head.rows.dtype), ids)

        return over_chunks(select, self.head, {})

    def results(self) -> Selected:
        values = avals.like(self.head.rows, extra=(self.k,))
        return Selected(values, avals.like(values, np.int32))

    def row_batched_operands(self) -> Sequence[str]:
        return ("head.hidden",)

    def jvp(self, tangents: Named) -> tuple[Selected, Selected]:
        """Reverse mode adds up the chunks' gradients of the matrix in the arithmetic type."""

        def widened(leaves: Named) -> Selected:
            dtype = self.head.rows.dtype
            shared = {n: x.astype(dtype) for n, x in leaves.items() if n != "head.hidden"}
            op = records.replace_leaves(self, leaves | shared)
            return avals.with_auto_axes(TopKOfHead.formula, op, self.results())

        return self.jvp_of(widened, tangents)
