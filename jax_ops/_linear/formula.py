"""A job on every row, in a loop that JAX can differentiate and XLA can partition."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._core import Named, avals, records
from jax_ops._core.avals import Shape
from jax_ops._core.lowering import auto_pieces
from jax_ops._linear import sweep
from jax_ops._linear.head import Head
from jax_ops._linear.job import Done, Job
from jax_ops._loss.operators import SKIP_ROW, Statistics

_Out = TypeVar("_Out")
_Body = Callable[[Named, Named], tuple[Named, _Out]]


class _Chunks(NamedTuple):
    """Each dimension of `rows` is cut into `pieces`, and a chunk takes a share of every piece."""

    rows: Shape = ()
    pieces: Shape = ()
    number: int = 1

    @staticmethod
    def of(rows: Shape, devices: int, limit: int) -> "_Chunks":
        """Chunks of at most `limit` rows, which XLA's partitioner may split over `devices`."""
        if math.prod(rows) <= limit:
            return _Chunks()
        pieces: list[int] = []
        for wanted in auto_pieces(rows, devices):
            room = min(wanted, limit // math.prod(pieces))
            pieces.append(max(n for n in range(1, room + 1) if wanted % n == 0))
        blocks = math.prod(pieces)
        return _Chunks(rows, tuple(pieces), -(-(math.prod(rows) // blocks) // (limit // blocks)))

    def scan(
        self, body: _Body[_Out], carry: Named, by_row: Named, fills: dict[str, int]
    ) -> tuple[Named, _Out]:
        """`lax.scan` over chunks. The last is padded with `fills`, or else with 0."""
        if self.number == 1:
            return body(carry, by_row)
        chunks = {name: self._split(x, fills.get(name, 0)) for name, x in by_row.items()}
        carry, out = lax.scan(body, carry, chunks)
        return carry, jax.tree.map(self._join, out)

    @property
    def _piece_shape(self) -> Shape:
        return tuple(size // count for size, count in zip(self.rows, self.pieces, strict=True))

    def _split(self, x: Array, fill: int) -> Array:
        """[rows..., rest] to [number, pieces..., share, rest]."""
        rank, rest = len(self.rows), x.shape[len(self.rows) :]
        pairs = [n for pair in zip(self.pieces, self._piece_shape, strict=True) for n in pair]
        x = jnp.moveaxis(x.reshape(*pairs, *rest), range(0, 2 * rank, 2), range(rank))
        length = math.prod(self._piece_shape)
        share = -(-length // self.number)
        padding = [(0, 0)] * rank + [(0, share * self.number - length)] + [(0, 0)] * len(rest)
        x = jnp.pad(x.reshape(*self.pieces, length, *rest), padding, constant_values=fill)
        return jnp.moveaxis(x.reshape(*self.pieces, self.number, share, *rest), rank, 0)

    def _join(self, x: Array) -> Array:
        rank, rest = len(self.rows), x.shape[len(self.rows) + 2 :]
        x = jnp.moveaxis(x, 0, rank).reshape(*self.pieces, self.number * x.shape[rank + 1], *rest)
        x = lax.slice_in_dim(x, 0, math.prod(self._piece_shape), axis=rank)
        x = x.reshape(*self.pieces, *self._piece_shape, *rest)
        return jnp.moveaxis(x, range(rank), range(0, 2 * rank, 2)).reshape(*self.rows, *rest)


def run(job: Job) -> Done:
    # The teacher's too, whose derivatives come from here.
    job = job.map_matrices(
        lambda head: job.forward_pass.scoring.mask_padding(head.matrix, axis=head.class_axis)
    )
    chunks = _chunks(job.head, job.row_bytes(True))

    def body(sums: Named, own: Named) -> tuple[Named, tuple[Statistics | None, Named]]:
        chunk = records.replaced(job, own)
        s, dlogits = chunk.on_logits(chunk.logits())
        by_row, sums = chunk.taken_back(dlogits, sums)
        return sums, (s, by_row)

    # Differentiating the statistics' formula must not keep every chunk's logits.
    loop = body if job.wrt else jax.checkpoint(body)
    start = job.zero_sums() if chunks.number > 1 else {}
    fills = {"forward_pass.label": SKIP_ROW, "forward_pass.scoring.inverse_temperature": 1}
    sums, (s, by_row) = chunks.scan(loop, start, job.row_arrays(), fills)
    return Done(s, by_row, {n: x.astype(dict(job.dtypes)[n]) for n, x in sums.items()})


def _chunks(head: Head, row_bytes: int) -> _Chunks:
    rows = head.rows
    if any(map(jax.export.is_symbolic_dim, (rows.size, head.matrix.size))):
        return _Chunks()
    mesh = avals.mesh_of(head.hidden, head.matrix)
    shards = avals.shard_count(mesh, mesh.auto_axes)
    if head.chunk_size is not None:
        return _Chunks.of(rows.shape, shards, head.chunk_size)
    # Chunks need a float32 sum of the matrix's gradient, so they pay only when the logits are
    # larger than that sum and one chunk together. Sizes are in rows of logits on one device.
    gradient_sum = head.matrix.size * rows.dtype.itemsize // row_bytes
    chunk = max(gradient_sum, sweep.CHUNK_BYTES // row_bytes, 1)
    # A vmap multiplies the memory. Only across devices may a chunk cost collectives.
    if shards == 1 and rows.size >= max(4 * head.hidden.shape[-1], 2**27 // row_bytes):
        return _Chunks.of(rows.shape, 1, min(chunk, -(-rows.size // 8)))
    small = rows.size <= (gradient_sum + chunk) * shards
    return _Chunks() if small else _Chunks.of(rows.shape, shards, chunk * shards)
