"""Runs a job on each device's own rows, so that the matrix is gathered and reduced only once."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jax_ops._core import avals, records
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
        if mesh.empty and devices > 1:
            if named:
                return None
            mesh = AbstractMesh((devices,), ("devices",), (AxisType.Auto,))
        if not shape or any(map(jax.export.is_symbolic_dim, (*head.hidden.shape, classes))):
            return None
        if head.rows.size > np.iinfo(np.int32).max:
            return None

        def long(axes: avals.Axes) -> _Axes:
            return tuple(axis for axis in avals.axes_in(axes) if mesh.shape[axis] > 1)

        auto, explicit = long(mesh.auto_axes), long(mesh.explicit_axes)
        *rows, features = map(long, avals.spec_of(head.hidden))
        unclear = named is None and auto and len(auto + explicit) > 1
        if unclear or features or {*head.explicit_axes} & {*auto}:
            return None
        # An axis that splits both the rows and the matrix is that of FSDP.
        split = long(avals.spec_of(head.matrix)[head.class_axis])
        split = tuple(axis for axis in split if not any(axis in axes for axes in rows))
        split += tuple(axis for axis in named or () if axis in auto)
        for axis in (axis for axis in auto if axis not in split):
            counts = (avals.shard_count(mesh, (*axes, axis)) for axes in rows)
            dims = [dim for dim, count in enumerate(counts) if shape[dim] % count == 0]
            if not dims:
                return None
            rows[dims[0]] += (axis,)
        if classes % avals.shard_count(mesh, split):
            return None
        return Placement(mesh, tuple(rows), split)

    @property
    def row_axes(self) -> _Axes:
        return sum(self.rows, ())

    def run(self, job: Job, route: Callable[[Job], Done]) -> Done:
        """`route` gets a device's share, with one dimension of rows."""
        head, shards = job.head, avals.shard_count(self.mesh, self.row_axes)
        limit = head.chunk_size and max(head.chunk_size // shards, 1)
        job = job.with_head(chunk_size=limit).map_matrices(
            lambda h: h.matrix.astype(h.compute_dtype)
        )
        free = {*self.mesh.auto_axes, *self.mesh.explicit_axes}
        if avals.shard_count(self.mesh, tuple(free)) == 1:
            return self._on_device(job, route)

        def spec(x: Array, by_row: bool, class_dim: int | None) -> PartitionSpec:
            entries: list[_Axes] = [*self.rows] if by_row else []
            entries += [()] * (x.ndim - len(entries))
            if class_dim is not None:
                entries[class_dim] = self.classes
            return PartitionSpec(*(axes or None for axes in entries))

        by_row, dims, rows = job.row_arrays(), job.class_dims(), spec(head.rows, True, None)
        specs: dict = {n: spec(x, n in by_row, dims.get(n)) for n, x in records.named(job).items()}
        sums = {name: specs[f"measure.source.{name}"] for name in job.summed}
        # A lowering's own mesh has the Explicit axes as Auto ones, so operands are moved as needed.
        current = jax.sharding.get_abstract_mesh()
        with jax.sharding.use_abstract_mesh(self.mesh if current.empty else current):
            return jax.shard_map(
                lambda job: self._on_device(job, route),
                in_specs=(records.only(job, specs),),
                out_specs=Done(rows, rows, sums),  # type: ignore
                axis_names=free,
                check_vma=False,
            )(job)

    def _on_device(self, job: Job, route: Callable[[Job], Done]) -> Done:
        dtypes = dict(job.dtypes)
        shape, classes = job.head.rows.shape, job.head.logits_type()[1]
        if self.classes:
            # The shards' terms of the gradient of hidden largely cancel.
            wide = jnp.promote_types(job.head.rows.dtype, job.head.hidden.dtype)
            job = job.replace(
                measure=job.measure.on_shard(self.classes),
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


def _sum_over(axes: _Axes, terms: records.Named) -> records.Named:
    return lax.psum(terms, axes) if axes else terms
