"""The two backward matmuls, which read the 16-bit values that the forward matmul stored."""

import math
from abc import ABC, abstractmethod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_ops._core import Named, Record
from jax_ops._core.layout import call_unsharded
from jax_ops._linear.routes.tensor_cores.kernels import ABSENT, Kernels, round_up


class BackwardMatmuls(Record, ABC):
    """In both methods, `dlogits` is in the head's compute_dtype, viewed as uint16."""

    kernels: Kernels

    @abstractmethod
    def hidden_gradient(self, dlogits: Array) -> Array:
        """Returns `dlogits @ matrix.T` in float32. Rows from `row_limit` on are undefined."""

    @abstractmethod
    def matrix_gradient(
        self,
        dlogits: Array,
        hidden: Array,
        scale: Array,
        outer: tuple[Array, Array] | None,
        running_sum: Array | None,
    ) -> Array:
        """Returns `running_sum + scale * hidden.T @ dlogits + jnp.outer(*outer)`.

        `hidden` is in float32, and is yet to be rounded. The result has the matrix's layout. The
        first chunk does not read `running_sum`.
        """

    def _finished(
        self, gradient: Array, outer: tuple[Array, Array] | None, running_sum: Array | None
    ) -> Array:
        """Adds the last two terms of `matrix_gradient` in jax.numpy."""
        job = self.kernels.job
        if outer:
            gradient += jnp.outer(*outer).T if job.head.transposed else jnp.outer(*outer)
        if running_sum is None:
            return gradient.astype(self._result_dtype)
        return gradient + jnp.where(self.kernels.is_first_chunk, 0, running_sum)

    @property
    def _result_dtype(self) -> np.dtype:
        dtype = self.kernels.job.wrt["matrix"]
        return dtype if dtype.itemsize == 2 else np.dtype(np.float32)


class XlaMatmuls(BackwardMatmuls):
    """These serve only a chunk for which `can_take` is true."""

    def can_take(self, row_scale: Array) -> Array:
        """Every row must be written, and the scale must keep a bfloat16 hidden in range."""
        scale = abs(row_scale).max()
        return (self.kernels.row_limit == len(row_scale)) & (scale > 2.0**-40) & (scale < 2.0**40)

    def hidden_gradient(self, dlogits: Array) -> Array:
        head = self.kernels.job.head
        return self._dot(self._as_floats(dlogits), head.matrix, (1, head.class_axis))

    def matrix_gradient(
        self,
        dlogits: Array,
        hidden: Array,
        scale: Array,
        outer: tuple[Array, Array] | None,
        running_sum: Array | None,
    ) -> Array:
        head = self.kernels.job.head
        # With the scale in hidden, XLA's matmul writes the result itself. float16 lacks the range.
        is_float16 = head.compute_dtype == np.float16
        hidden = (hidden if is_float16 else scale * hidden).astype(head.compute_dtype)
        a, b = (hidden, self._as_floats(dlogits))[:: -1 if head.transposed else 1]
        is_final = not (is_float16 or outer or running_sum is not None)
        dtype = jnp.promote_types(self._result_dtype, hidden.dtype) if is_final else np.float32
        gradient = self._dot(a, b, (0, 0), dtype)
        return self._finished(scale * gradient if is_float16 else gradient, outer, running_sum)

    def _as_floats(self, dlogits: Array) -> Array:
        return lax.bitcast_convert_type(dlogits, self.kernels.job.head.compute_dtype)

    @staticmethod
    def _dot(a: Array, b: Array, axes: tuple[int, int], dtype: DTypeLike = np.float32) -> Array:
        return jnp.tensordot(a, b, axes, precision="default", preferred_element_type=dtype)


