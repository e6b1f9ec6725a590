"""What a rule is asked for and what it answers, with the error for a head that has no rule."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array

from jax_ops._core import avals
from jax_ops._lazy.expression import Expression
from jax_ops._lazy.graph import Step, Value


class UnsupportedHeadError(ValueError):
    """`lazy_logits` cannot express the model's head. Nothing of the model has run yet."""


def unsupported(step: Step, reason: str) -> UnsupportedHeadError:
    return UnsupportedHeadError(f"lazy_logits cannot see through {step.describe()}: {reason}")


class Request(NamedTuple):
    """Asks for a value as an Expression, whose rows are the value's other axes in their order."""

    value: Value
    classes: tuple[int, ...]  # The axes that number the classes, in row-major order.
    uncapped_for: Step | None = None  # A later step that cannot follow a soft cap.

    @property
    def rows(self) -> list[int]:
        return [axis for axis in range(len(self.value.shape)) if axis not in self.classes]

    @property
    def rows_shape(self) -> avals.Shape:
        return tuple(self.value.shape[axis] for axis in self.rows)

    def of(self, value: Value, classes: Sequence[int] | None = None) -> "Request":
        """The request for an input, whose class axes are the same unless they are given."""
        return Request(
            value, self.classes if classes is None else tuple(classes), self.uncapped_for
        )

    def hidden_type(self, hidden: Array, features: int) -> avals.Aval:
        """The type of hidden states that have this value's rows, split as those are."""
        aval = self.value.aval
        spec = (*(avals.spec_of(aval)[axis] for axis in self.rows), None)
        return avals.typed(hidden, (*self.rows_shape, features), spec, avals.mesh_of(aval))

    def rearranged(self, logits: Expression, f: Callable[[Array], Array]) -> Expression:
        """`f` takes the hidden states of an input to those of this value."""
        return logits.map_hidden(
            lambda x: avals.with_auto_axes(f, x, self.hidden_type(x, x.shape[-1]))
        )


class Rewrite(NamedTuple):
    """`apply` takes an Expression for each Request in `inputs`, and an array for each Value."""

    inputs: Sequence[Request | Value]
    apply: Callable[..., Expression]


Rule = Callable[[Step, Request], Rewrite]
