"""Logits that are `hidden @ matrix + bias`: the arguments, the formulas and the routes."""

import functools
from collections.abc import Hashable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_ops._core import Lowering, Named, avals, checks, records
from jax_ops._linear import hopper, portable, sweep, tensor_cores
from jax_ops._linear.chunks import Chunks
from jax_ops._linear.head import Head
from jax_ops._linear.job import Done, Job
from jax_ops._linear.placement import Placement
from jax_ops._loss.operators import (
    SKIP_ROW,
    Gradients,
    Measure,
    Passed,
    Recorded,
    Recording,
    SinglePass,
    Statistics,
)


class _Cache(NamedTuple):
    """What an unreduced loss keeps, so that its gradient need not repeat the first product."""

    shards: int  # Of the classes.
    columns: int  # In each.
    exponentials: bool  # Those of tensor_cores.py, and not the logits.


class Projection(Head):
    @staticmethod
    def checked(
        hidden: object,
        kernel: object,
        bias: object,
        chunk_size: object,
        *,
        transpose_kernel: object = False,
        compute_dtype: object = None,
        logits_dtype: object = None,
        vocabulary_axes: object = None,
    ) -> "Projection":
        x, matrix = checks.floating("hidden", hidden), checks.floating("kernel", kernel)
        checks.rank("hidden", x, 1, None, "[..., H]")
        transposed, features = checks.flag("transpose_kernel", transpose_kernel), x.shape[-1]
        shape = matrix.shape[::-1] if transposed else matrix.shape
        if len(shape) != 2 or shape[0] != features or shape[1] == 0:
            wanted = f"(K, {features}) with transpose_kernel" if transposed else f"({features}, K)"
            raise ValueError(f"kernel must have shape {wanted}, K > 0, got {matrix.shape}")
        checks.short_enough("kernel", matrix, 0 if transposed else 1, "classes")
        offset = None if bias is None else checks.floating("bias", bias)
        if offset is not None:
            checks.shape("bias", offset, shape[1:], "one for each class of kernel")
        size = None if chunk_size is None else checks.static_int("chunk_size", chunk_size)
        if size is not None and size < 1:
            raise ValueError(f"chunk_size must be at least 1, got {size}")
        if size is not None and any(map(jax.export.is_symbolic_dim, x.shape[:-1])):
            raise ValueError(f"chunk_size must be None for symbolic shape {x.shape}")
        compute = np.dtype(jnp.promote_types(x.dtype, matrix.dtype))
        if compute_dtype is not None:
            compute = checks.float_type("compute_dtype", compute_dtype)
        logits = avals.arithmetic_type(compute)
        if logits_dtype is not None:
            logits = checks.float_type("logits_dtype", logits_dtype)
        axes = _checked_axes(vocabulary_axes, avals.mesh_of(x, matrix))
        return Projection(
            x, matrix, offset, transposed, compute, logits, size, axes, hopper.platform()
        )

    def following(self, labels: Array | None) -> "Projection":
        hidden = avals.following(self.hidden, labels)
        explicit = avals.mesh_of(hidden, self.matrix).explicit_axes
        return self.replace(hidden=hidden, explicit_axes=explicit)

    def rescales_cheaply(self) -> bool:
        return super().rescales_cheaply() and self.compute_dtype != np.float16

    def cache_plan(self, op: Measure) -> _Cache | None:
        placement = Placement.of(self)
        if placement is None or (self.chunk_size or self.rows.size) < self.rows.size:
            return None
        rows, shards = self.rows.size // placement.row_shards, placement.class_shards
        plan, size = (
            _Cache(shards, self.logits_type()[1] // shards, False),
            self.logits_dtype.itemsize,
        )
        if self._pays_on_tensor_cores(op, placement):
            plan, size = _Cache(shards, hopper.stride_for(plan.columns), True), 2
        return plan if rows * plan.columns * size <= sweep.ALL_ROWS_BYTES else None

    def cache_types(self, op: Recording) -> Named:
        plan, rows = cast(_Cache, op.plan), self.rows
        split = avals.axes_in(avals.spec_of(self.matrix)[self.class_axis])
        taken = {axis for axes in avals.spec_of(rows) for axis in avals.axes_in(axes)}
        spec = *avals.spec_of(rows), tuple(axis for axis in split if axis not in taken) or None

        def typed(columns: int, dtype: DTypeLike) -> Array:
            shape, mesh = (*rows.shape, plan.shards * columns), avals.mesh_of(rows, self.matrix)
            return avals.like(avals.typed(rows, shape, spec, mesh), dtype)

        if not plan.exponentials:
            return {"logits": typed(plan.columns, self.logits_dtype)}
        by_row = (typed(1, dtype) for dtype in (np.float32, np.float32, np.int32))
        return tensor_cores.Stored(typed(plan.columns, np.uint16), *by_row)._asdict()

    def cache(self, op: Recording) -> Named:
        if cast(_Cache, op.plan).exponentials:
            return jax.tree.map(avals.zeros_if_abstract, self.cache_types(op))
        return {"logits": jax.lax.stop_gradient(self).logits()}

    def measure(self, op: Measure) -> Statistics:
        return _passed(self._by_formula(Job(op))).statistics

    def gradients(self, op: Gradients) -> Named:
        return _passed(self._by_formula(_job_of(op).replace(cache=None))).gradients

    def single_pass(self, op: SinglePass) -> Passed:
        return _passed(self._by_formula(_job_of(op)))

    def lower_measure(self, op: Measure, lowering: Lowering) -> Statistics | None:
        done = self._lower(Job(op), lowering, {})
        return done and done.statistics

    def lower_recording(self, op: Recording, lowering: Lowering) -> Recorded | None:
        done = self._lower(Job(op.measure, fills_cache=True), lowering, self.cache_types(op))
        return done and Recorded(_passed(done).statistics, done.cache)

    def lower_gradients(self, op: Gradients, lowering: Lowering) -> Named | None:
        done = self._lower(_job_of(op), lowering, {})
        return done and _passed(done).gradients

    def lower_single_pass(self, op: SinglePass, lowering: Lowering) -> Passed | None:
        done = self._lower(_job_of(op), lowering, {})
        return done and _passed(done)

    def _lower(self, job: Job, lowering: Lowering, cache: Named) -> Done | None:
        if lowering.vmaps or lowering.platform is None:
            return None
        typed = {name: lowering.aval(f"source.{name}") for name in ("hidden", "matrix")}
        placement = Placement.of(self.replace(**typed), lowering.auto_devices())
        if placement is None:
            return None
        cached = {*cache, *(job.cache or ())}
        # An exported program may run on any GPU.
        can = self.hopper == lowering.platform and not lowering.is_export
        if can and (
            cached != {"logits"} if cached else self._pays_on_tensor_cores(job.measure, placement)
        ):
            return placement.run(job, tensor_cores.run, cache)
        if cached - {"logits"}:
            if job.fills_cache:
                return None
            job = job.replace(cache=None)
        return placement.run(
            job, functools.partial(portable.run, platform=lowering.platform), cache
        )

    def _pays_on_tensor_cores(self, op: Measure, placement: Placement) -> bool:
        logits = (
            self.rows.size
            * self.logits_type()[1]
            // (placement.row_shards * placement.class_shards)
        )
        return logits >= tensor_cores.LEAST_LOGITS and tensor_cores.suits(op)

    def _by_formula(self, job: Job) -> Done:
        """Every row, in a loop that JAX can differentiate and XLA can partition."""
        job, chunks = job.with_cleared_padding(), self._formula_chunks()

        def body(sums: Named, own: Named) -> tuple[Named, tuple[Statistics | None, Named]]:
            chunk = records.replaced(job, own)
            s, dlogits = chunk.on_logits(chunk.head.logits())
            by_row, sums = chunk.taken_back(dlogits, sums)
            return sums, (s, by_row)

        # Differentiating the statistics' formula must not keep every chunk's logits.
        loop = body if job.moving else jax.checkpoint(body)
        start = job.empty_sums() if chunks.number > 1 else {}
        sums, (s, by_row) = chunks.scan(loop, start, job.row_arrays(), {"measure.label": SKIP_ROW})
        return Done(s, by_row, {n: x.astype(dict(job.dtypes)[n]) for n, x in sums.items()}, {})

    def _formula_chunks(self) -> Chunks:
        rows, row_bytes = self.rows, self.row_bytes(True)
        if any(map(jax.export.is_symbolic_dim, (rows.size, self.matrix.size))):
            return Chunks()
        mesh = avals.mesh_of(self.hidden, self.matrix)
        shards = avals.shard_count(mesh, mesh.auto_axes)
        if self.chunk_size is not None:
            return Chunks.of(rows.shape, shards, self.chunk_size)
        # Chunks need a float32 sum of the matrix's gradient, so they pay only when the logits are
        # larger than that sum and one chunk together. Sizes are in rows of logits on one device.
        gradient_sum = self.matrix.size * rows.dtype.itemsize // row_bytes
        chunk = max(gradient_sum, sweep.CHUNK_BYTES // row_bytes, 1)
        small = rows.size <= (gradient_sum + chunk) * shards
        return Chunks() if small else Chunks.of(rows.shape, shards, chunk * shards)


def _job_of(op: Gradients | SinglePass) -> Job:
    dtypes = tuple(
        (name, x.dtype) for name, x in _measure_of(op).source.gradient_types(op.moving).items()
    )
    job = Job(_measure_of(op), op.moving, dtypes=dtypes)
    if isinstance(op, SinglePass):
        return job.replace(weights=op.total.weights, kept=op.total.kept)
    return job.replace(statistics=op.statistics, cotangents=op.cotangents, cache=op.cache)


def _measure_of(op: Gradients | SinglePass) -> Measure:
    return op.total.measure if isinstance(op, SinglePass) else op.measure


def _passed(done: Done) -> Passed:
    return Passed(done.statistics or (), done.by_row | done.sums)


def _checked_axes(value: object, mesh: jax.sharding.AbstractMesh) -> tuple[Hashable, ...] | None:
    if value is None:
        return None
    axes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(axis, str) for axis in axes):
        raise TypeError(f"vocabulary_axes must be None or names of mesh axes, got {value!r}")
    known = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    if len({*axes}) < len(axes) or not (mesh.empty or {*axes} <= {*known}):
        raise ValueError(
            f"vocabulary_axes must be different axes of the mesh, among {known}, got {value!r}. "
            "For an axis of shard_map, pass axis_name"
        )
    return axes
