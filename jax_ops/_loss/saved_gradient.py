"""The derivative of a scalar loss whose kernel writes the gradient in the same pass as the value.

The tangent is the dot product of that saved gradient and the input's tangent. Its transpose scales
the saved gradient in place, which costs nothing for the usual cotangent of 1.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jax_ops._affine import multiply
from jax_ops._core import Named, Operator, avals, guards


class _Dot(Operator[Array]):
    gradient: Array
    tangent: Array

    def formula(self) -> Array:
        dtype = avals.arithmetic_type(self.gradient.dtype)
        return guards.times_or_zero(self.gradient.astype(dtype), self.tangent.astype(dtype)).sum()

    def results(self) -> Array:
        return avals.wide(self.gradient, avals.SCALAR)

    def transpose(self, cotangents: Array, unknown: Sequence[str]) -> Named:
        if "gradient" in unknown:
            return super().transpose(cotangents, unknown)
        return {"tangent": multiply(self.gradient, cotangents, in_place=True)}


def loss_tangent(loss: Array, gradients: Named, tangents: Named) -> Array:
    dots = (_Dot(gradients[name], t).bind().astype(loss.dtype) for name, t in tangents.items())
    return functools.reduce(jnp.add, dots)
