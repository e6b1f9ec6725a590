"""ctc_greedy_decode, which has no kernel because XLA's argmax already reads the logits once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import ArrayLike, Operator, avals, standard_promotion
from jax_ops._lazy.consumers import LogitsLike, dense_logits
from jax_ops._speech.batch import Frames, length_mask
from jax_ops._speech.lattice import shift_right


@standard_promotion
def ctc_greedy_decode(
    logits: LogitsLike, logit_lengths: ArrayLike, *, blank: int = 0
) -> tuple[Array, Array]:
    """Takes each frame's best class, merges runs of one class, and drops the blanks.

    If logits are equal, the first class wins. An example gets a length of -1 and no labels if its
    length is out of range, or if a frame within its length holds a NaN.

    This is the best path decoding of Graves et al., "Connectionist Temporal Classification" (2006).

    Args:
      The arguments are those of `ctc_loss`.

    Returns:
      `[B, T]` labels, padded with -1, and their `[B]` lengths. Both are int32.

    >>> logits = jax.nn.one_hot(jnp.array([[2, 2, 0, 2, 1]]), 3)
    >>> print(*jax_ops.ctc_greedy_decode(logits, [5]))
    [[ 2  2  1 -1 -1]] [3]
    """
    x = dense_logits(logits, "ctc_greedy_decode")
    frames = Frames.checked("logits", x, "T, K", logit_lengths, None, blank)
    constant_logits = avals.adopt_sharding(lax.stop_gradient(frames.batched(x)), frames.lengths)
    return frames.unbatched(_GreedyDecode(constant_logits, frames).bind())


class _GreedyDecode(Operator[tuple[Array, Array]]):
    logits: Array
    frames: Frames

    def formula(self) -> tuple[Array, Array]:
        (lengths, invalid), max_frames = self.frames.validated(), self.logits.shape[1]
        # On the CPU, XLA's argmax takes twice as long in 16 bits.
        logits = self.logits.astype(avals.arithmetic_type(self.logits.dtype))
        best, is_frame = lax.argmax(logits, 2, np.int32), length_mask(lengths, max_frames)
        # argmax picks a NaN if there is one, so only the logit that it picked needs checking.
        max_logit = jnp.take_along_axis(
            avals.safe_to_gather(self.logits, 2), best[..., None], 2, mode="promise_in_bounds"
        )
        invalid |= (is_frame & jnp.isnan(max_logit[..., 0])).any(1)
        kept = (
            is_frame
            & ~invalid[:, None]
            & (best != self.frames.blank)
            & (best != shift_right(best, -1))
        )
        destinations = jnp.where(kept, jnp.cumsum(kept, 1, np.int32) - 1, max_frames)

        def compacted(destinations: Array, best: Array) -> Array:
            return jnp.full_like(best, -1).at[destinations].set(best, mode="drop")

        labels = jax.vmap(compacted)(*avals.safe_to_gather((destinations, best), 1))
        return avals.safe_to_gather(labels, 1), jnp.where(invalid, -1, kept.sum(1, np.int32))

    def results(self) -> tuple[Array, Array]:
        labels = avals.like(self.logits, np.int32, slice(2))
        return labels, avals.like(labels, dims=slice(1))
