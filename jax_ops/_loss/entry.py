"""The entry of a call of a row loss, which chooses the short-row kernel or the general path."""

import functools

import jax
from jax import Array

from jax_ops._core import Named, Record
from jax_ops._loss import short_rows
from jax_ops._loss.driver import Driver
from jax_ops._loss.row_loss import RowLoss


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
        return (
            short_rows.ShortRows(call, {}).bind() if short_rows.fits(call) else call.run_general()
        )

    def result_names(self) -> list[str]:
        return ["losses"]

    def sharded_driver(self) -> Driver:
        """Returns the driver, with replicated rows sharded as the labels are."""
        return self.driver.replace(source=self.driver.source.adopt_sharding(self.driver.labels))

    def run_general(self) -> Named:
        """Computes the results from per-row statistics, which works for every call."""
        return {"losses": self.driver.run_with_statistics(self.loss, self.class_weights)[0].loss}
