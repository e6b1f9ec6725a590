"""The part of planning that chooses which mesh axes split the rows, and which the classes.

On Auto axes a lowering cannot see how its operands are sharded. It need not: any layout gives the
right result, because XLA reshards the operands to fit it.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jax.sharding import AbstractMesh

from jax_ops._core import avals
from jax_ops._linear.head import Head

Axes = tuple[Hashable, ...]


class MeshLayout(NamedTuple):
    mesh: AbstractMesh
    rows: tuple[Axes, ...] = ()  # Each dimension of the rows has the axes that split it.
    class_axes: Axes = ()
    # So many padding classes are appended to a vocabulary that the class axes do not divide.
    class_padding: int = 0

    @property
    def row_axes(self) -> Axes:
        return sum(self.rows, ())


def split_axes(mesh: AbstractMesh, axes: avals.Axes) -> Axes:
    """Leaves out the axes of size 1, which split nothing."""
    return tuple(axis for axis in avals.axes_in(axes) if mesh.shape[axis] > 1)


def choose_layout(head: Head, mesh: AbstractMesh) -> MeshLayout:
    """Explicit axes keep splitting what they split, and every Auto axis gets rows or classes."""
    auto, explicit = split_axes(mesh, mesh.auto_axes), split_axes(mesh, mesh.explicit_axes)
    rows = [split_axes(mesh, axes) for axes in avals.spec_of(head.hidden)[:-1]]
    # An axis that splits both the rows and the matrix is FSDP's, and the matrix is gathered over
    # it.
    matrix_axes = split_axes(mesh, avals.spec_of(head.matrix)[head.class_axis])
    class_axes = tuple(axis for axis in matrix_axes if axis not in sum(rows, ()))
    vocabulary_axes = head.vocabulary_axes
    if vocabulary_axes is None and len(auto + explicit) > 1:
        local_rows = head.rows.size // avals.shard_count(mesh, sum(rows, ()))
        local_classes = head.classes // avals.shard_count(mesh, class_axes)
        if prefers_split_classes(head, local_rows, local_classes):
            # A mesh's last axis usually splits the vocabulary already, so it comes first.
            vocabulary_axes = dividing_axes(mesh, auto[::-1], local_classes) or auto[::-1]
    class_axes += tuple(axis for axis in vocabulary_axes or () if axis in auto)
    # Each remaining axis takes the first dimension of rows that it divides, or else the classes.
    for axis in (axis for axis in auto if axis not in class_axes):
        counts = (avals.shard_count(mesh, (*axes, axis)) for axes in rows)
        if dims := [dim for dim, count in enumerate(counts) if head.rows.shape[dim] % count == 0]:
            rows[dims[0]] += (axis,)
        else:
            class_axes += (axis,)
    # Shards of a multiple of 8 classes have aligned rows, so that no route pads them again.
    shards = avals.shard_count(mesh, class_axes)
    padding = -head.classes % (8 * shards) if head.classes % shards else 0
    return MeshLayout(mesh, tuple(rows), class_axes, padding)


def prefers_split_classes(head: Head, rows: int, classes: int) -> bool:
    """Returns whether the devices move fewer bytes if they split the classes than the rows.

    With split classes, a device receives every row of hidden and sends a float32 gradient for it.
    With split rows, it receives the whole matrix and sends the matrix's whole gradient.
    """
    bytes_per_row = head.hidden.dtype.itemsize + head.rows.dtype.itemsize
    bytes_per_class = head.compute_dtype.itemsize + head.matrix.dtype.itemsize
    return rows * bytes_per_row < classes * bytes_per_class


def dividing_axes(mesh: AbstractMesh, axes: Sequence[Hashable], size: int) -> Axes:
    """Returns as many of the axes as together divide `size`, and prefers the first ones."""
    dividing: Axes = ()
    for axis in axes:
        if size % avals.shard_count(mesh, (*dividing, axis)) == 0:
            dividing += (axis,)
    return dividing
