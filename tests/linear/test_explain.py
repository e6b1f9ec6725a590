"""`jax_ops.explain` on programs as users write them, and the warning of the slowest route."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._core import backend
from jax_ops._linear.explain import plans_in

pytestmark = pytest.mark.jax_dependent


def shapes(rows=(256,), features=16, classes=512, dtype="float32"):
    return (
        jax.ShapeDtypeStruct((*rows, features), dtype),
        jax.ShapeDtypeStruct((features, classes), dtype),
        jax.ShapeDtypeStruct(rows, "int32"),
    )


def mean(hidden, kernel, labels, **options):
    return jax_ops.linear_cross_entropy(hidden, kernel, labels, reduction="mean", **options)


def step(loss):
    return jax.value_and_grad(loss, (0, 1))


def summary(plans):
    return [(plan.operator, plan.route) for plan in plans]


ONE_LOSS = [("linear_cross_entropy", "xla")]


@pytest.mark.quick
def test_a_record_and_its_table():
    plans = jax_ops.explain(step(partial(mean, chunk_size=64)), *shapes())
    [plan] = plans
    assert isinstance(plans, list)
    assert (plan.chunk_rows, plan.row_axes, plan.class_axes) == (64, (), ())
    assert "compute_dtype" in plan.reason
    header, first, *_ = str(plans).splitlines()
    assert header.split() == ["operator", "route", "chunk_rows", "row_axes", "class_axes", "reason"]
    assert first.split()[:5] == ["linear_cross_entropy", "xla", "64", "-", "-"]


def in_scan(hidden, kernel, labels):
    return jax.lax.map(lambda xs: mean(xs[0], kernel, xs[1]), (hidden[None], labels[None])).sum()


def mean_of_means(hidden, kernel, labels):
    return jax.vmap(mean, (0, None, 0))(
        hidden.reshape(2, -1, 16), kernel, labels.reshape(2, -1)
    ).mean()


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        (mean, shapes()),
        (step(mean), shapes()),
        (jax.grad(mean), shapes()),
        (step(mean), shapes(rows=(4,))),
        (step(mean), shapes(dtype="float16")),
        (step(lambda *xs: jax_ops.linear_cross_entropy(*xs).sum()), shapes()),
        (step(lambda *xs: mean(*xs, return_aux=True)[0]), shapes()),
        (step(jax.jit(mean)), shapes()),
        (step(in_scan), shapes()),
        (step(mean_of_means), shapes()),
    ],
    ids=[
        "value",
        "both",
        "gradient",
        "few_rows",
        "float16",
        "unreduced",
        "aux",
        "jit",
        "scan",
        "vmap",
    ],
)
def test_a_loss_and_its_gradient_are_one_record(program, arguments):
    assert summary(jax_ops.explain(program, *arguments)) == ONE_LOSS


def test_each_operator_in_the_order_of_the_program():
    def program(hidden, kernel, labels):
        lazy = jax_ops.lazy_logits(lambda: hidden @ kernel)
        return (
            jax_ops.log_probs(lazy, labels),
            jax_ops.linear_distillation_loss(hidden, kernel, hidden, kernel),
            jax_ops.softmax_cross_entropy(hidden @ kernel, labels),
            jax_ops.linear_rnnt_loss(hidden.reshape(64, 4, 16), kernel, 64, [1, 2, 3], 3),
            jax_ops.softmax_cross_entropy(lazy, labels),
        )

    names = [plan.operator for plan in jax_ops.explain(program, *shapes())]
    assert names == [
        f"linear_{x}" for x in ["log_probs", "distillation_loss", "rnnt_loss", "cross_entropy"]
    ]


@pytest.mark.parametrize("loss", [mean, jax.jit(mean)], ids=["inline", "jitted"])
def test_equal_calls_count_each_and_unused_calls_do_not(loss):
    def program(hidden, kernel, labels):
        loss(hidden + 1, kernel, labels)
        return loss(hidden, kernel, labels) + loss(2 * hidden, kernel, labels)

    assert summary(jax_ops.explain(program, *shapes())) == 2 * ONE_LOSS


def test_a_program_with_no_head():
    plans = jax_ops.explain(jnp.sin, 1.0)
    assert plans == [] and "no linear head" in str(plans)
    with pytest.raises(TypeError, match=r"^f must be a function"):
        jax_ops.explain(jnp.ones(2))


def test_a_jitted_function_that_has_run_keeps_its_options_and_runs_nothing():
    calls = []

    @partial(jax.jit, static_argnames="chunk_size")
    def program(*arrays, chunk_size):
        jax.debug.callback(lambda: calls.append(1))
        return mean(*arrays, chunk_size=chunk_size)

    arrays = [jnp.zeros(x.shape, x.dtype) for x in shapes()]
    before = program(*arrays, chunk_size=32).item()
    for _ in range(2):
        assert [plan.chunk_rows for plan in jax_ops.explain(program, *arrays, chunk_size=32)] == [
            32
        ]
    jax.effects_barrier()
    assert calls == [1]
    assert program(*arrays, chunk_size=32) == before == pytest.approx(np.log(512))


@pytest.mark.parametrize(
    ("options", "row_axes", "class_axes"),
    [({}, (), ("y", "x")), ({"vocabulary_axes": "y"}, ("x",), ("y",))],
)
def test_the_layout_on_a_mesh(options, row_axes, class_axes):
    with jax.set_mesh(Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"))):
        [plan] = jax_ops.explain(step(partial(mean, **options)), *shapes())
    assert (plan.route, plan.row_axes, plan.class_axes) == ("xla", row_axes, class_axes)


def test_a_mesh_that_only_the_labels_name():
    mesh = Mesh(np.reshape(jax.devices("cpu"), (4,)), ("x",))
    hidden, kernel, labels = (np.zeros(x.shape, x.dtype) for x in shapes())
    arrays = hidden, kernel, jax.device_put(labels, NamedSharding(mesh, P("x")))
    assert [plan.row_axes for plan in jax_ops.explain(step(mean), *arrays)] == [("x",)]
    assert jax.jit(step(mean))(*arrays)[0] == pytest.approx(np.log(512))


@pytest.mark.parametrize(
    ("kind", "route"),
    [
        ("NVIDIA H100 PCIe", "hopper"),
        ("NVIDIA GH200 480GB", "hopper"),
        ("NVIDIA B200", "xla"),
        ("NVIDIA GeForce RTX 2080 Ti", "xla"),
        ("NVIDIA A100-SXM4-80GB", "ampere"),
        ("NVIDIA L4", "ampere"),
        ("NVIDIA GeForce RTX 5090", "ampere"),
    ],
)
def test_the_route_follows_the_meshs_devices(kind, route, monkeypatch):
    """The devices of this host do not count, whatever they are."""
    signature = backend.Signature(["hidden"], ["label_score", "max", "sum_exp_minus_one"], [])
    for name in "hopper", "ampere":
        monkeypatch.setitem(backend.SIGNATURES, f"head_forward_{name}", signature)
    mesh = AbstractMesh(
        (2,), ("x",), (AxisType.Auto,), abstract_device=AbstractDevice(kind, None, "gpu")
    )
    arrays = [
        x.update(sharding=NamedSharding(mesh, P())) for x in shapes((4096,), 64, 32768, "bfloat16")
    ]
    lowered = jax.jit(partial(mean)).trace(*arrays).lower(lowering_platforms=("cuda",))
    assert [plan.route for plan in plans_in(lowered.as_text())] == [route]
    assert (f"jax_ops_head_forward_{route}" in lowered.as_text()) == (route != "xla")


def forward_mode(hidden, kernel, labels):
    return jax.jvp(lambda x: jax_ops.linear_cross_entropy(x, kernel, labels), [hidden], [hidden])[1]


def per_example(hidden, kernel, labels):
    gradients = jax.vmap(jax.grad(mean, 1), (0, None, 0))
    return gradients(hidden.reshape(-1, 2, 16), kernel, labels.reshape(-1, 2))


@pytest.mark.parametrize(
    ("program", "reason"), [(forward_mode, "forward mode"), (per_example, "vmap")]
)
def test_a_large_call_on_the_partitioner_route_warns(program, reason):
    with warnings.catch_warnings(action="error"):
        *_, plan = jax_ops.explain(program, *shapes((2**16,), classes=2**10))
    assert plan.route == "partitioner" and reason in plan.reason
    with pytest.warns(UserWarning, match=f"slowest route.*{reason}"):
        jax.jit(program).lower(*shapes((2**16 + 2,), classes=2**10))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_large_ordinary_call_does_not_warn(reduction):
    """The derivative of `aux` has a formula, which is traced and then dropped."""

    def loss(*arrays):
        losses, aux = jax_ops.linear_cross_entropy(*arrays, reduction=reduction, return_aux=True)
        return losses.sum(), aux

    with warnings.catch_warnings(action="error"):
        plans = jax_ops.explain(
            jax.grad(loss, (0, 1), has_aux=True), *shapes((2**17,), classes=2**10)
        )
    assert summary(plans) == ONE_LOSS


def test_an_exported_program_holds_no_plan():
    exported = jax.export.export(jax.jit(mean), disabled_checks=jax_ops.export_checks())(*shapes())
    assert "jax_ops.plan" not in exported.mlir_module()


def test_an_unknown_setting_for_the_tensor_cores_is_an_error(monkeypatch):
    monkeypatch.setenv("JAX_OPS_TENSOR_CORES", "ada")
    with pytest.raises(ValueError, match="JAX_OPS_TENSOR_CORES"):
        jax_ops.explain(partial(mean), *shapes((8,), 4, 16, "bfloat16"))
