"""The logits' gradient in the factored form that the backward matmuls take, and those matmuls."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, guards
from jax_ops._linear.head import finite_or_zero
from jax_ops._linear.routes.tensor_cores.kernels import Kernels
from jax_ops._loss.operators import SKIP_ROW


class FactoredDlogits(NamedTuple):
    """Stands for `dlogits = row_scale * stored / row_divisor - smoothing_scale * smoothing_mass`.

    `smoothing_mass` has one value per class, and the three factors have one value per row. A row's
    factor commutes with both backward matmuls, and the second term has rank one. So the matmuls
    read `stored` as it is. If a kernel has rewritten `stored` to be all of dlogits, the factors are
    1.

    In a skipped row `row_scale` and `smoothing_scale` are 0. `stored` is finite there as far as the
    matmuls read it (see cuda/head/backward.cuh), and unwritten after that.
    """

    stored: Array  # This is `[rows, classes]` in bfloat16, viewed as uint16.
    row_scale: Array
    # This is kept apart from the scale, because their ratio may underflow unless the scale is
    # normalized first.
    row_divisor: Array
    smoothing_scale: Array
    smoothing_mass: Array | None

    def gradients(self, kernels: Kernels, sums: Named) -> Named:
        """Returns the job's gradients, each added to its running sum if `sums` has one."""
        methods = {"hidden": self._dhidden, "matrix": self._dmatrix, "bias": self._dbias}
        return {name: methods[name](kernels, sums.get(name)) for name in kernels.job.wrt}

    def _dhidden(self, kernels: Kernels, _: Array | None) -> Array:
        job, dhidden = kernels.job, kernels.hidden_gradient(self.stored)
        dhidden = dhidden / self.row_divisor[:, None] * self.row_scale[:, None]
        if self.smoothing_mass is not None:
            matrix = jnp.moveaxis(job.with_masked_padding().head.matrix, job.head.class_axis, -1)
            dhidden -= self.smoothing_scale[:, None] * (matrix * self.smoothing_mass).sum(-1)
        return _zero_in_skipped_rows(kernels, dhidden).astype(job.wrt["hidden"])

    def _dmatrix(self, kernels: Kernels, running_sum: Array | None) -> Array:
        hidden, outer = finite_or_zero(kernels.job.head.hidden).astype(np.float32), None
        if self.smoothing_mass is not None:
            outer = -(self.smoothing_scale[:, None] * hidden).sum(0), self.smoothing_mass
        # The rows' factors go into hidden. The largest scale is taken out, and applied in the
        # epilogue, so that the scaled rows stay in the range of bfloat16 for weights of any size.
        scale = abs(self.row_scale).max()
        scaled = hidden * (guards.ratio_or_zero(self.row_scale, scale) / self.row_divisor)[:, None]
        return kernels.matrix_gradient(
            self.stored, scaled.astype(jnp.bfloat16), scale, outer, running_sum
        )

    def _dbias(self, kernels: Kernels, running_sum: Array | None) -> Array:
        job, values = kernels.job, lax.bitcast_convert_type(self.stored, jnp.bfloat16)
        terms = values * (1 / self.row_divisor)[:, None] * self.row_scale[:, None]
        dbias = _zero_in_skipped_rows(kernels, terms).sum(0)[: job.head.classes]
        if self.smoothing_mass is not None:
            dbias -= self.smoothing_scale.sum() * self.smoothing_mass
        dbias = job.forward_pass.scoring.mask_padding(dbias)
        return dbias if running_sum is None else dbias + running_sum


def _zero_in_skipped_rows(kernels: Kernels, x: Array) -> Array:
    return jnp.where(kernels.job.forward_pass.label[:, None] == SKIP_ROW, 0, x)
