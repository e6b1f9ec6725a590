"""Runs a job on each device's own rows, so that the matrix is gathered and reduced only once."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jax_ops._core import avals, records
from jax_ops._linear import sweep
from jax_ops._linear.head import Head
from jax_ops._linear.job import Done, Job

_Axes = tuple[Hashable, ...]


class Placement(NamedTuple):
    mesh: AbstractMesh
    rows: tuple[_Axes, ...]  # The mesh axes that split each dimension of the rows,
    classes: _Axes  # and those that split the classes.

    @staticmethod
    def of(head: Head, devices: int) -> "Placement | None":
        """None leaves the layout to XLA's partitioner. `devices` counts if there is no mesh."""
        mesh, named = avals.mesh_of(head.hidden, head.matrix), head.vocabulary_axes
        shape, classes = head.rows.shape, head.logits_type()[1]
        if mesh.empty and devices > 1 and named:
            return None
        mesh = device_mesh(mesh, devices)
        if not shape or any(map(jax.export.is_symbolic_dim, (*head.hidden.shape, classes))):
            return None
        if head.rows.size > np.iinfo(np.int32).max:
            return None

        def long(axes: avals.Axes) -> _Axes:
            return tuple(axis for axis in avals.axes_in(axes) if mesh.shape[axis] > 1)

        auto, explicit = long(mesh.auto_axes), long(mesh.explicit_axes)
        *rows, features = map(long, avals.spec_of(head.hidden))
        if features or {*head.explicit_axes} & {*auto}:
            return None
        # An axis that splits both the rows and the matrix is that of FSDP.
        split = long(avals.spec_of(head.matrix)[head.class_axis])
        split = tuple(axis for axis in split if not any(axis in axes for axes in rows))
        if named is None and len(auto + explicit) > 1:
            local_rows = head.rows.size // avals.shard_count(mesh, sum(rows, ()))
            local_classes = classes // avals.shard_count(mesh, split)
            if splits_classes(head, local_rows, local_classes):
                # A mesh's last axis usually splits the vocabulary already, so it comes first.
                named = dividing_axes(mesh, auto[::-1], local_classes) or auto[::-1]
        split += tuple(axis for axis in named or () if axis in auto)
        for axis in (axis for axis in auto if axis not in split):
            counts = (avals.shard_count(mesh, (*axes, axis)) for axes in rows)
            dims = [dim for dim, count in enumerate(counts) if shape[dim] % count == 0]
            if dims:
                rows[dims[0]] += (axis,)
            else:
                split += (axis,)
        return Placement(mesh, tuple(rows), split)

    @property
    def row_axes(self) -> _Axes:
        return sum(self.rows, ())

    def run(self, job: Job, route: Callable[[Job], Done]) -> Done:
        """`route` gets a device's share, with one dimension of rows."""
        classes, shards = job.head.logits_type()[1], avals.shard_count(self.mesh, self.classes)
        # Shards of a multiple of 8 classes have aligned rows, so no route pads them again.
        padding = -classes % (8 * shards) if classes % shards else 0
        job = job.map_matrices(lambda head: head.matrix.astype(head.compute_dtype))
        sizes = (self.mesh.shape[axis] for axis in self.classes)
        was_whole = not self.mesh.explicit_axes and all(classes % size for size in sizes)

        def run_padded(job: Job) -> Done:
            if padding and was_whole:
                job = job.map_matrices(self._with_whole_classes)
            return self._run_divisible(job, route)

        return sweep.padded(job, padding, 0, run_padded)

    def _with_whole_classes(self, head: Head) -> Array:
        """Makes XLA pad the matrix before it moves it. Otherwise it would gather all of it."""
        spec: list = [PartitionSpec.UNCONSTRAINED] * 2
        spec[head.class_axis] = None
        return lax.with_sharding_constraint(
            head.matrix, NamedSharding(self.mesh, PartitionSpec(*spec))
        )

    def _run_divisible(self, job: Job, route: Callable[[Job], Done]) -> Done:
        head, shards = job.head, avals.shard_count(self.mesh, self.row_axes)
        limit = head.chunk_size and max(head.chunk_size // shards, 1)
        job = job.with_head(chunk_size=limit)
        if avals.free_devices(self.mesh) == 1:
            return self._on_device(job, route)

        def spec(x: Array, by_row: bool, class_dim: int | None) -> PartitionSpec:
            entries: list[_Axes] = [*self.rows] if by_row else []
            entries += [()] * (x.ndim - len(entries))
            if class_dim is not None:
                entries[class_dim] = self.classes
            return PartitionSpec(*(axes or None for axes in entries))

        by_row, dims, rows = job.row_arrays(), job.class_dims(), spec(head.rows, True, None)
        specs: dict = {n: spec(x, n in by_row, dims.get(n)) for n, x in records.named(job).items()}
        sums = {name: specs[f"forward_pass.source.{name}"] for name in job.summed}
        out_specs = Done(rows, rows, sums)  # type: ignore
        local = functools.partial(self._on_device, route=route)
        axes = *self.mesh.auto_axes, *self.mesh.explicit_axes
        return on_each_device(local, job, self.mesh, records.only(job, specs), out_specs, axes)

    def _on_device(self, job: Job, route: Callable[[Job], Done]) -> Done:
        dtypes = dict(job.dtypes)
        shape, classes = job.head.rows.shape, job.head.logits_type()[1]
        if self.classes:
            # The shards' terms of the gradient of hidden largely cancel.
            wide = jnp.promote_types(job.head.rows.dtype, job.head.hidden.dtype)
            job = job.replace(
                forward_pass=job.forward_pass.on_shard(self.classes),
                dtypes=tuple((dtypes | {"hidden": wide}).items()),
                class_axes=self.classes,
                first_class=lax.axis_index(self.classes) * classes,
            )

        def flat(x: Array) -> Array:
            return x.reshape(math.prod(shape), *x.shape[len(shape) :])

        def as_own_types(gradients: records.Named) -> records.Named:
            return {name: x.astype(dtypes[name]) for name, x in gradients.items()}

        done = route(job.map_rows(flat))
        by_row = done.statistics, as_own_types(_sum_over(self.classes, done.by_row))
        s, dhidden = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), by_row)
        return Done(s, dhidden, _sum_over(self.row_axes, as_own_types(done.sums)))


