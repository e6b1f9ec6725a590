"""The general path of a row loss, which applies labels, weights, reductions and sharded classes."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import (
    Named,
    Operator,
    Record,
    Static,
    avals,
    checks,
    guards,
    records,
    standard_promotion,
)
from jax_ops._loss import masking
from jax_ops._loss.operators import (
    NO_CLASS,
    SKIP_ROW,
    ForwardPass,
    LossAndStatistics,
    ReducedLoss,
    Statistics,
    local_label,
)
from jax_ops._loss.row_loss import RowLoss
from jax_ops._loss.scores import Scoring
from jax_ops._loss.source import LogitsSource

# This marks a call without labels. None would not do, because a user may pass None by mistake.
NO_LABELS = object()


class Driver(Record):
    """Holds the arguments that all row losses have, and runs any `RowLoss` with them."""

    source: LogitsSource
    labels: Array | None
    weights: Array | None
    ignore_index: Static[int | None]
    scoring: Scoring
    reduction: Static[str]
    axis_name: Static[Hashable | None]  # This axis of the caller's shard_map shards the classes.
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
        """Checks the arguments that have these names in `softmax_cross_entropy`.

        `labels` are integers or NO_LABELS. `logits_scale` is a positive factor that a model applies
        to its logits after any soft cap.
        """
        shape = jax.tree.leaves(source)[0].shape[:-1]
        ignored, label = checks.ignore_index(ignore_index), None
        if labels is not NO_LABELS:
            label = checks.integers("labels", labels)
            checks.shape("labels", label, shape, "one for each row")
            label, ignored = narrow_host_labels(label, ignored)
        columns = source.logits_type()[1] * checks.axis_size(axis_name)
        scoring = Scoring.checked(softcap, temperature, num_classes, source.rows, columns)
        if logits_scale is not None:
            inverse = scoring.inverse_temperature
            inverse = logits_scale if inverse is None else inverse * logits_scale
            scoring = scoring.replace(inverse_temperature=inverse.astype(source.rows.dtype))
        weight = None if weights is None else checks.weights("weights", weights, shape)
        return Driver(
            source, label, weight, ignored, scoring, checks.reduction(reduction), axis_name
        )

    def run(self, loss: RowLoss) -> Array:
        """Returns the weighted and reduced loss."""
        return self.run_with_statistics(loss)[0].loss

    @functools.partial(jax.jit, static_argnames="aux_statistics", inline=True)
    def run_with_statistics(
        self,
        loss: RowLoss,
        class_weights: Array | None = None,
        aux_statistics: tuple[str, ...] = (),
    ) -> tuple[LossAndStatistics, Array]:
        """Returns the loss with the statistics `aux_statistics`, and the mask of ignored rows.

        In the divisor of a mean, a row's weight is multiplied by `class_weights[label]`.
        """
        source = self.source.adopt_sharding(self.labels)
        driver, rows = self.replace(source=source), source.rows
        label, skipped, out_of_range = driver.row_labels()
        scoring = driver.row_scoring()
        weights = driver.row_weights(label, skipped, out_of_range, class_weights)
        weights = avals.sharded_as(jnp.broadcast_to(weights, rows.shape), rows)
        weights = masking.nan_for_bad_labels(weights, out_of_range)
        if self.weights is not None and not aux_statistics:
            label = _SkipZeroWeights(label, weights).bind()

        forward_pass = ForwardPass(source, label, loss, scoring, teacher=self.teacher)
        if self.reduction != "none" and self.axis_name is None and source.prefers_single_pass():
            # The gradient takes a single pass over the logits here, and two passes below.
            return ReducedLoss(forward_pass, weights, aux_statistics).bind(), skipped
        s = self.statistics(forward_pass)
        losses = loss.weighted_losses(s, label == SKIP_ROW, weights, scoring)
        reduced = losses if self.reduction == "none" else losses.sum()
        return LossAndStatistics(reduced, records.select_leaves(s, aux_statistics)), skipped

    def statistics(self, forward_pass: ForwardPass) -> Statistics:
        """Returns the statistics of whole rows. The pass's labels are global class indices."""
        if (axis := self.axis_name) is None:
            return forward_pass.bind()
        local = forward_pass.on_shard(axis)
        first_class = lax.axis_index(axis) * local.source.logits_type()[1]
        return local.loss.run_passes(
            lambda loss: loss.across_shards(
                local.replace(loss=loss).bind(), first_class, axis, loss.merge_shards, local.scoring
            )
        )

    @property
    def total_classes(self) -> int:
        """The number of classes on all shards together, without the padding."""
        shards = 1 if self.axis_name is None else lax.axis_size(self.axis_name)
        return self.scoring.classes or self.source.logits_type()[1] * shards

    def classify_labels(self, labels: Array) -> tuple[Array, Array, Array]:
        """Returns the labels as int32, and the masks of ignored and of out-of-range labels."""
        ignored, label = checks.equal_to(labels, self.ignore_index), checks.saturated(labels)
        return label, ignored, ~ignored & ((label < 0) | (label >= self.total_classes))

    def row_labels(self) -> tuple[Array, Array, Array]:
        """Returns the labels for a ForwardPass, and the masks of ignored and out-of-range rows.

        An ignored label becomes SKIP_ROW, and an absent or out-of-range one becomes NO_CLASS.
        """
        rows = self.source.rows
        if self.labels is None:
            label = avals.sharded_as(jnp.full(rows.shape, NO_CLASS, np.int32), rows)
            return label, jnp.zeros_like(label, bool), jnp.zeros_like(label, bool)
        label, skipped, out_of_range = self.classify_labels(avals.sharded_as(self.labels, rows))
        label = jnp.where(skipped, SKIP_ROW, jnp.where(out_of_range, NO_CLASS, label))
        return label, skipped, out_of_range

    def row_scoring(self) -> Scoring:
        """Returns the scoring with a temperature that is a scalar or has the rows' shape.

        If the source turns a vmap into more rows, even a scalar gets the rows' shape, so that the
        temperature may be mapped too.
        """
        inverse, rows = self.scoring.inverse_temperature, self.source.rows
        if inverse is None or (inverse.ndim == 0 and self.source.row_array is None):
            return self.scoring
        per_row = avals.sharded_as(jnp.broadcast_to(inverse, rows.shape), rows)
        return self.scoring.replace(inverse_temperature=per_row)

    def row_weights(
        self, label: Array, skipped: Array, out_of_range: Array, class_weights: Array | None
    ) -> Array:
        """Returns weights that broadcast to the rows. For a mean they include the divisor."""
        dtype, axis = self.source.rows.dtype, self.axis_name
        weights = jnp.ones((), dtype) if self.weights is None else self.weights.astype(dtype)
        if self.reduction != "mean":
            return weights
        counted = weights
        if class_weights is not None and self.labels is not None:
            index = label if axis is None else local_label(label, axis, len(class_weights))
            found = _look_up(class_weights, index)
            counted *= jnp.where(out_of_range, 1, found if axis is None else lax.psum(found, axis))
        counted = jnp.where(skipped, 0, counted)
        divisor = counted.sum()
        if class_weights is not None or (self.weights is not None and self.weights.dtype != bool):
            divisor = guards.mean_divisor(divisor, (counted != 0).any())
        return guards.ratio_or_zero(weights, divisor)


