"""Row losses over many short rows, whose statistics would take more memory traffic than the logits.

One kernel goes from the caller's labels to the losses and the gradient. Its formula is the driver's
general way, which therefore also gives every other derivative.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Lowering, Named, Record, Static, avals, guards, records
from jax_ops._core.derivatives import WithPullback
from jax_ops._core.layout import Layout, or_large
from jax_ops._core.vmaps import map_instances
from jax_ops._loss import masking
from jax_ops._loss.driver import Driver
from jax_ops._loss.logits import Logits
from jax_ops._loss.operators import SKIP_ROW
from jax_ops._loss.row_loss import RowLoss
from jax_ops._loss.saved_gradient import loss_tangent

MAX_CLASSES = 255
MAX_ROW_BYTES = 768  # With a teacher's or soft labels'.
MIN_ROWS_PER_CLASS = 64
# The kernel would gather classes that Auto axes split, which is worth risking only for many rows.
_MIN_ROWS_TO_GATHER = 2**16
# Up to this many classes, XLA unrolls a value faster than the kernel loops over it.
MAX_COLUMNS = 4
_ELEMENTS_PER_TASK = 2048
_FLOAT = np.dtype(np.float32)
_NO_LABEL = 2**40  # Equal to no int32.
_COTANGENTS = {"losses": "cotangents", "entropies": "dentropies"}
_LOGITS = "of.driver.source.logits"


class _Values(enum.IntEnum):
    NONE, BY_ROW, SUMMED = range(3)


class WholeLoss(Record):
    """All of a call whose results are "losses", which may be reduced, and perhaps others by row."""

    driver: Driver
    loss: RowLoss
    class_weights: Array | None = None

    def names(self) -> list[str]:
        return ["losses"]

    def in_general(self) -> Named:
        return {"losses": self.driver.run_fully(self.loss, self.class_weights)[0].loss}

    def by_columns(self) -> Named:
        """The results in a form that XLA fuses into one kernel, or none if the loss has no such."""
        driver = self.driver
        logits, (label, skipped, bad) = cast(Logits, driver.source).logits, driver.row_labels()
        columns = [x.astype(_FLOAT) for x in jnp.unstack(logits, axis=-1)]
        top = functools.reduce(jnp.maximum, columns).clip(min=np.finfo(_FLOAT).min)
        inverse = driver.scoring.inverse_temperature
        gaps = [(top - x) * (1 if inverse is None else inverse) for x in columns]
        if (losses := self.loss.of_columns(gaps, label)) is None:
            return {}
        # Where the divisor is a count it can come last, which spares a pass over the labels.
        counts = driver.reduction == "mean" and driver.weights is self.class_weights is None
        driver = driver.replace(reduction="sum") if counts else driver
        weights = driver.row_weights(label, skipped, bad, self.class_weights)
        weights = masking.with_bad_labels(weights, bad)
        losses = jnp.where(skipped | (weights == 0), 0, weights * losses)
        total = losses if driver.reduction == "none" else losses.sum()
        if counts:
            total = guards.ratio_or_zero(total, (~skipped).sum(dtype=_FLOAT))
        return {"losses": total}

    def labels_and_weights(self) -> Named:
        """The kernel's. Weights need only broadcast to the rows."""
        driver = self.driver
        label, skipped, bad = driver.row_labels()
        weights = {"weights": driver.row_weights(label, skipped, bad, self.class_weights)}
        if driver.labels is None:
            return weights
        return weights | {"labels": driver.labels if self._takes_labels() else label}

    def ignored_label(self) -> int:
        ignored = self.driver.ignore_index if self._takes_labels() else SKIP_ROW
        return _NO_LABEL if ignored is None or abs(ignored) > _NO_LABEL else ignored

    def _takes_labels(self) -> bool:
        """Whether the kernel reads the caller's own."""
        labels = self.driver.labels
        return labels is not None and labels.dtype in (np.int32, np.uint8)

    def beside(self) -> Named:
        """The kernel's operand with the logits' shape, if it has one."""
        if self.driver.teacher is not None:
            return {"teacher": cast(Logits, self.driver.teacher).logits}
        return {n: getattr(self.loss, n) for n in [self.loss.second] if n}

    @functools.partial(jax.jit, inline=True)
    def run(self) -> Named:
        whole = self.following()
        return _ShortRows(whole, {}, True).bind() if whole.is_short() else whole.in_general()

    def following(self) -> "WholeLoss":
        """With the rows split as the labels are, unless they are split already."""
        source = self.driver.source.following(self.driver.labels)
        return self.replace(driver=self.driver.replace(source=source))

    def is_short(self) -> bool:
        driver, scoring = self.driver, self.driver.scoring
        if not isinstance(driver.source, Logits) or driver.axis_name is not None:
            return False
        x = driver.source.logits
        streams = [x, *(y for y in self.beside().values() if y.ndim)]
        classes = or_large(x.shape[-1])
        return (
            classes <= MAX_CLASSES
            and classes * sum(y.dtype.itemsize for y in streams) <= MAX_ROW_BYTES
            and not any(y.dtype == np.float64 or avals.spec_of(y)[-1] for y in streams)
            and not (scoring.softcap or scoring.teacher_softcap or scoring.classes)
        )


