"""Decides how a job runs: its layout on the mesh, its route and its chunks.

`plan_job` is a pure function of shapes, dtypes, options and a description of the devices. No other
code chooses a route, and `jax_ops.explain` shows what it chose.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from jax_ops._core import avals
from jax_ops._linear import adapter, chunk_sizes, mesh_layout
from jax_ops._linear.devices import Devices, Gpu
from jax_ops._linear.job import Job
from jax_ops._linear.mesh_layout import MeshLayout
from jax_ops._row_losses.cross_entropy import CrossEntropy
from jax_ops._row_losses.distillation import DIVERGENCES, Distillation
from jax_ops._row_losses.log_probs import LogProbs

# With fewer logits per device, launching the route's many small kernels costs more than it saves.
MIN_TENSOR_CORE_LOGITS = 20_000_000
# Up to this soft cap, the kernels' tanh is off by at most 3e-5 in a score.
_MAX_TENSOR_CORE_SOFTCAP = 128


class VmapLoop(NamedTuple):
    """Runs the instances of a vmap in turn, so that only one of them holds logits at a time."""

    mesh: AbstractMesh
    axes: mesh_layout.Axes  # These mesh axes share out the outermost vmap's instances.
    # There is one loop for each entry, from the outermost vmap on. An entry says how many instances
    # an iteration takes, or is None for a single one. Any further vmaps stay vmaps.
    batch_sizes: tuple[int | None, ...]


class Plan(NamedTuple):
    route: str  # This is "hopper", "ampere", "xla" or "partitioner".
    # These sentences say why no faster route is taken. The fastest route has none.
    reasons: tuple[str, ...]
    layout: MeshLayout
    chunks: chunk_sizes.Chunks
    gpu: Gpu | None = None  # Only a tensor-core route has one.
    # To align the matmuls' operands, each device pads its classes by the first number, and its
    # features to a multiple of the second.
    padding: tuple[int, int] = (0, 1)
    vmap_loop: VmapLoop | None = None
    transposes_hidden: bool = False  # See the field of this name in Head.


def plan_job(
    job: Job, devices: Devices, vmap_shape: avals.Shape = (), vmap_axes: avals.Axes = None
) -> Plan:
    """Plans an abstract job, whose arrays are only shapes and dtypes.

    If the job is one instance of some vmaps, `vmap_shape` has their sizes, and `vmap_axes` has the
    Explicit mesh axes that split the outermost one.
    """
    job = adapter.abstract_joined(job)
    head, mesh = job.head, devices.mesh
    if any(map(jax.export.is_symbolic_dim, (*vmap_shape, *head.hidden.shape, head.classes))):
        reason = "A shape is symbolic, so the rows cannot be divided into chunks."
        return Plan("partitioner", (reason,), MeshLayout(mesh), chunk_sizes.Chunks(head.rows.size))
    if mesh.empty and devices.auto_devices > 1:
        mesh = AbstractMesh((devices.auto_devices,), ("devices",), (AxisType.Auto,))
    if vmap_shape:
        return _plan_vmap(job, devices, mesh, vmap_shape, avals.axes_in(vmap_axes))
    if reasons := _layout_obstacles(job, devices):
        return _plan_partitioner(job, devices, *reasons)

    layout = mesh_layout.choose_layout(head, mesh)
    row_shards = avals.shard_count(mesh, layout.row_axes)
    rows = head.rows.size // row_shards
    classes = (head.classes + layout.class_padding) // avals.shard_count(mesh, layout.class_axes)
    job = job.with_head(chunk_size=head.chunk_size and max(head.chunk_size // row_shards, 1))
    local = _with_sizes(job, (rows,), classes)
    reasons, alignment = _tensor_core_obstacles(local, devices), -classes % 64 if classes % 8 else 0
    if (gpu := devices.gpu) and not reasons:
        # The rows of every operand must be a multiple of 16 bytes. Classes that need padding for
        # that are padded to whole cache lines.
        is_aligned = gpu.has_tma and all(x.transposed for x in job.heads.values())
        padding = 0 if is_aligned else alignment, 8
        return Plan(gpu.route, (), layout, chunk_sizes.for_tensor_cores(local, gpu), gpu, padding)

    # cuBLAS is several times slower on rows that are not aligned to 16 bytes. In float32 it loses
    # less, and with few rows it loses less than the padded copy of the matrix would cost.
    is_worth_a_copy = (
        head.compute_dtype.itemsize == 2 or rows >= chunk_sizes.MIN_MATMUL_ROWS["cuda"]
    )
    alignment = alignment if devices.platform == "cuda" and is_worth_a_copy else 0
    padded = _with_sizes(job, (rows,), classes + alignment)
    chunks = chunk_sizes.for_xla(padded, str(devices.platform))
    # The TensorFloat-32 instructions need the summed dimension to be contiguous. In the matmul for
    # the matrix's gradient that is so for neither operand, and cuBLAS takes half as long again.
    transposes = devices.platform == "cuda" and head.compute_dtype == np.float32
    return Plan("xla", reasons, layout, chunks, None, (alignment, 1), transposes_hidden=transposes)


def _layout_obstacles(job: Job, devices: Devices) -> tuple[str, ...]:
    """Says what keeps the job from running as a loop over each device's own rows."""
    head, mesh = job.head, devices.mesh
    obstacles = {
        "Only the formula in jax.numpy covers this. On a GPU or the CPU that is so for forward "
        "mode, for second derivatives, and for derivatives with respect to a teacher or to an "
        "option other than weights. Apply stop_gradient to whatever needs no gradient.": (
            devices.platform is None
        ),
        "vocabulary_axes names axes of a mesh that the call cannot see. Use jax.set_mesh.": (
            mesh.empty and devices.auto_devices > 1 and head.vocabulary_axes
        ),
        "hidden has no dimension of rows. Pass it as [1, H].": not head.rows.shape,
        "There are 2^31 rows or more. Split the call.": head.rows.size > np.iinfo(np.int32).max,
        "An Explicit mesh axis splits the last dimension of hidden. Reshard hidden.": (
            mesh_layout.split_axes(mesh, avals.spec_of(head.hidden)[-1])
        ),
        "The call is inside a derivative's formula, which hides what the Explicit axes split.": (
            {*head.explicit_axes} & {*mesh_layout.split_axes(mesh, mesh.auto_axes)}
        ),
    }
    return tuple(reason for reason, applies in obstacles.items() if applies)


