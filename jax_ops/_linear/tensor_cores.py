"""The route of a bfloat16 cross entropy on Hopper, where the logits never reach memory.

The first product stores `E = exp(x - reference)` for the scores x. With `pull`, `push`, `max` and
`off` as in cross_entropy.py, the gradient of the scores is

    dx = factor * E - push * off,     factor = pull * exp(reference - max),

once the label's entry of E is set to suit. A factor for each row commutes with both backward
products, and the second term is an outer product, so no pass over E is needed. Only a cap's slope
does not commute with the second term. So a cap with smoothing stores tanh, and a pass turns that
into dx in place.
"""

import functools
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, guards
from jax_ops._linear import hopper, sweep
from jax_ops._linear.job import Done, Job
from jax_ops._linear.slopes import Slopes
from jax_ops._loss.cross_entropy import CrossEntropy, Statistics
from jax_ops._loss.operators import SKIP_ROW, Gradients, Measure

# With fewer logits a device, launching this route's many small kernels costs more than it saves.
LEAST_LOGITS = 2**23
# The reference must be known before the product. It is this far above the first tile's top score.
_HEADROOM = 30
# A row whose max is further from it than this is made again, to keep E and its factor in range.
_REACH = 40
# Up to this cap, a 16-bit tanh gives the exponentials as precisely as bfloat16 holds them.
_LARGEST_STORED_CAP = 128


def suits(job: Job) -> bool:
    head, loss, scoring = job.head, job.measure.loss, job.measure.scoring
    if (head.compute_dtype, head.logits_dtype) != (jnp.bfloat16, np.float32):
        return False
    if not isinstance(loss, CrossEntropy) or head.rows.size * head.logits_type()[1] < LEAST_LOGITS:
        return False
    fits = scoring.softcap <= _LARGEST_STORED_CAP and scoring.inverse_temperature is None
    return fits or not _stores_tanh(job.measure)


def _stores_tanh(measure: Measure) -> bool:
    return bool(measure.scoring.softcap) and cast(CrossEntropy, measure.loss).off is not None


def run(job: Job) -> Done:
    head, (rows, features) = job.head, job.head.hidden.shape
    job = job.with_head(hidden=head.hidden.astype(head.compute_dtype))
    if ("hidden" in job.moving or job.is_half) and job.measure.scoring.first is not None:
        job = job.with_cleared_padding()
    classes = head.logits_type()[1]
    shared = job.is_half and job.fits_at_once(2 * classes)
    size, needed = rows, job.measure.label != SKIP_ROW
    if not shared:
        size, needed = _chunk_rows(job), job.needed()

    def aligned(job: Job) -> Done:
        sums = job.empty_sums() if size < rows else {}
        return sweep.over_needed_rows(job, needed, size, functools.partial(_step, shared), sums)

    more = 0 if head.transposed or classes % 8 == 0 else hopper.stride_for(classes) - classes
    return sweep.padded(job, more, -features % 8, aligned)


