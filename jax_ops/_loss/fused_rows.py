"""The softmax of whole rows, in the jax.numpy that XLA compiles into a single fusion.

It serves only the value of a loss, and is never differentiated. Its math is that of ShortSoftmax in
cuda/shared/short_rows.h.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LOWEST = np.finfo(np.float32).min
# This holds either one `[..., K]` array, or one `[...]` array for each class. An array with one
# value per row broadcasts to the parts, so in the first form it has the shape `[..., 1]`.
Parts = Sequence[Array]


class Softmax(NamedTuple):
    gaps: Parts
    exponentials: Parts  # These are exp(-gap).
    sum_exp: Array  # This is 0 if every score is -inf.
    log_sum: Array


class FusedRows(NamedTuple):
    """The operands of `RowLoss.fused_value`."""

    logits: Array
    labels: Array  # A label that is no class may have any value.
    inverse_temperature: Array
    teacher_logits: Array | None
    # Unrolled classes are separate arrays, so that a row's sums are elementwise operations.
    is_unrolled: bool

    def split(self, x: Array) -> Parts:
        """Returns the parts of an array that broadcasts to the logits."""
        if not self.is_unrolled:
            return [x]
        return jnp.unstack(x, axis=-1) if x.ndim else [x] * self.logits.shape[-1]

    def per_row(self, x: Array) -> Array:
        """Lines an array that broadcasts to the rows up with the parts."""
        return x if self.is_unrolled else x[..., None]

    def sum(self, f: Callable[..., Array], *arrays: Parts) -> Array:
        """Returns the sum of `f(*arrays)` over the classes."""
        terms = [f(*parts) for parts in zip(*arrays, strict=True)]
        if self.is_unrolled:
            return functools.reduce(jnp.add, terms)
        return terms[0].sum(-1, keepdims=True)

    def is_label(self) -> Parts:
        classes = jnp.arange(self.logits.shape[-1], dtype=np.int32)
        return [self.per_row(self.labels) == k for k in self.split(classes)]

    def at_label(self, x: Parts, is_label: Parts) -> Array:
        """Returns the label's element of each row, or 0 if the label is no class."""
        return self.sum(lambda chosen, part: jnp.where(chosen, part, 0), is_label, x)

    def softmax(self, logits: Array) -> Softmax:
        gaps, exponentials = self._gaps_and_exponentials(logits)
        # The second sum leaves out the classes at the maximum, so that their 1 rounds away no small
        # terms. It serves where there is only one such class.
        total = self.sum(lambda e: e, exponentials)
        others = self.sum(lambda gap, e: jnp.where(gap == 0, 0, e), gaps, exponentials)
        log_sum = jnp.log1p(jnp.where(total < 1.5, others, total - 1))
        return Softmax(gaps, exponentials, total, log_sum)

    def label_loss(self) -> Array:
        """Returns minus the label's log-probability, with one sum fewer than `softmax` would take.

        That is tiny only if the label is the argmax, so it is the label's term that is left out.
        """
        (gaps, exponentials), is_label = self._gaps_and_exponentials(self.logits), self.is_label()
        label_gap = self.at_label(gaps, is_label)
        others = self.sum(lambda chosen, e: jnp.where(chosen, 0, e), is_label, exponentials)
        minus_one = others + (jnp.exp(-label_gap) - 1)
        # The sum is at least 1, unless every score is -inf.
        return label_gap + jnp.log1p(jnp.maximum(minus_one, 0))

    def _gaps_and_exponentials(self, logits: Array) -> tuple[Parts, Parts]:
        parts = [x.astype(np.float32) for x in self.split(logits)]
        if self.is_unrolled:
            maximum = functools.reduce(jnp.maximum, parts).clip(min=_LOWEST)
        else:
            # XLA recognizes a softmax only if the maximum goes straight from its reduction into the
            # subtraction. So it is the initial value that keeps a row of -inf from giving NaN.
            maximum = lax.reduce(parts[0], _LOWEST, lax.max, [logits.ndim - 1])[..., None]
        gaps = [(x - maximum) * -self.per_row(self.inverse_temperature) for x in parts]
        return gaps, [jnp.exp(-gap) for gap in gaps]


def zero_or_product(a: Array, b: Array) -> Array:
    """Returns `a * b`, but 0 where `a` is 0. It takes fewer instructions than `times_or_zero`."""
    return jnp.where(a == 0, 0, a * b)
