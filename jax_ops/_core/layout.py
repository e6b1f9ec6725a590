"""Lays out a kernel's operands so that XLA can split its call over devices without gathering them.

XLA's batch partitioner splits every operand of the call in the same way. So a dimension is thought
of as equal pieces, where every shard count that it could get divides their number:

- An operand that is shared along the dimension is repeated once a piece. A handler reads copy 0.
- A sum along the dimension leaves as at least one partial a piece, for jax.numpy to add up.
- A last operand, the origin, tells each piece where it starts.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jax_ops._core import backend, words
from jax_ops._core.avals import Shape, Spec
from jax_ops._core.custom_call import Attribute, Result, custom_call
from jax_ops._core.records import Named


def or_large(size: int) -> int:
    """A size to tune by. One that `jax.export` leaves symbolic counts as large."""
    return size if isinstance(size, int) else 2**20


def _in_order(target: str, operands: Named) -> list[Array]:
    names, _, shorter_counts = backend.SIGNATURES[target]
    ends = (count for count in shorter_counts if operands.keys().isdisjoint(names[count:]))
    wanted = names[: next(ends, None)]
    if missing := {*wanted} - {*operands}:
        raise TypeError(f"{target} needs the operands {sorted(missing)}")
    return [operands[name] for name in wanted]


def _aliases(target: str, in_place: tuple[str, str] | None) -> dict[int, int]:
    operands, results, _ = backend.SIGNATURES[target]
    return {operands.index(in_place[0]): results.index(in_place[1])} if in_place else {}


def _whole_origin(rank: int) -> Array:
    # With the spare word XLA keeps it as a constant. It would launch a kernel to write plain zeros.
    return jnp.asarray(np.array([0, 0, 1], np.uint32).reshape((1,) * rank + (3,)))


def call_whole(
    target: str,
    operands: Named,
    results: Mapping[str, Result],
    in_place: tuple[str, str] | None = None,
    /,
    **attributes: Attribute,
) -> Named:
    """`Layout.call`, for arrays of any shapes that no partitioner will see."""
    names, origin = backend.SIGNATURES[target].results, _whole_origin(0)
    arrays, types = [*_in_order(target, operands), origin], [results[name] for name in names]
    out = custom_call(target, arrays, types, (), _aliases(target, in_place), attributes)
    return dict(zip(names, out, strict=True))


class Layout(NamedTuple):
    vmaps: int
    shape: Shape
    pieces: Shape
    auto_pieces: Shape
    spec: Spec
    explicit_axes: tuple[str, ...]
    own: Named  # The operator's arrays.
    # The origin is the dot product of these and the last indices of a piece's first element.
    origin_strides: Shape = ()
    attributes: tuple[tuple[str, Attribute], ...] = ()  # For every call.

    def dense(self, x: Array) -> Array:
        """`x` with the full shape, as a handler needs what it streams."""
        return jnp.broadcast_to(x, self.shape)

    def dense_or_absent(self, x: Array) -> Array:
        """`dense`, for an array whose absence a scalar marks."""
        return x.dtype.type(0) if x.ndim == self.vmaps else self.dense(x)

    def by_piece(self, x: Array) -> Array:
        """`x`, with a few values for each row, and a copy of those for each piece of the row."""
        copies = jnp.tile(x, (1,) * (x.ndim - 1) + self.pieces[-1:])
        return jnp.broadcast_to(copies, self.shape[:-1] + copies.shape[-1:])

    def partials(self, kept: int) -> Shape:
        """The shape of a result that is summed over all but the `kept` first dimensions."""
        return self.shape[:kept] + self.pieces[kept:]

    def piece_size(self, dims: slice) -> int:
        return math.prod(self.shape[dims]) // math.prod(self.pieces[dims])

    def parts(self, row_rank: int) -> int:
        """Into how many parts a piece of a row is best cut, when each part leaves a partial sum.

        Long parts cost least, and short ones let a few wide rows fill the machine.
        """
        rows = or_large(self.piece_size(slice(row_rank)))
        width = or_large(self.piece_size(slice(row_rank, None)))
        return max(-(-width // 65536), min(width // 4096, 2048 // rows))

    def call(
        self,
        target: str,
        operands: Named,
        results: Mapping[str, Result],
        in_place: tuple[str, str] | None = None,
        /,
        **attributes: Attribute,
    ) -> Named:
        """Calls the FFI target `jax_ops_<target>`. Buffers go by the names in its `Target`.

        Args:
          operands: NumPy scalars, or arrays that start with the dimensions vmap added and whose
            own dimensions line up with the layout's last ones. One that is left out is the
            operator's own array of that name.
          results: shapes and dtypes. A shape starts with a multiple of `pieces`. Optional results
            that are left out are not computed.
          in_place: an operand, and the result that may overwrite it.
        """
        signature, operands = backend.SIGNATURES[target], self.own | operands
        arrays = [*map(self._aligned, _in_order(target, operands)), self._origin()]
        names = [name for name in signature.results if name in results]
        types = [(self._local(results[name][0]), results[name][1]) for name in names]
        aliases, attributes = _aliases(target, in_place), attributes | dict(self.attributes)

        def local(*arrays: Array) -> Named:
            out = custom_call(target, arrays, types, self.auto_pieces, aliases, attributes)
            return dict(zip(names, out, strict=True))

        if not any(self.spec) and not self.explicit_axes:
            return local(*arrays)
        # Explicit axes need no partitioner, which would also drop the in-place aliases.
        spec = PartitionSpec(*self.spec)
        return jax.shard_map(
            local,
            in_specs=tuple(spec if np.ndim(x) else PartitionSpec() for x in arrays),
            out_specs=spec,
            axis_names=set(self.explicit_axes),
            check_vma=False,
        )(*arrays)

    def _local(self, shape: Shape) -> Shape:
        shards = [p // a for p, a in zip(self.pieces, self.auto_pieces, strict=True)]
        return tuple(n // s for n, s in zip(shape, shards, strict=False)) + shape[len(shards) :]

    def _aligned(self, x: Array) -> Array:
        if isinstance(x, np.generic):
            return x
        if x.ndim == self.vmaps < len(self.shape) and x.size == 1:
            return x.reshape(())
        x = jnp.expand_dims(x, range(self.vmaps, self.vmaps + len(self.shape) - x.ndim))
        copies = [p if n == 1 else n for n, p in zip(x.shape, self.pieces, strict=True)]
        return jnp.broadcast_to(x, copies)

    def _origin(self) -> Array:
        if math.prod(self.pieces) == 1:
            return _whole_origin(len(self.pieces))
        steps = [0] * (len(self.shape) - len(self.origin_strides)) + list(self.origin_strides)
        steps = [
            step * (n // p) if step and p > 1 else 0
            for step, n, p in zip(steps, self.shape, self.pieces, strict=True)
        ]
        origin = jnp.stack(words.strided_index(self.pieces, steps), axis=-1)
        # Shardy lets an uneven split pass between dimensions that are one factor each, so the
        # origin gets two entries a piece where a piece has one element.
        for dim, size in enumerate(self.shape):
            if self.auto_pieces[dim] > 1 and size == self.pieces[dim]:
                origin = jnp.repeat(origin, 2, dim)
        return origin
