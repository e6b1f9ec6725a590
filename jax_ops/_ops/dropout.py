"""dropout: `where(mask, x / (1 - rate), 0)`. It is its own derivative, so no mask is stored."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import avals, checks
from jax_ops._core.checks import ArrayLike
from jax_ops._core.derivatives import make_self_adjoint
from jax_ops._core.launch import Launch
from jax_ops._core.primitive import Operator
from jax_ops._core.promotion import standard_promotion
from jax_ops._ops import philox
from jax_ops._ops.scale import multiply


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
        options: Any = dict(deterministic=deterministic, mode=mode, broadcast_dims=broadcast_dims)
        if not checks.flag("deterministic", deterministic):
            key = jnp.stack(philox.key_words(key))  # Raw, so that using it twice is no reuse.
        return jax.lax.complex(*(dropout(key, part, rate, **options) for part in (z.real, z.imag)))
    x = checks.floating("x", x)
    share = checks.fraction("rate", rate, avals.arithmetic_type(x.dtype))
    upscale = checks.one_of("mode", mode, _MODES) == "upscale_in_train"
    dims = _checked_dims(broadcast_dims, x.ndim)
    if not checks.flag("deterministic", deterministic):
        words = philox.key_words(key)
        if checks.is_known(share, 0):
            return x
        return masked(x, *words, share, upscale=upscale, broadcast_dims=dims)[0]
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
    sizes = tuple(
        size if jax.export.is_symbolic_dim(size) else checks.static_int("shape", size)
        for size in (shape if isinstance(shape, Sequence | np.ndarray) else [shape])
    )
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must have no negative sizes, got {sizes}")
    dims = _checked_dims(broadcast_dims, len(sizes))
    share = checks.fraction("rate", rate, np.float32)
    return _mask(*philox.key_words(key), share, shape=sizes, broadcast_dims=dims)[0]


_MODES = ("upscale_in_train", "downscale_in_infer")


def _checked_dims(broadcast_dims: Any, rank: int) -> tuple[int, ...]:
    if not isinstance(broadcast_dims, Sequence | np.ndarray):
        raise TypeError(f"broadcast_dims must be a sequence of integers, got {broadcast_dims!r}")
    dims = list(map(functools.partial(checks.static_int, "broadcast_dims"), broadcast_dims))
    if any(not -rank <= dim < rank for dim in dims):
        raise ValueError(f"broadcast_dims must be in [{-rank}, {rank}), got {tuple(dims)}")
    return tuple(sorted({dim % rank for dim in dims}))


def _formula(x: Array, *draw: Array, upscale: bool, broadcast_dims: Any) -> Any:
    *key, rate = draw
    return [philox.drop(x, key, rate, upscale, broadcast_dims).astype(x.dtype)]


def _kernel(launch: Launch, x: Array, *draw: Array, upscale: bool, broadcast_dims: Any) -> Any:
    grid = launch.grid()
    return grid.call(
        "dropout",
        [grid.dense(x), *draw],
        [(grid.shape, x.dtype)],
        row_rank=grid.depth,
        upscale=upscale,
        **philox.numbering(grid, broadcast_dims),
    )


# After x come the key's four words and the rate.
masked = Operator("dropout", _formula, lambda x, *_, **__: [avals.like(x)], _kernel)
make_self_adjoint(masked)


def _mask_formula(*draw: Array, shape: Any, broadcast_dims: Any) -> Any:
    *key, rate = draw
    return [jnp.broadcast_to(philox.kept(key, rate, shape, broadcast_dims), shape)]


def _mask_kernel(launch: Launch, *draw: Array, shape: Any, broadcast_dims: Any) -> Any:
    grid = launch.grid(of_result=True)
    return grid.call(
        "dropout_mask",
        draw,
        [(grid.shape, bool)],
        row_rank=grid.depth,
        **philox.numbering(grid, broadcast_dims),
    )


_mask = Operator(
    "dropout_mask",
    _mask_formula,
    lambda word, *_, shape, **__: [avals.like(word, bool, extra=shape)],
    _mask_kernel,
)
