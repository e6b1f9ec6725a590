"""The primitives that all row losses share. A `LogitsSource` of logits supplies their bodies.

`jax.grad` turns `ForwardPass` into itself and `BackwardPass`, and `ReducedLoss` into `SinglePass`.
"""

from collections.abc import Hashable, Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Lowering, Named, Operator, Record, Static, avals, guards, records
from jax_ops._core.derivatives import WithPullback
from jax_ops._core.vmaps import map_instances
from jax_ops._loss.row_loss import RowLoss, in_every_entry
from jax_ops._loss.saved_gradient import loss_tangent, rescaled
from jax_ops._loss.scores import Scoring

# Labels that match no class. The second also leaves its row unread.
NO_CLASS, SKIP_ROW = -1, -2
# Whichever NamedTuple a RowLoss has.
Statistics = tuple[Array, ...]


class StatisticsAndGradients(NamedTuple):
    statistics: Statistics
    gradients: Named


class LossAndStatistics(NamedTuple):
    loss: Array
    statistics: Statistics  # Those that were asked for. A skipped row's mean nothing.


class LogitsSource(Record):
    """Where logits come from. Its first array has a row for each of theirs."""

    # That array's name, if all rows share the other arrays. A vmap over it is then just more rows.
    row_array: ClassVar[str | None] = None
    large_arrays: ClassVar[tuple[str, ...]] = ()  # As for `Operator.shared_cotangents`.

    def logits_type(self) -> tuple[np.dtype, int]:
        """Their dtype, and the number of classes."""
        raise NotImplementedError

    def following(self, labels: Array | None) -> Self:
        """Ready to run, with the rows split as `labels` are unless they are split already."""
        raise NotImplementedError

    def with_classes(self, count: int) -> Self:
        """Cut or padded to that many columns."""
        raise NotImplementedError

    def rescales_cheaply(self) -> bool:
        """Whether a gradient is best written with the value, and scaled by the cotangent later."""
        # A float16 gradient would underflow before a loss scale could reach it.
        return self.logits_type()[0] != np.float16

    def is_worth_saving(self, wrt: Sequence[str]) -> bool:
        """Whether the gradients of the arrays `moving` are small enough to keep as residuals."""
        return True

    def gradient_types(self, wrt: Sequence[str]) -> Named:
        return {name: avals.like(getattr(self, name)) for name in wrt}

    def forward_pass(self, op: "ForwardPass") -> Statistics:
        raise NotImplementedError

    def backward_pass(self, op: "BackwardPass") -> Named:
        raise NotImplementedError

    def single_pass(self, op: "SinglePass") -> StatisticsAndGradients:
        raise NotImplementedError

    def lower_forward_pass(self, op: "ForwardPass", lowering: Lowering) -> Statistics | None:
        return None

    def lower_backward_pass(self, op: "BackwardPass", lowering: Lowering) -> Named | None:
        return None

    def lower_single_pass(
        self, op: "SinglePass", lowering: Lowering
    ) -> StatisticsAndGradients | None:
        return None

    @property
    def rows(self) -> avals.Aval:
        """One value a row, in the arithmetic type."""
        dtype = avals.arithmetic_type(self.logits_type()[0])
        return avals.like(jax.tree.leaves(self)[0], dtype, avals.ROWS)


def in_shard(label: Array, axes: Hashable, classes: int) -> Array:
    """For this device's `classes`, of those that the mesh `axes` split."""
    first = lax.axis_index(axes) * classes
    here = (label >= first) & (label - first < classes)
    return jnp.where(here, label - first, jnp.minimum(label, NO_CLASS))


