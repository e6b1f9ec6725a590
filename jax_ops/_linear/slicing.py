"""Divides rows into chunks in a way that keeps whatever sharding XLA's partitioner gave them."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._core import Named
from jax_ops._core.avals import Shape
from jax_ops._core.lowering import auto_pieces

_Out = TypeVar("_Out")
_Body = Callable[[Named, Named], tuple[Named, _Out]]


class Slicing(NamedTuple):
    """Divides rows into `number` chunks, such that every device has a share of each chunk.

    Each dimension of `rows` is cut into `pieces`, as in `_core/layout.py`, and a chunk takes a
    slice of every piece.
    """

    rows: Shape = ()
    pieces: Shape = ()
    number: int = 1

    @staticmethod
    def of(rows: Shape, devices: int, limit: int) -> "Slicing":
        """Returns chunks of at most `limit` rows, which XLA may split over `devices`."""
        if jax.export.is_symbolic_dim(limit) or math.prod(rows) <= limit:
            return Slicing()
        pieces: list[int] = []
        for wanted in auto_pieces(rows, devices):
            largest = min(wanted, limit // math.prod(pieces))
            pieces.append(max(n for n in range(1, largest + 1) if wanted % n == 0))
        piece_count = math.prod(pieces)
        return Slicing(
            rows, tuple(pieces), -(-(math.prod(rows) // piece_count) // (limit // piece_count))
        )

    def scan(
        self, body: _Body[_Out], carry: Named, row_arrays: Named, fills: dict[str, int]
    ) -> tuple[Named, _Out]:
        """Runs `lax.scan` over the chunks. The last one is padded with `fills`, or else with 0."""
        if self.number == 1:
            return body(carry, row_arrays)
        chunks = {name: self._split(x, fills.get(name, 0)) for name, x in row_arrays.items()}
        carry, out = lax.scan(body, carry, chunks)
        return carry, jax.tree.map(self._join, out)

    @property
    def _piece_shape(self) -> Shape:
        return tuple(size // count for size, count in zip(self.rows, self.pieces, strict=True))

    def _split(self, x: Array, fill: int) -> Array:
        """Reshapes [rows..., trailing...] to [number, pieces..., slice_rows, trailing...]."""
        rank, trailing = len(self.rows), x.shape[len(self.rows) :]
        pairs = [n for pair in zip(self.pieces, self._piece_shape, strict=True) for n in pair]
        x = jnp.moveaxis(x.reshape(*pairs, *trailing), range(0, 2 * rank, 2), range(rank))
        length = math.prod(self._piece_shape)
        slice_rows = -(-length // self.number)
        padding = (
            [(0, 0)] * rank + [(0, slice_rows * self.number - length)] + [(0, 0)] * len(trailing)
        )
        x = jnp.pad(x.reshape(*self.pieces, length, *trailing), padding, constant_values=fill)
        return jnp.moveaxis(x.reshape(*self.pieces, self.number, slice_rows, *trailing), rank, 0)

    def _join(self, x: Array) -> Array:
        """Undoes `_split`."""
        rank, trailing = len(self.rows), x.shape[len(self.rows) + 2 :]
        x = jnp.moveaxis(x, 0, rank).reshape(
            *self.pieces, self.number * x.shape[rank + 1], *trailing
        )
        x = lax.slice_in_dim(x, 0, math.prod(self._piece_shape), axis=rank)
        x = x.reshape(*self.pieces, *self._piece_shape, *trailing)
        return jnp.moveaxis(x, range(rank), range(0, 2 * rank, 2)).reshape(*self.rows, *trailing)
