"""Loops over the rows of arrays a chunk at a time, without moving rows between devices."""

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


class Chunks(NamedTuple):
    """Each dimension of `rows` is cut into `pieces`, and a chunk takes a share of every piece."""

    rows: Shape = ()
    pieces: Shape = ()
    number: int = 1

    @staticmethod
    def of(rows: Shape, devices: int, limit: int) -> "Chunks":
        """Chunks of at most `limit` rows, which XLA's partitioner may split over `devices`."""
        if math.prod(rows) <= limit:
            return Chunks()
        pieces: list[int] = []
        for wanted in auto_pieces(rows, devices):
            room = min(wanted, limit // math.prod(pieces))
            pieces.append(max(n for n in range(1, room + 1) if wanted % n == 0))
        blocks = math.prod(pieces)
        return Chunks(rows, tuple(pieces), -(-(math.prod(rows) // blocks) // (limit // blocks)))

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
