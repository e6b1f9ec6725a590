"""The three products of a head on Hopper's tensor cores, for the first `count` rows of a job."""

import os
import re
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, Record, backend
from jax_ops._core.layout import call_whole
from jax_ops._linear.job import Job

TILE = 256  # Rows or classes.
_PAIRS = 66  # Of blocks, on an H100 or H200.
_NO_FLOATS, _NO_INTEGERS = np.float32(0), np.int32(0)


def platform() -> str | None:
    """The platform for which these targets are built and enabled, if any."""
    enabled = os.environ.get("JAX_OPS_TENSOR_CORES") != "0"
    return "cuda" if enabled and "head_exponentials" in backend.SIGNATURES else None


def is_target(device_kind: str | None) -> bool:
    """Whether devices of this kind are Hopper GPUs. None stands for all of this host's devices."""
    local = [device for device in jax.local_devices() if device_kind in (None, device.device_kind)]
    if local:
        return all(getattr(device, "compute_capability", None) == "9.0" for device in local)
    # Of a device that is not here, such as an H100, H20 or GH200, only the name is known.
    return bool(re.match(r"NVIDIA G?H\d{2,3}\b", str(device_kind)))


def stride_for(classes: int) -> int:
    """The width of stored exponentials, whose rows start on cache lines."""
    return -(-classes // 64) * 64


class Products(Record):
    job: Job  # Its hidden and matrix are bfloat16, with rows of a multiple of 16 bytes.
    count: Array

    @property
    def columns(self) -> int:
        """Those that the kernels read. Padding that only the device knows of is among them."""
        scoring, classes = self.job.forward_pass.scoring, self.job.head.logits_type()[1]
        return classes if scoring.first is not None else scoring.classes or classes

    def by_tiles(self, by_class: Array, columns: int) -> Array:
        return jnp.pad(by_class[:columns].astype(np.float32), (0, -columns % TILE))

    def exponentials(
        self,
        statistics: tuple[str, ...],
        *,
        columns: int | None = None,
        smoothing_mass: Array | None = None,
        same_off: bool = False,
        reference: Array | None = None,
        stores_tanh: bool = False,
        again: tuple[Array, Array] | None = None,
        second: Array | None = None,
    ) -> Named:
        """`own`, the `statistics` of each tile of classes, and with a `reference`, `stored`.

        `again` has an earlier `stored`, and which of its rows to overwrite. `same_off` promises one
        value for every class but the padding. With a `second` class for each row, the result of
        that name has its score.
        """
        forward_pass, head, columns = self.job.forward_pass, self.job.head, columns or self.columns
        rows, float32 = len(head.hidden), np.dtype(np.float32)
        # A scalar in place of the rows' inverse temperatures stands for 1.
        operands: dict = {"inverse_temperature": _NO_FLOATS, "classes": np.int32(columns)}
        operands |= forward_pass.scoring.operands(float32)
        operands |= {"hidden": head.hidden, "matrix": head.matrix, "label": forward_pass.label}
        for name, x in ("bias", head.bias), ("smoothing_mass", smoothing_mass):
            operands[name] = _NO_FLOATS if x is None else self.by_tiles(x, columns)
        operands["reference"] = _NO_FLOATS if reference is None else reference
        operands |= {"count": self.count, "wanted": _NO_INTEGERS, "stored": _NO_INTEGERS}
        operands["second"] = _NO_INTEGERS if second is None else second
        if again:
            wanted = jnp.pad(again[1], (0, -rows % TILE)).reshape(-1, TILE).any(1)
            operands |= {"stored": again[0], "wanted": wanted.astype(np.int32)}
            operands["count"] = jnp.where(wanted.any(), self.count, 0)

        stored = () if reference is None else (rows, stride_for(head.logits_type()[1]))
        results: dict = {"own": ((rows,), float32), "stored": (stored, np.uint16)}
        results["second"] = () if second is None else (rows,), float32
        for name in "max", "sum_exp_minus_one", "weighted_gap", "spread", "argmax", "max_logit":
            shape = (-(-columns // TILE), rows) if name in statistics else ()
            results[name] = shape, np.int32 if name == "argmax" else float32
        return call_whole(
            "head_exponentials",
            operands,
            results,
            ("stored", "stored") if again else None,
            columns=columns,
            softcap=forward_pass.scoring.softcap,
            stores_tanh=stores_tanh,
            same_off=same_off,
            row_for_each_class=head.transposed,
        )

    def slopes_from_tanh(self, stored: Array, by_row: Named, smoothing_mass: Array) -> Array:
        smoothing_mass, forward_pass = (
            jnp.pad(smoothing_mass, (0, stored.shape[1] - len(smoothing_mass))),
            self.job.forward_pass,
        )
        operands = by_row | {"label": forward_pass.label, "smoothing_mass": smoothing_mass}
        return self._rewritten(
            "head_slopes", stored, operands, softcap=forward_pass.scoring.softcap
        )

    def tilted(self, stored: Array, by_row: Named) -> Array:
        return self._rewritten("head_tilted", stored, by_row)

    def _rewritten(self, target: str, stored: Array, operands: Named, **attributes: float) -> Array:
        operands, results = (
            operands | {"stored": stored, "count": self.count},
            {"stored": (stored.shape, stored.dtype)},
        )
        return call_whole(target, operands, results, ("stored",) * 2, **attributes)["stored"]

    def times_matrix(self, dlogits: Array) -> Array:
        """`[rows, H]`, in float32."""
        head, (rows, features) = self.job.head, self.job.head.hidden.shape
        # With fewer than three rounds, masked rows would leave much of the GPU idle.
        shape = (
            _splits(_pair_tiles(features, rows), self.columns, 3),
            -(-rows // TILE) * TILE,
            features,
        )
        operands = {"dlogits": dlogits, "matrix": head.matrix, "count": self.count}
        results = {"parts": (shape, np.float32)}
        return self._call("head_hidden_gradient", operands, results)["parts"][:, :rows].sum(0)

    def times_hidden(
        self,
        dlogits: Array,
        hidden: Array,
        scale: Array,
        outer: tuple[Array, Array] | None,
        so_far: Array | None,
    ) -> Array:
        """`so_far + scale * hidden.T @ dlogits + jnp.outer(*outer)`, in the matrix's layout.

        The first chunk does not read `so_far`.
        """
        head, classes = self.job.head, self.job.head.logits_type()[1]
        narrow = so_far is None and dict(self.job.dtypes)["matrix"] == jnp.bfloat16
        operands: dict = {"dlogits": dlogits, "hidden": hidden, "count": self.count, "scale": scale}
        operands |= dict.fromkeys(("by_feature", "by_class", "sum"), _NO_FLOATS)
        operands["adds"], tiles = _NO_INTEGERS, _pair_tiles(hidden.shape[1], classes)
        follows = cast(Array, self.job.follows_another)
        if tiles < 2 * _PAIRS and (splits := _splits(tiles, len(hidden), 1)) > 1:
            out = self._in_parts(operands, splits) + (0 if outer is None else jnp.outer(*outer))
            out = out.T if head.transposed else out
            return out if so_far is None else out + jnp.where(follows, so_far, 0)

        if outer:
            operands["by_feature"], operands["by_class"] = outer
        if so_far is not None:
            operands |= {"sum": so_far, "adds": jnp.int32(follows)}
        results = {"out": (head.matrix.shape, jnp.bfloat16 if narrow else np.float32)}
        in_place = None if so_far is None else ("sum", "out")
        return self._call("head_matrix_gradient", operands, results, in_place, splits=1)["out"]

    def _in_parts(self, operands: Named, splits: int) -> Array:
        """The `[H, K]` product, for a matrix that has too few tiles to fill the GPU."""
        head, features = self.job.head, operands["hidden"].shape[1]
        classes = head.logits_type()[1]
        shape = features, splits * -(-classes // TILE) * TILE
        results = {"out": (shape[::-1] if head.transposed else shape, np.float32)}
        parts = self._call("head_matrix_gradient", operands, results, splits=splits)["out"]
        parts = parts.T if head.transposed else parts
        return parts.reshape(features, splits, -1).sum(1)[:, :classes]

    def _call(
        self,
        target: str,
        operands: Named,
        results: dict,
        in_place: tuple[str, str] | None = None,
        **attributes: int,
    ) -> Named:
        attributes |= {"columns": self.columns, "row_for_each_class": self.job.head.transposed}
        return call_whole(target, operands, results, in_place, **attributes)


def _pair_tiles(features: int, others: int) -> int:
    """Of a backward product. See `pairs_along` in head_gradients.sm_90a.cu."""
    down, across = -(-features // (TILE // 2)), -(-others // TILE)
    return down * -(-across // 2) if down % 2 else down // 2 * across


def _splits(tiles: int, depth: int, least_rounds: int) -> int:
    """Into how many parts to cut a product's sum, so that its few tiles fill the GPU."""

    def busy_share(splits: int) -> float:
        return tiles * splits / _PAIRS / max(-(-tiles * splits // _PAIRS), least_rounds)

    choices = range(1, min(max(depth // 1024, 1), 16) + 1)
    return next((n for n in choices if busy_share(n) > 0.93), max(choices, key=busy_share))
