"""How the softmax loss and log-probabilities get their statistics and dlogits from the tiles.

The forward matmul stores `E = exp((x - estimated_max) / T)` of the scores x, times the soft cap's
derivative. By `_row_losses/cross_entropy.py`, the gradient at a class other than the label is

    dx = softmax_scale * exp((x - max) / T) - target_scale * smoothing_mass
       = softmax_scale * E / divisor - target_scale * smoothing_mass,

with `divisor = exp((max - estimated_max) / T)`. The same holds at the label once its entry is set
to

    E[label] = (dx[label] + target_scale * smoothing_mass[label]) * divisor / softmax_scale.

That is a `FactoredDlogits`, and takes no pass over E. An entropy's gradient has the score as a
factor, and takes one pass in place, which recovers the score as `log(E)`.

In three cases the matmul stores the gaps `(max - x) / T` instead, and a pass in place computes all
of dlogits from them:

- With a soft cap, label smoothing's term is multiplied by the cap's derivative, and no longer has
  rank one.
- With a soft cap, `log(E)` includes the cap's derivative, and does not give an entropy the score.
- float16 lacks the range for exponentials that are relative to an estimated max.
"""

from abc import abstractmethod
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, guards
from jax_ops._linear.routes.tensor_cores.dlogits import FactoredDlogits
from jax_ops._linear.routes.tensor_cores.fused_loss import FusedLoss, Saved
from jax_ops._linear.routes.tensor_cores.kernels import ABSENT, Kernels
from jax_ops._loss.operators import SKIP_ROW, BackwardPass, Statistics
from jax_ops._row_losses import cross_entropy, log_probs


class _SoftmaxLoss(FusedLoss):
    @property
    @abstractmethod
    def tile_statistics(self) -> tuple[str, ...]:
        """The loss needs these statistics from the forward matmul."""

    @property
    def ids(self) -> Array:
        """Each row's loss reads the scores of these classes. A negative id is none."""
        label, ids = self.label[:, None], self.job.forward_pass.ids
        return label if ids is None else jnp.where(label == SKIP_ROW, SKIP_ROW, ids)

    @property
    def smoothing_mass(self) -> Array | None:
        """Label smoothing gives each class this mass, which is 0 for the padding."""
        mass = getattr(self.job.forward_pass.loss, "smoothing_mass", None)
        classes = self.job.head.classes
        return None if mass is None else self.scoring.mask_padding(jnp.broadcast_to(mass, classes))

    @property
    def has_uniform_smoothing(self) -> bool:
        return np.size(getattr(self.job.forward_pass.loss, "smoothing_mass", 0)) == 1

    @property
    def stores_gaps(self) -> bool:
        needs_scores = {"smoothing_gap_sum", "entropy_sum"} & {*self.tile_statistics}
        is_float16 = self.job.head.compute_dtype == np.float16
        return is_float16 or bool(self.scoring.softcap and needs_scores)

    def forward(self, stores: bool, estimated_max: Array | None, with_statistics: bool) -> Named:
        statistics = self.tile_statistics if with_statistics else ("max",) * self.stores_gaps
        return self.kernels.forward(
            statistics,
            stores=stores,
            smoothing_mass=self.smoothing_mass if with_statistics else None,
            uniform_smoothing=self.has_uniform_smoothing,
            extra_ids=self.ids[:, 1:] if self.ids.shape[1] > 1 else None,
            estimated_max=estimated_max,
        )

    def _id_scores(self, results: Named) -> Array:
        extra = [results["extra_scores"]] if "extra_scores" in results else []
        scores = jnp.concatenate([results["label_score"][:, None], *extra], 1)
        return jnp.where(self.ids >= 0, scores, 0)

    def _dlogits_at(self, ids: Array, derivatives: Array, scores: Array) -> Array:
        """Turns the derivatives for `x / T` at the ids into the derivatives for their logits."""
        if softcap := self.scoring.softcap:
            derivatives *= jnp.maximum(1 - (scores / softcap) ** 2, 0)
        return jnp.where(ids >= 0, self._chain_temperature(derivatives), 0)

    def _row_divisor(self, saved: Saved, max_or_zero: Array) -> Array:
        """Returns `exp((max - estimated_max) / T)`, by which E exceeds `exp((x - max) / T)`."""
        estimated_max = cast(Array, saved.estimated_max)
        divisor = jnp.exp(self.scoring.over_temperature(max_or_zero - estimated_max))
        return jnp.where(self.label == SKIP_ROW, 1, divisor)

    def _from_gaps(
        self, saved: Saved, max_or_zero: Array, scales: Named, ids: Array, entries: Array
    ) -> FactoredDlogits:
        """Computes all of dlogits from the stored gaps, except for the `entries` at the ids."""
        names, mass = ("softmax_scale", "log_term_scale", "target_scale"), self.smoothing_mass
        scales = dict.fromkeys(names, jnp.zeros_like(max_or_zero)) | scales
        # The kernel's masses are at most 1, so that each of the three scales bounds its term.
        largest_mass = jnp.float32(0) if mass is None else abs(mass).max()
        scales["target_scale"] *= largest_mass
        operands = self._gap_operands(saved, max_or_zero)
        # The cap's derivative is 0 in the padding, so a uniform mass then needs no array.
        if mass is None or (self.has_uniform_smoothing and self.scoring.softcap):
            operands["smoothing_mass"] = ABSENT
        else:
            mass = guards.ratio_or_zero(mass, largest_mass)
            operands["smoothing_mass"] = jnp.pad(mass, (0, self.kernels.stored_columns - len(mass)))
        unit = self._dlogits_unit(sum(map(abs, scales.values()), abs(entries).max(1)))
        operands |= {name: x / unit for name, x in scales.items()}
        stored = self.kernels.rewrite("of_softmax", saved.results["stored"], operands)
        return self._rewritten(stored, unit).with_entries(ids, entries, self.job.head.compute_dtype)


