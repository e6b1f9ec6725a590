"""The source for logits that are in memory, which runs a row loss's kernels or its formulas."""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import (
    Lowering,
    Named,
    Static,
    avals,
    backend,
    checks,
    guards,
    map_instances,
    records,
)
from jax_ops._core.layout import Layout, tuning_size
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
from jax_ops._loss.source import LogitsSource


class Logits(LogitsSource):
    logits: Array
    # This is set only for temporary logits that this package computed. Their gradient has this
    # dtype, and may overwrite them.
    dlogits_dtype: Static[np.dtype | None] = None

    @staticmethod
    def checked(logits: object, name: str = "logits") -> "Logits":
        x = checks.floating(name, logits)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ValueError(f"{name} must have shape [..., K], K > 0, got {x.shape}")
        checks.int32_indexable(name, x, -1, "classes")
        return Logits(x)

    def logits_type(self) -> tuple[np.dtype, int]:
        return self.logits.dtype, self.logits.shape[-1]

    def adopt_sharding(self, labels: Array | None) -> "Logits":
        return Logits(avals.adopt_sharding(self.logits, labels))

    def with_classes(self, count: int) -> "Logits":
        return Logits(avals.resized(self.logits, -1, count))

    def prefers_single_pass(self) -> bool:
        # Auto axes may shard the classes. A single pass then cannot see whole rows, and reading the
        # logits twice costs less than rescaling the gradient.
        mesh = avals.mesh_of(self.logits)
        return super().prefers_single_pass() and avals.shard_count(mesh, mesh.auto_axes) == 1

    def gradient_types(self, wrt: Sequence[str]) -> Named:
        return {"logits": avals.like(self.logits, self.dlogits_dtype)}

    def forward_pass(self, op: ForwardPass) -> Statistics:
        # The loss sees placeholders for invalid values, and an invalid row's NaN is added last. A
        # weight of 0 can then keep that NaN out of every derivative.
        skipped, fields = op.label == SKIP_ROW, {} if op.ids is None else {"ids": op.ids}
        x, valid = _safe_scores(self.logits, skipped, op.scoring)
        if op.teacher is not None:
            fields["teacher"], teacher_valid = _safe_scores(
                cast(Logits, op.teacher).logits.astype(x.dtype),
                skipped,
                op.scoring.replace(softcap=op.scoring.teacher_softcap),
            )
            valid &= teacher_valid
        valid &= skipped | op.scoring.has_valid_temperature()
        if (name := op.loss.paired_field) and (
            paired := getattr(_unpadded(op, op.loss), name)
        ).ndim:
            fields[name] = jnp.where(jnp.isfinite(paired), paired, 0)
            valid &= skipped | jnp.isfinite(paired).all(-1)

        s = op.loss.run_passes(
            lambda loss: (
                _unpadded(op, loss).replace(**fields).statistics(x, _is_label(op), op.scoring)
            )
        )
        if op.scoring.softcap:
            uncapped, _ = _safe_scores(self.logits, skipped, op.scoring.replace(softcap=0.0))
            s = op.loss.with_uncapped(s, uncapped)
        return op.loss.with_nan_rows(s, guards.nan_unless(valid, 0, x.dtype))

    def backward_pass(self, op: BackwardPass) -> Named:
        forward_pass, scoring = op.forward_pass, op.forward_pass.scoring
        loss = _unpadded(forward_pass, forward_pass.loss)
        if type(loss).gradient is RowLoss.gradient:
            dlogits = forward_pass.transpose(op.cotangents, ["source.logits"])["source.logits"]
            return {"logits": dlogits.astype(self._gradient_dtype)}
        # A valid row is read even if its cotangents are 0, because the result may be differentiated
        # with respect to the cotangents.
        valid = _is_valid(scoring.mask_padding(self.logits))
        finite_operands = map(jnp.isfinite, jax.tree.leaves(loss))
        valid = functools.reduce(jnp.logical_and, finite_operands, valid).all(-1)
        valid &= scoring.has_valid_temperature()
        unread = (forward_pass.label == SKIP_ROW) | (op.zero_cotangent_rows() & ~valid)
        x, softcap_derivative = _scores(self.logits, unread, scoring)
        s, d = jax.tree.map(
            lambda y: jnp.where(unread, 0, y)[..., None], op.statistics_and_cotangents()
        )
        dx = loss.gradient(x, _is_label(forward_pass), s, d, scoring)
        dlogits = jnp.where(unread[..., None], 0, scoring.over_temperature(dx) * softcap_derivative)
        return {"logits": scoring.mask_padding(dlogits).astype(self._gradient_dtype)}

    def single_pass(self, op: SinglePass) -> StatisticsAndGradients:
        s = op.reduced_loss.forward_pass.bind()
        backward = BackwardPass(
            op.reduced_loss.forward_pass, s, op.reduced_loss.cotangents(s), op.wrt
        )
        return StatisticsAndGradients(s, backward.bind())

    def lower_forward_pass(self, op: ForwardPass, lowering: Lowering) -> Statistics | None:
        if op.loss.targets is None:
            return None
        layout = lowering.layout()
        segments, axis = layout.pieces[-1] * layout.segments(-1), len(layout.shape) - 1

        def run_pass(loss: RowLoss) -> Statistics:
            results = self._call_kernel(layout, "statistics", op.replace(loss=loss), {}, segments)
            static_loss = records.with_only_leaves(loss, {})
            s = static_loss.from_kernel(results)
            if segments > 1:
                s = static_loss.merge(
                    s,
                    lambda how, x: getattr(x, how)(axis, keepdims=True).astype(x.dtype),
                    op.scoring,
                )
            return jax.tree.map(lambda x: x.squeeze(axis), s)

        return op.loss.run_passes(run_pass)

    def lower_backward_pass(self, op: BackwardPass, lowering: Lowering) -> Named | None:
        if f"{op.forward_pass.loss.targets}_gradient" not in backend.SIGNATURES:
            return None

        def row_operands(op: BackwardPass) -> Named:
            loss, ids = op.forward_pass.loss, op.forward_pass.ids
            s, d = op.statistics_and_cotangents()
            per_row = loss.factors(s, d)
            per_row["label"] = jnp.where(op.zero_cotangent_rows(), SKIP_ROW, op.forward_pass.label)
            return per_row if ids is None else per_row | loss.id_gradients(ids, s, d)

        per_row = map_instances(row_operands, lowering.vmaps, op)
        out = self._call_kernel(lowering.layout(), "gradient", op.forward_pass, per_row)
        return {"logits": out["gradient"]}

    def lower_single_pass(
        self, op: SinglePass, lowering: Lowering
    ) -> StatisticsAndGradients | None:
        forward_pass, weights = op.reduced_loss.forward_pass, op.reduced_loss.weights
        layout, suffix = lowering.layout(), "statistics_and_gradient"
        # This kernel needs whole rows. It cannot take sharded classes, and a few very long rows
        # fill the machine only if they are cut into segments.
        rows = tuning_size(layout.piece_size(avals.ROWS))
        is_split = layout.pieces[-1] > 1 or (rows < 64 and tuning_size(layout.shape[-1]) > 65536)
        if is_split or f"{forward_pass.loss.targets}_{suffix}" not in backend.SIGNATURES:
            return None
        label = forward_pass.label
        if not op.reduced_loss.aux_statistics:
            label = jnp.where(weights == 0, SKIP_ROW, label)
        out = self._call_kernel(layout, suffix, forward_pass, {"label": label, "weights": weights})
        statistics = {name: x[..., 0] for name, x in out.items() if name != "gradient"}
        return StatisticsAndGradients(
            records.with_only_leaves(forward_pass.loss, {}).from_kernel(statistics),
            {"logits": out["gradient"]},
        )

    @property
    def _gradient_dtype(self) -> np.dtype:
        return self.logits.dtype if self.dlogits_dtype is None else self.dlogits_dtype

    def _call_kernel(
        self, layout: Layout, suffix: str, op: ForwardPass, per_row: Named, segments: int = 1
    ) -> Named:
        """Calls the target `<loss.targets>_<suffix>`, with the extra operands `per_row`.

        Each statistic in the result has one value per segment of a row.
        """
        loss, dtype = op.loss, self.rows.dtype
        target, shape = f"{loss.targets}_{suffix}", (*layout.shape[:-1], segments)
        attributes: dict = dict(loss.options(), softcap=op.scoring.softcap)
        operands = loss.operands(dtype) | op.scoring.operands(dtype)
        operands["logits"] = layout.dense(self.logits)
        if (inverse := operands.get("inverse_temperature")) is not None:
            # Released exports lack this attribute, and their kernels divide the logits first.
            attributes["subtracts_max_first"] = True
            if inverse.ndim > layout.vmaps:
                operands["inverse_temperature"] = inverse[..., None]
        if loss.paired_field:
            operands[loss.paired_field] = layout.dense_or_absent(operands[loss.paired_field])
        if op.teacher is not None:
            operands["teacher"] = layout.dense(self._cast_teacher(cast(Logits, op.teacher).logits))
            attributes["teacher_softcap"] = op.scoring.teacher_softcap
        for name, x in (records.named_leaves({"label": op.label, "ids": op.ids}) | per_row).items():
            operands[name] = x[..., None] if x.ndim < len(shape) else layout.by_piece(x)

        names = {*backend.SIGNATURES[target].results} - {*loss.unneeded_results(op.scoring)}
        results = dict.fromkeys(names, (shape, dtype))
        results |= dict.fromkeys(loss.indices, (shape, np.dtype(np.int32)))
        results["gradient"] = layout.shape, self._gradient_dtype
        ids_per_row = 0 if op.ids is None else op.ids.shape[-1]
        if loss.by_id:
            results |= dict.fromkeys(loss.by_id, ((*shape[:-1], segments * ids_per_row), dtype))
            attributes["ids_per_row"] = ids_per_row
        may_overwrite = self.dlogits_dtype is not None and self.dlogits_dtype == self.logits.dtype
        # A kernel with ids reads the logits at those ids again after it has written the gradient.
        may_overwrite &= suffix != "statistics" and op.ids is None
        in_place = ("logits", "gradient") if may_overwrite else None
        # The layout's default operands are cleared, so that a factor which the loss left out is an
        # error. Otherwise the statistic of the same name would silently take its place.
        layout = layout._replace(arrays={}, origin_strides=(1,))
        out = layout.call(target, operands, results, in_place, **attributes)
        return {n: x.reshape(*shape, ids_per_row) if n in loss.by_id else x for n, x in out.items()}

    def _cast_teacher(self, teacher: Array) -> Array:
        """Returns the teacher's logits in a dtype that the kernels take beside these logits."""
        dtype = self.logits.dtype
        fits = teacher.dtype == dtype or (dtype, teacher.dtype) == (np.float32, jnp.bfloat16)
        return teacher if fits else teacher.astype(self.rows.dtype)


