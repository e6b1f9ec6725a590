"""rnnt_loss and linear_rnnt_loss: a lattice over two log-probabilities per row of logits."""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_ops._core import ArrayLike, checks, standard_promotion
from jax_ops._core.derivatives import scale_derivative
from jax_ops._lazy import consumers
from jax_ops._lazy.consumers import LogitsLike
from jax_ops._lazy.logits import LazyLogits
from jax_ops._linear.projection import Projection
from jax_ops._loss.driver import NO_LABELS, Driver
from jax_ops._loss.operators import SKIP_ROW
from jax_ops._loss.source import LogitsSource
from jax_ops._row_losses.log_probs import log_probs_of
from jax_ops._speech.batch import Frames, Transcripts, finalize_losses, length_mask
from jax_ops._speech.transducer import TransducerLoss


@standard_promotion
def rnnt_loss(
    logits: LogitsLike,
    logit_lengths: ArrayLike,
    labels: ArrayLike,
    label_lengths: ArrayLike,
    *,
    blank: int = 0,
    fastemit: ArrayLike = 0.0,
    zero_infinity: bool = False,
    reduction: str = "none",
) -> Array:
    """Computes the transducer (RNN-T) loss from the joint network's logits.

    In cell `(t, u)` a path emits label `u` and goes to `(t, u + 1)`, or emits the blank and goes to
    `(t + 1, u)`, with the probabilities `softmax(logits[t, u])`. An example's loss is minus the log
    of the total probability of the paths from `(0, 0)` that emit all its labels and end with a
    blank in its last frame.

    Cells past the lengths are not read, and get gradient 0. With no frames, or no path of nonzero
    probability, the loss is +inf and the gradient 0. A length out of range, or a label that is
    `blank` or outside `[0, K)`, makes that example NaN.

    The loss is from Graves, "Sequence Transduction with Recurrent Neural Networks" (2012), and
    `fastemit` is from Yu et al., "FastEmit" (2021).

    Args:
      logits: `[B, T, L + 1, K]` floats, not normalized. For one example, leave B out everywhere.
        `LazyLogits` run as `linear_rnnt_loss`.
      logit_lengths: `[B]` integers in `[0, T]`.
      labels: `[B, L]` integers.
      label_lengths: `[B]` integers in `[0, L]`.
      blank: the class that stands for no label.
      fastemit: a scalar of at least 0, which may be traced. The derivative through the labels'
        log-probabilities is multiplied by `1 + fastemit`, and the loss stays as it is.
      zero_infinity: whether to turn an infinite loss into 0.
      reduction: `"none"`, `"sum"`, or `"mean"`, which is the plain mean over the batch.

    Returns:
      `[B]` losses or a scalar, in float32 (float64 for float64 logits).

    >>> loss = jax_ops.rnnt_loss(jnp.zeros((1, 2, 2, 3)), [2], [[1]], [1])
    >>> print(f"{27 * jnp.exp(-loss[0]):.4f}")  # Two paths, of three moves each.
    2.0000
    """
    x = logits if isinstance(logits, LazyLogits) else checks.floating("logits", logits)
    frames = Frames.checked("logits", x, "T, L + 1, K", logit_lengths, None, blank)
    transcripts = Transcripts.checked(frames, labels, label_lengths)
    source, softcap, _, scale = consumers.resolved(x, None, None, allows_padding=False)
    return _checked_loss(
        "logits", source, transcripts, fastemit, zero_infinity, reduction, softcap, scale
    )


