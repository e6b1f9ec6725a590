"""Lays out a kernel's operands so that XLA can shard its call without gathering them.

The number of shards along an Auto axis is not known when a call is lowered. So each dimension is
divided into equal *pieces*, whose number is a multiple of every shard count that the dimension
could get. A shard is then always a whole number of pieces. XLA's batch partitioner splits every
operand and result of the call in the same way, so:

- An operand that is broadcast along a dimension is repeated once per piece. A handler reads copy 0.
- A sum along a dimension is returned as at least one partial sum per piece, which jax.numpy adds.
- A last operand, the *origin*, holds the index in the unsharded array at which each piece starts.
  It is sharded with the data, so its first entry tells a handler where its own shard starts.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jax_ops._core import backend, uint32_pairs
from jax_ops._core.avals import Shape, Spec
from jax_ops._core.custom_call import Attribute, Result, custom_call
from jax_ops._core.records import Named


def tuning_size(size: int) -> int:
    """Returns a size for tuning decisions. A size that `jax.export` leaves symbolic is large."""
    return size if isinstance(size, int) else 2**20


def _ordered_operands(target: str, operands: Named) -> list[Array]:
    """Returns the operands in the target's order, without the optional ones that are not given."""
    names, _, shorter_counts = backend.SIGNATURES[target]
    ends = (count for count in shorter_counts if operands.keys().isdisjoint(names[count:]))
    wanted = names[: next(ends, None)]
    if missing := {*wanted} - {*operands}:
        raise TypeError(f"{target} needs the operands {sorted(missing)}")
    return [operands[name] for name in wanted]


def _aliases(target: str, in_place: tuple[str, str] | None) -> dict[int, int]:
    operands, results, _ = backend.SIGNATURES[target]
    return {operands.index(in_place[0]): results.index(in_place[1])} if in_place else {}


def _unsharded_origin(rank: int) -> Array:
    # The origin is a low and a high word. A third, nonzero word makes XLA keep it as a constant,
    # where XLA would launch a kernel to write an array of zeros.
    return jnp.asarray(np.array([0, 0, 1], np.uint32).reshape((1,) * rank + (3,)))


def call_unsharded(
    target: str,
    operands: Named,
    results: Mapping[str, Result],
    in_place: tuple[str, str] | None = None,
    /,
    **attributes: Attribute,
) -> Named:
    """Calls a target like `Layout.call`, for arrays of any shapes that no partitioner will see."""
    arrays = [*_ordered_operands(target, operands), _unsharded_origin(0)]
    types = {name: results[name] for name in backend.SIGNATURES[target].results}
    return custom_call(target, arrays, types, (), _aliases(target, in_place), attributes)


