"""Logits that are `hidden @ matrix + bias`: the arguments, the formulas and the routes."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Lowering, Named, avals, checks, records
from jax_ops._linear import portable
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

# The most that a device keeps between an unreduced loss and its gradient, to save a product.
_CACHE_BYTES = 2**32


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
        return Projection(x, matrix, offset, transposed, compute, logits, size, axes)

    def following(self, labels: Array | None) -> "Projection":
        hidden = avals.following(self.hidden, labels)
        explicit = avals.mesh_of(hidden, self.matrix).explicit_axes
        return self.replace(hidden=hidden, explicit_axes=explicit)

    def rescales_cheaply(self) -> bool:
        return super().rescales_cheaply() and self.compute_dtype != np.float16

    def cache_columns(self, op: Measure) -> int:
        placement, classes = Placement.of(self), self.logits_type()[1]
        if placement is None or (self.chunk_size or self.rows.size) < self.rows.size:
            return 0
        shards = placement.row_shards * placement.class_shards
        return classes if self.rows.size * self.row_bytes(False) <= _CACHE_BYTES * shards else 0

    def cache_types(self, op: Recording) -> Named:
        rows = avals.like(self.rows, self.logits_dtype)
        split = avals.axes_in(avals.spec_of(self.matrix)[self.class_axis])
        taken = {axis for axes in avals.spec_of(rows) for axis in avals.axes_in(axes)}
        spec = *avals.spec_of(rows), tuple(axis for axis in split if axis not in taken) or None
        mesh = avals.mesh_of(rows, self.matrix)
        return {"logits": avals.typed(rows, (*rows.shape, op.columns), spec, mesh)}

    def cache(self, op: Recording) -> Named:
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
        route = functools.partial(portable.run, platform=lowering.platform)
        return placement and placement.run(job, route, cache)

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
        chunk = max(gradient_sum, portable.CHUNK_BYTES // row_bytes, 1)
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
