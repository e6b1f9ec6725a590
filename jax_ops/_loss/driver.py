"""Where a source of logits meets a row loss: labels, weights, reductions and split classes."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Record, Static, avals, checks, guards, records
from jax_ops._core.promotion import standard_promotion
from jax_ops._loss import masking
from jax_ops._loss.operators import (
    NO_CLASS,
    SKIP_ROW,
    ForwardPass,
    LogitsSource,
    LossAndStatistics,
    ReducedLoss,
    Statistics,
    Unweighted,
    in_shard,
)
from jax_ops._loss.row_loss import RowLoss
from jax_ops._loss.scores import Scoring

# Not None, which a user may pass by mistake.
NO_LABELS = object()


class Driver(Record):
    source: LogitsSource
    labels: Array | None
    weights: Array | None
    ignore_index: Static[int | None]
    scoring: Scoring
    reduction: Static[str]
    axis_name: Static[Hashable | None]
    teacher: LogitsSource | None = None

    @staticmethod
    def checked(
        source: LogitsSource,
        labels: object,
        weights: object,
        ignore_index: object,
        softcap: object,
        reduction: object,
        axis_name: Hashable | None,
        *,
        temperature: object = 1.0,
        num_classes: object = None,
        logits_scale: Array | None = None,
    ) -> "Driver":
        """Takes these arguments of `softmax_cross_entropy`. `labels` are integers or NO_LABELS.

        `logits_scale` is a model's own positive factor on its logits, after any cap.
        """
        shape = jax.tree.leaves(source)[0].shape[:-1]
        ignored, given = checks.ignore_index(ignore_index), None
        if labels is not NO_LABELS:
            given = checks.integers("labels", labels)
            checks.shape("labels", given, shape, "one for each row")
            given, ignored = for_device(given, ignored)
        try:
            shards = 1 if axis_name is None else lax.axis_size(axis_name)
        except (NameError, TypeError) as error:
            raise ValueError(
                f"axis_name must be an axis of shard_map, got {axis_name!r}"
            ) from error
        columns = source.logits_type()[1]
        scoring = Scoring.checked(softcap, temperature, num_classes, source.rows, columns * shards)
        if logits_scale is not None:
            inverse = scoring.inverse_temperature
            inverse = logits_scale if inverse is None else inverse * logits_scale
            scoring = scoring.replace(inverse_temperature=inverse.astype(source.rows.dtype))
        factors = None if weights is None else checks.weights("weights", weights, shape)
        return Driver(
            source, given, factors, ignored, scoring, checks.reduction(reduction), axis_name
        )

    @property
    def all_classes(self) -> int:
        shards = 1 if self.axis_name is None else lax.axis_size(self.axis_name)
        return self.scoring.classes or self.source.logits_type()[1] * shards

    def classified(self, labels: Array) -> tuple[Array, Array, Array]:
        """They as int32, which are ignored, and which are bad."""
        ignored, label = checks.equal_to(labels, self.ignore_index), checks.saturated(labels)
        return label, ignored, ~ignored & ((label < 0) | (label >= self.all_classes))

    def row_scoring(self) -> Scoring:
        """With a temperature that is a scalar, or else has the rows' shape.

        Where a vmap is just more rows it always has their shape, so that it may be mapped too.
        """
        inverse, rows = self.scoring.inverse_temperature, self.source.rows
        if inverse is None or (inverse.ndim == 0 and self.source.row_array is None):
            return self.scoring
        by_row = avals.sharded_as(jnp.broadcast_to(inverse, rows.shape), rows)
        return self.scoring.replace(inverse_temperature=by_row)

    def on_shard(self, forward_pass: ForwardPass) -> ForwardPass:
        return forward_pass if self.axis_name is None else forward_pass.on_shard(self.axis_name)

    def statistics(self, forward_pass: ForwardPass) -> Statistics:
        """Those of whole rows. `measure` counts the classes of all shards."""
        own, axis = self.on_shard(forward_pass), self.axis_name
        if axis is None:
            return own.bind()
        first = lax.axis_index(axis) * own.source.logits_type()[1]
        return own.loss.gathered(
            lambda loss: loss.across_shards(
                own.replace(loss=loss).bind(), first, axis, loss.merge_shards, own.scoring
            )
        )

    def row_labels(self) -> tuple[Array, Array, Array]:
        """Each row's class, NO_CLASS or SKIP_ROW; which rows are skipped; and which are bad."""
        rows = self.source.rows
        if self.labels is None:
            label = avals.sharded_as(jnp.full(rows.shape, NO_CLASS, np.int32), rows)
            return label, jnp.zeros_like(label, bool), jnp.zeros_like(label, bool)
        label, skipped, bad = self.classified(avals.sharded_as(self.labels, rows))
        return jnp.where(skipped, SKIP_ROW, jnp.where(bad, NO_CLASS, label)), skipped, bad

    def row_weights(
        self, label: Array, skipped: Array, bad: Array, class_weights: Array | None
    ) -> Array:
        """The weights, which broadcast to the rows and hold a mean's divisor."""
        dtype, axis = self.source.rows.dtype, self.axis_name
        weights = jnp.ones((), dtype) if self.weights is None else self.weights.astype(dtype)
        if self.reduction != "mean":
            return weights
        counted = weights
        if class_weights is not None and self.labels is not None:
            own = label if axis is None else in_shard(label, axis, len(class_weights))
            found = _look_up(class_weights, own)
            counted *= jnp.where(bad, 1, found if axis is None else lax.psum(found, axis))
        counted = jnp.where(skipped, 0, counted)
        total = counted.sum()
        if class_weights is not None or (self.weights is not None and self.weights.dtype != bool):
            total = guards.mean_divisor(total, (counted != 0).any())
        return guards.ratio_or_zero(weights, total)

    def run(self, loss: RowLoss) -> Array:
        """The weighted and reduced loss."""
        return self.run_fully(loss)[0].loss

    @functools.partial(jax.jit, static_argnames="aux_statistics", inline=True)
    def run_fully(
        self,
        loss: RowLoss,
        class_weights: Array | None = None,
        aux_statistics: tuple[str, ...] = (),
    ) -> tuple[LossAndStatistics, Array]:
        """Also gives the statistics `kept`, and which rows are skipped.

        In the divisor of a mean, a row counts as `class_weights[label]`.
        """
        source, axis = self.source.following(self.labels), self.axis_name
        driver, rows = self.replace(source=source), source.rows
        label, skipped, bad = driver.row_labels()
        forward_pass = ForwardPass(source, label, loss, driver.row_scoring(), teacher=self.teacher)
        weights = driver.row_weights(label, skipped, bad, class_weights)
        weights = avals.sharded_as(jnp.broadcast_to(weights, rows.shape), rows)
        weights = masking.with_bad_labels(weights, bad)

        if self.weights is not None and not aux_statistics:
            label = Unweighted(label, weights).bind()
        forward_pass = forward_pass.replace(label=label)
        if self.reduction != "none" and axis is None and source.rescales_cheaply():
            return ReducedLoss(forward_pass, weights, aux_statistics).bind(), skipped

        s = self.statistics(forward_pass)
        losses = loss.weighted(s, label == SKIP_ROW, weights, forward_pass.scoring)
        reduced = losses if self.reduction == "none" else losses.sum()
        return LossAndStatistics(reduced, records.chosen(s, aux_statistics)), skipped


