"""What each row loss does with the tensor cores' statistics and exponentials E.

With `pull`, `push`, `max` and `off` as in cross_entropy.py, the gradient of the scores is

    dx = factor * E - push * off,     factor = pull * exp((reference - max) / T),

once the labels' entries of E are set to suit. A factor for each row commutes with both backward
products, and the second term is an outer product, so no pass over E is needed. Two cases take one,
in place. A cap's slope does not commute with the second term, so a cap with smoothing stores tanh.
An entropy's gradient has the factor x, which is `log(E)`.
"""

from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, guards
from jax_ops._linear import hopper
from jax_ops._linear.job import Job
from jax_ops._linear.slopes import Slopes
from jax_ops._loss import cross_entropy, log_probs
from jax_ops._loss.cross_entropy import CrossEntropy
from jax_ops._loss.log_probs import ELSEWHERE, LogProbs
from jax_ops._loss.operators import SKIP_ROW, BackwardPass, ForwardPass, Statistics
from jax_ops._loss.row_loss import RowLoss
from jax_ops._loss.scores import Scoring


class Stored(NamedTuple):
    """What the first product leaves for the gradient."""

    exponentials: Array
    reference: Array
    own: Array  # The scores of the ids.


class Fused(hopper.Products):
    """For a loss whose statistics start with `max` and `rest`."""

    @staticmethod
    def suits(forward_pass: ForwardPass) -> bool:
        raise NotImplementedError

    @classmethod
    def of(cls, job: Job, count: Array) -> Self:
        return cls(job, count)

    @property
    def scoring(self) -> Scoring:
        return self.job.forward_pass.scoring

    @property
    def wanted(self) -> tuple[str, ...]:
        """Of the first product's statistics."""
        raise NotImplementedError

    @property
    def smoothing_mass(self) -> Array | None:
        return None

    @property
    def same_off(self) -> bool:
        return False

    @property
    def stores_tanh(self) -> bool:
        return bool(self.scoring.softcap) and self.smoothing_mass is not None

    @property
    def ids(self) -> Array:
        """`[rows, 1]` or `[rows, 2]`: the label and any second class, or negative numbers."""
        label, ids = self.job.forward_pass.label[:, None], self.job.forward_pass.ids
        return label if ids is None else jnp.where(label == SKIP_ROW, SKIP_ROW, ids)

    def with_scores(self, statistics: tuple[str, ...], **options: Any) -> tuple[Named, Array]:
        """`exponentials`, and the scores of the ids."""
        count = self.ids.shape[1]
        out = self.exponentials(statistics, second=self.ids[:, 1] if count > 1 else None, **options)
        scores = jnp.stack([out[name] for name in ("own", "second")[:count]], 1)
        return out, jnp.where(self.ids >= 0, scores, 0)

    def statistics(self, tiles: Named, own: Array) -> Statistics:
        """Those of this device's classes, from the `wanted` ones and the scores of the ids."""
        raise NotImplementedError

    def slopes(self, op: BackwardPass, stored: Stored, top: Array) -> Slopes:
        """`top` is the rows' max where that is finite. Rows with no cotangent are skipped."""
        raise NotImplementedError

    def _across_tiles(self, parts: Statistics) -> Statistics:
        loss, scoring = self.job.forward_pass.loss, self.scoring
        if scoring.inverse_temperature is not None:  # The tiles come before the rows.
            scoring = scoring.replace(inverse_temperature=scoring.inverse_temperature[None])
        return loss.merge(parts, lambda how, x: getattr(x, how)(0).astype(x.dtype), scoring)

    def _for_logits(self, by_row: Array) -> Array:
        """From a factor of the scores' gradient."""
        return jnp.where(
            self.job.forward_pass.label == SKIP_ROW, 0, self.scoring.over_temperature(by_row)
        )

    def _for_class(self, index: Array, dscore: Array, own: Array) -> Array:
        if cap := self.scoring.softcap:
            dscore *= jnp.maximum(1 - (own / cap) ** 2, 0)
        return jnp.where(index >= 0, self._for_logits(dscore), 0)

    def _lift(self, stored: Stored, top: Array) -> Array:
        lift = jnp.exp(self.scoring.over_temperature(top - stored.reference))
        return jnp.where(self.job.forward_pass.label == SKIP_ROW, 1, lift)

    def _with_entries(
        self,
        bits: Array,
        lift: Array,
        softmax_scale: Array,
        target_scale: Array,
        ids: Array,
        dx: Array,
    ) -> Slopes:
        """`dx` is the gradient at a row's `ids`, which are different or negative."""
        # Those entries need a factor even where the other classes have no gradient.
        least = 2.0**-30 * abs(dx).max(1)
        softmax_scale = jnp.where(abs(softmax_scale) < least, least, softmax_scale)
        columns = jnp.where(ids >= 0, ids, bits.shape[1] + jnp.arange(ids.shape[1]))
        entries = jnp.arange(len(ids))[:, None], columns
        own = (guards.ratio_or_zero(dx, softmax_scale[:, None]) * lift[:, None]).astype(
            jnp.bfloat16
        )
        bits = bits.at[entries].set(own.view(np.uint16), mode="drop", unique_indices=True)
        return Slopes(bits, softmax_scale, lift, target_scale, self.smoothing_mass)


