"""The part of planning that chooses how many rows each route takes at a time.

Smaller chunks hold fewer logits, but every chunk reads the whole matrix, and reads and writes a
float32 running sum of the matrix's gradient. The functions take an abstract job, whose arrays are
only shapes and dtypes.
"""

import math
from typing import NamedTuple

import numpy as np

from jax_ops._linear.devices import Gpu
from jax_ops._linear.job import Job

# Logits smaller than this are not worth the time that a running sum across chunks costs.
_CHUNK_BYTES = 2**30
# A device holds the logits of all its rows at once, up to this size, where that saves time.
_ALL_ROWS_BYTES = 2**32
# A smaller chunk is not worth a loop iteration. On a GPU, each iteration waits for the host.
MIN_CHUNK_BYTES = {"cpu": 2**20, "cuda": 2**27}
# With fewer rows, a matmul is limited by reading the matrix.
MIN_MATMUL_ROWS = {"cpu": 64, "cuda": 512}
# With fewer rows, a matmul is limited by reading and writing the running sum.
MIN_ACCUMULATING_ROWS = {"cpu": 64, "cuda": 2048}
# With this many rows, that sum costs the tensor-core kernels less than 2% of their time.
_FULL_SPEED_ROWS = 8192
# The masked rows of the last chunk still cost their matmuls, so XLA's routes aim at this many
# chunks.
_CHUNKS = 8
# Up to this many features, a GPU takes as long to copy float32 logits into chunks and back as the
# matmuls take that skipping masked rows could save.
_MAX_NARROW_FEATURES = 512


class Chunks(NamedTuple):
    rows: int
    # If this is set, the forward and the backward job both compute the forward matmul of all rows,
    # in chunks of this size and with the very same operations. XLA's common subexpression
    # elimination then keeps one of the two. A residual would save the matmul too, but a `scan`
    # would keep one residual for each of its steps.
    shared_forward_rows: int | None = None
    # If this is set, the loop keeps dlogits, and the matrix's gradient is one matmul after it.
    defers_matrix_gradient: bool = False


