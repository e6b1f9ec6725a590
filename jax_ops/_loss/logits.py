"""Logits that are in memory: the source that runs a row loss's kernels, or its formulas."""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Lowering, Named, Static, avals, backend, checks, guards, records
from jax_ops._core.layout import Layout, or_large
from jax_ops._core.vmaps import map_instances
from jax_ops._loss import operators
from jax_ops._loss.operators import (
    SKIP_ROW,
    BackwardPass,
    ForwardPass,
    SinglePass,
    Statistics,
    StatisticsAndGradients,
)
from jax_ops._loss.row_loss import RowLoss
from jax_ops._loss.scores import Scoring


class Logits(operators.LogitsSource):
    logits: Array
    # For logits that this package made: the dtype of their gradient, which may overwrite them.
    made_for: Static[np.dtype | None] = None

    @staticmethod
    def checked(logits: object, name: str = "logits") -> "Logits":
        x = checks.floating(name, logits)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ValueError(f"{name} must have shape [..., K], K > 0, got {x.shape}")
        checks.short_enough(name, x, -1, "classes")
        return Logits(x)

    def logits_type(self) -> tuple[np.dtype, int]:
        return self.logits.dtype, self.logits.shape[-1]

    def following(self, labels: Array | None) -> "Logits":
        return Logits(avals.following(self.logits, labels))

    def with_classes(self, count: int) -> "Logits":
        return Logits(avals.resized(self.logits, -1, count))

    def rescales_cheaply(self) -> bool:
        # Auto axes may split the classes, and then a second read costs less than that.
        mesh = avals.mesh_of(self.logits)
        return super().rescales_cheaply() and avals.shard_count(mesh, mesh.auto_axes) == 1

    def gradient_types(self, wrt: Sequence[str]) -> Named:
        return {"logits": avals.like(self.logits, self.made_for)}

    def forward_pass(self, op: ForwardPass) -> Statistics:
        # A spoiled row's NaN is added last, so that a weight of 0 keeps it out of every derivative.
        skipped, beside = op.label == SKIP_ROW, {} if op.ids is None else {"ids": op.ids}
        x, sound = _sound_scores(self.logits, skipped, op.scoring)
        if op.teacher is not None:
            teacher = cast(Logits, op.teacher).logits.astype(x.dtype)
            beside["teacher"], also = _sound_scores(teacher, skipped, op.scoring.of_teacher())
            sound &= also
        sound &= skipped | op.scoring.has_temperature()
        if (name := op.loss.second) and (labels := getattr(_unpadded(op, op.loss), name)).ndim:
            beside[name] = jnp.where(jnp.isfinite(labels), labels, 0)
            sound &= skipped | jnp.isfinite(labels).all(-1)

        def gather(loss: RowLoss) -> Statistics:
            return _unpadded(op, loss).replace(**beside).statistics(x, _is_label(op), op.scoring)

        s = op.loss.gathered(gather)
        if op.scoring.softcap:
            s = op.loss.with_uncapped(
                s, _sound_scores(self.logits, skipped, op.scoring.replace(softcap=0.0))[0]
            )
        return op.loss.spoiled(s, guards.or_nan(sound, 0, x.dtype))

    def backward_pass(self, op: BackwardPass) -> Named:
        forward_pass = op.forward_pass
        loss = _unpadded(forward_pass, forward_pass.loss)
        if type(loss).gradient is RowLoss.gradient:
            dx = forward_pass.transpose(op.cotangents, ["source.logits"])["source.logits"]
            return {"logits": dx.astype(self._gradient_dtype)}
        # Sound rows are read even without cotangents, for the derivative with respect to those.
        sound = _is_sound(forward_pass.scoring.mask_padding(self.logits))
        finite = map(jnp.isfinite, jax.tree.leaves(loss))
        sound = functools.reduce(jnp.logical_and, finite, sound).all(-1)
        sound &= forward_pass.scoring.has_temperature()
        unread = (forward_pass.label == SKIP_ROW) | (op.unused() & ~sound)
        x, slope = _scores(self.logits, unread, forward_pass.scoring)
        s, d = jax.tree.map(lambda y: jnp.where(unread, 0, y)[..., None], op.with_zeros())
        dx = loss.gradient(x, _is_label(forward_pass), s, d, forward_pass.scoring)
        dx = jnp.where(unread[..., None], 0, forward_pass.scoring.over_temperature(dx) * slope)
        return {"logits": forward_pass.scoring.mask_padding(dx).astype(self._gradient_dtype)}

    def single_pass(self, op: SinglePass) -> StatisticsAndGradients:
        s = op.reduced_loss.forward_pass.bind()
        return StatisticsAndGradients(
            s,
            BackwardPass(
                op.reduced_loss.forward_pass, s, op.reduced_loss.cotangents(s), op.wrt
            ).bind(),
        )

    def lower_forward_pass(self, op: ForwardPass, lowering: Lowering) -> Statistics | None:
        if op.loss.targets is None:
            return None
        layout = lowering.layout()
        parts, axis = layout.pieces[-1] * layout.parts(-1), len(layout.shape) - 1

        def gather(loss: RowLoss) -> Statistics:
            stored = self._call(layout, "statistics", op.replace(loss=loss), {}, parts)
            loss = records.only(loss, {})
            s = loss.completed(stored)
            if parts > 1:
                s = loss.merge(
                    s,
                    lambda how, x: getattr(x, how)(axis, keepdims=True).astype(x.dtype),
                    op.scoring,
                )
            return jax.tree.map(lambda x: x.squeeze(axis), s)

        return op.loss.gathered(gather)

    def lower_backward_pass(self, op: BackwardPass, lowering: Lowering) -> Named | None:
        if f"{op.forward_pass.loss.targets}_gradient" not in backend.SIGNATURES:
            return None

        def operands(op: BackwardPass) -> Named:
            forward_pass, (s, d) = op.forward_pass, op.with_zeros()
            by_row = forward_pass.loss.factors(s, d)
            by_row["label"] = jnp.where(op.unused(), SKIP_ROW, forward_pass.label)
            if forward_pass.ids is None:
                return by_row
            return by_row | forward_pass.loss.entries(forward_pass.ids, s, d)

        by_row = map_instances(operands, lowering.vmaps, op)
        return {
            "logits": self._call(lowering.layout(), "gradient", op.forward_pass, by_row)["gradient"]
        }

    def lower_single_pass(
        self, op: SinglePass, lowering: Lowering
    ) -> StatisticsAndGradients | None:
        forward_pass, weights, layout = (
            op.reduced_loss.forward_pass,
            op.reduced_loss.weights,
            lowering.layout(),
        )
        rows, suffix = or_large(layout.piece_size(avals.ROWS)), "statistics_and_gradient"
        split = layout.pieces[-1] > 1 or (rows < 64 and or_large(layout.shape[-1]) > 65536)
        if split or f"{forward_pass.loss.targets}_{suffix}" not in backend.SIGNATURES:
            return None
        label = forward_pass.label
        if not op.reduced_loss.aux_statistics:
            label = jnp.where(weights == 0, SKIP_ROW, label)
        out = self._call(layout, suffix, forward_pass, {"label": label, "weights": weights})
        gradients, loss = {"logits": out.pop("gradient")}, records.only(forward_pass.loss, {})
        return StatisticsAndGradients(
            loss.completed({name: x[..., 0] for name, x in out.items()}), gradients
        )

    @property
    def _gradient_dtype(self) -> np.dtype:
        return self.logits.dtype if self.made_for is None else self.made_for

    def _call(
        self, layout: Layout, suffix: str, op: ForwardPass, by_row: Named, parts: int = 1
    ) -> Named:
        loss, target, shape = op.loss, f"{op.loss.targets}_{suffix}", (*layout.shape[:-1], parts)
        attributes: dict = dict(loss.options(), softcap=op.scoring.softcap)
        operands = loss.operands(self.rows.dtype) | op.scoring.operands(self.rows.dtype)
        operands["logits"] = layout.dense(self.logits)
        if (inverse := operands.get("inverse_temperature")) is not None:
            attributes["subtracts_max_first"] = True
            if inverse.ndim > layout.vmaps:
                operands["inverse_temperature"] = inverse[..., None]
        if loss.second:
            operands[loss.second] = layout.dense_or_absent(operands[loss.second])
        if op.teacher is not None:
            operands["teacher"] = layout.dense(self._beside(cast(Logits, op.teacher).logits))
            attributes["teacher_softcap"] = op.scoring.teacher_softcap
        for name, x in (records.named({"label": op.label, "ids": op.ids}) | by_row).items():
            operands[name] = x[..., None] if x.ndim < len(shape) else layout.by_piece(x)

        names = {*backend.SIGNATURES[target].results} - {*loss.unwanted(op.scoring)}
        results = dict.fromkeys(names, (shape, self.rows.dtype))
        results |= dict.fromkeys(loss.indices, (shape, np.dtype(np.int32)))
        results["gradient"] = layout.shape, self._gradient_dtype
        count = 0 if op.ids is None else op.ids.shape[-1]
        if loss.by_id:
            results |= dict.fromkeys(loss.by_id, ((*shape[:-1], parts * count), self.rows.dtype))
            attributes["ids_per_row"] = count
        overwrites = self.made_for is not None and self.made_for == self.logits.dtype
        # The logits at ids are read again after the pass.
        overwrites &= suffix != "statistics" and op.ids is None
        in_place = ("logits", "gradient") if overwrites else None
        # A factor that the loss left out must be an error, and not the statistic of that name.
        layout = layout._replace(own={}, origin_strides=(1,))
        out = layout.call(target, operands, results, in_place, **attributes)
        return {n: x.reshape(*shape, count) if n in loss.by_id else x for n, x in out.items()}

    def _beside(self, teacher: Array) -> Array:
        """In a dtype that the kernels take with these logits."""
        own = self.logits.dtype
        fits = teacher.dtype == own or (own, teacher.dtype) == (np.float32, jnp.bfloat16)
        return teacher if fits else teacher.astype(self.rows.dtype)


