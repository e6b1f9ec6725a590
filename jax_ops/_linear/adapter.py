"""Joins a head's adapter to its matrix, so that a route sees one matmul along all the features.

The two are separate operands only so that JAX can tell which of them needs a gradient. Under LoRA
the matrix is frozen, and the matmul for the gradient then covers only the adapter's few features.
"""

from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from jax_ops._core import avals
from jax_ops._linear.head import Head
from jax_ops._linear.job import Job, Results


def run_joined(job: Job, run: Callable[[Job], Results]) -> Results:
    """Runs the job with no adapters, and splits the joined matrix's gradient."""

    def concatenated(head: Head) -> Array:
        return jnp.concatenate(
            [head.matrix, cast(Array, head.adapter)], head.feature_axis, dtype=head.compute_dtype
        )

    joined, head = _joined(job, concatenated), job.head
    results = run(joined)
    if head.adapter is None or "matrix" not in joined.wrt:
        return results
    summed, axis = {**results.summed}, head.feature_axis
    split = head.matrix.shape[axis] - joined.head.frozen_features
    gradient = summed.pop("matrix")
    for name, start, end in ("matrix", 0, split), ("adapter", split, None):
        if name in job.wrt:
            summed[name] = lax.slice_in_dim(gradient, start, end, axis=axis).astype(job.wrt[name])
    return results._replace(summed=summed)


def abstract_joined(job: Job) -> Job:
    """Returns the job that `run_joined` would run, for an abstract job."""

    def widened(head: Head) -> Array:
        shape = [*head.matrix.shape]
        shape[head.feature_axis] = head.hidden.shape[-1]
        return avals.with_shape_and_spec(head.matrix, shape, avals.spec_of(head.matrix))

    return _joined(job, widened)


def _joined(job: Job, join: Callable[[Head], Array]) -> Job:
    def without_adapter(head: Head) -> Head:
        return head if head.adapter is None else head.replace(matrix=join(head), adapter=None)

    joined, dtypes = job.map_heads(without_adapter), job.wrt
    if "adapter" not in dtypes:
        return joined
    if "matrix" not in dtypes:
        # A multiple of 8 keeps the remaining features aligned.
        features = job.head.matrix.shape[job.head.feature_axis]
        joined = joined.with_head(frozen_features=features // 8 * 8)
    dtypes["matrix"] = jnp.promote_types(dtypes.get("matrix", dtypes["adapter"]), dtypes["adapter"])
    del dtypes["adapter"]
    return joined.replace(gradient_dtypes=tuple(dtypes.items()))