class KernelMatmuls(BackwardMatmuls):
    """These skip the tiles of rows past `row_limit`. cuda/head/backward.cuh lists their buffers."""

    def hidden_gradient(self, dlogits: Array) -> Array:
        head, (rows, features) = self.kernels.job.head, self.kernels.job.head.hidden.shape
        # With few waves of tiles, masked rows would leave much of the GPU idle. A split costs as
        # much as about 1000 more classes, so a large vocabulary can afford more of them.
        min_waves = 5 if self.kernels.columns >= 2**17 else 3
        k_splits = self._k_splits(features, rows, self.kernels.columns, min_waves)
        shape = k_splits, round_up(rows, self.kernels.gpu.tile_n), features
        operands = {"unscaled_dlogits": dlogits, "matrix": head.matrix}
        partials = self._call("hidden", operands, (shape, np.float32), k_splits)
        return partials[:, :rows].sum(0)

    def matrix_gradient(
        self,
        dlogits: Array,
        hidden: Array,
        scale: Array,
        outer: tuple[Array, Array] | None,
        running_sum: Array | None,
    ) -> Array:
        head, (rows, features) = self.kernels.job.head, hidden.shape
        operands: dict = {"unscaled_dlogits": dlogits, "scale": scale}
        operands["hidden"] = hidden.astype(head.compute_dtype)
        operands |= dict.fromkeys(("per_feature", "per_class", "running_sum", "accumulate"), ABSENT)
        is_small = self._cluster_tiles(features, head.classes) < 2 * self._clusters
        if is_small and (k_splits := self._k_splits(features, head.classes, rows, min_waves=1)) > 1:
            # The matrix has too few tiles to fill the GPU, so the sum over the rows is split.
            shape = features, k_splits * round_up(head.classes, self.kernels.gpu.tile_n)
            result: tuple = shape[::-1] if head.transposed else shape, np.float32
            partials = self._call("matrix", operands, result, k_splits)
            partials = (partials.T if head.transposed else partials).reshape(features, k_splits, -1)
            out = partials.sum(1)[:, : head.classes]
            return self._finished(out.T if head.transposed else out, outer, running_sum)

        if outer:
            operands["per_feature"], operands["per_class"] = outer
        if running_sum is None:
            result = head.gradient_shape("matrix"), self._result_dtype
            return self._call("matrix", operands, result)
        accumulate = jnp.int32(~self.kernels.is_first_chunk)
        operands |= {"running_sum": running_sum, "accumulate": accumulate}
        result = running_sum.shape, np.float32
        return self._call("matrix", operands, result, in_place=("running_sum", "out"))

    def _call(
        self,
        name: str,
        operands: Named,
        result: tuple,
        k_splits: int = 1,
        in_place: tuple[str, str] | None = None,
    ) -> Array:
        """Computes the gradient of the array `name`."""
        kernels, gpu = self.kernels, self.kernels.gpu
        return call_unsharded(
            f"head_{name}_gradient_{gpu.route}",
            operands | {"row_limit": kernels.row_limit},
            {"out": result},
            in_place,
            columns=kernels.columns,
            transposed=kernels.job.head.transposed,
            k_splits=k_splits,
        )["out"]

    @property
    def _clusters(self) -> int:
        return self.kernels.gpu.multiprocessors // self.kernels.gpu.cluster_size

    def _cluster_tiles(self, m: int, n: int) -> int:
        """Counts the tiles that cuda/gemm/schedule.cuh shares out. m and n are the GEMM's sizes."""
        gpu = self.kernels.gpu
        size, tiles_m, tiles_n = gpu.cluster_size, -(-m // gpu.tile_m), -(-n // gpu.tile_n)
        return tiles_m * -(-tiles_n // size) if tiles_m % size else tiles_m // size * tiles_n

    def _k_splits(self, m: int, n: int, k: int, min_waves: int) -> int:
        """Returns the smallest split-K factor with which a backward matmul nearly fills the GPU.

        Each split writes a float32 partial result, so a split
        must be long enough to outweigh that, and a few idle multiprocessors cost less than another
        split.
        """

        def utilization(splits: int) -> float:
            waves = self._cluster_tiles(m, n) * splits / self._clusters
            return waves / max(math.ceil(waves), min_waves)

        choices = range(1, min(max(k // 1024, 1), 16) + 1)
        return next((s for s in choices if utilization(s) > 0.93), max(choices, key=utilization))
