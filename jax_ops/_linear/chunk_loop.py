"""Loops over chunks of only the rows that a job needs. One compiled program serves every mask.

A row is needed unless its label is ignored, or its weight or its cotangent is 0. The needed rows
are gathered to the front, and the number of iterations is computed on the device.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, avals
from jax_ops._linear.job import Job, Results
from jax_ops._loss.operators import SKIP_ROW


class Chunk(NamedTuple):
    job: Job  # Its rows that are not needed have the label SKIP_ROW.
    row_indices: Array  # These say where each of its rows is among the device's.
    row_limit: Array  # No row from this one on is needed. Earlier rows may be skipped too.
    runs_first: Array  # No chunk has run before it.


def over_needed_rows(
    job: Job, needed: Array, size: int, step: Callable[[Chunk, Named], Results], sums: Named
) -> Results:
    """Runs `step` on chunks of `size` rows, until it has seen all the `needed` ones.

    `step` also takes the running sums, which start as `sums`, and returns them with its chunk
    added. It runs at least once. The results of the rows that are not needed are 0.
    """
    rows, jitted_step = len(needed), jax.jit(step, inline=True)
    # `order` is a stable partition of the rows, with the needed ones first.
    index, needed_so_far = jnp.arange(rows, dtype=np.int32), jnp.cumsum(needed, dtype=np.int32)
    count = needed_so_far[-1]
    chunks = jnp.maximum(-(-count // size), 1)
    position = jnp.where(needed, needed_so_far - 1, count + index - needed_so_far)
    order = _scatter_rows(jnp.zeros_like(position), position, index)

    def chunk_at(number: Array | int) -> Chunk:
        # The last chunk is moved back if it would pass the end. It skips the rows that it then has
        # in common with the chunk before it. That one runs later, and overwrites their results.
        start = jnp.minimum(number * size, rows - size).astype(np.int32)
        positions, indices = start + index[:size], lax.dynamic_slice_in_dim(order, start, size)
        chunk = job.map_rows(lambda x: gather_rows(x, indices))
        is_needed = (positions >= number * size) & (positions < count)
        chunk = chunk.with_label(jnp.where(is_needed, chunk.forward_pass.label, SKIP_ROW))
        return Chunk(chunk, indices, jnp.minimum(count - start, size), chunks - 1 == number)

    def with_chunk(number: Array | int, results: Results) -> Results:
        chunk = chunk_at(number)
        new, is_needed = (
            jitted_step(chunk, results.summed),
            chunk.job.forward_pass.label != SKIP_ROW,
        )

        def scattered(all_rows: Array, x: Array) -> Array:
            x = jnp.where(avals.expand_trailing(is_needed, x), x, 0)
            return _scatter_rows(all_rows, chunk.row_indices, x)

        statistics, per_row = jax.tree.map(scattered, results[:2], new[:2])
        return Results(statistics, per_row, new.summed)

    def varying(x: Array) -> Array:
        # Under shard_map, a loop's carry must start out varying over the axes that it will vary
        # over.
        return avals.match_varying_axes(x, count)[0]

    sums = jax.tree.map(varying, sums)
    statistics, per_row = jax.tree.map(
        lambda x: varying(jnp.zeros((rows, *x.shape[1:]), x.dtype)),
        jitted_step.eval_shape(chunk_at(0), sums)[:2],
    )
    if size == rows:
        return with_chunk(0, Results(statistics, per_row, sums))
    # The loop counts down, from the last chunk to the first.
    return lax.while_loop(
        lambda state: state[0] > 0,
        lambda state: (state[0] - 1, with_chunk(state[0] - 1, state[1])),
        (chunks, Results(statistics, per_row, sums)),
    )[1]


def gather_rows(x: Array, indices: Array) -> Array:
    return x.at[indices].get(unique_indices=True, mode="promise_in_bounds")


def _scatter_rows(x: Array, indices: Array, rows: Array) -> Array:
    return x.at[indices].set(rows, unique_indices=True, mode="promise_in_bounds")