class _ShortRows(WithPullback[Named, Named]):
    """Gives the loss's results if `with_values`, and a "gradient" if there are `cotangents`."""

    of: WholeLoss
    cotangents: Named
    with_values: Static[bool]

    @property
    def jvp_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.cotangents else (_LOGITS,)

    @property
    def _logits(self) -> Array:
        return cast(Logits, self.of.driver.source).logits

    def formula(self) -> Named:
        if not self.cotangents:
            return self.of.in_general()
        out, pullback = jax.vjp(
            lambda x: records.replaced(self, {_LOGITS: x}).of.in_general(), self._logits
        )
        zeros = jax.tree.map(jnp.zeros_like, out)
        [gradient] = pullback({n: zeros[n] + self.cotangents.get(n, 0) for n in out})
        return (out if self.with_values else {}) | {"gradient": gradient}

    def results(self) -> Named:
        dims = avals.ROWS if self.of.driver.reduction == "none" else avals.SCALAR
        out = dict.fromkeys(self.of.names() * self.with_values, avals.wide(self._logits, dims))
        return out | ({"gradient": avals.like(self._logits)} if self.cotangents else {})

    def jvp(self, tangents: Named) -> tuple[Named, Named]:
        driver = self.of.driver
        if driver.reduction == "none" or not driver.source.rescales_cheaply():
            return super().jvp(tangents)
        out = self.replace(cotangents={"losses": np.float32(1)}).bind()
        saved = {_LOGITS: out.pop("gradient")}
        return out, {"losses": loss_tangent(out["losses"], saved, tangents)}

    def pullback(self, saved: Named, cotangents: Named, wrt: Sequence[str]) -> Named:
        op = self.replace(cotangents=records.named(cotangents), with_values=False)
        return {_LOGITS: op.bind()["gradient"]}

    def lower(self, lowering: Lowering) -> Named | None:
        layout, classes = lowering.layout(whole=1), self._logits.shape[-1]
        least = MIN_ROWS_PER_CLASS * min(classes, 16)
        if lowering.platform == "cuda":
            # A thread walks a whole row, so with fewer rows most of a GPU would wait.
            least = max(MIN_ROWS_PER_CLASS, 2 * classes) * classes
        if lowering.layout().pieces[-1] > 1:
            least = max(least, _MIN_ROWS_TO_GATHER)
        if or_large(math.prod(layout.shape[:-1])) < least:
            return None
        has_few = classes <= MAX_COLUMNS and not self.cotangents
        unrolled = has_few and map_instances(WholeLoss.by_columns, lowering.vmaps, self.of)
        return unrolled or self._call(layout)

    def _call(self, layout: Layout) -> Named:
        vmaps, of, reduces = layout.vmaps, self.of, self.of.driver.reduction != "none"
        shared = of.loss.operands(_FLOAT)
        beside = {name: layout.dense_or_absent(x) for name, x in of.beside().items()}
        # Small instances of a vmap share their teams, unless they have operands of their own.
        own = [
            *(shared[name] for name in shared.keys() - beside),
            *jax.tree.leaves(of.driver.scoring),
        ]
        mapped = any(n != 1 for x in own for n in x.shape[:vmaps])
        groups = vmaps if mapped or or_large(layout.piece_size(slice(vmaps, -1))) >= 256 else 0
        by_row = map_instances(_ShortRows._row_operands, vmaps, self)
        by_row = {name: _by_row(layout, groups, x) for name, x in by_row.items()}

        values = _Values.SUMMED if reduces and groups == vmaps else _Values.BY_ROW
        rows = or_large(layout.piece_size(slice(groups, -1)))
        parts = -(-rows // _rows_per_task(layout.shape[-1]))
        partials = (*layout.partials(groups)[:-1], parts), _FLOAT
        results = dict.fromkeys(["losses", "entropies", "sums", "gradient"], partials)
        if self.with_values and values == _Values.BY_ROW:
            results |= dict.fromkeys(of.names(), ((*layout.shape[:-1], 1), _FLOAT))
        if self.cotangents:
            results["gradient"] = layout.shape, self._logits.dtype
        attributes: dict = dict(of.loss.options())
        operands: dict = {"logits": layout.dense(self._logits), "labels": np.int32(0)}
        out = layout._replace(own={}).call(
            f"short_{of.loss.targets}",
            operands | shared | beside | by_row,
            results,
            **attributes,
            group_rank=groups,
            ignore_index=of.ignored_label(),
            values=values * self.with_values,
            differentiate=bool(self.cotangents),
        )
        if values == _Values.SUMMED:
            out["losses"] = out["sums"]
        summed = range(vmaps if reduces else len(layout.shape) - 1, len(layout.shape))
        given = {name: out[name].sum(summed) for name in of.names() * self.with_values}
        return given | ({"gradient": out["gradient"]} if self.cotangents else {})

    def _row_operands(self) -> Named:
        zero = jnp.zeros((), np.float32)
        cotangents = {own: self.cotangents.get(name, zero) for name, own in _COTANGENTS.items()}
        inverse = self.of.driver.scoring.inverse_temperature
        inverse = zero + 1 if inverse is None else inverse
        temperatures = {"inverse_temperature": inverse, "temperature": 1 / inverse}
        return self.of.labels_and_weights() | cotangents | temperatures


def _rows_per_task(classes: int) -> int:
    """Whole rounds of a warp, which takes 128 rows at once if they are very short."""
    at_once = 128 if classes <= 32 else 32
    return at_once * max(_ELEMENTS_PER_TASK // (at_once * classes), 1)


def _by_row(layout: Layout, groups: int, x: Array) -> Array:
    """A ByRow operand, or the labels."""
    if x.ndim == layout.vmaps and x.dtype == np.float32 and (groups == layout.vmaps or x.size == 1):
        return x
    lined_up = jnp.expand_dims(
        x, range(layout.vmaps, layout.vmaps + len(layout.shape) - 1 - x.ndim)
    )
    return jnp.broadcast_to(lined_up, layout.shape[:-1])[..., None]
