"""The row loss of softmax_cross_entropy and linear_cross_entropy.

With x the scores, T the temperature, and `a = on * target + off` the mass that each class
should get:

    max = max_k x_k      gap_k = (max - x_k) / T      1 + rest = sum_k exp(-gap_k)
    mass = sum_k a_k     distance = sum_k a_k gap_k
    loss = mass * log1p(rest) + distance

The loss does not depend on the choice of max. So max counts as a constant, and for x_k / T

    dx_k = pull * exp(-gap_k) - push * a_k
    pull = drest + dloss * mass / (1 + rest)      push = ddistance + dloss

For the top class of a confident row those two terms cancel. That is why the loss is a statistic of
its own: with dloss at hand, `dtop = pull - push * mass` can be had without subtracting.
"""

import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, Static, avals, checks
from jax_ops._core.guards import finite, is_minus_infinity, masked_by, times, times_or_zero
from jax_ops._loss import masking
from jax_ops._loss.driver import Driver
from jax_ops._loss.normaliser import Top
from jax_ops._loss.row_loss import NO_INDEX, Reduce, RowLoss
from jax_ops._loss.scores import Scoring
from jax_ops._loss.short_rows import WholeLoss

_CONFIDENT = 0.5  # kConfident in softmax_cross_entropy.cc


class SoftmaxAux(NamedTuple):
    """By-products of a softmax loss, one value a row."""

    logsumexp: Array
    """After the cap and the temperature; 0 for an ignored row. It is differentiable."""
    prediction: Array
    """The first argmax of the logits, as int32; -1 for an ignored row."""


jax.export.register_namedtuple_serialization(SoftmaxAux, serialized_name="jax_ops.SoftmaxAux")
# Pickles name its module: the public one, or this one as version 0.1.0 called it.
SoftmaxAux.__module__ = "jax_ops"
sys.modules["jax_ops._ops.softmax_loss"] = sys.modules[__name__]


class Statistics(NamedTuple):
    max: Array
    sum_exp_minus_one: Array  # 0 if no score is above -inf.
    mass: Array
    weighted_gap: Array
    loss: Array
    argmax: Array  # NO_INDEX if no score is above -inf. Undefined unless asked for.
    max_logit: Array  # The logit at argmax. A cap may round different logits to one score.


