"""The route of last resort: a `scan` over all rows, which JAX can differentiate.

It skips no masked rows, and leaves the sharding to XLA's partitioner. It is also the formula of the
linear head's operators, and so gives the derivatives that have no rule of their own.
"""

import jax

from jax_ops._core import Named, avals, records
from jax_ops._linear.job import Job, Results
from jax_ops._linear.routes import dense_logits
from jax_ops._linear.slicing import Slicing
from jax_ops._loss.operators import SKIP_ROW, Statistics


def run(job: Job, chunk_rows: int) -> Results:
    # The teacher's padding is masked too, because its derivatives also come from this route.
    scoring, mesh = job.forward_pass.scoring, avals.mesh_of(job.head.hidden, job.head.matrix)
    job = job.map_matrices(lambda head: scoring.mask_padding(head.matrix, axis=head.class_axis))
    chunks = Slicing.of(job.head.rows.shape, avals.shard_count(mesh, mesh.auto_axes), chunk_rows)

    def step(sums: Named, row_arrays: Named) -> tuple[Named, tuple[Statistics | None, Named]]:
        chunk = records.replace_leaves(job, row_arrays)
        statistics, dlogits = dense_logits.loss(chunk, dense_logits.forward(chunk))
        results = Results.of(statistics, dense_logits.backward(chunk, dlogits, job.wrt, sums))
        return results.summed, (statistics, results.per_row)

    # When JAX differentiates the statistics, it must not keep every chunk's logits as residuals.
    body = step if job.wrt else jax.checkpoint(step)
    start = job.zero_sums() if chunks.number > 1 else {}
    fills = {"forward_pass.label": SKIP_ROW, "forward_pass.scoring.inverse_temperature": 1}
    sums, (statistics, per_row) = chunks.scan(body, start, job.row_arrays(), fills)
    return Results(statistics, per_row, {name: x.astype(job.wrt[name]) for name, x in sums.items()})
