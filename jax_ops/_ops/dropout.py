"""dropout: `where(mask, x / (1 - rate), 0)`. It is its own derivative, so no mask is stored."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._affine import multiply
from jax_ops._core import ArrayLike, Lowering, Operator, Static, avals, checks
from jax_ops._core.derivatives import SelfAdjoint
from jax_ops._core.promotion import standard_promotion
from jax_ops._random.mask import Draw, draw_of, drop, kept, numbered


@standard_promotion
def dropout(
    key: Array | None,
    x: ArrayLike,
    rate: ArrayLike = 0.5,
    *,
    deterministic: bool = False,
    mode: str = "upscale_in_train",
    broadcast_dims: Sequence[int] = (),
) -> Array:
    """Zeroes each element with probability `rate`, using the mask of `dropout_mask`.

    | mode                   | training                         | deterministic    |
    | ---------------------- | -------------------------------- | ---------------- |
    | `"upscale_in_train"`   | `where(mask, x / (1 - rate), 0)` | `x`              |
    | `"downscale_in_infer"` | `where(mask, x, 0)`              | `(1 - rate) * x` |

    From Srivastava et al., "Dropout: A Simple Way to Prevent Neural Networks from Overfitting"
    (2014).

    Args:
      key: one JAX key, typed or raw. It may be None when `deterministic`.
      x: a float or complex array of any shape. Both parts of a complex number share its mask.
      rate: a scalar in [0, 1]. A traced one outside that range gives NaN.
      deterministic: whether this is inference.
      mode: see the table.
      broadcast_dims: dimensions along which the mask is shared.

    Returns:
      An array with the shape and dtype of `x`.

    >>> print(jax_ops.dropout(jax.random.key(0), jnp.ones(4), 0.5))
    [0. 2. 2. 2.]
    """
    if jnp.iscomplexobj(z := checks.array("x", x)):
        if not checks.flag("deterministic", deterministic):
            # Raw, so that using it twice is no reuse.
            key = jnp.stack(draw_of(key, jnp.zeros(()))[:-1])
        f = functools.partial(dropout, key, rate=rate, deterministic=deterministic, mode=mode)
        return jax.lax.complex(*(f(y, broadcast_dims=broadcast_dims) for y in (z.real, z.imag)))
    x = checks.floating("x", x)
    share = checks.fraction("rate", rate, avals.arithmetic_type(x.dtype))
    upscale = checks.one_of("mode", mode, _MODES) == "upscale_in_train"
    dims = _checked_dims(broadcast_dims, x.ndim)
    if not checks.flag("deterministic", deterministic):
        draw = draw_of(key, share)
        return x if checks.is_known(share, 0) else Dropout(x, draw, upscale, dims).bind()
    if not upscale:
        return multiply(x, share.dtype.type(1) - share)
    return multiply(x, 1 + 0 * share) if isinstance(share, jax.Array) else x


@standard_promotion
def dropout_mask(
    key: Array, shape: Sequence[int], rate: ArrayLike = 0.5, *, broadcast_dims: Sequence[int] = ()
) -> Array:
    """The mask that `dropout` uses: True where an element is kept.

    It depends only on the key, the shape and the rate: not on the backend, the dtype, the sharding
    or the release. docs/api.md defines it.

    Its generator is Philox, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3"
    (2011).

    Args:
      key: one JAX key, typed or raw.
      shape: of the mask.
      rate: a scalar in [0, 1]. A traced one outside that range keeps nothing.
      broadcast_dims: dimensions along which the mask is shared.

    Returns:
      A boolean array of `shape`.

    >>> print(jax_ops.dropout_mask(jax.random.key(0), (4,), 0.5))
    [False  True  True  True]
    """
    sizes: tuple = tuple(
        size if jax.export.is_symbolic_dim(size) else checks.static_int("shape", size)
        for size in (shape if isinstance(shape, Sequence | np.ndarray) else [shape])
    )
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must have no negative sizes, got {sizes}")
    dims = _checked_dims(broadcast_dims, len(sizes))
    share = checks.fraction("rate", rate, np.float32)
    return _DropoutMask(draw_of(key, share), sizes, dims).bind()


_MODES = ("upscale_in_train", "downscale_in_infer")


def _checked_dims(broadcast_dims: object, rank: int) -> tuple[int, ...]:
    if not isinstance(broadcast_dims, Sequence | np.ndarray):
        raise TypeError(f"broadcast_dims must be a sequence of integers, got {broadcast_dims!r}")
    dims = list(map(functools.partial(checks.static_int, "broadcast_dims"), broadcast_dims))
    if any(not -rank <= dim < rank for dim in dims):
        raise ValueError(f"broadcast_dims must be in [{-rank}, {rank}), got {tuple(dims)}")
    return tuple(sorted({dim % rank for dim in dims}))


class Dropout(SelfAdjoint):
    x: Array
    draw: Draw
    upscale: Static[bool] = True
    broadcast_dims: Static[tuple[int, ...]] = ()

    def formula(self) -> Array:
        return drop(self.x, self.draw, self.upscale, self.broadcast_dims).astype(self.x.dtype)

    def lower(self, lowering: Lowering) -> Array:
        layout = numbered(lowering.layout(), self.broadcast_dims)
        x, out = {"x": layout.dense(self.x)}, {"out": (layout.shape, self.x.dtype)}
        return layout.call("dropout", x, out, row_rank=layout.vmaps, upscale=self.upscale)["out"]


class _DropoutMask(Operator[Array]):
    draw: Draw
    shape: Static[avals.Shape]
    broadcast_dims: Static[tuple[int, ...]]

    def formula(self) -> Array:
        return jnp.broadcast_to(kept(self.draw, self.shape, self.broadcast_dims), self.shape)

    def results(self) -> Array:
        return avals.like(self.draw.key0, bool, extra=self.shape)

    def lower(self, lowering: Lowering) -> Array:
        layout = numbered(lowering.layout(of_result=True), self.broadcast_dims)
        out = {"out": (layout.shape, bool)}
        return layout.call("dropout_mask", {}, out, row_rank=layout.vmaps)["out"]
