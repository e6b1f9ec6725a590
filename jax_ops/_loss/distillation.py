"""The row loss of distillation_loss and linear_distillation_loss.

q and p are the softmaxes of the student's scores z and the teacher's, both at the temperature, and
m is their mixture. For x = z / temperature:

    forward KL   D = sum_k p_k log(p_k / q_k)        dx = q - p
    reverse KL   D = sum_k q_k log(q_k / p_k)        dx = q (log(q / p) - D)
    JSD          D = s KL(p, m) + (1 - s) KL(q, m)   dx = (1 - s) q (log(q / m) - KL(q, m))

The label's loss sees z itself. With `own` the label's z, gap = label_max - own, and
`others` the sum of exp(z - label_max) over the other classes, it is log(exp(-gap) + others) + gap.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, Static, checks, guards
from jax_ops._core.guards import finite, is_minus_infinity, is_plus_infinity, masked_by, times
from jax_ops._loss.driver import Driver
from jax_ops._loss.logits import Logits
from jax_ops._loss.normaliser import Merged
from jax_ops._loss.operators import LogitsSource
from jax_ops._loss.row_loss import Reduce, RowLoss
from jax_ops._loss.scores import Scoring, checked_cap
from jax_ops._loss.short_rows import WholeLoss

DIVERGENCES = "forward_kl", "reverse_kl", "jsd"
_FORWARD_KL, _REVERSE_KL, _JSD = range(3)
_FAR = 1000  # kFar in math.h
_TINY_SHARE = 1 / 32  # As in mixture.h


class Statistics(NamedTuple):
    max: Array
    sum_exp_minus_one: Array
    teacher_max: Array
    teacher_sum_exp_minus_one: Array
    divergence: Array
    # Minus the probability that a KL's first side has on classes that the other masks. The kernels
    # leave those out of `divergence`, since only the whole row shows whether that is 0.
    deficit: Array
    to_mixture: Array  # KL(q, m) for the JSD, and else 0. Only the gradient's kernel needs it.
    label_max: Array
    others: Array
    own: Array


class Distillation(RowLoss[Statistics]):
    label_weight: Array
    divergence: Static[int]
    with_labels: Static[bool]
    student_share: Static[float]
    teacher_share: Static[float]
    teacher: Array | None = None

    record, targets = Statistics, "distillation"

    def statistics(self, x: Array, is_label: Array, scoring: Scoring) -> Statistics:
        top, sum_exp_minus_one, log_q = _normalised(x, scoring)
        teacher_top, teacher_sum_exp_minus_one, log_p = _normalised(
            cast(Array, self.teacher), scoring
        )
        within = jnp.zeros_like(x)
        divergence = self._kl(log_q, log_p, top, teacher_top, within, lambda y: y.sum(-1))
        label_max = others = own = zeros = jnp.zeros_like(divergence)
        if self.with_labels:
            label_max, own = top, jnp.where(is_label, x, 0).sum(-1)
            others = jnp.where(is_label, 0, jnp.exp(x - finite(label_max)[..., None])).sum(-1)
        normalisers = top, sum_exp_minus_one, teacher_top, teacher_sum_exp_minus_one
        return Statistics(*normalisers, divergence, zeros, zeros, label_max, others, own)

    def merge(self, parts: Statistics, reduce: Reduce, scoring: Scoring) -> Statistics:
        student = Merged.of(parts.max, parts.sum_exp_minus_one, reduce, scoring)
        teacher = Merged.of(parts.teacher_max, parts.teacher_sum_exp_minus_one, reduce, scoring)
        total = functools.partial(reduce, "sum")
        divergence = self._kl(
            student.log_share, teacher.log_share, student.max, teacher.max, parts.divergence, total
        )
        label_max = reduce("max", lax.stop_gradient(parts.label_max))
        others = total(parts.others * jnp.exp(finite(parts.label_max) - finite(label_max)))
        normalisers = student.max, student.sum_exp_minus_one, teacher.max, teacher.sum_exp_minus_one
        first = student if self.divergence == _REVERSE_KL else teacher
        deficit = total(lax.stop_gradient(jnp.exp(first.log_share) * parts.deficit))
        divergences = divergence, deficit, jnp.zeros_like(divergence)
        return Statistics(*normalisers, *divergences, label_max, others, total(parts.own))

    def _kl(
        self,
        log_q: Array,
        log_p: Array,
        top: Array,
        teacher_top: Array,
        within: Array,
        total: Callable[[Array], Array],
    ) -> Array:
        """Over classes, or over parts that have the divergences `within`."""
        log_a, log_b, top_a = log_p, log_q, teacher_top
        if self.divergence == _REVERSE_KL:
            log_a, log_b, top_a = log_q, log_p, top
        a = jnp.exp(log_a)
        ratio = masked_by(a, log_a - log_b)
        # b - a adds up to 0. With it no term is negative, and equal sides have no derivative.
        near = (abs(ratio) < 1) & (a > 0)
        small = jnp.where(near, ratio, 0)
        terms = jnp.where(
            near, a * (small + jnp.expm1(-small)), times(a, ratio) + jnp.exp(log_b) - a
        )
        kl = jnp.where(is_minus_infinity(top_a), 0, total(terms + times(a, masked_by(a, within))))
        is_stuck = is_plus_infinity(kl) & (self.divergence == _REVERSE_KL)
        return jnp.where(is_stuck, lax.stop_gradient(kl), kl)

    def gathered(self, gather: Callable[[RowLoss], Any]) -> Statistics:
        if self.divergence != _JSD:
            return gather(self)
        s: Statistics = gather(self.replace(divergence=_FORWARD_KL))
        sound = ~jnp.isnan(s.sum_exp_minus_one + s.teacher_sum_exp_minus_one)
        own = {"max": finite(s.max), "teacher_max": finite(s.teacher_max)}
        own |= {
            "log_sum": jnp.log1p(s.sum_exp_minus_one),
            "teacher_log_sum": jnp.log1p(s.teacher_sum_exp_minus_one),
        }
        own = {name: jnp.where(sound, y, 0)[..., None] for name, y in own.items()}
        terms: _Terms = gather(_Mixture(self.student_share, self.teacher_share, **own))
        # The mass is always 1. With this term the second pass has all of the student's gradient,
        # which would otherwise be the difference of two arrays that are each rounded.
        to_mixture = jnp.where(sound, lax.stop_gradient(terms.student), 0)
        student = terms.student - to_mixture * (terms.mass - lax.stop_gradient(terms.mass))
        divergence = self.student_share * student + self.teacher_share * terms.teacher
        divergence += guards.or_nan(sound, 0, divergence.dtype)
        return s._replace(divergence=divergence, deficit=0 * to_mixture, to_mixture=to_mixture)

    def losses(self, s: Statistics, scoring: Scoring) -> Array:
        temperature = 1 / scoring.over_temperature(jnp.ones_like(s.divergence))
        factor = (1 - self.label_weight) * temperature**2
        infinite, divergence = s.deficit < 0, guards.not_negative(s.divergence)
        if self.divergence == _REVERSE_KL:
            divergence = jnp.where(infinite, lax.stop_gradient(divergence), divergence)
        # Without an infinite constant, which would set off jax.debug_infs.
        infinity_or_zero = -jnp.log((~infinite).astype(divergence.dtype))
        loss = _weighted(factor, divergence + infinity_or_zero)
        # A side whose classes are all masked has no distribution. Only the forward KL has a limit
        # for such a student, which is +inf.
        undefined = is_minus_infinity(s.teacher_max)
        if self.divergence != _FORWARD_KL:
            undefined |= is_minus_infinity(s.max)
        # Through `rest`, the NaN reaches the gradient of every class.
        loss += guards.or_nan(~undefined, 0, loss.dtype) * s.sum_exp_minus_one
        if not self.with_labels:
            return loss
        gap = finite(s.label_max) - s.own
        # The two forms are equal. In the first, nothing cancels when the label leads.
        leads, total = gap < 1, s.others + jnp.exp(-gap)
        leading = jnp.log1p(s.others * jnp.exp(jnp.where(leads, gap, 0)))
        surprise = jnp.where(leads, leading, jnp.log(jnp.where(total == 0, 1, total)) + gap)
        return loss + _weighted(self.label_weight, surprise)

    def factors(self, s: Statistics, cotangents: Statistics) -> Named:
        d = cotangents.divergence + 0 * s.teacher_sum_exp_minus_one
        if self.divergence == _FORWARD_KL:
            softmax_scale = d / (1 + s.sum_exp_minus_one)
            log_term_scale = d / (1 + s.teacher_sum_exp_minus_one)
        else:
            is_jsd = self.divergence == _JSD
            log_term_scale = (
                d
                / (1 + s.sum_exp_minus_one)
                * (self.student_share if is_jsd else ~is_plus_infinity(s.divergence))
            )
            softmax_scale = -guards.times_or_zero(
                log_term_scale, s.to_mixture if is_jsd else s.divergence
            )
        own = {
            "max": s.max,
            "teacher_max": s.teacher_max,
            "label_max": s.label_max,
            "log_term_scale": log_term_scale,
        }
        own |= {
            "softmax_scale": softmax_scale + cotangents.sum_exp_minus_one,
            "dothers": cotangents.others,
            "down": cotangents.own,
        }
        return own | {
            "offset": jnp.log1p(s.sum_exp_minus_one) - jnp.log1p(s.teacher_sum_exp_minus_one)
        }


def _normalised(x: Array, scoring: Scoring) -> tuple[Array, Array, Array]:
    """max, rest, and the log-probabilities."""
    top = lax.stop_gradient(x).max(-1)
    below = scoring.over_temperature(x - finite(top)[..., None])
    sum_exp_minus_one = jnp.exp(below).sum(-1) - ~is_minus_infinity(top)
    return top, sum_exp_minus_one, below - jnp.log1p(sum_exp_minus_one)[..., None]


def _weighted(factor: Array, term: Array) -> Array:
    """A factor of 0 wins over infinity, but not over NaN."""
    return times(factor, jnp.where((factor == 0) & is_plus_infinity(term), 0, term))


class _Terms(NamedTuple):
    student: Array  # KL(q, m)
    teacher: Array  # KL(p, m)
    mass: Array  # The sum of q. Only its derivative is used.


class _Mixture(RowLoss[_Terms]):
    """The JSD's second pass, which needs the normalisers of whole rows."""

    student_share: Static[float]
    teacher_share: Static[float]
    max: Array
    log_sum: Array
    teacher_max: Array
    teacher_log_sum: Array
    teacher: Array | None = None

    record, targets = _Terms, "mixture"

    def statistics(self, x: Array, is_label: Array, scoring: Scoring) -> _Terms:
        log_q = (scoring.over_temperature(x - self.max) - self.log_sum).clip(-_FAR, 1)
        below = scoring.over_temperature(cast(Array, self.teacher) - self.teacher_max)
        log_p = (below - self.teacher_log_sum).clip(-_FAR, 1)
        lead, shares = log_p - log_q, (self.student_share, self.teacher_share)
        student_leads = lead < 0
        decay = jnp.exp(jnp.where(student_leads, lead, -lead))
        high, low = (jnp.where(student_leads, *pair) for pair in (shares, shares[::-1]))
        of_larger = -jnp.log(high.astype(x.dtype) + low.astype(x.dtype) * decay)
        student = jnp.where(student_leads, of_larger, of_larger - lead)
        teacher = jnp.where(student_leads, of_larger + lead, of_larger)
        student = jnp.exp(log_q) * -_refined(-student, self.teacher_share, lead)
        teacher = jnp.exp(log_p) * -_refined(-teacher, self.student_share, -lead)
        return _Terms(student.sum(-1), teacher.sum(-1), jnp.exp(log_q).sum(-1))

    def merge(self, parts: _Terms, reduce: Reduce, scoring: Scoring) -> _Terms:
        return _Terms(*(reduce("sum", y) for y in parts))

    def within(self, is_class: Array) -> Self:
        return self

    def completed(self, stored: Named) -> _Terms:
        return _Terms(**stored, mass=jnp.zeros_like(stored["student"]))


