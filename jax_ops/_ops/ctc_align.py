"""ctc_align: the most probable of the alignments that ctc_loss adds up."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import (
    ArrayLike,
    Lowering,
    Operator,
    avals,
    guards,
    map_instances,
    standard_promotion,
)
from jax_ops._lazy.consumers import LogitsLike, dense_logits
from jax_ops._ops.log_probs import log_probs
from jax_ops._speech.batch import CtcOperands, Frames, Transcripts, finalize_losses, length_mask
from jax_ops._speech.lattice import initial_log_probs, per_example, shift_right

# This is kFramesPerGroup in ctc_align.cc: the kernel stores the moves of so many frames together.
_FRAMES_PER_RUN = 8


@standard_promotion
def ctc_align(
    logits: LogitsLike,
    logit_lengths: ArrayLike,
    labels: ArrayLike,
    label_lengths: ArrayLike,
    *,
    blank: int = 0,
) -> tuple[Array, Array]:
    """Finds the forced alignment: the most probable path that spells the labels.

    If two paths are equally probable, the one that is further along in the last frame where they
    differ wins, so labels come early. With no possible alignment, the path is -1 throughout and the
    log-probability is -inf. An example that is NaN in `ctc_loss` gives -1 and NaN.

    The algorithm is from Viterbi, "Error Bounds for Convolutional Codes and an Asymptotically
    Optimum Decoding Algorithm" (1967).

    Args:
      The arguments are those of `ctc_loss`.

    Returns:
      The path as `[B, T]` int32 classes, with -1 past an example's frames, and its `[B]`
      log-probabilities in float32 (float64 for float64 logits). Their derivative treats the path as
      fixed.

    >>> path, log_prob = jax_ops.ctc_align(jnp.zeros((1, 4, 2)), [3], [[1, 1]], [2])
    >>> print(path, jnp.exp(log_prob).round(3))
    [[ 1  0  1 -1]] [0.125]
    """
    x = dense_logits(logits, "ctc_align")
    frames = Frames.checked("logits", x, "T, K", logit_lengths, None, blank)
    transcripts = Transcripts.checked(frames, labels, label_lengths)
    return frames.unbatched(_ctc_align(frames.batched(x), transcripts))


@functools.partial(jax.jit, inline=True)
def _ctc_align(logits: Array, transcripts: Transcripts) -> tuple[Array, Array]:
    op, invalid = _BestPath.of(logits, transcripts)
    path = op.replace(logits=lax.stop_gradient(op.logits)).bind()
    is_frame = avals.sharded_as(length_mask(op.logit_lengths, logits.shape[1]), path)
    # An example without a path still reads its frames, so that a NaN in them is noticed.
    total = log_probs(op.logits, jnp.maximum(path, 0)[..., None], mask=is_frame).sum((1, 2))
    found = ((path >= 0) == is_frame).all(1) & (op.label_lengths <= op.logit_lengths)
    invalid |= jnp.isnan(total)
    log_prob = finalize_losses(
        total + guards.select_constant(found, 0, -np.inf, total.dtype), invalid, False
    )
    log_prob = jnp.where(guards.is_minus_infinity(log_prob), lax.stop_gradient(log_prob), log_prob)
    return jnp.where(jnp.isfinite(log_prob)[:, None], path, -1), log_prob


class _Score(NamedTuple):
    """A compensated sum along a path, which matches `Score` in ctc_align.cc bit for bit."""

    sum: Array
    lost: Array  # This is the rounding error that `sum` has accumulated.

    def plus(self, x: Array) -> "_Score":
        total = self.sum + x
        added = total - self.sum
        lost = self.lost + ((self.sum - (total - added)) + (x - added))
        return _Score(total, jnp.where(total > -np.inf, lost, 0))

    def beats(self, other: "_Score") -> Array:
        return (self.sum - other.sum) + (self.lost - other.lost) > 0

    def replaced_where(self, condition: Array, other: "_Score") -> "_Score":
        """Returns `other` where `condition` holds, and this score elsewhere."""
        return jax.tree.map(functools.partial(jnp.where, condition), other, self)

    def shift_right(self) -> "_Score":
        return _Score(shift_right(self.sum), shift_right(self.lost, 0))


# These are the scores of each position's blank state and label state.
_States = tuple[_Score, _Score]


class _BestPath(CtcOperands, Operator[Array]):
    """Finds the classes of the best path, with -1 past the frames or if there is no path."""

    def classes(self) -> Array:
        """Returns the blank followed by the labels, with the blank in place of padding."""
        labels = jnp.where(
            length_mask(self.label_lengths, self.labels.shape[1]), self.labels, self.blank
        )
        return jnp.pad(labels, [(0, 0), (1, 0)], constant_values=self.blank)

    def scores(self) -> Array:
        """Returns each frame's logits at `classes`, minus their maximum.

        With every maximum at 0, no frame's magnitude swamps the differences within another frame.
        """
        logits, classes = avals.safe_to_gather((self.logits, self.classes()), 1)
        x = jnp.take_along_axis(logits, classes[:, None], 2, mode="promise_in_bounds")
        # Without the barrier, XLA gathers once for the maximum and again for the difference.
        x = lax.optimization_barrier(x).astype(avals.arithmetic_type(x.dtype))
        return x - guards.clamp_to_finite(x.max(2, keepdims=True))

    def formula(self) -> Array:
        """Runs the recurrence of ctc_align.cc, and then traces the best path back.

        The states are numbered blank 0, label 0, blank 1, and so on. A move is the number of states
        by which a path advanced in one frame.
        """
        classes, scores = avals.safe_to_gather(self.classes(), 1), self.scores().swapaxes(0, 1)
        is_frame = length_mask(self.logit_lengths, len(scores)).T
        may_skip = jnp.roll(classes, -1, 1) != classes

        def step(before: _States, frame: tuple[Array, Array]) -> tuple[_States, Array]:
            (blanks, labels), (x, is_valid), previous = before, frame, before[1].shift_right()
            from_blank, to_blank = blanks.beats(labels), previous.beats(blanks)
            labels = labels.replaced_where(from_blank, blanks)
            skips = may_skip & previous.beats(labels)
            after = (
                blanks.replaced_where(to_blank, previous).plus(x[:, :1]),
                labels.replaced_where(skips, previous).plus(jnp.roll(x, -1, 1)),
            )
            moves = jnp.stack([to_blank, jnp.where(skips, 2, from_blank)], -1).astype(np.int8)
            state = jax.tree.map(functools.partial(jnp.where, is_valid[:, None]), after, before)
            return state, lax.collapse(moves * is_valid[:, None, None], 1)

        def at(x: Array, index: Array) -> Array:
            return jnp.take_along_axis(x, index[:, None], 1)[:, 0]

        zeros = jnp.zeros_like(classes, scores.dtype)
        start = _Score(initial_log_probs(zeros), zeros), _Score(zeros - np.inf, zeros)
        (blanks, labels), moves = lax.scan(step, start, (scores, is_frame))
        on_label = labels.shift_right().beats(blanks)
        found = at(on_label | (blanks.sum > -np.inf), self.label_lengths)
        last = 2 * self.label_lengths - at(on_label, self.label_lengths)
        states = lax.scan(lambda s, move: (s - at(move, s), s), last, moves, reverse=True)[1].T
        path = jnp.take_along_axis(classes, jnp.where(states % 2, states // 2 + 1, 0), 1)
        return jnp.where(is_frame.T & found[:, None], path, -1)

    def results(self) -> Array:
        return avals.like(self.logits, np.int32, slice(2))

    def lower(self, lowering: Lowering) -> Array:
        scores = map_instances(_BestPath.scores, lowering.vmaps, self)
        layout = lowering.layout(whole=2)
        examples, (frames, positions) = layout.shape[:-2], scores.shape[-2:]
        results: dict = {
            "path": ((*examples, 1, frames), np.int32),
            "moves": (
                (
                    *examples,
                    (frames + _FRAMES_PER_RUN - 1) // _FRAMES_PER_RUN,
                    _FRAMES_PER_RUN * positions,
                ),
                np.uint8,
            ),
            "states": ((*examples, 8, positions * scores.dtype.itemsize), np.uint8),
        }
        operands = per_example(layout, layout.arrays | {"scores": scores}, 2)
        return layout.call("ctc_align", operands, results, blank=self.blank)["path"][..., 0, :]
