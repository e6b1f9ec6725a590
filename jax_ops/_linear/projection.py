"""The linear head as a source of logits: checks its arguments, and turns primitives into jobs."""

import os
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Lowering, avals, checks
from jax_ops._linear import execution
from jax_ops._linear.head import Head
from jax_ops._linear.job import BackwardJob, Job, ReducedLossJob, Results
from jax_ops._loss.operators import (
    BackwardPass,
    ForwardPass,
    SinglePass,
    StatisticsAndGradients,
)

_Pass = ForwardPass | BackwardPass | SinglePass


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
        prefix: str = "",
    ) -> "Projection":
        """Checks the public arguments. In messages, `prefix` goes before a teacher's names."""
        hidden_name, kernel_name, bias_name, transpose_name = (
            prefix + name for name in ("hidden", "kernel", "bias", "transpose_kernel")
        )
        x, matrix = checks.floating(hidden_name, hidden), checks.floating(kernel_name, kernel)
        checks.rank(hidden_name, x, 1, None, "[..., H]")
        transposed, features = checks.flag(transpose_name, transpose_kernel), x.shape[-1]
        shape = matrix.shape[::-1] if transposed else matrix.shape
        if len(shape) != 2 or shape[0] != features or shape[1] == 0:
            wanted = f"(K, {features}) with {transpose_name}" if transposed else f"({features}, K)"
            raise ValueError(f"{kernel_name} must have shape {wanted}, K > 0, got {matrix.shape}")
        checks.int32_indexable(kernel_name, matrix, 0 if transposed else 1, "classes")
        checked_bias = None if bias is None else checks.floating(bias_name, bias)
        if checked_bias is not None:
            checks.shape(bias_name, checked_bias, shape[1:], f"one for each class of {kernel_name}")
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
        precision = jax.default_matmul_precision.value or "default"
        tensor_cores = os.environ.get("JAX_OPS_TENSOR_CORES") or "1"
        checks.one_of("JAX_OPS_TENSOR_CORES", tensor_cores, ("0", "1", "ampere"))
        options = transposed, compute, logits, precision, size, axes, tensor_cores
        return Projection(x, matrix, checked_bias, *options)

    def adopt_sharding(self, labels: Array | None) -> "Projection":
        hidden = avals.adopt_sharding(self.hidden, labels)
        explicit = avals.mesh_of(hidden, self.matrix).explicit_axes
        return self.replace(hidden=hidden, explicit_axes=explicit)

    def prefers_single_pass(self) -> bool:
        return super().prefers_single_pass() and self.compute_dtype != np.float16

    def is_worth_saving(self, wrt: Sequence[str]) -> bool:
        """Returns whether a device's gradients are clearly smaller than the logits would be.

        With `grad` outside a `scan`, every step's residuals are kept until the backward pass. The
        two-pass form keeps a few values for each row instead. Under `jit` it takes three matmuls
        too, because logits that are so small fit in memory at once.
        """
        devices = avals.non_manual_devices(avals.mesh_of(self.hidden, self.matrix))
        sizes = {
            name: getattr(self, name).size * getattr(self, name).dtype.itemsize for name in wrt
        }
        # Every device may hold the whole gradient of an array that the rows share.
        saved = sum(size * (1 if name == "hidden" else devices) for name, size in sizes.items())
        logits = self.rows.size * self.classes * self.compute_dtype.itemsize
        return not isinstance(saved + logits, int) or 4 * saved <= 3 * logits

    def _formula(self, op: _Pass) -> Any:
        return _results_for(op, execution.formula(_job_of(op)))

    def _lower(self, op: _Pass, lowering: Lowering) -> Any:
        is_reported = not (isinstance(op, SinglePass) and op.is_fallback)
        return _results_for(op, execution.lower(_job_of(op), lowering, is_reported))

    forward_pass = backward_pass = single_pass = _formula
    lower_forward_pass = lower_backward_pass = lower_single_pass = _lower


def _job_of(op: _Pass) -> Job:
    if isinstance(op, ForwardPass):
        # A teacher's vocabulary is cut or padded to the size of the student's.
        teacher = op.teacher and op.teacher.with_classes(op.source.logits_type()[1])
        return Job(op.replace(teacher=teacher), (), None)
    job = _job_of(op.reduced_loss.forward_pass if isinstance(op, SinglePass) else op.forward_pass)
    common = job.forward_pass, tuple((name, getattr(job.head, name).dtype) for name in op.wrt), None
    if isinstance(op, SinglePass):
        return ReducedLossJob(*common, op.reduced_loss.weights, op.reduced_loss.aux_statistics)
    return BackwardJob(*common, op.statistics, op.cotangents)


def _results_for(op: _Pass, results: Results) -> object:
    gradients = results.per_row | results.summed
    if isinstance(op, SinglePass):
        return StatisticsAndGradients(results.statistics or (), gradients)
    return gradients if isinstance(op, BackwardPass) else results.statistics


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
