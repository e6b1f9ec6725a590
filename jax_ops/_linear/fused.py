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
from jax_ops._loss.operators import SKIP_ROW, Gradients, Measure, Statistics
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
    def suits(measure: Measure) -> bool:
        raise NotImplementedError

    @classmethod
    def of(cls, job: Job, count: Array) -> Self:
        return cls(job, count)

    @property
    def scoring(self) -> Scoring:
        return self.job.measure.scoring

    @property
    def wanted(self) -> tuple[str, ...]:
        """Of the first product's statistics."""
        raise NotImplementedError

    @property
    def off(self) -> Array | None:
        return None

    @property
    def same_off(self) -> bool:
        return False

    @property
    def stores_tanh(self) -> bool:
        return bool(self.scoring.softcap) and self.off is not None

    @property
    def ids(self) -> Array:
        """`[rows, 1]` or `[rows, 2]`: the label and any second class, or negative numbers."""
        label, ids = self.job.measure.label[:, None], self.job.measure.ids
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

    def slopes(self, op: Gradients, stored: Stored, top: Array) -> Slopes:
        """`top` is the rows' max where that is finite. Rows with no cotangent are skipped."""
        raise NotImplementedError

    def _across_tiles(self, parts: Statistics) -> Statistics:
        loss, scoring = self.job.measure.loss, self.scoring
        if scoring.inverse_temperature is not None:  # The tiles come before the rows.
            scoring = scoring.replace(inverse_temperature=scoring.inverse_temperature[None])
        return loss.merge(parts, lambda how, x: getattr(x, how)(0).astype(x.dtype), scoring)

    def _for_logits(self, by_row: Array) -> Array:
        """From a factor of the scores' gradient."""
        return jnp.where(self.job.measure.label == SKIP_ROW, 0, self.scoring.tempered(by_row))

    def _for_class(self, index: Array, dscore: Array, own: Array) -> Array:
        if cap := self.scoring.softcap:
            dscore *= jnp.maximum(1 - (own / cap) ** 2, 0)
        return jnp.where(index >= 0, self._for_logits(dscore), 0)

    def _lift(self, stored: Stored, top: Array) -> Array:
        lift = jnp.exp(self.scoring.tempered(top - stored.reference))
        return jnp.where(self.job.measure.label == SKIP_ROW, 1, lift)

    def _with_entries(
        self, bits: Array, lift: Array, pull: Array, push: Array, ids: Array, dx: Array
    ) -> Slopes:
        """`dx` is the gradient at a row's `ids`, which are different or negative."""
        # Those entries need a factor even where the other classes have no gradient.
        least = 2.0**-30 * abs(dx).max(1)
        pull = jnp.where(abs(pull) < least, least, pull)
        columns = jnp.where(ids >= 0, ids, bits.shape[1] + jnp.arange(ids.shape[1]))
        entries = jnp.arange(len(ids))[:, None], columns
        own = (guards.ratio_or_zero(dx, pull[:, None]) * lift[:, None]).astype(jnp.bfloat16)
        bits = bits.at[entries].set(own.view(np.uint16), mode="drop", unique_indices=True)
        return Slopes(bits, pull, lift, push, self.off)


