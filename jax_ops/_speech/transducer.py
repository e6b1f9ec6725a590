"""The transducer's loss, from the log-probabilities of the two moves out of each cell.

Cell (t, u) of the lattice is frame t at position u. The blank moves to (t + 1, u), and the next
label moves to (t, u + 1).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Lowering, Named, Operator, avals
from jax_ops._core.derivatives import TimesOrZero
from jax_ops._speech.lattice import as_loss, initial_log_probs, log_add, per_example, shift_right


class TransducerLoss(Operator[Array]):
    log_probs: Array  # The shape is [B, T, L + 1, (blank, next label)], with 0 past the lengths.
    logit_lengths: Array  # Both arrays of lengths are in range.
    label_lengths: Array
    jvp_fields = ("log_probs",)

    def formula(self) -> Array:
        """Runs the forward algorithm, with one step for each anti-diagonal of constant t + u."""
        _, frames, positions, _ = self.log_probs.shape
        u, counts = jnp.arange(positions), self.label_lengths[:, None]
        padded = jnp.pad(avals.safe_to_gather(self.log_probs, 1), [(0, 0), (0, 1), (0, 0), (0, 0)])
        t = jnp.arange(frames + positions - 1)[:, None] - u
        diagonals = jnp.moveaxis(padded[:, jnp.where(t < 0, frames, t).clip(max=frames), u], 1, 0)

        def step(state: Array, diagonal: tuple[Array, Array]) -> tuple[Array, None]:
            t, log_p = diagonal
            is_valid = (t >= 0) & (t < self.logit_lengths[:, None]) & (u <= counts)
            blank, label = state + log_p[..., 0], shift_right(state + log_p[..., 1])
            # A position that is past its last frame keeps its value.
            label = jnp.where(shift_right(is_valid, False), label, -np.inf)
            return log_add(jnp.where(is_valid, blank, state), label), None

        start = initial_log_probs(padded[:, 0, :, 0])
        total = jnp.where(u == counts, lax.scan(step, start, (t, diagonals))[0], 0).sum(1)
        return as_loss(jnp.where(self.logit_lengths > 0, total, -np.inf))

    def results(self) -> Array:
        return avals.like(self.log_probs, dims=slice(1))

    def lower(self, lowering: Lowering) -> Array:
        return self.call(lowering, for_gradient=False)[0]

    def jvp(self, tangents: Named) -> tuple[Array, Array]:
        loss, posteriors = _TransducerPosteriors(self).bind()
        return loss, -TimesOrZero(tangents["log_probs"], posteriors).bind().sum((1, 2, 3))

    def call(self, lowering: Lowering, for_gradient: bool) -> tuple[Array, Array]:
        """Returns the loss and the posteriors, which the kernel writes only `for_gradient`."""
        layout, dtype = lowering.layout(whole=3), self.log_probs.dtype
        examples, positions = layout.shape[:-3], layout.shape[-2]
        results = {
            "loss": ((*examples, 1, 1, 1), dtype),
            "shares": (layout.shape if for_gradient else (*examples, 1, 1, 1), dtype),
            "states": ((*examples, 2, positions, 4), np.dtype(np.uint32)),
        }
        operands = per_example(layout, layout.arrays | {"log_probs": _skewed(self.log_probs, 1)}, 3)
        out = layout.call("rnnt_lattice", operands, results, for_gradient=for_gradient)
        return out["loss"][..., 0, 0, 0], _skewed(out["shares"], -1)


def _skewed(cells: Array, direction: int) -> Array:
    """Rolls position u by `direction * u` frames. The kernel needs anti-diagonals as rows."""
    frames, positions = cells.shape[-3:-1]
    u = jnp.arange(positions, dtype=np.int32)
    t = (jnp.arange(frames, dtype=np.int32)[:, None] - direction * u) % frames
    unsharded = avals.safe_to_gather(cells, cells.ndim - 3)
    rolled = unsharded.at[..., t, u, :].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return avals.safe_to_gather(rolled, cells.ndim - 3)


class _TransducerPosteriors(Operator[tuple[Array, Array]]):
    """Computes the loss, and for each move the posterior probability that a path takes it."""

    primal: TransducerLoss

    def formula(self) -> tuple[Array, Array]:
        loss, pullback = jax.vjp(
            lambda x: self.primal.replace(log_probs=x).formula(), self.primal.log_probs
        )
        return loss, pullback(-jnp.ones_like(loss))[0]

    def results(self) -> tuple[Array, Array]:
        return self.primal.results(), avals.like(self.primal.log_probs)

    def lower(self, lowering: Lowering) -> tuple[Array, Array]:
        return self.primal.call(lowering, for_gradient=True)
