"""Helpers for operators under `vmap`.

Each vmap adds a leading dimension to every operand, of size 1 where the operand is not mapped. A
primitive's parameter `vmaps` counts those dimensions. An instance is one element of the batch.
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
    """Returns the sizes and the Explicit axes of the dimensions that vmap added."""
    shape = tuple(next((x.shape[i] for x in operands if x.shape[i] != 1), 1) for i in range(vmaps))
    specs = [avals.spec_of(x) for x in operands]
    return shape, tuple(next((s[i] for s in specs if s[i]), None) for i in range(vmaps))


def instance_of(x: Aval, vmaps: int) -> Aval:
    """Returns the aval of `x` without the dimensions that vmap added."""
    return avals.like(x, dims=slice(vmaps, None))


def repeated(x: Array, mapped: Array) -> Array:
    """Repeats `x` for each instance of `mapped`, whose first dimension was added by a vmap."""
    shape, spec = (len(mapped), *x.shape), (avals.spec_of(mapped)[0], *avals.spec_of(x))
    aval = avals.with_shape_and_spec(x, shape, spec, avals.mesh_of(mapped, x))
    return avals.sharded_as(jnp.broadcast_to(x, shape), aval)


def map_instances(f: Callable[..., _Out], vmaps: int, *records: object) -> _Out:
    """Applies `f` to each instance of the records, broadcasting mapped dimensions of size 1."""
    if vmaps == 0:
        return f(*records)
    leaves, tree = jax.tree.flatten(records)
    is_single_instance = all(x.shape[0] == 1 for x in leaves)
    axes = tuple(0 if is_single_instance or x.shape[0] != 1 else None for x in leaves)
    leaves = [x if axis == 0 else x[0] for x, axis in zip(leaves, axes, strict=True)]
    inner = jax.vmap(lambda *xs: map_instances(f, vmaps - 1, *jax.tree.unflatten(tree, xs)), axes)
    return inner(*leaves)
