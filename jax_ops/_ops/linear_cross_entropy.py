"""linear_cross_entropy: XLA's matrix products around the softmax kernels, a chunk at a time.

Operators here start with (hidden, kernel, bias, label, soft_labels, on, off). An absent bias is a
scalar 0.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_ops._core import avals, checks
from jax_ops._core.avals import Aval
from jax_ops._core.checks import ArrayLike
from jax_ops._core.derivatives import pullback_rule
from jax_ops._core.primitive import Operator, add
from jax_ops._core.promotion import standard_promotion
from jax_ops._ops import softmax_cross_entropy, softmax_loss
from jax_ops._ops import softmax_statistics as rows
from jax_ops._ops.chunks import Chunks

# Logits smaller than this are not worth the time that chunks cost.
_CHUNK_BYTES = 2**30


@standard_promotion
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    prior: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    z_loss: float = 0.0,
    softcap: float | None = None,
    reduction: str = "none",
    return_aux: bool = False,
    axis_name: Hashable | None = None,
) -> Any:
    """`softmax_cross_entropy(hidden @ kernel + bias, labels, ...)`, in far less memory.

    Logits exist for one chunk of rows at a time, and their gradient overwrites them. With a
    `reduction`, the loss and its gradients take three matrix products; without, four.

    Args:
      hidden: `[..., H]` floats.
      kernel: `[H, K]` floats. The logits have the dtype of `hidden @ kernel`.
      labels: `[...]` integers.
      bias: `[K]` floats.
      chunk_size: the most rows to hold logits for. None chooses from the shapes.
      The other arguments are those of `softmax_cross_entropy`.

    Returns:
      `[...]` losses or a scalar, in float32 (float64 for float64 logits); or `(loss, aux)`.

    >>> hidden, kernel = jnp.ones((6, 8)), jnp.zeros((8, 4))
    >>> loss = jax_ops.linear_cross_entropy(hidden, kernel, [0, 1, 2, 3, 0, 1], reduction="mean")
    >>> print(f"{loss:.4f}")
    1.3863
    """
    x, matrix = checks.floating("hidden", hidden), checks.floating("kernel", kernel)
    checks.rank("hidden", x, 1, None, "[..., H]")
    if matrix.ndim != 2 or matrix.shape[0] != x.shape[-1] or matrix.shape[1] == 0:
        raise ValueError(f"kernel must have shape ({x.shape[-1]}, K), K > 0, got {matrix.shape}")
    checks.short_enough("kernel", matrix, 1, "classes")
    dtype, classes = jnp.promote_types(x.dtype, matrix.dtype), matrix.shape[1]
    offset = np.zeros((), dtype) if bias is None else checks.floating("bias", bias)
    if bias is not None:
        checks.shape("bias", offset, [classes], "one for each column of kernel")
    if chunk_size is not None and checks.static_int("chunk_size", chunk_size) < 1:
        raise ValueError(f"chunk_size must be at least 1, got {chunk_size}")
    targets, options = softmax_loss.checked(
        (*x.shape[:-1], classes),
        dtype,
        checks.integers("labels", labels),
        label_smoothing=label_smoothing,
        prior=prior,
        class_weights=class_weights,
        weights=weights,
        ignore_index=ignore_index,
        z_loss=z_loss,
        softcap=softcap,
        reduction=reduction,
        return_aux=return_aux,
        axis_name=axis_name,
    )
    x = avals.following(x, targets.labels)
    chunks = _chunks(jax.typeof(x), jax.typeof(matrix), dtype, chunk_size)
    return softmax_loss.loss(_HEAD, [x, matrix, offset], targets, options, (("chunks", chunks),))


def _chunks(hidden: Aval, kernel: Aval, dtype: np.dtype, chunk_size: int | None) -> Chunks:
    by_row = avals.like(hidden, dims=avals.ROWS)
    if jax.export.is_symbolic_dim(by_row.size):
        if chunk_size is not None:
            raise ValueError(f"chunk_size must be None for symbolic shape {hidden.shape}")
        return Chunks(by_row.shape, (), 1)
    if chunk_size is not None:
        return Chunks.of(by_row, int(chunk_size))
    # Chunks need a float32 sum of the kernel's gradient, so they pay only when the logits are
    # larger than that sum and one chunk together. Sizes are in rows of logits on one device.
    mesh = avals.mesh_of(hidden, kernel)
    shards = avals.shard_count(mesh, mesh.auto_axes)
    for axes in avals.spec_of(by_row):
        shards *= avals.shard_count(mesh, axes)
    gradient_sum = kernel.shape[0] * avals.arithmetic_type(dtype).itemsize // dtype.itemsize
    chunk = max(gradient_sum, _CHUNK_BYTES // (kernel.shape[1] * dtype.itemsize), 1)
    small = by_row.size <= (gradient_sum + chunk) * shards
    return Chunks.of(by_row, by_row.size if small else chunk * shards)


def _without_junk(hidden: Array) -> Array:
    """For the kernel's derivative, which 0 * NaN from a masked row would spoil.

    Any other row that holds NaN spoils it through its logits.
    """
    return jnp.where(jnp.isfinite(hidden), hidden, 0)


@jax.custom_jvp
def _product(hidden: Array, kernel: Array) -> Array:
    return hidden @ kernel


@functools.partial(_product.defjvp, symbolic_zeros=True)
@standard_promotion
def _product_jvp(primals: Any, tangents: Any) -> tuple[Array, Any]:
    (hidden, kernel), (dhidden, dkernel) = primals, tangents
    total = None if isinstance(dhidden, SymbolicZero) else dhidden @ kernel
    if not isinstance(dkernel, SymbolicZero):
        total = add(total, _without_junk(hidden) @ dkernel)
    return _product(hidden, kernel), total


def _logits(hidden: Array, kernel: Array, bias: Array) -> Array:
    logits = _product(hidden, kernel)
    return (logits + bias).astype(logits.dtype) if bias.ndim else logits


def _formula(*operands: Array, chunks: Chunks, **params: Any) -> Any:
    hidden, kernel, bias, label, *masses = operands

    @jax.checkpoint
    def body(_: None, chunk: Sequence[Array]) -> Any:
        return None, rows.statistics(_logits(chunk[0], kernel, bias), chunk[1], *masses, **params)

    return chunks.scan(body, None, [hidden, label], [0, rows.SKIP_ROW])[1]


def _backpropagate(
    operands: Sequence[Array],
    chunks: Chunks,
    moving: Sequence[int],
    kernel_call: Callable[..., Any],
) -> list[Array]:
    """Row results, then the gradients of the sources in `moving`.

    `kernel_call` takes a chunk's operands for a softmax operator, whose last result is dlogits.
    """
    hidden, kernel, bias, label, soft_labels, on, off, *by_row = operands
    dtype = jnp.promote_types(hidden.dtype, kernel.dtype)
    sum_type = dtype if chunks.count == 1 else avals.arithmetic_type(dtype)

    def body(sums: dict[int, Any], chunk: Sequence[Array]) -> Any:
        x, own_label, *own = chunk
        *out, dlogits = kernel_call(_logits(x, kernel, bias), own_label, soft_labels, on, off, *own)
        axes = tuple(range(x.ndim - 1))
        terms = {}
        if 0 in moving:
            out.append((dlogits @ kernel.T).astype(hidden.dtype))
        if 1 in moving:
            x = _without_junk(x).astype(dtype)
            terms[1] = jnp.tensordot(x, dlogits, (axes, axes), preferred_element_type=sum_type)
        if 2 in moving:
            terms[2] = dlogits.sum(axes if bias.ndim else None, avals.arithmetic_type(dtype))
        return {i: sums[i] + term for i, term in terms.items()} if sums else terms, out

    sums = {}
    if chunks.count > 1:
        sums = {i: jnp.zeros_like(operands[i], sum_type) for i in moving if i > 0}
    fills = [0, rows.SKIP_ROW] + [0] * len(by_row)
    sums, out = chunks.scan(body, sums, [hidden, label, *by_row], fills)
    return [*out, *(sums[i].astype(operands[i].dtype) for i in sorted(sums))]


def _gradient_formula(*operands: Array, chunks: Chunks, moving: Any, softcap: float) -> Any:
    return _backpropagate(
        operands, chunks, moving, lambda *xs: rows.gradient(*xs, softcap=softcap, in_place=True)
    )


def _single_pass_formula(*operands: Array, chunks: Chunks, moving: Any, **params: Any) -> Any:
    def kernel_call(*xs: Array) -> Any:
        return softmax_cross_entropy.single_pass(*xs, moving=(0,), in_place=True, **params)

    return _backpropagate(operands, chunks, moving, kernel_call)


def _row_results(*operands: Aval, **_: Any) -> list[Aval]:
    return rows.row_results(operands[0], operands[-1].dtype)


def _gradient_results(*operands: Aval, moving: Any, **_: Any) -> list[Aval]:
    return [avals.like(operands[i]) for i in moving]


def _pullback(
    operands: Any, saved: Any, cotangents: Any, moving: Any, *, find_argmax: bool, **params: Any
) -> Any:
    by_row = rows.gradient_operands(saved, cotangents)
    return dict(zip(moving, _gradient(*operands, *by_row, moving=moving, **params), strict=True))


_statistics = Operator("linear_statistics", _formula, _row_results)
_statistics.define_jvp([0, 1, 2], pullback_rule(_statistics, _pullback))
_gradient = Operator("linear_gradient", _gradient_formula, _gradient_results)
_single_pass = Operator(
    "linear_statistics_and_gradient",
    _single_pass_formula,
    lambda *xs, **params: _row_results(*xs) + _gradient_results(*xs, **params),
)
_HEAD = softmax_loss.Head("linear", 3, _statistics, _single_pass)
