"""ctc_loss: minus the log of the total probability of every alignment of the labels to the frames.

Operators here start with (logits, logit_lengths, labels, label_lengths), all in range.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import avals, checks
from jax_ops._core.avals import Aval
from jax_ops._core.checks import ArrayLike
from jax_ops._core.derivatives import pullback_rule, scale_derivative
from jax_ops._core.guards import is_minus_infinity, or_nan
from jax_ops._core.launch import Grid, Launch
from jax_ops._core.primitive import Operator
from jax_ops._core.promotion import standard_promotion


@standard_promotion
def ctc_loss(
    logits: ArrayLike,
    logit_lengths: ArrayLike,
    labels: ArrayLike,
    label_lengths: ArrayLike,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
    norm_by_times: bool = False,
    reduction: str = "none",
) -> Array:
    """Connectionist temporal classification (Graves et al., 2006), from raw scores.

    An example's loss is `-log(sum over alignments of prod_t softmax(logits[t])[alignment[t]])`.
    Whatever lies past a length has no effect and gets gradient 0. With no possible alignment the
    loss is +inf and the gradient 0. A length out of range, or a label that is `blank` or outside
    `[0, K)`, makes that example NaN.

    Args:
      logits: `[B, T, K]` floats, not normalised.
      logit_lengths: `[B]` integers in `[0, T]`.
      labels: `[B, L]` integers.
      label_lengths: `[B]` integers in `[0, L]`.
      blank: the class that stands for no label.
      zero_infinity: turns an infinite loss into 0.
      norm_by_times: divides the derivative, but not the loss, by `logit_lengths`.
      reduction: `"none"`, `"sum"`, or `"mean"`, which is `mean(loss / max(label_lengths, 1))`.

    Returns:
      `[B]` losses or a scalar, in float32 (float64 for float64 logits).

    >>> loss = jax_ops.ctc_loss(jnp.zeros((1, 2, 3)), [2], [[1]], [1])
    >>> print(f"{jnp.exp(-loss[0]):.4f}")  # 3 of the 9 paths spell the label.
    0.3333
    """
    x = checks.floating("logits", logits)
    checks.rank("logits", x, 3, 3, "[B, T, K]")
    checks.short_enough("logits", x, 1, "frames")
    checks.short_enough("logits", x, 2, "classes")
    symbols = checks.integers("labels", labels)
    if symbols.ndim != 2 or symbols.shape[0] != x.shape[0]:
        raise ValueError(f"labels must have shape ({x.shape[0]}, L), got {symbols.shape}")
    lengths = []
    for name, value in ("logit_lengths", logit_lengths), ("label_lengths", label_lengths):
        lengths.append(checks.integers(name, value))
        checks.shape(name, lengths[-1], x.shape[:1], "one for each example")
    if not 0 <= checks.static_int("blank", blank) < x.shape[2]:
        raise ValueError(f"blank must be in [0, {x.shape[2]}), a class of logits, got {blank}")
    return _ctc_loss(
        x,
        *map(checks.saturated, (lengths[0], symbols, lengths[1])),
        blank=int(blank),
        zero_infinity=checks.flag("zero_infinity", zero_infinity),
        norm_by_times=checks.flag("norm_by_times", norm_by_times),
        reduction=checks.reduction(reduction),
    )


@functools.partial(
    jax.jit, static_argnames=("blank", "zero_infinity", "norm_by_times", "reduction"), inline=True
)
def _ctc_loss(
    logits: Array,
    frames: Array,
    labels: Array,
    counts: Array,
    *,
    blank: int,
    zero_infinity: bool,
    norm_by_times: bool,
    reduction: str,
) -> Array:
    batch, max_frames, classes = logits.shape
    wrong = (labels < 0) | (labels >= classes) | (labels == blank)
    bad_frames = (frames < 0) | (frames > max_frames)
    bad = bad_frames | (counts < 0) | (counts > labels.shape[1])
    bad |= (wrong & (jnp.arange(labels.shape[1]) < counts[:, None])).any(1)
    frames, counts = jnp.where(bad_frames, max_frames, frames), jnp.where(bad, 0, counts)
    if labels.shape[1] == 0:
        labels = jnp.pad(labels, [(0, 0), (0, 1)])

    [losses] = _loss(avals.following(logits, labels), frames, labels, counts, blank=blank)
    if zero_infinity:
        losses = jnp.where(is_minus_infinity(-losses), 0, losses)
    losses *= or_nan(~bad, 1, losses.dtype)
    if norm_by_times:
        losses = scale_derivative(losses, 1 / jnp.maximum(frames, 1).astype(losses.dtype))
    if reduction == "mean":
        return (losses / jnp.maximum(counts, 1)).sum() / jnp.maximum(batch * 1.0, 1)
    return losses.sum() if reduction == "sum" else losses


def _log_add(a: Array, b: Array) -> Array:
    """logaddexp whose derivatives are 0, not NaN, where both are -inf."""
    top = lax.stop_gradient(jnp.maximum(a, b))
    nothing = top == -np.inf
    top = jnp.where(nothing, 0, top)
    total = jnp.where(nothing, 1, jnp.exp(a - top) + jnp.exp(b - top))
    return jnp.where(nothing, -np.inf, top + jnp.log(total))


def _formula(logits: Array, frames: Array, labels: Array, counts: Array, *, blank: int) -> Any:
    """The recurrence of cuda/ops/ctc_loss.cc, in logarithms."""
    real = jnp.arange(logits.shape[1]) < frames[:, None]
    x = jnp.where(real[..., None], logits.astype(avals.arithmetic_type(logits.dtype)), 0)
    all_masked = (x == -np.inf).all(-1, keepdims=True)
    log_p = jnp.where(all_masked, -np.inf, jax.nn.log_softmax(jnp.where(all_masked, 0, x)))
    labels = jnp.pad(labels.clip(0, x.shape[2] - 1), [(0, 0), (0, 1)])
    may_skip = labels != jnp.roll(labels, 1, axis=1)

    def blank_arrival(blanks: Array, symbols: Array) -> Array:
        return _log_add(blanks, jnp.pad(symbols[:, :-1], [(0, 0), (1, 0)], constant_values=-np.inf))

    def step(state: Any, frame: Any) -> Any:
        (blanks, symbols), (scores, is_real) = state, frame
        arrival = blank_arrival(blanks, symbols)
        emitted = jnp.take_along_axis(scores, labels, axis=1)
        new = (
            arrival + scores[:, blank, None],
            _log_add(symbols, jnp.where(may_skip, arrival, blanks)) + emitted,
        )
        return jax.tree.map(functools.partial(jnp.where, is_real[:, None]), new, state), None

    never = jnp.full_like(labels, -np.inf, x.dtype)
    start = jnp.where(jnp.arange(labels.shape[1]) == 0, 0, never), never
    state, _ = lax.scan(step, start, (log_p.swapaxes(0, 1), real.T))
    loss = -jnp.take_along_axis(blank_arrival(*state), counts[:, None], axis=1)[:, 0]
    loss = jnp.where(loss == np.inf, np.inf, loss)
    return [loss - lax.stop_gradient(jnp.minimum(loss, 0))]


def _saved_types(logits: Any, labels: Any, for_gradient: bool = True) -> list[Any]:
    """The shape, for one example, and dtype of what the forward kernel leaves. See `Saved`."""
    dtype, frames = avals.arithmetic_type(logits.dtype), logits.shape[-2]
    positions = labels.shape[-1] + 1
    # As floats, their -inf and unwritten entries would set off jax.debug_infs and jax.debug_nans.
    bits = np.dtype(f"u{dtype.itemsize}")
    return [
        ((), dtype),
        ((frames, 2), bits),
        ((frames, positions), bits),
        ((2 * frames, 4 * positions) if for_gradient else (1, 1), bits),
        ((1, 2 * positions), np.int32),
    ]


def _by_example(grid: Grid, arrays: Sequence[Array]) -> list[Array]:
    """Gives each array all of the grid's examples, and exactly two dimensions after them."""
    rank = len(grid.shape)
    arrays = [jnp.expand_dims(x, range(rank - 2, 2 * rank - 2 - x.ndim)) for x in arrays]
    return [jnp.broadcast_to(x, grid.shape[:-2] + x.shape[-2:]) for x in arrays]


