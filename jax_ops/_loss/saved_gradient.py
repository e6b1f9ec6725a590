"""The derivative of a scalar loss whose kernel writes the gradient in the same pass as the value.

The tangent is the dot product of that saved gradient and the input's tangent. Its transpose scales
the saved gradient, which costs nothing for the usual cotangent of 1.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jax_ops._affine import multiply
from jax_ops._core import Named, Operator, Static, avals, guards
from jax_ops._core.derivatives import TimesOrZero


class _Dot(Operator[Array]):
    """Computes the dot product of a saved gradient and a tangent."""

    gradient: Array
    tangent: Array
    in_place: Static[bool]

    def formula(self) -> Array:
        dtype = avals.arithmetic_type(self.gradient.dtype)
        return guards.times_or_zero(self.gradient.astype(dtype), self.tangent.astype(dtype)).sum()

    def results(self) -> Array:
        return avals.arithmetic_like(self.gradient, avals.SCALAR)

    def transpose(self, cotangents: Array, unknown: Sequence[str]) -> Named:
        if "gradient" in unknown:
            return super().transpose(cotangents, unknown)
        if self.in_place:
            return {"tangent": multiply(self.gradient, cotangents, in_place=True)}
        return {"tangent": rescaled(self.gradient, cotangents)}


def rescaled(gradient: Array, cotangent: Array) -> Array:
    """Returns `cotangent * gradient` in jax.numpy, so that XLA can fuse it.

    `cotangent` has some of the leading dimensions of `gradient`.
    """
    factor = jnp.broadcast_to(avals.expand_trailing(cotangent, gradient), gradient.shape)
    return TimesOrZero(avals.sharded_as(factor, gradient), gradient).bind().astype(gradient.dtype)


def loss_tangent(loss: Array, gradients: Named, tangents: Named, in_place: bool = True) -> Array:
    """Returns the tangent of `loss`, which is the sum of each gradient's dot with its tangent.

    With `in_place`, the transpose scales a gradient with a kernel. That kernel stops XLA from
    turning an all-reduce of the gradient into a reduce-scatter.
    """
    dots = (_Dot(gradients[n], t, in_place).bind().astype(loss.dtype) for n, t in tangents.items())
    return functools.reduce(jnp.add, dots)
