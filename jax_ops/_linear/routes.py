"""Chooses how a job is lowered, and what an unreduced loss keeps for its gradient."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_ops._core import Lowering, Named, avals
from jax_ops._linear import hopper, portable, sweep, tensor_cores
from jax_ops._linear.head import Head
from jax_ops._linear.job import Done, Job
from jax_ops._linear.placement import Placement, explicit_class_axes


class Cache(NamedTuple):
    """It spares the gradient the first product. Its type must be known before the lowering is."""

    shards: int  # Of the classes.
    columns: int  # In each.
    exponentials: bool  # Those of tensor_cores.py, and not the logits.

    @staticmethod
    def of(job: Job) -> "Cache | None":
        head, placement = job.head, Placement.of(job.head)
        if placement is None or (head.chunk_size or head.rows.size) < head.rows.size:
            return None
        rows, columns = placement.share(head)
        size, exponentials = head.logits_dtype.itemsize, _pays_on_tensor_cores(job, placement)
        if exponentials:
            size, columns = 2, hopper.stride_for(columns)
        fits = rows * columns * size <= sweep.ALL_ROWS_BYTES
        return Cache(placement.class_shards, columns, exponentials) if fits else None

    def types(self, head: Head) -> Named:
        rows, mesh = head.rows, avals.mesh_of(head.hidden, head.matrix)
        spec = *avals.spec_of(rows), explicit_class_axes(head) or None

        def typed(columns: int, dtype: DTypeLike) -> Array:
            shape = *rows.shape, self.shards * columns
            return avals.like(avals.typed(rows, shape, spec, mesh), dtype)

        if not self.exponentials:
            return {"logits": typed(self.columns, head.logits_dtype)}
        by_row = (typed(1, dtype) for dtype in (np.float32, np.float32, np.int32))
        return tensor_cores.Stored(typed(self.columns, np.uint16), *by_row)._asdict()

    def formula(self, head: Head) -> Named:
        if self.exponentials:
            return jax.tree.map(avals.zeros_if_abstract, self.types(head))
        return {"logits": jax.lax.stop_gradient(head).logits()}


def lower(job: Job, lowering: Lowering, to_fill: Named) -> Done | None:
    """None leaves the job to the formula. `to_fill` has the types of the cache that it fills."""
    if lowering.vmaps or lowering.platform is None:
        return None
    typed = {name: lowering.aval(f"source.{name}") for name in ("hidden", "matrix")}
    placement = Placement.of(job.head.replace(**typed), lowering.auto_devices())
    if placement is None:
        return None
    cache = job.cache or to_fill
    wanted = "exponentials" in cache if cache else _pays_on_tensor_cores(job, placement)
    # An exported program may run on any GPU.
    if wanted and job.head.hopper == lowering.platform and not lowering.is_export:
        return placement.run(job, tensor_cores.run, to_fill)
    if wanted and to_fill:
        return None
    route = functools.partial(portable.run, platform=lowering.platform)
    return placement.run(job.replace(cache=None) if wanted else job, route, to_fill)


def _pays_on_tensor_cores(job: Job, placement: Placement) -> bool:
    rows, columns = placement.share(job.head)
    return rows * columns >= tensor_cores.LEAST_LOGITS and tensor_cores.suits(job)