class ForwardPass(WithPullback[Statistics, Statistics]):
    """Each row's statistics."""

    source: LogitsSource
    label: Array
    loss: RowLoss
    scoring: Scoring
    ids: Array | None = None  # [..., n] classes, or NO_CLASS.
    teacher: LogitsSource | None = (
        None  # Of the same kind and rows. Logits have the same classes too.
    )
    # The source's arrays for which one BackwardPass on all of these rows follows.
    before_gradients: Static[tuple[str, ...]] = ()
    jvp_fields = ("source",)

    def on_shard(self, axes: Hashable) -> "ForwardPass":
        """For this device's share of classes that the mesh `axes` split."""
        classes = self.source.logits_type()[1]
        label, ids = jax.tree.map(lambda x: in_shard(x, axes, classes), (self.label, self.ids))
        return self.replace(label=label, ids=ids, scoring=self.scoring.on_shard(axes, classes))

    def formula(self) -> Statistics:
        return self.source.forward_pass(self)

    def results(self) -> Statistics:
        rows, record = self.source.rows, self.loss.record
        others = dict.fromkeys(self.loss.indices, avals.like(rows, np.int32))
        if self.ids is not None:
            others |= dict.fromkeys(self.loss.by_id, avals.like(rows, extra=self.ids.shape[-1:]))
        return record._make(others.get(name, rows) for name in record._fields)

    def lower(self, lowering: Lowering) -> Statistics | None:
        return self.source.lower_forward_pass(self, lowering)

    def by_row(self) -> list[str]:
        if self.source.row_array is None:
            return []
        own = [f"loss.{name}" for name, x in records.named(self.loss).items() if x.ndim > 1]
        own += ["ids"] * (self.ids is not None)
        own += ["scoring.inverse_temperature"] * (self.scoring.inverse_temperature is not None)
        own += [f"teacher.{self.source.row_array}"] * (self.teacher is not None)
        return [f"source.{self.source.row_array}", "label", *own]

    def shared_cotangents(self) -> list[str]:
        return [f"source.{name}" for name in self.source.large_arrays]

    def with_outer_rows(self) -> "ForwardPass":
        """The gradients of arrays that the rows share are taken for each instance on its own."""
        stays_together = self.before_gradients == (self.source.row_array,)
        return self if stays_together else self.replace(before_gradients=())

    def forward(self, wrt: Sequence[str]) -> tuple[Statistics, Statistics]:
        return (self.replace(before_gradients=records.last_names(wrt)).bind(),) * 2

    def pullback(self, saved: Statistics, cotangents: Statistics, wrt: Sequence[str]) -> Named:
        gradients = BackwardPass(self, saved, cotangents, records.last_names(wrt)).bind()
        return records.prefixed("source", gradients)


class BackwardPass(Operator[Named]):
    """The cotangents of the source's arrays `moving`, from those of the statistics."""

    forward_pass: ForwardPass
    statistics: Statistics
    cotangents: Statistics
    wrt: Static[tuple[str, ...]]

    def formula(self) -> Named:
        return self.forward_pass.source.backward_pass(self)

    def results(self) -> Named:
        return self.forward_pass.source.gradient_types(self.wrt)

    def lower(self, lowering: Lowering) -> Named | None:
        return self.forward_pass.source.lower_backward_pass(self, lowering)

    def by_row(self) -> list[str]:
        if self.wrt != (self.forward_pass.source.row_array,):
            return []
        own = records.named(self.replace(forward_pass=None))
        return [*(f"forward_pass.{name}" for name in self.forward_pass.by_row()), *own]

    def unused(self) -> Array:
        """The rows that have no cotangent."""
        zeros = [c == 0 for c in jax.tree.leaves(self.cotangents)]
        return in_every_entry(zeros, self.forward_pass.label.ndim)

    def with_zeros(self) -> tuple[Statistics, Statistics]:
        """The statistics, and a cotangent for every one of them."""
        zeros = jax.tree.map(jnp.zeros_like, self.statistics)
        return self.statistics, records.replaced(zeros, records.named(self.cotangents))


class ReducedLoss(Operator[LossAndStatistics]):
    """The sum of the weighted losses."""

    forward_pass: ForwardPass
    weights: Array
    aux_statistics: Static[
        tuple[str, ...]
    ]  # Statistics that are wanted too, even for rows of weight 0.
    groups: Static[int] = 0  # Leading dimensions of the rows that vmap added, which stay unsummed.
    jvp_fields = ("forward_pass.source",)

    def of(self, s: Statistics) -> LossAndStatistics:
        forward_pass = self.forward_pass
        losses = forward_pass.loss.weighted(
            s, forward_pass.label == SKIP_ROW, self.weights, forward_pass.scoring
        )
        return LossAndStatistics(
            losses.sum(range(self.groups, losses.ndim)), records.chosen(s, self.aux_statistics)
        )

    def cotangents(self, s: Statistics) -> Statistics:
        """Those that the sum of all rows gives the statistics."""
        floats = {name: x for name, x in records.named(s).items() if avals.is_floating(x)}
        d = jax.grad(lambda floats: self.of(records.replaced(s, floats)).loss.sum())(floats)
        return records.only(s, d)

    def formula(self) -> LossAndStatistics:
        return self.of(self.forward_pass.bind())

    def results(self) -> LossAndStatistics:
        aux_statistics = records.chosen(self.forward_pass.results(), self.aux_statistics)
        return LossAndStatistics(
            avals.like(self.forward_pass.source.rows, dims=slice(self.groups)), aux_statistics
        )

    def lower(self, lowering: Lowering) -> LossAndStatistics | None:
        """A source that places its own rows needs their Explicit axes, which a formula hides."""
        s = self.forward_pass.lower(lowering) if self.forward_pass.by_row() else None
        return None if s is None else map_instances(ReducedLoss.of, lowering.vmaps, self, s)

    def by_row(self) -> list[str]:
        names = [f"forward_pass.{name}" for name in self.forward_pass.by_row()]
        return names and [*names, "weights"]

    def with_outer_rows(self) -> "ReducedLoss":
        return self.replace(groups=self.groups + 1)

    def jvp(self, tangents: Named) -> tuple[LossAndStatistics, LossAndStatistics]:
        own = records.named(records.only(self, tangents).forward_pass.source)
        if not self.forward_pass.source.is_worth_saving(tuple(own)):
            return self._jvp_of_two_passes(tangents)
        passed = SinglePass(self, tuple(own)).bind()
        out = self.of(passed.statistics)
        if self.groups:
            tangent = _GroupTangents(self, passed, own).bind()
        else:
            is_dense = self.forward_pass.source.row_array is None
            tangent = loss_tangent(out.loss, passed.gradients, own, in_place=is_dense)
        # XLA drops this second route unless the statistics are differentiated.
        others = super().jvp(tangents)[1] if self.aux_statistics else out
        return out, LossAndStatistics(tangent, others.statistics)

    def _jvp_of_two_passes(self, tangents: Named) -> tuple[LossAndStatistics, LossAndStatistics]:
        """That of an unreduced loss and its sum, which saves only the statistics."""
        wrt = records.named(records.chosen(self, tangents))
        out, d = jax.jvp(lambda xs: records.replaced(self, xs).formula(), [wrt], [tangents])
        return out, jax.tree.map(lambda x, t: t if avals.is_floating(x) else None, out, d)


