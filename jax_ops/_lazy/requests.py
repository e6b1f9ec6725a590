"""A rule's input (`Request`) and output (`Rewrite`), and the error for an unsupported head."""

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
    """Asks for a value as an Expression, whose rows are the value's non-class axes, in order."""

    value: Value
    classes: tuple[int, ...]  # These axes number the classes, in row-major order.
    uncapped_for: Step | None = None  # This later step, if any, cannot follow a soft cap.

    @property
    def rows(self) -> list[int]:
        return [axis for axis in range(len(self.value.shape)) if axis not in self.classes]

    @property
    def rows_shape(self) -> avals.Shape:
        return tuple(self.value.shape[axis] for axis in self.rows)

    def of(self, value: Value, classes: Sequence[int] | None = None) -> "Request":
        """Returns the request for an input, with the same class axes unless others are given."""
        return Request(
            value, self.classes if classes is None else tuple(classes), self.uncapped_for
        )

    def hidden_type(self, hidden: Array, features: int) -> avals.Aval:
        """Returns the aval of hidden states that have this value's rows and their sharding."""
        aval = self.value.aval
        spec = (*(avals.spec_of(aval)[axis] for axis in self.rows), None)
        return avals.with_shape_and_spec(
            hidden, (*self.rows_shape, features), spec, avals.mesh_of(aval)
        )

    def rearranged(self, logits: Expression, f: Callable[[Array], Array]) -> Expression:
        """Applies `f`, which maps an input's hidden states to this value's hidden states."""
        return logits.map_hidden(
            lambda x: avals.with_auto_axes(f, x, self.hidden_type(x, x.shape[-1]))
        )


class Rewrite(NamedTuple):
    """A rule's answer: the inputs that it needs, and the function that makes the Expression.

    `apply` takes an Expression for each Request in `inputs`, and an array for each Value.
    """

    inputs: Sequence[Request | Value]
    apply: Callable[..., Expression]


Rule = Callable[[Step, Request], Rewrite]
