"""Helpers for abstract values (avals) and their shardings.

A mesh axis is Explicit if shardings over it are part of an array's type, Auto if XLA's partitioner
chooses them, and Manual inside a `shard_map`.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

# An Aval is a ShapedArray. `Operator.results` puts avals in records in place of arrays, so they are
# annotated as arrays.
Aval: TypeAlias = Array
Shape = tuple[int, ...]
Axes = Hashable  # This is one entry of a PartitionSpec: None, an axis name or a tuple of names.
Spec = tuple[Axes, ...]
_In = TypeVar("_In")
_Out = TypeVar("_Out")


def _shaped(x: object) -> ShapedArray:
    return x if isinstance(x, ShapedArray) else jax.typeof(x)


def of_equation(ctx: mlir.LoweringRuleContext) -> tuple[list[Aval], list[Aval]]:
    """Returns the avals of an equation's operands and the avals of its results."""
    return cast(tuple[list[Aval], list[Aval]], (list(ctx.avals_in), list(ctx.avals_out)))


def zeros_if_abstract(x: Aval) -> Array:
    return ad.zeros_like_aval(x) if isinstance(x, ShapedArray) else x


def arithmetic_type(dtype: DTypeLike) -> np.dtype:
    """Returns the dtype in which arithmetic on the floating `dtype` is done."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def is_floating(x: Aval) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def spec_of(x: Aval) -> Spec:
    """Returns the Explicit mesh axes of each dimension of `x`."""
    spec = tuple(_shaped(x).sharding.spec.partitions)
    return spec + (None,) * (x.ndim - len(spec))


def mesh_of(*arrays: object) -> AbstractMesh:
    """Returns the first mesh that one of the arrays has, or else the current mesh."""
    meshes = (_shaped(x).sharding.mesh for x in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def axes_in(axes: Axes) -> tuple[Hashable, ...]:
    """Returns the axis names in one entry of a PartitionSpec."""
    return axes if isinstance(axes, tuple) else (axes,) if axes else ()


def shard_count(mesh: AbstractMesh, axes: Axes) -> int:
    """Returns the number of shards into which one entry of a PartitionSpec splits its dimension."""
    return math.prod(mesh.shape[name] for name in axes_in(axes))


def non_manual_devices(mesh: AbstractMesh) -> int:
    """Returns the number of devices along the Auto and Explicit axes together."""
    return shard_count(mesh, (*mesh.auto_axes, *mesh.explicit_axes))


def with_shape_and_spec(
    x: Aval, shape: Sequence[int], spec: Spec, mesh: AbstractMesh | None = None
) -> Aval:
    """Returns the aval of `x` with another shape and sharding."""
    aval = _shaped(x)
    sharding = NamedSharding(aval.sharding.mesh if mesh is None else mesh, PartitionSpec(*spec))
    return aval.update(shape=tuple(shape), sharding=sharding, weak_type=False)


def like(
    x: Aval, dtype: DTypeLike | None = None, dims: slice = slice(None), extra: Shape = ()
) -> Aval:
    """Returns an aval with the dimensions `dims` of `x`, followed by the sizes `extra`.

    The dimensions of `x` keep their sharding, and the extra ones are not sharded.
    """
    out = with_shape_and_spec(x, x.shape[dims] + extra, spec_of(x)[dims] + (None,) * len(extra))
    return out if dtype is None else _shaped(out).update(dtype=np.dtype(dtype))


def arithmetic_like(x: Aval, dims: slice = slice(None)) -> Aval:
    """Returns the same aval as `like`, but in the arithmetic type of `x`."""
    return like(x, arithmetic_type(x.dtype), dims)


# These values of `dims` select no dimension, all but the last, and only the last.
SCALAR, ROWS, COLUMNS = slice(0), slice(-1), slice(-1, None)


def expand_trailing(x: Array, other: Aval) -> Array:
    """Appends dimensions of size 1 to `x`, which has leading dimensions of `other`, to its rank."""
    return jnp.expand_dims(x, range(x.ndim, other.ndim))


def match_varying_axes(*arrays: Array) -> list[Array]:
    """Under shard_map, marks each array as varying over every mesh axis that any of them does.

    The transpose of this cast is the sum that the gradient of a replicated operand needs.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        x if axes == union else lax.pcast(x, tuple(sorted(union - axes)), to="varying")
        for x, axes in zip(arrays, varying, strict=True)
    ]


