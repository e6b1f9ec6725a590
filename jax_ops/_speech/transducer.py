"""The transducer's lattice, from the log-probabilities of each cell's two moves."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Lowering, Named, Operator, avals
from jax_ops._core.derivatives import ZeroWins
from jax_ops._speech.lattice import as_loss, at_start, behind, by_example, log_add


class TransducerLoss(Operator[Array]):
    log_probs: Array  # [B, T, L + 1, (blank, next label)], and 0 past the lengths.
    logit_lengths: Array  # In range, like label_lengths.
    label_lengths: Array
    jvp_fields = ("log_probs",)

    def formula(self) -> Array:
        """A step takes the cells with one value of t + u."""
        _, frames, positions, _ = self.log_probs.shape
        u, counts = jnp.arange(positions), self.label_lengths[:, None]
        padded = jnp.pad(avals.indexable(self.log_probs, 1), [(0, 0), (0, 1), (0, 0), (0, 0)])
        t = jnp.arange(frames + positions - 1)[:, None] - u
        diagonals = jnp.moveaxis(padded[:, jnp.where(t < 0, frames, t).clip(max=frames), u], 1, 0)

        def step(state: Array, diagonal: tuple[Array, Array]) -> tuple[Array, None]:
            t, log_p = diagonal
            is_real = (t >= 0) & (t < self.logit_lengths[:, None]) & (u <= counts)
            blank, label = state + log_p[..., 0], behind(state + log_p[..., 1])
            # A position that has had its last frame keeps its value.
            label = jnp.where(behind(is_real, False), label, -np.inf)
            return log_add(jnp.where(is_real, blank, state), label), None

        start = at_start(padded[:, 0, :, 0])
        total = jnp.where(u == counts, lax.scan(step, start, (t, diagonals))[0], 0).sum(1)
        return as_loss(jnp.where(self.logit_lengths > 0, total, -np.inf))

    def results(self) -> Array:
        return avals.like(self.log_probs, dims=slice(1))

    def lower(self, lowering: Lowering) -> Array:
        return self.call(lowering, for_gradient=False)[0]

    def jvp(self, tangents: Named) -> tuple[Array, Array]:
        loss, shares = _TransducerShares(self).bind()
        return loss, -ZeroWins(tangents["log_probs"], shares).bind().sum((1, 2, 3))

    def call(self, lowering: Lowering, for_gradient: bool) -> tuple[Array, Array]:
        layout, dtype = lowering.layout(whole=3), self.log_probs.dtype
        examples, positions = layout.shape[:-3], layout.shape[-2]
        results = {
            "loss": ((*examples, 1, 1, 1), dtype),
            "shares": (layout.shape if for_gradient else (*examples, 1, 1, 1), dtype),
            "states": ((*examples, 2, positions, 4), np.dtype(np.uint32)),
        }
        operands = by_example(layout, layout.own | {"log_probs": _sheared(self.log_probs, 1)}, 3)
        out = layout.call("rnnt_lattice", operands, results, for_gradient=for_gradient)
        return out["loss"][..., 0, 0, 0], _sheared(out["shares"], -1)


def _sheared(cells: Array, direction: int) -> Array:
    """Rolls position u by u frames. The kernel wants the cells of one step in one row."""
    frames, positions = cells.shape[-3:-1]
    u = jnp.arange(positions, dtype=np.int32)
    t = (jnp.arange(frames, dtype=np.int32)[:, None] - direction * u) % frames
    whole = avals.indexable(cells, cells.ndim - 3)
    rolled = whole.at[..., t, u, :].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return avals.indexable(rolled, cells.ndim - 3)


class _TransducerShares(Operator[tuple[Array, Array]]):
    """The loss, and the share of the paths' probability that takes each move."""

    of: TransducerLoss

    def formula(self) -> tuple[Array, Array]:
        loss, pullback = jax.vjp(
            lambda x: self.of.replace(log_probs=x).formula(), self.of.log_probs
        )
        return loss, pullback(-jnp.ones_like(loss))[0]

    def results(self) -> tuple[Array, Array]:
        return self.of.results(), avals.like(self.of.log_probs)

    def lower(self, lowering: Lowering) -> tuple[Array, Array]:
        return self.of.call(lowering, for_gradient=True)
