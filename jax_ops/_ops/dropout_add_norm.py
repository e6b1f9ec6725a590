"""dropout_add_norm: dropout_add's total, and its layer or RMS norm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import (
    ArrayLike,
    Lowering,
    Named,
    Operator,
    Static,
    avals,
    checks,
    map_instances,
    records,
    standard_promotion,
    xla_fusion,
)
from jax_ops._core.derivatives import WithPullback
from jax_ops._core.guards import nan_unless
from jax_ops._core.layout import tuning_size
from jax_ops._ops.dropout_add import SUMMED_PARAMETERS, DropoutAdd, call_backward, checked_parameter
from jax_ops._random.mask import MaskSpec, apply_dropout, with_mask

_NORMS = {"layer": 1, "rms": 2}  # These are the values of Norm in dropout_add_norm.cc.
_CPU_PACK = 32  # The CPU kernel handles this many elements at once.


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
    broadcast_dims: Sequence[int] = (),
) -> tuple[Array, Array]:
    """Computes `total = dropout_add(...)` and `norm(total) * scale + offset` in one pass.

    The gradient takes one pass too. Along the last axis, the layer norm is
    `(total - mean) / sqrt(variance + epsilon)` and the RMS norm is
    `total / sqrt(mean(total**2) + epsilon)`. Both see `total` after it is rounded.

    The norms are from Ba et al., "Layer Normalization" (2016), and from Zhang and Sennrich, "Root
    Mean Square Layer Normalization" (2019).

    Args:
      key, x, residual, rate, bias, deterministic, broadcast_dims: as for `dropout_add`.
      scale, offset: `[H]` floats.
      norm: `"layer"` or `"rms"`.
      epsilon: the number that is added under the square root.

    Returns:
      `(normed, total)`, in the dtypes of `x` and of `residual`.

    >>> x, residual = jnp.array([1.0, 3.0]), jnp.zeros(2)
    >>> normed, total = jax_ops.dropout_add_norm(None, x, residual, deterministic=True)
    >>> print(normed.round(3), total)
    [-1.  1.] [1. 3.]
    """
    x = checks.floating("x", x)
    checks.rank("x", x, 1, None, "[..., H]")
    checks.int32_indexable("x", x, -1, "features")
    add = DropoutAdd.checked(key, x, residual, rate, bias, deterministic, broadcast_dims)
    scale = checked_parameter("scale", scale, add.x, 1)
    offset = checked_parameter("offset", offset, add.x, 0)
    kind = _Norm(checks.one_of("norm", norm, list(_NORMS)), checks.static_float("epsilon", epsilon))
    # The kernel needs whole rows, whereas XLA can sum across shards without gathering them.
    if avals.spec_of(add.x)[-1] or not add.has_kernel():
        total = lax.optimization_barrier(add.total())
        normed = kind.apply(total.astype(add.mask.rate.dtype), scale, offset).normed
        return normed.astype(x.dtype), total
    out = _DropoutAddNorm(add, scale, offset, kind).bind()
    return out.normed.astype(x.dtype), out.total


class _Normed(NamedTuple):
    normed: Array
    total: Array
    mean: Array
    rstd: Array


class _Norm(NamedTuple):
    name: str
    epsilon: float

    def apply(self, x: Array, scale: Array, offset: Array) -> _Normed:
        mean = x.mean(-1, keepdims=True)
        if self.name == "layer":
            # Rounding could make the mean of equal values differ from them, and the norm would
            # magnify that error. So the mean is clamped to the values' range.
            values, rounded = lax.stop_gradient((x, mean))
            bounded = rounded.clip(values.min(-1, keepdims=True), values.max(-1, keepdims=True))
            mean = bounded + (mean - rounded)
        else:
            mean = jnp.zeros_like(mean)
        variance = jnp.square(x - mean).mean(-1, keepdims=True)
        # A variance that overflows gives NaN, where it would otherwise give zeros.
        deviation = jnp.sqrt(variance + self.epsilon) + nan_unless(
            jnp.isfinite(variance), 0, x.dtype
        )
        normed = (x - mean) / deviation * scale.astype(x.dtype) + offset.astype(x.dtype)
        return _Normed(normed, x, *lax.stop_gradient((mean.sum(-1), 1 / deviation.sum(-1))))


def _has_short_rows_on_cpu(lowering: Lowering, norm: _Norm, mask: MaskSpec) -> bool:
    """Returns whether this is an RMS norm of many short rows on the CPU, without dropout.

    The kernel takes longer to start such a row than XLA takes to normalize it.
    """
    *sizes, width = lowering.layout(whole=1).shape
    rows = math.prod(sizes)
    is_cpu_rms_only = lowering.platform == "cpu" and norm.name == "rms" and mask.rate_is_zero
    return is_cpu_rms_only and tuning_size(width) <= 256 and isinstance(rows, int) and rows >= 4096


def _is_fused(lowering: Lowering, norm: _Norm, mask: MaskSpec, total: Array, x: avals.Aval) -> bool:
    """Returns whether an RMS norm with a gradient and a float32 total is left to XLA.

    If the mask is shared, the kernels save it no random numbers. They save one pass over an `x`
    that is not cached, but that pays only if the mask has one entry for each row.
    """
    is_by_row = x.ndim - lowering.vmaps - 1 in mask.broadcast_dims
    saves_work = not mask.broadcast_dims or (is_by_row and not xla_fusion.is_cached(x))
    has_fused_form = norm.name == "rms" and total.dtype == np.float32
    return has_fused_form and xla_fusion.is_chosen(lowering, kernel_saves_work=saves_work)


class _DropoutAddNorm(WithPullback[_Normed, _Normed]):
    add: DropoutAdd
    scale: Array
    offset: Array
    norm: Static[_Norm]
    has_backward: Static[bool] = False
    jvp_fields = ("add.x", "add.residual", "add.bias", "scale", "offset")

    def formula(self) -> _Normed:
        total = self.add.formula()
        # Without the barrier, XLA may normalize the total as it was before rounding.
        rounded = lax.optimization_barrier(total).astype(self.add.mask.rate.dtype)
        out = self.norm.apply(rounded, self.scale, self.offset)
        return out._replace(normed=out.normed.astype(self.add.x.dtype), total=total)

    def fused(self) -> _Normed:
        """Returns the RMS norm's results for XLA to fuse. They are never differentiated."""
        total, (scale, offset) = (
            self.add.formula(),
            (y.astype(np.float32) for y in (self.scale, self.offset)),
        )
        variance = jnp.square(total).mean(-1)
        rstd = lax.rsqrt(variance + self.norm.epsilon)
        rstd += nan_unless(jnp.isfinite(variance), 0, total.dtype)
        normed = total * rstd[..., None] * scale + offset
        return _Normed(normed.astype(self.add.x.dtype), total, jnp.zeros_like(rstd), rstd)

    def results(self) -> _Normed:
        per_row = avals.arithmetic_like(self.add.x, avals.ROWS)
        return _Normed(avals.like(self.add.x), self.add.results(), per_row, per_row)

    def lower(self, lowering: Lowering) -> _Normed | None:
        add, (norm, epsilon) = self.add, self.norm
        if _has_short_rows_on_cpu(lowering, self.norm, add.mask):
            return None
        if self.has_backward and _is_fused(
            lowering, self.norm, add.mask, add.residual, lowering.aval("add.x")
        ):
            return map_instances(_DropoutAddNorm.fused, lowering.vmaps, self)
        layout = with_mask(lowering.layout(whole=1), add.mask)
        results = {
            "normed": (layout.shape, add.x.dtype),
            "total": (layout.shape, add.residual.dtype),
        }
        results |= dict.fromkeys(["mean", "rstd"], ((*layout.shape[:-1], 1), add.mask.rate.dtype))
        out = layout.call(
            "dropout_add_norm",
            add.dense(layout),
            results,
            norm=_NORMS[norm],
            epsilon=epsilon,
            group_rank=layout.vmaps,
        )
        return _Normed(out["normed"], out["total"], out["mean"][..., 0], out["rstd"][..., 0])

    def forward(self, wrt: Sequence[str]) -> tuple[_Normed, _Normed]:
        return (self.replace(has_backward=True).bind(),) * 2

    def pullback(self, saved: _Normed, cotangents: _Normed, wrt: Sequence[str]) -> Named:
        normed, total, mean, rstd = saved
        dnormed = normed.dtype.type(0) if cotangents.normed is None else cotangents.normed
        dtotal = total.dtype.type(0) if cotangents.total is None else cotangents.total
        sums = tuple(name for name in records.last_names(wrt) if name in SUMMED_PARAMETERS)
        out = _NormBackward(
            total, dnormed, dtotal, mean, rstd, self.scale, self.add.mask, self.norm, sums
        ).bind()
        return out | records.prefixed("add", {"x": out["residual"]} | out)