@standard_promotion
def linear_rnnt_loss(
    hidden: ArrayLike,
    kernel: ArrayLike,
    logit_lengths: ArrayLike,
    labels: ArrayLike,
    label_lengths: ArrayLike,
    *,
    blank: int = 0,
    fastemit: ArrayLike = 0.0,
    zero_infinity: bool = False,
    reduction: str = "none",
    bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    transpose_kernel: bool = False,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    vocabulary_axes: str | Sequence[str] | None = None,
) -> Array:
    """Computes `rnnt_loss(hidden @ kernel + bias, ...)`, with one chunk of logits at a time.

    The logits are not rounded to 16 bits, and cells past the lengths are skipped. The value takes
    one matmul, and the gradients take three more.

    Args:
      hidden: `[B, T, L + 1, H]` floats, the joint network's last activations.
      kernel: `[H, K]` floats.
      The arguments from `bias` on are those of `linear_cross_entropy`, where a cell is a row. The
      others are those of `rnnt_loss`.

    >>> hidden, kernel = jnp.ones((2, 2, 8)), jnp.zeros((8, 3))
    >>> print(f"{jax_ops.linear_rnnt_loss(hidden, kernel, 2, [1], 1):.4f}")
    2.6027
    """
    head = Projection.checked(
        hidden,
        kernel,
        bias,
        chunk_size,
        transpose_kernel=transpose_kernel,
        compute_dtype=compute_dtype,
        logits_dtype=logits_dtype,
        vocabulary_axes=vocabulary_axes,
    )
    classes = head.logits_type()[1]
    frames = Frames.checked("hidden", head.hidden, "T, L + 1, H", logit_lengths, classes, blank)
    transcripts = Transcripts.checked(frames, labels, label_lengths)
    return _checked_loss("hidden", head, transcripts, fastemit, zero_infinity, reduction)


def _checked_loss(
    name: str,
    source: LogitsSource,
    transcripts: Transcripts,
    fastemit: object,
    zero_infinity: object,
    reduction: object,
    softcap: float | None = None,
    logits_scale: Array | None = None,
) -> Array:
    """Checks the options that both functions share, and computes the loss.

    `softcap` and `logits_scale` come from the model, if its logits are lazy.
    """
    batched = transcripts.frames.batched
    if isinstance(source, Projection):
        source = source.replace(hidden=batched(source.hidden), is_transducer=True)
    else:
        source = jax.tree.map(batched, source)
    positions, labels = source.rows.shape[-1], transcripts.labels.shape[-1]
    if positions != labels + 1:
        raise ValueError(
            f"{name} must have L + 1 = {labels + 1} positions before its last dimension, "
            f"because labels has L = {labels}, got {positions}"
        )
    checked_fastemit = checks.not_negative("fastemit", fastemit, source.rows.dtype)
    return _rnnt_loss(
        source,
        transcripts,
        None if checks.is_known(checked_fastemit, 0) else checked_fastemit,
        logits_scale,
        softcap=softcap,
        zero_infinity=checks.flag("zero_infinity", zero_infinity),
        reduction=checks.reduction(reduction),
    )


@functools.partial(jax.jit, static_argnames=("softcap", "zero_infinity", "reduction"), inline=True)
def _rnnt_loss(
    source: LogitsSource,
    transcripts: Transcripts,
    fastemit: Array | None,
    logits_scale: Array | None,
    *,
    softcap: float | None,
    zero_infinity: bool,
    reduction: str,
) -> Array:
    source = source.adopt_sharding(transcripts.batch_aval())
    transcripts = transcripts.with_batch_sharding(source.rows)
    frames, counts, invalid = transcripts.validated()
    _, max_frames, positions = source.rows.shape
    # A cell's two ids are the blank and the next label. Moves past the lengths are ignored.
    blanks = jnp.where(length_mask(counts + 1, positions), transcripts.frames.blank, SKIP_ROW)
    labels = jnp.pad(transcripts.labels, [(0, 0), (0, 1)])
    moves = jnp.stack([blanks, jnp.where(length_mask(counts, positions), labels, SKIP_ROW)], -1)
    ids = jnp.where(
        length_mask(frames, max_frames)[..., None, None], moves[:, None].astype(np.int32), SKIP_ROW
    )

    driver = Driver.checked(
        source, NO_LABELS, None, SKIP_ROW, softcap, "none", None, logits_scale=logits_scale
    )
    log_probs = cast(Array, log_probs_of(driver, ids, None, False))
    if fastemit is not None:
        invalid |= jnp.isnan(fastemit)
        factors = 1 + fastemit * jnp.arange(2, dtype=fastemit.dtype).reshape(1, 1, 1, 2)
        log_probs = scale_derivative(log_probs, factors)
    losses = finalize_losses(
        TransducerLoss(log_probs, frames, counts).bind(), invalid, zero_infinity
    )
    return transcripts.frames.reduced(losses, reduction)
