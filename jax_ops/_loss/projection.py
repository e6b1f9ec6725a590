"""Logits that are `hidden @ matrix + bias`: XLA's products around `Logits`, a chunk at a time."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_ops._core import Named, Static, avals, checks, records
from jax_ops._core.promotion import standard_promotion
from jax_ops._loss import operators
from jax_ops._loss.chunks import Chunks
from jax_ops._loss.logits import Logits
from jax_ops._loss.operators import SKIP_ROW, Gradients, Measure, Passed, SinglePass, Statistics

# Logits smaller than this are not worth the time that chunks cost.
_CHUNK_BYTES = 2**30
_LOGITS, _ONE_CHUNK = ("logits",), Chunks()


class Projection(operators.Source):
    hidden: Array
    matrix: Array  # The argument `kernel`.
    bias: Array | None
    chunk_size: Static[int | None]
    chunks: Static[Chunks] = _ONE_CHUNK

    @staticmethod
    def checked(hidden: object, kernel: object, bias: object, chunk_size: object) -> "Projection":
        x, matrix = checks.floating("hidden", hidden), checks.floating("kernel", kernel)
        checks.rank("hidden", x, 1, None, "[..., H]")
        if matrix.ndim != 2 or matrix.shape[0] != x.shape[-1] or matrix.shape[1] == 0:
            raise ValueError(
                f"kernel must have shape ({x.shape[-1]}, K), K > 0, got {matrix.shape}"
            )
        checks.short_enough("kernel", matrix, 1, "classes")
        offset = None if bias is None else checks.floating("bias", bias)
        if offset is not None:
            checks.shape("bias", offset, matrix.shape[1:], "one for each column of kernel")
        size = None if chunk_size is None else checks.static_int("chunk_size", chunk_size)
        if size is not None and size < 1:
            raise ValueError(f"chunk_size must be at least 1, got {size}")
        if size is not None and any(map(jax.export.is_symbolic_dim, x.shape[:-1])):
            raise ValueError(f"chunk_size must be None for symbolic shape {x.shape}")
        return Projection(x, matrix, offset, size)

    def logits_type(self) -> tuple[np.dtype, int]:
        return jnp.promote_types(self.hidden.dtype, self.matrix.dtype), self.matrix.shape[-1]

    def following(self, labels: Array | None) -> "Projection":
        placed = self.replace(hidden=avals.following(self.hidden, labels))
        (dtype, classes), rows = self.logits_type(), placed.rows
        if jax.export.is_symbolic_dim(rows.size):
            return placed
        if self.chunk_size is not None:
            return placed.replace(chunks=Chunks.of(rows, self.chunk_size))
        # Chunks need a float32 sum of the matrix's gradient, so they pay only when the logits are
        # larger than that sum and one chunk together. Sizes are in rows of logits on one device.
        mesh = avals.mesh_of(placed.hidden, self.matrix)
        shards = avals.shard_count(mesh, mesh.auto_axes)
        for axes in avals.spec_of(rows):
            shards *= avals.shard_count(mesh, axes)
        gradient_sum = self.matrix.shape[0] * rows.dtype.itemsize // dtype.itemsize
        chunk = max(gradient_sum, _CHUNK_BYTES // (classes * dtype.itemsize), 1)
        small = rows.size <= (gradient_sum + chunk) * shards
        return placed if small else placed.replace(chunks=Chunks.of(rows, chunk * shards))

    def measure(self, op: Measure) -> Statistics:
        return self._by_chunks(lambda chunk, _: Passed(chunk.bind(), {}), op, None, ()).statistics

    def gradients(self, op: Gradients) -> Named:
        def step(chunk: Measure, by_row: tuple[Statistics, Statistics]) -> Passed:
            return Passed((), Gradients(chunk, *by_row, _LOGITS).bind())

        by_row = op.statistics, op.cotangents
        return self._by_chunks(step, op.measure, by_row, op.moving).gradients

    def single_pass(self, op: SinglePass) -> Passed:
        def step(chunk: Measure, weights: Array) -> Passed:
            return SinglePass(op.total.replace(measure=chunk, weights=weights), _LOGITS).bind()

        return self._by_chunks(step, op.total.measure, op.total.weights, op.moving)

    def _by_chunks(
        self, step: Callable[..., Passed], op: Measure, by_row: object, moving: Sequence[str]
    ) -> Passed:
        """Runs `step(op, by_row)` on each chunk's logits, and takes their gradient to `moving`."""
        whole: dict = {"op": op, "by_row": by_row}

        def body(sums: Named, own: Named) -> tuple[Named, Passed]:
            chunk = records.replaced(whole, own)
            source: Projection = chunk["op"].source
            s, gradients = step(chunk["op"].replace(source=source._logits()), chunk["by_row"])
            terms = {name: source._cotangent(name, gradients["logits"]) for name in moving}
            rows = {name: terms.pop(name) for name in moving if name == "hidden"}
            return jax.tree.map(jnp.add, sums, terms) if sums else terms, Passed(s, rows)

        own = {f"op.loss.{name}": x for name, x in records.named(op.loss).items() if x.ndim > 1}
        own |= {"op.source.hidden": self.hidden, "op.label": op.label}
        own |= records.named({"by_row": by_row})
        shared = {name: getattr(self, name) for name in moving if name != "hidden"}
        summed = shared if self.chunks.number > 1 else {}
        start = {name: jnp.zeros_like(x, self.rows.dtype) for name, x in summed.items()}
        # Differentiating the statistics' formula must not keep every chunk's logits.
        loop = body if moving else jax.checkpoint(body)
        sums, (s, rows) = self.chunks.scan(loop, start, own, {"op.label": SKIP_ROW})
        return Passed(s, rows | {name: sums[name].astype(x.dtype) for name, x in shared.items()})

    def _logits(self) -> Logits:
        x = _product(self.hidden, self.matrix)
        return Logits(x if self.bias is None else (x + self.bias).astype(x.dtype), owned=True)

    def _cotangent(self, name: str, dlogits: Array) -> Array:
        axes, wide = tuple(range(dlogits.ndim - 1)), self.rows.dtype
        if name == "hidden":
            return (dlogits @ self.matrix.T).astype(self.hidden.dtype)
        if name == "bias":
            return dlogits.sum(axes, wide)
        x = _without_junk(self.hidden).astype(dlogits.dtype)
        dtype = wide if self.chunks.number > 1 else dlogits.dtype
        return jnp.tensordot(x, dlogits, (axes, axes), preferred_element_type=dtype)


def _without_junk(hidden: Array) -> Array:
    """For the matrix's derivative, which 0 * NaN from a masked row would spoil.

    Any other row that holds NaN spoils it through its logits.
    """
    return jnp.where(jnp.isfinite(hidden), hidden, 0)


@jax.custom_jvp
def _product(hidden: Array, matrix: Array) -> Array:
    return hidden @ matrix


@functools.partial(_product.defjvp, symbolic_zeros=True)
@standard_promotion
def _product_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    (hidden, matrix), (dhidden, dmatrix) = primals, tangents
    terms = [] if isinstance(dhidden, SymbolicZero) else [dhidden @ matrix]
    if not isinstance(dmatrix, SymbolicZero):
        terms.append(_without_junk(hidden) @ dmatrix)
    return _product(hidden, matrix), functools.reduce(jnp.add, terms)