def for_device(labels: Array, ignored: int | None) -> tuple[Array, int | None]:
    """Labels and their ignore_index. JAX would wrap 64-bit values on their way to the device."""
    if isinstance(labels, jax.Array):
        return labels, ignored
    in_range = np.maximum(checks.saturated(labels), NO_CLASS)
    return np.where(checks.equal_to(labels, ignored), SKIP_ROW, in_range), SKIP_ROW


@jax.custom_jvp
def _look_up(table: Array, index: Array) -> Array:
    """`table[index]`, and 0 for a negative index."""

    def gather(operands: tuple[Array, Array]) -> Array:
        return avals.indexable(operands[0], 0)[jnp.maximum(operands[1], 0)]

    found = avals.with_auto_axes(gather, (table, index), index)
    return jnp.where(index >= 0, found, 0)


@_look_up.defjvp
@standard_promotion
def _look_up_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    # The transpose of a gather is a scatter-add, whose order of addition is not fixed.
    def select(operands: tuple[Array, Array]) -> Array:
        dtable, index = operands
        return jnp.where(index[..., None] == jnp.arange(len(dtable)), dtable, 0).sum(-1)

    (table, index), (dtable, _) = primals, tangents
    return _look_up(table, index), avals.with_auto_axes(select, (dtable, index), index)