def _refined(coarse: Array, share: float, lead: Array) -> Array:
    """`Shares::refined` in mixture.h: `log(1 - share + share * exp(lead))` for a tiny share."""
    if share >= _TINY_SHARE:
        return coarse
    is_small = lead < min(-math.log(share), 80)
    return jnp.where(is_small, jnp.log1p(share * jnp.expm1(jnp.where(is_small, lead, 0))), coarse)


def distillation(
    driver: Driver,
    teacher: LogitsSource,
    name: str,
    divergence: object,
    teacher_share: object,
    label_weight: object,
    teacher_softcap: object,
    num_classes: object,
) -> Array:
    """Checks these arguments of the public functions, and runs. `name` is the teacher's."""
    dtype, columns = driver.source.rows.dtype, driver.source.logits_type()[1]
    if (given := teacher.logits_type()[1]) != columns:
        if num_classes is None or driver.axis_name is not None or given < driver.all_classes:
            raise ValueError(
                f"{name} must have the student's {columns} classes, or at least num_classes of "
                f"them if that is given and axis_name is not; got {given}"
            )
        # A head is resized inside the primitive, lest a `scan` save a copy of it for every step.
        teacher = teacher.with_classes(columns) if isinstance(teacher, Logits) else teacher
    kind = DIVERGENCES.index(checks.one_of("divergence", divergence, DIVERGENCES))
    to_label = checks.fraction("label_weight", label_weight, dtype)
    with_labels = not checks.is_known(to_label, 0)
    if with_labels and driver.labels is None:
        raise ValueError(
            "labels must be given unless label_weight is a Python or NumPy 0, got None"
        )
    scoring = driver.scoring.replace(
        teacher_softcap=checked_cap("teacher_softcap", teacher_softcap, dtype)
    )
    source = driver.source.following(teacher.rows)
    driver = driver.replace(source=source, teacher=teacher, scoring=scoring)
    loss = Distillation(to_label, kind, with_labels, *_shares(teacher_share, dtype))
    return WholeLoss(driver, loss).run()["losses"]


def _shares(teacher_share: object, dtype: np.dtype) -> tuple[float, float]:
    """The student's and the teacher's. In `dtype` neither is 0, and their sum is exactly 1."""
    share = checks.static_float("teacher_share", teacher_share)
    if not float(np.finfo(dtype).tiny) <= share < 1:
        raise ValueError(f"teacher_share must be strictly between 0 and 1, got {teacher_share}")
    less = dtype.type(min(share, 1 - share))
    return (float(1 - less), float(less)) if share < 0.5 else (float(less), float(1 - less))
