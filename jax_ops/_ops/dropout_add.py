"""dropout_add: `total = residual + dropout(x + bias)`."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from jax_ops._core import ArrayLike, Lowering, Named, Operator, Static, avals, checks
from jax_ops._core.derivatives import WithPullback
from jax_ops._core.layout import Layout, or_large
from jax_ops._core.promotion import standard_promotion
from jax_ops._ops.dropout import Dropout, call_dropout
from jax_ops._random.mask import Draw, checked_dims, drop, numbered

# The parameters whose gradients the backward kernel can sum, as bits of its attribute `sums`.
SUMMED = "bias", "scale", "offset"
# The columns that a large GPU's backward teams hold at once, and how many such teams it has.
_COLUMNS_AT_ONCE, _MOST_TEAMS = 1_650_000, 16384


@standard_promotion
def dropout_add(
    key: Array | None,
    x: ArrayLike,
    residual: ArrayLike,
    rate: ArrayLike = 0.5,
    *,
    bias: ArrayLike | None = None,
    deterministic: bool = False,
    broadcast_dims: Sequence[int] = (),
) -> Array:
    """`residual + dropout(key, x + bias, rate)` in one pass, with `dropout`'s mask.

    This is the residual dropout of Vaswani et al., "Attention Is All You Need" (2017).

    Args:
      key: one JAX key, typed or raw. It may be None when `deterministic`, or at a Python rate of 0.
      x: `[..., H]` floats.
      residual: floats of the same shape, in any float dtype.
      rate: a scalar in [0, 1]. A traced one outside that range gives NaN.
      bias: `[H]` floats.
      deterministic: whether to leave the dropout out.
      broadcast_dims: dimensions along which the mask is shared. All but the first give the
        stochastic depth of Huang et al., "Deep Networks with Stochastic Depth" (2016).

    Returns:
      An array with the shape and dtype of `residual`.

    >>> print(jax_ops.dropout_add(jax.random.key(0), jnp.ones(4), jnp.full(4, 10.0), 0.5))
    [10. 12. 12. 12.]
    """
    add = DropoutAdd.checked(key, x, residual, rate, bias, deterministic, broadcast_dims)
    if add.x.ndim == 0:
        return add.replace(x=add.x[None], residual=add.residual[None]).total()[0]
    return add.total()


def parameter(name: str, value: object, x: Array, default: float) -> Array:
    """An `[H]` argument. An absent one becomes a scalar."""
    dtype = avals.arithmetic_type(x.dtype)
    if value is None:
        return dtype.type(default)
    vector = checks.floating(name, value)
    checks.shape(name, vector, x.shape[-1:], "the last dimension of x")
    return vector if vector.dtype == x.dtype else vector.astype(dtype)


class DropoutAdd(WithPullback[Array, Array]):
    x: Array
    residual: Array
    bias: Array
    draw: Draw
    jvp_fields = ("x", "residual", "bias")

    @staticmethod
    def checked(
        key: object,
        x: object,
        residual: object,
        rate: object,
        bias: object,
        deterministic: object,
        broadcast_dims: object,
    ) -> "DropoutAdd":
        x, residual = checks.floating("x", x), checks.floating("residual", residual)
        checks.shape("residual", residual, x.shape, "that of x")
        if residual.dtype == np.float64:
            x = x.astype(np.float64)
        share = checks.fraction("rate", rate, avals.arithmetic_type(x.dtype))
        dims = checked_dims(broadcast_dims, x.shape)
        if checks.flag("deterministic", deterministic):
            draw = Draw.keeping_all(share * share.dtype.type(0), x.ndim)
        else:
            draw = Draw.checked(key, share, x.ndim, dims)
        offset = parameter("bias", bias, x, 0)
        return DropoutAdd(avals.following(x, residual), residual, offset, draw)

    def has_kernel(self) -> bool:
        return self.residual.dtype in (self.x.dtype, self.draw.rate.dtype)

    def total(self) -> Array:
        stream = self.residual if self.has_kernel() else self.residual.astype(self.draw.rate.dtype)
        return self.replace(residual=stream).bind().astype(self.residual.dtype)

    def formula(self) -> Array:
        dtype = self.draw.rate.dtype
        x, residual, bias = (y.astype(dtype) for y in (self.x, self.residual, self.bias))
        return (residual + drop(x + bias, self.draw)).astype(self.residual.dtype)

    def results(self) -> Array:
        return avals.like(self.x, self.residual.dtype)

    def streams(self, layout: Layout) -> Named:
        return {"x": layout.dense(self.x), "residual": layout.dense(self.residual)}

    def lower(self, lowering: Lowering) -> Array | None:
        if self.draw.shared:
            return None  # With little or nothing to draw, XLA's fusion is as fast.
        layout = numbered(lowering.layout(), self.draw)
        out = {"total": (layout.shape, self.residual.dtype)}
        return layout.call("dropout_add", self.streams(layout), out, row_rank=layout.vmaps)["total"]

    def pullback(self, saved: Array, cotangents: Array, wrt: Sequence[str]) -> Named:
        sums = tuple(name for name in wrt if name in SUMMED)
        if not sums and self.x.dtype == self.residual.dtype:
            dx = cotangents if self.draw.is_idle else Dropout(cotangents, self.draw).bind()
            return {"x": dx, "residual": cotangents}
        out = _DropoutAddBackward(cotangents, self.draw, self.x.dtype, sums).bind()
        return out | {"residual": cotangents}


class _DropoutAddBackward(Operator[Named]):
    dtotal: Array
    draw: Draw
    dtype: Static[np.dtype]  # Of x.
    sums: Static[tuple[str, ...]]

    def formula(self) -> Named:
        dx = drop(self.dtotal, self.draw)
        return {"x": dx.astype(self.dtype)} | dict.fromkeys(self.sums, dx.sum(range(dx.ndim - 1)))

    def results(self) -> Named:
        columns = avals.like(self.dtotal, self.draw.rate.dtype, avals.COLUMNS)
        return {"x": avals.like(self.dtotal, self.dtype)} | dict.fromkeys(self.sums, columns)

    def lower(self, lowering: Lowering) -> Named | None:
        if self.draw.shared:
            return None
        if not self.sums:
            return {"x": call_dropout(lowering, self.dtotal, self.draw, self.dtype)}
        operands = dict.fromkeys(["total", "mean", "rstd", "scale"], self.draw.rate.dtype.type(0))
        operands |= {"dnormed": self.dtype.type(0), "dtotal": lowering.layout().dense(self.dtotal)}
        return call_backward(lowering, self.draw, operands, {"x": self.dtype}, self.sums, norm=0)


def call_backward(
    lowering: Lowering,
    draw: Draw,
    operands: Named,
    streams: dict[str, np.dtype],
    sums: Sequence[str],
    norm: int,
) -> Named:
    """The cotangents of `streams` and `sums`, from the kernel that dropout_add_norm shares."""
    layout = numbered(lowering.layout(whole=1 if norm else 0), draw)
    vmaps, width, dtype = layout.vmaps, layout.shape[-1], draw.rate.dtype
    # A team for each place on a large GPU, but enough rows a team to outweigh its partial sums.
    on_gpu = min(_COLUMNS_AT_ONCE // or_large(width) + 1, _MOST_TEAMS)
    places = 32 if lowering.platform == "cpu" else on_gpu
    teams = max(min(places, or_large(layout.piece_size(slice(vmaps, -1))) // 8), 1)
    partials = (*layout.partials(vmaps)[:-1], width)
    if len(layout.shape) - vmaps > 1:
        partials = (*partials[:-2], partials[-2] * teams, width)
    results = {f"d{name}": (layout.partials(vmaps), dtype) for name in ("x", "residual", *SUMMED)}
    results |= {f"d{name}": (layout.shape, own) for name, own in streams.items()}
    results |= {f"d{name}": (partials, dtype) for name in sums}
    bits = sum(1 << SUMMED.index(name) for name in sums)
    attributes = {"norm": norm, "group_rank": vmaps, "sums": bits}
    attributes |= {} if "x" in streams else {"one_gradient": True}
    out = layout.call("dropout_add_norm_backward", operands, results, **attributes)
    summed = {name: out[f"d{name}"].sum(range(vmaps, len(partials) - 1)) for name in sums}
    return {name: out[f"d{name}"] for name in streams} | summed
