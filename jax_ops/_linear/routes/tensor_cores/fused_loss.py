"""What a row loss supplies to run on the tensor-core kernels, and the steps that losses share."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, Record, avals, guards
from jax_ops._linear.job import Job
from jax_ops._linear.routes.tensor_cores.dlogits import FactoredDlogits
from jax_ops._linear.routes.tensor_cores.kernels import Kernels
from jax_ops._loss.operators import SKIP_ROW, BackwardPass, Statistics
from jax_ops._loss.scores import Scoring

_MAX_GAP = 2.0**23  # This is kMaxGap of cuda/head/gap_code.cuh.
# A chunk's float16 dlogits are scaled to be at most this large, which leaves most room below them.
_FLOAT16_PEAK = 2.0**15


class Saved(NamedTuple):
    """What the forward matmul leaves for the gradient."""

    results: Named  # These are the kernel's results, with "stored" among them.
    estimated_max: Array | None  # This is None if "stored" holds gaps.


class FusedLoss(Record, ABC):
    """A row loss whose first two statistics are `max` and `sum_exp_minus_one`."""

    kernels: Kernels

    @property
    @abstractmethod
    def stores_gaps(self) -> bool:
        """Whether the gradient needs each logit's gap, and not only its exponential."""

    @abstractmethod
    def forward(self, stores: bool, estimated_max: Array | None, with_statistics: bool) -> Named:
        """Runs the forward matmul. Without `with_statistics`, it serves only the gradient."""

    @abstractmethod
    def statistics(self, results: Named) -> Statistics:
        """Returns the loss's statistics for this device's classes, from the kernel's results."""

    @abstractmethod
    def dlogits(self, op: BackwardPass, saved: Saved, max_or_zero: Array) -> FactoredDlogits:
        """`max_or_zero` is each row's max, or 0 where that is not finite."""

    @property
    def job(self) -> Job:
        return self.kernels.job

    @property
    def label(self) -> Array:
        return self.job.forward_pass.label

    @property
    def scoring(self) -> Scoring:
        return self.job.forward_pass.scoring

    @property
    def tile_scoring(self) -> Scoring:
        """This scoring is for arrays of shape `[tiles, rows]`."""
        inverse = self.scoring.inverse_temperature
        return self.scoring.replace(inverse_temperature=None if inverse is None else inverse[None])

    @property
    def temperature(self) -> Array:
        return 1 / self.scoring.over_temperature(jnp.ones(self.label.shape, np.float32))

    def _merged_tiles(self, tiles: Statistics) -> Statistics:
        return self.job.forward_pass.loss.merge(
            tiles, lambda how, x: getattr(x, how)(0).astype(x.dtype), self.tile_scoring
        )

    def _chain_temperature(self, x: Array) -> Array:
        """Turns derivatives for `x / T` into ones for the scores x, with 0 in a skipped row."""
        is_skipped = avals.expand_trailing(self.label == SKIP_ROW, x)
        return jnp.where(is_skipped, 0, self.scoring.over_temperature(x))

    def _tile_gaps(self, tile_max: Array, row_max: Array) -> Array:
        """Returns the gap of each tile's max, which is finite in every row."""
        gaps = self.tile_scoring.over_temperature(row_max - tile_max)
        return jnp.where(gaps < _MAX_GAP, jnp.maximum(gaps, 0), _MAX_GAP)

    def _gap_operands(self, saved: Saved, max_or_zero: Array) -> Named:
        """Returns the operands from which a kernel finds the gaps and the soft cap's derivative."""
        inverse_softcap = self.scoring.softcap and 1 / self.scoring.softcap
        tanh = {"tanh_at_max": max_or_zero, "tanh_per_gap": self.temperature}
        return {"tile_gap": self._tile_gaps(saved.results["max"], max_or_zero)} | {
            name: guards.times_or_zero(jnp.float32(inverse_softcap), x) for name, x in tanh.items()
        }

    def _dlogits_unit(self, bounds: Array) -> Array:
        """Returns the factor that is left out of dlogits, given a bound on each row's entries.

        Only float16 needs one. It is common to the rows, so that hidden need not absorb it.
        """
        if self.job.head.compute_dtype != np.float16:
            return jnp.ones((), np.float32)
        unit = bounds.max(where=jnp.isfinite(bounds), initial=0) / _FLOAT16_PEAK
        return jnp.maximum(unit, np.finfo(np.float32).tiny)

    def _rewritten(self, stored: Array, unit: Array) -> FactoredDlogits:
        """Returns the dlogits that are `unit` times the stored values."""
        scale = jnp.where(self.label == SKIP_ROW, 0, unit)
        return FactoredDlogits(stored, scale, jnp.ones_like(scale))