def _tensor_core_obstacles(job: Job, devices: Devices) -> tuple[str, ...]:
    """Says what keeps one device's share of a job off the tensor-core kernels."""
    loss, scoring, gpu = job.forward_pass.loss, job.forward_pass.scoring, devices.gpu
    logits, heads = job.head.rows.size * job.head.classes, job.heads.values()
    wide_matmuls = [str(x.compute_dtype) for x in heads if x.compute_dtype.itemsize != 2]
    rounded_logits = [str(x.logits_dtype) for x in heads if x.logits_dtype != np.float32]
    obstacles = {
        "The tensor-core kernels need an Ampere, Ada or Hopper GPU, or an sm_120 one.": gpu is None,
        "This build has no tensor-core kernels for this GPU. Reinstall it with "
        "JAX_OPS_CUDA_ARCHITECTURES unset.": gpu and not devices.has_kernels,
        "JAX_OPS_TENSOR_CORES is 0. Unset it.": job.head.tensor_cores == "0",
        "An exported program must run on any GPU.": devices.is_export,
        f"The matmuls are in {' and '.join(dict.fromkeys(wide_matmuls))}. The tensor-core kernels "
        "need bfloat16 or float16 operands, or compute_dtype=jnp.bfloat16.": wide_matmuls,
        f"logits_dtype is {' and '.join(dict.fromkeys(rounded_logits))}. The tensor-core kernels "
        "need float32.": rounded_logits,
        "hidden has no features.": any(x.hidden.shape[-1] == 0 for x in heads),
        "This loss has no tensor-core kernel.": (
            type(loss) not in (CrossEntropy, LogProbs, Distillation)
        ),
        "The JSD has no tensor-core kernel.": (
            isinstance(loss, Distillation) and DIVERGENCES[loss.divergence] == "jsd"
        ),
        "Distillation has tensor-core kernels only for Hopper.": (
            isinstance(loss, Distillation) and gpu and gpu.route != "hopper"
        ),
        f"The tensor-core kernels take a softcap of at most {_MAX_TENSOR_CORE_SOFTCAP}.": (
            max(scoring.softcap, scoring.teacher_softcap) > _MAX_TENSOR_CORE_SOFTCAP
        ),
        f"A device has only {logits:,} logits. The tensor-core kernels pay from "
        f"{MIN_TENSOR_CORE_LOGITS:,} on.": logits < MIN_TENSOR_CORE_LOGITS,
    }
    return tuple(reason for reason, applies in obstacles.items() if applies)


