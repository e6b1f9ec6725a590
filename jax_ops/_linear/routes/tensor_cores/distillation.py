"""How a forward or reverse KL gets its statistics and dlogits from the tiles.

cuda/head/divergence.cuh defines the tiles' statistics and the two stored values, and
`_row_losses/distillation.py` the loss. Within one tile,

    KL(a, b) = mean_log_ratio + log(sum_exp_b / sum_exp_a).
"""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, guards
from jax_ops._linear.routes.tensor_cores.dlogits import FactoredDlogits
from jax_ops._linear.routes.tensor_cores.fused_loss import FusedLoss, Saved
from jax_ops._loss.operators import SKIP_ROW, BackwardPass, Statistics
from jax_ops._row_losses import distillation

_NORMALIZERS = "max", "sum_exp_minus_one", "teacher_max", "teacher_sum_exp_minus_one"


class FusedDistillation(FusedLoss):
    stores_gaps = True

    @property
    def row_loss(self) -> distillation.Distillation:
        return cast(distillation.Distillation, self.job.forward_pass.loss)

    @property
    def attributes(self) -> dict[str, bool]:
        is_reverse = distillation.DIVERGENCES[self.row_loss.divergence] == "reverse_kl"
        # The forward KL exponentiates the log-ratio, which needs float16's precision. The reverse
        # KL multiplies by it, and so takes the range and the precision of the gradient's own type.
        is_float16 = not is_reverse or self.job.head.compute_dtype == np.float16
        return {"is_reverse": is_reverse, "log_ratio_is_float16": is_float16}

    def forward(self, stores: bool, estimated_max: Array | None, with_statistics: bool) -> Named:
        names = *_NORMALIZERS, "mean_log_ratio", "deficit"
        for_labels = ("label_sum_exp_minus_one",) * (with_statistics and self.row_loss.with_labels)
        return self.kernels.distillation(names + for_labels, stores, **self.attributes)

    def statistics(self, results: Named) -> Statistics:
        zeros = jnp.zeros_like(results["max"])
        sums = [results[name] for name in _NORMALIZERS[1::2]]
        of_a, of_b = sums if self.attributes["is_reverse"] else sums[::-1]
        # Unlike the ratio of the sums, their difference is exact where they are equal.
        log_ratio = jnp.log1p((of_b - of_a) / (1 + of_a))
        tiles = distillation.Statistics(
            **{name: results[name] for name in (*_NORMALIZERS, "deficit")},
            divergence=results["mean_log_ratio"] + log_ratio,
            to_mixture=zeros,
            label_max=zeros,
            other_classes_sum_exp=zeros,
            label_score=zeros,
        )
        if not self.row_loss.with_labels:
            return self._merged_tiles(tiles)
        # Each tile's sum at a temperature of 1 gets its largest term back, and the label's tile
        # loses the label's term. If these two are the same term, nothing is rounded.
        score, tile = results["label_score"], jnp.arange(len(zeros))[:, None]
        has_label = (self.label >= 0) & (self.label // self.kernels.gpu.warp_n == tile)
        below_max = jnp.where(has_label, score - guards.clamp_to_finite(tiles.max), -np.inf)
        correction = jnp.where(guards.is_minus_infinity(tiles.max), 0, -jnp.expm1(below_max))
        return self._merged_tiles(
            tiles._replace(
                label_max=tiles.max,
                other_classes_sum_exp=results["label_sum_exp_minus_one"] + correction,
                label_score=jnp.where(has_label, score, 0),
            )
        )

    def dlogits(self, op: BackwardPass, saved: Saved, max_or_zero: Array) -> FactoredDlogits:
        s, cotangents = cast(tuple[distillation.Statistics, ...], op.statistics_and_cotangents())
        factors, tiles = self.row_loss.factors(s, cotangents), saved.results
        is_skipped, is_reverse = self.label == SKIP_ROW, self.attributes["is_reverse"]
        scales = {
            n: self._chain_temperature(factors[n]) for n in ("softmax_scale", "log_term_scale")
        }
        for name in "dother_classes_sum_exp", "dlabel_score":
            scales[name] = jnp.where(is_skipped, 0, factors[name])
        bounds = sum(map(abs, scales.values()), jnp.zeros_like(max_or_zero))
        if is_reverse:
            # No q * log(q / p) is further from 0 than the divergence plus 1.
            log_scale = abs(scales["log_term_scale"])
            bounds += guards.times_or_zero(
                log_scale, (1 + s.sum_exp_minus_one) * (1 + s.divergence)
            )
        unit = self._dlogits_unit(bounds)
        scales = {name: x / unit for name, x in scales.items()}

        if is_reverse:
            # This is log(q / p), less the part that the kernel has stored for each class. It needs
            # the teacher's gap however large that is.
            below_max = (s.teacher_max - tiles["teacher_max"]) - (s.max - tiles["max"])
            log_ratio = self.tile_scoring.over_temperature(below_max) - factors["offset"]
            log_ratio += tiles["mean_log_ratio"]
            log_ratio = jnp.where(jnp.isfinite(log_ratio), log_ratio, 0)
            tile_term = scales["softmax_scale"] + scales["log_term_scale"] * log_ratio
        else:
            tile_term = self._tile_gaps(tiles["teacher_max"], guards.clamp_to_finite(s.teacher_max))
        operands = scales | self._gap_operands(saved, max_or_zero)
        operands |= {"label": self.label, "temperature": self.temperature}
        operands["tile_term"] = tile_term
        operands["stored_log_ratio"] = tiles["stored_log_ratio"]
        attributes = self.attributes | {"with_labels": self.row_loss.with_labels}
        stored = self.kernels.rewrite("of_divergence", tiles["stored"], operands, **attributes)
        return self._rewritten(stored, unit)