def for_tensor_cores(job: Job, gpu: Gpu) -> Chunks:
    """This route stores 2 bytes per logit and model, and only if a gradient follows."""
    head, rows, row_bytes = job.head, job.head.rows.size, 2 * job.head.classes
    # A teacher's matmul is so costly to repeat that its bytes do not count against sharing it. In
    # float16 even a reduced loss takes two passes, so it may hold twice as much, which a Hopper GPU
    # has room for.
    holds_more = head.compute_dtype == np.float16 and gpu.route == "hopper"
    if job.is_one_of_two_passes and _fits_at_once(job, head.classes if holds_more else row_bytes):
        return Chunks(rows, shared_forward_rows=rows)
    if head.chunk_size is not None:
        return Chunks(_balanced(rows, head.chunk_size, gpu.row_block))
    budget, row_bytes = _CHUNK_BYTES, row_bytes * len(job.heads)
    if head.is_transducer:
        budget = min(budget, max(rows * row_bytes // _CHUNKS, MIN_CHUNK_BYTES["cuda"]))
    if "matrix" in job.wrt:
        budget = max(budget, sum_bytes(job))
        if rows * row_bytes <= sum_bytes(job) + budget:
            return Chunks(rows)
        if len(job.heads) == 1 and _fits_at_once(job, row_bytes):
            return Chunks(rows)
        # Chunks of half the rows keep distillation within half the memory of plain JAX.
        wanted_rows = min(_FULL_SPEED_ROWS, -(-rows // (2 * gpu.row_block)) * gpu.row_block)
        if not head.is_transducer and not head.frozen_features:
            budget = max(budget, min(wanted_rows * row_bytes, _ALL_ROWS_BYTES))
    elif not job.wrt:
        # The tiles' statistics and their merging take less than this.
        row_bytes = row_bytes * 32 // gpu.warp_n
    blocks = max(budget // max(row_bytes, 1) // gpu.row_block, 1)
    return Chunks(_balanced(rows, blocks * gpu.row_block, gpu.row_block))


def for_xla(job: Job, platform: str) -> Chunks:
    row_bytes = bytes_per_row(job, with_dlogits=False)
    shares_forward = job.is_one_of_two_passes and _fits_at_once(job, row_bytes)
    if shares_forward and platform == "cuda" and _copies_outweigh_matmuls(job):
        return Chunks(job.head.rows.size, shared_forward_rows=job.head.rows.size)
    rows = _xla_rows(job, platform)
    shared_rows = _xla_rows(job.replace(gradient_dtypes=()), platform) if shares_forward else None
    return Chunks(rows, shared_rows, rows < job.head.rows.size and _dlogits_are_small(job))


def _xla_rows(job: Job, platform: str) -> int:
    head, rows = job.head, job.head.rows.size
    if head.chunk_size is not None:
        return _balanced(rows, head.chunk_size, 8)
    if _dlogits_are_small(job) and head.dlogits_dtype == head.logits_dtype:
        return rows
    row_bytes = bytes_per_row(job, with_dlogits=bool(job.wrt))
    # With no running sum to carry from chunk to chunk, small chunks cost little.
    budget, minimum = _CHUNK_BYTES // 2, MIN_MATMUL_ROWS[platform]
    accumulates = "matrix" in job.wrt and not _dlogits_are_small(job)
    # cuBLAS's float32 matmuls need as many rows as a running sum does, and so twice the memory.
    is_float32 = platform == "cuda" and head.compute_dtype == np.float32
    if accumulates or is_float32:
        budget = max(
            _CHUNK_BYTES * max(len(job.heads), 1 + is_float32), sum_bytes(job) * accumulates
        )
        # From 4 rows per feature on, a third of the rows and the running sum together take less
        # than half the memory that all rows would.
        third = rows if accumulates and rows < 4 * head.hidden.shape[-1] else -(-rows // 24) * 8
        minimum = max(minimum, min(MIN_ACCUMULATING_ROWS[platform], third))
    minimum = max(MIN_CHUNK_BYTES[platform] // row_bytes, minimum)
    multiple = 64 if rows >= 512 * _CHUNKS else 8
    preferred = -(-rows // (_CHUNKS * multiple)) * multiple
    return _balanced(rows, max(min(max(preferred, minimum), budget // row_bytes), 1), multiple)


def for_partitioner(job: Job, devices: int) -> Chunks:
    """The size counts the rows of all the devices together."""
    head, rows, row_bytes = job.head, job.head.rows.size, bytes_per_row(job, with_dlogits=True)
    if head.chunk_size is not None:
        return Chunks(min(head.chunk_size, rows))
    sum_rows = sum_bytes(job) // row_bytes
    chunk = max(sum_rows, _CHUNK_BYTES // row_bytes, 1)
    # On one device chunks cost no collectives, and a vmap around the job may multiply its memory.
    if devices == 1 and rows >= max(4 * head.hidden.shape[-1], 2**27 // row_bytes):
        return Chunks(min(chunk, -(-rows // _CHUNKS)))
    # Chunks save memory only if all the logits are larger than one chunk and the running sum.
    return Chunks(rows if rows <= (sum_rows + chunk) * devices else chunk * devices)


def bytes_per_row(job: Job, with_dlogits: bool) -> int:
    """Returns the memory of one row of logits, with the teacher's row and any separate dlogits."""
    head, dtypes = job.head, [head.logits_dtype for head in job.heads.values()]
    overwrites_logits = head.dlogits_dtype == head.logits_dtype and job.forward_pass.ids is None
    if with_dlogits and not overwrites_logits:
        dtypes.append(head.dlogits_dtype)
    return head.classes * sum(dtype.itemsize for dtype in dtypes)


def sum_bytes(job: Job) -> int:
    """Returns the size of the running sum of the matrix's gradient."""
    return math.prod(job.head.gradient_shape("matrix")) * job.head.rows.dtype.itemsize


def _fits_at_once(job: Job, row_bytes: int) -> bool:
    budget = 0 if job.head.is_transducer else _ALL_ROWS_BYTES
    return job.head.rows.size <= (job.head.chunk_size or budget // row_bytes)


def _copies_outweigh_matmuls(job: Job) -> bool:
    """Returns whether all the logits, once they are kept, are best left in one chunk.

    Chunks would copy them in and out, and save no memory if dlogits can overwrite the logits.
    """
    head = job.head
    is_narrow = head.hidden.shape[-1] <= _MAX_NARROW_FEATURES
    return is_narrow and head.compute_dtype == np.float32 and head.chunk_size is None


def _dlogits_are_small(job: Job) -> bool:
    """Returns whether all rows' dlogits take less memory than the running sum would."""
    head = job.head
    dlogits_bytes = head.rows.size * head.classes * head.compute_dtype.itemsize
    return dlogits_bytes <= sum_bytes(job) and head.chunk_size is None and "matrix" in job.wrt


def _balanced(rows: int, limit: int, multiple: int) -> int:
    """Returns the smallest size that needs no more chunks than `limit` does.

    It is rounded up to a `multiple`, as far as the limit allows.
    """
    size = -(-rows // -(-rows // limit))
    return min(-(-size // multiple) * multiple, limit, rows)
