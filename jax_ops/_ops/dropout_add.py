"""dropout_add and dropout_add_norm: `total = residual + dropout(x + bias)`, and its norm.

`draw` stands for five operands: the key's four words and the rate. An absent parameter is a scalar.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import avals, checks
from jax_ops._core.avals import Aval
from jax_ops._core.checks import ArrayLike
from jax_ops._core.derivatives import pullback_rule
from jax_ops._core.guards import or_nan
from jax_ops._core.launch import Launch, or_large
from jax_ops._core.primitive import Operator
from jax_ops._core.promotion import standard_promotion
from jax_ops._ops import dropout, philox

_NORMS = (None, "layer", "rms")  # Norm in dropout_add.cc


@standard_promotion
def dropout_add(
    key: Array | None,
    x: ArrayLike,
    residual: ArrayLike,
    rate: ArrayLike = 0.5,
    *,
    bias: ArrayLike | None = None,
    deterministic: bool = False,
) -> Array:
    """`residual + dropout(key, x + bias, rate)` in one pass, with `dropout`'s mask.

    Args:
      key: one JAX key, typed or raw. It may be None when `deterministic`.
      x: `[..., H]` floats.
      residual: floats of the same shape, in any float dtype.
      rate: a scalar in [0, 1]. A traced one outside that range gives NaN.
      bias: `[H]` floats.
      deterministic: whether to leave the dropout out.

    Returns:
      An array with the shape and dtype of `residual`.

    >>> print(jax_ops.dropout_add(jax.random.key(0), jnp.ones(4), jnp.full(4, 10.0), 0.5))
    [10. 12. 12. 12.]
    """
    branch, stream, draw = _checked(key, x, residual, rate, deterministic)
    offset = _parameter("bias", bias, branch, 0)
    if branch.ndim == 0:
        return _total(branch[None], stream[None], offset, draw)[0]
    return _total(branch, stream, offset, draw)


@standard_promotion
def dropout_add_norm(
    key: Array | None,
    x: ArrayLike,
    residual: ArrayLike,
    rate: ArrayLike = 0.5,
    *,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    norm: str = "layer",
    epsilon: float = 1e-5,
    deterministic: bool = False,
) -> tuple[Array, Array]:
    """`total = dropout_add(...)` and `norm(total) * scale + offset`, in one pass each way.

    Along the last axis, the layer norm is `(total - mean) / sqrt(variance + epsilon)` and the RMS
    norm is `total / sqrt(mean(total**2) + epsilon)`. Both see `total` after it is rounded.

    Args:
      key, x, residual, rate, bias, deterministic: as for `dropout_add`.
      scale, offset: `[H]` floats.
      norm: `"layer"` or `"rms"`.
      epsilon: is added under the square root.

    Returns:
      `(normed, total)`, in the dtypes of `x` and of `residual`.

    >>> x, residual = jnp.array([1.0, 3.0]), jnp.zeros(2)
    >>> normed, total = jax_ops.dropout_add_norm(None, x, residual, deterministic=True)
    >>> print(normed.round(3), total)
    [-1.  1.] [1. 3.]
    """
    x = checks.floating("x", x)
    checks.rank("x", x, 1, None, "[..., H]")
    checks.short_enough("x", x, -1, "features")
    branch, stream, draw = _checked(key, x, residual, rate, deterministic)
    shift = _parameter("bias", bias, branch, 0)
    affine = _parameter("scale", scale, branch, 1), _parameter("offset", offset, branch, 0)
    params: dict[str, Any] = {
        "norm": checks.one_of("norm", norm, ("layer", "rms")),
        "epsilon": checks.static_float("epsilon", epsilon),
    }
    # The kernel needs whole rows, and XLA can sum across shards without gathering them.
    if avals.spec_of(jax.typeof(branch))[-1] or not _has_kernel(branch, stream):
        total = lax.optimization_barrier(_total(branch, stream, shift, draw))
        return _normalise(total, *affine, draw[-1].dtype, **params)[0].astype(x.dtype), total
    normed, total, _, _ = _add_norm(branch, stream, shift, *affine, *draw, **params)
    return normed.astype(x.dtype), total


def _has_kernel(x: Array, residual: Array) -> bool:
    return residual.dtype in (x.dtype, avals.arithmetic_type(x.dtype))


def _total(x: Array, residual: Array, bias: Any, draw: Any) -> Array:
    stream = residual if _has_kernel(x, residual) else residual.astype(draw[-1].dtype)
    return _add(x, stream, bias, *draw)[0].astype(residual.dtype)


def _checked(key: Any, x: Any, residual: Any, rate: Any, deterministic: Any) -> Any:
    x, residual = checks.floating("x", x), checks.floating("residual", residual)
    checks.shape("residual", residual, x.shape, "that of x")
    if residual.dtype == np.float64:
        x = x.astype(np.float64)
    rate = checks.fraction("rate", rate, avals.arithmetic_type(x.dtype))
    if checks.flag("deterministic", deterministic):
        draw = [*[np.uint32(0)] * 4, rate * rate.dtype.type(0)]
    else:
        draw = [*philox.key_words(key), rate]
    return avals.following(x, residual), residual, draw


def _parameter(name: str, value: Any, x: Array, default: float) -> Any:
    dtype = avals.arithmetic_type(x.dtype)
    if value is None:
        return dtype.type(default)
    parameter = checks.floating(name, value)
    checks.shape(name, parameter, x.shape[-1:], "the last dimension of x")
    return parameter if parameter.dtype == x.dtype else parameter.astype(dtype)


def _add_formula(x: Array, residual: Array, bias: Array, *draw: Array) -> Any:
    *key, rate = draw
    branch = philox.drop(x.astype(rate.dtype) + bias.astype(rate.dtype), key, rate, upscale=True)
    return [(residual.astype(rate.dtype) + branch).astype(residual.dtype)]


def _normalise(
    total: Array, scale: Any, offset: Any, dtype: Any, *, norm: str, epsilon: float
) -> tuple[Array, Array, Array]:
    total = total.astype(dtype)
    mean = total.mean(-1, keepdims=True)
    if norm == "layer":
        # Rounding could put the mean of equal values beside them, and the norm would magnify that.
        values, rounded = lax.stop_gradient((total, mean))
        bounded = rounded.clip(values.min(-1, keepdims=True), values.max(-1, keepdims=True))
        mean = bounded + (mean - rounded)
    else:
        mean = jnp.zeros_like(mean)
    variance = jnp.square(total - mean).mean(-1, keepdims=True)
    # An overflow would otherwise give zeros.
    deviation = jnp.sqrt(variance + epsilon) + or_nan(jnp.isfinite(variance), 0, dtype)
    normed = (total - mean) / deviation * scale.astype(dtype) + offset.astype(dtype)
    return normed, lax.stop_gradient(mean.sum(-1)), lax.stop_gradient(1 / deviation.sum(-1))


def _add_norm_formula(*operands: Array, **params: Any) -> Any:
    x, residual, bias, scale, offset, *draw = operands
    [total] = _add_formula(x, residual, bias, *draw)
    # Without the barrier, XLA may normalise the total as it was before rounding.
    rounded = lax.optimization_barrier(total)
    normed, mean, rstd = _normalise(rounded, scale, offset, draw[-1].dtype, **params)
    return normed.astype(x.dtype), total, mean, rstd


def _add_kernel(launch: Launch, x: Array, residual: Array, *others: Array) -> Any:
    grid = launch.grid()
    return grid.call(
        "dropout_add",
        [grid.dense(x), grid.dense(residual), *others],
        [(grid.shape, residual.dtype)],
        row_rank=grid.depth,
        **philox.numbering(grid),
    )


def _add_norm_kernel(
    launch: Launch, x: Array, residual: Array, *others: Array, norm: str, epsilon: float
) -> Any:
    grid = launch.grid(whole=1)
    by_row = (*grid.shape[:-1], 1), others[-1].dtype
    normed, total, mean, rstd = grid.call(
        "dropout_add_norm",
        [grid.dense(x), grid.dense(residual), *others],
        [(grid.shape, x.dtype), (grid.shape, residual.dtype), by_row, by_row],
        norm=_NORMS.index(norm),
        epsilon=epsilon,
        group_rank=grid.depth,
        **philox.numbering(grid),
    )
    return normed, total, mean[..., 0], rstd[..., 0]


def _add_norm_results(x: Aval, residual: Aval, *_: Aval, **__: Any) -> list[Aval]:
    return [avals.like(x), avals.like(x, residual.dtype), *[avals.wide(x, avals.ROWS)] * 2]


_add = Operator(
    "dropout_add",
    _add_formula,
    lambda x, residual, *_: [avals.like(x, residual.dtype)],
    _add_kernel,
)
_add_norm = Operator("dropout_add_norm", _add_norm_formula, _add_norm_results, _add_norm_kernel)


def _backward_formula(*operands: Array, norm: Any, epsilon: float, sums: Any) -> Any:
    total, dnormed, dtotal, _mean, _rstd, scale, *key, rate = operands
    dtype, columns = rate.dtype, jnp.zeros_like(total, rate.dtype).sum(range(total.ndim - 1))
    dstream, dscale, doffset = dtotal.astype(dtype) + jnp.zeros_like(total, dtype), columns, columns
    if norm:
        normed, pullback = jax.vjp(
            lambda *xs: _normalise(*xs, dtype, norm=norm, epsilon=epsilon)[0],  # type: ignore
            total.astype(dtype),
            scale + columns,
            columns,
        )
        through_norm, dscale, doffset = pullback(dnormed + jnp.zeros_like(normed))
        dstream += through_norm
    dx = philox.drop(dstream, key, rate, upscale=True)
    dbias = dx.sum(range(dx.ndim - 1))
    return dx.astype(dnormed.dtype), dstream.astype(total.dtype), dbias, dscale, doffset


def _backward_kernel(launch: Launch, *operands: Array, norm: Any, epsilon: float, sums: Any) -> Any:
    total, dnormed, dtotal, mean, rstd, scale, *draw = operands
    grid, dtype = launch.grid(whole=1 if norm else 0), draw[-1].dtype
    depth, width = grid.depth, grid.shape[-1]

    def streamed(x: Array) -> Any:
        return np.zeros((), x.dtype)[()] if x.ndim == depth else grid.dense(x)

    saved = [dtype.type(0)] * 3
    if norm:
        by_row = [jnp.broadcast_to(x[..., None], (*grid.shape[:-1], 1)) for x in (mean, rstd)]
        saved = [grid.dense(total), *by_row]
    # A team for each place on a large GPU, but enough rows a team to outweigh its partial sums.
    places = 32 if launch.platform == "cpu" else min(1_100_000 // or_large(width) + 1, 4096)
    teams = max(min(places, or_large(grid.piece_size(slice(depth, -1))) // 8), 1)
    partials = (*grid.partials(depth)[:-1], width)
    if len(grid.shape) - depth > 1:
        partials = (*partials[:-2], partials[-2] * teams, width)
    unused = grid.partials(depth), dtype
    dx, dresidual, *out = grid.call(
        "dropout_add_norm_backward",
        [streamed(dnormed), streamed(dtotal), *saved, scale, *draw],
        [
            (grid.shape, dnormed.dtype),
            (grid.shape, total.dtype) if norm else unused,
            *((partials, dtype) if wanted else unused for wanted in sums),
        ],
        norm=_NORMS.index(norm),
        group_rank=depth,
        sums=sum(wanted << i for i, wanted in enumerate(sums)),
        **philox.numbering(grid),
    )
    zeros = jnp.zeros((*launch.groups, width), dtype)
    out = [x.sum(range(depth, x.ndim - 1)) if w else zeros for x, w in zip(out, sums, strict=True)]
    return dx, dresidual if norm else grid.dense(dtotal), *out


def _backward_results(total: Aval, dnormed: Aval, *others: Aval, **_: Any) -> list[Aval]:
    columns = avals.like(total, others[-1].dtype, avals.COLUMNS)
    return [avals.like(total, dnormed.dtype), avals.like(total), columns, columns, columns]


# Gives the cotangents of x, residual, bias, scale and offset. `sums` says which of the last three
# are needed.
_backward = Operator(
    "dropout_add_norm_backward", _backward_formula, _backward_results, _backward_kernel
)


def _pullback(
    operands: Sequence[Array], saved: Any, cotangents: Any, moving: Any, **params: Any
) -> Any:
    x, residual, _bias, scale, _offset, *draw = operands
    given = [
        np.zeros((), like.dtype) if cotangent is None else cotangent
        for cotangent, like in zip(cotangents, (x, residual), strict=False)
    ]
    sums = tuple(i in moving for i in (2, 3, 4))
    return _backward(saved[1], *given, *saved[2:], scale, *draw, sums=sums, **params)


def _add_pullback(operands: Sequence[Array], saved: Any, cotangents: Any, moving: Any) -> Any:
    (x, residual, _bias, *draw), [dtotal] = operands, cotangents
    if 2 not in moving and x.dtype == residual.dtype:
        return *dropout.masked(dtotal, *draw, upscale=True, broadcast_dims=()), dtotal
    absent = [np.zeros((), draw[-1].dtype)] * 3
    backward = functools.partial(
        _backward, norm=None, epsilon=0.0, sums=(2 in moving, False, False)
    )
    dx, _, dbias, *_ = backward(dtotal, np.zeros((), x.dtype), dtotal, *absent, *draw)
    return dx, dtotal, dbias


_add.define_jvp(range(3), pullback_rule(_add, _add_pullback))
_add_norm.define_jvp(range(5), pullback_rule(_add_norm, _pullback))
