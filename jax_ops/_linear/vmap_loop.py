"""Runs a job under a vmap that is more than extra rows, such as one for per-example gradients."""

import functools
from collections.abc import Callable

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jax_ops._core import map_instances, records
from jax_ops._linear.job import Job, Results
from jax_ops._linear.plan import VmapLoop
from jax_ops._linear.sharding import shard_mapped


def run(
    job: Job, loop: VmapLoop | None, vmaps: int, run_instance: Callable[[Job], Results]
) -> Results:
    """Each of the job's arrays has `vmaps` leading dimensions, of size 1 where it is not mapped."""
    if loop is None:
        return map_instances(run_instance, vmaps, job)
    # The cast goes before the loop, so that a matrix which the instances share is cast only once.
    job = job.map_matrices(lambda head: head.matrix.astype(head.compute_dtype))
    looped = functools.partial(_loop, run_instance, vmaps, loop.batch_sizes)
    if not loop.axes:
        return looped(job)
    specs = jax.tree.map(lambda x: PartitionSpec(loop.axes if len(x) > 1 else None), job)
    return shard_mapped(looped, job, loop.mesh, specs, PartitionSpec(loop.axes), loop.axes)


def _loop(
    run_instance: Callable[[Job], Results],
    vmaps: int,
    batch_sizes: tuple[int | None, ...],
    job: Job,
) -> Results:
    """Turns the outermost vmap into a loop, and goes on with the next one inside it."""
    if not batch_sizes:
        return map_instances(run_instance, vmaps, job)
    arrays = records.named_leaves(job)
    count = max(map(len, arrays.values()))

    def iteration(mapped: records.Named) -> Results:
        instance = records.with_only_leaves(
            job, {name: mapped.get(name, x[0]) for name, x in arrays.items()}
        )
        return _loop(run_instance, vmaps - 1, batch_sizes[1:], instance)

    mapped = {name: x for name, x in arrays.items() if len(x) == count}
    return lax.map(iteration, mapped, batch_size=batch_sizes[0])
