"""Pads a job's classes and features, which changes no result."""

from collections.abc import Callable

import jax.numpy as jnp

from jax_ops._core import Named, records
from jax_ops._linear.job import Job, Results


def run_padded(job: Job, classes: int, features: int, run: Callable[[Job], Results]) -> Results:
    """Runs the job with that many more classes and features, and slices them off the gradients."""
    if not classes and not features:
        return run(job)
    head, arrays = job.head, records.named_leaves(job)
    extra = {name: {dim: classes} for name, dim in job.class_dims().items()}
    extra["forward_pass.source.hidden"] = {-1: features}
    extra["forward_pass.source.matrix"][-1 if head.transposed else -2] = features
    for name, sizes in extra.items():
        widths = [(0, sizes.get(dim, 0)) for dim in range(-arrays[name].ndim, 0)]
        arrays[name] = jnp.pad(arrays[name], widths)
    job = records.with_only_leaves(job, arrays)
    if classes:
        scoring = job.forward_pass.scoring.padded_from(head.classes)
        job = job.replace(forward_pass=job.forward_pass.replace(scoring=scoring))

    def unpadded(gradients: Named) -> Named:
        return {name: x[*map(slice, getattr(head, name).shape)] for name, x in gradients.items()}

    results = run(job)
    return results._replace(per_row=unpadded(results.per_row), summed=unpadded(results.summed))
