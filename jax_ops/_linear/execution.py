"""Plans a job and carries the plan out: the vmap loop, then the sharding, then the route."""

import functools

import jax

from jax_ops._core import Lowering, avals
from jax_ops._core.vmaps import instance_of, mapped_dims
from jax_ops._linear import adapter, devices, explain, sharding, vmap_loop
from jax_ops._linear.job import Job, Results
from jax_ops._linear.plan import Plan, plan_job
from jax_ops._linear.routes import partitioner, xla
from jax_ops._linear.routes.tensor_cores import route as tensor_cores


def lower(job: Job, lowering: Lowering, is_reported: bool) -> Results:
    """Runs a job inside a lowering rule, where the devices are known."""
    operand_types, vmaps = avals.of_equation(lowering.ctx)[0], lowering.vmaps
    # Only the rule's own avals show how Explicit axes split the operands.
    typed = {name: lowering.aval(f"source.{name}") for name in ("hidden", "matrix")}
    abstract = jax.tree.map(lambda x: instance_of(x, vmaps), job.with_head(**typed))
    mesh = avals.mesh_of(*typed.values(), *operand_types)
    vmap_shape, vmap_spec = mapped_dims(operand_types, vmaps)
    targets = devices.devices_of(lowering, mesh, job.head.tensor_cores == "ampere")
    plan = plan_job(abstract, targets, vmap_shape, *vmap_spec[:1])
    job = explain.reported(job, plan) if is_reported else job
    return vmap_loop.run(job, plan.vmap_loop, vmaps, lambda one: _run_instance(plan, one))


def formula(job: Job) -> Results:
    """Runs a job with operations that JAX can differentiate, on any platform."""
    plan = plan_job(job, devices.Devices(avals.mesh_of(job.head.hidden, job.head.matrix)))
    return _run_instance(plan, explain.reported(job, plan))


def _run_instance(plan: Plan, job: Job) -> Results:
    return adapter.run_joined(job, functools.partial(_run_route, plan))


def _run_route(plan: Plan, job: Job) -> Results:
    if plan.route == "partitioner":
        return partitioner.run(job, plan.chunks.rows)
    route = tensor_cores.run if plan.gpu else xla.run
    return sharding.run(job, plan.layout, lambda local: route(local, plan))