def _is_sound(logits: Array) -> Array:
    return jnp.isfinite(logits) | (logits < 0)


def _scores(logits: Array, unread: Array, scoring: Scoring) -> tuple[Array, Array | int]:
    """Those of logits that are 0 in an unread row, and their slope."""
    wide = logits.astype(avals.arithmetic_type(logits.dtype))
    return scoring.scores(jnp.where(unread[..., None], 0, wide))


def _sound_scores(logits: Array, skipped: Array, scoring: Scoring) -> tuple[Array, Array]:
    """Scores with stand-ins for NaN and +inf, and the rows that needed none."""
    logits = scoring.mask_padding(logits)
    spoils = jnp.isnan(logits) if scoring.softcap else ~_is_sound(logits)
    stand_in = jnp.where(logits > 0, jnp.finfo(logits.dtype).max, 0)
    x, _ = _scores(jnp.where(spoils, stand_in, logits), skipped, scoring)
    return x, skipped | ~spoils.any(-1)


def _is_label(op: ForwardPass) -> Array:
    return op.label[..., None] == jnp.arange(op.source.logits_type()[1])


def _unpadded(op: ForwardPass, loss: RowLoss) -> RowLoss:
    if op.scoring.classes is None:
        return loss
    return loss.within(op.scoring.is_class(op.source.logits_type()[1]))
