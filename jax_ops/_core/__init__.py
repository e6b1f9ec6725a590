"""Primitives, lowering, sharding and argument checks: the code that depends on JAX's details."""

# The backend is imported first, so that it reports an old jaxlib before another import fails.
from jax_ops._core import backend
from jax_ops._core.checks import ArrayLike
from jax_ops._core.layout import Layout
from jax_ops._core.lowering import Lowering
from jax_ops._core.primitive import Operator
from jax_ops._core.promotion import standard_promotion
from jax_ops._core.records import Named, Record, Static
from jax_ops._core.vmaps import map_instances

__all__ = [
    "ArrayLike",
    "Layout",
    "Lowering",
    "Named",
    "Operator",
    "Record",
    "Static",
    "backend",
    "map_instances",
    "standard_promotion",
]
