"""The kernel for many short rows, whose statistics would take more memory traffic than the logits.

One kernel goes from the caller's labels to the losses and the gradient. The operator's formula is
the general path, which therefore also gives every other derivative.
"""

import enum
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Lowering, Named, Static, avals, map_instances, records
from jax_ops._core.derivatives import WithPullback
from jax_ops._core.layout import Layout, tuning_size
from jax_ops._loss.logits import Logits
from jax_ops._loss.operators import SKIP_ROW
from jax_ops._loss.saved_gradient import loss_tangent

if TYPE_CHECKING:
    from jax_ops._loss.entry import LossCall

MAX_CLASSES = 255
MAX_ROW_BYTES = 768  # This includes the row of the paired stream.
MIN_ROWS_PER_CLASS = 64
# The kernel needs whole rows, so XLA would all-gather classes that Auto axes shard. That risk is
# worth taking only for this many rows.
_MIN_ROWS_TO_GATHER = 2**16
_ELEMENTS_PER_TASK = 2048
_FLOAT = np.dtype(np.float32)
_NO_IGNORE_INDEX = 2**40  # No int32 label equals this.
_LOGITS = "call.driver.source.logits"


class _Values(enum.IntEnum):
    """The kernel's attribute `values`, which says in what form it writes the losses."""

    NONE, PER_ROW, SUMMED = range(3)


def fits(call: "LossCall") -> bool:
    """Returns whether the kernel supports the call. The lowering checks the number of rows."""
    driver, scoring = call.driver, call.driver.scoring
    if not isinstance(driver.source, Logits) or driver.axis_name is not None:
        return False
    if scoring.softcap or scoring.teacher_softcap or scoring.classes:
        return False
    if any(x.dtype == np.float64 or avals.spec_of(x)[-1] for x in call.streams()):
        return False
    # There must be one label per row, and not a dimension of ids.
    if driver.labels is not None and driver.labels.ndim >= call.logits.ndim:
        return False
    classes = tuning_size(call.logits.shape[-1])
    row_bytes = classes * sum(x.dtype.itemsize for x in call.streams())
    return classes <= MAX_CLASSES and row_bytes <= MAX_ROW_BYTES


