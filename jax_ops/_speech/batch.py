"""The lengths and labels of a batch of examples: their checks, and what a bad example gets."""

from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Record, Static, avals, checks
from jax_ops._core.derivatives import product
from jax_ops._core.guards import is_plus_infinity, or_nan

_Tree = TypeVar("_Tree")


class Frames(Record):
    """How many of each example's frames are real."""

    lengths: Array
    size: Static[int]  # T
    classes: Static[int]
    blank: Static[int]
    is_single: Static[bool]  # The caller gave one example, which is a batch of one here.

    @staticmethod
    def checked(
        name: str,
        x: checks.Shaped,
        dims: str,
        logit_lengths: object,
        classes: int | None,
        blank: object,
    ) -> "Frames":
        """One example of the argument `name` has the `dims`. None takes the last as the classes."""
        lengths, rank = checks.integers("logit_lengths", logit_lengths), dims.count(",") + 1
        is_single = x.ndim == rank and lengths.ndim == 0
        if not is_single:
            layout = f"[B, {dims}], or [{dims}] with a scalar for logit_lengths"
            checks.rank(name, x, rank + 1, rank + 1, layout)
            checks.shape("logit_lengths", lengths, x.shape[:1], "one for each example")
        checks.short_enough(name, x, -rank, "frames")
        if classes is None:
            checks.short_enough(name, x, -1, "classes")
            classes = x.shape[-1]
        index = checks.static_int("blank", blank)
        if not 0 <= index < classes:
            raise ValueError(f"blank must be in [0, {classes}), one of the classes, got {blank}")
        frames = Frames(checks.saturated(lengths), x.shape[-rank], classes, index, is_single)
        return frames.replace(lengths=frames.batched(frames.lengths))

    def batched(self, x: _Tree) -> _Tree:
        return cast(Any, x)[None] if self.is_single else x

    def as_given(self, results: _Tree) -> _Tree:
        """Without the batch's dimension, if the arguments had none."""
        return jax.tree.map(lambda x: x[0], results) if self.is_single else results

    def reduced(self, losses: Array, reduction: str) -> Array:
        if reduction == "mean":
            return losses.sum() / jnp.maximum(losses.shape[0] * 1.0, 1)
        return losses.sum() if reduction == "sum" else self.as_given(losses)

    def in_range(self) -> tuple[Array, Array]:
        """The lengths, with T for those that are out of range, and which those are."""
        return _in_range(self.lengths, self.size)


class Transcripts(Record):
    frames: Frames
    labels: Array
    lengths: Array

    @staticmethod
    def checked(frames: Frames, labels: object, label_lengths: object) -> "Transcripts":
        symbols = checks.integers("labels", labels)
        batch = () if frames.is_single else frames.lengths.shape
        if symbols.ndim == 0 or symbols.shape[:-1] != batch:
            wanted = f"({batch[0]}, L)" if batch else "(L,), for one example"
            raise ValueError(f"labels must have shape {wanted}, got {symbols.shape}")
        lengths = checks.integers("label_lengths", label_lengths)
        checks.shape("label_lengths", lengths, batch, "one for each example")
        return Transcripts(
            frames, *(frames.batched(checks.saturated(x)) for x in (symbols, lengths))
        )

    def examples(self) -> avals.Aval:
        """`[B]`, split as the first of these arrays whose examples are."""
        own = [avals.like(x, dims=slice(1)) for x in jax.tree.leaves(self)]
        return next((x for x in own if any(avals.spec_of(x))), own[0])

    def split_as(self, x: avals.Aval) -> "Transcripts":
        """With the examples split as those of `x` are, and the labels whole."""
        return jax.tree.map(
            lambda y: avals.sharded_as(y, avals.like(x, dims=slice(1), extra=y.shape[1:])), self
        )

    def in_range(self) -> tuple[Array, Array, Array]:
        """The numbers of frames and of labels, as in `Frames`, and which examples are bad."""
        (frames, bad), labels = self.frames.in_range(), self.labels
        counts, bad_counts = _in_range(self.lengths, labels.shape[1])
        wrong = has_bad_label(labels, counts, self.frames.classes, self.frames.blank)
        return frames, counts, bad | bad_counts | wrong

    def for_ctc(self) -> tuple[Array, Array, Array, Array]:
        """`in_range`, with no labels for a bad example, and then the labels."""
        (frames, counts, bad), labels = self.in_range(), self.labels
        if labels.shape[1] == 0:  # A kernel takes no empty array.
            labels = jnp.pad(labels, [(0, 0), (0, 1)])
        return frames, jnp.where(bad, 0, counts), bad, labels


def _in_range(lengths: Array, size: int) -> tuple[Array, Array]:
    bad = (lengths < 0) | (lengths > size)
    return jnp.where(bad, size, lengths), bad


def has_bad_label(labels: Array, lengths: Array, classes: int, blank: int) -> Array:
    """Which examples have the blank, or no class, among their labels."""
    wrong = (labels < 0) | (labels >= classes) | (labels == blank)
    return (wrong & within(lengths, labels.shape[1])).any(1)


def within(lengths: Array, size: int) -> Array:
    """`[B, size]` booleans."""
    return jnp.arange(size, dtype=np.int32) < lengths[:, None]


def finished(losses: Array, bad: Array, zero_infinity: bool) -> Array:
    if zero_infinity:
        losses = jnp.where(is_plus_infinity(losses), 0, losses)
    # As a factor, a NaN reaches the gradient too, unless the cotangent is 0.
    return product(avals.sharded_as(or_nan(~bad, 1, losses.dtype), losses), losses)
