"""The routes of 16-bit heads on a GPU with tensor-core kernels, "hopper" and "ampere".

The float32 logits stay in registers. For each chunk of needed rows, with x the scores and T the
temperature:

1. The forward matmul's epilogue gives the softmax statistics of each tile of classes, and
   jax.numpy merges the tiles. If a gradient follows, the epilogue also stores 16 bits per logit:

       E = exp((x - estimated_max) / T) * (the soft cap's derivative).

   A softmax would subtract the row's max, but that is known only after the last tile. So it is
   estimated beforehand, by a small matmul over the first classes.
2. Another launch computes E again for each block of rows in which an estimate was too far off.
   Usually there is none, and the launch returns at once.
3. The loss expresses dlogits as E times a factor for each row, as softmax_losses.py shows.
4. The two backward matmuls read E. The rows' factors multiply hidden before the matmul for the
   matrix's gradient, and multiply hidden's gradient after the other one (dlogits.py).

Where E is not enough, step 1 stores each logit's gap below the max of its tile. That needs no
estimate and no step 2, but in step 3 a kernel must rewrite the gaps as dlogits.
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
from jax_ops._linear.routes.tensor_cores.backward_matmuls import KernelMatmuls, XlaMatmuls
from jax_ops._linear.routes.tensor_cores.distillation import FusedDistillation
from jax_ops._linear.routes.tensor_cores.fused_loss import FusedLoss, Saved
from jax_ops._linear.routes.tensor_cores.kernels import Kernels, reads_padding
from jax_ops._linear.routes.tensor_cores.softmax_losses import fused_softmax_loss
from jax_ops._loss.operators import SKIP_ROW, BackwardPass, Statistics

# Both constants are in units of the temperature. bfloat16 and float32 hold exp(-87) to exp(88). An
# estimate within 40 of the max thus keeps E for every class down to exp(-47) of the largest one,
# and leaves as much room for the row's factor.
_MAX_ESTIMATE_ERROR = 40
# The other tiles can only raise a row's max, so the estimate is this far above the first tile's
# max. A row is then computed once if its max is at most 70 above that. If a large finite bias masks
# the whole first tile, every row is computed twice.
_HEADROOM = 30
# XLA's matmuls are faster than the "ampere" route's own, but cannot skip rows. They take the
# backward pass of a chunk in which at least this share of the rows is needed.
_XLA_BACKWARD_SHARE = 0.8


def run(job: Job, plan: Plan) -> Results:
    gpu = cast(Gpu, plan.gpu)
    job = job.map_heads(lambda head: head.replace(hidden=head.hidden.astype(head.compute_dtype)))
    # Any padding that the matmul for hidden's gradient reads must be 0. The forward job of two
    # passes masks it too, so that its matmul equals the backward job's.
    if reads_padding(job, gpu) and ("hidden" in job.wrt or job.is_one_of_two_passes):
        job = job.with_masked_padding()
    # Two jobs that share a forward matmul must gather the same rows, whatever the cotangents are.
    is_shared = plan.chunks.shared_forward_rows is not None
    needed = job.forward_pass.label != SKIP_ROW if is_shared else job.needed_rows()

    def run_aligned(job: Job) -> Results:
        sums = job.zero_sums() if plan.chunks.rows < len(needed) else {}
        if "matrix" in sums:  # The first chunk overwrites this sum, so it need not be zeroed.
            sums["matrix"] = lax.empty(sums["matrix"].shape, np.float32)
        step = functools.partial(_run_chunk, gpu, is_shared)
        return over_needed_rows(job, needed, plan.chunks.rows, step, sums)

    return run_padded(job, *plan.padding, run_aligned)


def _run_chunk(gpu: Gpu, is_shared: bool, chunk: Chunk, sums: Named) -> Results:
    job, row_limit, rows = chunk.job, chunk.row_limit, len(chunk.row_indices)
    if gpu.route == "ampere" and (job.wrt or is_shared):
        row_limit = jnp.where(row_limit >= _XLA_BACKWARD_SHARE * rows, rows, row_limit)
    kernels = Kernels(job, row_limit, chunk.runs_first, gpu)
    fused = FusedDistillation(kernels) if "teacher" in job.heads else fused_softmax_loss(kernels)
    if isinstance(job, BackwardJob):
        # A shared forward matmul costs nothing here: XLA's CSE replaces it by the forward job's.
        saved = _forward(fused, saves=True)[1] if is_shared else None
        return Results.of(None, _backward(fused, job.statistics, saved, sums))
    statistics, saved = _forward(fused, saves=is_shared or bool(job.wrt))
    return Results.of(statistics, _backward(fused, statistics, saved, sums) if job.wrt else {})


def _forward(fused: FusedLoss, saves: bool) -> tuple[Statistics, Saved | None]:
    """Runs step 1. Returns the statistics, and with `saves` also what the gradient needs."""
    estimated_max = _estimate_max(fused) if saves and not fused.stores_gaps else None
    results = fused.forward(saves, estimated_max, with_statistics=True)
    local = fused.statistics(results)
    statistics = fused.job.merged_across_shards(fused.job.forward_pass.loss, local)
    return statistics, Saved(results, estimated_max) if saves else None


def _estimate_max(fused: FusedLoss) -> Array:
    first_max = fused.kernels.forward(("max",), only_first_tile=True)["max"].max(0)
    estimated_max = first_max + _HEADROOM * fused.temperature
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
        exact_max = None if fused.stores_gaps else max_or_zero
        saved = Saved(fused.forward(True, exact_max, with_statistics=False), exact_max)
    elif saved.estimated_max is not None:
        # A row that holds NaN is computed again too. If it is skipped by now, that stores zeros.
        error = fused.scoring.over_temperature(abs(max_or_zero - saved.estimated_max))
        is_usable = (error <= _MAX_ESTIMATE_ERROR) & jnp.isfinite(sum_exp_minus_one)
        needs_recompute = was_computed & ~is_usable
        estimated_max = jnp.where(needs_recompute, max_or_zero, saved.estimated_max)
        recompute = saved.results["stored"], needs_recompute
        out = fused.kernels.forward(
            (), stores=True, estimated_max=estimated_max, recompute=recompute
        )
        saved = Saved(saved.results | {"stored": out["stored"]}, estimated_max)
    dlogits, kernels = fused.dlogits(op, saved, max_or_zero), fused.kernels
    if kernels.gpu.route == "hopper":
        return dlogits.gradients(KernelMatmuls(kernels), sums)
    return lax.cond(
        XlaMatmuls(kernels).can_take(dlogits.row_scale),
        lambda: dlogits.gradients(XlaMatmuls(kernels), sums),
        lambda: dlogits.gradients(KernelMatmuls(kernels), sums),
    )
