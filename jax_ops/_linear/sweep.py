"""Visits only the rows that a job needs, in one program for every mask."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, avals, records
from jax_ops._linear.job import Done, Job
from jax_ops._loss.operators import SKIP_ROW

# Logits smaller than this are not worth the time that a sum across chunks costs.
CHUNK_BYTES = 2**30
# The most that a device holds of all its rows at once, where that saves time.
ALL_ROWS_BYTES = 2**32
# Takes some rows, how many of the first of them are needed, the sums so far and the cache so far.
Step = Callable[[Job, Array, Named, Named], Done]


def needed_rows_first(job: Job, needed: Array, run: Callable[[Job, Array], Done]) -> Done:
    """`run(job, count)` with the `count` needed rows in front. The others' results are 0."""
    index = jnp.arange(len(needed), dtype=np.int32)
    so_far = jnp.cumsum(needed, dtype=np.int32)
    place = jnp.where(needed, so_far - 1, so_far[-1] + index - so_far)
    order = with_rows(jnp.zeros_like(place), place, index)
    job = job.with_label(jnp.where(needed, job.measure.label, SKIP_ROW))
    done = run(job.map_rows(lambda x: rows_of(x, order)).replace(order=order), so_far[-1])

    def back(x: Array) -> Array:
        return jnp.where(jnp.expand_dims(needed, range(1, x.ndim)), rows_of(x, place), 0)

    s, by_row = jax.tree.map(back, (done.statistics, done.by_row))
    return done._replace(statistics=s, by_row=by_row)


def in_chunks(job: Job, count: Array, size: int, step: Step, sums: Named, cache: Named) -> Done:
    """Runs `step` on as many chunks of `size` rows as the first `count` rows take."""
    rows, jitted = len(job.measure.label), jax.jit(step, inline=True)

    def arguments(number: Array, so_far: Done) -> tuple[Array, tuple]:
        # The last chunk may overlap the one before, which runs later and overwrites those rows.
        start = jnp.minimum(number * size, rows - size)
        chunk = job.map_rows(lambda x: lax.dynamic_slice_in_dim(x, start, size))
        own = start + jnp.arange(size, dtype=np.int32) >= number * size
        chunk = chunk.with_label(jnp.where(own, chunk.measure.label, SKIP_ROW))
        return start, (chunk, jnp.minimum(count - start, size), so_far.sums, so_far.cache)

    def body(state: tuple[Array, Done]) -> tuple[Array, Done]:
        number, so_far = state[0] - 1, state[1]
        start, given = arguments(number, so_far)
        done = jitted(*given)
        s, by_row = jax.tree.map(
            lambda whole, x: lax.dynamic_update_slice_in_dim(whole, x, start, 0),
            (so_far.statistics, so_far.by_row),
            (done.statistics, done.by_row),
        )
        return number, done._replace(statistics=s, by_row=by_row)

    def like_count(x: Array) -> Array:
        return avals.varying_together(x, count)[0]

    empty = Done(None, {}, *jax.tree.map(like_count, (sums, cache)))
    one = jitted.eval_shape(*arguments(count, empty)[1])
    s, by_row = jax.tree.map(
        lambda x: like_count(jnp.zeros((rows, *x.shape[1:]), x.dtype)), (one.statistics, one.by_row)
    )
    start = -(-count // size), empty._replace(statistics=s, by_row=by_row)
    return lax.while_loop(lambda state: state[0] > 0, body, start)[1]


def even_chunk(rows: int, most: int, multiple: int) -> int:
    """The least size that takes no more chunks than `most` does, as a `multiple` if that can be."""
    size = -(-rows // -(-rows // most))
    return min(-(-size // multiple) * multiple, most, rows)


def rows_of(x: Array, index: Array) -> Array:
    return x.at[index].get(unique_indices=True, mode="promise_in_bounds")


def with_rows(x: Array, index: Array, rows: Array) -> Array:
    return x.at[index].set(rows, unique_indices=True, mode="promise_in_bounds")


def padded(job: Job, classes: int, features: int, run: Callable[[Job], Done]) -> Done:
    """`run(job)` with that many more classes and features, which change no result."""
    if not classes and not features:
        return run(job)
    head, arrays = job.head, records.named(job)
    extra = {name: {dim: classes} for name, dim in job.class_dims().items()}
    extra["measure.source.hidden"] = {-1: features}
    extra["measure.source.matrix"][-3 - head.class_axis] = features
    for name, sizes in extra.items():
        widths = [(0, sizes.get(dim, 0)) for dim in range(-arrays[name].ndim, 0)]
        arrays[name] = jnp.pad(arrays[name], widths)
    job = records.only(job, arrays)
    if classes:
        scoring = job.measure.scoring.padded_from(head.logits_type()[1])
        job = job.replace(measure=job.measure.replace(scoring=scoring))

    def cut(gradients: Named) -> Named:
        return {n: x[*map(slice, getattr(head, n).shape)] for n, x in gradients.items()}

    done = run(job)
    return done._replace(by_row=cut(done.by_row), sums=cut(done.sums))
