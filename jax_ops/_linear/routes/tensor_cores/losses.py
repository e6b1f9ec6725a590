"""How each row loss gets its statistics from the tiles' statistics, and its dlogits from E.

The forward matmul stores `E = exp((x - estimated_max) / T)` of the scores x, times the soft cap's
derivative. By `_row_losses/cross_entropy.py`, the gradient at a class other than the label is

    dx = softmax_scale * exp((x - max) / T) - target_scale * smoothing_mass
       = softmax_scale * E / divisor - target_scale * smoothing_mass,

with `divisor = exp((max - estimated_max) / T)`. The same holds at the label once its entry is set
to

    E[label] = (dx[label] + target_scale * smoothing_mass[label]) * divisor / softmax_scale.

That is a `FactoredDlogits`, and takes no pass over E. Two cases do take one, in place:

- With a soft cap, label smoothing's term is multiplied by the cap's derivative, and no longer has
  rank one. The matmul then stores the cap's tanh, and the pass computes all of dlogits from it.
- An entropy's gradient has the score as a factor, which the pass recovers as `log(E)`.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, Record, guards
from jax_ops._linear.job import Job
from jax_ops._linear.routes.tensor_cores.dlogits import FactoredDlogits
from jax_ops._linear.routes.tensor_cores.kernels import Kernels
from jax_ops._loss.operators import SKIP_ROW, BackwardPass, Statistics
from jax_ops._loss.scores import Scoring
from jax_ops._row_losses import cross_entropy, log_probs


class Saved(NamedTuple):
    """What the forward matmul leaves for the gradient."""

    stored: Array  # This is E, or the soft cap's tanh.
    estimated_max: Array
    id_scores: Array  # These are the scores at `FusedLoss.ids`.


class FusedLoss(Record, ABC):
    """A row loss whose first two statistics are `max` and `sum_exp_minus_one`."""

    kernels: Kernels

    @property
    @abstractmethod
    def tile_statistics(self) -> tuple[str, ...]:
        """The loss needs these statistics from the forward matmul."""

    @abstractmethod
    def statistics(self, tiles: Named, id_scores: Array) -> Statistics:
        """Returns the loss's statistics for this device's classes."""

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
    def ids(self) -> Array:
        """Each row's loss reads the scores of these one or two classes. A negative id is none."""
        label, ids = self.label[:, None], self.job.forward_pass.ids
        return label if ids is None else jnp.where(label == SKIP_ROW, SKIP_ROW, ids)

    @property
    def smoothing_mass(self) -> Array | None:
        """Label smoothing gives each class this mass, which is 0 for the padding."""
        mass = getattr(self.job.forward_pass.loss, "smoothing_mass", None)
        classes = self.job.head.classes
        return None if mass is None else self.scoring.mask_padding(jnp.broadcast_to(mass, classes))

    @property
    def stores_tanh(self) -> bool:
        return bool(self.scoring.softcap) and self.smoothing_mass is not None

    def forward(
        self, statistics: tuple[str, ...], estimated_max: Array | None
    ) -> tuple[Named, Array]:
        """Returns the results of `Kernels.forward`, and apart from them the scores at the ids."""
        count, loss = self.ids.shape[1], self.job.forward_pass.loss
        out = self.kernels.forward(
            statistics,
            smoothing_mass=self.smoothing_mass if "smoothing_gap_sum" in statistics else None,
            uniform_smoothing=np.size(getattr(loss, "smoothing_mass", 0)) == 1,
            extra_id=self.ids[:, 1] if count > 1 else None,
            estimated_max=estimated_max,
            stores_tanh=self.stores_tanh,
        )
        scores = jnp.stack([out.pop(name) for name in ("label_score", "extra_score")[:count]], 1)
        return out, jnp.where(self.ids >= 0, scores, 0)

    def _merged_tiles(self, tiles: Statistics) -> Statistics:
        loss, scoring = self.job.forward_pass.loss, self.scoring
        if scoring.inverse_temperature is not None:  # The tiles' dimension comes before the rows'.
            scoring = scoring.replace(inverse_temperature=scoring.inverse_temperature[None])
        return loss.merge(tiles, lambda how, x: getattr(x, how)(0).astype(x.dtype), scoring)

    def _chain_temperature(self, per_row: Array) -> Array:
        """Turns a derivative for `x / T` into one for the scores x, which is 0 in a skipped row."""
        return jnp.where(self.label == SKIP_ROW, 0, self.scoring.over_temperature(per_row))

    def _dlogit_at(self, id: Array, derivative: Array, score: Array) -> Array:
        """Turns the derivative for `x / T` at one id per row into the derivative for its logit."""
        if softcap := self.scoring.softcap:
            derivative *= jnp.maximum(1 - (score / softcap) ** 2, 0)
        return jnp.where(id >= 0, self._chain_temperature(derivative), 0)

    def _row_divisor(self, saved: Saved, max_or_zero: Array) -> Array:
        """Returns `exp((max - estimated_max) / T)`, by which E exceeds `exp((x - max) / T)`."""
        divisor = jnp.exp(self.scoring.over_temperature(max_or_zero - saved.estimated_max))
        return jnp.where(self.label == SKIP_ROW, 1, divisor)