class _CrossEntropy(Fused):
    @staticmethod
    def suits(measure: Measure) -> bool:
        scoring = measure.scoring
        stores_tanh = scoring.softcap and cast(CrossEntropy, measure.loss).off is not None
        return not stores_tanh or scoring.inverse_temperature is None

    @property
    def loss(self) -> CrossEntropy:
        return cast(CrossEntropy, self.job.measure.loss)

    @property
    def wanted(self) -> tuple[str, ...]:
        others = ("distance",) * (self.loss.off is not None) + ("argmax",) * self.loss.find_argmax
        others += ("max_logit",) * (not self.loss.unwanted(self.scoring))
        return "max", "rest", *others

    @property
    def off(self) -> Array | None:
        if self.loss.off is None:
            return None
        by_class = jnp.broadcast_to(self.loss.off, self.job.head.logits_type()[1:])
        return self.scoring.cleared(by_class)

    @property
    def same_off(self) -> bool:
        return self.loss.off is not None and self.loss.off.size == 1

    def statistics(self, tiles: Named, own: Array) -> Statistics:
        zeros = jnp.zeros_like(tiles["max"])
        parts = {"distance": zeros, "argmax": zeros.astype(np.int32), "mass": zeros, "loss": zeros}
        parts["max_logit"] = tiles["max"]
        if (off := self.off) is not None:
            parts["mass"] += (
                self.by_tiles(off, self.columns).reshape(-1, hopper.TILE).sum(1)[:, None]
            )
        s = self._across_tiles(cross_entropy.Statistics(**parts | tiles))
        return self.loss.with_mass_at(
            cast(cross_entropy.Statistics, s), own[:, 0], self._at_label(self.loss.on), self.scoring
        )

    def slopes(self, op: Gradients, stored: Stored, top: Array) -> Slopes:
        s, d = cast(tuple[cross_entropy.Statistics, ...], op.with_zeros())
        label, off = self.job.measure.label, self.off
        pull, push = (self._for_logits(self.loss.factors(s, d)[n]) for n in ("pull", "push"))
        own = jnp.where(label >= 0, stored.own[:, 0], top)
        at_label = self.loss.replace(on=self._at_label(self.loss.on), off=self._at_label(off))
        dlabel = self._for_class(label, at_label.gradient(own, label >= 0, s, d, self.scoring), own)
        if not self.stores_tanh:
            dlabel += push * self._at_label(off)
            bits, lift = stored.exponentials, self._lift(stored, top)
            return self._with_entries(bits, lift, pull, push, self.ids, dlabel[:, None])
        by_row = {"top": top, "pull": pull, "push": push, "dlabel": dlabel}
        bits = self.slopes_from_tanh(stored.exponentials, by_row, cast(Array, off))
        return Slopes(bits, (label != SKIP_ROW).astype(np.float32), jnp.ones_like(top), push, None)

    def _at_label(self, by_class: Array | None) -> Array:
        """0 for a row that has no label here."""
        label = self.job.measure.label
        if by_class is None:
            return jnp.zeros(label.shape, np.float32)
        found = by_class[jnp.maximum(label, 0)] if by_class.ndim else by_class
        return jnp.where(label >= 0, found, 0)


class _LogProbs(Fused):
    """A row's first id is its label, and it may have a second."""

    @staticmethod
    def suits(measure: Measure) -> bool:
        # With the cap's slope in it, E no longer tells the score.
        hides_scores = measure.scoring.softcap and cast(LogProbs, measure.loss).with_entropy
        return cast(Array, measure.ids).shape[-1] <= 2 and not hides_scores

    @classmethod
    def of(cls, job: Job, count: Array) -> Self:
        label, ids = job.measure.label, cast(Array, job.measure.ids)
        return cls(job.with_label(jnp.where(label == SKIP_ROW, label, ids[:, 0])), count)

    @property
    def loss(self) -> LogProbs:
        return cast(LogProbs, self.job.measure.loss)

    @property
    def wanted(self) -> tuple[str, ...]:
        return ("max", "rest") + ("spread",) * self.loss.with_entropy

    def statistics(self, tiles: Named, own: Array) -> Statistics:
        rests = tiles["rest"]
        entropy = jnp.log1p(rests) + tiles.get("spread", 0) / (1 + rests)
        parts = log_probs.Statistics(tiles["max"], rests, entropy, rests[..., None][..., :0])
        s = cast(log_probs.Statistics, self._across_tiles(parts))
        found = (
            self.scoring.tempered(own - guards.finite(s.max)[:, None]) - jnp.log1p(s.rest)[:, None]
        )
        return s._replace(log_probs=jnp.where(self.ids >= 0, found, ELSEWHERE))

    def slopes(self, op: Gradients, stored: Stored, top: Array) -> Slopes:
        s, d = cast(tuple[log_probs.Statistics, ...], op.with_zeros())
        pull, tilt = (self._for_logits(self.loss.factors(s, d)[n]) for n in ("pull", "tilt"))
        entries = self.loss.entries(self.ids, s, d)
        ids = entries["ids"]
        dx = jax.vmap(self._for_class, 1, 1)(ids, entries["entries"], stored.own)
        bits, lift = stored.exponentials, self._lift(stored, top)
        if cast(log_probs.Statistics, op.cotangents).entropy is not None:
            factor = jnp.maximum(abs(pull), abs(tilt))
            by_row = {"pull": pull, "tilt": tilt}
            by_row = {name: guards.ratio_or_zero(x, factor) for name, x in by_row.items()}
            bits, pull = self.tilted(bits, by_row | {"scale": 1 / lift}), factor
        return self._with_entries(bits, lift, pull, jnp.zeros_like(pull), ids, dx)


FUSED: dict[type[RowLoss], type[Fused]] = {CrossEntropy: _CrossEntropy, LogProbs: _LogProbs}
