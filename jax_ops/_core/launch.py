"""Lays out a kernel's operands so that XLA can split its call over devices without gathering them.

XLA's batch partitioner splits every operand of the call in the same way. So a dimension is thought
of as `pieces` equal parts, where every shard count that it could get divides `pieces`:

- An operand that is shared along the dimension is repeated once a piece. A handler reads copy 0.
- A sum along the dimension leaves as at least one partial a piece, for jax.numpy to add up.
- A last operand, the origin, tells each piece where it starts.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jax_ops._core import avals, words
from jax_ops._core.custom_call import Result, Shape, custom_call

# Copies multiply across dimensions, so only the first may have a piece for every device.
_MAX_INNER_PIECES = 64


def auto_pieces(shape: Sequence[int], devices: int) -> Shape:
    """For each dimension, the most equal shards that `devices` could cut it into."""
    pieces: list[int] = []
    for size in shape:
        count = math.gcd(size, devices) if isinstance(size, int) else devices
        if math.prod(pieces) > 1:
            count = max(n for n in range(1, _MAX_INNER_PIECES + 1) if count % n == 0)
        pieces.append(count)
    return tuple(pieces)


def or_large(size: Any) -> int:
    """A size to tune by. One that `jax.export` leaves symbolic counts as large."""
    return size if isinstance(size, int) else 2**20


def _auto_devices(ctx: Any) -> int:
    """Over how many devices XLA's partitioner may split the call."""
    mesh = avals.mesh_of(*ctx.avals_out)
    if mesh.empty:
        return getattr(ctx.module_context.axis_context, "num_devices", 1)
    return avals.shard_count(mesh, mesh.auto_axes)


def can_launch(ctx: Any) -> bool:
    """Handlers take no empty arrays, and a call can be split only if its sizes are known."""
    sizes = [aval.size for aval in (*ctx.avals_in, *ctx.avals_out)]
    split = _auto_devices(ctx) > 1 or bool(avals.mesh_of(*ctx.avals_out).explicit_axes)
    return 0 not in sizes and not (split and any(map(jax.export.is_symbolic_dim, sizes)))


@dataclasses.dataclass(frozen=True)
class Launch:
    """What a kernel's lowering knows: the platform, the mesh, and the dimensions vmap added."""

    platform: str
    ctx: Any
    groups: Shape
    group_spec: tuple[Any, ...]

    @property
    def depth(self) -> int:
        return len(self.groups)

    def grid(self, *, of_result: bool = False, whole: int = 0, extra: Shape = ()) -> "Grid":
        """The index space of the first operand or result, followed by `extra` dimensions.

        The kernel needs the `whole` last dimensions on one device, and `extra` ones too.
        """
        main = (self.ctx.avals_out if of_result else self.ctx.avals_in)[0]
        shape = self.groups + main.shape[self.depth :]
        spec = (self.group_spec + avals.spec_of(main)[self.depth :])[: len(shape) - whole]
        mesh = avals.mesh_of(*self.ctx.avals_out)
        explicit = [avals.shard_count(mesh, axes) for axes in spec]
        local = [n // e for n, e in zip(shape, explicit, strict=False)]
        auto = auto_pieces(local, _auto_devices(self.ctx))
        padding = whole + len(extra)
        return Grid(
            self.depth,
            shape + extra,
            tuple(e * a for e, a in zip(explicit, auto, strict=True)) + (1,) * padding,
            auto + (1,) * padding,
            spec + (None,) * padding,
            mesh.explicit_axes,
        )


@dataclasses.dataclass(frozen=True)
class Grid:
    depth: int
    shape: Shape
    pieces: Shape
    auto_pieces: Shape
    spec: tuple[Any, ...]
    explicit_axes: tuple[str, ...]

    def dense(self, x: Array) -> Array:
        """`x` with the grid's full shape, as a handler needs what it streams."""
        return jnp.broadcast_to(x, self.shape)

    def partials(self, kept: int) -> Shape:
        """The shape of a result that is summed over all but the `kept` first dimensions."""
        return self.shape[:kept] + self.pieces[kept:]

    def piece_size(self, dims: slice) -> Any:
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
        operands: Sequence[Any],
        results: Sequence[Result],
        *,
        origin_strides: Sequence[int] = (),
        in_place: Mapping[int, int] | None = None,
        **attributes: Any,
    ) -> list[Array]:
        """Calls the FFI target `jax_ops_<target>`.

        Args:
          operands: NumPy scalars, or arrays that start with the dimensions vmap added and whose
            own dimensions line up with the grid's last ones.
          results: shapes and dtypes. A shape starts with a multiple of `pieces`.
          origin_strides: the origin is the dot product of these and a piece's first index, aligned
            at the last dimension.
          in_place: the result that may overwrite each of these operands.
          **attributes: integers, floats, or tuples of integers.
        """
        arrays = [*map(self._aligned, operands), self._origin(origin_strides)]
        local_results = [(self._local(shape), dtype) for shape, dtype in results]

        def local(*arrays: Array) -> list[Array]:
            return custom_call(
                target, arrays, local_results, self.auto_pieces, in_place or {}, attributes
            )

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

    def _aligned(self, x: Any) -> Any:
        if isinstance(x, np.generic):
            return x
        if x.ndim == self.depth < len(self.shape) and x.size == 1:
            return x.reshape(())
        x = jnp.expand_dims(x, range(self.depth, self.depth + len(self.shape) - x.ndim))
        copies = [p if n == 1 else n for n, p in zip(x.shape, self.pieces, strict=True)]
        return jnp.broadcast_to(x, copies)

    def _origin(self, strides: Sequence[int]) -> Array:
        if math.prod(self.pieces) == 1:
            return jnp.asarray(np.zeros((*self.pieces, 2), np.uint32))
        steps = [0] * (len(self.shape) - len(strides)) + list(strides)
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
