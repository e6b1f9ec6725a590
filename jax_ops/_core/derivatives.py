"""Stock derivatives. Each serves forward mode as well as reverse mode."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import jax
from jax import Array

from jax_ops._core import avals, records
from jax_ops._core.primitive import Operator, Results
from jax_ops._core.records import Named

Saved = TypeVar("Saved")


class SelfAdjoint(Operator[Array]):
    """An operator that is linear and diagonal in its operand `x`."""

    wrt = ("x",)

    def jvp(self, tangents: Named) -> tuple[Array, Array]:
        return self.bind(), self.replace(**tangents).bind()

    def transpose(self, cotangents: Array, unknown: Sequence[str]) -> Named:
        if tuple(unknown) != self.wrt:
            return super().transpose(cotangents, unknown)
        return {"x": self.replace(x=cotangents).bind()}


class WithPullback(Operator[Results], Generic[Results, Saved]):
    """An operator that has a backward kernel.

    Its JVP binds a primitive that is linear in the tangents, and whose lowering is the formula's
    JVP. Reverse mode never lowers that primitive, only its transpose, which is `pullback`.
    """

    def forward(self) -> tuple[Results, Saved]:
        """The results, and what to save. By default, the results again."""
        return (self.bind(),) * 2  # type: ignore[return-value]

    def pullback(self, saved: Saved, cotangents: Results, moving: Sequence[str]) -> Named:
        """A cotangent for each of the operands `moving`, which are among `wrt`."""
        raise NotImplementedError

    def jvp(self, tangents: Named) -> tuple[Results, Results]:
        results, saved = self.forward()
        return results, _Tangent(self, saved, tangents).bind()


class _Tangent(Operator[Results]):
    of: WithPullback
    saved: object
    tangents: Named

    def formula(self) -> Results:
        return Operator.jvp(self.of, self.tangents)[1]

    def results(self) -> Results:
        return jax.tree.map(lambda x: x if avals.is_floating(x) else None, self.of.results())

    def transpose(self, cotangents: Results, unknown: Sequence[str]) -> Named:
        moving = [name.removeprefix("tangents.") for name in unknown]
        return records.prefixed("tangents", self.of.pullback(self.saved, cotangents, moving))


@jax.custom_jvp
def scale_derivative(x: Array, factor: Array) -> Array:
    """`x`, with its derivative multiplied by `factor`."""
    return x


scale_derivative.defjvps(lambda dx, _, x, factor: dx * factor, None)