def device_mesh(mesh: AbstractMesh, devices: int) -> AbstractMesh:
    """`mesh`, or one Auto axis for a program that has several `devices` and names no mesh."""
    if mesh.empty and devices > 1:
        return AbstractMesh((devices,), ("devices",), (AxisType.Auto,))
    return mesh


def on_each_device(
    f: Callable[[Job], Done],
    job: Job,
    mesh: AbstractMesh,
    in_specs: Job,
    out_specs: Any,
    axes: _Axes,
) -> Done:
    """Runs `f` in a shard_map over those axes."""
    # A lowering's own mesh has the Explicit axes as Auto ones, so operands are moved as needed.
    current = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh if current.empty else current):
        return jax.shard_map(
            f, in_specs=(in_specs,), out_specs=out_specs, axis_names={*axes}, check_vma=False
        )(job)


def splits_classes(head: Head, rows: int, classes: int) -> bool:
    """Whether devices move fewer bytes if they split these classes than if they split these rows.

    Either layout is right however the operands are split, which a lowering cannot see on Auto axes.
    With split classes, a device takes in every row of hidden and gives out a wide gradient for it.
    With split rows, it takes in the whole matrix and gives out its whole gradient.
    """
    for_row = head.hidden.dtype.itemsize + head.rows.dtype.itemsize
    for_class = head.compute_dtype.itemsize + head.matrix.dtype.itemsize
    return rows * for_row < classes * for_class


def dividing_axes(mesh: AbstractMesh, axes: Sequence[Hashable], size: int) -> _Axes:
    """As many of the axes as together divide `size`, with the first ones preferred."""
    dividing: _Axes = ()
    for axis in axes:
        if size % avals.shard_count(mesh, (*dividing, axis)) == 0:
            dividing += (axis,)
    return dividing


def _sum_over(axes: _Axes, terms: records.Named) -> records.Named:
    return lax.psum(terms, axes) if axes else terms
