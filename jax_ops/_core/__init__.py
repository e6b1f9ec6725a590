"""Primitives, lowering, sharding and checks: all that leans on JAX."""

# First, so that an old jaxlib is reported before an import of its newer parts fails.
from jax_ops._core import backend
from jax_ops._core.checks import ArrayLike
from jax_ops._core.lowering import Lowering
from jax_ops._core.primitive import Operator
from jax_ops._core.records import Named, Record, Static

__all__ = ["ArrayLike", "Lowering", "Named", "Operator", "Record", "Static", "backend"]