class _CrossEntropy(_SoftmaxLoss):
    @property
    def row_loss(self) -> cross_entropy.CrossEntropy:
        return cast(cross_entropy.CrossEntropy, self.job.forward_pass.loss)

    @property
    def tile_statistics(self) -> tuple[str, ...]:
        optional = {
            "smoothing_gap_sum": self.row_loss.smoothing_mass is not None,
            "argmax": self.row_loss.find_argmax,
            "max_logit": not self.row_loss.unneeded_results(self.scoring),
        }
        return "max", "sum_exp_minus_one", *(name for name in optional if optional[name])

    def statistics(self, results: Named) -> Statistics:
        # The tiles hold only label smoothing's share of the target. The label's is added last.
        zeros = jnp.zeros_like(results["max"])
        tiles = cross_entropy.Statistics(
            max=results["max"],
            sum_exp_minus_one=results["sum_exp_minus_one"],
            mass=results.get("mass", zeros),
            weighted_gap=results.get("smoothing_gap_sum", zeros),
            loss=zeros,
            argmax=results.get("argmax", zeros.astype(np.int32)),
            max_logit=results.get("max_logit", results["max"]),
        )
        s = cast(cross_entropy.Statistics, self._merged_tiles(tiles))
        score, label_mass = self._id_scores(results)[:, 0], self._at_label(self.row_loss.label_mass)
        return self.row_loss.with_mass_at(s, score, label_mass, self.scoring)

    def dlogits(self, op: BackwardPass, saved: Saved, max_or_zero: Array) -> FactoredDlogits:
        s, cotangents = cast(tuple[cross_entropy.Statistics, ...], op.statistics_and_cotangents())
        smoothing, factors = self.smoothing_mass, self.row_loss.factors(s, cotangents)
        scales = {n: self._chain_temperature(factors[n]) for n in ("softmax_scale", "target_scale")}
        # The label's entry comes from the loss's own formula, in which nothing cancels.
        has_label = self.label >= 0
        score = jnp.where(has_label, saved.results["label_score"], max_or_zero)
        loss = self.row_loss.replace(
            label_mass=self._at_label(self.row_loss.label_mass),
            smoothing_mass=self._at_label(smoothing),
        )
        derivative = loss.gradient(score, has_label, s, cotangents, self.scoring)
        entry = self._dlogits_at(self.label, derivative, score)
        if self.stores_gaps:
            return self._from_gaps(saved, max_or_zero, scales, self.ids, entry[:, None])

        stored, divisor = saved.results["stored"], self._row_divisor(saved, max_or_zero)
        term = None if smoothing is None else (scales["target_scale"], smoothing)
        dlogits = FactoredDlogits(stored, scales["softmax_scale"], divisor, term)
        # The rank-one term will be subtracted at the label too, so the entry makes up for it.
        entry += scales["target_scale"] * self._at_label(smoothing)
        return _with_entries_in_range(dlogits, self.ids, entry[:, None])

    def _at_label(self, per_class: Array | None) -> Array:
        """Looks up each row's label, and gives 0 to a row whose label is not on this device."""
        if per_class is None:
            return jnp.zeros(self.label.shape, np.float32)
        values = per_class[jnp.maximum(self.label, 0)] if per_class.ndim else per_class
        return jnp.where(self.label >= 0, values, 0)


