"""The route of bfloat16 heads on Hopper, where the logits never reach memory.

The first product gives each tile's statistics, and stores `E = exp((x - reference) / T)`
of the scores x at the temperature T.
A `Fused` loss makes the logits' gradient from E, in a form that the other two products take.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named
from jax_ops._linear import hopper, sweep
from jax_ops._linear.fused import FUSED, Fused, Stored
from jax_ops._linear.job import Done, Job
from jax_ops._loss.operators import SKIP_ROW, BackwardPass, Statistics

# With fewer logits a device, launching this route's many small kernels costs more than it saves.
LEAST_LOGITS = 20_000_000
# The reference must be known before the product. It is this far above the first tile's top score,
# in units of the temperature.
_HEADROOM = 30
# A row whose max is further from it than this is made again, to keep E and its factor in range.
_REACH = 40
# Up to this cap, a 16-bit tanh gives the exponentials as precisely as bfloat16 holds them, and the
# kernel's tanh puts a logit off by at most 3e-5.
_LARGEST_CAP = 128


def suits(job: Job) -> bool:
    head, fused = job.head, FUSED.get(type(job.forward_pass.loss))
    if (head.compute_dtype, head.logits_dtype) != (jnp.bfloat16, np.float32) or fused is None:
        return False
    if job.forward_pass.scoring.softcap > _LARGEST_CAP:
        return False
    return head.rows.size * head.logits_type()[1] >= LEAST_LOGITS and fused.suits(job.forward_pass)


def run(job: Job) -> Done:
    head, (rows, features) = job.head, job.head.hidden.shape
    job = job.with_head(hidden=head.hidden.astype(head.compute_dtype))
    if ("hidden" in job.wrt or job.is_half) and job.forward_pass.scoring.first is not None:
        job = job.with_cleared_padding()
    classes = head.logits_type()[1]
    shared = job.is_half and job.fits_at_once(2 * classes)
    size, needed = rows, job.forward_pass.label != SKIP_ROW
    if not shared:
        size, needed = _chunk_rows(job), job.needed()

    def aligned(job: Job) -> Done:
        sums = job.zero_sums() if size < rows else {}
        if "matrix" in sums:  # The first chunk overwrites it.
            sums["matrix"] = lax.empty(sums["matrix"].shape, np.float32)
        return sweep.over_needed_rows(job, needed, size, functools.partial(_step, shared), sums)

    more = 0 if head.transposed or classes % 8 == 0 else hopper.stride_for(classes) - classes
    return sweep.padded(job, more, -features % 8, aligned)


def _chunk_rows(job: Job) -> int:
    head, rows = job.head, len(job.head.hidden)
    if head.chunk_size is not None:
        return sweep.even_chunk(rows, head.chunk_size, hopper.TILE)
    row_bytes, room = 2 * head.logits_type()[1], sweep.CHUNK_BYTES
    if head.spares_memory:
        room = min(room, max(rows * row_bytes // 8, sweep.LEAST_CHUNK_BYTES["cuda"]))
    if "matrix" in job.wrt:
        sum_bytes = 4 * head.matrix.size
        room = max(room, sum_bytes)
        if job.fits_at_once(row_bytes) or rows * row_bytes <= sum_bytes + room:
            return rows
    elif not job.wrt:
        row_bytes //= 8  # A tile of 256 classes leaves a few statistics.
    most = max(room // max(row_bytes, 1) // hopper.TILE, 1) * hopper.TILE
    return sweep.even_chunk(rows, most, hopper.TILE)


def _step(shared: bool, job: Job, count: Array, sums: Named) -> Done:
    fused, given = FUSED[type(job.forward_pass.loss)].of(job, count), job.statistics
    if given and not shared:
        s, stored = given, None
    else:
        s, stored = _measured(fused, stores=shared or bool(job.wrt))
    gradients = _gradients(fused, given or s, stored, sums) if job.wrt else {}
    by_row = {"hidden": gradients.pop("hidden")} if "hidden" in gradients else {}
    return Done(None if given else s, by_row, gradients)


def _measured(fused: Fused, stores: bool) -> tuple[Statistics, Stored | None]:
    job, reference = fused.job, None
    if stores and fused.stores_tanh:
        reference = jnp.zeros(job.forward_pass.label.shape, np.float32)
    elif stores:
        [first] = fused.exponentials(("max",), columns=min(fused.columns, hopper.TILE))["max"]
        reference = first + _HEADROOM / job.forward_pass.scoring.over_temperature(
            jnp.ones_like(first)
        )
        reference = jnp.where(jnp.isfinite(reference), reference, 0)
    options: dict = {"same_off": fused.same_off, "stores_tanh": fused.stores_tanh}
    out, own = fused.with_scores(
        fused.wanted, smoothing_mass=fused.smoothing_mass, reference=reference, **options
    )
    s = job.whole(job.forward_pass.loss, fused.statistics({n: out[n] for n in fused.wanted}, own))
    return s, None if reference is None else Stored(out["stored"], reference, own)


def _in_range(
    fused: Fused, top: Array, sum_exp_minus_one: Array, stored: Stored | None, live: Array
) -> Stored:
    """`stored`, with the rows made again that are out of range or hold NaN."""
    options: dict = {"statistics": (), "stores_tanh": fused.stores_tanh}
    if stored is None:
        out, own = fused.with_scores(reference=top, **options)
        return Stored(out["stored"], top, own)
    weighted_gap = fused.job.forward_pass.scoring.over_temperature(abs(top - stored.reference))
    near = (weighted_gap <= _REACH) | fused.stores_tanh
    stale = live & ~(near & jnp.isfinite(sum_exp_minus_one))
    reference = jnp.where(stale, top, stored.reference)
    out = fused.exponentials(reference=reference, again=(stored.exponentials, stale), **options)
    return Stored(out["stored"], reference, stored.own)


def _gradients(fused: Fused, s: Statistics, stored: Stored | None, sums: Named) -> Named:
    job, (maximum, sum_exp_minus_one, *_) = fused.job, s
    op, live = (
        BackwardPass(job.forward_pass, s, job.cotangents_of(s), ()),
        job.forward_pass.label != SKIP_ROW,
    )
    fused = fused.replace(
        job=job.with_label(jnp.where(op.unused(), SKIP_ROW, job.forward_pass.label))
    )
    top = jnp.where(live & jnp.isfinite(maximum), maximum, 0)
    return fused.slopes(op, _in_range(fused, top, sum_exp_minus_one, stored, live), top).taken_back(
        fused, sums
    )