class ShortRows(WithPullback[Named, Named]):
    """Computes the call's results if `with_values`, and "gradient" if there are `cotangents`."""

    call: "LossCall"
    cotangents: Named
    with_values: Static[bool] = True

    @property
    def jvp_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.cotangents else (_LOGITS,)

    @property
    def _value_names(self) -> list[str]:
        return self.call.result_names() if self.with_values else []

    @property
    def _reads_raw_labels(self) -> bool:
        """Whether the kernel can read the caller's labels without a conversion."""
        labels = self.call.driver.labels
        return labels is not None and labels.dtype in (np.int32, np.uint8)

    def formula(self) -> Named:
        if not self.cotangents:
            return self.call.run_general()
        out, pullback = jax.vjp(
            lambda x: records.replace_leaves(self, {_LOGITS: x}).call.run_general(),
            self.call.logits,
        )
        [gradient] = pullback(
            {name: jnp.zeros_like(x) + self.cotangents.get(name, 0) for name, x in out.items()}
        )
        return (out if self.with_values else {}) | {"gradient": gradient}

    def results(self) -> Named:
        out = self.call.result_types() if self.with_values else {}
        return out | ({"gradient": avals.like(self.call.logits)} if self.cotangents else {})

    def jvp(self, tangents: Named) -> tuple[Named, Named]:
        driver = self.call.driver
        if driver.reduction == "none" or not driver.source.prefers_single_pass():
            return super().jvp(tangents)
        out = self.replace(cotangents={"losses": np.float32(1)}).bind()
        gradients = {_LOGITS: out.pop("gradient")}
        return out, {"losses": loss_tangent(out["losses"], gradients, tangents)}

    def pullback(self, saved: Named, cotangents: Named, wrt: Sequence[str]) -> Named:
        op = self.replace(cotangents=records.named_leaves(cotangents), with_values=False)
        return {_LOGITS: op.bind()["gradient"]}

    def lower(self, lowering: Lowering) -> Named | None:
        layout, classes = lowering.layout(whole=1), self.call.logits.shape[-1]
        if not self.cotangents and (values := self.call.lower_fused(lowering)):
            return values
        min_rows = MIN_ROWS_PER_CLASS * min(classes, 16)
        if lowering.platform == "cuda":
            # One thread loops over a whole row, so fewer rows would leave most of a GPU idle.
            min_rows = MIN_ROWS_PER_CLASS * classes
        if lowering.layout().pieces[-1] > 1:
            min_rows = max(min_rows, _MIN_ROWS_TO_GATHER)
        if tuning_size(math.prod(layout.shape[:-1])) < min_rows:
            return None
        return self._call_kernel(layout)

    def _call_kernel(self, layout: Layout) -> Named:
        vmaps, driver, loss = layout.vmaps, self.call.driver, self.call.loss
        loss_operands = loss.operands(_FLOAT)
        paired = {name: layout.dense_or_absent(x) for name, x in self.call.paired_stream().items()}
        # A group is a run of rows that have the same options and are summed together. Each instance
        # of a vmap is a group, unless the instances are small and no option is mapped. Then all
        # rows are one group, so that a task can span several instances.
        options = [x for name, x in loss_operands.items() if name not in paired]
        is_mapped = any(
            size != 1 for x in options + jax.tree.leaves(driver.scoring) for size in x.shape[:vmaps]
        )
        is_large = tuning_size(layout.piece_size(slice(vmaps, -1))) >= 256
        group_rank = vmaps if is_mapped or is_large else 0
        per_row = map_instances(ShortRows._row_operands, vmaps, self)
        per_row = {name: _row_operand(layout, group_rank, x) for name, x in per_row.items()}

        is_reduced = driver.reduction != "none"
        values = _Values.SUMMED if is_reduced and group_rank == vmaps else _Values.PER_ROW
        rows = tuning_size(layout.piece_size(slice(group_rank, -1)))
        tasks = -(-rows // _rows_per_task(layout.shape[-1]))
        # "sums" has one partial sum per task. A result that is not written gets that small shape.
        per_task = (*layout.partials(group_rank)[:-1], tasks), _FLOAT
        results = dict.fromkeys(["losses", "entropies", "sums", "gradient"], per_task)
        if values == _Values.PER_ROW:
            results |= dict.fromkeys(self._value_names, ((*layout.shape[:-1], 1), _FLOAT))
        if self.cotangents:
            results["gradient"] = layout.shape, self.call.logits.dtype
        ignored = driver.ignore_index if self._reads_raw_labels else SKIP_ROW
        if ignored is None or abs(ignored) > _NO_IGNORE_INDEX:
            ignored = _NO_IGNORE_INDEX
        operands: dict = {"logits": layout.dense(self.call.logits), "labels": np.int32(0)}
        out = layout._replace(arrays={}).call(
            f"short_{loss.targets}",
            operands | loss_operands | paired | per_row,
            results,
            **dict(loss.options()),
            group_rank=group_rank,
            ignore_index=ignored,
            values=values if self.with_values else _Values.NONE,
            differentiate=bool(self.cotangents),
        )
        if values == _Values.SUMMED:
            out["losses"] = out["sums"]
        summed_dims = range(vmaps if is_reduced else len(layout.shape) - 1, len(layout.shape))
        gradient = {"gradient": out["gradient"]} if self.cotangents else {}
        return {name: out[name].sum(summed_dims) for name in self._value_names} | gradient

    def _row_operands(self) -> Named:
        """Returns the kernel's operands that broadcast to the rows."""
        driver, zero = self.call.driver, jnp.zeros((), np.float32)
        inverse = driver.scoring.inverse_temperature
        inverse = zero + 1 if inverse is None else inverse
        temperatures = {"inverse_temperature": inverse, "temperature": 1 / inverse}
        label, skipped, out_of_range = driver.row_labels()
        out = {"weights": driver.row_weights(label, skipped, out_of_range, self.call.class_weights)}
        if driver.labels is not None:
            out["labels"] = driver.labels if self._reads_raw_labels else label
        out["cotangents"] = self.cotangents.get("losses", zero)
        out["dentropies"] = self.cotangents.get("entropies", zero)
        return out | temperatures


def _rows_per_task(classes: int) -> int:
    """Returns a multiple of the rows that a warp takes at once: 32, or 128 very short ones."""
    at_once = 128 if classes <= 32 else 32
    return at_once * max(_ELEMENTS_PER_TASK // (at_once * classes), 1)


def _row_operand(layout: Layout, group_rank: int, x: Array) -> Array:
    """Returns `x` with one value per row, unless it is a float with one value per group."""
    is_scalar_float = x.ndim == layout.vmaps and x.dtype == np.float32
    if is_scalar_float and (group_rank == layout.vmaps or x.size == 1):
        return x
    aligned = jnp.expand_dims(x, range(layout.vmaps, layout.vmaps + len(layout.shape) - 1 - x.ndim))
    return jnp.broadcast_to(aligned, layout.shape[:-1])[..., None]