class _CrossEntropy(Fused):
    @staticmethod
    def suits(forward_pass: ForwardPass) -> bool:
        scoring = forward_pass.scoring
        stores_tanh = (
            scoring.softcap and cast(CrossEntropy, forward_pass.loss).smoothing_mass is not None
        )
        return not stores_tanh or scoring.inverse_temperature is None

    @property
    def loss(self) -> CrossEntropy:
        return cast(CrossEntropy, self.job.forward_pass.loss)

    @property
    def wanted(self) -> tuple[str, ...]:
        others = ("weighted_gap",) * (self.loss.smoothing_mass is not None) + (
            "argmax",
        ) * self.loss.find_argmax
        others += ("max_logit",) * (not self.loss.unwanted(self.scoring))
        return "max", "sum_exp_minus_one", *others

    @property
    def smoothing_mass(self) -> Array | None:
        if self.loss.smoothing_mass is None:
            return None
        by_class = jnp.broadcast_to(self.loss.smoothing_mass, self.job.head.logits_type()[1:])
        return self.scoring.mask_padding(by_class)

    @property
    def same_off(self) -> bool:
        return self.loss.smoothing_mass is not None and self.loss.smoothing_mass.size == 1

    def statistics(self, tiles: Named, own: Array) -> Statistics:
        zeros = jnp.zeros_like(tiles["max"])
        parts = {
            "weighted_gap": zeros,
            "argmax": zeros.astype(np.int32),
            "mass": zeros,
            "loss": zeros,
        }
        parts["max_logit"] = tiles["max"]
        if (smoothing_mass := self.smoothing_mass) is not None:
            parts["mass"] += (
                self.by_tiles(smoothing_mass, self.columns).reshape(-1, hopper.TILE).sum(1)[:, None]
            )
        s = self._across_tiles(cross_entropy.Statistics(**parts | tiles))
        return self.loss.with_mass_at(
            cast(cross_entropy.Statistics, s),
            own[:, 0],
            self._at_label(self.loss.label_mass),
            self.scoring,
        )

    def slopes(self, op: BackwardPass, stored: Stored, top: Array) -> Slopes:
        s, d = cast(tuple[cross_entropy.Statistics, ...], op.with_zeros())
        label, smoothing_mass = self.job.forward_pass.label, self.smoothing_mass
        softmax_scale, target_scale = (
            self._for_logits(self.loss.factors(s, d)[n]) for n in ("softmax_scale", "target_scale")
        )
        own = jnp.where(label >= 0, stored.own[:, 0], top)
        at_label = self.loss.replace(
            label_mass=self._at_label(self.loss.label_mass),
            smoothing_mass=self._at_label(smoothing_mass),
        )
        dlabel = self._for_class(label, at_label.gradient(own, label >= 0, s, d, self.scoring), own)
        if not self.stores_tanh:
            dlabel += target_scale * self._at_label(smoothing_mass)
            bits, lift = stored.exponentials, self._lift(stored, top)
            return self._with_entries(
                bits, lift, softmax_scale, target_scale, self.ids, dlabel[:, None]
            )
        by_row = {
            "top": top,
            "softmax_scale": softmax_scale,
            "target_scale": target_scale,
            "dlabel": dlabel,
        }
        bits = self.slopes_from_tanh(stored.exponentials, by_row, cast(Array, smoothing_mass))
        return Slopes(
            bits, (label != SKIP_ROW).astype(np.float32), jnp.ones_like(top), target_scale, None
        )

    def _at_label(self, by_class: Array | None) -> Array:
        """0 for a row that has no label here."""
        label = self.job.forward_pass.label
        if by_class is None:
            return jnp.zeros(label.shape, np.float32)
        found = by_class[jnp.maximum(label, 0)] if by_class.ndim else by_class
        return jnp.where(label >= 0, found, 0)