def _is_valid(logits: Array) -> Array:
    """Returns the mask of the logits that are finite or -inf."""
    return jnp.isfinite(logits) | (logits < 0)


def _scores(logits: Array, unread: Array, scoring: Scoring) -> tuple[Array, Array | int]:
    """Returns the scores and the soft cap's derivative, with the logits of `unread` rows as 0."""
    widened = logits.astype(avals.arithmetic_type(logits.dtype))
    return scoring.scores(jnp.where(unread[..., None], 0, widened))


def _safe_scores(logits: Array, skipped: Array, scoring: Scoring) -> tuple[Array, Array]:
    """Returns scores with placeholders for NaN and +inf, and the mask of rows that need none."""
    logits = scoring.mask_padding(logits)
    invalid = jnp.isnan(logits) if scoring.softcap else ~_is_valid(logits)
    placeholder = jnp.where(logits > 0, jnp.finfo(logits.dtype).max, 0)
    x, _ = _scores(jnp.where(invalid, placeholder, logits), skipped, scoring)
    return x, skipped | ~invalid.any(-1)


def _is_label(op: ForwardPass) -> Array:
    return op.label[..., None] == jnp.arange(op.source.logits_type()[1])


def _unpadded(op: ForwardPass, loss: RowLoss) -> RowLoss:
    """Returns the loss with 0 in the padding columns of its arrays."""
    if op.scoring.classes is None:
        return loss
    return loss.with_masked_padding(op.scoring.is_class(op.source.logits_type()[1]))
