"""The route of bfloat16 heads on a GPU with tensor-core kernels. The logits never reach memory.

For each chunk of needed rows, with x the scores and T the temperature:

1. The forward matmul's epilogue gives the softmax statistics of each tile of classes, and
   jax.numpy merges the tiles. If a gradient follows, the epilogue also stores, in bfloat16,

       E = exp((x - reference) / T).

   A softmax would subtract the row's max, but that is known only after the last tile. So each row's
   `reference` is estimated beforehand, by a small matmul over the first tile of classes.
2. A second launch computes E again for the rows whose max turned out too far from the reference.
   Usually there are none, and it returns at once.
3. The loss expresses dlogits as E times a factor for each row (losses.py).
4. The two backward matmuls read E, and the factors are applied to their small sides (dlogits.py).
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

# Both constants are in units of the temperature. The reference is this far above the first tile's
# max, because the other tiles can only raise the row's max.
_HEADROOM = 30
# E and its factor stay within the range of float32 if a row's max is this close to the reference.
_MAX_DISTANCE = 40


def run(job: Job, plan: Plan) -> Results:
    job = job.with_head(hidden=job.head.hidden.astype(job.head.compute_dtype))
    # The kernels never read padding that starts at a static class. With split classes the start is
    # dynamic, so the backward matmul reads the padding, and it must be 0.
    has_dynamic_padding = job.forward_pass.scoring.first_class is not None
    if has_dynamic_padding and ("hidden" in job.wrt or job.is_one_of_two_passes):
        job = job.with_masked_padding()
    # Two jobs that share a forward matmul must gather the same rows, whatever the cotangents are.
    is_shared = plan.chunks.shared_forward_rows is not None
    needed = Job.needed_rows(job) if is_shared else job.needed_rows()

    def run_aligned(job: Job) -> Results:
        sums = job.zero_sums() if plan.chunks.rows < len(needed) else {}
        if "matrix" in sums:  # The first chunk overwrites this sum, so it need not be zeroed.
            sums["matrix"] = lax.empty(sums["matrix"].shape, np.float32)
        step = functools.partial(_run_chunk, cast(Gpu, plan.gpu), is_shared)
        return over_needed_rows(job, needed, plan.chunks.rows, step, sums)

    return run_padded(job, *plan.padding, run_aligned)


def _run_chunk(gpu: Gpu, is_shared: bool, chunk: Chunk, sums: Named) -> Results:
    job, loss = chunk.job, fused_loss(Kernels(chunk.job, chunk.active_rows, chunk.is_first, gpu))
    if isinstance(job, BackwardJob):
        # XLA merges a shared forward matmul with the forward job's, so here it costs nothing.
        saved = _forward(loss, saves=True)[1] if is_shared else None
        return Results.of(None, _backward(loss, job.statistics, saved, sums))
    statistics, saved = _forward(loss, saves=is_shared or bool(job.wrt))
    return Results.of(statistics, _backward(loss, statistics, saved, sums) if job.wrt else {})


def _forward(loss: FusedLoss, saves: bool) -> tuple[Statistics, Saved | None]:
    """Runs step 1. Returns the statistics, and with `saves` also what the gradient needs."""
    reference = _estimated_reference(loss) if saves else None
    tiles, id_scores = loss.forward(loss.tile_statistics, reference)
    local = loss.statistics({name: x for name, x in tiles.items() if name != "stored"}, id_scores)
    statistics = loss.job.merged_across_shards(loss.job.forward_pass.loss, local)
    return statistics, None if reference is None else Saved(tiles["stored"], reference, id_scores)


def _estimated_reference(loss: FusedLoss) -> Array:
    if loss.stores_tanh:  # A tanh is bounded, so it needs no reference.
        return jnp.zeros(loss.label.shape, np.float32)
    [first_max] = loss.kernels.forward(("max",), only_first_tile=True)["max"]
    reference = first_max + _HEADROOM / loss.scoring.over_temperature(jnp.ones_like(first_max))
    return jnp.where(jnp.isfinite(reference), reference, 0)


def _backward(loss: FusedLoss, statistics: Statistics, saved: Saved | None, sums: Named) -> Named:
    """Runs steps 2 to 4. Without `saved`, it first runs the forward matmul again."""
    job, (row_max, sum_exp_minus_one, *_) = loss.job, statistics
    op = BackwardPass(job.forward_pass, statistics, job.cotangents_of(statistics), ())
    was_computed = loss.label != SKIP_ROW
    finite_max = jnp.where(was_computed & jnp.isfinite(row_max), row_max, 0)
    # From here on, the rows whose cotangents are all 0 are skipped too.
    job = job.with_label(jnp.where(op.zero_cotangent_rows(), SKIP_ROW, loss.label))
    loss = loss.replace(kernels=loss.kernels.replace(job=job))
    if saved is None:
        out, id_scores = loss.forward((), reference=finite_max)
        saved = Saved(out["stored"], finite_max, id_scores)
    else:
        # A row that holds NaN is computed again too. If it is skipped by now, that stores zeros.
        distance = loss.scoring.over_temperature(abs(finite_max - saved.reference))
        in_range = (distance <= _MAX_DISTANCE) | loss.stores_tanh
        stale = was_computed & ~(in_range & jnp.isfinite(sum_exp_minus_one))
        reference = jnp.where(stale, finite_max, saved.reference)
        out = loss.kernels.forward(
            (), reference=reference, stores_tanh=loss.stores_tanh, overwrite=(saved.stored, stale)
        )
        saved = Saved(out["stored"], reference, saved.id_scores)
    return loss.dlogits(op, saved, finite_max).gradients(loss.kernels, sums)
