"""A linear head's operands, and its three matrix products as XLA's."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_ops._core import Static, avals
from jax_ops._core.promotion import standard_promotion
from jax_ops._loss.logits import Logits
from jax_ops._loss.operators import LogitsSource


class Head(LogitsSource):
    hidden: Array
    matrix: Array  # The argument `kernel`.
    bias: Array | None
    transposed: Static[bool]  # The matrix is [K, H].
    compute_dtype: Static[np.dtype]
    logits_dtype: Static[np.dtype]
    # Of the matmuls: that of a model's own matmul, or `jax.default_matmul_precision` at the call.
    precision: Static[Any]
    chunk_size: Static[int | None]
    vocabulary_axes: Static[tuple[Hashable, ...] | None]
    hopper: Static[str | None]  # The platform that has the tensor-core kernels.
    explicit_axes: Static[tuple[Hashable, ...]] = ()  # The caller's. A formula sees them as Auto.
    spares_memory: Static[bool] = False  # Chunks are worth a fourth product, even if all rows fit.

    row_array, large_arrays = "hidden", ("matrix",)

    def logits_type(self) -> tuple[np.dtype, int]:
        return self.logits_dtype, self.matrix.shape[self.class_axis]

    def with_classes(self, count: int) -> Self:
        bias = None if self.bias is None else avals.resized(self.bias, -1, count)
        return self.replace(matrix=avals.resized(self.matrix, self.class_axis, count), bias=bias)

    @property
    def class_axis(self) -> int:
        return -2 if self.transposed else -1

    @property
    def dlogits_dtype(self) -> np.dtype:
        narrows = self.logits_dtype == np.float32 and self.compute_dtype.itemsize == 2
        return self.compute_dtype if narrows else self.logits_dtype

    def logits(self) -> Array:
        wide = jnp.promote_types(self.compute_dtype, self.logits_dtype)
        hidden, matrix = (x.astype(self.compute_dtype) for x in (self.hidden, self.matrix))
        x = _product(hidden, matrix, self.transposed, wide, self.precision).astype(
            self.logits_dtype
        )
        return x if self.bias is None else (x + self.bias).astype(x.dtype)

    def holding(self, logits: Array) -> Logits:
        return Logits(logits, made_for=self.dlogits_dtype)

    def cotangent(self, name: str, dlogits: Array, dtype: np.dtype) -> Array:
        """That of the array `name`, as `dtype`."""
        rows = tuple(range(dlogits.ndim - 1))
        if name == "bias":
            return dlogits.sum(rows, self.rows.dtype).astype(dtype)
        dlogits = dlogits.astype(self.compute_dtype)
        dot = functools.partial(
            jnp.tensordot,
            precision=self.precision,
            preferred_element_type=jnp.promote_types(dlogits.dtype, dtype),
        )
        if name == "hidden":
            matrix = self.matrix.astype(dlogits.dtype)
            return dot(dlogits, matrix, (-1, self.class_axis)).astype(dtype)
        hidden = without_junk(self.hidden.astype(dlogits.dtype))
        pair = (dlogits, hidden) if self.transposed else (hidden, dlogits)
        return dot(*pair, (rows, rows)).astype(dtype)


def without_junk(hidden: Array) -> Array:
    """For the matrix's derivative, which 0 * NaN from a masked row would spoil.

    Any other row that holds NaN spoils it through its logits.
    """
    return jnp.where(jnp.isfinite(hidden), hidden, 0)


def _dot(hidden: Array, matrix: Array, transposed: bool, dtype: np.dtype, precision: Any) -> Array:
    return jnp.tensordot(
        hidden, matrix, (-1, int(transposed)), precision=precision, preferred_element_type=dtype
    )


_product = jax.custom_jvp(_dot, nondiff_argnums=(2, 3, 4))


@functools.partial(_product.defjvp, symbolic_zeros=True)
@standard_promotion
def _product_jvp(
    transposed: bool,
    dtype: np.dtype,
    precision: Any,
    primals: Sequence[Array],
    tangents: Sequence[Array],
) -> tuple[Array, Array]:
    (hidden, matrix), (dhidden, dmatrix) = primals, tangents
    pairs = [] if isinstance(dhidden, SymbolicZero) else [(dhidden, matrix)]
    if not isinstance(dmatrix, SymbolicZero):
        pairs.append((without_junk(hidden), dmatrix))
    terms = (_dot(*pair, transposed, dtype, precision) for pair in pairs)
    return _product(hidden, matrix, transposed, dtype, precision), functools.reduce(jnp.add, terms)
