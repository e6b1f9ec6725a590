"""The interface between the row losses' primitives and the place that the logits come from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import numpy as np
from jax import Array

from jax_ops._core import Lowering, Named, Record, avals
from jax_ops._loss.operators import (
    BackwardPass,
    ForwardPass,
    SinglePass,
    Statistics,
    StatisticsAndGradients,
)


class LogitsSource(Record, ABC):
    """The arrays that define `[..., K]` logits: the logits themselves, or a linear head's operands.

    The first array must have one row for each row of logits. A source implements each primitive
    twice: as a formula, and as a lowering that may return None to leave the call to the formula.
    """

    # This names the first array, if all rows share the remaining arrays. A vmap over the first
    # array is then the same as a call with more rows.
    row_array: ClassVar[str | None] = None
    # These arrays' cotangents are too large to hold for each instance of a vmap.
    large_arrays: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def logits_type(self) -> tuple[np.dtype, int]:
        """Returns the dtype of the logits and the number of classes."""

    @abstractmethod
    def adopt_sharding(self, labels: Array | None) -> Self:
        """Returns the source ready to run, with replicated rows sharded as `labels` are."""

    @abstractmethod
    def with_classes(self, count: int) -> Self:
        """Returns the source cut or padded to `count` classes."""

    @abstractmethod
    def forward_pass(self, op: ForwardPass) -> Statistics:
        """Implements `ForwardPass.formula`."""

    @abstractmethod
    def backward_pass(self, op: BackwardPass) -> Named:
        """Implements `BackwardPass.formula`."""

    @abstractmethod
    def single_pass(self, op: SinglePass) -> StatisticsAndGradients:
        """Implements `SinglePass.formula`."""

    @abstractmethod
    def lower_forward_pass(self, op: ForwardPass, lowering: Lowering) -> Statistics | None:
        """Implements `ForwardPass.lower`."""

    @abstractmethod
    def lower_backward_pass(self, op: BackwardPass, lowering: Lowering) -> Named | None:
        """Implements `BackwardPass.lower`."""

    @abstractmethod
    def lower_single_pass(
        self, op: SinglePass, lowering: Lowering
    ) -> StatisticsAndGradients | None:
        """Implements `SinglePass.lower`."""

    def prefers_single_pass(self) -> bool:
        """Returns whether to write the gradient with the value and apply the cotangent later."""
        # A float16 gradient would underflow before a loss scale could reach it.
        return self.logits_type()[0] != np.float16

    def is_worth_saving(self, wrt: Sequence[str]) -> bool:
        """Returns whether the gradients of the arrays `wrt` are small enough to be residuals."""
        return True

    def gradient_types(self, wrt: Sequence[str]) -> Named:
        return {name: avals.like(getattr(self, name)) for name in wrt}

    @property
    def rows(self) -> avals.Aval:
        """The aval of an array with one value per row, in the arithmetic type."""
        dtype = avals.arithmetic_type(self.logits_type()[0])
        return avals.like(jax.tree.leaves(self)[0], dtype, avals.ROWS)
