"""Visits only the rows that a job needs, in one program for every mask."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, avals, records
from jax_ops._linear.job import Done, Job
from jax_ops._loss.operators import SKIP_ROW

# Logits smaller than this are not worth the time that a sum across chunks costs.
CHUNK_BYTES = 2**30
# Less than this is not worth a turn of the loop. On a GPU each turn waits for the host.
LEAST_CHUNK_BYTES = {"cpu": 2**20, "cuda": 2**27}
# Takes some rows, how many of the first of them may be needed, and the sums so far.
Step = Callable[[Job, Array, Named], Done]


def over_needed_rows(job: Job, needed: Array, size: int, step: Step, sums: Named) -> Done:
    """Runs `step` on chunks of `size` rows, with the `needed` ones first, until it has done those.

    The other rows' results are 0. At least one chunk runs.
    """
    rows, jitted = len(needed), jax.jit(step, inline=True)
    index, so_far = jnp.arange(rows, dtype=np.int32), jnp.cumsum(needed, dtype=np.int32)
    count = so_far[-1]
    chunks = jnp.maximum(-(-count // size), 1)
    place = jnp.where(needed, so_far - 1, count + index - so_far)
    order = _with_rows(jnp.zeros_like(place), place, index)

    def chunk_at(number: Array | int) -> tuple[Job, Array]:
        # The last chunk may overlap the one before, which runs later and overwrites those rows.
        start = jnp.minimum(number * size, rows - size).astype(np.int32)
        places, taken = start + index[:size], lax.dynamic_slice_in_dim(order, start, size)
        chunk = job.map_rows(lambda x: rows_of(x, taken))
        chunk = chunk.replace(order=taken, follows_another=number < chunks - 1)
        own = (places >= number * size) & (places < count)
        label = jnp.where(own, chunk.forward_pass.label, SKIP_ROW)
        return chunk.with_label(label), jnp.minimum(count - start, size)

    def after(number: Array | int, so_far: Done) -> Done:
        chunk, in_use = chunk_at(number)
        done, own = jitted(chunk, in_use, so_far.sums), chunk.forward_pass.label != SKIP_ROW

        def put(whole: Array, x: Array) -> Array:
            x = jnp.where(avals.spread(own, x), x, 0)
            return _with_rows(whole, cast(Array, chunk.order), x)

        s, by_row = jax.tree.map(put, so_far[:2], done[:2])
        return done._replace(statistics=s, by_row=by_row)

    def like_count(x: Array) -> Array:
        return avals.varying_together(x, count)[0]

    sums = jax.tree.map(like_count, sums)
    one = jitted.eval_shape(*chunk_at(0), sums)
    s, by_row = jax.tree.map(
        lambda x: like_count(jnp.zeros((rows, *x.shape[1:]), x.dtype)), one[:2]
    )
    if size == rows:
        return after(0, Done(s, by_row, sums))
    return lax.while_loop(
        lambda state: state[0] > 0,
        lambda state: (state[0] - 1, after(state[0] - 1, state[1])),
        (chunks, Done(s, by_row, sums)),
    )[1]


def even_chunk(rows: int, most: int, multiple: int) -> int:
    """The least size that takes no more chunks than `most` does, as a `multiple` if that can be."""
    size = -(-rows // -(-rows // most))
    return min(-(-size // multiple) * multiple, most, rows)


def rows_of(x: Array, index: Array) -> Array:
    return x.at[index].get(unique_indices=True, mode="promise_in_bounds")


def _with_rows(x: Array, index: Array, rows: Array) -> Array:
    return x.at[index].set(rows, unique_indices=True, mode="promise_in_bounds")


def padded(job: Job, classes: int, features: int, run: Callable[[Job], Done]) -> Done:
    """`run(job)` with that many more classes and features, which change no result."""
    if not classes and not features:
        return run(job)
    head, arrays = job.head, records.named(job)
    extra = {name: {dim: classes} for name, dim in job.class_dims().items()}
    extra["forward_pass.source.hidden"] = {-1: features}
    extra["forward_pass.source.matrix"][-3 - head.class_axis] = features
    for name, sizes in extra.items():
        widths = [(0, sizes.get(dim, 0)) for dim in range(-arrays[name].ndim, 0)]
        arrays[name] = jnp.pad(arrays[name], widths)
    job = records.only(job, arrays)
    if classes:
        scoring = job.forward_pass.scoring.padded_from(head.logits_type()[1])
        job = job.replace(forward_pass=job.forward_pass.replace(scoring=scoring))

    def cut(gradients: Named) -> Named:
        return {n: x[*map(slice, getattr(head, n).shape)] for n, x in gradients.items()}

    done = run(job)
    return done._replace(by_row=cut(done.by_row), sums=cut(done.sums))
