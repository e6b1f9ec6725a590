"""The logits' gradient as the tensor cores take it, and its way back to the head's arrays."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, guards
from jax_ops._linear.head import without_junk
from jax_ops._linear.hopper import Products
from jax_ops._loss.operators import SKIP_ROW


class Slopes(NamedTuple):
    """`factor * bits / lift - push * off`, with `off` by class and the other factors by row.

    Skipped rows have a factor and a push of 0, but their bits may be anything.
    """

    bits: Array
    factor: Array
    lift: Array  # Apart from the factor, because their ratio may underflow.
    target_scale: Array
    smoothing_mass: Array | None

    def taken_back(self, products: Products, sums: Named) -> Named:
        """The gradients of the job's moving arrays, added to those that `sums` has."""
        ways = {"hidden": self._of_hidden, "matrix": self._of_matrix, "bias": self._of_bias}
        return {name: ways[name](products, sums.get(name)) for name in products.job.wrt}

    def _of_hidden(self, products: Products, _: Array | None) -> Array:
        job, axis = products.job, products.job.head.class_axis
        dhidden = products.times_matrix(self.bits) / self.lift[:, None] * self.factor[:, None]
        if self.smoothing_mass is not None:
            matrix = jnp.moveaxis(
                job.forward_pass.scoring.mask_padding(job.head.matrix, axis=axis), axis, -1
            )
            dhidden -= self.target_scale[:, None] * (matrix * self.smoothing_mass).sum(-1)
        return _unless_skipped(products, dhidden).astype(dict(job.dtypes)["hidden"])

    def _of_matrix(self, products: Products, so_far: Array | None) -> Array:
        hidden = without_junk(products.job.head.hidden).astype(np.float32)
        outer = (
            None
            if self.smoothing_mass is None
            else (-(self.target_scale[:, None] * hidden).sum(0), self.smoothing_mass)
        )
        # Whatever the weights' size, the scaled rows stay inside the range of bfloat16.
        scale = abs(self.factor).max()
        scaled = hidden * (guards.ratio_or_zero(self.factor, scale) / self.lift)[:, None]
        return products.times_hidden(self.bits, scaled.astype(jnp.bfloat16), scale, outer, so_far)

    def _of_bias(self, products: Products, so_far: Array | None) -> Array:
        job, values = products.job, lax.bitcast_convert_type(self.bits, jnp.bfloat16)
        terms = values * (1 / self.lift)[:, None] * self.factor[:, None]
        dbias = _unless_skipped(products, terms).sum(0)[: job.head.logits_type()[1]]
        if self.smoothing_mass is not None:
            dbias -= self.target_scale.sum() * self.smoothing_mass
        return job.forward_pass.scoring.mask_padding(dbias) + (0 if so_far is None else so_far)


def _unless_skipped(products: Products, x: Array) -> Array:
    return jnp.where(products.job.forward_pass.label[:, None] == SKIP_ROW, 0, x)
