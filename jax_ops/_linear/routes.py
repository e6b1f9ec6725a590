"""Chooses how a job is lowered."""

import functools

from jax_ops._core import Lowering
from jax_ops._linear import formula, hopper, instances, portable, tensor_cores
from jax_ops._linear.job import Done, Job
from jax_ops._linear.placement import Placement


def lower(job: Job, lowering: Lowering) -> Done | None:
    """None leaves the job to the formula."""
    if lowering.platform is None:
        return None
    route = functools.partial(_on_device, lowering)

    def one_instance(job: Job) -> Done:
        placement = Placement.of(job.head, lowering.auto_devices())
        return placement.run(job, route) if placement else formula.run(job)

    if lowering.vmaps:
        return instances.run(job, lowering, one_instance)
    typed = {name: lowering.aval(f"source.{name}") for name in ("hidden", "matrix")}
    placement = Placement.of(job.head.replace(**typed), lowering.auto_devices())
    return placement and placement.run(job, route)


def _on_device(lowering: Lowering, job: Job) -> Done:
    # An exported program may run on any GPU.
    has_kernels = lowering.platform == job.head.hopper and not lowering.is_export
    if has_kernels and hopper.is_target(lowering.device_kind()) and tensor_cores.suits(job):
        return tensor_cores.run(job)
    return portable.run(job, str(lowering.platform))