def _plan_partitioner(job: Job, devices: Devices, *reasons: str) -> Plan:
    chunks = chunk_sizes.for_partitioner(job, avals.non_manual_devices(devices.mesh))
    return Plan("partitioner", reasons, MeshLayout(devices.mesh), chunks)


def _plan_vmap(
    job: Job, devices: Devices, mesh: AbstractMesh, shape: avals.Shape, axes: mesh_layout.Axes
) -> Plan:
    """Plans a vmap that is more than extra rows, such as one for per-example gradients."""
    head, budget = job.head, chunk_sizes.MIN_CHUNK_BYTES[str(devices.platform)]
    logits_bytes = head.rows.size * chunk_sizes.bytes_per_row(job, with_dlogits=bool(job.wrt))
    gradient_bytes = chunk_sizes.sum_bytes(job) * ("matrix" in job.wrt)
    too_small = (
        "A vmap maps the kernel, or needs its gradient for each instance, and the instances are "
        "too few or too small to run one at a time. If the sum of their gradients will do, put "
        "the vmap inside jax.grad."
    )

    def instance_bytes(level: int) -> int:
        return math.prod(shape[level + 1 :]) * (logits_bytes + gradient_bytes)

    # Without a loop all the logits are held. A loop holds one instance's logits and gradient.
    loop_bytes = max(budget, instance_bytes(0)) * avals.non_manual_devices(mesh)
    if math.prod(shape) * logits_bytes <= loop_bytes:
        return _plan_partitioner(job, devices, too_small)
    if avals.shard_count(mesh, mesh.explicit_axes) > avals.shard_count(mesh, axes):
        reason = "Under this vmap, Explicit mesh axes split more than the instances. Use Auto axes."
        return _plan_partitioner(job, devices, reason)

    # The Auto axes share out the instances, unless the default layout would give them the classes.
    auto_axes = mesh_layout.split_axes(mesh, mesh.auto_axes)
    splits_classes = (
        head.vocabulary_axes is None
        and len(auto_axes) > 1
        and mesh_layout.prefers_split_classes(head, math.prod(shape) * head.rows.size, head.classes)
    )
    if not splits_classes:
        free = [axis for axis in auto_axes if axis not in (head.vocabulary_axes or ())]
        axes += mesh_layout.dividing_axes(mesh, free, shape[0] // avals.shard_count(mesh, axes))
    shards, batch_sizes = avals.shard_count(mesh, axes), []
    for level, count in enumerate((shape[0] // shards, *shape[1:])):
        fitting = range(2, min(budget // max(instance_bytes(level), 1), count) + 1)
        batch_sizes.append(max((size for size in fitting if count % size == 0), default=None))
        if batch_sizes[-1]:
            break

    # Inside the loop, the axes that split the instances are Manual, and the others are Auto.
    loop = VmapLoop(mesh, axes if shards > 1 else (), tuple(batch_sizes))
    types = {
        a: AxisType.Manual if a in loop.axes else AxisType.Auto
        for a in (*mesh.explicit_axes, *loop.axes)
    }
    devices = devices._replace(mesh=(mesh if loop.axes else devices.mesh).update_axis_types(types))
    job = _with_sizes(job, head.rows.shape, head.classes)
    plan = _plan_partitioner(job, devices, too_small) if batch_sizes[-1] else plan_job(job, devices)
    return plan._replace(vmap_loop=loop)


def _with_sizes(job: Job, rows: avals.Shape, classes: int) -> Job:
    """Returns the abstract job with a head of these sizes, which no Explicit axis splits."""
    head, features = job.head, job.head.hidden.shape[-1]
    matrix_shape = (classes, features) if head.transposed else (features, classes)
    hidden = avals.with_shape_and_spec(head.hidden, (*rows, features), ())
    return job.with_head(
        hidden=hidden, matrix=avals.with_shape_and_spec(head.matrix, matrix_shape, ())
    )
