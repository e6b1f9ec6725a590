"""The row statistics that a softmax loss is made of, and their gradient.

With x the capped logits, and `a = on * target + off` the mass that each class should get:

    max = max_k x_k      1 + rest = sum_k exp(x_k - max)
    mass = sum_k a_k     distance = sum_k a_k (max - x_k)
    loss = mass * log1p(rest) + distance

The loss does not depend on the choice of max. So max counts as a constant, and

    dx_k = pull * exp(x_k - max) - push * a_k
    pull = drest + dloss * mass / (1 + rest)      push = ddistance + dloss

For the top class of a confident row those two terms cancel. That is why the loss is a statistic of
its own: with dloss at hand, `dtop = pull - push * mass` can be had without subtracting.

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
from jax_ops._core.guards import is_minus_infinity, masked_by, or_nan, times_or_zero
from jax_ops._core.launch import Grid, Launch
from jax_ops._core.primitive import Operator

# Labels that match no class. The second also leaves its row unread.
NO_CLASS, SKIP_ROW = -1, -2
NO_ARGMAX = np.iinfo(np.int32).max
_CONFIDENT = 0.5  # kConfident in softmax_cross_entropy.cc


class Statistics(NamedTuple):
    """Those of a skipped row are finite, and mean nothing."""

    max: Array
    rest: Array  # 0 if no logit is above -inf.
    mass: Array
    distance: Array
    loss: Array
    argmax: Array  # NO_ARGMAX if no logit is above -inf. Undefined unless asked for.


COUNT = len(Statistics._fields)
# Takes the "max", "min" or "sum" across slices of the classes.
Reduce = Callable[[str, Array], Array]


def with_loss(
    maximum: Array, rest: Array, mass: Array, distance: Array, argmax: Array
) -> Statistics:
    log_sum = jnp.log1p(jnp.where(jnp.isfinite(rest), rest, 0))
    # What is not finite is only added, so that a cotangent of 0 stays 0.
    loss = _times(log_sum, mass) + distance + jnp.where(jnp.isfinite(rest), 0, rest)
    return Statistics(maximum, rest, mass, distance, loss, argmax)


def _reference(maximum: Array) -> Array:
    """Finite, so that logits of -inf add 0 and not NaN."""
    limit = jnp.finfo(maximum.dtype).max
    return lax.stop_gradient(maximum).clip(-limit, limit)


def merge(parts: Statistics, reduce: Reduce) -> Statistics:
    """Combines slices of the classes."""
    maximum = reduce("max", lax.stop_gradient(parts.max))
    shift = _reference(maximum) - _reference(parts.max)
    has_top = ~is_minus_infinity(parts.max)
    leads = has_top & (parts.max == maximum)
    rest = jnp.where(leads, parts.rest, (parts.rest + has_top) * jnp.exp(-shift))
    return with_loss(
        maximum,
        reduce("sum", rest) + jnp.maximum(reduce("sum", leads.astype(rest.dtype)) - 1, 0),
        reduce("sum", parts.mass),
        reduce("sum", parts.distance + times_or_zero(parts.mass, shift)),
        reduce("min", jnp.where(leads, parts.argmax, NO_ARGMAX)),
    )


def merge_for_derivatives(parts: Statistics, reduce: Reduce) -> Statistics:
    """`merge`, where a confident row's loss goes through that of the slice with its top class."""
    whole = merge(parts, reduce)
    confident = (whole.rest < _CONFIDENT) & jnp.isfinite(whole.loss) & jnp.isfinite(whole.max)
    leads, shift = parts.max == whole.max, _reference(whole.max) - _reference(parts.max)
    rest, mass, distance, loss, all_rest = (
        jnp.where(confident, x, 0) for x in (*parts[1:5], whole.rest)
    )
    others = reduce("sum", jnp.where(leads, 0, (1 + rest) * jnp.exp(-shift)))
    share = jnp.where(
        leads,
        loss + mass * jnp.log1p(others / (1 + rest)),
        distance + times_or_zero(mass, shift + jnp.log1p(all_rest)),
    )
    return whole._replace(loss=jnp.where(confident, reduce("sum", share), whole.loss))


def _times(a: Array, b: Array) -> Array:
    """`a * b`. Where `b` is not finite `a` counts as a constant, lest a masked row give it NaN."""
    finite = jnp.isfinite(b)
    return jnp.where(finite, a * jnp.where(finite, b, 0), lax.stop_gradient(a) * b)


def _is_sound(logits: Array) -> Array:
    return jnp.isfinite(logits) | (logits < 0)


def _logits_and_mass(
    operands: Sequence[Array], unread: Array, softcap: float
) -> tuple[Array, Array, Any]:
    """x, a, and the slope of the cap. An unread row has zeros for both."""
    logits, label, soft_labels, on, off = operands
    x = jnp.where(unread[..., None], 0, logits.astype(on.dtype))
    slope: Any = 1
    if softcap:
        tanh = jnp.tanh(x / softcap)
        x = jnp.where(is_minus_infinity(x), lax.stop_gradient(x), softcap * tanh)
        slope = 1 - tanh**2
    target = soft_labels.astype(x.dtype) + (label[..., None] == jnp.arange(x.shape[-1]))
    return x, jnp.where(unread[..., None], 0, _times(on, target) + off), slope