class _SkipZeroWeights(Operator[Array]):
    """Gives the rows of weight 0 the label SKIP_ROW, so that the kernels do not read them.

    If the weights are differentiated the labels stay, because a weight's derivative is its loss.
    """

    label: Array
    weights: Array
    jvp_fields = ("weights",)

    def formula(self) -> Array:
        return jnp.where(self.weights == 0, SKIP_ROW, self.label)

    def jvp(self, tangents: Named) -> tuple[Array, Array]:
        return self.label, None  # type: ignore[return-value]


def narrow_host_labels(labels: Array, ignore_index: int | None) -> tuple[Array, int | None]:
    """Returns labels that keep their meaning on the device, and the ignore_index for them.

    JAX would wrap a NumPy array's 64-bit values around when it narrows them to 32 bits.
    """
    if isinstance(labels, jax.Array):
        return labels, ignore_index
    clipped = np.maximum(checks.saturated(labels), NO_CLASS)
    return np.where(checks.equal_to(labels, ignore_index), SKIP_ROW, clipped), SKIP_ROW


@jax.custom_jvp
def _look_up(table: Array, index: Array) -> Array:
    """Returns `table[index]`, and 0 for a negative index."""

    def gather(operands: tuple[Array, Array]) -> Array:
        return avals.safe_to_gather(operands[0], 0)[jnp.maximum(operands[1], 0)]

    found = avals.with_auto_axes(gather, (table, index), index)
    return jnp.where(index >= 0, found, 0)


@_look_up.defjvp
@standard_promotion
def _look_up_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    # The transpose of a gather is a scatter-add, whose order of addition is not deterministic. The
    # transpose of this one-hot selection is an ordinary sum.
    def select(operands: tuple[Array, Array]) -> Array:
        dtable, index = operands
        return jnp.where(index[..., None] == jnp.arange(len(dtable)), dtable, 0).sum(-1)

    (table, index), (dtable, _) = primals, tangents
    return _look_up(table, index), avals.with_auto_axes(select, (dtable, index), index)
