"""Logits that are in memory: the source that runs a row loss's kernels, or its formulas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Lowering, Named, Static, avals, backend, checks, guards, records
from jax_ops._core.layout import Layout, or_large
from jax_ops._loss import operators
from jax_ops._loss.operators import SKIP_ROW, Gradients, Measure, Passed, SinglePass, Statistics


class Logits(operators.Source):
    logits: Array
    owned: Static[bool] = False  # This package made them, so their gradient may overwrite them.

    @staticmethod
    def checked(logits: object) -> "Logits":
        x = checks.floating("logits", logits)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ValueError(f"logits must have shape [..., K], K > 0, got {x.shape}")
        checks.short_enough("logits", x, -1, "classes")
        return Logits(x)

    def logits_type(self) -> tuple[np.dtype, int]:
        return self.logits.dtype, self.logits.shape[-1]

    def following(self, labels: Array | None) -> "Logits":
        return Logits(avals.following(self.logits, labels))

    def measure(self, op: Measure) -> Statistics:
        # A spoiled row's NaN is added last, so that a weight of 0 keeps it out of every derivative.
        logits, skipped = self.logits, op.label == SKIP_ROW
        spoils = jnp.isnan(logits) if op.softcap else ~_is_sound(logits)
        stand_in = jnp.where(logits > 0, jnp.finfo(logits.dtype).max, 0)
        x, is_label, _ = _scores(jnp.where(spoils, stand_in, logits), skipped, op)
        nan_or_zero = guards.or_nan(skipped | ~spoils.any(-1), 0, x.dtype)
        return op.loss.spoiled(op.loss.statistics(x, is_label), nan_or_zero)

    def gradients(self, op: Gradients) -> Named:
        # Sound rows are read even without cotangents, for the derivative with respect to those.
        measure, finite = op.measure, map(jnp.isfinite, jax.tree.leaves(op.measure.loss))
        sound = functools.reduce(jnp.logical_and, finite, _is_sound(self.logits)).all(-1)
        unread = (measure.label == SKIP_ROW) | (_unused(op) & ~sound)
        x, is_label, slope = _scores(self.logits, unread, measure)
        by_row = jax.tree.map(lambda y: jnp.where(unread, 0, y)[..., None], _with_zeros(op))
        dx = measure.loss.gradient(x, is_label, *by_row)
        if dx is None:
            return {"logits": measure.transpose(op.cotangents, ["source.logits"])["source.logits"]}
        return {"logits": (jnp.where(unread[..., None], 0, dx) * slope).astype(self.logits.dtype)}

    def single_pass(self, op: SinglePass) -> Passed:
        s = op.total.measure.bind()
        floats = {name: x for name, x in records.named(s).items() if avals.is_floating(x)}
        d = jax.grad(lambda floats: op.total.of(records.replaced(s, floats)).loss)(floats)
        return Passed(s, Gradients(op.total.measure, s, records.only(s, d), op.moving).bind())

    def lower_measure(self, op: Measure, lowering: Lowering) -> Statistics | None:
        if op.loss.targets is None:
            return None
        layout, loss = lowering.layout(), records.only(op.loss, {})
        parts = layout.pieces[-1] * layout.parts(-1)
        s = loss.completed(self._call(layout, "statistics", op, {"label": op.label}, parts))
        if parts > 1:
            s = loss.merge(s, lambda how, x: getattr(x, how)(-1, keepdims=True).astype(x.dtype))
        return jax.tree.map(lambda x: x[..., 0], s)

    def lower_gradients(self, op: Gradients, lowering: Lowering) -> Named | None:
        if op.measure.loss.targets is None:
            return None
        by_row = records.only(op.measure.loss, {}).factors(*_with_zeros(op))
        by_row["label"] = jnp.where(_unused(op), SKIP_ROW, op.measure.label)
        return {"logits": self._call(lowering.layout(), "gradient", op.measure, by_row)["gradient"]}

    def lower_single_pass(self, op: SinglePass, lowering: Lowering) -> Passed | None:
        measure, weights, layout = op.total.measure, op.total.weights, lowering.layout()
        rows, suffix = or_large(layout.piece_size(avals.ROWS)), "statistics_and_gradient"
        split = layout.pieces[-1] > 1 or (rows < 64 and or_large(layout.shape[-1]) > 65536)
        if split or f"{measure.loss.targets}_{suffix}" not in backend.SIGNATURES:
            return None
        label = measure.label
        if not op.total.kept:
            label = jnp.where(weights == 0, SKIP_ROW, label)
        out = self._call(layout, suffix, measure, {"label": label, "weights": weights})
        gradients, loss = {"logits": out.pop("gradient")}, records.only(measure.loss, {})
        return Passed(loss.completed({name: x[..., 0] for name, x in out.items()}), gradients)

    def _call(
        self, layout: Layout, suffix: str, op: Measure, by_row: Named, parts: int = 1
    ) -> Named:
        loss, target, shape = op.loss, f"{op.loss.targets}_{suffix}", (*layout.shape[:-1], parts)
        operands = records.named(loss) | {name: x[..., None] for name, x in by_row.items()}
        operands["logits"] = layout.dense(self.logits)
        if loss.second:
            operands[loss.second] = layout.dense_or_absent(operands[loss.second])
        results = dict.fromkeys(backend.SIGNATURES[target].results, (shape, self.rows.dtype))
        results |= dict.fromkeys(loss.indices, (shape, np.dtype(np.int32)))
        results["gradient"] = layout.shape, self.logits.dtype
        attributes: dict = dict(loss.options())
        in_place = ("logits", "gradient") if self.owned and suffix != "statistics" else None
        # A factor that the loss left out must be an error, and not the statistic of that name.
        layout = layout._replace(own={}, origin_strides=(1,))
        return layout.call(target, operands, results, in_place, softcap=op.softcap, **attributes)


def _is_sound(logits: Array) -> Array:
    return jnp.isfinite(logits) | (logits < 0)


def _scores(logits: Array, unread: Array, op: Measure) -> tuple[Array, Array, Array | int]:
    """The capped logits, which are 0 in an unread row; where the label is; the slope of the cap."""
    x = jnp.where(unread[..., None], 0, logits.astype(avals.arithmetic_type(logits.dtype)))
    is_label = op.label[..., None] == jnp.arange(x.shape[-1])
    if not op.softcap:
        return x, is_label, 1
    tanh = jnp.tanh(x / op.softcap)
    capped = jnp.where(guards.is_minus_infinity(x), lax.stop_gradient(x), op.softcap * tanh)
    return capped, is_label, 1 - tanh**2


def _unused(op: Gradients) -> Array:
    return functools.reduce(jnp.logical_and, [c == 0 for c in jax.tree.leaves(op.cotangents)])


def _with_zeros(op: Gradients) -> tuple[Statistics, Statistics]:
    """The statistics, and a cotangent for every one of them."""
    zeros = jax.tree.map(jnp.zeros_like, op.statistics)
    return op.statistics, records.replaced(zeros, records.named(op.cotangents))