class CrossEntropy(RowLoss[Statistics]):
    soft_labels: Array  # A scalar 0 with integer labels.
    label_mass: Array  # A scalar, or [K].
    smoothing_mass: Array | None  # None without smoothing.
    z_loss: Static[float]
    find_argmax: Static[bool]
    # Released exports need this attribute: without it, the kernels give the sums of version 0.1.0.
    rest: Static[bool] = True

    record, indices, targets, second = Statistics, ("argmax",), "softmax", "soft_labels"

    def statistics(self, x: Array, is_label: Array, scoring: Scoring) -> Statistics:
        a, (maximum, argmax, top, missed) = self._masses(is_label), Top.of(x)

        def measured_by(difference: Array) -> Statistics:
            gap = scoring.over_temperature(difference)
            sum_exp_minus_one = jnp.where(top, jnp.expm1(-gap), jnp.exp(-gap)).sum(-1) - missed
            weighted_gap = times(a, masked_by(a, gap)).sum(-1)
            return _with_loss(
                maximum[..., 0], sum_exp_minus_one, a.sum(-1), weighted_gap, argmax[..., 0]
            )

        s = measured_by(finite(maximum) - x)
        # With a max that moves with a confident row's top class, nothing cancels in its derivative.
        moving = top & (s.sum_exp_minus_one < _CONFIDENT)[..., None]
        moved = jnp.where(moving, x - lax.stop_gradient(x), 0).sum(-1, keepdims=True)
        moving_max = finite(maximum) + moved
        return s._replace(loss=measured_by(jnp.where(moving, 0, moving_max - x)).loss)

    def with_uncapped(self, s: Statistics, logits: Array) -> Statistics:
        top = Top.of(logits)
        return s._replace(argmax=top.argmax[..., 0], max_logit=top.max[..., 0])

    def merge(self, parts: Statistics, reduce: Reduce, scoring: Scoring) -> Statistics:
        maximum = reduce("max", lax.stop_gradient(parts.max))
        max_logit = (
            reduce("max", lax.stop_gradient(parts.max_logit)) if scoring.softcap else maximum
        )
        shift = scoring.over_temperature(finite(maximum) - finite(parts.max))
        has_top = ~is_minus_infinity(parts.max)
        leads = has_top & (parts.max == maximum)
        sum_exp_minus_one = jnp.where(
            leads, parts.sum_exp_minus_one, (parts.sum_exp_minus_one + has_top) * jnp.exp(-shift)
        )
        return _with_loss(
            maximum,
            reduce("sum", sum_exp_minus_one)
            + jnp.maximum(reduce("sum", leads.astype(sum_exp_minus_one.dtype)) - 1, 0),
            reduce("sum", parts.mass),
            reduce("sum", parts.weighted_gap + times_or_zero(parts.mass, shift)),
            reduce(
                "min", jnp.where(has_top & (parts.max_logit == max_logit), parts.argmax, NO_INDEX)
            ),
            max_logit,
        )

    def merge_shards(self, parts: Statistics, reduce: Reduce, scoring: Scoring) -> Statistics:
        """A confident row's loss goes through that of the shard with its top class."""
        whole = self.merge(parts, reduce, scoring)
        confident = (
            (whole.sum_exp_minus_one < _CONFIDENT)
            & jnp.isfinite(whole.loss)
            & jnp.isfinite(whole.max)
        )
        leads = parts.max == whole.max
        shift = scoring.over_temperature(finite(whole.max) - finite(parts.max))
        own, all_rest = jax.tree.map(
            lambda x: jnp.where(confident, x, 0), (parts, whole.sum_exp_minus_one)
        )
        others = reduce("sum", jnp.where(leads, 0, (1 + own.sum_exp_minus_one) * jnp.exp(-shift)))
        share = jnp.where(
            leads,
            own.loss + own.mass * jnp.log1p(others / (1 + own.sum_exp_minus_one)),
            own.weighted_gap + times_or_zero(own.mass, shift + jnp.log1p(all_rest)),
        )
        return whole._replace(loss=jnp.where(confident, reduce("sum", share), whole.loss))

    def losses(self, s: Statistics, scoring: Scoring) -> Array:
        if not self.z_loss:
            return s.loss
        masked = is_minus_infinity(s.max)
        logsumexp = _logsumexp(jnp.where(masked, 0, s.max), s.sum_exp_minus_one, scoring)
        penalty = jnp.where(masked, -lax.stop_gradient(s.max), self.z_loss * logsumexp**2)
        return s.loss + penalty

    def factors(self, s: Statistics, cotangents: Statistics) -> Named:
        softmax_scale, target_scale, confident, top_gradient = _factors(s, cotangents)
        own = {
            "softmax_scale": softmax_scale,
            "target_scale": target_scale,
            "top_gradient": jnp.where(confident, top_gradient, np.nan),
        }
        return own | {"max": s.max, "mass": s.mass}

    def gradient(
        self, x: Array, is_label: Array, s: Statistics, d: Statistics, scoring: Scoring
    ) -> Array:
        softmax_scale, target_scale, confident, top_gradient = _factors(s, d)
        a, exponent = self._masses(is_label), scoring.over_temperature(x - finite(s.max))
        e = jnp.exp(exponent)
        # The last term is 0, but not its derivative.
        for_top = top_gradient + target_scale * (s.mass - a) + softmax_scale * jnp.expm1(exponent)
        return jnp.where(
            confident & (e >= _CONFIDENT), for_top, softmax_scale * e - target_scale * a
        )

    def of_columns(self, gaps: list[Array], label: Array) -> Array | None:
        if self.soft_labels.ndim or self.z_loss:
            return None
        own_gap, sum_exp_minus_one, top_is_seen = (
            gaps[0],
            jnp.zeros_like(gaps[0]),
            jnp.zeros_like(label, bool),
        )
        for k, gap in enumerate(gaps):
            own_gap = jnp.where(label == k, gap, own_gap)
            sum_exp_minus_one += jnp.where((gap == 0) & ~top_is_seen, 0, jnp.exp(-gap))
            top_is_seen |= gap == 0
        terms = [
            (
                self.label_mass[jnp.maximum(label, 0)] if self.label_mass.ndim else self.label_mass,
                own_gap,
            )
        ]
        if self.smoothing_mass is not None:
            terms += zip(jnp.broadcast_to(self.smoothing_mass, len(gaps)), gaps, strict=True)
        weighted_gap = sum(jnp.where(a == 0, 0, a * gap) for a, gap in terms)
        return sum(a for a, _ in terms) * jnp.log1p(sum_exp_minus_one) + weighted_gap

    def within(self, is_class: Array) -> "CrossEntropy":
        smoothing_mass = (
            None if self.smoothing_mass is None else jnp.where(is_class, self.smoothing_mass, 0)
        )
        return super().within(is_class).replace(smoothing_mass=smoothing_mass)

    def operands(self, dtype: np.dtype) -> Named:
        return {"smoothing_mass": dtype.type(0)} | super().operands(dtype)

    def with_mass_at(
        self, s: Statistics, score: Array, mass: Array, scoring: Scoring
    ) -> Statistics:
        """With more `mass` on a class that `s` has counted, and that has this `score`."""
        weighted_gap = s.weighted_gap + times_or_zero(
            mass, scoring.over_temperature(finite(s.max) - score)
        )
        return _with_loss(
            s.max, s.sum_exp_minus_one, s.mass + mass, weighted_gap, s.argmax, s.max_logit
        )

    def unwanted(self, scoring: Scoring) -> tuple[str, ...]:
        return () if self.find_argmax and scoring.softcap else ("max_logit",)

    def completed(self, stored: Named) -> Statistics:
        return _with_loss(**stored)

    def spoiled(self, s: Statistics, nan_or_zero: Array) -> Statistics:
        return s._replace(
            sum_exp_minus_one=s.sum_exp_minus_one + nan_or_zero, loss=s.loss + nan_or_zero
        )

    def _masses(self, is_label: Array) -> Array:
        target = times(self.label_mass, self.soft_labels.astype(self.label_mass.dtype) + is_label)
        return target if self.smoothing_mass is None else target + self.smoothing_mass


