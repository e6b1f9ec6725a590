"""Scaling of `jax.experimental.sparse` matrices. Only the stored values change."""

from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._affine import coefficient, multiply
from jax_ops._core import ArrayLike, avals, checks, standard_promotion

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR, COO, CSR

__all__ = ["divide", "scale"]

_Matrix = TypeVar("_Matrix", "BCOO", "BCSR", "COO", "CSR")


@standard_promotion
def scale(matrix: _Matrix, scalar: ArrayLike) -> _Matrix:
    """Returns `matrix * scalar`.

    Args:
      matrix: a `BCOO`, `BCSR`, `COO` or `CSR` matrix of floats or integers.
      scalar: the factor, which may be traced. For integer values it must be a whole number.

    Returns:
      A matrix with the same class, dtype, indices and flags.

    >>> from jax.experimental.sparse import BCOO
    >>> print(jax_ops.sparse.scale(BCOO.fromdense(jnp.array([0.0, 3.0])), 2.0).todense())
    [0. 6.]
    """
    values = _values(matrix)
    if values.dtype == bool:
        raise TypeError("matrix must hold floats or integers, got dtype bool")
    return _scaled(matrix, values, coefficient("scalar", scalar, values.dtype))


@standard_promotion
def divide(matrix: _Matrix, scalar: ArrayLike) -> _Matrix:
    """Returns `matrix / scalar`. Dividing by 0 gives inf or NaN in the stored values alone.

    Args:
      matrix: a `BCOO`, `BCSR`, `COO` or `CSR` matrix. Integer values become floats.
      scalar: the divisor, which may be traced.

    Returns:
      A matrix with the same class, indices and flags.

    >>> from jax.experimental.sparse import BCOO
    >>> print(jax_ops.sparse.divide(BCOO.fromdense(jnp.array([0.0, 3.0])), 2.0).todense())
    [0.  1.5]
    """
    values = _values(matrix)
    if not checks.is_float(values.dtype):
        values = values.astype(np.float64 if values.dtype.itemsize == 8 else np.float32)
    dtype = avals.arithmetic_type(values.dtype)
    with np.errstate(divide="ignore", over="ignore"):
        divisor = coefficient("scalar", scalar, dtype)
        prescale = _prescale(divisor)
        return _scaled(matrix, values, dtype.type(1) / (divisor * prescale), prescale)


def _prescale(divisor: checks.Values) -> checks.Values:
    """Returns the power of two, usually 1, that gives `divisor` a normal reciprocal once scaled."""
    limits, number = np.finfo(divisor.dtype), divisor.dtype.type
    small = checks.where(abs(divisor) < limits.tiny, 1 / limits.eps, number(1))
    return checks.where(abs(divisor) > 1 / limits.tiny, number(0.25), small)


def _values(matrix: _Matrix) -> Array:
    # The module is imported on first use, because that takes longer than importing jax_ops.
    from jax.experimental import sparse

    if not isinstance(matrix, sparse.BCOO | sparse.BCSR | sparse.COO | sparse.CSR):
        raise TypeError(f"matrix must be a BCOO, BCSR, COO or CSR, got {type(matrix).__name__}")
    return checks.on_device(checks.real("matrix", matrix.data))


def _is_stored(matrix: _Matrix) -> Array | None:
    """Returns a mask that is False at padding entries, and that broadcasts against the values.

    The result is None for a COO matrix, which cannot mark its padding.
    """
    from jax.experimental import sparse

    if isinstance(matrix, sparse.COO):
        return None
    if isinstance(matrix, sparse.BCOO):
        sizes = matrix.shape[matrix.n_batch : matrix.n_batch + matrix.n_sparse]
        stored = (matrix.indices < np.array(sizes, int)).all(-1)
    else:
        stored = jnp.arange(matrix.nse) < matrix.indptr[..., -1:]  # type: ignore[attr-defined]
    return avals.expand_trailing(stored, matrix.data)


def _scaled(
    matrix: _Matrix, values: Array, factor: Array, prescale: Array | None = None
) -> _Matrix:
    # Padding must be reset to 0 if the factor may not be finite, because 0 * inf is NaN.
    may_be_non_finite = checks.is_float(values.dtype) and (
        isinstance(factor, jax.Array) or not np.isfinite(factor)
    )
    scaled = multiply(values, factor)
    if prescale is not None and not checks.is_known(prescale, 1):
        scaled = multiply(scaled, prescale, in_place=True)
    if may_be_non_finite and (stored := _is_stored(matrix)) is not None:
        scaled = jnp.where(stored, scaled, 0)
    (_, *indices), flags = matrix.tree_flatten()
    return type(matrix).tree_unflatten(flags, (scaled, *indices))
