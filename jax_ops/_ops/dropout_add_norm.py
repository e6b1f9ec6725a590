"""dropout_add_norm: dropout_add's total, and its layer or RMS norm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import ArrayLike, Lowering, Named, Operator, Static, avals, checks, records
from jax_ops._core.derivatives import WithPullback
from jax_ops._core.guards import or_nan
from jax_ops._core.layout import or_large
from jax_ops._core.promotion import standard_promotion
from jax_ops._ops.dropout_add import SUMMED, DropoutAdd, call_backward, parameter
from jax_ops._random.mask import Draw, drop, numbered

_NORMS = {"layer": 1, "rms": 2}  # Norm in dropout_add_norm.cc
_CPU_PACK = 32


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
    """`total = dropout_add(...)` and `norm(total) * scale + offset`, in one pass each way.

    Along the last axis, the layer norm is `(total - mean) / sqrt(variance + epsilon)` and the RMS
    norm is `total / sqrt(mean(total**2) + epsilon)`. Both see `total` after it is rounded.

    They are from Ba et al., "Layer Normalization" (2016), and from Zhang and Sennrich, "Root Mean
    Square Layer Normalization" (2019).

    Args:
      key, x, residual, rate, bias, deterministic, broadcast_dims: as for `dropout_add`.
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
    add = DropoutAdd.checked(key, x, residual, rate, bias, deterministic, broadcast_dims)
    scale, offset = parameter("scale", scale, add.x, 1), parameter("offset", offset, add.x, 0)
    kind = _Norm(checks.one_of("norm", norm, list(_NORMS)), checks.static_float("epsilon", epsilon))
    # The kernel needs whole rows, and XLA can sum across shards without gathering them.
    if avals.spec_of(add.x)[-1] or not add.has_kernel():
        total = lax.optimization_barrier(add.total())
        normed = kind.of(total.astype(add.draw.rate.dtype), scale, offset).normed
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

    def of(self, x: Array, scale: Array, offset: Array) -> _Normed:
        mean = x.mean(-1, keepdims=True)
        if self.name == "layer":
            # Rounding could put the mean of equal values beside them, which the norm magnifies.
            values, rounded = lax.stop_gradient((x, mean))
            bounded = rounded.clip(values.min(-1, keepdims=True), values.max(-1, keepdims=True))
            mean = bounded + (mean - rounded)
        else:
            mean = jnp.zeros_like(mean)
        variance = jnp.square(x - mean).mean(-1, keepdims=True)
        # An overflow would otherwise give zeros.
        deviation = jnp.sqrt(variance + self.epsilon) + or_nan(jnp.isfinite(variance), 0, x.dtype)
        normed = (x - mean) / deviation * scale.astype(x.dtype) + offset.astype(x.dtype)
        return _Normed(normed, x, *lax.stop_gradient((mean.sum(-1), 1 / deviation.sum(-1))))


def _suits_xla(lowering: Lowering, norm: _Norm, draw: Draw) -> bool:
    """On the CPU, starting a short row takes the kernel longer than a plain RMS norm does."""
    *sizes, width = lowering.layout(whole=1).shape
    rows = math.prod(sizes)
    is_plain = lowering.platform == "cpu" and norm.name == "rms" and draw.is_idle
    return is_plain and or_large(width) <= 256 and isinstance(rows, int) and rows >= 4096


