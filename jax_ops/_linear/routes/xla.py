"""The route for every GPU, the CPU and every dtype.

For each chunk of needed rows, XLA's matmul writes the logits, a row kernel turns them into the
statistics and dlogits, and two more of XLA's matmuls give the gradients.
"""

import jax

from jax_ops._core import Named
from jax_ops._linear.chunk_loop import Chunk, gather_rows, over_needed_rows
from jax_ops._linear.chunk_sizes import Chunks
from jax_ops._linear.job import Job, Results
from jax_ops._linear.padding import run_padded
from jax_ops._linear.plan import Plan
from jax_ops._linear.routes import dense_logits


def run(job: Job, plan: Plan) -> Results:
    job = job.with_head(transposes_hidden=plan.transposes_hidden)
    # The forward job of two passes masks the padding too, so that its matmul equals the other's.
    if "hidden" in job.wrt or job.is_one_of_two_passes:
        job = job.with_masked_padding()
    return run_padded(job, *plan.padding, lambda padded: _run_aligned(padded, plan.chunks))


def _run_aligned(job: Job, chunks: Chunks) -> Results:
    shared = _all_logits(job, chunks.shared_forward_rows) if chunks.shared_forward_rows else None
    if chunks.rows == len(job.head.hidden) or (shared and not job.wrt):
        statistics, dlogits = dense_logits.loss(job, shared or dense_logits.forward(job))
        return Results.of(statistics, dense_logits.backward(job, dlogits, job.wrt, {}))
    deferred = [name for name in job.wrt if name != "hidden" and chunks.defers_matrix_gradient]

    def step(chunk: Chunk, sums: Named) -> Results:
        gathered = jax.tree.map(lambda x: gather_rows(x, chunk.row_indices), shared)
        s, dlogits = dense_logits.loss(chunk.job, gathered or dense_logits.forward(chunk.job))
        wrt = [name for name in job.wrt if name not in deferred]
        results = Results.of(s, dense_logits.backward(chunk.job, dlogits, wrt, sums))
        if deferred and dlogits is not None:
            results.per_row["dlogits"] = dlogits.astype(job.head.compute_dtype)
        return results

    sums = {} if deferred else job.zero_sums()
    results = over_needed_rows(job, job.needed_rows(), chunks.rows, step, sums)
    gradients = dense_logits.backward(job, results.per_row.pop("dlogits", None), deferred, {})
    return results._replace(summed=results.summed | gradients)


def _all_logits(job: Job, chunk_rows: int) -> Named:
    """Returns the logits of all rows. A skipped row's may be 0.

    This depends on the ForwardPass alone, so that it is the same in the forward and backward jobs.
    """
    job = Job(job.forward_pass, (), None)
    if chunk_rows == len(job.head.hidden):
        return dense_logits.forward(job)

    def step(chunk: Chunk, _: Named) -> Results:
        return Results(None, dense_logits.forward(chunk.job), {})

    return over_needed_rows(job, job.needed_rows(), chunk_rows, step, {}).per_row
