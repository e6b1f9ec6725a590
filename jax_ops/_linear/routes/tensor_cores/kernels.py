"""Calls the forward matmuls, and the kernels that rewrite what they stored.

cuda/head/forward.cuh and cuda/ops/head_dlogits.sm_80.cu list their buffers.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, Record, Static, backend
from jax_ops._core.layout import call_unsharded
from jax_ops._linear.devices import Gpu
from jax_ops._linear.job import Job

# A kernel takes a scalar in place of an array to mean that the array is absent. The driver has
# therefore broadcast any temperature to the rows.
ABSENT: Any = np.float32(0)


class Kernels(Record):
    """The kernels, applied to one chunk. They skip the tiles of rows past `row_limit`."""

    job: Job  # Its hidden and matrix have a 16-bit type, and rows of a multiple of 16 bytes.
    row_limit: Array
    is_first_chunk: Array
    gpu: Static[Gpu]

    @property
    def columns(self) -> int:
        """The kernels read this many classes."""
        scoring, classes = self.job.forward_pass.scoring, self.job.head.classes
        return classes if reads_padding(self.job, self.gpu) else scoring.classes or classes

    @property
    def stored_columns(self) -> int:
        """The stored rows start on cache lines, unless XLA's matmuls may have to read them."""
        return round_up(self.job.head.classes, 64 if self.gpu.has_tma else 1)

    def forward(
        self,
        statistics: tuple[str, ...],
        *,
        stores: bool = False,
        only_first_tile: bool = False,
        smoothing_mass: Array | None = None,
        uniform_smoothing: bool = False,
        extra_ids: Array | None = None,
        estimated_max: Array | None = None,
        recompute: tuple[Array, Array] | None = None,
    ) -> Named:
        """Runs the forward matmul with the softmax's epilogue.

        Args:
          statistics: the names of the ones that are wanted.
          stores: makes the kernel store 16 bits for each logit. They are exponentials if there is
            an `estimated_max` for each row, and gaps otherwise.
          smoothing_mass: label smoothing's mass for each class, which "smoothing_gap_sum" needs.
          uniform_smoothing: promises that every class but the padding has the same mass.
          extra_ids: `[rows, ids]` classes, besides the labels, whose scores are wanted.
          recompute: an earlier "stored", and a mask of its rows. Only the blocks of rows that have
            one of those rows are computed again, in place.

        Returns:
          The statistics, each `[tiles of classes, rows]`, and with `smoothing_mass` each tile's
          total "mass". Also "label_score", "extra_scores" and "stored".
        """
        gpu, rows = self.gpu, len(self.job.head.hidden)
        columns = min(self.columns, gpu.tile_n) if only_first_tile else self.columns
        arrays = {"estimated_max": estimated_max, "extra_ids": extra_ids}
        arrays["smoothing_mass"] = masses = self._per_class(smoothing_mass, columns)
        results = self._result_types(statistics, ("stored",) * stores, columns)
        if extra_ids is not None:
            results["extra_scores"] = extra_ids.shape, np.float32
            if extra_ids.shape[1] > 1:
                arrays |= self._sorted(extra_ids)
        if recompute:
            blocks = jnp.pad(recompute[1], (0, -rows % gpu.row_block)).reshape(-1, gpu.row_block)
            arrays |= {"stored": recompute[0], "row_block_mask": blocks.any(1).astype(np.int32)}
            arrays["row_limit"] = jnp.where(blocks.any(), self.row_limit, 0)
        out = self._matmul("forward", arrays, results, columns, uniform_smoothing=uniform_smoothing)
        if masses is not None:
            tile_mass = masses.reshape(-1, gpu.warp_n).sum(1, keepdims=True)
            out["mass"] = jnp.broadcast_to(tile_mass, out["max"].shape)
        return out

    def distillation(self, statistics: tuple[str, ...], stores: bool, **attributes: bool) -> Named:
        """Runs both models' forward matmuls with the epilogue of cuda/head/divergence.cuh."""
        gpu, stored = self.gpu, ("stored", "stored_log_ratio") * stores
        results = self._result_types(statistics, stored, self.columns)
        results["scratch"] = (gpu.multiprocessors, gpu.tile_m * gpu.tile_n), np.float32
        out = self._matmul("distillation", {}, results, self.columns, **attributes)
        return {name: x for name, x in out.items() if name != "scratch"}

    def rewrite(self, name: str, stored: Array, operands: Named, **attributes: int) -> Array:
        """Runs an in-place kernel on all the rows that the forward matmul has written."""
        written_rows = round_up(self.row_limit, self.gpu.row_block)
        return call_unsharded(
            f"head_dlogits_{name}",
            operands | {"stored": stored, "row_limit": written_rows},
            {"stored": (stored.shape, stored.dtype)},
            ("stored", "stored"),
            is_float16=self.job.head.compute_dtype == np.float16,
            tile_width=self.gpu.warp_n,
            **attributes,
        )["stored"]

    def _matmul(
        self, name: str, arrays: dict, results: dict, columns: int, **attributes: Any
    ) -> Named:
        """Adds the job's own operands and attributes. Any buffer that is not given is absent."""
        target, scoring = f"head_{name}_{self.gpu.route}", self.job.forward_pass.scoring
        given: dict = {"label": self.job.forward_pass.label, "row_limit": self.row_limit}
        given |= scoring.operands(np.dtype(np.float32))
        given["padding_start"] = given.pop("classes", np.int32(columns))
        for model, head in self.job.heads.items():
            prefix = "" if model == "source" else "teacher_"
            given |= {f"{prefix}hidden": head.hidden, f"{prefix}matrix": head.matrix}
            given[f"{prefix}bias"] = self._per_class(head.bias, columns)
            attributes[f"{prefix}transposed"] = head.transposed
            attributes[f"{prefix}softcap"] = getattr(scoring, f"{prefix}softcap")
        given = {name: x for name, x in (given | arrays).items() if x is not None}
        signature = backend.SIGNATURES[target]
        out = call_unsharded(
            target,
            dict.fromkeys(signature.operands, ABSENT) | given,
            dict.fromkeys(signature.results, ((), np.float32)) | results,
            ("stored", "stored") if "stored" in given else None,
            columns=columns,
            **attributes,
        )
        return {name: out[name] for name in results}

    def _result_types(
        self, statistics: tuple[str, ...], stored: tuple[str, ...], columns: int
    ) -> dict:
        rows, tiles = len(self.job.head.hidden), -(-columns // self.gpu.warp_n)
        types: dict = {"label_score": ((rows,), np.float32)}
        for name in statistics:
            types[name] = (tiles, rows), np.int32 if name == "argmax" else np.float32
        # The dtype is uint16, and not a float, because jax.debug_nans would otherwise trip over the
        # rows that are never written.
        return types | dict.fromkeys(stored, ((rows, self.stored_columns), np.uint16))

    def _per_class(self, x: Array | None, columns: int) -> Array | None:
        padding = 0, -columns % self.gpu.warp_n
        return None if x is None else jnp.pad(x[:columns].astype(np.float32), padding)

    def _sorted(self, ids: Array) -> Named:
        """Returns each row's ids sorted, the sort's order, and where each tile's ids start."""
        (rows, count), tiles = ids.shape, -(-self.columns // self.gpu.warp_n)
        positions = lax.broadcasted_iota(np.int32, ids.shape, 1)
        ids, order = lax.sort((ids, positions), is_stable=False)
        # A negative id becomes an index past the end, which the scatter drops.
        tile = jnp.where(ids >= 0, ids // self.gpu.warp_n, tiles)
        first = jnp.full((tiles, rows), count, np.int32)
        first = first.at[tile, jnp.arange(rows)[:, None]].min(positions, mode="drop")
        return {"extra_ids": ids, "extra_id_order": order, "first_extra_ids": first}


def reads_padding(job: Job, gpu: Gpu) -> bool:
    """Returns whether the matmuls read the padding classes.

    With TMA they stop where the padding starts, unless that differs between devices.
    """
    return job.forward_pass.scoring.first_class is not None or not gpu.has_tma


def round_up(size: Any, multiple: int) -> Any:
    return -(-size // multiple) * multiple