class _LogProbs(_SoftmaxLoss):
    @property
    def row_loss(self) -> log_probs.LogProbs:
        return cast(log_probs.LogProbs, self.job.forward_pass.loss)

    @property
    def tile_statistics(self) -> tuple[str, ...]:
        return ("max", "sum_exp_minus_one") + ("entropy_sum",) * self.row_loss.with_entropy

    def statistics(self, results: Named) -> Statistics:
        sums = results["sum_exp_minus_one"]
        entropy = jnp.log1p(sums) + results.get("entropy_sum", 0) / (1 + sums)
        # The tiles are merged with no ids, whose log-probabilities follow from the merged sums.
        no_ids = sums[..., None][..., :0]
        merged = self._merged_tiles(log_probs.Statistics(results["max"], sums, entropy, no_ids))
        s = cast(log_probs.Statistics, merged)
        below_max = self.scoring.over_temperature(
            self._id_scores(results) - guards.clamp_to_finite(s.max)[:, None]
        )
        values = below_max - jnp.log1p(s.sum_exp_minus_one)[:, None]
        return s._replace(log_probs=jnp.where(self.ids >= 0, values, log_probs.ELSEWHERE))

    def dlogits(self, op: BackwardPass, saved: Saved, max_or_zero: Array) -> FactoredDlogits:
        s, cotangents = cast(tuple[log_probs.Statistics, ...], op.statistics_and_cotangents())
        factors, scores = self.row_loss.factors(s, cotangents), self._id_scores(saved.results)
        scales = {
            n: self._chain_temperature(factors[n]) for n in ("softmax_scale", "log_term_scale")
        }
        at_ids = self.row_loss.id_gradients(self.ids, s, cotangents, scores=scores)
        ids = at_ids["ids"]
        entries = self._dlogits_at(ids, at_ids["entries"], at_ids["scores"])
        if self.stores_gaps:
            return self._from_gaps(saved, max_or_zero, scales, ids, entries)

        stored, scale = saved.results["stored"], scales["softmax_scale"]
        divisor = self._row_divisor(saved, max_or_zero)
        if cast(log_probs.Statistics, op.cotangents).entropy is not None:
            # The larger of the two scales stays outside, so that the rewritten values stay in
            # range.
            scale = jnp.maximum(abs(scale), abs(scales["log_term_scale"]))
            operands = {name: guards.ratio_or_zero(x, scale) for name, x in scales.items()}
            operands["rescale_to_max"] = 1 / divisor
            stored = self.kernels.rewrite("with_entropy", stored, operands)
        return _with_entries_in_range(FactoredDlogits(stored, scale, divisor), ids, entries)


def _with_entries_in_range(dlogits: FactoredDlogits, ids: Array, entries: Array) -> FactoredDlogits:
    """Overwrites the stored exponentials at the ids, as `FactoredDlogits.with_entries` does."""
    # Those entries need a scale even in a row whose other classes have no gradient. A scale of
    # 2^-30 of the entries keeps them in range, and gives the other classes less than the entries'
    # rounding.
    min_scale = 2.0**-30 * abs(entries).max(1)
    scale = jnp.where(abs(dlogits.row_scale) < min_scale, min_scale, dlogits.row_scale)
    return dlogits._replace(row_scale=scale).with_entries(ids, entries, np.dtype(jnp.bfloat16))


def fused_softmax_loss(kernels: Kernels) -> FusedLoss:
    label, ids = kernels.job.forward_pass.label, kernels.job.forward_pass.ids
    if ids is None:
        return _CrossEntropy(kernels)
    # The kernel takes a row's first id as its label, and the others as its extra ids.
    job = kernels.job.with_label(jnp.where(label == SKIP_ROW, label, ids[:, 0]))
    return _LogProbs(kernels.replace(job=job))