class Layout(NamedTuple):
    """The index space of a kernel's call, and how that space may be sharded."""

    vmaps: int  # This many leading dimensions were added by vmap.
    shape: Shape
    pieces: Shape  # This is the number of pieces along each dimension.
    auto_pieces: Shape  # This is the number of those pieces within one shard of the Explicit axes.
    spec: Spec  # These are the Explicit axes of each dimension.
    explicit_axes: tuple[str, ...]
    arrays: Named  # These are the operator's arrays, by the last components of their names.
    # A piece's origin is the dot product of these strides and the trailing indices of its first
    # element.
    origin_strides: Shape = ()
    attributes: tuple[tuple[str, Attribute], ...] = ()  # These are added to every call.

    def dense(self, x: Array) -> Array:
        """Broadcasts `x` to the layout's shape, which an array that a kernel streams must have."""
        return jnp.broadcast_to(x, self.shape)

    def dense_or_absent(self, x: Array) -> Array:
        """Acts like `dense`, but returns a scalar 0 for a scalar, which marks an absent array."""
        return x.dtype.type(0) if x.ndim == self.vmaps else self.dense(x)

    def by_piece(self, x: Array) -> Array:
        """Repeats the few values per row in `x` once for each piece of the row."""
        copies = jnp.tile(x, (1,) * (x.ndim - 1) + self.pieces[-1:])
        return jnp.broadcast_to(copies, self.shape[:-1] + copies.shape[-1:])

    def partials(self, kept: int) -> Shape:
        """Returns the shape of the partial sums over all but the first `kept` dimensions."""
        return self.shape[:kept] + self.pieces[kept:]

    def piece_size(self, dims: slice) -> int:
        """Returns the number of elements of one piece along the dimensions `dims`."""
        return math.prod(self.shape[dims]) // math.prod(self.pieces[dims])

    def segments(self, row_rank: int, blocks_per_wave: int = 2048, max_waves: int = 1) -> int:
        """Returns the best number of segments for one piece of a row, with a partial sum for each.

        Long segments cost least, and short ones let a few wide rows fill the device. A wave is the
        blocks that a large GPU runs at once. Large arrays take up to `max_waves` whole waves before
        their segments get longer.
        """
        rows = tuning_size(self.piece_size(slice(row_rank)))
        width = tuning_size(self.piece_size(slice(row_rank, None)))
        waves = min(rows * width // (blocks_per_wave * 32768) + 1, max_waves)
        return max(-(-width // 65536), min(width // 4096, waves * blocks_per_wave // rows))

    def call(
        self,
        target: str,
        operands: Named,
        results: Mapping[str, Result],
        in_place: tuple[str, str] | None = None,
        /,
        **attributes: Attribute,
    ) -> Named:
        """Calls the FFI target `jax_ops_<target>`. Buffers have the names in its C++ `Target`.

        Args:
          operands: NumPy scalars, or arrays that start with the dimensions that vmap added and
            whose other dimensions line up with the layout's last ones. An operand that is left out
            is taken from `arrays`.
          results: the shape and dtype of each result. A shape starts with a multiple of `pieces`.
            Optional results that are left out are not computed.
          in_place: an operand, and the result that may overwrite it.
        """
        signature, operands = backend.SIGNATURES[target], self.arrays | operands
        arrays = [*map(self._aligned, _ordered_operands(target, operands)), self._origin()]
        types = {
            name: (self._local_shape(results[name][0]), results[name][1])
            for name in signature.results
            if name in results
        }
        aliases, attributes = _aliases(target, in_place), attributes | dict(self.attributes)

        def local(*arrays: Array) -> Named:
            return custom_call(target, arrays, types, self.auto_pieces, aliases, attributes)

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

    def _local_shape(self, shape: Shape) -> Shape:
        """Returns the shape of one shard along the Explicit axes."""
        shards = [p // a for p, a in zip(self.pieces, self.auto_pieces, strict=True)]
        return tuple(n // s for n, s in zip(shape, shards, strict=False)) + shape[len(shards) :]

    def _aligned(self, x: Array) -> Array:
        """Gives `x` the layout's rank, and one copy per piece along its dimensions of size 1."""
        if x.ndim == 0:
            return x
        if x.ndim == self.vmaps < len(self.shape) and x.size == 1:
            return x.reshape(())
        x = jnp.expand_dims(x, range(self.vmaps, self.vmaps + len(self.shape) - x.ndim))
        copies = [p if n == 1 else n for n, p in zip(x.shape, self.pieces, strict=True)]
        return jnp.broadcast_to(x, copies)

    def _origin(self) -> Array:
        """Returns each piece's starting index as two uint32 words, in a last dimension."""
        if math.prod(self.pieces) == 1:
            return _unsharded_origin(len(self.pieces))
        steps = [0] * (len(self.shape) - len(self.origin_strides)) + list(self.origin_strides)
        steps = [
            step * (n // p) if step and p > 1 else 0
            for step, n, p in zip(steps, self.shape, self.pieces, strict=True)
        ]
        origin = jnp.stack(uint32_pairs.strided_index(self.pieces, steps), axis=-1)
        # Shardy propagates an uneven sharding between dimensions that are a single factor each. To
        # prevent that, the origin gets two entries per piece where a piece has one element.
        for dim, size in enumerate(self.shape):
            if self.auto_pieces[dim] > 1 and size == self.pieces[dim]:
                origin = jnp.repeat(origin, 2, dim)
        return origin