def _with_entries(dlogits: FactoredDlogits, ids: Array, entries: Array) -> FactoredDlogits:
    """Overwrites `stored` at the ids, so that the first term of dlogits equals `entries` there.

    A row's ids differ from each other, and a negative one is left out.
    """
    # Those entries need a scale even in a row whose other classes have no gradient. A scale of
    # 2^-30 of the entries keeps them in range, and gives the other classes less than the entries'
    # rounding.
    stored, min_scale = dlogits.stored, 2.0**-30 * abs(entries).max(1)
    scale = jnp.where(abs(dlogits.row_scale) < min_scale, min_scale, dlogits.row_scale)
    values = guards.ratio_or_zero(entries, scale[:, None]) * dlogits.row_divisor[:, None]
    # A negative id becomes an index past the end, which the scatter drops.
    columns = jnp.where(ids >= 0, ids, stored.shape[1] + jnp.arange(ids.shape[1]))
    stored = stored.at[jnp.arange(len(ids))[:, None], columns].set(
        values.astype(jnp.bfloat16).view(np.uint16), mode="drop", unique_indices=True
    )
    return dlogits._replace(stored=stored, row_scale=scale)


class _CrossEntropy(FusedLoss):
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

    def statistics(self, tiles: Named, id_scores: Array) -> Statistics:
        # The tiles hold only label smoothing's share of the target. The label's is added last.
        zeros = jnp.zeros_like(tiles["max"])
        defaults = {
            "weighted_gap": tiles.pop("smoothing_gap_sum", zeros),
            "mass": zeros,
            "loss": zeros,
        }
        defaults |= {"argmax": zeros.astype(np.int32), "max_logit": tiles["max"]}
        s = self._merged_tiles(cross_entropy.Statistics(**defaults | tiles))
        label_mass = self._at_label(self.row_loss.label_mass)
        return self.row_loss.with_mass_at(
            cast(cross_entropy.Statistics, s), id_scores[:, 0], label_mass, self.scoring
        )

    def dlogits(self, op: BackwardPass, saved: Saved, max_or_zero: Array) -> FactoredDlogits:
        s, cotangents = cast(tuple[cross_entropy.Statistics, ...], op.statistics_and_cotangents())
        label, smoothing, factors = (
            self.label,
            self.smoothing_mass,
            self.row_loss.factors(s, cotangents),
        )
        softmax_scale = self._chain_temperature(factors["softmax_scale"])
        target_scale = self._chain_temperature(factors["target_scale"])
        # The label's entry comes from the loss's own formula, in which nothing cancels.
        score = jnp.where(label >= 0, saved.id_scores[:, 0], max_or_zero)
        loss = self.row_loss.replace(
            label_mass=self._at_label(self.row_loss.label_mass),
            smoothing_mass=self._at_label(smoothing),
        )
        derivative = loss.gradient(score, label >= 0, s, cotangents, self.scoring)
        label_dlogit = self._dlogit_at(label, derivative, score)
        if not self.stores_tanh:
            divisor = self._row_divisor(saved, max_or_zero)
            dlogits = FactoredDlogits(saved.stored, softmax_scale, divisor, target_scale, smoothing)
            # The rank-one term will be subtracted at the label too, so the entry makes up for it.
            entry = label_dlogit + target_scale * self._at_label(smoothing)
            return _with_entries(dlogits, self.ids, entry[:, None])

        operands = {
            "label": label,
            "max": max_or_zero,
            "softmax_scale": softmax_scale,
            "target_scale": target_scale,
            "label_dlogit": label_dlogit,
            "smoothing_mass": jnp.pad(
                cast(Array, smoothing), (0, saved.stored.shape[1] - self.job.head.classes)
            ),
        }
        stored = self.kernels.rewrite(
            "head_dlogits_from_tanh", saved.stored, operands, softcap=self.scoring.softcap
        )
        row_scale = (label != SKIP_ROW).astype(np.float32)
        return FactoredDlogits(stored, row_scale, jnp.ones_like(row_scale), target_scale, None)

    def _at_label(self, per_class: Array | None) -> Array:
        """Looks up each row's label, and gives 0 to a row whose label is not on this device."""
        if per_class is None:
            return jnp.zeros(self.label.shape, np.float32)
        values = per_class[jnp.maximum(self.label, 0)] if per_class.ndim else per_class
        return jnp.where(self.label >= 0, values, 0)