def complete_reductions(x: Array) -> Array:
    """Returns `x` without `unreduced` or `reduced` mesh axes, by completing its pending sums.

    The operators' rules do not handle such axes. The transpose of this function gives the gradient
    its proper type.
    """
    aval = jax.typeof(x)
    if aval.sharding.spec.unreduced or aval.sharding.spec.reduced:
        sharding = NamedSharding(aval.sharding.mesh, PartitionSpec(*spec_of(aval)))
        x = jax.sharding.reshard(x, sharding)
    if axes := aval.manual_axis_type.unreduced:
        x = lax.psum(x, tuple(sorted(axes)))
    if axes := aval.manual_axis_type.reduced:
        x = lax.pcast(x, tuple(sorted(axes)), to="varying")
    return x


def sharded_as(x: Array, aval: Aval) -> Array:
    """Reshards `x` to the Explicit axes of `aval`."""
    if spec_of(x) == spec_of(aval):
        return x
    mesh = mesh_of(aval, x)
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*spec_of(aval))))


def adopt_sharding(x: Array, other: Array | None) -> Array:
    """Shards a replicated `x` as `other` is sharded along their common leading dimensions."""
    if other is None or any(spec_of(x)) or not any(spec_of(other)):
        return x
    spec = (spec_of(other) + (None,) * x.ndim)[: x.ndim]
    return sharded_as(x, with_shape_and_spec(x, x.shape, spec, mesh_of(other)))


def safe_to_gather(arrays: _In, leading: int) -> _In:
    """Keeps Auto axes off all but the `leading` dimensions of the arrays, where XLA needs that.

    Inside a shard_map over only some axes, XLA's partitioner aborts the process on a gather or a
    scatter along a sharded dimension. So their operands and results go through this function.
    """

    def constrained(x: Array) -> Array:
        mesh = mesh_of(x)
        if not mesh.manual_axes or shard_count(mesh, mesh.auto_axes) == 1:
            return x
        spec = (PartitionSpec.UNCONSTRAINED,) * min(leading, x.ndim)
        return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))

    return jax.tree.map(constrained, arrays)


def resized(x: Array, axis: int, size: int) -> Array:
    """Truncates `x`, or pads it with zeros, at the end of `axis`."""
    if x.shape[axis] == size:
        return x
    shape, spec, widths = [*x.shape], [*spec_of(x)], [(0, 0, 0)] * x.ndim
    shape[axis], widths[axis] = size, (0, size - x.shape[axis], 0)
    if size % shard_count(mesh_of(x), spec[axis]):
        spec[axis] = None
    return with_auto_axes(
        lambda x: lax.pad(x, x.dtype.type(0), widths), x, with_shape_and_spec(x, shape, tuple(spec))
    )


def with_auto_axes(f: Callable[[_In], _Out], operands: _In, results: _Out) -> _Out:
    """Returns `f(operands)`, sharded like the avals `results`.

    The Explicit axes are Auto inside `f`, so their type rules do not apply there.
    """
    leaves, tree = jax.tree.flatten(results)
    mesh = mesh_of(*leaves)
    if not mesh.explicit_axes:
        return f(operands)
    shardings = [NamedSharding(mesh, PartitionSpec(*spec_of(aval))) for aval in leaves]

    def wrapped(operands: _In) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(
                lambda xs: jax.tree.leaves(f(xs)), axes=mesh.explicit_axes, out_sharding=shardings
            )(operands)

    # Residuals cannot leave a shard_map with Auto axes in their types, so none are saved.
    run = jax.checkpoint(wrapped) if mesh.manual_axes else wrapped
    return jax.tree.unflatten(tree, run(operands))
