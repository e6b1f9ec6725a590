"""Abstract values and their shardings: the parts of JAX's type system that operators touch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

Aval = Any  # jax.core.ShapedArray


def arithmetic_type(dtype: DTypeLike) -> np.dtype:
    """The type that arithmetic on a floating `dtype` is done in."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def is_floating(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def spec_of(aval: Aval) -> tuple[Any, ...]:
    """The Explicit mesh axes of each dimension."""
    spec = tuple(aval.sharding.spec.partitions)
    return spec + (None,) * (aval.ndim - len(spec))


def mesh_of(*avals: Aval) -> AbstractMesh:
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def shard_count(mesh: AbstractMesh, axes: Any) -> int:
    """Into how many shards one entry of a PartitionSpec splits its dimension."""
    names = (axes,) if isinstance(axes, str) else axes or ()
    return math.prod(mesh.shape[name] for name in names)


def reshaped(
    aval: Aval, shape: Sequence[int], spec: Sequence[Any], mesh: AbstractMesh | None = None
) -> Aval:
    sharding = NamedSharding(aval.sharding.mesh if mesh is None else mesh, PartitionSpec(*spec))
    return aval.update(shape=tuple(shape), sharding=sharding, weak_type=False)


def like(
    aval: Aval,
    dtype: DTypeLike | None = None,
    dims: slice = slice(None),
    extra: tuple[int, ...] = (),
) -> Aval:
    """A result with some `dims` of `aval`, sharded as they are, and then whole `extra` ones."""
    out = reshaped(aval, aval.shape[dims] + extra, spec_of(aval)[dims] + (None,) * len(extra))
    return out if dtype is None else out.update(dtype=np.dtype(dtype))


def wide(aval: Aval, dims: slice = slice(None), extra: tuple[int, ...] = ()) -> Aval:
    """`like`, in the arithmetic type."""
    return like(aval, arithmetic_type(aval.dtype), dims, extra)


SCALAR, ROWS, COLUMNS = slice(0), slice(-1), slice(-1, None)


def varying_together(*arrays: Any) -> list[Array]:
    """Under shard_map, marks each array as varying over the mesh axes that any of them does.

    The transpose of this cast is the sum that a shared operand's gradient needs.
    """
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*own)
    return [
        x if axes == union else lax.pcast(x, tuple(sorted(union - axes)), to="varying")
        for x, axes in zip(arrays, own, strict=True)
    ]


def settled(x: Array) -> Array:
    """`x` without `unreduced` or `reduced` mesh axes: its pending sums are done.

    The rules here are for plain values. The transpose of this gives the gradient its proper type.
    """
    aval = jax.typeof(x)
    if aval.sharding.spec.unreduced or aval.sharding.spec.reduced:
        plain = NamedSharding(aval.sharding.mesh, PartitionSpec(*spec_of(aval)))
        x = jax.sharding.reshard(x, plain)
    if axes := aval.manual_axis_type.unreduced:
        x = lax.psum(x, tuple(sorted(axes)))
    if axes := aval.manual_axis_type.reduced:
        x = lax.pcast(x, tuple(sorted(axes)), to="varying")
    return x


def sharded_as(x: Array, aval: Aval) -> Array:
    if spec_of(jax.typeof(x)) == spec_of(aval):
        return x
    mesh = mesh_of(aval, jax.typeof(x))
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*spec_of(aval))))


def following(x: Array, other: Array) -> Array:
    """Splits a replicated `x` as `other` is split along their common leading dimensions."""
    own, theirs = jax.typeof(x), jax.typeof(other)
    if any(spec_of(own)) or not any(spec_of(theirs)):
        return x
    spec = (spec_of(theirs) + (None,) * x.ndim)[: x.ndim]
    return sharded_as(x, reshaped(own, x.shape, spec, theirs.sharding.mesh))


def with_auto_axes(f: Callable[..., Any], results: Sequence[Aval]) -> Callable[..., Any]:
    """`f`, free of Explicit axes' type rules, and with its results sharded as `results` say."""
    mesh = mesh_of(*results)
    if not mesh.explicit_axes:
        return f
    shardings = [NamedSharding(mesh, PartitionSpec(*spec_of(aval))) for aval in results]

    def wrapped(*operands: Array) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(
                lambda *xs: list(f(*xs)), axes=mesh.explicit_axes, out_sharding=shardings
            )(*operands)

    # Values saved for a gradient could not leave a shard_map with Auto axes in their types.
    return jax.checkpoint(wrapped) if mesh.manual_axes else wrapped
