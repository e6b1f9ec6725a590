"""ctc_align: the most probable of the alignments that ctc_loss adds up."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import ArrayLike, Lowering, Operator, Static, avals, checks, guards
from jax_ops._core.promotion import standard_promotion
from jax_ops._core.vmaps import map_instances
from jax_ops._lazy import consumers
from jax_ops._lazy.consumers import LogitsLike
from jax_ops._ops.log_probs import log_probs
from jax_ops._speech.batch import Frames, Transcripts, finished, within
from jax_ops._speech.lattice import at_start, behind, by_example

_RUN = 8  # kRun in ctc_align.cc


@standard_promotion
def ctc_align(
    logits: LogitsLike,
    logit_lengths: ArrayLike,
    labels: ArrayLike,
    label_lengths: ArrayLike,
    *,
    blank: int = 0,
) -> tuple[Array, Array]:
    """Forced alignment: the most probable path that spells the labels, and its log-probability.

    Of equally probable paths it takes the one that is further along in the last frame where they
    differ, so labels come early. With no possible alignment the path is -1 throughout and the
    log-probability -inf. An example that is NaN in `ctc_loss` gives -1 and NaN.

    From Viterbi, "Error Bounds for Convolutional Codes and an Asymptotically Optimum Decoding
    Algorithm" (1967).

    Args:
      The arguments are those of `ctc_loss`.

    Returns:
      `[B, T]` int32 classes, with -1 past an example's frames, and `[B]` log-probabilities in
      float32 (float64 for float64 logits). Their derivative is that for the fixed path.

    >>> path, log_prob = jax_ops.ctc_align(jnp.zeros((1, 4, 2)), [3], [[1, 1]], [2])
    >>> print(path, jnp.exp(log_prob).round(3))
    [[ 1  0  1 -1]] [0.125]
    """
    x = checks.floating("logits", consumers.without_linear_form(logits, "ctc_align"))
    frames = Frames.checked("logits", x, "T, K", logit_lengths, None, blank)
    transcripts = Transcripts.checked(frames, labels, label_lengths)
    return frames.as_given(_ctc_align(frames.batched(x), transcripts))


@functools.partial(jax.jit, inline=True)
def _ctc_align(logits: Array, transcripts: Transcripts) -> tuple[Array, Array]:
    logits = avals.following(logits, transcripts.examples())
    frames, counts, bad, labels = transcripts.split_as(logits).for_ctc()
    fixed, blank = lax.stop_gradient(logits), transcripts.frames.blank
    path = _BestPath(fixed, frames, labels, counts, blank).bind()
    real = avals.sharded_as(within(frames, logits.shape[1]), path)
    # Frames are read without a path too, for their NaN.
    total = log_probs(logits, jnp.maximum(path, 0)[..., None], mask=real).sum((1, 2))
    found = ((path >= 0) == real).all(1) & (counts <= frames)
    bad |= jnp.isnan(total)
    log_prob = finished(total + guards.either(found, 0, -np.inf, total.dtype), bad, False)
    log_prob = jnp.where(guards.is_minus_infinity(log_prob), lax.stop_gradient(log_prob), log_prob)
    return jnp.where(jnp.isfinite(log_prob)[:, None], path, -1), log_prob


class _Score(NamedTuple):
    """`Score` in ctc_align.cc."""

    sum: Array
    lost: Array

    def plus(self, x: Array) -> "_Score":
        total = self.sum + x
        added = total - self.sum
        lost = self.lost + ((self.sum - (total - added)) + (x - added))
        return _Score(total, jnp.where(total > -np.inf, lost, 0))

    def beats(self, other: "_Score") -> Array:
        return (self.sum - other.sum) + (self.lost - other.lost) > 0

    def unless(self, condition: Array, other: "_Score") -> "_Score":
        return jax.tree.map(functools.partial(jnp.where, condition), other, self)

    def behind(self) -> "_Score":
        return _Score(behind(self.sum), behind(self.lost, 0))


_States = tuple[_Score, _Score]


class _BestPath(Operator[Array]):
    """Its classes, and -1 past the frames or if there is none."""

    logits: Array
    logit_lengths: Array  # In range, like label_lengths.
    labels: Array
    label_lengths: Array
    blank: Static[int]

    def classes(self) -> Array:
        """The blank, and then each label. Padding is the blank too."""
        labels = jnp.where(
            within(self.label_lengths, self.labels.shape[1]), self.labels, self.blank
        )
        return jnp.pad(labels, [(0, 0), (1, 0)], constant_values=self.blank)

    def scores(self) -> Array:
        """Those of the `classes`. With its largest at 0, no frame swamps another's differences."""
        logits, classes = avals.indexable((self.logits, self.classes()), 1)
        x = jnp.take_along_axis(logits, classes[:, None], 2, mode="promise_in_bounds")
        # XLA would gather once for the maximum, and again for the difference.
        x = lax.optimization_barrier(x).astype(avals.arithmetic_type(x.dtype))
        return x - guards.finite(x.max(2, keepdims=True))

    def formula(self) -> Array:
        """The recurrence of ctc_align.cc. States are numbered blank 0, label 0, blank 1, ..."""
        classes, scores = avals.indexable(self.classes(), 1), self.scores().swapaxes(0, 1)
        real, may_skip = (
            within(self.logit_lengths, len(scores)).T,
            jnp.roll(classes, -1, 1) != classes,
        )

        def step(before: _States, frame: tuple[Array, Array]) -> tuple[_States, Array]:
            (blanks, symbols), (x, is_real), previous = before, frame, before[1].behind()
            from_blank, to_blank = blanks.beats(symbols), previous.beats(blanks)
            symbols = symbols.unless(from_blank, blanks)
            skips = may_skip & previous.beats(symbols)
            after = (
                blanks.unless(to_blank, previous).plus(x[:, :1]),
                symbols.unless(skips, previous).plus(jnp.roll(x, -1, 1)),
            )
            moves = jnp.stack([to_blank, jnp.where(skips, 2, from_blank)], -1).astype(np.int8)
            kept = jax.tree.map(functools.partial(jnp.where, is_real[:, None]), after, before)
            return kept, lax.collapse(moves * is_real[:, None, None], 1)

        def at(x: Array, index: Array) -> Array:
            return jnp.take_along_axis(x, index[:, None], 1)[:, 0]

        zeros = jnp.zeros_like(classes, scores.dtype)
        start = _Score(at_start(zeros), zeros), _Score(zeros - np.inf, zeros)
        (blanks, symbols), moves = lax.scan(step, start, (scores, real))
        on_label = symbols.behind().beats(blanks)
        found = at(on_label | (blanks.sum > -np.inf), self.label_lengths)
        last = 2 * self.label_lengths - at(on_label, self.label_lengths)
        states = lax.scan(lambda s, move: (s - at(move, s), s), last, moves, reverse=True)[1].T
        path = jnp.take_along_axis(classes, jnp.where(states % 2, states // 2 + 1, 0), 1)
        return jnp.where(real.T & found[:, None], path, -1)

    def results(self) -> Array:
        return avals.like(self.logits, np.int32, slice(2))

    def lower(self, lowering: Lowering) -> Array:
        scores, layout = (
            map_instances(_BestPath.scores, lowering.vmaps, self),
            lowering.layout(whole=2),
        )
        examples, (frames, positions) = layout.shape[:-2], scores.shape[-2:]
        results: dict = {
            "path": ((*examples, 1, frames), np.int32),
            "moves": (
                (*examples, (frames + _RUN - 1) // _RUN, _RUN * positions),
                np.uint8,
            ),
            "states": ((*examples, 8, positions * scores.dtype.itemsize), np.uint8),
        }
        operands = by_example(layout, layout.own | {"scores": scores}, 2)
        return layout.call("ctc_align", operands, results, blank=self.blank)["path"][..., 0, :]
