"""From row statistics to a loss: what softmax_cross_entropy and linear_cross_entropy share."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import avals, checks
from jax_ops._core.avals import Aval
from jax_ops._core.guards import is_minus_infinity, or_nan, ratio_or_zero
from jax_ops._core.primitive import MaybeArray, Operator
from jax_ops._core.promotion import standard_promotion
from jax_ops._ops.saved_gradient import loss_tangent
from jax_ops._ops.softmax_statistics import (
    COUNT,
    NO_ARGMAX,
    NO_CLASS,
    SKIP_ROW,
    Statistics,
    merge_for_derivatives,
)


class SoftmaxAux(NamedTuple):
    """By-products of a softmax loss, one value a row."""

    logsumexp: Array
    """Of the capped logits; 0 for an ignored row. It is differentiable."""
    prediction: Array
    """The first argmax, as int32; -1 for an ignored row."""


jax.export.register_namedtuple_serialization(SoftmaxAux, serialized_name="jax_ops.SoftmaxAux")


class Targets(NamedTuple):
    labels: Array
    smoothing: Array | None
    prior: Array | None
    class_weights: Array | None
    weights: Array | None


@dataclasses.dataclass(frozen=True)
class Options:
    dtype: np.dtype  # Of the logits.
    classes: int  # On this shard.
    ignore_index: int | None
    z_loss: float
    softcap: float  # 0 for none.
    reduction: str
    return_aux: bool
    axis_name: Hashable | None


def checked(
    logits_shape: Sequence[int], logits_dtype: np.dtype, labels: Any, **given: Any
) -> tuple[Targets, Options]:
    """Checks the labels, and the options that both public functions have."""
    *rows, classes = logits_shape
    if checks.is_float(labels.dtype):
        checks.shape("labels", labels, logits_shape, "that of the logits, when they are floats")
    else:
        checks.shape("labels", checks.integers("labels", labels), rows, "one for each row")
    ignore_index, axis_name = checks.ignore_index(given["ignore_index"]), given["axis_name"]
    if checks.is_integer(labels.dtype) and not isinstance(labels, jax.Array):
        # JAX would wrap 64-bit values on their way to the device.
        ignored = checks.equal_to(labels, ignore_index)
        labels = np.where(ignored, SKIP_ROW, np.maximum(checks.saturated(labels), NO_CLASS))
        ignore_index = SKIP_ROW
    if axis_name is not None:
        try:
            lax.axis_size(axis_name)
        except (NameError, TypeError) as error:
            raise ValueError(
                f"axis_name must be an axis of shard_map, got {axis_name!r}"
            ) from error

    def optional(name: str, check: Any, *args: Any, **kwargs: Any) -> Any:
        return None if given[name] is None else check(name, given[name], *args, **kwargs)

    dtype = avals.arithmetic_type(logits_dtype)
    softcap = optional("softcap", checks.static_float, positive=True) or 0.0
    least = float(np.finfo(dtype).tiny)
    if softcap and not least <= softcap <= 1 / least:
        raise ValueError(f"softcap must be in [{least:.1e}, {1 / least:.1e}], got {softcap}")
    smoothing = checks.fraction("label_smoothing", given["label_smoothing"], dtype)
    targets = Targets(
        labels,
        None if checks.is_known(smoothing, 0) else smoothing,
        optional("prior", checks.by_class, classes),
        optional("class_weights", checks.by_class, classes),
        optional("weights", checks.weights, rows),
    )
    return targets, Options(
        logits_dtype,
        classes,
        ignore_index,
        checks.static_float("z_loss", given["z_loss"]),
        softcap,
        checks.reduction(given["reduction"]),
        checks.flag("return_aux", given["return_aux"]),
        axis_name,
    )


def _log_sum(stats: Statistics, void: Array) -> Array:
    return jnp.log1p(jnp.where(void, 0, stats.rest))


def _weighted_losses(stats: Statistics, skipped: Array, weights: Array, z_loss: float) -> Array:
    # A weight of 0 masks a row whatever it holds. Finite rows stay, for the weights' derivative.
    finite = jnp.isfinite(stats.loss + stats.max if z_loss else stats.loss)
    void = skipped | ((weights == 0) & ~finite)
    losses = stats.loss
    if z_loss:
        masked = is_minus_infinity(stats.max)
        logsumexp = jnp.where(void | masked, 0, stats.max) + _log_sum(stats, void)
        losses += jnp.where(masked, -lax.stop_gradient(stats.max), z_loss * logsumexp**2)
    losses = jnp.where(void, 0, losses)
    # The statistics keep a NaN out of their derivatives, in case the row is masked.
    return jnp.where(void, 0, weights + or_nan(~jnp.isnan(losses), 0, losses.dtype)) * losses


def _aux(stats: Statistics, skipped: Array) -> SoftmaxAux:
    return SoftmaxAux(
        jnp.where(skipped, 0, stats.max + _log_sum(stats, skipped)),
        jnp.where(skipped, -1, jnp.where(stats.argmax == NO_ARGMAX, 0, stats.argmax)),
    )


class Head:
    """A source of logits: an array, or a projection. Its operators take that source's arrays first.

    Args:
      statistics: `(*sources, label, soft_labels, on, off)` to the row statistics.
      single_pass: takes the row weights too, and also gives the gradients of the weighted total for
        the sources in its parameter `moving`.
    """

    def __init__(self, name: str, sources: int, statistics: Operator, single_pass: Operator):
        self.statistics, self._single_pass, self._sources = statistics, single_pass, sources
        self.total = Operator(f"{name}_total", self._total_formula, self._total_results)
        self.total.define_jvp(range(sources), self._total_jvp)
        # The kernel skips rows of weight 0, whose statistics a derivative for the weights needs.
        single_pass.define_jvp(range(sources + 5), single_pass.formula_jvp)

    def _finish(self, stats: Any, operands: Sequence[Array], z_loss: float, aux: bool) -> list[Any]:
        stats, skipped = Statistics(*stats), operands[self._sources] == SKIP_ROW
        total = _weighted_losses(stats, skipped, operands[-1], z_loss).sum()
        return [total, *_aux(stats, skipped)] if aux else [total]

    def _total_formula(self, *operands: Array, z_loss: float, **params: Any) -> Any:
        stats = self.statistics(*operands[:-1], **params)
        return self._finish(stats, operands, z_loss, params["find_argmax"])

    def _total_results(self, *operands: Aval, z_loss: float, **params: Any) -> list[Aval]:
        maximum, *_, argmax = self.statistics.results(*operands[:-1], **params)
        total = avals.like(maximum, dims=avals.SCALAR)
        return [total, maximum, argmax] if params["find_argmax"] else [total]

    def _total_jvp(self, operands: Any, tangents: Sequence[MaybeArray], **params: Any) -> Any:
        moving = tuple(i for i, tangent in enumerate(tangents) if tangent is not None)
        out = self._single_pass(*operands, moving=moving, **params)
        results = self._finish(out[:COUNT], operands, params["z_loss"], params["find_argmax"])
        dtotal = loss_tangent(results[0], out[COUNT:], tangents)
        if len(results) == 1:
            return results, [dtotal]
        # XLA drops this second route unless aux.logsumexp is differentiated.
        return results, [dtotal, *self.total.formula_tangents(operands, tangents, **params)[1:]]


@jax.custom_jvp
def _look_up(table: Array, index: Array) -> Array:
    """`table[index]`, and 0 for a negative index."""
    aval = jax.typeof(index)
    found = avals.with_auto_axes(lambda t, i: [t[jnp.maximum(i, 0)]], [aval])(table, index)[0]
    return jnp.where(index >= 0, found, 0)


@_look_up.defjvp
@standard_promotion
def _look_up_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The transpose of a gather is a scatter-add, whose order of addition is not fixed.
    def select(dtable: Array, index: Array) -> list[Array]:
        return [jnp.where(index[..., None] == jnp.arange(len(dtable)), dtable, 0).sum(-1)]

    index = primals[1]
    [tangent] = avals.with_auto_axes(select, [jax.typeof(index)])(tangents[0], index)
    return _look_up(*primals), tangent


def _row_weights(
    targets: Targets, options: Options, label: Array, skipped: Array, bad: Array
) -> Array:
    """What each row's loss is multiplied by, the mean's divisor included."""
    dtype = avals.arithmetic_type(options.dtype)
    weights = avals.sharded_as(jnp.ones_like(skipped, dtype), jax.typeof(skipped))
    if targets.weights is not None:
        weights *= targets.weights
    if options.reduction == "mean":
        counted = weights
        if targets.class_weights is not None and checks.is_integer(targets.labels.dtype):
            found = _look_up(targets.class_weights, label)
            if options.axis_name is not None:
                found = lax.psum(found, options.axis_name)
            counted *= jnp.where(bad, 1, found)
        weights = ratio_or_zero(weights, jnp.where(skipped, 0, counted).sum())
    return weights + or_nan(~bad, 0, dtype)


def _class_masses(targets: Targets, dtype: np.dtype, classes: Any) -> tuple[Any, Any]:
    """`on` and `off`: the class weights times the smoothed target are `on * target + off`."""
    scale = dtype.type(1) if targets.class_weights is None else targets.class_weights
    if targets.smoothing is None:
        return scale, dtype.type(0)
    share = targets.smoothing
    off = share / classes if targets.prior is None else share * targets.prior
    return scale * (1 - share), scale * off


@functools.partial(jax.jit, static_argnames=("head", "options", "head_params"), inline=True)
def loss(
    head: Head, sources: Sequence[Array], targets: Targets, options: Options, head_params: Any = ()
) -> Any:
    dtype, axis = avals.arithmetic_type(options.dtype), options.axis_name
    targets = Targets(targets.labels, *jax.tree.map(lambda x: x.astype(dtype), targets[1:]))
    classes = options.classes * (1 if axis is None else lax.axis_size(axis))
    first_class = 0 if axis is None else lax.axis_index(axis) * options.classes
    sources = [avals.following(sources[0], targets.labels), *sources[1:]]
    rows = avals.like(jax.typeof(sources[0]), dims=avals.ROWS)

    soft_labels: Any = dtype.type(0)
    if checks.is_float(targets.labels.dtype):
        soft_labels = targets.labels
        if soft_labels.dtype != options.dtype:
            soft_labels = soft_labels.astype(dtype)
        label = avals.sharded_as(jnp.full(rows.shape, NO_CLASS, np.int32), rows)
        skipped = bad = jnp.zeros_like(label, bool)
    else:
        labels = avals.sharded_as(targets.labels, rows)
        skipped, label = checks.equal_to(labels, options.ignore_index), checks.saturated(labels)
        bad = ~skipped & ((label < 0) | (label >= classes))
        here = ~bad & (label >= first_class) & (label - first_class < options.classes)
        label = jnp.where(skipped, SKIP_ROW, jnp.where(here, label - first_class, NO_CLASS))

    operands = *sources, label, soft_labels, *_class_masses(targets, dtype, classes)
    weights = _row_weights(targets, options, label, skipped, bad)
    params = dict(head_params, softcap=options.softcap, find_argmax=options.return_aux)

    # A float16 gradient would underflow before a loss scale could reach it. Auto axes may split the
    # classes, and then rescaling a saved gradient would cost more than reading the logits again.
    mesh = avals.mesh_of(*map(jax.typeof, sources))
    two_passes = options.dtype == np.float16 or avals.shard_count(mesh, mesh.auto_axes) > 1
    if options.reduction != "none" and axis is None and not two_passes:
        total, *aux = head.total(*operands, weights, z_loss=options.z_loss, **params)
        return (total, SoftmaxAux(*aux)) if aux else total

    stats = Statistics(*head.statistics(*operands, **params))
    if axis is not None:
        argmax = jnp.where(stats.argmax == NO_ARGMAX, NO_ARGMAX, stats.argmax + first_class)
        stats = merge_for_derivatives(
            stats._replace(argmax=argmax), lambda how, x: getattr(lax, f"p{how}")(x, axis)
        )
    losses = _weighted_losses(stats, skipped, weights, options.z_loss)
    if options.reduction != "none":
        losses = losses.sum()
    return (losses, _aux(stats, skipped)) if options.return_aux else losses


def total_cotangents(stats: Any, label: Array, weights: Array, z_loss: float) -> Sequence[Array]:
    """The gradient of the weighted total with respect to the float statistics."""

    def total(floats: Sequence[Array]) -> Array:
        whole = Statistics(*floats, stats[-1])  # type: ignore[call-arg]
        return _weighted_losses(whole, label == SKIP_ROW, weights, z_loss).sum()

    return jax.grad(total)(list(stats[:-1]))