class _DropoutAddNorm(WithPullback[_Normed, _Normed]):
    add: DropoutAdd
    scale: Array
    offset: Array
    norm: Static[_Norm]
    jvp_fields = ("add.x", "add.residual", "add.bias", "scale", "offset")

    def formula(self) -> _Normed:
        total = self.add.formula()
        # Without the barrier, XLA may normalise the total as it was before rounding.
        rounded = lax.optimization_barrier(total).astype(self.add.draw.rate.dtype)
        out = self.norm.of(rounded, self.scale, self.offset)
        return out._replace(normed=out.normed.astype(self.add.x.dtype), total=total)

    def results(self) -> _Normed:
        by_row = avals.wide(self.add.x, avals.ROWS)
        return _Normed(avals.like(self.add.x), self.add.results(), by_row, by_row)

    def lower(self, lowering: Lowering) -> _Normed | None:
        add, (norm, epsilon) = self.add, self.norm
        if _suits_xla(lowering, self.norm, add.draw):
            return None
        layout = numbered(lowering.layout(whole=1), add.draw)
        results = {
            "normed": (layout.shape, add.x.dtype),
            "total": (layout.shape, add.residual.dtype),
        }
        results |= dict.fromkeys(["mean", "rstd"], ((*layout.shape[:-1], 1), add.draw.rate.dtype))
        attributes = {"norm": _NORMS[norm], "epsilon": epsilon, "group_rank": layout.vmaps}
        out = layout.call("dropout_add_norm", add.streams(layout), results, **attributes)
        return _Normed(out["normed"], out["total"], out["mean"][..., 0], out["rstd"][..., 0])

    def pullback(self, saved: _Normed, cotangents: _Normed, wrt: Sequence[str]) -> Named:
        normed, total, mean, rstd = saved
        dnormed = normed.dtype.type(0) if cotangents.normed is None else cotangents.normed
        dtotal = total.dtype.type(0) if cotangents.total is None else cotangents.total
        sums = tuple(name for name in records.last_names(wrt) if name in SUMMED)
        operands = total, dnormed, dtotal, mean, rstd, self.scale, self.add.draw
        out = _NormBackward(*operands, self.norm, sums).bind()
        return out | records.prefixed("add", {"x": out["residual"]} | out)


class _NormBackward(Operator[Named]):
    total: Array
    dnormed: Array  # A scalar 0 if there is none.
    dtotal: Array  # Likewise.
    mean: Array
    rstd: Array
    scale: Array
    draw: Draw
    norm: Static[_Norm]
    sums: Static[tuple[str, ...]]  # The parameters whose gradients are wanted.

    def streams(self) -> dict[str, np.dtype]:
        """The dtypes of the large gradients. That of x is left out where it is the residual's."""
        alike = self.draw.is_idle and self.dnormed.dtype == self.total.dtype
        return ({} if alike else {"x": self.dnormed.dtype}) | {"residual": self.total.dtype}

    def formula(self) -> Named:
        total = self.total.astype(self.mean.dtype)
        zeros = jnp.zeros_like(total).sum(range(total.ndim - 1))
        inputs = total, self.scale + zeros, zeros
        out, pullback = jax.vjp(lambda *xs: self.norm.of(*xs).normed, *inputs)
        through_norm, dscale, doffset = pullback(self.dnormed + jnp.zeros_like(out))
        dstream = self.dtotal.astype(total.dtype) + through_norm
        dx = drop(dstream, self.draw)
        sums = {"bias": dx.sum(range(dx.ndim - 1)), "scale": dscale, "offset": doffset}
        wide = {"x": dx, "residual": dstream}
        streams = {name: wide[name].astype(dtype) for name, dtype in self.streams().items()}
        return streams | {name: sums[name] for name in self.sums}

    def results(self) -> Named:
        total = avals.like(self.total)
        sums = dict.fromkeys(self.sums, avals.like(total, self.mean.dtype, avals.COLUMNS))
        return sums | {name: avals.like(total, dtype) for name, dtype in self.streams().items()}

    def lower(self, lowering: Lowering) -> Named | None:
        layout, own = lowering.layout(whole=1), vars(self)
        width = or_large(layout.shape[-1])
        if _suits_xla(lowering, self.norm, self.draw) and (width < 128 or width % _CPU_PACK):
            return None
        operands = {
            name: layout.dense_or_absent(own[name]) for name in ("dnormed", "dtotal", "total")
        }
        for name in "mean", "rstd":
            operands[name] = jnp.broadcast_to(own[name][..., None], (*layout.shape[:-1], 1))
        norm = _NORMS[self.norm.name]
        return call_backward(lowering, self.draw, operands, self.streams(), self.sums, norm)
