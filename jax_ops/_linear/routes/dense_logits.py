"""The steps of the two routes that put a chunk's logits in memory, for the row kernels to read."""

from collections.abc import Iterable

from jax import Array

from jax_ops._core import Named
from jax_ops._linear.job import BackwardJob, Job, ReducedLossJob
from jax_ops._loss.logits import Logits
from jax_ops._loss.operators import BackwardPass, ReducedLoss, SinglePass, Statistics


def forward(job: Job) -> Named:
    """Returns the logits, as "source", and any teacher's, as "teacher"."""
    return {name: head.logits() for name, head in job.heads.items()}


def loss(job: Job, logits: Named) -> tuple[Statistics | None, Array | None]:
    """Returns the statistics and dlogits, each only if the job asks for it."""
    source = Logits(logits["source"], dlogits_dtype=job.head.dlogits_dtype)
    teacher = Logits(logits["teacher"]) if "teacher" in logits else None
    op, wrt = job.forward_pass.replace(source=source, teacher=teacher), ("logits",)
    if isinstance(job, BackwardJob):
        return None, BackwardPass(op, job.statistics, job.cotangents, wrt).bind()["logits"]
    if isinstance(job, ReducedLossJob) and job.class_shard is None:
        s, gradients = SinglePass(ReducedLoss(op, job.weights, job.aux_statistics), wrt).bind()
        return s, gradients["logits"]
    s = op.loss.run_passes(
        lambda loss: job.merged_across_shards(loss, op.replace(loss=loss).bind())
    )
    return s, BackwardPass(op, s, job.cotangents_of(s), wrt).bind()["logits"] if job.wrt else None


def backward(job: Job, dlogits: Array | None, wrt: Iterable[str], sums: Named) -> Named:
    """Returns the gradients of the arrays `wrt`, each added to any running sum in `sums`."""
    if dlogits is None:
        return {}
    dtypes = job.wrt | {name: x.dtype for name, x in sums.items()}
    gradients = {name: job.head.gradient(name, dlogits, dtypes[name]) for name in wrt}
    return gradients | {name: x + gradients[name] for name, x in sums.items()}
