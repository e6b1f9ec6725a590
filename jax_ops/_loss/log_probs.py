"""The row loss of log_probs and linear_log_probs. With x the scores and p the softmax of x / T:

    log_prob = (x_id - max) / T - log1p(rest)      entropy = -sum_k p_k log p_k

Both are statistics themselves, so that with their cotangents at hand nothing has to cancel:

    dx_k = own_k - p_k * (total + dentropy * (log p_k + entropy) - drest * (1 + rest))

Here `total` is the sum of the ids' cotangents, and `own_k` that of those which are class k.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, Static, avals, checks, guards
from jax_ops._core.derivatives import product
from jax_ops._core.guards import finite, times_or_zero
from jax_ops._loss.driver import Driver, for_device
from jax_ops._loss.normaliser import Merged, Top
from jax_ops._loss.operators import NO_CLASS, SKIP_ROW, ForwardPass
from jax_ops._loss.row_loss import Reduce, RowLoss
from jax_ops._loss.scores import Scoring
from jax_ops._loss.short_rows import WholeLoss

# In place of the log-probability of an id that is not among the columns.
ELSEWHERE = 1
# Only a row's top class can have a log-probability above this.
_LEADING = -0.5


class Statistics(NamedTuple):
    max: Array
    sum_exp_minus_one: Array
    entropy: Array
    log_probs: Array


class LogProbs(RowLoss[Statistics]):
    with_entropy: Static[bool]  # Without it, that statistic may be undefined.
    ids: Array | None = None

    record, by_id, targets = Statistics, ("log_probs",), "log_probs"

    def statistics(self, x: Array, is_label: Array, scoring: Scoring) -> Statistics:
        top, ids = Top.of(x), cast(Array, self.ids)
        # With a max that moves with the top class, nothing cancels in a derivative.
        moved = jnp.where(top.is_top, x - lax.stop_gradient(x), 0).sum(-1)
        gap = jnp.where(
            top.is_top, 0, scoring.over_temperature(finite(top.max) + moved[..., None] - x)
        )
        e = jnp.where(top.is_top, 0, jnp.exp(-gap))
        sum_exp_minus_one = e.sum(-1) - top.missed
        entropy = jnp.log1p(sum_exp_minus_one) + times_or_zero(e, gap).sum(-1) / (
            1 + sum_exp_minus_one
        )
        found = -_at(gap, ids) - jnp.log1p(sum_exp_minus_one)[..., None]
        sum_exp_minus_one += (1 + sum_exp_minus_one) * jnp.expm1(scoring.over_temperature(moved))
        return Statistics(
            top.max[..., 0], sum_exp_minus_one, entropy, jnp.where(ids < 0, ELSEWHERE, found)
        )

    def merge(self, parts: Statistics, reduce: Reduce, scoring: Scoring) -> Statistics:
        maximum, sum_exp_minus_one, log_share = Merged.of(
            parts.max, parts.sum_exp_minus_one, reduce, scoring
        )
        entropy = reduce("sum", times_or_zero(jnp.exp(log_share), parts.entropy - log_share))
        here = parts.log_probs != ELSEWHERE
        found = reduce("sum", jnp.where(here, parts.log_probs + log_share[..., None], 0))
        anywhere = reduce("sum", here.astype(found.dtype)) > 0
        return Statistics(
            maximum, sum_exp_minus_one, entropy, jnp.where(anywhere, found, ELSEWHERE)
        )

    def factors(self, s: Statistics, cotangents: Statistics) -> Named:
        log_term_scale = -cotangents.entropy / (1 + s.sum_exp_minus_one)
        softmax_scale = cotangents.sum_exp_minus_one - cotangents.log_probs.sum(-1) / (
            1 + s.sum_exp_minus_one
        )
        return {
            "max": s.max,
            "softmax_scale": softmax_scale
            + log_term_scale * (s.entropy - jnp.log1p(s.sum_exp_minus_one)),
            "log_term_scale": log_term_scale,
        }

    def entries(self, ids: Array, s: Statistics, d: Statistics) -> Named:
        ids, own, log_p = _without_repeats(ids, d.log_probs, s.log_probs)
        sum_exp_minus_one, entropy, drest, dentropy, total = (
            y[..., None]
            for y in (
                s.sum_exp_minus_one,
                s.entropy,
                d.sum_exp_minus_one,
                d.entropy,
                d.log_probs.sum(-1),
            )
        )
        # For a class that leads, `own - total` would cancel.
        others = jnp.where(s.log_probs > _LEADING, 0, d.log_probs).sum(-1, keepdims=True)
        p = jnp.exp(log_p)
        dx = jnp.where(log_p > _LEADING, -others - total * jnp.expm1(log_p), own - total * p)
        dx += p * drest * (1 + sum_exp_minus_one) - dentropy * times_or_zero(p, log_p + entropy)
        return {"ids": ids, "entries": dx}


def _at(x: Array, ids: Array) -> Array:
    x, ids = avals.indexable((x, ids), x.ndim - 1)
    return jnp.take_along_axis(x, jnp.maximum(ids, 0), -1, mode="promise_in_bounds")


def _without_repeats(ids: Array, cotangents: Array, log_p: Array) -> tuple[Array, Array, Array]:
    """One of a row's equal ids gets the sum of their cotangents. The others become NO_CLASS."""
    if ids.shape[-1] == 1:
        return ids, cotangents, log_p
    if ids.shape[-1] == 2:  # A sort would take longer than a short row's gradient.
        repeats, is_second = ids[..., :1] == ids[..., 1:], jnp.arange(2) == 1
        cotangents = jnp.where(repeats, cotangents[..., :1] + cotangents[..., 1:], cotangents)
        return jnp.where(repeats & is_second, NO_CLASS, ids), cotangents, log_p
    ids, cotangents, log_p = lax.sort((ids, cotangents, log_p))

    def ahead(x: Array, step: int) -> Array:
        return jnp.pad(x[..., step:], [(0, 0)] * (x.ndim - 1) + [(0, step)], constant_values=-1)

    for step in (2**i for i in range((ids.shape[-1] - 1).bit_length())):
        cotangents += jnp.where(ahead(ids, step) == ids, ahead(cotangents, step), 0)
    is_first = jnp.diff(ids, prepend=np.int32(NO_CLASS)) != 0
    return jnp.where(is_first, ids, NO_CLASS), cotangents, log_p


