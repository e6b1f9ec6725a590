"""Calls the tensor-core kernels. cuda/head/forward.cuh and backward.cuh list their buffers."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, Record, Static
from jax_ops._core.layout import call_unsharded
from jax_ops._linear.devices import Gpu
from jax_ops._linear.job import Job

# A kernel takes a scalar in place of an array to mean that the array is absent. The driver has
# therefore broadcast any temperature to the rows.
_ABSENT: Any = np.float32(0)
_TILE_STATISTICS = (
    "max",
    "sum_exp_minus_one",
    "smoothing_gap_sum",
    "entropy_sum",
    "argmax",
    "max_logit",
)


class Kernels(Record):
    """The kernels, applied to one chunk. They skip the tiles of rows past `row_limit`."""

    job: Job  # Its hidden and matrix are bfloat16, with rows of a multiple of 16 bytes.
    row_limit: Array
    is_first_chunk: Array
    gpu: Static[Gpu]

    @property
    def columns(self) -> int:
        """The kernels read this many classes, which include any padding whose start is dynamic."""
        scoring, classes = self.job.forward_pass.scoring, self.job.head.classes
        return classes if scoring.first_class is not None else scoring.classes or classes

    def forward(
        self,
        statistics: tuple[str, ...],
        *,
        only_first_tile: bool = False,
        smoothing_mass: Array | None = None,
        uniform_smoothing: bool = False,
        extra_id: Array | None = None,
        estimated_max: Array | None = None,
        stores_tanh: bool = False,
        recompute: tuple[Array, Array] | None = None,
    ) -> Named:
        """Runs the forward matmul with the epilogue of cuda/head/forward.cuh.

        Args:
          statistics: the ones that are wanted, among `_TILE_STATISTICS`.
          smoothing_mass: label smoothing's mass for each class, which "smoothing_gap_sum" needs.
          uniform_smoothing: promises that every class but the padding has the same mass.
          extra_id: one class per row, besides its label, whose score is wanted.
          estimated_max: one value per row. It makes the kernel store 16 bits for each logit.
          recompute: an earlier "stored", and a mask of its rows. Only the blocks of rows that have
            one of those rows are computed again, in place.

        Returns:
          The statistics, each `[tiles of classes, rows]`, and with `smoothing_mass` each tile's
          total "mass". Also "label_score" and "extra_score" for each row, and "stored".
        """
        forward_pass, head, gpu = self.job.forward_pass, self.job.head, self.gpu
        columns = min(self.columns, gpu.tile_n) if only_first_tile else self.columns
        rows, float32 = len(head.hidden), np.dtype(np.float32)
        arrays: dict = {"hidden": head.hidden, "matrix": head.matrix, "label": forward_pass.label}
        arrays |= {
            "row_limit": self.row_limit,
            "extra_id": extra_id,
            "estimated_max": estimated_max,
        }
        arrays |= {"stored": None, "row_block_mask": None, "inverse_temperature": None}
        arrays |= forward_pass.scoring.operands(float32)
        arrays["padding_start"] = arrays.pop("classes", np.int32(columns))
        for name, x in ("bias", head.bias), ("smoothing_mass", smoothing_mass):
            padding = 0, -columns % gpu.tile_n
            arrays[name] = None if x is None else jnp.pad(x[:columns].astype(float32), padding)
        if recompute:
            blocks = jnp.pad(recompute[1], (0, -rows % gpu.row_block)).reshape(-1, gpu.row_block)
            arrays |= {"stored": recompute[0], "row_block_mask": blocks.any(1).astype(np.int32)}
            arrays["row_limit"] = jnp.where(blocks.any(), self.row_limit, 0)

        # The stored rows start on cache lines. The dtype is uint16, and not bfloat16, because
        # jax.debug_nans would otherwise trip over the rows that are never written.
        stored = () if estimated_max is None else (rows, _round_up(head.classes, 64))
        results: dict = {"label_score": ((rows,), float32), "stored": (stored, np.uint16)}
        results["extra_score"] = () if extra_id is None else (rows,), float32
        for name in _TILE_STATISTICS:
            shape = (-(-columns // gpu.tile_n), rows) if name in statistics else ()
            results[name] = shape, np.int32 if name == "argmax" else float32
        out = call_unsharded(
            "head_forward",
            {name: _ABSENT if x is None else x for name, x in arrays.items()},
            results,
            ("stored", "stored") if recompute else None,
            columns=columns,
            softcap=forward_pass.scoring.softcap,
            stores_tanh=stores_tanh,
            uniform_smoothing=uniform_smoothing,
            transposed=head.transposed,
        )
        if smoothing_mass is not None:
            tile_mass = arrays["smoothing_mass"].reshape(-1, gpu.tile_n).sum(1, keepdims=True)
            out["mass"] = jnp.broadcast_to(tile_mass, out["max"].shape)
        return {name: x for name, x in out.items() if x.ndim}

    def rewrite(self, target: str, stored: Array, operands: Named, **attributes: float) -> Array:
        """Runs one of the in-place kernels of cuda/ops/head_dlogits.sm_90a.cu."""
        operands = operands | {"stored": stored, "row_limit": self.row_limit}
        results, in_place = {"stored": (stored.shape, stored.dtype)}, ("stored", "stored")
        return call_unsharded(target, operands, results, in_place, **attributes)["stored"]

    def hidden_gradient(self, dlogits: Array) -> Array:
        """Returns `dlogits @ matrix.T` in float32. Rows from `row_limit` on are undefined."""
        head, (rows, features) = self.job.head, self.job.head.hidden.shape
        # With fewer than three waves of tiles, masked rows would leave much of the GPU idle.
        k_splits = self._k_splits(rows, self.columns, min_waves=3)
        shape = k_splits, _round_up(rows, self.gpu.tile_n), features
        operands = {"unscaled_dlogits": dlogits, "matrix": head.matrix}
        partials = self._backward("head_hidden_gradient", operands, (shape, np.float32), k_splits)
        return partials[:, :rows].sum(0)

    def matrix_gradient(
        self,
        dlogits: Array,
        hidden: Array,
        scale: Array,
        outer: tuple[Array, Array] | None,
        running_sum: Array | None,
    ) -> Array:
        """Returns `running_sum + scale * hidden.T @ dlogits + jnp.outer(*outer)`.

        The result has the matrix's layout. The first chunk does not read `running_sum`.
        """
        head, features, target = self.job.head, hidden.shape[1], "head_matrix_gradient"
        operands: dict = {"unscaled_dlogits": dlogits, "hidden": hidden, "scale": scale}
        operands |= dict.fromkeys(
            ("per_feature", "per_class", "running_sum", "accumulate"), _ABSENT
        )
        is_small = self._cluster_tiles(head.classes) < 2 * self._clusters
        if is_small and (k_splits := self._k_splits(head.classes, len(hidden), min_waves=1)) > 1:
            # The matrix has too few tiles to fill the GPU, so the sum over the rows is split.
            shape = features, k_splits * _round_up(head.classes, self.gpu.tile_n)
            result: tuple = shape[::-1] if head.transposed else shape, np.float32
            partials = self._backward(target, operands, result, k_splits)
            partials = (partials.T if head.transposed else partials).reshape(features, k_splits, -1)
            out = partials.sum(1)[:, : head.classes] + (0 if outer is None else jnp.outer(*outer))
            out = out.T if head.transposed else out
            return (
                out if running_sum is None else out + jnp.where(self.is_first_chunk, 0, running_sum)
            )

        if outer:
            operands["per_feature"], operands["per_class"] = outer
        if running_sum is None:
            dtype = jnp.bfloat16 if self.job.wrt["matrix"] == jnp.bfloat16 else np.float32
            return self._backward(target, operands, (head.matrix.shape, dtype))
        operands |= {"running_sum": running_sum, "accumulate": jnp.int32(~self.is_first_chunk)}
        result = head.matrix.shape, np.float32
        return self._backward(target, operands, result, in_place=("running_sum", "out"))

    def _backward(
        self,
        target: str,
        operands: Named,
        result: tuple,
        k_splits: int = 1,
        in_place: tuple[str, str] | None = None,
    ) -> Array:
        return call_unsharded(
            target,
            operands | {"row_limit": self.row_limit},
            {"out": result},
            in_place,
            columns=self.columns,
            transposed=self.job.head.transposed,
            k_splits=k_splits,
            # Along M, the blocks of a cluster share the larger operand. A cluster lies that way
            # unless one of its blocks would then have no tile.
            cluster_along_m=self._feature_tiles % self.gpu.cluster_size == 0,
        )["out"]

    @property
    def _clusters(self) -> int:
        return self.gpu.multiprocessors // self.gpu.cluster_size

    @property
    def _feature_tiles(self) -> int:
        """Both backward matmuls have this many tiles along the GEMM's M."""
        return -(-self.job.head.hidden.shape[1] // self.gpu.tile_m)

    def _cluster_tiles(self, n: int) -> int:
        """Returns how many cluster tiles a backward matmul has, whose size along N is `n`."""
        size, tiles_m = self.gpu.cluster_size, self._feature_tiles
        tiles_n = -(-n // self.gpu.tile_n)
        return tiles_m * -(-tiles_n // size) if tiles_m % size else tiles_m // size * tiles_n

    def _k_splits(self, n: int, k: int, min_waves: int) -> int:
        """Returns the smallest split-K factor with which a backward matmul nearly fills the GPU.

        `n` and `k` are the GEMM's sizes. Each split writes a float32 partial result, so a split
        must be long enough to outweigh that, and a few idle multiprocessors cost less than another
        split.
        """

        def utilization(splits: int) -> float:
            waves = self._cluster_tiles(n) * splits / self._clusters
            return waves / max(math.ceil(waves), min_waves)

        choices = range(1, min(max(k // 1024, 1), 16) + 1)
        return next((s for s in choices if utilization(s) > 0.93), max(choices, key=utilization))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
