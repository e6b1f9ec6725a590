"""ctc_loss: minus the log of the total probability of every alignment of labels to frames."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import (
    ArrayLike,
    Lowering,
    Named,
    Operator,
    avals,
    checks,
    guards,
    standard_promotion,
)
from jax_ops._core.derivatives import WithPullback, scale_derivative
from jax_ops._lazy.consumers import LogitsLike, dense_logits
from jax_ops._speech.batch import CtcOperands, Frames, Transcripts, finalize_losses, length_mask
from jax_ops._speech.lattice import as_loss, initial_log_probs, log_add, per_example, shift_right

_Pair = tuple[Array, Array]
# The gradient kernel reads these results of the forward kernel. See `Residuals` in ctc_loss.cc.
_SAVED = "loss", "normalizers", "emissions", "arrivals", "links"


@standard_promotion
def ctc_loss(
    logits: LogitsLike,
    logit_lengths: ArrayLike,
    labels: ArrayLike,
    label_lengths: ArrayLike,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
    norm_by_times: bool = False,
    reduction: str = "none",
) -> Array:
    """Computes the connectionist temporal classification (CTC) loss from logits.

    An example's loss is `-log(sum over alignments of prod_t softmax(logits[t])[alignment[t]])`.
    Whatever lies past a length has no effect and gets gradient 0. With no possible alignment the
    loss is +inf and the gradient 0. A length out of range, or a label that is `blank` or outside
    `[0, K)`, makes that example NaN.

    The loss is from Graves et al., "Connectionist Temporal Classification: Labelling Unsegmented
    Sequence Data with Recurrent Neural Networks" (2006).

    Args:
      logits: `[B, T, K]` floats, not normalized. For one example, leave B out everywhere.
      logit_lengths: `[B]` integers in `[0, T]`.
      labels: `[B, L]` integers.
      label_lengths: `[B]` integers in `[0, L]`.
      blank: the class that stands for no label.
      zero_infinity: whether to turn an infinite loss into 0.
      norm_by_times: whether to divide the derivative, but not the loss, by `logit_lengths`.
      reduction: `"none"`, `"sum"`, or `"mean"`, which is `mean(loss / max(label_lengths, 1))`.

    Returns:
      `[B]` losses or a scalar, in float32 (float64 for float64 logits).

    >>> loss = jax_ops.ctc_loss(jnp.zeros((1, 2, 3)), [2], [[1]], [1])
    >>> print(f"{jnp.exp(-loss[0]):.4f}")  # 3 of the 9 paths spell the label.
    0.3333
    """
    x = dense_logits(logits, "ctc_loss")
    frames = Frames.checked("logits", x, "T, K", logit_lengths, None, blank)
    return _ctc_loss(
        frames.batched(x),
        Transcripts.checked(frames, labels, label_lengths),
        zero_infinity=checks.flag("zero_infinity", zero_infinity),
        norm_by_times=checks.flag("norm_by_times", norm_by_times),
        reduction=checks.reduction(reduction),
    )


@functools.partial(
    jax.jit, static_argnames=("zero_infinity", "norm_by_times", "reduction"), inline=True
)
def _ctc_loss(
    logits: Array,
    transcripts: Transcripts,
    *,
    zero_infinity: bool,
    norm_by_times: bool,
    reduction: str,
) -> Array:
    op, invalid = _CtcLoss.of(logits, transcripts)
    losses = finalize_losses(op.bind(), invalid, zero_infinity)
    if norm_by_times:
        losses = scale_derivative(losses, 1 / jnp.maximum(op.logit_lengths, 1).astype(losses.dtype))
    if reduction == "mean":
        losses /= jnp.maximum(op.label_lengths, 1)
    return transcripts.frames.reduced(losses, reduction)


class _CtcLoss(CtcOperands, WithPullback[Array, Named]):
    jvp_fields = ("logits",)

    def formula(self) -> Array:
        """Runs the recurrence of cuda/shared/ctc_lattice.h on log-probabilities."""
        logits, labels = avals.safe_to_gather((self.logits, self.labels), 1)
        is_frame = length_mask(self.logit_lengths, logits.shape[1])
        x = jnp.where(is_frame[..., None], logits.astype(avals.arithmetic_type(logits.dtype)), 0)
        all_masked = (x == -np.inf).all(-1, keepdims=True)
        log_p = jnp.where(all_masked, -np.inf, jax.nn.log_softmax(jnp.where(all_masked, 0, x)))
        labels = jnp.pad(labels.clip(0, x.shape[2] - 1), [(0, 0), (0, 1)])
        may_skip = labels != jnp.roll(labels, 1, axis=1)

        def blank_arrival(on_blank: Array, on_label: Array) -> Array:
            return log_add(on_blank, shift_right(on_label))

        def step(state: _Pair, frame: _Pair) -> tuple[_Pair, None]:
            (on_blank, on_label), (emissions, is_valid) = state, frame
            arrival = blank_arrival(on_blank, on_label)
            label_emissions = jnp.take_along_axis(emissions, labels, axis=1)
            new = (
                arrival + emissions[:, self.blank, None],
                log_add(on_label, jnp.where(may_skip, arrival, on_blank)) + label_emissions,
            )
            return jax.tree.map(functools.partial(jnp.where, is_valid[:, None]), new, state), None

        impossible = jnp.full_like(labels, -np.inf, x.dtype)
        start = initial_log_probs(impossible), impossible
        final = blank_arrival(*lax.scan(step, start, (log_p.swapaxes(0, 1), is_frame.T))[0])
        return as_loss(jnp.take_along_axis(final, self.label_lengths[:, None], axis=1)[:, 0])

    def results(self) -> Array:
        return avals.arithmetic_like(self.logits, slice(1))

    def lower(self, lowering: Lowering) -> Array:
        return self.call(lowering, for_gradient=False)["loss"]

    def forward(self, wrt: Sequence[str]) -> tuple[Array, Named]:
        saved = _CtcForward(self).bind()
        return saved["loss"], saved

    def pullback(self, saved: Named, cotangents: Array, wrt: Sequence[str]) -> Named:
        return {"logits": _CtcGradient(self, saved, cotangents).bind()}

    def result_types(self, for_gradient: bool) -> dict[str, tuple[avals.Shape, np.dtype]]:
        """Returns the dtype of each result of the forward kernel, and its shape for one example."""
        dtype, frames = avals.arithmetic_type(self.logits.dtype), self.logits.shape[-2]
        # The saved floats are typed as integers, because their -inf and unwritten entries would set
        # off jax.debug_infs and jax.debug_nans.
        bits, positions = np.dtype(f"u{dtype.itemsize}"), self.labels.shape[-1] + 1
        return {
            "loss": ((), dtype),
            "normalizers": ((frames, 2), bits),
            "emissions": ((frames, positions), bits),
            "arrivals": ((2 * frames, 4 * positions) if for_gradient else (1, 1), bits),
            "links": ((1, 2 * positions), np.dtype(np.int32)),
            "states": ((4 if for_gradient else 2, 4 * positions), dtype),
        }

    def call(self, lowering: Lowering, for_gradient: bool) -> Named:
        """Returns the loss and the buffers that the gradient kernel reads."""
        layout, types = lowering.layout(whole=2), self.result_types(for_gradient).items()
        results = {
            name: (layout.shape[:-2] + (shape or (1, 1)), dtype) for name, (shape, dtype) in types
        }
        operands = per_example(layout, layout.arrays, 2)
        out = layout.call(
            "ctc_loss", operands, results, blank=self.blank, for_gradient=for_gradient
        )
        return {name: out[name] for name in _SAVED} | {"loss": out["loss"][..., 0, 0]}


class _CtcForward(Operator[Named]):
    """Computes the loss, and saves what the gradient kernel needs."""

    primal: _CtcLoss

    def formula(self) -> Named:
        # The gradient's formula starts from the logits, so the other buffers can be zeros.
        zeros = [jnp.zeros(x.shape, x.dtype) for x in self.results().values()]
        _, *unused = avals.match_varying_axes(self.primal.logits, *zeros)
        return dict(zip(self.results(), unused, strict=True)) | {"loss": self.primal.formula()}

    def results(self) -> Named:
        return {
            name: avals.like(self.primal.logits, dtype, slice(1), shape)
            for name, (shape, dtype) in self.primal.result_types(True).items()
            if name in _SAVED
        }

    def lower(self, lowering: Lowering) -> Named:
        return self.primal.call(lowering, for_gradient=True)


class _CtcGradient(Operator[Array]):
    """Computes the cotangent of the logits from the saved buffers."""

    primal: _CtcLoss
    saved: Named
    cotangent: Array

    def formula(self) -> Array:
        gradient = self.primal.transpose(self.cotangent, ["logits"])["logits"]
        return guards.masked_by(avals.expand_trailing(self.cotangent, gradient), gradient)

    def lower(self, lowering: Lowering) -> Array:
        layout = lowering.layout(whole=2)
        out = {"gradient": (layout.shape, self.primal.logits.dtype)}
        operands = per_example(layout, layout.arrays, 2)
        return layout.call("ctc_gradient", operands, out, blank=self.primal.blank)["gradient"]
