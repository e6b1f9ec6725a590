"""The derivative of a `ReducedLoss` whose vmap has become more rows.

The rows of one instance of the vmap are a group, and each group has its sum and its cotangent. One
`SinglePass` serves all groups, so its gradient for an array that they share, such as a linear
head's matrix, is already summed over them. That gradient can be rescaled only if the groups'
cotangents are equal. Otherwise the pass runs again, with the cotangents folded into the weights.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
from jax import Array, lax

from jax_ops._core import Lowering, Named, Operator, avals, guards, records
from jax_ops._loss.saved_gradient import rescaled

if TYPE_CHECKING:
    from jax_ops._loss.operators import SinglePass


class GroupTangents(Operator[Array]):
    """Computes the tangent of each group's sum. It is linear in the source's `tangents`."""

    single_pass: "SinglePass"
    gradients: Named  # These come from `single_pass`.
    tangents: Named

    def formula(self) -> Array:
        tangents = records.prefixed("forward_pass.source", self.tangents)
        return Operator.jvp(self.single_pass.reduced_loss, tangents)[1].loss

    def results(self) -> Array:
        return self.single_pass.reduced_loss.results().loss

    def transpose(self, cotangents: Array, unknown: Sequence[str]) -> Named:
        shared = {name: self.gradients[name] for name in records.last_names(unknown)}
        name = self.single_pass.reduced_loss.forward_pass.source.row_array
        out = {name: rescaled(shared.pop(name), cotangents)} if name in shared else {}
        if shared:
            out |= _SharedGradients(self.single_pass, shared, cotangents).bind()
        return records.prefixed("tangents", out)


class _SharedGradients(Operator[Named]):
    """Computes the cotangents of the arrays that the groups share."""

    single_pass: "SinglePass"
    gradients: Named  # These are right for a cotangent of 1 in every group.
    cotangents: Array

    def _reweighted_pass(self) -> "SinglePass":
        loss = self.single_pass.reduced_loss
        weights = guards.times_or_zero(
            avals.expand_trailing(self.cotangents, loss.weights), loss.weights
        )
        return self.single_pass.replace(
            reduced_loss=loss.replace(weights=weights, aux_statistics=()),
            wrt=tuple(self.gradients),
            is_fallback=True,
        )

    def formula(self) -> Named:
        return self._reweighted_pass().bind().gradients

    def results(self) -> Named:
        return jax.tree.map(avals.like, self.gradients)

    def lower(self, lowering: Lowering) -> Named | None:
        """Skips the matmuls if the cotangents are equal, as after a sum or mean over the groups."""
        if lowering.vmaps:
            return None
        common = self.cotangents.max()

        def recompute() -> Named:
            out = self._reweighted_pass().lower(lowering) or self._reweighted_pass().formula()
            # The lowering's shard_map forgets which of the caller's manual axes a result varies on.
            return {
                name: avals.match_varying_axes(x, common)[0] for name, x in out.gradients.items()
            }

        return lax.cond(
            (self.cotangents == common).all(),
            lambda: {name: rescaled(x, common) for name, x in self.gradients.items()},
            recompute,
        )