class _LogProbs(FusedLoss):
    @property
    def row_loss(self) -> log_probs.LogProbs:
        return cast(log_probs.LogProbs, self.job.forward_pass.loss)

    @property
    def tile_statistics(self) -> tuple[str, ...]:
        return ("max", "sum_exp_minus_one") + ("entropy_sum",) * self.row_loss.with_entropy

    def statistics(self, tiles: Named, id_scores: Array) -> Statistics:
        sums = tiles["sum_exp_minus_one"]
        entropy = jnp.log1p(sums) + tiles.get("entropy_sum", 0) / (1 + sums)
        # The tiles are merged with no ids, whose log-probabilities follow from the merged sums.
        no_ids = sums[..., None][..., :0]
        merged = self._merged_tiles(log_probs.Statistics(tiles["max"], sums, entropy, no_ids))
        s = cast(log_probs.Statistics, merged)
        below_max = self.scoring.over_temperature(
            id_scores - guards.clamp_to_finite(s.max)[:, None]
        )
        values = below_max - jnp.log1p(s.sum_exp_minus_one)[:, None]
        return s._replace(log_probs=jnp.where(self.ids >= 0, values, log_probs.ELSEWHERE))

    def dlogits(self, op: BackwardPass, saved: Saved, max_or_zero: Array) -> FactoredDlogits:
        s, cotangents = cast(tuple[log_probs.Statistics, ...], op.statistics_and_cotangents())
        factors, at_ids = (
            self.row_loss.factors(s, cotangents),
            self.row_loss.id_gradients(self.ids, s, cotangents),
        )
        scales = {
            n: self._chain_temperature(factors[n]) for n in ("softmax_scale", "log_term_scale")
        }
        entries = jax.vmap(self._dlogit_at, 1, 1)(at_ids["ids"], at_ids["entries"], saved.id_scores)
        stored, scale = saved.stored, scales["softmax_scale"]
        divisor = self._row_divisor(saved, max_or_zero)
        if cast(log_probs.Statistics, op.cotangents).entropy is not None:
            # The larger of the two scales stays outside, so that the rewritten values stay in
            # range.
            scale = jnp.maximum(abs(scale), abs(scales["log_term_scale"]))
            operands = {name: guards.ratio_or_zero(x, scale) for name, x in scales.items()}
            operands["rescale_to_max"] = 1 / divisor
            stored = self.kernels.rewrite("head_dlogits_with_entropy", stored, operands)
        dlogits = FactoredDlogits(stored, scale, divisor, jnp.zeros_like(scale), None)
        return _with_entries(dlogits, at_ids["ids"], entries)


def fused_loss(kernels: Kernels) -> FusedLoss:
    label, ids = kernels.job.forward_pass.label, kernels.job.forward_pass.ids
    if ids is None:
        return _CrossEntropy(kernels)
    # The kernel takes a row's first id as its label, and any second one as its extra id.
    job = kernels.job.with_label(jnp.where(label == SKIP_ROW, label, ids[:, 0]))
    return _LogProbs(kernels.replace(job=job))