def _chunk_rows(job: Job) -> int:
    head, rows = job.head, len(job.head.hidden)
    if head.chunk_size is not None:
        return sweep.even_chunk(rows, head.chunk_size, hopper.TILE)
    row_bytes, room = 2 * head.logits_type()[1], sweep.CHUNK_BYTES // 2
    if "matrix" in job.moving:
        sum_bytes = 4 * head.matrix.size
        room = max(sweep.CHUNK_BYTES, sum_bytes)
        if job.fits_at_once(row_bytes) or rows * row_bytes <= sum_bytes + room:
            return rows
    elif not job.moving:
        row_bytes //= 16  # A tile of 256 classes leaves four statistics.
    most = max(room // max(row_bytes, 1) // hopper.TILE, 1) * hopper.TILE
    return sweep.even_chunk(rows, most, hopper.TILE)


class Stored(NamedTuple):
    """What the first product leaves for the gradient."""

    exponentials: Array
    reference: Array
    own: Array  # The label's score.


def _step(shared: bool, job: Job, count: Array, sums: Named) -> Done:
    products, given = hopper.Products(job, count), cast(Statistics | None, job.statistics)
    if given and not shared:
        s, stored = given, None
    else:
        s, stored = _measured(products, stores=shared or bool(job.moving))
    gradients = _gradients(products, given or s, stored, sums) if job.moving else {}
    by_row = {"hidden": gradients.pop("hidden")} if "hidden" in gradients else {}
    return Done(None if given else s, by_row, gradients)


def _at_label(job: Job, by_class: Array | None) -> Array:
    """0 for a row that has no label here."""
    label = job.measure.label
    if by_class is None:
        return jnp.zeros(label.shape, np.float32)
    return jnp.where(label >= 0, by_class[jnp.maximum(label, 0)] if by_class.ndim else by_class, 0)


def _off(job: Job) -> Array | None:
    off = cast(CrossEntropy, job.measure.loss).off
    if off is None:
        return None
    return job.measure.scoring.cleared(jnp.broadcast_to(off, job.head.logits_type()[1:]))


def _measured(products: hopper.Products, stores: bool) -> tuple[Statistics, Stored | None]:
    job, reference = products.job, None
    loss, off, stores_tanh = (
        cast(CrossEntropy, job.measure.loss),
        _off(job),
        _stores_tanh(job.measure),
    )
    if stores and stores_tanh:
        reference = jnp.zeros(job.measure.label.shape, np.float32)
    elif stores:
        first = products.exponentials(("max",), columns=min(products.columns, hopper.TILE))["max"][
            0
        ]
        reference = jnp.where(jnp.isfinite(first), first + _HEADROOM, 0)
    wanted = ("max", "rest") + ("distance",) * (off is not None) + ("argmax",) * loss.find_argmax
    out = products.exponentials(wanted, off=off, reference=reference, stores_tanh=stores_tanh)

    zeros = jnp.zeros_like(out["max"])
    parts = {"distance": zeros, "argmax": zeros.astype(np.int32), "mass": zeros, "loss": zeros}
    parts |= {name: out[name] for name in wanted}
    if off is not None:
        parts["mass"] += (
            products.by_tiles(off, products.columns).reshape(-1, hopper.TILE).sum(1)[:, None]
        )
    s = loss.merge(Statistics(**parts), lambda how, x: getattr(x, how)(0).astype(x.dtype))
    own = jnp.where(job.measure.label >= 0, out["own"], 0)
    s = cast(Statistics, job.whole(loss.with_mass_at(s, own, _at_label(job, loss.on))))
    if reference is None:
        return s, None
    return s, Stored(out["stored"], reference, own)


def _in_range(
    products: hopper.Products, s: Statistics, top: Array, stored: Stored | None, live: Array
) -> Stored:
    """`stored`, with the rows made again that are out of range or hold NaN."""
    job = products.job
    make = functools.partial(products.exponentials, (), stores_tanh=_stores_tanh(job.measure))
    if stored is None:
        out = make(reference=top)
        return Stored(out["stored"], top, out["own"])
    near = (abs(top - stored.reference) <= _REACH) | _stores_tanh(job.measure)
    stale = live & ~(near & jnp.isfinite(s.rest))
    reference = jnp.where(stale, top, stored.reference)
    out = make(reference=reference, again=(stored.exponentials, stale))
    return Stored(out["stored"], reference, stored.own)


def _gradients(
    products: hopper.Products, s: Statistics, stored: Stored | None, sums: Named
) -> Named:
    job, scoring = products.job, products.job.measure.scoring
    op, live = Gradients(job.measure, s, job.cotangents_of(s), ()), job.measure.label != SKIP_ROW
    used = live & ~op.unused()
    job = job.with_label(jnp.where(used, job.measure.label, SKIP_ROW))
    products, top = products.replace(job=job), jnp.where(live & jnp.isfinite(s.max), s.max, 0)
    stored = _in_range(products, s, top, stored, live)
    d, has_label = cast(Statistics, op.with_zeros()[1]), job.measure.label >= 0

    loss, own = cast(CrossEntropy, job.measure.loss), jnp.where(has_label, stored.own, top)
    inverse = 1 if scoring.inverse_temperature is None else scoring.inverse_temperature
    pull, push = (jnp.where(used, loss.factors(s, d)[n] * inverse, 0) for n in ("pull", "push"))
    at_label = loss.replace(on=_at_label(job, loss.on), off=_at_label(job, _off(job)))
    dlabel = at_label.gradient(own, has_label, s, d) * inverse
    if scoring.softcap:
        dlabel *= jnp.maximum(1 - (own / (scoring.softcap * inverse)) ** 2, 0)
    dlabel = jnp.where(has_label, dlabel, 0)
    if not _stores_tanh(job.measure):
        return _from_exponentials(job, stored, top, pull, push, dlabel).taken_back(products, sums)
    by_row = {"top": top, "pull": pull, "push": push, "dlabel": dlabel}
    bits = products.slopes_from_tanh(stored.exponentials, by_row, cast(Array, _off(job)))
    slopes = Slopes(bits, used.astype(np.float32), jnp.ones_like(top), push, None)
    return slopes.taken_back(products, sums)


def _from_exponentials(
    job: Job, stored: Stored, top: Array, pull: Array, push: Array, dlabel: Array
) -> Slopes:
    label, off, bits = job.measure.label, _off(job), stored.exponentials
    dlabel += push * _at_label(job, off)
    # The label's entry needs a factor even where the other classes have no gradient.
    least = 2.0**-30 * abs(dlabel)
    pull = jnp.where(abs(pull) < least, least, pull)
    lift = jnp.where(label != SKIP_ROW, jnp.exp(top - stored.reference), 1)
    entries = jnp.arange(len(label)), jnp.where(label >= 0, label, bits.shape[1])
    own = (guards.ratio_or_zero(dlabel, pull) * lift).astype(jnp.bfloat16)
    bits = bits.at[entries].set(own.view(np.uint16), mode="drop", unique_indices=True)
    return Slopes(bits, pull, lift, push, off)
