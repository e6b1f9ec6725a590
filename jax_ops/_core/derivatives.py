"""Derivative rules that operators share. Each serves forward mode as well as reverse mode."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._core import avals
from jax_ops._core.avals import Aval
from jax_ops._core.primitive import MaybeArray, Operator, Rule


def make_self_adjoint(op: Operator) -> None:
    """For an operator that is linear and diagonal in its first operand."""

    def jvp(operands: Sequence[Array], tangents: Sequence[MaybeArray], **params: Any) -> Any:
        return op(*operands, **params), op(tangents[0], *operands[1:], **params)

    def transpose(cotangents: Sequence[Array], operands: Sequence[Any], **params: Any) -> Any:
        if any(x is None for x in operands[1:]):
            return None
        return op(*cotangents, *operands[1:], **params)

    op.define_jvp([0], jvp)
    op.define_transpose(transpose)


def pullback_rule(op: Operator, pullback: Rule, forward: Rule | None = None) -> Rule:
    """A JVP rule whose tangents come from the formula, and whose transpose is `pullback`.

    It binds a primitive that is linear in the tangents. Reverse mode never lowers that primitive,
    only its transpose, so `jax.grad` runs the backward kernel.

    Args:
      pullback: `(operands, saved, cotangents, moving, **params)` gives a mapping from each operand
        number in `moving` to its cotangent.
      forward: `(*operands, **params) -> (results, saved)`. By default the results are saved.
    """

    def formula(*values: Array, count: int, moving: tuple[int, ...], options: Any) -> Any:
        given = dict(zip(moving, values[-len(moving) :], strict=True))
        tangents = [given.get(i) for i in range(count)]
        out = op.formula_tangents(values[:count], tangents, **dict(options))
        return [t for t in out if t is not None]

    def results(*values: Aval, count: int, moving: Any, options: Any) -> list[Aval]:
        return list(filter(avals.is_floating, op.results(*values[:count], **dict(options))))

    def transpose(
        cotangents: Any, values: Sequence[Any], *, count: int, moving: Any, options: Any
    ) -> Any:
        split = len(values) - len(moving)
        unknown = tuple(i for i, t in zip(moving, values[split:], strict=True) if t is None)
        out = pullback(values[:count], values[count:split], cotangents, unknown, **dict(options))
        return [out[i] for i in unknown]

    tangent_op = Operator(f"{op.name}_tangent", formula, results)
    tangent_op.define_transpose(transpose)

    def jvp(operands: Sequence[Array], tangents: Sequence[MaybeArray], **params: Any) -> Any:
        outputs, saved = forward(*operands, **params) if forward else [op(*operands, **params)] * 2
        moving = {i: t for i, t in enumerate(tangents) if t is not None}
        out = tangent_op(
            *operands,
            *saved,
            *moving.values(),
            count=len(operands),
            moving=tuple(moving),
            options=tuple(sorted(params.items())),
        )
        remaining = iter(out)
        return outputs, [next(remaining) if avals.is_floating(r) else None for r in outputs]

    return jvp


def or_zeros(cotangent: MaybeArray, like: Array) -> Array:
    return jnp.zeros_like(like) if cotangent is None else cotangent


@jax.custom_jvp
def scale_derivative(x: Array, factor: Array) -> Array:
    """`x`, with its derivative multiplied by `factor`."""
    return x


@scale_derivative.defjvp
def _scale_derivative_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return scale_derivative(*primals), tangents[0] * primals[1]
