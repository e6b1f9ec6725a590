"""The linear losses under `scan` and `vmap` take no more memory than plain JAX, and stay right."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from support import assert_close, exhaustive, uniform
from support import references as ref
from support.heads import compare, draw

import jax_ops
from jax_ops._core import primitive
from jax_ops._linear import chunk_sizes

pytestmark = pytest.mark.jax_dependent

OURS = partial(jax_ops.linear_cross_entropy, reduction="sum")
REFERENCE = partial(ref.projected(ref.softmax_cross_entropy), reduction="sum")


@pytest.fixture(autouse=True)
def on_the_cpu():
    """Nothing here allocates its shapes, and the CPU compiles them fastest."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def plain(hidden, kernel, labels, label_smoothing=None):
    log_p = jax.nn.log_softmax(hidden @ kernel)
    loss = -jnp.take_along_axis(log_p, labels[..., None], -1).sum()
    return loss if label_smoothing is None else loss - label_smoothing * log_p.mean(-1).sum()


def shapes(steps, rows, features, classes, specs=(None,) * 3):
    sizes = (steps, rows, features), (features, classes), (steps, rows)
    dtypes = "float32", "float32", "int32"
    return [
        jax.ShapeDtypeStruct(size, dtype, sharding=spec)
        for size, dtype, spec in zip(sizes, dtypes, specs, strict=True)
    ]


def temporary_bytes(f, *args):
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


def two_auto_axes():
    return Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"))


def scanned(loss):
    def total(hidden, kernel, labels):
        return jax.lax.map(lambda step: loss(step[0], kernel, step[1]), (hidden, labels)).sum()

    return total


def per_example(loss):
    return jax.vmap(jax.grad(loss, 1), (0, None, 0))


def with_smoothings(loss):
    def total(hidden, kernel, labels, shares):
        each = jax.vmap(lambda h, y, share: loss(h, kernel, y, label_smoothing=share))
        return each(hidden, labels, shares).sum()

    return total


@pytest.mark.parametrize(
    "sizes",
    [
        (32, 512, 4096, 131072),
        (8, 1500, 1024, 32768),
        (4, 8192, 512, 32768),
        (16, 4096, 2048, 1000),
    ],
    ids=str,
)
def test_grad_outside_a_scan(sizes):
    ours, usual = (
        temporary_bytes(jax.grad(scanned(f), (0, 1)), *shapes(*sizes)) for f in (OURS, plain)
    )
    assert ours < usual


def test_grad_outside_a_scan_with_fewer_classes_than_features():
    """Plain JAX's logits are tiny here. Ours adds a copy of one step's hidden states at most."""
    args = shapes(16, 4096, 2048, 100)
    ours, usual = (temporary_bytes(jax.grad(scanned(f), (0, 1)), *args) for f in (OURS, plain))
    assert ours <= usual + 4 * 4096 * 2048


def test_grad_outside_a_scan_with_split_rows():
    """All devices' rows outnumber H, but one device's do not."""
    with jax.set_mesh(Mesh(jax.devices("cpu"), "x")):
        args = shapes(16, 2048, 1024, 32768, (P(None, "x"), P(), P(None, "x")))
        ours, usual = (temporary_bytes(jax.grad(scanned(f), (0, 1)), *args) for f in (OURS, plain))
    assert ours < usual


def test_grad_outside_a_scan_with_a_teacher_of_more_classes():
    def total(hidden, kernel, teacher_kernel):
        def step(h):
            return jax_ops.linear_distillation_loss(
                h, kernel, h, teacher_kernel, num_classes=32000, reduction="sum"
            )

        return jax.lax.map(step, hidden).sum()

    hidden, kernel, _ = shapes(16, 512, 1024, 32768)
    wider, equal = (
        temporary_bytes(jax.grad(total, (0, 1)), hidden, kernel, shapes(1, 1, 1024, classes)[1])
        for classes in (33024, 32768)
    )
    assert wider <= equal + 2 * 4 * kernel.size


def test_few_rows_still_take_three_matmuls(rng):
    hidden, kernel, _, labels = draw(rng, (16,), 64, 300, "float32")
    program = compare(OURS, REFERENCE, [hidden, kernel, labels])
    assert program.as_text().count(" dot(") == 3


def test_vmap_with_a_temperature_for_each_sequence():
    def total(hidden, kernel, labels, temperatures):
        def one(hidden, labels, temperature):
            return jax_ops.linear_log_probs(hidden, kernel, labels, temperature=temperature)

        return jax.vmap(one, (0, 0, 0 if temperatures.ndim else None))(
            hidden, labels, temperatures
        ).sum()

    args = shapes(32, 2048, 1024, 131072)
    each, one = (
        temporary_bytes(jax.grad(total, (0, 1)), *args, jnp.ones(shape)) for shape in (32, ())
    )
    assert each < 1.01 * one < 1.1 * 2**30


