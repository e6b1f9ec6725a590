"""Runs a job on each device's own rows and classes, inside a `shard_map`.

The loop over chunks is then local. The matrix is gathered once before it, and the matrix's gradient
is reduced once after it.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_ops._core import Named, avals, records
from jax_ops._linear.head import Head
from jax_ops._linear.job import ClassShard, Job, Results
from jax_ops._linear.mesh_layout import Axes, MeshLayout
from jax_ops._linear.padding import run_padded

_Run = Callable[[Job], Results]


def run(job: Job, layout: MeshLayout, route: _Run) -> Results:
    """Gives `route` one device's share of the job, with the rows flattened to one dimension."""
    mesh, classes = layout.mesh, job.head.classes
    # The cast goes first, so that the devices exchange the narrower type.
    job = job.map_matrices(lambda head: head.matrix.astype(head.compute_dtype))
    # If none of the axes divides the classes, the caller cannot have split them.
    was_whole = not mesh.explicit_axes and all(classes % mesh.shape[a] for a in layout.class_axes)

    def constrained_to_whole_classes(head: Head) -> Array:
        # This makes XLA pad the matrix before it reshards it. Otherwise it would gather all of it.
        spec: list = [PartitionSpec.UNCONSTRAINED] * 2
        spec[head.class_axis] = None
        return lax.with_sharding_constraint(head.matrix, NamedSharding(mesh, PartitionSpec(*spec)))

    def run_divisible(job: Job) -> Results:
        if layout.class_padding and was_whole:
            job = job.map_matrices(constrained_to_whole_classes)
        if avals.non_manual_devices(mesh) == 1:
            return _on_one_device(layout, route, job)
        axes = *mesh.auto_axes, *mesh.explicit_axes
        return shard_mapped(
            lambda local: _on_one_device(layout, route, local),
            job,
            mesh,
            *_specs(job, layout),
            axes,
        )

    return run_padded(job, layout.class_padding, 1, run_divisible)


def shard_mapped(
    f: _Run, job: Job, mesh: AbstractMesh, in_specs: Job, out_specs: Any, axes: Axes
) -> Results:
    # A lowering rule's own mesh has the Explicit axes as Auto ones, so operands are resharded
    # freely.
    current = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh if current.empty else current):
        return jax.shard_map(
            f, in_specs=(in_specs,), out_specs=out_specs, axis_names={*axes}, check_vma=False
        )(job)


def _specs(job: Job, layout: MeshLayout) -> tuple[Job, Any]:
    """Returns the PartitionSpecs of the job's arrays and of its results."""
    row_arrays, class_dims, specs = job.row_arrays(), job.class_dims(), dict[str, Any]()
    for name, x in records.named_leaves(job).items():
        entries: list[Axes] = [*layout.rows] if name in row_arrays else []
        entries += [()] * (x.ndim - len(entries))
        if name in class_dims:
            entries[class_dims[name]] = layout.class_axes
        specs[name] = PartitionSpec(*(axes or None for axes in entries))
    summed = {name: specs[f"forward_pass.source.{name}"] for name in job.wrt if name != "hidden"}
    per_row = specs["forward_pass.label"]
    return records.with_only_leaves(job, specs), Results(per_row, per_row, summed)


def _on_one_device(layout: MeshLayout, route: _Run, job: Job) -> Results:
    head, dtypes, shape = job.head, job.wrt, job.head.rows.shape
    if axes := layout.class_axes:
        # The devices' terms of hidden's gradient largely cancel, so they are added in float32.
        wide = jnp.promote_types(head.rows.dtype, head.hidden.dtype)
        job = job.replace(
            forward_pass=job.forward_pass.on_shard(axes),
            gradient_dtypes=tuple((n, wide if n == "hidden" else t) for n, t in dtypes.items()),
            class_shard=ClassShard(axes, lax.axis_index(axes) * head.classes),
        )

    def in_result_dtypes(gradients: Named) -> Named:
        return {name: x.astype(dtypes[name]) for name, x in gradients.items()}

    local = route(job.map_rows(lambda x: x.reshape(math.prod(shape), *x.shape[len(shape) :])))
    per_row = local.statistics, in_result_dtypes(_sum_over(layout.class_axes, local.per_row))
    statistics, dhidden = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), per_row)
    # The other gradients are exchanged in their own dtype, as plain JAX does, to save bandwidth.
    return Results(statistics, dhidden, _sum_over(layout.row_axes, in_result_dtypes(local.summed)))


def _sum_over(axes: Axes, terms: Named) -> Named:
    return lax.psum(terms, axes) if axes else terms
