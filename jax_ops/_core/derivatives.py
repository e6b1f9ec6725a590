"""Stock derivatives. Each serves forward mode as well as reverse mode."""

import functools
from collections.abc import Sequence
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_ops._core import avals, guards, records
from jax_ops._core.primitive import Operator, Results
from jax_ops._core.promotion import standard_promotion
from jax_ops._core.records import Named

Saved = TypeVar("Saved")


class SelfAdjoint(Operator[Array]):
    """An operator that is linear and diagonal in its operand `x`."""

    jvp_fields = ("x",)

    def jvp(self, tangents: Named) -> tuple[Array, Array]:
        return self.bind(), self.replace(**tangents).bind()

    def transpose(self, cotangents: Array, unknown: Sequence[str]) -> Named:
        if tuple(unknown) != self.jvp_fields:
            return super().transpose(cotangents, unknown)
        return {"x": self.replace(x=cotangents).bind()}


class WithPullback(Operator[Results], Generic[Results, Saved]):
    """An operator that has a backward kernel.

    Its JVP binds a primitive that is linear in the tangents, and whose lowering is the formula's
    JVP. Reverse mode never lowers that primitive, only its transpose, which is `pullback`.
    """

    def forward(self, wrt: Sequence[str]) -> tuple[Results, Saved]:
        """The results, and what to save for `pullback`. By default, the results again."""
        return (self.bind(),) * 2  # type: ignore[return-value]

    def pullback(self, saved: Saved, cotangents: Results, wrt: Sequence[str]) -> Named:
        """A cotangent for each of the operands `moving`, which are among `wrt`."""
        raise NotImplementedError

    def jvp(self, tangents: Named) -> tuple[Results, Results]:
        results, saved = self.forward(list(tangents))
        return results, _Tangent(self, saved, tangents).bind()


class _Tangent(Operator[Results]):
    of: WithPullback
    saved: object
    tangents: Named

    def formula(self) -> Results:
        return Operator.jvp(self.of, self.tangents)[1]

    def results(self) -> Results:
        return jax.tree.map(lambda x: x if avals.is_floating(x) else None, self.of.results())

    def shared_cotangents(self) -> list[str]:
        return [f"tangents.{name}" for name in self.of.shared_cotangents()]

    def transpose(self, cotangents: Results, unknown: Sequence[str]) -> Named:
        wrt = [name.removeprefix("tangents.") for name in unknown]
        return records.prefixed("tangents", self.of.pullback(self.saved, cotangents, wrt))


class ZeroWins(SelfAdjoint):
    """`x * factor`, where a tangent or cotangent `x` of 0 wins over a NaN or infinite factor."""

    x: Array
    factor: Array  # It broadcasts to x.

    def formula(self) -> Array:
        return guards.times_or_zero(self.x, self.factor).astype(self.x.dtype)


@jax.custom_jvp
def product(a: Array, b: Array) -> Array:
    """`a * b` for arrays of one shape. A cotangent of 0 gives both of them 0, even beside NaN."""
    return a * b


@functools.partial(product.defjvp, symbolic_zeros=True)
@standard_promotion
def _product_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    pairs = zip(tangents, primals[::-1], strict=True)
    terms = (ZeroWins(*pair).bind() for pair in pairs if not isinstance(pair[0], SymbolicZero))
    return product(*primals), functools.reduce(jnp.add, terms)


@jax.custom_jvp
def stand_in(x: Array, where: Array) -> Array:
    """`x` with the value 1 at `where`. Its derivative is that of `x` everywhere."""
    return jnp.where(where, jnp.ones_like(x), x)


stand_in.defjvps(lambda dx, *_: dx, None)


@jax.custom_jvp
def scale_derivative(x: Array, factor: Array) -> Array:
    """`x`, with its derivative multiplied by `factor`."""
    return x


scale_derivative.defjvps(lambda dx, _, x, factor: ZeroWins(dx, factor).bind(), None)