def _with_loss(
    max: Array,
    sum_exp_minus_one: Array,
    mass: Array,
    weighted_gap: Array,
    argmax: Array,
    max_logit: Array | None = None,
) -> Statistics:
    log_sum = jnp.log1p(jnp.where(jnp.isfinite(sum_exp_minus_one), sum_exp_minus_one, 0))
    # What is not finite is only added, so that a cotangent of 0 stays 0.
    loss = (
        times(log_sum, mass)
        + weighted_gap
        + jnp.where(jnp.isfinite(sum_exp_minus_one), 0, sum_exp_minus_one)
    )
    return Statistics(
        max,
        sum_exp_minus_one,
        mass,
        weighted_gap,
        loss,
        argmax,
        max if max_logit is None else max_logit,
    )


def _logsumexp(maximum: Array, sum_exp_minus_one: Array, scoring: Scoring) -> Array:
    return scoring.over_temperature(maximum) + jnp.log1p(sum_exp_minus_one)


def _factors(s: Statistics, d: Statistics) -> tuple[Array, Array, Array, Array]:
    """pull, push, whether the top class is better off with dtop, and dtop."""
    through_loss = times_or_zero(d.loss, s.mass / (1 + s.sum_exp_minus_one))
    confident = (s.sum_exp_minus_one < _CONFIDENT) & (d.weighted_gap == 0)
    top_gradient = (
        d.sum_exp_minus_one - d.weighted_gap * s.mass - through_loss * s.sum_exp_minus_one
    )
    return d.sum_exp_minus_one + through_loss, d.weighted_gap + d.loss, confident, top_gradient


def cross_entropy(
    driver: Driver,
    soft_labels: Array | None,
    label_smoothing: object,
    prior: object,
    class_weights: object,
    z_loss: object,
    return_aux: object,
) -> Array | tuple[Array, SoftmaxAux]:
    """Checks these arguments of the public functions, and runs."""
    dtype, classes = driver.source.logits_type()
    share = checks.fraction("label_smoothing", label_smoothing, avals.arithmetic_type(dtype))
    given = {} if checks.is_known(share, 0) else {"share": share}
    for name, value in ("prior", prior), ("class_weights", class_weights):
        if value is not None:
            given[name] = checks.by_class(name, value, classes)
    options = checks.static_float("z_loss", z_loss), checks.flag("return_aux", return_aux)
    return _run(driver, soft_labels, given, *options)


@functools.partial(jax.jit, static_argnames=("z_loss", "aux"), inline=True)
def _run(
    driver: Driver, soft: Array | None, given: Named, z_loss: float, aux: bool
) -> Array | tuple[Array, SoftmaxAux]:
    dtype, own = driver.source.rows.dtype, driver.source.logits_type()[0]
    given = {name: x.astype(dtype) for name, x in given.items()}
    scoring = driver.scoring
    if driver.axis_name is not None:
        scoring = scoring.on_shard(driver.axis_name, driver.source.logits_type()[1])
    given |= {name: scoring.mask_padding(x) for name, x in given.items() if x.ndim}
    if soft is not None:
        driver = driver.replace(source=driver.source.following(soft))
    soft = own.type(0) if soft is None else soft if soft.dtype == own else soft.astype(dtype)
    # The class weights times the smoothed target are `on * target + off`.
    label_mass, smoothing_mass = given.get("class_weights", dtype.type(1)), None
    if (share := given.get("share")) is not None:
        spread = share * given["prior"] if "prior" in given else share / driver.all_classes
        label_mass, smoothing_mass = label_mass * (1 - share), label_mass * spread
    loss = CrossEntropy(soft, label_mass, smoothing_mass, z_loss, aux)
    if not aux:
        return WholeLoss(driver, loss, given.get("class_weights")).run()["losses"]
    aux_statistics = "max", "sum_exp_minus_one", "argmax"
    (total, s), skipped = driver.run_fully(loss, given.get("class_weights"), aux_statistics)
    scoring = driver.replace(source=driver.source.following(driver.labels)).row_scoring()
    logsumexp = masking.weighted(
        lambda pair: _logsumexp(*pair, scoring),
        (s.max, s.sum_exp_minus_one),
        skipped,
        jnp.ones_like(s.max),
    )
    prediction = jnp.where(skipped, -1, jnp.where(s.argmax == NO_INDEX, 0, s.argmax))
    return total, SoftmaxAux(logsumexp, prediction)
