"""scale: `factor * x + bias`. It is the one kernel that multiplies by a scalar."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import avals, checks
from jax_ops._core.checks import ArrayLike
from jax_ops._core.derivatives import pullback_rule
from jax_ops._core.launch import Grid, Launch
from jax_ops._core.primitive import MaybeArray, Operator
from jax_ops._core.promotion import standard_promotion


@standard_promotion
def scale(
    x: ArrayLike, scale: ArrayLike = 1.0, bias: ArrayLike = 0.0, *, bias_after_scale: bool = True
) -> Array:
    """`scale * x + bias`, or `scale * (x + bias)`.

    Args:
      x: a float or integer array of any shape. Integers are exact, and wrap on overflow.
      scale: a scalar, which may be traced. For integer `x` it must be a whole number.
      bias: likewise.
      bias_after_scale: whether to add the bias last.

    Returns:
      An array with the shape and dtype of `x`.

    >>> print(jax_ops.scale(jnp.array([1.0, 2.0]), 3.0, 1.0))
    [4. 7.]
    """
    x = checks.on_device(checks.real("x", x))
    if x.dtype == bool:
        raise TypeError("x must be a float or integer array, got dtype bool")
    bias_first = not checks.flag("bias_after_scale", bias_after_scale)
    factor, bias = coefficient("scale", scale, x.dtype), coefficient("bias", bias, x.dtype)
    return affine(x, factor, bias, bias_first=bias_first, in_place=False)[0]


def coefficient(name: str, value: Any, dtype: np.dtype) -> Any:
    """A scalar argument, in the type that arithmetic on `dtype` is done in."""
    if checks.is_float(dtype):
        value = float(value) if type(value) is int else value
        return checks.scalar(name, value).astype(avals.arithmetic_type(dtype))
    word = np.dtype(np.uint64 if dtype.itemsize == 8 else np.uint32)
    if isinstance(value, jax.Array):
        if checks.is_float(checks.scalar(name, value).dtype):
            raise TypeError(f"{name} must be an integer for x of dtype {dtype}, got {value.dtype}")
        return value.astype(word)
    number = value if isinstance(value, int) else checks.scalar(name, value).item()
    if not math.isfinite(number) or number != int(number):
        raise ValueError(f"{name} must be a whole number for x of dtype {dtype}, got {number}")
    return word.type(int(number) % 2 ** (8 * word.itemsize))


def multiply(x: Array, factor: Any, *, in_place: bool = False) -> Array:
    """`factor * x`, for a `factor` in the arithmetic type that has some leading dimensions of `x`.

    `in_place` is for buffers that this package made. It costs nothing when the factor is 1.
    """
    # Adding -0 changes no value, not even a zero's sign.
    return affine(
        x, factor, np.array(-0.0).astype(factor.dtype), bias_first=False, in_place=in_place
    )[0]


def _by_row(factor: Array, rank: int) -> Array:
    return jnp.expand_dims(factor, range(factor.ndim, rank))


def _formula(x: Array, factor: Array, bias: Array, *, bias_first: bool, in_place: bool) -> Any:
    values, factor = x.astype(factor.dtype), _by_row(factor, x.ndim)
    return [(factor * (values + bias) if bias_first else factor * values + bias).astype(x.dtype)]


def _row_factor(grid: Grid, factor: Array) -> Array:
    return factor if factor.ndim == grid.depth else _by_row(factor, len(grid.shape))


def _kernel(
    launch: Launch, x: Array, factor: Array, bias: Array, *, bias_first: bool, in_place: bool
) -> Any:
    grid = launch.grid()
    return grid.call(
        "scale",
        [grid.dense(x), _row_factor(grid, factor), bias],
        [(grid.shape, x.dtype)],
        in_place={0: 0} if in_place else None,
        row_rank=factor.ndim,
        bias_first=bias_first,
    )


# The factor has leading dimensions of x, and the bias has trailing ones.
affine = Operator("scale", _formula, lambda x, *_, **__: [avals.like(x)], _kernel)


def _backward_formula(x: Array, factor: Array, cotangent: Array) -> Any:
    return affine.formula_cotangents(
        [x, factor, jnp.zeros((), factor.dtype)],
        [0, 1],
        [cotangent],
        bias_first=False,
        in_place=False,
    )


def _backward_kernel(launch: Launch, x: Array, factor: Array, cotangent: Array) -> Any:
    grid = launch.grid()
    parts = grid.parts(factor.ndim)
    dx, partials = grid.call(
        "scale_backward",
        [grid.dense(x), _row_factor(grid, factor), grid.dense(cotangent)],
        [(grid.shape, x.dtype), ((*grid.partials(factor.ndim), parts), factor.dtype)],
        row_rank=factor.ndim,
    )
    return dx, partials.sum(range(factor.ndim, partials.ndim))


_backward = Operator(
    "scale_backward",
    _backward_formula,
    lambda x, factor, _: [avals.like(x), avals.wide(x, slice(factor.ndim))],
    _backward_kernel,
)


def _pullback(
    operands: Sequence[Array],
    saved: Any,
    cotangents: Any,
    moving: Any,
    *,
    bias_first: bool,
    **_: Any,
) -> Any:
    x, factor, bias = operands
    dx, dfactor = _backward(x, factor, cotangents[0])
    if bias_first:
        dfactor += bias * cotangents[0].sum(dtype=bias.dtype)
    return dx, dfactor


_jvp_with_factor = pullback_rule(affine, _pullback)


def _jvp(operands: Sequence[Array], tangents: Sequence[MaybeArray], **params: Any) -> Any:
    if tangents[0] is None or tangents[1] is not None:
        return _jvp_with_factor(operands, tangents, **params)
    return affine(*operands, **params), [multiply(tangents[0], operands[1])]


def _transpose(cotangents: Sequence[Array], operands: Sequence[Any], **_: Any) -> Any:
    _x, factor, bias = operands
    return None if factor is None or bias is None else [multiply(cotangents[0], factor)]


affine.define_jvp([0, 1], _jvp)
affine.define_transpose(_transpose)
