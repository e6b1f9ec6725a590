"""The route for every device and dtype: XLA's products around the row kernels, by chunks."""

import jax
from jax import Array

from jax_ops._core import Named
from jax_ops._linear import sweep
from jax_ops._linear.job import Done, Job

# With fewer rows a product waits for the matrix to be read.
_LEAST_ROWS = {"cpu": 64, "cuda": 512}
# With fewer rows a product waits for the matrix's sum to be read and written.
_LEAST_SUMMED_ROWS = {"cpu": 64, "cuda": 2048}
# The last chunk's masked rows still cost their products.
_CHUNKS = 8


def run(job: Job, platform: str) -> Done:
    classes = job.head.logits_type()[1]
    if "hidden" in job.wrt or job.is_half:
        job = job.with_cleared_padding()
    # cuBLAS is several times slower on rows that are not aligned to 16 bytes.
    # In float32 it loses less, and for a few rows less than the copy would take.
    pays = job.head.compute_dtype.itemsize == 2 or len(job.head.hidden) >= _LEAST_ROWS[platform]
    more = -classes % 64 if platform == "cuda" and classes % 8 and pays else 0
    return sweep.padded(job, more, 0, lambda job: _run_aligned(job, platform))


def _run_aligned(job: Job, platform: str) -> Done:
    head, rows, size = job.head, len(job.head.hidden), _chunk_rows(job, platform)
    shared = job.is_half and job.fits_at_once(job.row_bytes(False))
    all_logits = _all_logits(Job(job.forward_pass), platform) if shared else None
    deferred = job.summed if size < rows and _holds_less_than_a_sum(job) else ()
    now = job.replace(wrt=tuple(name for name in job.wrt if name not in deferred))

    def step(chunk: Job, _: Array | None, sums: Named) -> Done:
        logits = all_logits or chunk.logits()
        if all_logits and (order := chunk.order) is not None:
            logits = jax.tree.map(lambda x: sweep.rows_of(x, order), logits)
        s, dlogits = chunk.on_logits(logits)
        by_row, sums = chunk.replace(wrt=now.wrt).taken_back(dlogits, sums)
        if deferred and dlogits is not None:
            by_row["dlogits"] = dlogits.astype(head.compute_dtype)
        return Done(s, by_row, sums)

    if size == rows or (shared and not job.wrt):
        return step(job, None, {})
    done = sweep.over_needed_rows(job, job.needed(), size, step, now.zero_sums())
    if not deferred:
        return done
    _, sums = job.replace(wrt=deferred).taken_back(done.by_row.pop("dlogits"), {})
    return done._replace(sums=sums)


def _all_logits(job: Job, platform: str) -> Named:
    """Those of skipped rows may be 0."""
    if (size := _chunk_rows(job, platform)) == len(job.head.hidden):
        return job.logits()

    def step(chunk: Job, *_: object) -> Done:
        return Done(None, chunk.logits(), {})

    return sweep.over_needed_rows(job, job.needed(), size, step, {}).by_row


def _chunk_rows(job: Job, platform: str) -> int:
    head, rows = job.head, len(job.head.hidden)
    if head.chunk_size is not None:
        return sweep.even_chunk(rows, head.chunk_size, 8)
    if _holds_less_than_a_sum(job) and head.dlogits_dtype == head.logits_dtype:
        return rows
    row_bytes = job.row_bytes(bool(job.wrt))
    # With no sum to carry from chunk to chunk, small ones cost nothing.
    room, least = sweep.CHUNK_BYTES // 2, _LEAST_ROWS[platform]
    if "matrix" in job.wrt and not _holds_less_than_a_sum(job):
        sum_bytes = head.matrix.size * head.rows.dtype.itemsize
        room = max(sweep.CHUNK_BYTES * len(job.heads), sum_bytes)
        # From 4 H rows on, a third of them and the sum take less than half of what all would.
        third = rows if rows < 4 * head.hidden.shape[1] else -(-rows // 24) * 8
        least = max(least, min(_LEAST_SUMMED_ROWS[platform], third))
    least = max(sweep.LEAST_CHUNK_BYTES[platform] // row_bytes, least)
    multiple = 64 if rows >= 512 * _CHUNKS else 8
    share = -(-rows // (_CHUNKS * multiple)) * multiple
    return sweep.even_chunk(rows, max(min(max(share, least), room // row_bytes), 1), multiple)


def _holds_less_than_a_sum(job: Job) -> bool:
    """Whether all rows' gradients take less room than a sum of the matrix's across chunks would.

    The matrix's gradient then comes last, from one product.
    """
    head, (rows, features) = job.head, job.head.hidden.shape
    fewer = rows * head.compute_dtype.itemsize <= features * head.rows.dtype.itemsize
    return fewer and head.chunk_size is None and "matrix" in job.wrt