@pytest.mark.parametrize(
    ("examples", "rows", "features", "share"),
    # If all logits are no larger than one gradient, both hold them, and ours a copy of hidden too.
    [(8, 32, 1024, 1.04), (8, 256, 1024, 1), (32, 512, 1024, 0.25), (8, 4096, 512, 0.25)],
)
def test_per_example_gradients(examples, rows, features, share):
    args = shapes(examples, rows, features, 32768)
    ours, usual = (temporary_bytes(per_example(f), *args) for f in (OURS, plain))
    assert ours <= share * usual


@pytest.mark.parametrize(
    ("sizes", "table", "share"),
    [
        ((6, 1024, 1024, 50257), P(), 1.04),
        ((6, 4096, 1024, 50257), P(), 0.7),
        ((16, 2048, 1024, 32768), P("x", "y"), 0.3),
    ],
    ids=["small examples", "examples that one axis divides", "split table"],
)
def test_per_example_gradients_on_two_auto_axes(sizes, table, share):
    with jax.set_mesh(two_auto_axes()):
        args = shapes(*sizes, (P("x"), table, P("x")))
        ours, usual = (temporary_bytes(per_example(f), *args) for f in (OURS, plain))
    assert ours <= share * usual


@pytest.mark.parametrize("sizes", [(32, 256, 1024, 32768), (8, 4096, 512, 32768)], ids=str)
def test_vmap_with_another_option_for_each_sequence(sizes):
    args = *shapes(*sizes), jnp.zeros(sizes[0])
    ours, usual = (
        temporary_bytes(jax.grad(with_smoothings(f), (0, 1)), *args) for f in (OURS, plain)
    )
    assert ours < usual


@pytest.fixture
def tiny_budgets(monkeypatch):
    """Makes the small shapes below loop as large ones do."""
    monkeypatch.setattr(primitive, "_LEAST_ELEMENTS_TO_LOOP", 1)
    jax.clear_caches()
    yield partial(monkeypatch.setitem, chunk_sizes.MIN_CHUNK_BYTES, "cpu")
    jax.clear_caches()


@pytest.mark.parametrize(
    ("rows", "room"),
    [
        pytest.param(24, 2**10, id="single pass, one at a time"),
        pytest.param(3, 2**14, id="two passes, several at a time"),
        exhaustive(3, 2**10),
        exhaustive(24, 2**14),
    ],
)
@pytest.mark.parametrize("form", ["per example", "option", "kernels", exhaustive("nested")])
def test_looped_instances_are_right(form, rows, room, tiny_budgets, rng):
    tiny_budgets(room)
    hidden, kernel, _, labels = draw(rng, (24, rows), 8, 60, "float32")
    labels[::2, 1:] = -100
    args = [hidden, kernel, labels]
    if form == "per example":
        around = per_example
    elif form == "option":
        around, args = with_smoothings, [*args, uniform(rng, 24, low=0, high=1)]
    elif form == "kernels":
        around, args[1] = jax.vmap, kernel * uniform(rng, (24, 1, 1))
    else:
        args[1] = kernel * uniform(rng, (2, 1, 1))

        def around(loss):
            return jax.vmap(per_example(loss), (None, 0, None))

    compare(around(OURS), around(REFERENCE), args, wrt=[0, 1])
    assert "stablehlo.while" in jax.jit(around(OURS)).lower(*args).as_text()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_each_device_loops_over_its_own_examples(kind, tiny_budgets, rng):
    tiny_budgets(2**10)
    hidden, kernel, _, labels = draw(rng, (8, 24), 8, 60, "float32")
    with jax.set_mesh(Mesh(jax.devices("cpu"), "x", axis_types=(kind,))):
        placed = jax.device_put((hidden, kernel, labels), (P("x"), P(), P("x")))
        program = jax.jit(per_example(OURS)).lower(*placed).compile()
        got = program(*placed)
    assert_close(got, per_example(REFERENCE)(hidden, kernel, labels), 1e-4)
    text = program.as_text()
    assert " while(" in text and "all-gather" not in text and "all-reduce" not in text
    assert np.shape(got.addressable_shards[0].data) == (2, 8, 60)


@pytest.mark.parametrize(
    ("examples", "rows", "classes", "named"),
    [(6, 24, 60, None), (7, 24, 61, None), (8, 8, 400, None), (8, 24, 60, "y")],
    ids=["one axis divides them", "none does", "many classes", "vocabulary_axes"],
)
def test_axes_that_the_examples_leave_split_each_example(
    examples, rows, classes, named, tiny_budgets, rng
):
    tiny_budgets(2**10)
    hidden, kernel, _, labels = draw(rng, (examples, rows), 4, classes, "float32")
    with jax.set_mesh(two_auto_axes()):
        ours = jax.jit(per_example(partial(OURS, vocabulary_axes=named)))
        lowered = ours.lower(hidden, kernel, labels)
        got = lowered.compile()(hidden, kernel, labels)
    assert_close(got, per_example(REFERENCE)(hidden, kernel, labels), 1e-4)
    assert "stablehlo.while" in lowered.as_text()
