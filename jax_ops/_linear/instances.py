"""A job under a vmap that is more than extra rows, such as for per-example gradients.

Large instances run one after another. Each then takes the fast route, and only one holds logits.
"""

import functools
import math
from collections.abc import Callable

import jax
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jax_ops._core import Lowering, avals, records
from jax_ops._core.vmaps import instance_of, map_instances, mapped_dims
from jax_ops._linear import formula, sweep
from jax_ops._linear.job import Done, Job
from jax_ops._linear.placement import device_mesh, dividing_axes, on_each_device, splits_classes

_Route = Callable[[Job], Done]


def run(job: Job, lowering: Lowering, route: _Route) -> Done | None:
    """None leaves the job to the formula.

    Some mesh axes share out the instances, and `route` lays out one instance on the others.
    """
    types = avals.in_and_out(lowering.ctx)[0]
    if any(jax.export.is_symbolic_dim(x.size) for x in types):
        return None
    (count, *_), (explicit, *_) = mapped_dims(types, lowering.vmaps)
    mesh = device_mesh(avals.mesh_of(*types), lowering.auto_devices())
    devices = avals.free_devices(mesh)
    room = sweep.LEAST_CHUNK_BYTES[str(lowering.platform)]
    logits, gradient = _bytes_of_one(job, lowering.vmaps)
    # A loop holds one instance's gradient besides the results, and the formula holds all logits.
    if count * logits <= max(room, logits + gradient) * devices:
        return None
    job = job.map_matrices(lambda head: head.matrix.astype(head.compute_dtype))
    loop = functools.partial(_in_turn, route=route, vmaps=lowering.vmaps, room=room)
    axes = avals.axes_in(explicit)
    if avals.shard_count(mesh, mesh.explicit_axes) > avals.shard_count(mesh, axes):
        return None  # A lowering no longer sees what the other Explicit axes split.
    if not _prefers_split_classes(job, mesh):
        free = [axis for axis in mesh.auto_axes if axis not in (job.head.vocabulary_axes or ())]
        axes += dividing_axes(mesh, free, count // avals.shard_count(mesh, axes))
    if avals.shard_count(mesh, axes) == 1:
        return loop(job)
    specs = jax.tree.map(lambda x: PartitionSpec(axes if len(x) == count else None), job)
    return on_each_device(loop, job, mesh, specs, PartitionSpec(axes), axes)


def _prefers_split_classes(job: Job, mesh: AbstractMesh) -> bool:
    """Whether the default layout of all instances' rows together would split the classes."""
    head, is_default = job.head, job.head.vocabulary_axes is None
    has_choice = is_default and sum(mesh.shape[axis] > 1 for axis in mesh.auto_axes) > 1
    rows = math.prod(job.forward_pass.label.shape)
    return has_choice and splits_classes(head, rows, head.logits_type()[1])


def _in_turn(job: Job, route: _Route, vmaps: int, room: int) -> Done:
    """Loops over the outermost vmap, with as many instances at a time as fit in `room` bytes."""
    if vmaps == 0:
        return route(job)
    arrays = records.named(job)
    count = max(map(len, arrays.values()))
    fitting = range(2, min(room // max(sum(_bytes_of_one(job, vmaps)), 1), count) + 1)
    together = max((n for n in fitting if count % n == 0), default=None)

    def step(mapped: records.Named) -> Done:
        one = records.only(job, {name: mapped.get(name, x[0]) for name, x in arrays.items()})
        if together:
            return map_instances(formula.run, vmaps - 1, one)
        return _in_turn(one, route, vmaps - 1, room)

    return lax.map(step, {n: x for n, x in arrays.items() if len(x) == count}, batch_size=together)


def _bytes_of_one(job: Job, vmaps: int) -> tuple[int, int]:
    """Those of the logits and of the matrix's gradient, in one instance of the outermost vmap."""
    one = jax.tree.map(lambda x: instance_of(x, vmaps), job)
    rows = one.head.rows
    gradient = one.head.matrix.size * rows.dtype.itemsize * ("matrix" in job.wrt)
    inner = math.prod(mapped_dims(jax.tree.leaves(job), vmaps)[0][1:])
    return inner * rows.size * one.row_bytes(bool(job.wrt)), inner * gradient
