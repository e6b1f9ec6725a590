"""The normal form of unevaluated logits, and the operations that preserve that form:

    u = sum of scale * (hidden @ kernel) over the terms, plus bias
    logits = u                        without a soft cap
    logits = cap * tanh(u) + mask     with one

The arrays with a class axis may have more columns than the logits have classes.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Record, Static, avals
from jax_ops._linear import head

# A factor can become a temperature or a soft cap if its magnitude is within this ratio of 1.
FACTOR_RANGE = 2.0**40
# A bias of this size saturates tanh, and stays finite when a factor in that range scales it.
_SATURATING_BIAS = 2.0**64


class Factor(Record):
    """A scalar, as a nonzero number that is known while tracing times an optional array."""

    known: Static[float] = 1.0
    traced: Array | None = None

    @staticmethod
    def of(value: Array | float) -> "Factor":
        if isinstance(value, Array):
            return Factor(1.0, value.astype(avals.arithmetic_type(value.dtype)).reshape(()))
        if 1 / FACTOR_RANGE <= abs(value) <= FACTOR_RANGE:
            return Factor(float(value))
        return Factor(1.0, jnp.asarray(float(value)))

    def times(self, other: "Factor") -> "Factor":
        known = Factor.of(self.known * other.known)
        arrays = [x for x in (known.traced, self.traced, other.traced) if x is not None]
        return Factor(known.known, functools.reduce(jnp.multiply, arrays) if arrays else None)

    def reciprocal(self) -> "Factor":
        return Factor(1 / self.known, None if self.traced is None else 1 / self.traced)

    def sign(self) -> Array | float:
        sign = math.copysign(1, self.known)
        return sign if self.traced is None else sign * jnp.sign(lax.stop_gradient(self.traced))

    def is_one(self, dtype: np.dtype) -> bool:
        """Returns whether the factor is 1 up to the rounding of `dtype`, as `(1 / 30) * 30` is."""
        return self.traced is None and abs(self.known - 1) <= 2 * np.finfo(dtype).eps

    def applied_to(self, x: Array, dtype: np.dtype) -> Array:
        """Returns `x` times this factor, as `dtype`. A non-finite `x` makes no derivative NaN."""
        x = x.astype(dtype)
        if self.is_one(dtype):
            return x
        if self.traced is None:
            return x * self.known
        value = self.known * self.traced.astype(dtype)
        return x * jnp.where(jnp.isfinite(x), value, lax.stop_gradient(value))


class Term(Record):
    """One summand of the logits: `scale * (hidden @ kernel)`."""

    hidden: Array
    kernel: Array
    scale: Factor
    transposed: Static[bool]  # This says whether the kernel is [K, H].
    compute_dtype: Static[np.dtype]  # Both operands are cast to this dtype.
    # The model rounds the matmul to this dtype. `evaluated` does too, but the losses do not.
    result_dtype: Static[np.dtype]
    precision: Static[Any]  # This is the `precision` argument of `lax.dot_general`.

    @property
    def class_axis(self) -> int:
        return -2 if self.transposed else -1

    @property
    def features(self) -> int:
        return self.hidden.shape[-1]

    def matmul(self) -> Array:
        def dot(operands: tuple[Array, Array]) -> Array:
            hidden, kernel = (x.astype(self.compute_dtype) for x in operands)
            return head.matmul(
                hidden,
                kernel,
                self.transposed,
                jnp.promote_types(self.compute_dtype, self.result_dtype),
                self.precision,
            ).astype(self.result_dtype)

        rows, classes = avals.spec_of(self.hidden)[:-1], avals.spec_of(self.kernel)[self.class_axis]
        # An Explicit axis that shards both the rows and the kernel is an FSDP axis, so it does not
        # shard the classes of the result.
        if {*avals.axes_in(classes)} & {axis for axes in rows for axis in avals.axes_in(axes)}:
            classes = None
        shape = (*self.hidden.shape[:-1], self.kernel.shape[self.class_axis])
        mesh = avals.mesh_of(self.hidden, self.kernel)
        result = avals.with_shape_and_spec(self.hidden, shape, (*rows, classes), mesh)
        return avals.with_auto_axes(dot, (self.hidden, self.kernel), result)


class Expression(Record):
    """Unevaluated logits, in the normal form that the top of this file gives."""

    terms: tuple[Term, ...]
    classes: Static[int]
    dtype: Static[np.dtype]  # This is the dtype of the array that the model would return.
    bias: Array | None = None
    cap: Factor | None = None
    # The mask is 0 or -inf for each class. A later factor that is not positive leaves +inf or NaN
    # in it.
    mask: Array | None = None
    # These options are those of `linear_cross_entropy`.
    logits_dtype: Static[np.dtype | None] = None
    chunk_size: Static[int | None] = None
    vocabulary_axes: Static[tuple[Hashable, ...] | None] = None

    @property
    def shape(self) -> avals.Shape:
        return (*self.terms[0].hidden.shape[:-1], self.classes)

    @property
    def columns(self) -> int:
        return self.terms[0].kernel.shape[self.terms[0].class_axis]

    @property
    def arithmetic_dtype(self) -> np.dtype:
        return avals.arithmetic_type(self.dtype)

    @property
    def is_stacked(self) -> bool:
        """Whether the expression came out of a `vmap` or a `scan`, which stacks the kernels too."""
        return self.terms[0].kernel.ndim > 2

    def map_terms(self, f: Callable[[Term], Term]) -> Self:
        return self.replace(terms=tuple(map(f, self.terms)))

    def map_hidden(self, f: Callable[[Array], Array]) -> Self:
        """Applies an operation on the rows, which commutes with everything else here."""
        return self.map_terms(lambda term: term.replace(hidden=f(term.hidden)))

    def trimmed(self) -> Self:
        """Drops the padding columns, which come after the last class."""

        def trim(x: Array, axis: int = -1) -> Array:
            return avals.resized(x, axis, self.classes)

        bias, mask = jax.tree.map(trim, (self.bias, self.mask))
        terms = self.map_terms(lambda term: term.replace(kernel=trim(term.kernel, term.class_axis)))
        return terms.replace(bias=bias, mask=mask)

    def scaled(self, factor: Factor) -> Self:
        if self.cap is not None:
            mask = self.mask
            if mask is not None:
                mask = jnp.where(mask == 0, mask, mask * factor.sign())
            return self.replace(cap=self.cap.times(factor), mask=mask)
        bias = None if self.bias is None else factor.applied_to(self.bias, self.arithmetic_dtype)
        terms = self.map_terms(lambda term: term.replace(scale=term.scale.times(factor)))
        return terms.replace(bias=bias)

    def shifted(self, vector: Array) -> Self:
        """Adds one value per class. After a soft cap, each value must be 0 or -inf."""
        name, dtype = "bias" if self.cap is None else "mask", self.arithmetic_dtype
        vector, current = self._for_each_column(vector), getattr(self, name)
        total = vector if current is None else current.astype(dtype) + vector.astype(dtype)
        return self.replace(**{name: total})

    def masked(self, keep: Array) -> Self:
        """Returns `where(keep, logits, -inf)`. Unlike `filled`, this copies no kernel."""
        name = "bias" if self.cap is None else "mask"
        current = getattr(self, name)
        current = self.arithmetic_dtype.type(0) if current is None else current
        return self.replace(**{name: jnp.where(self._for_each_column(keep), current, -np.inf)})

    def filled(self, keep: Array, values: Array) -> Self:
        """Returns `where(keep, logits, values)`. The expression must have no soft cap."""
        keep, dtype = self._for_each_column(keep), self.arithmetic_dtype

        def zero_filled_columns(term: Term) -> Term:
            is_kept = keep[:, None] if term.transposed else keep[None]
            return term.replace(kernel=jnp.where(is_kept, term.kernel, 0))

        current = dtype.type(0) if self.bias is None else self.bias.astype(dtype)
        bias = jnp.where(keep, current, self._for_each_column(values).astype(dtype))
        return self.map_terms(zero_filled_columns).replace(bias=bias)

    def plus(self, other: Self) -> Self:
        """Adds two expressions, neither of which may have a soft cap."""
        if self.columns != other.columns:
            return self.trimmed().plus(other.trimmed())
        axes = self.vocabulary_axes or other.vocabulary_axes
        total = self.replace(terms=self.terms + other.terms, vocabulary_axes=axes)
        return total if other.bias is None else total.shifted(other.bias)

    def tanh(self, keeps_masks: bool = False) -> Self:
        """Applies tanh, which starts a soft cap.

        `jnp.tanh` takes -inf to -1. With `keeps_masks`, -inf stays -inf, as it does under an
        operator's `softcap`.
        """
        bias = self.bias
        if bias is not None:
            clamped = bias.astype(self.arithmetic_dtype).clip(-_SATURATING_BIAS, _SATURATING_BIAS)
            bias = jnp.where(keeps_masks & (bias == -np.inf), -np.inf, clamped)
        return self.replace(bias=bias, cap=Factor())

    def evaluated(self) -> Array:
        if self.is_stacked:
            return jax.vmap(Expression.evaluated)(self)
        trimmed, dtype = self.trimmed(), self.arithmetic_dtype
        first, *others = (term.scale.applied_to(term.matmul(), dtype) for term in trimmed.terms)

        def added(x: Array, y: Array | None) -> Array:
            if y is None:
                return x
            return x + avals.sharded_as(jnp.broadcast_to(y.astype(dtype), x.shape), x)

        x = functools.reduce(added, [*others, trimmed.bias], first)
        if trimmed.cap is not None:
            x = added(trimmed.cap.applied_to(jnp.tanh(x), dtype), trimmed.mask)
        return x.astype(self.dtype)

    def _for_each_column(self, vector: Array) -> Array:
        return avals.resized(vector, -1, self.columns)
