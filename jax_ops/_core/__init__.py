"""Primitives, lowering, sharding and argument checks: the code that depends on JAX's details."""

# The backend is imported first, so that it reports an old jaxlib before another import fails.
from jax_ops._core import backend
from jax_ops._core.checks import ArrayLike
from jax_ops._core.lowering import Lowering
from jax_ops._core.primitive import Operator
from jax_ops._core.records import Named, Record, Static

__all__ = ["ArrayLike", "Lowering", "Named", "Operator", "Record", "Static", "backend"]
