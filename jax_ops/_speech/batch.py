"""The lengths and labels of a batch of examples, their checks, and the loss of invalid examples."""

from typing import Any, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Record, Static, avals, checks
from jax_ops._core.derivatives import times_zero_safe_grad
from jax_ops._core.guards import is_plus_infinity, nan_unless

_Tree = TypeVar("_Tree")


class Frames(Record):
    """The number of unpadded frames in each example, with the sizes that all examples share."""

    lengths: Array
    max_frames: Static[int]  # This is T.
    classes: Static[int]
    blank: Static[int]
    is_single: Static[bool]  # The caller gave one example, which becomes a batch of one.

    @staticmethod
    def checked(
        name: str,
        x: checks.Shaped,
        dims: str,
        logit_lengths: object,
        classes: int | None,
        blank: object,
    ) -> "Frames":
        """Checks the lengths and the blank against `x`, which is the argument `name`.

        `dims` lists the dimensions of one example, as in "T, K". If `classes` is None, it is the
        last size of `x`.
        """
        lengths, rank = checks.integers("logit_lengths", logit_lengths), dims.count(",") + 1
        is_single = x.ndim == rank and lengths.ndim == 0
        if not is_single:
            layout = f"[B, {dims}], or [{dims}] with a scalar for logit_lengths"
            checks.rank(name, x, rank + 1, rank + 1, layout)
            checks.shape("logit_lengths", lengths, x.shape[:1], "one for each example")
        checks.int32_indexable(name, x, -rank, "frames")
        if classes is None:
            checks.int32_indexable(name, x, -1, "classes")
            classes = x.shape[-1]
        index = checks.static_int("blank", blank)
        if not 0 <= index < classes:
            raise ValueError(f"blank must be in [0, {classes}), one of the classes, got {blank}")
        frames = Frames(checks.saturated(lengths), x.shape[-rank], classes, index, is_single)
        return frames.replace(lengths=frames.batched(frames.lengths))

    def batched(self, x: _Tree) -> _Tree:
        """Adds the batch dimension to `x`, if the caller gave a single example."""
        return cast(Any, x)[None] if self.is_single else x

    def unbatched(self, results: _Tree) -> _Tree:
        """Removes the batch dimension from the results, if the caller gave a single example."""
        return jax.tree.map(lambda x: x[0], results) if self.is_single else results

    def reduced(self, losses: Array, reduction: str) -> Array:
        if reduction == "mean":
            return losses.sum() / jnp.maximum(losses.shape[0] * 1.0, 1)
        return losses.sum() if reduction == "sum" else self.unbatched(losses)

    def validated(self) -> tuple[Array, Array]:
        """Returns the lengths with T in place of out-of-range ones, and the mask of those."""
        return _validated_lengths(self.lengths, self.max_frames)


class Transcripts(Record):
    """The frames, the labels and the number of labels of each example."""

    frames: Frames
    labels: Array
    lengths: Array

    @staticmethod
    def checked(frames: Frames, labels: object, label_lengths: object) -> "Transcripts":
        ids = checks.integers("labels", labels)
        batch = () if frames.is_single else frames.lengths.shape
        if ids.ndim == 0 or ids.shape[:-1] != batch:
            wanted = f"({batch[0]}, L)" if batch else "(L,), for one example"
            raise ValueError(f"labels must have shape {wanted}, got {ids.shape}")
        lengths = checks.integers("label_lengths", label_lengths)
        checks.shape("label_lengths", lengths, batch, "one for each example")
        return Transcripts(frames, *(frames.batched(checks.saturated(x)) for x in (ids, lengths)))

    def batch_aval(self) -> avals.Aval:
        """Returns a `[B]` aval, sharded like the first array here whose batch is sharded."""
        batch_avals = [avals.like(x, dims=slice(1)) for x in jax.tree.leaves(self)]
        return next((x for x in batch_avals if any(avals.spec_of(x))), batch_avals[0])

    def with_batch_sharding(self, x: avals.Aval) -> "Transcripts":
        """Shards the batch like the first dimension of `x`, and replicates the other dimensions."""
        return jax.tree.map(
            lambda y: avals.sharded_as(y, avals.like(x, dims=slice(1), extra=y.shape[1:])), self
        )

    def validated(self) -> tuple[Array, Array, Array]:
        """Returns the frame counts, the label counts and the mask of invalid examples.

        A count that is out of range is replaced by its maximum.
        """
        (frames, invalid), labels = self.frames.validated(), self.labels
        counts, invalid_counts = _validated_lengths(self.lengths, labels.shape[1])
        invalid_labels = has_invalid_label(labels, counts, self.frames.classes, self.frames.blank)
        return frames, counts, invalid | invalid_counts | invalid_labels


class CtcOperands(Record):
    """The fields that the operators of ctc_loss and ctc_align share."""

    logits: Array
    logit_lengths: Array  # Both arrays of lengths are in range.
    labels: Array
    label_lengths: Array
    blank: Static[int]

    @classmethod
    def of(cls, logits: Array, transcripts: Transcripts) -> tuple[Self, Array]:
        """Returns the operator and the mask of invalid examples, which get 0 labels."""
        logits = avals.adopt_sharding(logits, transcripts.batch_aval())
        transcripts = transcripts.with_batch_sharding(logits)
        (frames, counts, invalid), labels = transcripts.validated(), transcripts.labels
        if labels.shape[1] == 0:  # A kernel takes no empty array.
            labels = jnp.pad(labels, [(0, 0), (0, 1)])
        op = cls(logits, frames, labels, jnp.where(invalid, 0, counts), transcripts.frames.blank)
        return op, invalid


def _validated_lengths(lengths: Array, size: int) -> tuple[Array, Array]:
    invalid = (lengths < 0) | (lengths > size)
    return jnp.where(invalid, size, lengths), invalid


def has_invalid_label(labels: Array, lengths: Array, classes: int, blank: int) -> Array:
    """Returns the mask of examples that have the blank or an out-of-range id among their labels."""
    invalid_labels = (labels < 0) | (labels >= classes) | (labels == blank)
    return (invalid_labels & length_mask(lengths, labels.shape[1])).any(1)


def length_mask(lengths: Array, size: int) -> Array:
    """Returns the `[B, size]` mask of the indices that are below each example's length."""
    return jnp.arange(size, dtype=np.int32) < lengths[:, None]


def finalize_losses(losses: Array, invalid: Array, zero_infinity: bool) -> Array:
    """Applies `zero_infinity`, and makes the losses of invalid examples NaN."""
    if zero_infinity:
        losses = jnp.where(is_plus_infinity(losses), 0, losses)
    # Multiplying by NaN also makes the gradient NaN, unless the cotangent is 0.
    return times_zero_safe_grad(
        avals.sharded_as(nan_unless(~invalid, 1, losses.dtype), losses), losses
    )