class _LogProbs(Fused):
    """A row's first id is its label, and it may have a second."""

    @staticmethod
    def suits(forward_pass: ForwardPass) -> bool:
        # With the cap's slope in it, E no longer tells the score.
        hides_scores = (
            forward_pass.scoring.softcap and cast(LogProbs, forward_pass.loss).with_entropy
        )
        return cast(Array, forward_pass.ids).shape[-1] <= 2 and not hides_scores

    @classmethod
    def of(cls, job: Job, count: Array) -> Self:
        label, ids = job.forward_pass.label, cast(Array, job.forward_pass.ids)
        return cls(job.with_label(jnp.where(label == SKIP_ROW, label, ids[:, 0])), count)

    @property
    def loss(self) -> LogProbs:
        return cast(LogProbs, self.job.forward_pass.loss)

    @property
    def wanted(self) -> tuple[str, ...]:
        return ("max", "sum_exp_minus_one") + ("spread",) * self.loss.with_entropy

    def statistics(self, tiles: Named, own: Array) -> Statistics:
        rests = tiles["sum_exp_minus_one"]
        entropy = jnp.log1p(rests) + tiles.get("spread", 0) / (1 + rests)
        parts = log_probs.Statistics(tiles["max"], rests, entropy, rests[..., None][..., :0])
        s = cast(log_probs.Statistics, self._across_tiles(parts))
        found = (
            self.scoring.over_temperature(own - guards.finite(s.max)[:, None])
            - jnp.log1p(s.sum_exp_minus_one)[:, None]
        )
        return s._replace(log_probs=jnp.where(self.ids >= 0, found, ELSEWHERE))

    def slopes(self, op: BackwardPass, stored: Stored, top: Array) -> Slopes:
        s, d = cast(tuple[log_probs.Statistics, ...], op.with_zeros())
        softmax_scale, log_term_scale = (
            self._for_logits(self.loss.factors(s, d)[n])
            for n in ("softmax_scale", "log_term_scale")
        )
        entries = self.loss.entries(self.ids, s, d)
        ids = entries["ids"]
        dx = jax.vmap(self._for_class, 1, 1)(ids, entries["entries"], stored.own)
        bits, lift = stored.exponentials, self._lift(stored, top)
        if cast(log_probs.Statistics, op.cotangents).entropy is not None:
            factor = jnp.maximum(abs(softmax_scale), abs(log_term_scale))
            by_row = {"softmax_scale": softmax_scale, "log_term_scale": log_term_scale}
            by_row = {name: guards.ratio_or_zero(x, factor) for name, x in by_row.items()}
            bits, softmax_scale = self.tilted(bits, by_row | {"scale": 1 / lift}), factor
        return self._with_entries(bits, lift, softmax_scale, jnp.zeros_like(softmax_scale), ids, dx)


FUSED: dict[type[RowLoss], type[Fused]] = {CrossEntropy: _CrossEntropy, LogProbs: _LogProbs}
