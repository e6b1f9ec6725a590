"""The planner as a table: a problem and its devices go in, and a plan comes out."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops._linear.devices import Devices, Gpu
from jax_ops._linear.job import BackwardJob, Job
from jax_ops._linear.plan import plan_job
from jax_ops._linear.projection import Projection
from jax_ops._linear.routes.tensor_cores.backward_matmuls import KernelMatmuls
from jax_ops._linear.routes.tensor_cores.kernels import Kernels
from jax_ops._loss.operators import ForwardPass
from jax_ops._loss.scores import Scoring
from jax_ops._row_losses.cross_entropy import CrossEntropy
from jax_ops._row_losses.distillation import Distillation
from jax_ops._row_losses.log_probs import LogProbs

pytestmark = [pytest.mark.quick, pytest.mark.jax_dependent]

NO_MESH = AbstractMesh((), ())
H100 = Gpu.of("hopper", 132)
ON_H100 = Devices(NO_MESH, "cuda", gpu=H100, has_kernels=True)
ON_A100 = ON_H100._replace(gpu=Gpu.of("ampere", 108))
ON_B200 = ON_H100._replace(gpu=None)
ON_CPU = Devices(NO_MESH, "cpu")
SCALAR = ShapedArray((), np.float32)
PLAIN = CrossEntropy(SCALAR, SCALAR, None, 0.0, False)
SMOOTHED = PLAIN.replace(smoothing_mass=SCALAR)
KL = Distillation(SCALAR, 0, False, 0.5, 0.5)


def on_mesh(shape, kind=AxisType.Auto):
    mesh = AbstractMesh(shape, ("x", "y"), (kind, kind))
    return ON_H100._replace(mesh=mesh, auto_devices=mesh.size if kind == AxisType.Auto else 1)


def job_of(
    rows=(8192,),
    features=1024,
    classes=151936,
    dtype="bfloat16",
    wrt=("hidden", "matrix"),
    *,
    loss=PLAIN,
    ids=0,
    softcap=0.0,
    temperature=None,
    backward=False,
    mesh=NO_MESH,
    hidden_spec=(),
    matrix_spec=(),
    **options,
):
    """Returns an abstract job. By default it is the mean loss and gradients of a small Qwen."""

    def aval(shape, spec):
        return ShapedArray(shape, jnp.dtype(dtype), sharding=NamedSharding(mesh, P(*spec)))

    matrix_shape = (classes, features) if options.get("transposed") else (features, classes)
    arrays = aval((*rows, features), hidden_spec), aval(matrix_shape, matrix_spec), None
    head = Projection(*arrays, False, jnp.dtype(dtype), np.dtype("f4"), None, None, None, "1")
    forward_pass = ForwardPass(
        head.replace(**options),
        ShapedArray(rows, np.int32),
        loss,
        Scoring(softcap, temperature),
        ShapedArray((*rows, ids), np.int32) if ids else None,
        head if isinstance(loss, Distillation) else None,
    )
    common = forward_pass, tuple((name, jnp.dtype(dtype)) for name in wrt), None
    return BackwardJob(*common, (), ()) if backward else Job(*common)


@pytest.mark.parametrize(
    ("problem", "devices", "route", "reason"),
    [
        ({}, ON_H100, "hopper", None),
        ({"loss": SMOOTHED, "softcap": 30.0}, ON_H100, "hopper", None),
        ({"loss": LogProbs(True), "ids": 2, "temperature": SCALAR}, ON_H100, "hopper", None),
        ({"rows": (1000,), "classes": 20000}, ON_H100, "hopper", None),
        ({"rows": (1000,), "classes": 19999}, ON_H100, "xla", "only 19,999,000 logits"),
        ({"rows": (1000,), "classes": 40000}, on_mesh((4, 1)), "xla", "only 10,000,000 logits"),
        ({}, ON_B200, "xla", "need an Ampere, Ada or Hopper GPU"),
        ({}, ON_CPU, "xla", "need an Ampere, Ada or Hopper GPU"),
        ({}, ON_H100._replace(has_kernels=False), "xla", "JAX_OPS_CUDA_ARCHITECTURES"),
        ({}, ON_H100._replace(is_export=True), "xla", "exported"),
        ({"tensor_cores": "0"}, ON_H100, "xla", "JAX_OPS_TENSOR_CORES"),
        ({}, ON_A100, "ampere", None),
        ({"dtype": "float16"}, ON_H100, "hopper", None),
        ({"dtype": "float32"}, ON_H100, "xla", "in float32.*compute_dtype"),
        ({"logits_dtype": jnp.dtype("bfloat16")}, ON_H100, "xla", "logits_dtype is bfloat16"),
        ({"loss": KL}, ON_H100, "hopper", None),
        ({"loss": KL, "compute_dtype": np.dtype("f4")}, ON_H100, "xla", "in float32"),
        ({"loss": KL.replace(divergence=2)}, ON_H100, "xla", "JSD"),
        ({"loss": KL}, ON_A100, "xla", "only for Hopper"),
        ({"loss": LogProbs(False), "ids": 256}, ON_A100, "ampere", None),
        ({"softcap": 129.0}, ON_H100, "xla", "softcap of at most 128"),
        ({"loss": LogProbs(True), "ids": 1, "softcap": 30.0}, ON_H100, "hopper", None),
        ({"loss": SMOOTHED, "softcap": 30.0, "temperature": SCALAR}, ON_H100, "hopper", None),
        ({}, Devices(NO_MESH), "partitioner", "formula"),
        ({"rows": ()}, ON_H100, "partitioner", "no dimension of rows"),
        ({"rows": (2**16, 2**15)}, ON_H100, "partitioner", "Split the call"),
        ({"rows": jax.export.symbolic_shape("b")}, ON_H100, "partitioner", "symbolic"),
        ({"vocabulary_axes": ("y",)}, ON_H100._replace(auto_devices=4), "partitioner", "set_mesh"),
        (
            {"hidden_spec": (None, "y")},
            on_mesh((2, 2), AxisType.Explicit),
            "partitioner",
            "Reshard",
        ),
        ({"explicit_axes": ("x",)}, on_mesh((2, 2)), "partitioner", "hides"),
    ],
)
def test_route_and_reason(problem, devices, route, reason):
    plan = plan_job(job_of(mesh=devices.mesh, **problem), devices)
    assert plan.route == route
    assert len(plan.reasons) == bool(reason)
    assert not reason or re.search(reason, plan.reasons[0])


def test_every_obstacle_is_named():
    plan = plan_job(job_of(dtype="float32", softcap=200.0), ON_B200)
    assert len(plan.reasons) == 3


NARROW_FLOAT32 = {"rows": (4096,), "features": 256, "dtype": "float32", "backward": True}


@pytest.mark.parametrize(
    ("problem", "devices", "chunks"),
    [
        # The entries are the rows, the rows of a shared forward matmul, and a deferred gradient.
        ({}, ON_H100, (8192, None, False)),
        ({"rows": (16384,)}, ON_H100, (8192, None, False)),
        ({"rows": (16384,), "wrt": ()}, ON_H100, (16384, None, False)),
        ({"rows": (16384,), "wrt": ("hidden",)}, ON_H100, (3328, None, False)),
        ({"backward": True}, ON_H100, (8192, 8192, False)),
        ({"backward": True, "rows": (16384,)}, ON_H100, (8192, None, False)),
        ({"loss": KL}, ON_H100, (4096, None, False)),
        ({"loss": KL, "backward": True}, ON_H100, (8192, 8192, False)),
        ({"backward": True, "is_transducer": True}, ON_H100, (2048, None, False)),
        ({"chunk_size": 3000}, ON_H100, (2816, None, False)),
        ({"chunk_size": 100}, ON_H100, (100, None, False)),
        ({"chunk_size": 4096, "vocabulary_axes": ()}, on_mesh((2, 2)), (1024, None, False)),
        ({}, ON_B200, (1177, None, False)),
        ({"wrt": ()}, ON_B200, (832, None, False)),
        ({"rows": (4096,), "backward": True}, ON_B200, (1024, 512, False)),
        ({"rows": (2048,)}, ON_B200, (512, None, True)),
        ({"rows": (1024,), "dtype": "float32"}, ON_B200, (1024, None, False)),
        (NARROW_FLOAT32, ON_H100, (4096, 4096, False)),
        (NARROW_FLOAT32 | {"features": 1024}, ON_H100, (1368, 1368, False)),
        ({"rows": (2048,), "features": 256, "classes": 16384}, ON_CPU, (256, None, False)),
        ({}, Devices(NO_MESH), (1024, None, False)),
        ({"rows": (2048,)}, Devices(NO_MESH), (1177, None, False)),
        ({"rows": (1024,)}, Devices(NO_MESH), (1024, None, False)),
    ],
)
def test_chunks(problem, devices, chunks):
    assert plan_job(job_of(mesh=devices.mesh, **problem), devices).chunks == chunks


@pytest.mark.parametrize(
    ("problem", "devices", "padding"),
    [
        ({}, ON_H100, (0, 8)),
        ({"classes": 50257, "features": 770}, ON_H100, (47, 8)),
        ({"classes": 50257, "transposed": True}, ON_A100, (47, 8)),
        ({"classes": 50257, "transposed": True}, ON_H100, (0, 8)),
        ({"classes": 50257}, ON_B200, (47, 1)),
        ({"classes": 50257, "rows": (100,), "dtype": "float32"}, ON_B200, (0, 1)),
        ({"classes": 50257}, ON_CPU, (0, 1)),
    ],
)
def test_alignment(problem, devices, padding):
    assert plan_job(job_of(**problem), devices).padding == padding


AUTO, EXPLICIT = on_mesh((2, 2)), on_mesh((2, 2), AxisType.Explicit)


@pytest.mark.parametrize(
    ("problem", "devices", "row_axes", "class_axes", "class_padding"),
    [
        ({}, on_mesh((4, 1)), ("x",), (), 0),
        ({}, ON_H100._replace(auto_devices=4), ("devices",), (), 0),
        ({"rows": (8191,)}, on_mesh((4, 1)), (), ("x",), 0),
        ({}, AUTO, (), ("y", "x"), 0),
        ({"classes": 4096}, AUTO, ("x", "y"), (), 0),
        ({"classes": 50258}, AUTO, ("x",), ("y",), 0),
        ({"classes": 50257}, AUTO, (), ("y", "x"), 15),
        ({"vocabulary_axes": ("y",)}, AUTO, ("x",), ("y",), 0),
        ({"vocabulary_axes": ()}, AUTO, ("x", "y"), (), 0),
        ({"hidden_spec": ("x",), "matrix_spec": (None, "y")}, EXPLICIT, ("x",), ("y",), 0),
        ({"hidden_spec": ("x",), "matrix_spec": (None, "x")}, EXPLICIT, ("x",), (), 0),
    ],
)
def test_layout(problem, devices, row_axes, class_axes, class_padding):
    layout = plan_job(job_of(mesh=devices.mesh, **problem), devices).layout
    assert (layout.row_axes, *layout[2:]) == (row_axes, class_axes, class_padding)


@pytest.mark.parametrize(
    ("rows", "sizes", "devices", "route", "loop"),
    [
        # The loop is the axes that split the instances, and the batch size of each level.
        (2048, (8,), ON_H100, "hopper", ((), (None,))),
        (2048, (2, 4), ON_H100, "hopper", ((), (None, None))),
        (2048, (8,), on_mesh((4, 1)), "hopper", (("x",), (None,))),
        (2048, (8,), AUTO, "xla", ((), (None,))),
        (16, (4,), ON_H100, "partitioner", None),
        (64, (64,), ON_H100, "partitioner", ((), (4,))),
        (2048, (8,), EXPLICIT, "partitioner", None),
    ],
)
def test_vmap(rows, sizes, devices, route, loop):
    job = job_of((rows,), 64, 32768, mesh=devices.mesh)
    plan = plan_job(job, devices, sizes)
    assert (plan.route, plan.vmap_loop and plan.vmap_loop[1:]) == (route, loop)


@pytest.mark.parametrize(("multiprocessors", "k_splits"), [(132, 2), (114, 3), (78, 2), (64, 1)])
def test_split_k_follows_the_number_of_multiprocessors(multiprocessors, k_splits):
    job = job_of()
    kernels = Kernels(job, SCALAR, SCALAR, H100._replace(multiprocessors=multiprocessors))
    assert KernelMatmuls(kernels)._k_splits(1024, 8192, 151936, min_waves=3) == k_splits