class SinglePass(Operator[StatisticsAndGradients]):
    """The statistics, and the gradients of the sum of all rows for the source's arrays `moving`."""

    reduced_loss: ReducedLoss
    wrt: Static[tuple[str, ...]]
    # Differentiated, its results come from the formula too. The kernel skips rows of weight 0,
    # whose statistics a derivative for the weights needs.
    jvp_fields = ("reduced_loss",)

    def formula(self) -> StatisticsAndGradients:
        return self.reduced_loss.forward_pass.source.single_pass(self)

    def results(self) -> StatisticsAndGradients:
        forward_pass = self.reduced_loss.forward_pass
        return StatisticsAndGradients(
            forward_pass.results(), forward_pass.source.gradient_types(self.wrt)
        )

    def lower(self, lowering: Lowering) -> StatisticsAndGradients | None:
        return self.reduced_loss.forward_pass.source.lower_single_pass(self, lowering)

    def by_row(self) -> list[str]:
        alone = self.wrt == (self.reduced_loss.forward_pass.source.row_array,)
        return [f"reduced_loss.{name}" for name in self.reduced_loss.by_row() if alone]


class _GroupTangents(Operator[Array]):
    """The tangents of a ReducedLoss that has groups."""

    reduced_loss: ReducedLoss
    passed: StatisticsAndGradients
    tangents: Named

    def formula(self) -> Array:
        return Operator.jvp(
            self.reduced_loss, records.prefixed("forward_pass.source", self.tangents)
        )[1].loss

    def results(self) -> Array:
        return self.reduced_loss.results().loss

    def transpose(self, cotangents: Array, unknown: Sequence[str]) -> Named:
        shared = {name: self.passed.gradients[name] for name in records.last_names(unknown)}
        name = self.reduced_loss.forward_pass.source.row_array
        out = {name: rescaled(shared.pop(name), cotangents)} if name in shared else {}
        if shared:
            out |= _SharedGradients(self.reduced_loss, shared, cotangents).bind()
        return records.prefixed("tangents", out)


class _SharedGradients(Operator[Named]):
    """The cotangents of the arrays that a ReducedLoss's groups share."""

    reduced_loss: ReducedLoss
    saved: Named  # Those for a cotangent of 1 in every group.
    cotangents: Array

    def _again(self) -> SinglePass:
        weights = self.reduced_loss.weights
        weights = guards.times_or_zero(avals.spread(self.cotangents, weights), weights)
        reduced_loss = self.reduced_loss.replace(weights=weights, aux_statistics=())
        return SinglePass(reduced_loss, tuple(self.saved))

    def formula(self) -> Named:
        return self._again().bind().gradients

    def results(self) -> Named:
        return jax.tree.map(avals.like, self.saved)

    def lower(self, lowering: Lowering) -> Named | None:
        """A sum or a mean over the groups gives them all one cotangent, and needs no product."""
        if lowering.vmaps:
            return None
        common = self.cotangents.max()

        def scaled() -> Named:
            return {name: rescaled(x, common) for name, x in self.saved.items()}

        def again() -> Named:
            out = (self._again().lower(lowering) or self._again().formula()).gradients
            # The lowering's shard_map forgets which of the caller's manual axes a result varies on.
            return {name: avals.varying_together(x, common)[0] for name, x in out.items()}

        return lax.cond((self.cotangents == common).all(), scaled, again)


class Unweighted(Operator[Array]):
    """`label`, with rows of weight 0 skipped unless the derivative for the weights needs them."""

    label: Array
    weights: Array
    jvp_fields = ("weights",)

    def formula(self) -> Array:
        return jnp.where(self.weights == 0, SKIP_ROW, self.label)

    def jvp(self, tangents: Named) -> tuple[Array, Array]:
        return self.label, None  # type: ignore[return-value]
