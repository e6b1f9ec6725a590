"""The row statistics that a softmax loss is made of, and their gradient.

With x the capped logits, and `a = on * target + off` the mass that each class should get:

    max = max_k x_k      sum = sum_k exp(x_k - max)
    mass = sum_k a_k     distance = sum_k a_k (max - x_k)

The loss, `mass * log(sum) + distance`, does not depend on the choice of max. So max counts as a
constant, and `dx_k = dsum * exp(x_k - max) - ddistance * a_k`.

Operators here start with (logits, label, soft_labels, on, off). `on` and `off` are scalars or [K].
With integer labels, soft_labels is a scalar 0.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import avals
from jax_ops._core.avals import Aval
from jax_ops._core.custom_call import Result
from jax_ops._core.derivatives import or_zeros, pullback_rule
from jax_ops._core.guards import masked_by, times_or_zero
from jax_ops._core.launch import Grid, Launch
from jax_ops._core.primitive import Operator

# Labels that match no class. The second also leaves its row unread.
NO_CLASS, SKIP_ROW = -1, -2
NO_ARGMAX = np.iinfo(np.int32).max


class Statistics(NamedTuple):
    max: Array
    sum: Array
    mass: Array
    distance: Array
    argmax: Array  # NO_ARGMAX if no logit is above -inf. Undefined unless asked for.


def _reference(maximum: Array) -> Array:
    """Finite, so that logits of -inf add 0 and not NaN."""
    return jnp.maximum(lax.stop_gradient(maximum), jnp.finfo(maximum.dtype).min)


def merge(parts: Statistics, reduce: Callable[[str, Array], Array]) -> Statistics:
    """Combines slices of the classes. `reduce` takes the "max", "min" or "sum" across them."""
    maximum = reduce("max", lax.stop_gradient(parts.max))
    shift = _reference(maximum) - _reference(parts.max)
    return Statistics(
        maximum,
        reduce("sum", parts.sum * jnp.exp(-shift)),
        reduce("sum", parts.mass),
        reduce("sum", parts.distance + times_or_zero(parts.mass, shift)),
        reduce("min", jnp.where(parts.max == maximum, parts.argmax, NO_ARGMAX)),
    )


def _times(a: Array, b: Array) -> Array:
    """`a * b`. Where `b` is not finite `a` counts as a constant, lest a masked row give it NaN."""
    finite = jnp.isfinite(b)
    return jnp.where(finite, a * jnp.where(finite, b, 0), lax.stop_gradient(a) * b)


def _logits_and_mass(
    operands: Sequence[Array], unread: Array, softcap: float
) -> tuple[Array, Array, Any]:
    """x, a, and the slope of the cap. An unread row is like one with no classes."""
    logits, label, soft_labels, on, off = operands
    x = jnp.where(unread[..., None], -np.inf, logits.astype(on.dtype))
    slope: Any = 1
    if softcap:
        tanh = jnp.tanh(x / softcap)
        x, slope = jnp.where(x == -np.inf, -np.inf, softcap * tanh), 1 - tanh**2
    target = soft_labels.astype(x.dtype) + (label[..., None] == jnp.arange(x.shape[-1]))
    return x, jnp.where(unread[..., None], 0, _times(on, target) + off), slope


def _formula(*operands: Array, softcap: float, find_argmax: bool) -> Statistics:
    x, a, _ = _logits_and_mass(operands, operands[1] == SKIP_ROW, softcap)
    maximum = lax.stop_gradient(x).max(-1)
    gap = _reference(maximum)[..., None] - x
    distance = _times(a, masked_by(a, gap)).sum(-1)
    argmax = jnp.where(maximum == -np.inf, NO_ARGMAX, x.argmax(-1).astype(np.int32))
    return Statistics(maximum, jnp.exp(-gap).sum(-1), a.sum(-1), distance, argmax)


def call(
    grid: Grid,
    target: str,
    operands: Sequence[Array],
    results: Sequence[Result],
    **attributes: Any,
) -> list[Array]:
    """Operands after the first five have one value a row."""
    logits, label, soft_labels, on, off, *by_row = operands
    soft = np.zeros((), logits.dtype)[()]
    return grid.call(
        target,
        [
            grid.dense(logits),
            label[..., None],
            soft if soft_labels.ndim == grid.depth else grid.dense(soft_labels),
            on,
            off,
            *(x[..., None] for x in by_row),
        ],
        results,
        origin_strides=(1,),
        **attributes,
    )


def result_types(grid: Grid, dtype: Any, parts: int) -> list[Result]:
    shape = (*grid.shape[:-1], parts)
    return [(shape, dtype)] * 4 + [(shape, np.int32)]


def _kernel(launch: Launch, *operands: Array, **params: Any) -> Any:
    grid = launch.grid()
    parts = grid.pieces[-1] * grid.parts(-1)
    results = result_types(grid, operands[3].dtype, parts)
    out = Statistics(*call(grid, "softmax_statistics", operands, results, **params))
    if parts > 1:
        out = merge(out, lambda how, x: getattr(x, how)(-1, keepdims=True).astype(x.dtype))
    return [x[..., 0] for x in out]


def row_results(x: Aval, dtype: Any) -> list[Aval]:
    return [avals.like(x, dtype, avals.ROWS)] * 4 + [avals.like(x, np.int32, avals.ROWS)]


statistics = Operator(
    "softmax_statistics",
    _formula,
    lambda x, *others, **_: row_results(x, others[-1].dtype),
    _kernel,
)


def _gradient_formula(*operands: Array, softcap: float, in_place: bool) -> Any:
    *inputs, maximum, dsum, ddistance = operands
    # Sound rows are read even without cotangents, for the derivative with respect to those.
    sound = ((inputs[0] < np.inf) & jnp.isfinite(inputs[2])).all(-1)
    unread = (inputs[1] == SKIP_ROW) | ((dsum == 0) & (ddistance == 0) & ~sound)
    x, a, slope = _logits_and_mass(inputs, unread, softcap)
    reference = jnp.where(unread, 0, _reference(maximum))
    dx = dsum[..., None] * jnp.exp(x - reference[..., None]) - ddistance[..., None] * a
    return [jnp.where(unread[..., None], 0, dx * slope).astype(inputs[0].dtype)]


def _gradient_kernel(launch: Launch, *operands: Array, softcap: float, in_place: bool) -> Any:
    grid = launch.grid()
    results = [(grid.shape, operands[0].dtype)]
    aliases = {0: 0} if in_place else None
    return call(grid, "softmax_gradient", operands, results, softcap=softcap, in_place=aliases)


# After the five inputs come max, dsum and ddistance.
gradient = Operator(
    "softmax_gradient", _gradient_formula, lambda x, *_, **__: [avals.like(x)], _gradient_kernel
)


def gradient_operands(saved: Sequence[Array], cotangents: Sequence[Any]) -> list[Array]:
    """What `gradient` needs besides the inputs, from the results of `statistics`."""
    _, dsum, _, ddistance = map(functools.partial(or_zeros, like=saved[0]), cotangents)
    return [saved[0], dsum, ddistance]


def _pullback(
    operands: Any, saved: Any, cotangents: Any, moving: Any, *, softcap: float, **_: Any
) -> Any:
    by_row = gradient_operands(saved, cotangents)
    return gradient(*operands, *by_row, softcap=softcap, in_place=False)


statistics.define_jvp([0], pullback_rule(statistics, _pullback))
