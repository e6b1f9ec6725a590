"""ctc_greedy_decode. XLA's argmax reads the logits once, so there is no kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import ArrayLike, Operator, avals, checks
from jax_ops._core.promotion import standard_promotion
from jax_ops._lazy import consumers
from jax_ops._lazy.consumers import LogitsLike
from jax_ops._speech.batch import Frames, within
from jax_ops._speech.lattice import behind


@standard_promotion
def ctc_greedy_decode(
    logits: LogitsLike, logit_lengths: ArrayLike, *, blank: int = 0
) -> tuple[Array, Array]:
    """Takes each frame's best class, merges runs of one class, and drops the blanks.

    Of equal logits the first class wins. A length out of range, or a NaN in a frame within the
    length, gives that example a length of -1 and no labels.

    This is the best path decoding of Graves et al., "Connectionist Temporal Classification" (2006).

    Args:
      The arguments are those of `ctc_loss`.

    Returns:
      `[B, T]` labels, padded with -1, and their `[B]` lengths. Both are int32.

    >>> logits = jax.nn.one_hot(jnp.array([[2, 2, 0, 2, 1]]), 3)
    >>> print(*jax_ops.ctc_greedy_decode(logits, [5]))
    [[ 2  2  1 -1 -1]] [3]
    """
    x = checks.floating("logits", consumers.without_linear_form(logits, "ctc_greedy_decode"))
    frames = Frames.checked("logits", x, "T, K", logit_lengths, None, blank)
    fixed = avals.following(lax.stop_gradient(frames.batched(x)), frames.lengths)
    return frames.as_given(_GreedyDecode(fixed, frames).bind())


class _GreedyDecode(Operator[tuple[Array, Array]]):
    logits: Array
    frames: Frames

    def formula(self) -> tuple[Array, Array]:
        (lengths, bad), size = self.frames.in_range(), self.logits.shape[1]
        # On the CPU, XLA's argmax takes twice as long in 16 bits.
        wide = self.logits.astype(avals.arithmetic_type(self.logits.dtype))
        best, real = lax.argmax(wide, 2, np.int32), within(lengths, size)
        # argmax finds a NaN if there is one.
        top = jnp.take_along_axis(
            avals.indexable(self.logits, 2), best[..., None], 2, mode="promise_in_bounds"
        )
        bad |= (real & jnp.isnan(top[..., 0])).any(1)
        kept = real & ~bad[:, None] & (best != self.frames.blank) & (best != behind(best, -1))
        places = jnp.where(kept, jnp.cumsum(kept, 1, np.int32) - 1, size)

        def gathered(places: Array, best: Array) -> Array:
            return jnp.full_like(best, -1).at[places].set(best, mode="drop")

        labels = jax.vmap(gathered)(*avals.indexable((places, best), 1))
        return avals.indexable(labels, 1), jnp.where(bad, -1, kept.sum(1, np.int32))

    def results(self) -> tuple[Array, Array]:
        return avals.like(self.logits, np.int32, slice(2)), avals.like(
            self.logits, np.int32, slice(1)
        )
