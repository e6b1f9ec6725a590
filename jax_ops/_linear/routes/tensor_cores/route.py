"""The route of bfloat16 heads on a GPU with tensor-core kernels.

The float32 logits stay in registers. For each chunk of needed rows, with x the scores and T the
temperature:

1. The forward matmul's epilogue gives the softmax statistics of each tile of classes, and
   jax.numpy merges the tiles. If a gradient follows, the epilogue also stores 16 bits per logit:

       E = exp((x - estimated_max) / T) * (the soft cap's derivative),   and 0 at the label.

   A softmax would subtract the row's max, but that is known only after the last tile. So it is
   estimated beforehand, by a small matmul over the first tile of classes.
2. Another launch computes E again for each block of rows in which an estimate was too far off.
   Usually there is none, and the launch returns at once.
3. The loss expresses dlogits as E times a factor for each row. losses.py shows how, and describes
   the two cases that need more, one of which stores a tanh in place of E.
4. The two backward matmuls read E. The rows' factors multiply hidden before the matmul for the
   matrix's gradient, and multiply hidden's gradient after the other one (dlogits.py).
"""

import functools
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named
from jax_ops._linear.chunk_loop import Chunk, over_needed_rows
from jax_ops._linear.devices import Gpu
from jax_ops._linear.job import BackwardJob, Job, Results
from jax_ops._linear.padding import run_padded
from jax_ops._linear.plan import Plan
from jax_ops._linear.routes.tensor_cores.kernels import Kernels
from jax_ops._linear.routes.tensor_cores.losses import FusedLoss, Saved, fused_loss
from jax_ops._loss.operators import SKIP_ROW, BackwardPass, Statistics

# Both constants are in units of the temperature. bfloat16 and float32 hold exp(-87) to exp(88). An
# estimate within 40 of the max thus keeps E for every class down to exp(-47) of the largest one,
# and leaves as much room for the row's factor.
_MAX_ESTIMATE_ERROR = 40
# The other tiles can only raise a row's max, so the estimate is this far above the first tile's
# max. A row is then computed once if its max is at most 70 above that. If a large finite bias masks
# the whole first tile, every row is computed twice.
_HEADROOM = 30


def run(job: Job, plan: Plan) -> Results:
    job = job.with_head(hidden=job.head.hidden.astype(job.head.compute_dtype))
    # The kernels never read padding whose start is known at trace time. With split classes, the
    # start differs between devices, so the matmul for hidden's gradient reads the padding, which
    # must be 0. The forward job of two passes masks it too, so that its matmul equals the backward
    # job's.
    has_dynamic_padding = job.forward_pass.scoring.first_class is not None
    if has_dynamic_padding and ("hidden" in job.wrt or job.is_one_of_two_passes):
        job = job.with_masked_padding()
    # Two jobs that share a forward matmul must gather the same rows, whatever the cotangents are.
    is_shared = plan.chunks.shared_forward_rows is not None
    needed = job.forward_pass.label != SKIP_ROW if is_shared else job.needed_rows()

    def run_aligned(job: Job) -> Results:
        sums = job.zero_sums() if plan.chunks.rows < len(needed) else {}
        if "matrix" in sums:  # The first chunk overwrites this sum, so it need not be zeroed.
            sums["matrix"] = lax.empty(sums["matrix"].shape, np.float32)
        step = functools.partial(_run_chunk, cast(Gpu, plan.gpu), is_shared)
        return over_needed_rows(job, needed, plan.chunks.rows, step, sums)

    return run_padded(job, *plan.padding, run_aligned)


def _run_chunk(gpu: Gpu, is_shared: bool, chunk: Chunk, sums: Named) -> Results:
    job, fused = chunk.job, fused_loss(Kernels(chunk.job, chunk.row_limit, chunk.runs_first, gpu))
    if isinstance(job, BackwardJob):
        # A shared forward matmul costs nothing here: XLA's CSE replaces it by the forward job's.
        saved = _forward(fused, saves=True)[1] if is_shared else None
        return Results.of(None, _backward(fused, job.statistics, saved, sums))
    statistics, saved = _forward(fused, saves=is_shared or bool(job.wrt))
    return Results.of(statistics, _backward(fused, statistics, saved, sums) if job.wrt else {})


def _forward(fused: FusedLoss, saves: bool) -> tuple[Statistics, Saved | None]:
    """Runs step 1. Returns the statistics, and with `saves` also what the gradient needs."""
    estimated_max = _estimate_max(fused) if saves else None
    tiles, id_scores = fused.forward(fused.tile_statistics, estimated_max)
    local = fused.statistics({name: x for name, x in tiles.items() if name != "stored"}, id_scores)
    statistics = fused.job.merged_across_shards(fused.job.forward_pass.loss, local)
    return statistics, None if estimated_max is None else Saved(
        tiles["stored"], estimated_max, id_scores
    )


def _estimate_max(fused: FusedLoss) -> Array:
    if fused.stores_tanh:  # A tanh needs no estimate, but passing one makes the kernel store.
        return jnp.zeros(fused.label.shape, np.float32)
    [first_max] = fused.kernels.forward(("max",), only_first_tile=True)["max"]
    estimated_max = first_max + _HEADROOM / fused.scoring.over_temperature(jnp.ones_like(first_max))
    return jnp.where(jnp.isfinite(estimated_max), estimated_max, 0)


def _backward(fused: FusedLoss, statistics: Statistics, saved: Saved | None, sums: Named) -> Named:
    """Runs steps 2 to 4. Without `saved`, it first runs the forward matmul again."""
    job, (row_max, sum_exp_minus_one, *_) = fused.job, statistics
    op = BackwardPass(job.forward_pass, statistics, job.cotangents_of(statistics), ())
    was_computed = fused.label != SKIP_ROW
    max_or_zero = jnp.where(was_computed & jnp.isfinite(row_max), row_max, 0)
    # From here on, the rows whose cotangents are all 0 are skipped too.
    job = job.with_label(jnp.where(op.zero_cotangent_rows(), SKIP_ROW, fused.label))
    fused = fused.replace(kernels=fused.kernels.replace(job=job))
    if saved is None:
        out, id_scores = fused.forward((), estimated_max=max_or_zero)
        saved = Saved(out["stored"], max_or_zero, id_scores)
    else:
        # A row that holds NaN is computed again too. If it is skipped by now, that stores zeros.
        error = fused.scoring.over_temperature(abs(max_or_zero - saved.estimated_max))
        in_range = (error <= _MAX_ESTIMATE_ERROR) | fused.stores_tanh
        needs_recompute = was_computed & ~(in_range & jnp.isfinite(sum_exp_minus_one))
        estimated_max = jnp.where(needs_recompute, max_or_zero, saved.estimated_max)
        out = fused.kernels.forward(
            (),
            estimated_max=estimated_max,
            stores_tanh=fused.stores_tanh,
            recompute=(saved.stored, needs_recompute),
        )
        saved = Saved(out["stored"], estimated_max, saved.id_scores)
    return fused.dlogits(op, saved, max_or_zero).gradients(fused.kernels, sums)
