"""The derivative of a scalar loss whose kernel writes the gradient in the same pass as the value.

The tangent is the dot product of that saved gradient and the input's tangent. Its transpose scales
the saved gradient in place, which costs nothing for the usual cotangent of 1.
"""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jax_ops._core import avals
from jax_ops._core.guards import times_or_zero
from jax_ops._core.primitive import MaybeArray, Operator, add
from jax_ops._ops.scale import multiply


def _formula(gradient: Array, tangent: Array) -> Any:
    dtype = avals.arithmetic_type(gradient.dtype)
    return [times_or_zero(gradient.astype(dtype), tangent.astype(dtype)).sum()]


def _transpose(cotangents: Sequence[Array], operands: Sequence[Any]) -> Any:
    return None if operands[0] is None else [multiply(operands[0], cotangents[0], in_place=True)]


_dot = Operator("dot", _formula, lambda gradient, _: [avals.wide(gradient, avals.SCALAR)])
_dot.define_transpose(_transpose)


def loss_tangent(loss: Array, gradients: Sequence[Array], tangents: Sequence[MaybeArray]) -> Any:
    """The tangent of `loss`, given a gradient for each of the `tangents` that is not None."""
    total = None
    for gradient, tangent in zip(gradients, (t for t in tangents if t is not None), strict=True):
        total = add(total, _dot(gradient, tangent)[0].astype(loss.dtype))
    return total
