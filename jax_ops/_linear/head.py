"""A linear head's operands and options, and its three matmuls in jax.numpy."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_ops._core import Static, avals, standard_promotion
from jax_ops._loss.source import LogitsSource


class Head(LogitsSource):
    hidden: Array
    # The public argument is called `kernel`, which in this package means a GPU kernel.
    matrix: Array
    bias: Array | None
    transposed: Static[bool]  # The matrix is [classes, features], and not [features, classes].
    compute_dtype: Static[np.dtype]
    logits_dtype: Static[np.dtype]
    # This is the precision of a model's own matmul, or `jax.default_matmul_precision` at the call.
    precision: Static[Any]
    chunk_size: Static[int | None]
    vocabulary_axes: Static[tuple[Hashable, ...] | None]
    tensor_cores: Static[str]  # This is JAX_OPS_TENSOR_CORES at the call: "0", "1" or "ampere".
    # These are the caller's Explicit mesh axes. Inside a formula they look like Auto axes.
    explicit_axes: Static[tuple[Hashable, ...]] = ()
    # A transducer has so many rows that it takes small chunks, at the price of a fourth matmul.
    is_transducer: Static[bool] = False
    # An adapter, such as LoRA's, continues the matrix along the features, so `hidden` has the
    # features of both. adapter.py joins the two before any route sees them.
    adapter: Array | None = None
    # The gradient of "matrix" leaves out this many leading features.
    frozen_features: Static[int] = 0
    # The matmul for that gradient reads a transposed copy of the two-dimensional `hidden`.
    transposes_hidden: Static[bool] = False

    row_array, large_arrays = "hidden", ("matrix", "adapter")

    def logits_type(self) -> tuple[np.dtype, int]:
        return self.logits_dtype, self.classes

    def with_classes(self, count: int) -> Self:
        bias = None if self.bias is None else avals.resized(self.bias, -1, count)
        matrix, adapter = jax.tree.map(
            lambda x: avals.resized(x, self.class_axis, count), (self.matrix, self.adapter)
        )
        return self.replace(matrix=matrix, adapter=adapter, bias=bias)

    @property
    def class_axis(self) -> int:
        return -2 if self.transposed else -1

    @property
    def feature_axis(self) -> int:
        return -1 if self.transposed else -2

    @property
    def classes(self) -> int:
        return self.matrix.shape[self.class_axis]

    @property
    def dlogits_dtype(self) -> np.dtype:
        """The gradient of float32 logits has 16 bits if the backward matmuls are in 16 bits."""
        narrows = self.logits_dtype == np.float32 and self.compute_dtype.itemsize == 2
        return self.compute_dtype if narrows else self.logits_dtype

    def gradient_shape(self, name: str) -> avals.Shape:
        shape = [*getattr(self, name).shape]
        if name == "matrix":
            shape[self.feature_axis] -= self.frozen_features
        return tuple(shape)

    def logits(self) -> Array:
        accumulation_dtype = jnp.promote_types(self.compute_dtype, self.logits_dtype)
        hidden, matrix = (x.astype(self.compute_dtype) for x in (self.hidden, self.matrix))
        x = _masked_matmul(hidden, matrix, self.transposed, accumulation_dtype, self.precision)
        x = x.astype(self.logits_dtype)
        return x if self.bias is None else (x + self.bias).astype(x.dtype)

    def gradient(self, name: str, dlogits: Array, dtype: np.dtype) -> Array:
        """Returns the gradient of the array `name`, which is "hidden", "matrix" or "bias"."""
        row_dims = tuple(range(dlogits.ndim - 1))
        if name == "bias":
            return dlogits.sum(row_dims, self.rows.dtype).astype(dtype)
        dlogits = dlogits.astype(self.compute_dtype)
        dot = functools.partial(
            jnp.tensordot,
            precision=self.precision,
            preferred_element_type=jnp.promote_types(dlogits.dtype, dtype),
        )
        if name == "hidden":
            matrix = self.matrix.astype(dlogits.dtype)
            return dot(dlogits, matrix, (-1, self.class_axis)).astype(dtype)
        hidden = finite_or_zero(self.hidden[..., self.frozen_features :].astype(dlogits.dtype))
        operands = [(hidden, row_dims), (dlogits, row_dims)]
        if self.transposes_hidden:
            # A flat array has only one layout, so XLA cannot fold this transposition away.
            flat = lax.optimization_barrier(hidden.T.ravel())
            operands[0] = flat.reshape(hidden.shape[::-1]), (1,)
        (a, a_dims), (b, b_dims) = operands[:: -1 if self.transposed else 1]
        return dot(a, b, (a_dims, b_dims)).astype(dtype)


def finite_or_zero(hidden: Array) -> Array:
    """Prepares `hidden` for the matrix's gradient, where a masked row must not add 0 * NaN.

    A row that holds NaN and is not masked still makes that gradient NaN, through its logits.
    """
    return jnp.where(jnp.isfinite(hidden), hidden, 0)


def matmul(
    hidden: Array, matrix: Array, transposed: bool, dtype: np.dtype, precision: Any
) -> Array:
    return jnp.tensordot(
        hidden, matrix, (-1, int(transposed)), precision=precision, preferred_element_type=dtype
    )


# This is `matmul`, with a derivative that keeps the NaN of masked rows from the matrix.
_masked_matmul = jax.custom_jvp(matmul, nondiff_argnums=(2, 3, 4))


@functools.partial(_masked_matmul.defjvp, symbolic_zeros=True)
@standard_promotion
def _masked_matmul_jvp(
    transposed: bool,
    dtype: np.dtype,
    precision: Any,
    primals: Sequence[Array],
    tangents: Sequence[Array],
) -> tuple[Array, Array]:
    (hidden, matrix), (dhidden, dmatrix) = primals, tangents
    pairs = [] if isinstance(dhidden, SymbolicZero) else [(dhidden, matrix)]
    if not isinstance(dmatrix, SymbolicZero):
        pairs.append((finite_or_zero(hidden), dmatrix))
    terms = (matmul(*pair, transposed, dtype, precision) for pair in pairs)
    logits = _masked_matmul(hidden, matrix, transposed, dtype, precision)
    return logits, functools.reduce(jnp.add, terms)
