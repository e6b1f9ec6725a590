"""The primitives that all row losses share. A `Source` of logits supplies their bodies.

`jax.grad` turns `Measure` into itself and `Gradients`, and `Total` into `SinglePass`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jax_ops._core import Lowering, Named, Operator, Record, Static, avals, records
from jax_ops._core.derivatives import WithPullback
from jax_ops._loss.row_loss import RowLoss
from jax_ops._loss.saved_gradient import loss_tangent

# Labels that match no class. The second also leaves its row unread.
NO_CLASS, SKIP_ROW = -1, -2
# Whichever NamedTuple a RowLoss has.
Statistics = tuple[Array, ...]


class Passed(NamedTuple):
    statistics: Statistics
    gradients: Named


class Outcome(NamedTuple):
    loss: Array
    statistics: Statistics  # Those that were asked for. A skipped row's mean nothing.


class Source(Record):
    """Where logits come from. Its first array has a row for each of theirs."""

    def logits_type(self) -> tuple[np.dtype, int]:
        """Their dtype, and the number of classes."""
        raise NotImplementedError

    def following(self, labels: Array | None) -> Self:
        """Ready to run, with the rows split as `labels` are unless they are split already."""
        raise NotImplementedError

    def measure(self, op: "Measure") -> Statistics:
        raise NotImplementedError

    def gradients(self, op: "Gradients") -> Named:
        raise NotImplementedError

    def single_pass(self, op: "SinglePass") -> Passed:
        raise NotImplementedError

    def lower_measure(self, op: "Measure", lowering: Lowering) -> Statistics | None:
        return None

    def lower_gradients(self, op: "Gradients", lowering: Lowering) -> Named | None:
        return None

    def lower_single_pass(self, op: "SinglePass", lowering: Lowering) -> Passed | None:
        return None

    @property
    def rows(self) -> avals.Aval:
        """One value a row, in the arithmetic type."""
        dtype = avals.arithmetic_type(self.logits_type()[0])
        return avals.like(jax.tree.leaves(self)[0], dtype, avals.ROWS)


class Measure(WithPullback[Statistics, Statistics]):
    """Each row's statistics."""

    source: Source
    label: Array
    loss: RowLoss
    softcap: Static[float]  # 0 for none.
    wrt = ("source",)

    def formula(self) -> Statistics:
        return self.source.measure(self)

    def results(self) -> Statistics:
        rows, record = self.source.rows, self.loss.record
        indices = dict.fromkeys(self.loss.indices, avals.like(rows, np.int32))
        return record._make(indices.get(name, rows) for name in record._fields)

    def lower(self, lowering: Lowering) -> Statistics | None:
        return self.source.lower_measure(self, lowering)

    def pullback(self, saved: Statistics, cotangents: Statistics, moving: Sequence[str]) -> Named:
        gradients = Gradients(self, saved, cotangents, records.last_names(moving)).bind()
        return records.prefixed("source", gradients)

    def types_of(self, moving: Sequence[str]) -> Named:
        return {name: avals.like(getattr(self.source, name)) for name in moving}


class Gradients(Operator[Named]):
    """The cotangents of the source's arrays `moving`, from those of the statistics."""

    measure: Measure
    statistics: Statistics
    cotangents: Statistics
    moving: Static[tuple[str, ...]]

    def formula(self) -> Named:
        return self.measure.source.gradients(self)

    def results(self) -> Named:
        return self.measure.types_of(self.moving)

    def lower(self, lowering: Lowering) -> Named | None:
        return self.measure.source.lower_gradients(self, lowering)


class Total(Operator[Outcome]):
    """The sum of the weighted losses."""

    measure: Measure
    weights: Array
    kept: Static[tuple[str, ...]]  # Statistics that are wanted too, even for rows of weight 0.
    wrt = ("measure.source",)

    def of(self, s: Statistics) -> Outcome:
        losses = self.measure.loss.weighted(s, self.measure.label == SKIP_ROW, self.weights)
        return Outcome(losses.sum(), records.chosen(s, self.kept))

    def formula(self) -> Outcome:
        return self.of(self.measure.bind())

    def results(self) -> Outcome:
        kept = records.chosen(self.measure.results(), self.kept)
        return Outcome(avals.like(self.measure.source.rows, dims=avals.SCALAR), kept)

    def jvp(self, tangents: Named) -> tuple[Outcome, Outcome]:
        own = records.named(records.only(self, tangents).measure.source)
        statistics, gradients = SinglePass(self, tuple(own)).bind()
        out = self.of(statistics)
        # XLA drops this second route unless the statistics are differentiated.
        others = super().jvp(tangents)[1] if self.kept else out
        return out, Outcome(loss_tangent(out.loss, gradients, own), others.statistics)


class SinglePass(Operator[Passed]):
    """The statistics, and the gradients of the total for the source's arrays `moving`."""

    total: Total
    moving: Static[tuple[str, ...]]
    # Differentiated, its results come from the formula too. The kernel skips rows of weight 0,
    # whose statistics a derivative for the weights needs.
    wrt = ("total",)

    def formula(self) -> Passed:
        return self.total.measure.source.single_pass(self)

    def results(self) -> Passed:
        return Passed(self.total.measure.results(), self.total.measure.types_of(self.moving))

    def lower(self, lowering: Lowering) -> Passed | None:
        return self.total.measure.source.lower_single_pass(self, lowering)
