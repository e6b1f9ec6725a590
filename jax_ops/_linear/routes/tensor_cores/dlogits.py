"""The logits' gradient in the factored form that the backward matmuls take."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, guards
from jax_ops._linear.head import finite_or_zero
from jax_ops._linear.job import Job
from jax_ops._linear.routes.tensor_cores.backward_matmuls import BackwardMatmuls
from jax_ops._loss.operators import SKIP_ROW


class FactoredDlogits(NamedTuple):
    """Stands for `dlogits = row_scale * stored / row_divisor - smoothing_scale * smoothing_mass`.

    `smoothing_mass` has one value per class, and the three factors have one value per row. A row's
    factor commutes with both backward matmuls, and the second term has rank one. So the matmuls
    read `stored` as it is. If a kernel has rewritten `stored` to be all of dlogits, the rows
    have one scale in common, and there is no second term.

    In a skipped row `row_scale` and `smoothing_scale` are 0. `stored` is finite there as far as the
    matmuls read it (see cuda/head/backward.cuh), and unwritten after that.
    """

    stored: Array  # This is `[rows, classes]` in the head's compute_dtype, viewed as uint16.
    row_scale: Array
    # This is kept apart from the scale, because their ratio may underflow unless the scale is
    # normalized first.
    row_divisor: Array
    smoothing: tuple[Array, Array] | None = None  # These are smoothing_scale and smoothing_mass.

    def with_entries(self, ids: Array, entries: Array, dtype: np.dtype) -> "FactoredDlogits":
        """Overwrites `stored` at the ids, so that the first term of dlogits equals `entries` there.

        A row's ids differ from each other, and a negative one is left out.
        """
        values = guards.ratio_or_zero(entries, self.row_scale[:, None]) * self.row_divisor[:, None]
        # A negative id becomes an index past the end, which the scatter drops.
        columns = jnp.where(ids >= 0, ids, self.stored.shape[1] + jnp.arange(ids.shape[1]))
        stored = self.stored.at[jnp.arange(len(ids))[:, None], columns].set(
            values.astype(dtype).view(np.uint16), mode="drop", unique_indices=True
        )
        return self._replace(stored=stored)

    def gradients(self, matmuls: BackwardMatmuls, sums: Named) -> Named:
        """Returns the job's gradients, each added to its running sum if `sums` has one."""
        methods = {"hidden": self._dhidden, "matrix": self._dmatrix, "bias": self._dbias}
        return {name: methods[name](matmuls, sums.get(name)) for name in matmuls.kernels.job.wrt}

    def _dhidden(self, matmuls: BackwardMatmuls, _: Array | None) -> Array:
        job, dhidden = matmuls.kernels.job, matmuls.hidden_gradient(self.stored)
        dhidden = dhidden / self.row_divisor[:, None] * self.row_scale[:, None]
        if self.smoothing:
            scale, mass = self.smoothing
            matrix = jnp.moveaxis(job.with_masked_padding().head.matrix, job.head.class_axis, -1)
            dhidden -= scale[:, None] * (matrix * mass).sum(-1)
        return _zero_in_skipped_rows(job, dhidden).astype(job.wrt["hidden"])

    def _dmatrix(self, matmuls: BackwardMatmuls, running_sum: Array | None) -> Array:
        head, outer = matmuls.kernels.job.head, None
        hidden = finite_or_zero(head.hidden[:, head.frozen_features :]).astype(np.float32)
        if self.smoothing:
            outer = -(self.smoothing[0][:, None] * hidden).sum(0), self.smoothing[1]
        # The rows' factors go into hidden. The largest scale is taken out, and applied in the
        # epilogue, so that the scaled rows stay in the range of bfloat16 for weights of any size.
        scale = abs(self.row_scale).max()
        scaled = hidden * (guards.ratio_or_zero(self.row_scale, scale) / self.row_divisor)[:, None]
        return matmuls.matrix_gradient(self.stored, scaled, scale, outer, running_sum)

    def _dbias(self, matmuls: BackwardMatmuls, running_sum: Array | None) -> Array:
        job = matmuls.kernels.job
        values = lax.bitcast_convert_type(self.stored, job.head.compute_dtype)
        terms = values * (1 / self.row_divisor)[:, None] * self.row_scale[:, None]
        dbias = _zero_in_skipped_rows(job, terms).sum(0)[: job.head.classes]
        if self.smoothing:
            dbias -= self.smoothing[0].sum() * self.smoothing[1]
        dbias = job.forward_pass.scoring.mask_padding(dbias)
        return dbias if running_sum is None else dbias + running_sum


def _zero_in_skipped_rows(job: Job, x: Array) -> Array:
    return jnp.where(job.forward_pass.label[:, None] == SKIP_ROW, 0, x)
