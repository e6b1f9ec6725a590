"""How operators are batched.

Each vmap adds a leading dimension to every operand, of size 1 where the operand is not mapped. A
primitive's parameter `vmaps` counts them.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._core import avals
from jax_ops._core.avals import Aval, Shape, Spec

_Out = TypeVar("_Out")


def mapped_dims(operands: Sequence[Aval], vmaps: int) -> tuple[Shape, Spec]:
    """The sizes and the Explicit axes of the dimensions that vmap added."""
    shape = tuple(next((x.shape[i] for x in operands if x.shape[i] != 1), 1) for i in range(vmaps))
    specs = [avals.spec_of(x) for x in operands]
    return shape, tuple(next((s[i] for s in specs if s[i]), None) for i in range(vmaps))


def instance_of(x: Aval, vmaps: int) -> Aval:
    return avals.like(x, dims=slice(vmaps, None))


def repeated(x: Array, mapped: Array) -> Array:
    """`x` for each instance of `mapped`, whose first dimension a vmap added."""
    shape, spec = (len(mapped), *x.shape), (avals.spec_of(mapped)[0], *avals.spec_of(x))
    whole = avals.typed(x, shape, spec, avals.mesh_of(mapped, x))
    return avals.sharded_as(jnp.broadcast_to(x, shape), whole)


def map_instances(f: Callable[..., _Out], vmaps: int, *records: object) -> _Out:
    if vmaps == 0:
        return f(*records)
    leaves, tree = jax.tree.flatten(records)
    single = all(x.shape[0] == 1 for x in leaves)
    axes = tuple(0 if single or x.shape[0] != 1 else None for x in leaves)
    leaves = [x if axis == 0 else x[0] for x, axis in zip(leaves, axes, strict=True)]
    inner = jax.vmap(lambda *xs: map_instances(f, vmaps - 1, *jax.tree.unflatten(tree, xs)), axes)
    return inner(*leaves)
