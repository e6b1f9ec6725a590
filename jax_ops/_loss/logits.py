"""Logits that are in memory: the source that runs a row loss's kernels, or its formulas."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Lowering, Named, Static, avals, backend, checks, guards, records
from jax_ops._core.layout import Layout, or_large
from jax_ops._loss import operators
from jax_ops._loss.operators import SKIP_ROW, Gradients, Measure, Passed, SinglePass, Statistics
from jax_ops._loss.row_loss import RowLoss


class Logits(operators.Source):
    logits: Array
    # For logits that this package made: the dtype of their gradient, which may overwrite them.
    made_for: Static[np.dtype | None] = None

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

    def rescales_cheaply(self) -> bool:
        # Auto axes may split the classes, and then a second read costs less than that.
        mesh = avals.mesh_of(self.logits)
        return super().rescales_cheaply() and avals.shard_count(mesh, mesh.auto_axes) == 1

    def gradient_types(self, moving: Sequence[str]) -> Named:
        return {"logits": avals.like(self.logits, self.made_for)}

    def measure(self, op: Measure) -> Statistics:
        # A spoiled row's NaN is added last, so that a weight of 0 keeps it out of every derivative.
        logits, skipped = op.scoring.cleared(self.logits), op.label == SKIP_ROW
        spoils = jnp.isnan(logits) if op.scoring.softcap else ~_is_sound(logits)
        stand_in = jnp.where(logits > 0, jnp.finfo(logits.dtype).max, 0)
        x, is_label, _ = _scores(jnp.where(spoils, stand_in, logits), skipped, op)
        nan_or_zero = guards.or_nan(skipped | ~spoils.any(-1), 0, x.dtype)
        return op.loss.spoiled(_unpadded(op, x).statistics(x, is_label), nan_or_zero)

    def gradients(self, op: Gradients) -> Named:
        # Sound rows are read even without cotangents, for the derivative with respect to those.
        measure, loss = op.measure, _unpadded(op.measure, self.logits)
        finite = map(jnp.isfinite, jax.tree.leaves((loss, measure.scoring.inverse_temperature)))
        sound = _is_sound(measure.scoring.cleared(self.logits))
        sound = functools.reduce(jnp.logical_and, finite, sound).all(-1)
        unread = (measure.label == SKIP_ROW) | (op.unused() & ~sound)
        x, is_label, slope = _scores(self.logits, unread, measure)
        by_row = jax.tree.map(lambda y: jnp.where(unread, 0, y)[..., None], op.with_zeros())
        if (dx := loss.gradient(x, is_label, *by_row)) is None:
            dx = measure.transpose(op.cotangents, ["source.logits"])["source.logits"]
        else:
            dx = measure.scoring.cleared(jnp.where(unread[..., None], 0, dx * slope))
        return {"logits": dx.astype(self._gradient_dtype)}

    def single_pass(self, op: SinglePass) -> Passed:
        s = op.total.measure.bind()
        return Passed(s, Gradients(op.total.measure, s, op.total.cotangents(s), op.moving).bind())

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
        by_row = records.only(op.measure.loss, {}).factors(*op.with_zeros())
        by_row["label"] = jnp.where(op.unused(), SKIP_ROW, op.measure.label)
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

    @property
    def _gradient_dtype(self) -> np.dtype:
        return self.logits.dtype if self.made_for is None else self.made_for

    def _call(
        self, layout: Layout, suffix: str, op: Measure, by_row: Named, parts: int = 1
    ) -> Named:
        loss, target, shape = op.loss, f"{op.loss.targets}_{suffix}", (*layout.shape[:-1], parts)
        operands = loss.operands(self.rows.dtype) | {
            name: x[..., None] for name, x in by_row.items()
        }
        operands |= op.scoring.operands(self.rows.dtype) | {"logits": layout.dense(self.logits)}
        if loss.second:
            operands[loss.second] = layout.dense_or_absent(operands[loss.second])
        results = dict.fromkeys(backend.SIGNATURES[target].results, (shape, self.rows.dtype))
        results |= dict.fromkeys(loss.indices, (shape, np.dtype(np.int32)))
        results["gradient"] = layout.shape, self._gradient_dtype
        attributes: dict = dict(loss.options(), softcap=op.scoring.softcap)
        overwrites = self.made_for is not None and self.made_for == self.logits.dtype
        in_place = ("logits", "gradient") if overwrites and suffix != "statistics" else None
        # A factor that the loss left out must be an error, and not the statistic of that name.
        layout = layout._replace(own={}, origin_strides=(1,))
        return layout.call(target, operands, results, in_place, **attributes)


def _is_sound(logits: Array) -> Array:
    return jnp.isfinite(logits) | (logits < 0)


def _scores(logits: Array, unread: Array, op: Measure) -> tuple[Array, Array, Array | int]:
    """The scores, of logits that are 0 in an unread row; where the label is; the scores' slope."""
    x = jnp.where(unread[..., None], 0, logits.astype(avals.arithmetic_type(logits.dtype)))
    x, slope = op.scoring.scores(x)
    return x, op.label[..., None] == jnp.arange(x.shape[-1]), slope


def _unpadded(op: Measure, logits: Array) -> RowLoss:
    if op.scoring.classes is None:
        return op.loss
    return op.loss.within(op.scoring.is_class(logits.shape[-1]))