def _kernel(launch: Launch, *operands: Array, blank: int, for_gradient: bool) -> Any:
    grid = launch.grid(whole=2)
    types = _saved_types(operands[0], operands[2], for_gradient)
    states = (4 if for_gradient else 2, 4 * (operands[2].shape[-1] + 1)), types[0][1]
    loss, *saved, _ = grid.call(
        "ctc_loss",
        _by_example(grid, operands),
        [(grid.shape[:-2] + (shape or (1, 1)), dtype) for shape, dtype in [*types, states]],
        blank=blank,
        for_gradient=for_gradient,
    )
    return [loss[..., 0, 0], *saved] if for_gradient else [loss[..., 0, 0]]


def _saved_results(logits: Aval, frames: Aval, labels: Aval, *_: Any, **__: Any) -> list[Aval]:
    types = _saved_types(logits, labels)
    return [avals.like(logits, dtype, slice(1), shape) for shape, dtype in types]


def _saving_formula(*operands: Array, blank: int) -> Any:
    # The gradient's formula starts from the logits, so it needs none of this.
    types = _saved_types(operands[0], operands[2])[1:]
    unused = [jnp.zeros((operands[0].shape[0], *shape), dtype) for shape, dtype in types]
    return *_formula(*operands, blank=blank), *avals.varying_together(operands[0], *unused)[1:]


def _gradient_formula(*operands: Array, blank: int) -> Any:
    inputs, cotangent = operands[:4], operands[-1]
    return _loss.formula_cotangents(inputs, [0], [cotangent], blank=blank)


def _gradient_kernel(launch: Launch, *operands: Array, blank: int) -> Any:
    grid = launch.grid(whole=2)
    results = [(grid.shape, operands[0].dtype)]
    return grid.call("ctc_gradient", _by_example(grid, operands), results, blank=blank)


_loss = Operator(
    "ctc_loss",
    _formula,
    lambda *operands, **_: _saved_results(*operands)[:1],
    functools.partial(_kernel, for_gradient=False),
)
_saving = Operator(
    "ctc_loss_saving",
    _saving_formula,
    _saved_results,
    functools.partial(_kernel, for_gradient=True),
)
_gradient = Operator(
    "ctc_gradient", _gradient_formula, lambda x, *_, **__: [avals.like(x)], _gradient_kernel
)


def _forward(*operands: Array, blank: int) -> Any:
    saved = _saving(*operands, blank=blank)
    return saved[:1], saved


def _pullback(operands: Any, saved: Any, cotangents: Any, moving: Any, *, blank: int) -> Any:
    return _gradient(*operands, *saved, *cotangents, blank=blank)


_loss.define_jvp([0], pullback_rule(_loss, _pullback, _forward))