def log_probs_of(
    driver: Driver, ids: object, mask: object, return_entropy: object
) -> Array | tuple[Array, Array]:
    """Checks these arguments of the public functions, and runs."""
    rows, given = driver.source.rows.shape, checks.integers("ids", ids)
    if rows not in (given.shape, given.shape[:-1]):
        raise ValueError(
            f"ids must have shape {rows}, one for each row, or that and one more dimension, "
            f"got {given.shape}"
        )
    if given.shape != rows and jax.export.is_symbolic_dim(given.shape[-1]):
        raise ValueError(f"ids must have a fixed number a row, got symbolic shape {given.shape}")
    given, ignored = for_device(given, driver.ignore_index)
    kept = None if mask is None else checks.mask("mask", mask, rows)
    with_entropy = checks.flag("return_entropy", return_entropy)
    driver = driver.replace(labels=given, weights=kept, ignore_index=ignored)
    out = _Picks(driver, LogProbs(with_entropy)).run()
    return (out["losses"], out["entropies"]) if with_entropy else out["losses"]


class _Picks(WholeLoss):
    """The driver's labels are the ids, and its weights the mask."""

    def names(self) -> list[str]:
        return ["losses"] + ["entropies"] * cast(LogProbs, self.loss).with_entropy

    def in_general(self) -> Named:
        out = _picked(self.driver, self.loss)
        return {name: out[name] for name in self.names()}

    def following(self) -> WholeLoss:
        source, mask = self.driver.source, self.driver.weights
        dims = slice(source.rows.ndim)
        source = source.following(avals.like(cast(Array, self.driver.labels), dims=dims))
        if mask is not None:
            source = source.following(jnp.broadcast_to(mask, source.rows.shape))
        return self.replace(driver=self.driver.replace(source=source))

    def is_short(self) -> bool:
        is_single = cast(Array, self.driver.labels).ndim == self.driver.source.rows.ndim
        return is_single and super().is_short()


def _picked(driver: Driver, loss: RowLoss) -> Named:
    given, mask = cast(Array, driver.labels), driver.weights
    is_single = given.ndim == driver.source.rows.ndim
    ids = given[..., None] if is_single else given
    source, rows = driver.source, driver.source.rows
    ids, ignored, bad = driver.classified(
        avals.sharded_as(ids, avals.like(rows, extra=ids.shape[-1:]))
    )
    if mask is not None:
        ignored |= ~avals.sharded_as(jnp.broadcast_to(mask, rows.shape), rows)[..., None]
    skipped = ignored.all(-1)
    label = jnp.where(skipped, np.int32(SKIP_ROW), np.int32(NO_CLASS))
    ids = jnp.where(ignored, NO_CLASS, jnp.where(bad, 0, ids))
    forward_pass = ForwardPass(source, label, loss, driver.row_scoring(), ids)
    s = cast(Statistics, driver.statistics(forward_pass))

    def result(x: Array, void: Array, good: Array | bool) -> Array:
        # As a factor, a NaN reaches the derivatives too, unless the cotangent is 0.
        factor = guards.or_nan(void | (good & ~jnp.isnan(x)), 1, x.dtype)
        return product(factor, jnp.where(void, 0, x))

    # Unlike a negation, the subtraction leaves no -0.
    found = 0 - guards.not_negative(-result(s.log_probs, ignored, ~bad))
    entropies = guards.not_negative(result(s.entropy, skipped, True))
    return {"losses": found[..., 0] if is_single else found, "entropies": entropies}
