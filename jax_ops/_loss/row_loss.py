"""What a loss over rows of logits must say. The driver does the rest."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, Record, avals, guards, records
from jax_ops._loss import masking
from jax_ops._loss.scores import Scoring

Statistics = TypeVar("Statistics")
# Takes the "max", "min" or "sum" across the parts of a row.
Reduce = Callable[[Literal["max", "min", "sum"], Array], Array]
_Merge = Callable[[Statistics, Reduce, Scoring], Statistics]
# A statistic that is a class number has this value if there is no such class.
NO_INDEX = np.iinfo(np.int32).max


class RowLoss(Record, Generic[Statistics]):
    """`Statistics` is a NamedTuple with one value a row in each field. The loss follows from them.

    A subclass's array fields are operands of its kernels. Each is a scalar, or `[K]`, or has all
    the dimensions of the rows and then one of size 1 or K. Its Static fields are their attributes.
    `merge`, `factors` and `completed` see only the Static ones. A ForwardPass's `ids`, and its
    teacher's scores, reach `statistics` as the fields `ids` and `teacher`.

    The scores are the logits after the cap. `scoring.over_temperature` divides their differences by the
    temperature.
    """

    record: ClassVar[type[NamedTuple]]  # Statistics.
    indices: ClassVar[tuple[str, ...]] = ()  # Its fields that are class numbers, and not floats.
    by_id: ClassVar[tuple[str, ...]] = ()  # Its fields that have a value for each of a row's ids.
    # The FFI targets are <targets>_statistics, <targets>_gradient and, if there is one,
    # <targets>_statistics_and_gradient. With None the formulas run everywhere.
    targets: ClassVar[str | None] = None
    second: ClassVar[str | None] = None  # The field that the kernels stream beside the logits.

    def statistics(self, x: Array, is_label: Array, scoring: Scoring) -> Statistics:
        """From `[..., K]` scores, which are finite or -inf. At most one a row `is_label`."""
        raise NotImplementedError

    def with_uncapped(self, s: Statistics, logits: Array) -> Statistics:
        """With the statistics, if any, that are taken from the logits before a cap."""
        return s

    def merge(self, parts: Statistics, reduce: Reduce, scoring: Scoring) -> Statistics:
        """The statistics of whole rows, from those of their parts. A part may be all -inf."""
        raise NotImplementedError

    def losses(self, s: Statistics, scoring: Scoring) -> Array:
        """One a row. They must be finite where every statistic is 1."""
        raise NotImplementedError

    def factors(self, s: Statistics, cotangents: Statistics) -> Named:
        """The gradient kernel's `Factors`, by name."""
        raise NotImplementedError

    def entries(self, ids: Array, s: Statistics, d: Statistics) -> Named:
        """With ids: the gradient kernel's operands that have a value for each."""
        raise NotImplementedError

    def gathered(self, gather: Callable[["RowLoss"], Any]) -> Statistics:
        """The statistics, where `gather` gives any loss's for whole rows. It may take several."""
        return gather(self)

    def operands(self, dtype: np.dtype) -> Named:
        """Those of the kernels. `dtype` is the arithmetic type."""
        return records.named(self)

    def within(self, is_class: Array) -> Self:
        """For the formulas, where the other columns are padding. Their scores are -inf."""
        return jax.tree.map(
            lambda y: jnp.where(is_class, y, 0) if y.shape[-1:] == is_class.shape else y, self
        )

    def unwanted(self, scoring: Scoring) -> tuple[str, ...]:
        """The optional results of the kernels that `completed` does without."""
        return ()

    def completed(self, stored: Named) -> Statistics:
        """From a kernel's `Statistics`."""
        return self.record(**stored)  # type: ignore

    def gradient(
        self, x: Array, is_label: Array, s: Statistics, d: Statistics, scoring: Scoring
    ) -> Array:
        """The gradient for `x / temperature`. Without it, JAX differentiates `statistics`."""
        raise NotImplementedError

    def of_columns(self, gaps: list[Array], label: Array) -> Array | None:
        """The losses from each class's `max - score`, if there is a lean way. Only for values."""
        return None

    def spoiled(self, s: Statistics, nan_or_zero: Array) -> Statistics:
        """Gives NaN to the rows that held NaN or +inf."""
        return jax.tree.map(
            lambda y: y + avals.spread(nan_or_zero, y) if avals.is_floating(y) else y, s
        )

    def merge_shards(self, parts: Statistics, reduce: Reduce, scoring: Scoring) -> Statistics:
        """`merge`, where it is differentiated. A NaN row must pass a cotangent of 0 on as 0."""
        floats = [y for y in jax.tree.leaves(parts) if avals.is_floating(y)]
        has_nan = ~in_every_entry([~jnp.isnan(y) for y in floats], min(y.ndim for y in floats))
        whole = self.merge(masking.harmless(parts, has_nan), reduce, scoring)
        return self.spoiled(whole, reduce("sum", guards.or_nan(~has_nan, 0, floats[0].dtype)))

    def across_shards(
        self, s: Statistics, first: Array | int, axes: Hashable, merge: _Merge, scoring: Scoring
    ) -> Statistics:
        """Those of whole rows, from those of this device's classes, which start at `first`."""
        for name in self.indices:
            index = getattr(s, name)
            s = records.replaced(s, {name: jnp.where(index == NO_INDEX, index, index + first)})
        return merge(s, lambda how, x: getattr(jax.lax, f"p{how}")(x, axes), scoring)

    def weighted(self, s: Statistics, skipped: Array, weights: Array, scoring: Scoring) -> Array:
        return masking.weighted(lambda s: self.losses(s, scoring), s, skipped, weights)


def in_every_entry(conditions: list[Array], row_rank: int) -> Array:
    """The rows for which all the conditions hold."""
    return functools.reduce(jnp.logical_and, [x.all(range(row_rank, x.ndim)) for x in conditions])
