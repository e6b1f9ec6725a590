"""Pads a job's classes and features, which changes no result."""

from collections.abc import Callable

import jax.numpy as jnp

from jax_ops._core import Named, records
from jax_ops._linear.job import Job, Results


def run_padded(
    job: Job, classes: int, feature_multiple: int, run: Callable[[Job], Results]
) -> Results:
    """Runs the job with that many more classes, and with features that fill whole multiples.

    It slices the padding off the gradients.
    """
    features = {name: -head.hidden.shape[-1] % feature_multiple for name, head in job.heads.items()}
    if not classes and not any(features.values()):
        return run(job)
    head, arrays = job.head, records.named_leaves(job)
    extra = {name: {dim: classes} for name, dim in job.class_dims().items()}
    for name, count in features.items():
        extra[f"forward_pass.{name}.hidden"] = {-1: count}
        extra[f"forward_pass.{name}.matrix"][job.heads[name].feature_axis] = count
    for name, sizes in extra.items():
        widths = [(0, sizes.get(dim, 0)) for dim in range(-arrays[name].ndim, 0)]
        arrays[name] = jnp.pad(arrays[name], widths)
    job = records.with_only_leaves(job, arrays)
    if classes:
        scoring = job.forward_pass.scoring.padded_from(head.classes)
        job = job.replace(forward_pass=job.forward_pass.replace(scoring=scoring))

    def unpadded(gradients: Named) -> Named:
        return {name: x[*map(slice, head.gradient_shape(name))] for name, x in gradients.items()}

    results = run(job)
    return results._replace(per_row=unpadded(results.per_row), summed=unpadded(results.summed))
