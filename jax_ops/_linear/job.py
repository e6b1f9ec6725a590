"""What each of the row losses' three primitives asks of a linear head, in a form for every route.

| primitive    | job            | results                                               |
| ------------ | -------------- | ----------------------------------------------------- |
| ForwardPass  | Job            | each row's statistics                                 |
| SinglePass   | ReducedLossJob | the statistics, and the gradients of the summed loss  |
| BackwardPass | BackwardJob    | the gradients, from the cotangents of the statistics  |

Sharding, padding and chunking each turn a job into a smaller job of the same type.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, Record, Static, records
from jax_ops._linear.head import Head
from jax_ops._loss.operators import SKIP_ROW, BackwardPass, ForwardPass, ReducedLoss, Statistics
from jax_ops._loss.row_loss import RowLoss


class Results(NamedTuple):
    statistics: Statistics | None
    # These arrays have one entry per row. The gradient of "hidden" is here, if it is asked for.
    per_row: Named
    # These are the gradients of "matrix" and "bias", which are sums over the rows.
    summed: Named

    @staticmethod
    def of(statistics: Statistics | None, gradients: Named) -> "Results":
        per_row = {name: x for name, x in gradients.items() if name == "hidden"}
        return Results(statistics, per_row, {n: x for n, x in gradients.items() if n != "hidden"})


class ClassShard(Record):
    """Says which classes a device has, inside a `shard_map` that splits them."""

    axes: Static[tuple[Hashable, ...]]
    first_class: Array


class Job(Record):
    """Asks for each row's statistics. The subclasses also ask for gradients."""

    forward_pass: ForwardPass
    # These are the head's arrays whose gradients are wanted, each with the dtype of its gradient.
    gradient_dtypes: Static[tuple[tuple[str, np.dtype], ...]]
    class_shard: ClassShard | None

    @property
    def head(self) -> Head:
        return cast(Head, self.forward_pass.source)

    @property
    def heads(self) -> dict[str, Head]:
        """Returns the head and any teacher's head, by their field names in the ForwardPass."""
        heads = {"source": self.head, "teacher": self.forward_pass.teacher}
        return {name: cast(Head, head) for name, head in heads.items() if head is not None}

    @property
    def wrt(self) -> dict[str, np.dtype]:
        return dict(self.gradient_dtypes)

    @property
    def is_one_of_two_passes(self) -> bool:
        """Whether the value and the gradient of this loss are computed by separate jobs."""
        return bool(self.forward_pass.backward_wrt) or isinstance(self, BackwardJob)

    def with_head(self, **fields: object) -> Self:
        head = self.head.replace(**fields)
        return self.replace(forward_pass=self.forward_pass.replace(source=head))

    def with_label(self, label: Array) -> Self:
        return self.replace(forward_pass=self.forward_pass.replace(label=label))

    def map_heads(self, f: Callable[[Head], Head]) -> Self:
        heads = {name: f(head) for name, head in self.heads.items()}
        return self.replace(forward_pass=self.forward_pass.replace(**heads))

    def map_matrices(self, f: Callable[[Head], Array]) -> Self:
        return self.map_heads(lambda head: head.replace(matrix=f(head)))

    def map_rows(self, f: Callable[[Array], Array]) -> Self:
        return records.replace_leaves(self, jax.tree.map(f, self.row_arrays()))

    def with_masked_padding(self) -> Self:
        """Zeroes the matrix's padding classes, so that NaN there stays out of hidden's gradient."""
        head, scoring = self.head, self.forward_pass.scoring
        return self.with_head(matrix=scoring.mask_padding(head.matrix, axis=head.class_axis))

    def row_arrays(self) -> Named:
        """Returns the arrays that start with the rows' dimensions, by their dotted names."""
        arrays = records.named_leaves(self.forward_pass)
        per_row = {
            f"forward_pass.{name}": arrays[name]
            for name in self.forward_pass.row_batched_operands()
        }
        return per_row | records.named_leaves(self.replace(forward_pass=None, class_shard=None))

    def class_dims(self) -> dict[str, int]:
        """Returns the names of the arrays that have a dimension of classes, and that dimension."""
        dims = {
            f"forward_pass.loss.{name}": -1
            for name, x in records.named_leaves(self.forward_pass.loss).items()
            if x.shape[-1:] == (self.head.classes,)
        }
        for name, head in self.heads.items():
            dims[f"forward_pass.{name}.matrix"] = head.class_axis
            dims |= {} if head.bias is None else {f"forward_pass.{name}.bias": -1}
        return dims

    def needed_rows(self) -> Array:
        """Returns the mask of the rows that a result depends on."""
        return self.forward_pass.label != SKIP_ROW

    def merged_across_shards(self, loss: RowLoss, local: Statistics) -> Statistics:
        """Returns the statistics of whole rows, given the statistics of this device's classes."""
        if (shard := self.class_shard) is None:
            return local
        scoring = self.forward_pass.scoring
        return loss.across_shards(local, shard.first_class, shard.axes, loss.merge, scoring)

    def cotangents_of(self, statistics: Statistics) -> Statistics:
        """Returns the statistics' cotangents, in a job that asks for gradients."""
        raise NotImplementedError

    def zero_sums(self) -> Named:
        """Returns the initial values of `Results.summed` for a loop over chunks."""
        dtype = jnp.promote_types(self.head.rows.dtype, self.head.compute_dtype)
        return {
            name: jnp.zeros_like(getattr(self.head, name), dtype, self.head.gradient_shape(name))
            for name in self.wrt
            if name != "hidden"
        }


class ReducedLossJob(Job):
    """Asks for the statistics, and for the gradients of the weighted sum of the rows' losses."""

    weights: Array
    aux_statistics: Static[tuple[str, ...]]  # These are wanted even for the rows of weight 0.

    def needed_rows(self) -> Array:
        needed = super().needed_rows()
        return needed if self.aux_statistics else needed & (self.weights != 0)

    def cotangents_of(self, statistics: Statistics) -> Statistics:
        loss = ReducedLoss(self.forward_pass, self.weights, self.aux_statistics)
        return loss.cotangents(statistics)


class BackwardJob(Job):
    """Asks only for gradients. An earlier job has computed the statistics."""

    statistics: Statistics
    cotangents: Statistics

    def needed_rows(self) -> Array:
        unused = BackwardPass(self.forward_pass, (), self.cotangents, ()).zero_cotangent_rows()
        return super().needed_rows() & ~unused

    def cotangents_of(self, statistics: Statistics) -> Statistics:
        return self.cotangents