class _NormBackward(Operator[Named]):
    total: Array
    dnormed: Array  # This is a scalar 0 if the result `normed` has no cotangent.
    dtotal: Array  # This is a scalar 0 if the result `total` has no cotangent.
    mean: Array
    rstd: Array
    scale: Array
    mask: MaskSpec
    norm: Static[_Norm]
    sums: Static[tuple[str, ...]]  # These are the parameters whose gradients are wanted.

    def dense_dtypes(self) -> dict[str, np.dtype]:
        """Returns the dtypes of the full-size gradients, without x if it equals the residual's."""
        are_equal = self.mask.rate_is_zero and self.dnormed.dtype == self.total.dtype
        return ({} if are_equal else {"x": self.dnormed.dtype}) | {"residual": self.total.dtype}

    def formula(self) -> Named:
        total = self.total.astype(self.mean.dtype)
        zeros = jnp.zeros_like(total).sum(range(total.ndim - 1))
        inputs = total, self.scale + zeros, zeros
        out, pullback = jax.vjp(lambda *xs: self.norm.apply(*xs).normed, *inputs)
        through_norm, dscale, doffset = pullback(self.dnormed + jnp.zeros_like(out))
        return self._gradients(through_norm, dscale, doffset)

    def fused(self) -> Named:
        """Returns the RMS norm's gradients for XLA to fuse. They are never differentiated."""
        total, rstd = self.total, self.rstd[..., None]
        dnormed = jnp.broadcast_to(self.dnormed.astype(np.float32), total.shape)
        g, rows = dnormed * self.scale.astype(np.float32), range(total.ndim - 1)
        x_hat = total * rstd
        through_norm = rstd * (g - x_hat * (rstd * (g * total).mean(-1, keepdims=True)))
        return self._gradients(through_norm, (dnormed * x_hat).sum(rows), dnormed.sum(rows))

    def _gradients(self, through_norm: Array, dscale: Array, doffset: Array) -> Named:
        dresidual = self.dtotal.astype(through_norm.dtype) + through_norm
        dx = apply_dropout(dresidual, self.mask)
        sums = {"bias": dx.sum(range(dx.ndim - 1)), "scale": dscale, "offset": doffset}
        unrounded = {"x": dx, "residual": dresidual}
        dense = {name: unrounded[name].astype(dtype) for name, dtype in self.dense_dtypes().items()}
        return dense | {name: sums[name] for name in self.sums}

    def results(self) -> Named:
        total = avals.like(self.total)
        sums = dict.fromkeys(self.sums, avals.like(total, self.mean.dtype, avals.COLUMNS))
        return sums | {
            name: avals.like(total, dtype) for name, dtype in self.dense_dtypes().items()
        }

    def lower(self, lowering: Lowering) -> Named | None:
        layout, fields = lowering.layout(whole=1), vars(self)
        width = tuning_size(layout.shape[-1])
        if _has_short_rows_on_cpu(lowering, self.norm, self.mask) and (
            width < 128 or width % _CPU_PACK
        ):
            return None
        if _is_fused(
            lowering,
            self.norm,
            self.mask,
            self.total,
            avals.like(lowering.aval("total"), self.dnormed.dtype),
        ):
            return map_instances(_NormBackward.fused, lowering.vmaps, self)
        operands = {
            name: layout.dense_or_absent(fields[name]) for name in ("dnormed", "dtotal", "total")
        }
        for name in "mean", "rstd":
            operands[name] = jnp.broadcast_to(fields[name][..., None], (*layout.shape[:-1], 1))
        norm = _NORMS[self.norm.name]
        return call_backward(lowering, self.mask, operands, self.dense_dtypes(), self.sums, norm)