def _formula(*operands: Array, softcap: float, find_argmax: bool) -> Statistics:
    logits, label = operands[:2]
    # A spoiled row's NaN is added last, so that a weight of 0 keeps it out of every derivative.
    spoils = jnp.isnan(logits) if softcap else ~_is_sound(logits)
    spoiled = spoils.any(-1) & (label != SKIP_ROW)
    stand_in = jnp.where(logits > 0, jnp.finfo(logits.dtype).max, 0)
    inputs = jnp.where(spoils, stand_in, logits), *operands[1:]
    x, a, _ = _logits_and_mass(inputs, label == SKIP_ROW, softcap)
    fixed = lax.stop_gradient(x)
    maximum, index = fixed.max(-1, keepdims=True), jnp.arange(x.shape[-1], dtype=np.int32)
    # Unlike jnp.argmax, this gathers nothing across devices.
    largest = (fixed == maximum) & ~is_minus_infinity(maximum)
    argmax = jnp.where(largest, index, NO_ARGMAX).min(-1, keepdims=True)
    top = index == argmax

    def measured_by(gap: Array) -> Statistics:
        rest = jnp.where(top, jnp.expm1(-gap), jnp.exp(-gap)).sum(-1)
        rest += or_nan(~spoiled, 0, rest.dtype)
        distance = _times(a, masked_by(a, gap)).sum(-1)
        return with_loss(maximum[..., 0], rest, a.sum(-1), distance, argmax[..., 0])

    stats = measured_by(_reference(maximum) - x)
    # With a max that moves with a confident row's top class, nothing cancels in its derivative.
    moving = top & (stats.rest < _CONFIDENT)[..., None]
    moving_max = _reference(maximum) + jnp.where(moving, x - fixed, 0).sum(-1, keepdims=True)
    return stats._replace(loss=measured_by(jnp.where(moving, 0, moving_max - x)).loss)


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
    out = with_loss(*call(grid, "softmax_statistics", operands, results, rest=True, **params))
    if parts > 1:
        out = merge(out, lambda how, x: getattr(x, how)(-1, keepdims=True).astype(x.dtype))
    return [x[..., 0] for x in out]


def row_results(x: Aval, dtype: Any) -> list[Aval]:
    return [avals.like(x, dtype, avals.ROWS)] * (COUNT - 1) + [avals.like(x, np.int32, avals.ROWS)]


statistics = Operator(
    "softmax_statistics",
    _formula,
    lambda x, *others, **_: row_results(x, others[-1].dtype),
    _kernel,
)


def _factors(
    rest: Array, mass: Array, drest: Array, ddistance: Array, dloss: Array
) -> tuple[Array, Array, Array, Array]:
    """pull, push, whether the top class is better off with dtop, and dtop."""
    through_loss = times_or_zero(dloss, mass / (1 + rest))
    confident = (rest < _CONFIDENT) & (ddistance == 0)
    dtop = drest - ddistance * mass - through_loss * rest
    return drest + through_loss, ddistance + dloss, confident, dtop


def _gradient_formula(*operands: Array, softcap: float, in_place: bool) -> Any:
    inputs, by_row = operands[:5], operands[5:]
    # Sound rows are read even without cotangents, for the derivative with respect to those.
    logits, label, soft_labels = inputs[:3]
    sound = (_is_sound(logits) & jnp.isfinite(soft_labels)).all(-1)
    unused = functools.reduce(jnp.logical_and, [cotangent == 0 for cotangent in by_row[3:]])
    unread = (label == SKIP_ROW) | (unused & ~sound)
    x, a, slope = _logits_and_mass(inputs, unread, softcap)
    maximum, rest, mass, *cotangents = (jnp.where(unread, 0, y)[..., None] for y in by_row)
    pull, push, confident, dtop = _factors(rest, mass, *cotangents)
    exponent = x - _reference(maximum)
    e = jnp.exp(exponent)
    # The last term is 0, but not its derivative.
    for_top = dtop + push * (mass - a) + pull * jnp.expm1(exponent)
    dx = jnp.where(confident & (e >= _CONFIDENT), for_top, pull * e - push * a)
    return [(dx * slope).astype(logits.dtype)]


def _gradient_kernel(launch: Launch, *operands: Array, softcap: float, in_place: bool) -> Any:
    inputs, (maximum, rest, mass, *cotangents) = operands[:5], operands[5:]
    pull, push, confident, dtop = _factors(rest, mass, *cotangents)
    grid = launch.grid()
    return call(
        grid,
        "softmax_gradient",
        [*inputs, maximum, pull, push, mass, jnp.where(confident, dtop, np.nan)],
        [(grid.shape, operands[0].dtype)],
        softcap=softcap,
        top=True,
        in_place={0: 0} if in_place else None,
    )


# After the five inputs come `gradient_operands`.
gradient = Operator(
    "softmax_gradient", _gradient_formula, lambda x, *_, **__: [avals.like(x)], _gradient_kernel
)


def gradient_operands(saved: Sequence[Array], cotangents: Sequence[Any]) -> list[Array]:
    """max, rest, mass, drest, ddistance and dloss, from the results of `statistics`."""
    _, drest, _, ddistance, dloss = map(functools.partial(or_zeros, like=saved[0]), cotangents)
    return [*saved[:3], drest, ddistance, dloss]


def _pullback(
    operands: Any, saved: Any, cotangents: Any, moving: Any, *, softcap: float, **_: Any
) -> Any:
    by_row = gradient_operands(saved, cotangents)
    return gradient(*operands, *by_row, softcap=softcap, in_place=False)


statistics.define_jvp([0], pullback_rule(statistics, _pullback))
