"""What an operator asks of a head, in one form for every route."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, Record, Static, records
from jax_ops._linear.head import Head
from jax_ops._loss.logits import Logits
from jax_ops._loss.operators import (
    SKIP_ROW,
    BackwardPass,
    ForwardPass,
    ReducedLoss,
    SinglePass,
    Statistics,
)
from jax_ops._loss.row_loss import RowLoss

_LOGITS = ("logits",)
# The most that a device holds of all its rows at once, where that saves time.
_ALL_ROWS_BYTES = 2**32


class Done(NamedTuple):
    statistics: Statistics | None
    by_row: Named  # The gradient of hidden, if it moves.
    sums: Named  # Those of the other moving arrays.


class Job(Record):
    """The statistics, unless they are given, and the gradients of the arrays `moving`."""

    forward_pass: ForwardPass
    wrt: Static[tuple[str, ...]] = ()
    # The gradients are those of a ReducedLoss, with these two,
    weights: Array | None = None
    aux_statistics: Static[tuple[str, ...]] = ()
    # or else they follow from these.
    statistics: Statistics | None = None
    cotangents: Statistics | None = None
    # Set by the time a route has the job.
    dtypes: Static[tuple[tuple[str, np.dtype], ...]] = ()  # Of the gradients.
    class_axes: Static[tuple[Hashable, ...]] = ()  # The manual axes that split the classes,
    first_class: Array | None = None  # and the first of this device's.
    order: Array | None = None  # In a chunk, where each row is among the device's,
    follows_another: Array | None = None  # and whether a chunk has run before it.

    @property
    def head(self) -> Head:
        return cast(Head, self.forward_pass.source)

    @property
    def heads(self) -> dict[str, Head]:
        """By their fields in the ForwardPass."""
        teacher = (
            {} if self.forward_pass.teacher is None else {"teacher": self.forward_pass.teacher}
        )
        return cast(dict[str, Head], {"source": self.head} | teacher)

    @property
    def summed(self) -> tuple[str, ...]:
        return tuple(name for name in self.wrt if name != "hidden")

    @property
    def is_half(self) -> bool:
        """Whether this is the value or the gradient of a loss that takes two passes.

        If memory allows, both make all rows' first product, with the very same operations. XLA then
        keeps one of the two. A residual would do that too, but a `scan` would keep one a step.
        """
        return bool(self.forward_pass.before_gradients) or self.cotangents is not None

    def fits_at_once(self, row_bytes: int) -> bool:
        room = 0 if self.head.spares_memory else _ALL_ROWS_BYTES
        return len(self.head.hidden) <= (self.head.chunk_size or room // row_bytes)

    def with_head(self, **fields: object) -> "Job":
        return self.replace(
            forward_pass=self.forward_pass.replace(source=self.head.replace(**fields))
        )

    def map_matrices(self, f: Callable[[Head], Array]) -> "Job":
        heads = {name: head.replace(matrix=f(head)) for name, head in self.heads.items()}
        return self.replace(forward_pass=self.forward_pass.replace(**heads))

    def row_bytes(self, with_gradient: bool) -> int:
        """The memory that a row of logits takes, with the teacher's."""
        dtypes = [head.logits_dtype for head in self.heads.values()]
        if with_gradient and (
            self.head.dlogits_dtype != dtypes[0] or self.forward_pass.ids is not None
        ):
            dtypes.append(self.head.dlogits_dtype)
        return self.head.logits_type()[1] * sum(dtype.itemsize for dtype in dtypes)

    def logits(self) -> Named:
        return {name: head.logits() for name, head in self.heads.items()}

    def with_label(self, label: Array) -> "Job":
        return self.replace(forward_pass=self.forward_pass.replace(label=label))

    def row_arrays(self) -> Named:
        """Those that start with the rows' dimensions."""
        own, names = records.named(self), self.forward_pass.by_row()
        others = records.named(self.replace(forward_pass=None, first_class=None))
        return {f"forward_pass.{name}": own[f"forward_pass.{name}"] for name in names} | others

    def class_dims(self) -> dict[str, int]:
        """The arrays that have a dimension of classes, and that dimension."""
        classes = (self.head.logits_type()[1],)
        own = records.named({"loss": self.forward_pass.loss})
        dims = {f"forward_pass.{name}": -1 for name, x in own.items() if x.shape[-1:] == classes}
        for name, head in self.heads.items():
            dims[f"forward_pass.{name}.matrix"] = head.class_axis
            dims |= {} if head.bias is None else {f"forward_pass.{name}.bias": -1}
        return dims

    def map_rows(self, f: Callable[[Array], Array]) -> "Job":
        return records.replaced(self, jax.tree.map(f, self.row_arrays()))

    def with_cleared_padding(self) -> "Job":
        """For the gradient of hidden, where the padding's zeros meet whatever the matrix holds."""
        matrix = self.forward_pass.scoring.mask_padding(self.head.matrix, axis=self.head.class_axis)
        return self.with_head(matrix=matrix)

    def needed(self) -> Array:
        """The rows that a result depends on."""
        needed = self.forward_pass.label != SKIP_ROW
        if self.cotangents is not None:
            return needed & ~BackwardPass(self.forward_pass, (), self.cotangents, ()).unused()
        return (
            needed if self.weights is None or self.aux_statistics else needed & (self.weights != 0)
        )

    def whole(self, loss: RowLoss, s: Statistics) -> Statistics:
        """From the statistics of this device's classes."""
        if self.first_class is None:
            return s
        return loss.across_shards(
            s, self.first_class, self.class_axes, loss.merge, self.forward_pass.scoring
        )

    def cotangents_of(self, s: Statistics) -> Statistics:
        if self.weights is None:
            return cast(Statistics, self.cotangents)
        return ReducedLoss(self.forward_pass, self.weights, self.aux_statistics).cotangents(s)

    def on_logits(self, logits: Named) -> tuple[Statistics | None, Array | None]:
        """The statistics and the logits' gradient, each only if it is asked for."""
        teacher = Logits(logits["teacher"]) if "teacher" in logits else None
        op = self.forward_pass.replace(source=self.head.holding(logits["source"]), teacher=teacher)
        if self.weights is not None and not self.class_axes:
            s, gradients = SinglePass(
                ReducedLoss(op, self.weights, self.aux_statistics), _LOGITS
            ).bind()
            return s, gradients["logits"]
        s = self.statistics or op.loss.gathered(
            lambda loss: self.whole(loss, op.replace(loss=loss).bind())
        )
        if not self.wrt:
            return s, None
        gradients = BackwardPass(op, s, self.cotangents_of(s), _LOGITS).bind()
        return None if self.statistics else s, gradients["logits"]

    def taken_back(self, dlogits: Array | None, sums: Named) -> tuple[Named, Named]:
        """`Done.by_row` and `Done.sums`. Where `sums` has a running sum, the result adds to it."""
        if dlogits is None:
            return {}, {}
        dtypes = dict(self.dtypes) | {name: x.dtype for name, x in sums.items()}
        terms = {name: self.head.cotangent(name, dlogits, dtypes[name]) for name in self.wrt}
        by_row = {"hidden": terms.pop("hidden")} if "hidden" in terms else {}
        return by_row, terms | {name: x + terms[name] for name, x in sums.items()}

    def zero_sums(self) -> Named:
        wide = jnp.promote_types(self.head.rows.dtype, self.head.compute_dtype)
        return {name: jnp.zeros_like(getattr(self.head, name), wide) for name in self.summed}
