"""The entry of a call of a row loss: the short-row kernel, XLA's fusion or the general path."""

import functools
from typing import Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import (
    Lowering,
    Named,
    Record,
    avals,
    checks,
    guards,
    map_instances,
    xla_fusion,
)
from jax_ops._loss import masking, short_rows
from jax_ops._loss.driver import Driver
from jax_ops._loss.fused_rows import FusedRows
from jax_ops._loss.logits import Logits
from jax_ops._loss.row_loss import RowLoss

# With more unrolled classes than this, a fusion that also sums over the rows is slower than the
# kernel.
_MAX_UNROLLED_CLASSES = 16


class LossCall(Record):
    """Holds all the checked arguments of one call.

    Its result "losses" is reduced as the driver says. A subclass may add results that have one
    value per row.
    """

    driver: Driver
    loss: RowLoss
    class_weights: Array | None = None  # They count in the divisor of a mean.

    @functools.partial(jax.jit, inline=True)
    def run(self) -> Named:
        call = self.replace(driver=self.sharded_driver())
        if short_rows.fits(call):
            return short_rows.ShortRows(call, {}).bind()
        return call.run_general()

    def result_names(self) -> list[str]:
        return ["losses"]

    def sharded_driver(self) -> Driver:
        """Returns the driver, with replicated rows sharded as the labels are."""
        return self.driver.replace(source=self.driver.source.adopt_sharding(self.driver.labels))

    def run_general(self) -> Named:
        """Computes the results from per-row statistics, which works for every call."""
        return {"losses": self.driver.run_with_statistics(self.loss, self.class_weights)[0].loss}

    @property
    def logits(self) -> Array:
        """The logits of a call that `short_rows.fits`. The methods below serve only such calls."""
        return cast(Logits, self.driver.source).logits

    def paired_stream(self) -> Named:
        """Returns the teacher's logits or the soft labels by their operand's name, or nothing."""
        if self.driver.teacher is not None:
            return {"teacher": cast(Logits, self.driver.teacher).logits}
        return {name: getattr(self.loss, name)} if (name := self.loss.paired_field) else {}

    def streams(self) -> list[Array]:
        """Returns the arrays that hold a value for every class of every row."""
        return [self.logits, *(x for x in self.paired_stream().values() if x.ndim)]

    def result_types(self) -> Named:
        dims = avals.ROWS if self.driver.reduction == "none" else avals.SCALAR
        return dict.fromkeys(self.result_names(), avals.arithmetic_like(self.logits, dims))

    def _fastest_form(self) -> Literal["unrolled", "reduced", "kernel"]:
        """Returns how a GPU best computes the values of short rows without a gradient.

        XLA's reductions over the classes are the fastest only if XLA need not pad the rows to a
        power of two. With one array of logits, the rows must also be float32, too long to unroll,
        and not be summed afterwards.
        """
        classes = self.logits.shape[-1]
        can_unroll = classes <= _MAX_UNROLLED_CLASSES
        if classes >= 8 and classes.bit_count() == 1:
            is_float32, is_summed = self.logits.dtype == np.float32, self.driver.reduction != "none"
            if len(self.streams()) > 1 or (is_float32 and not is_summed and not can_unroll):
                return "reduced"
        return "unrolled" if can_unroll else "kernel"

    def lower_fused(self, lowering: Lowering) -> Named | None:
        """Returns the results for short rows from XLA's fusion, or None if the kernel is faster."""
        if self.loss.has_fused_value() and xla_fusion.is_chosen(
            lowering, kernel_saves_work=self._fastest_form() == "kernel"
        ):
            return map_instances(type(self)._fused_value, lowering.vmaps, self)
        return None

    def _fused_value(self) -> Named:
        driver, inverse = self.driver, self.driver.scoring.inverse_temperature
        label, skipped, out_of_range = driver.row_labels()
        # Without the barrier, XLA could skip the rounding of logits that it computes in the same
        # fusion. The value would then differ from the one that comes with a gradient.
        logits, teacher = lax.optimization_barrier(
            (self.logits, self.paired_stream().get("teacher"))
        )
        rows = FusedRows(
            logits,
            label if driver.labels is None else checks.saturated(driver.labels),
            jnp.ones((), np.float32) if inverse is None else inverse,
            teacher,
            is_unrolled=self._fastest_form() == "unrolled",
        )
        out = {name: x.reshape(label.shape) for name, x in self.loss.fused_value(rows).items()}
        if not rows.is_unrolled and len(self.streams()) > 1:
            # This keeps XLA from splitting so large a fusion in favor of a later sum over the rows.
            out = {name: lax.optimization_barrier(x) for name, x in out.items()}
        # A mean whose divisor is a count of rows can divide last, which saves reading the labels
        # in a pass before this one.
        divides_last = driver.reduction == "mean" and driver.weights is self.class_weights is None
        weighing = driver.replace(reduction="sum") if divides_last else driver
        weights = weighing.row_weights(label, skipped, out_of_range, self.class_weights)
        out["losses"] *= masking.nan_for_bad_labels(weights, out_of_range)
        out = {
            name: jnp.where(skipped | (weights == 0), 0, out[name]) for name in self.result_names()
        }
        if driver.reduction != "none":
            out["losses"] = out["losses"].sum()
        if divides_last:
            out["losses"] = guards.ratio_or_zero(out["losses"], (~skipped).sum(dtype=np.float32))
        return out
