"""The linear loss on the tensor-core routes. test_tensor_cores_losses.py has the other losses."""

import operator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    assert_close,
    assert_same_bits,
    custom_calls,
    exhaustive,
    heads,
    wide_dot,
    with_gradients,
)
from support import references as ref
from support.heads import check_head, draw, draw_with_options
from support.routes import check_on_route, on_ampere_first, on_hopper_first
from support.strategies import generators

import jax_ops

reductions = pytest.mark.parametrize("reduction", ["none", "mean"])


@on_hopper_first
@pytest.mark.parametrize(
    ("reduction", "softcap"),
    [("none", None), exhaustive("mean", None), ("sum", 30.0), exhaustive("none", 3.0)],
)
@given(
    generators,
    st.sampled_from([(1,), (3, 43), (300,), (2, 257)]),
    st.sampled_from([3, 64, 136]),
    st.sampled_from([5, 256, 601]),
    st.sampled_from([None, None, 100]),
    st.sampled_from([None, None, [0], [1]]),
)
def test_any_shape_and_options(
    route, reduction, softcap, rng, rows, features, columns, chunk_size, wrt
):
    """Five drawn examples may all miss an option, so the reduction and the cap are not drawn."""
    args, options = draw_with_options(rng, rows, features, columns, "bfloat16")
    options |= {"reduction": reduction, "softcap": softcap}
    check_on_route(route, args, options | {"chunk_size": chunk_size}, wrt=wrt)


@on_hopper_first
@pytest.mark.parametrize(("transposed", "chunk_size"), [(False, 100), exhaustive(True, None)])
def test_transducer(route, transposed, chunk_size, rng):
    program = heads.check_transducer(rng, (3, 14, 6, 64, 300), "bfloat16", transposed, chunk_size)
    others = {name for name in custom_calls(program.as_text()) if not name.startswith("head_")}
    assert others == {"rnnt_lattice"}


@on_hopper_first
@pytest.mark.parametrize("used", [0, 1], ids=["log_probs", "entropy"])
def test_one_result_of_log_probs(route, used, rng):
    """The logits are far from 0, the bias masks a tile, and only an entropy takes a pass."""
    hidden, kernel, _, ids = draw(rng, (70,), 16, 600, "bfloat16", level=-100)
    args = (
        hidden,
        kernel,
        np.where(np.arange(600) < 300, -np.inf, 0).astype(np.float32),
        300 + ids // 2,
    )
    program = check_head(
        args,
        {"return_entropy": True},
        lambda f: lambda *xs: f(*xs)[used],
        heads.LOG_PROBS,
        wrt=[1, 2],
    )
    calls = custom_calls(program.as_text())
    assert (calls.count(f"head_forward_{route}"), calls.count("head_dlogits_with_entropy")) == (
        3,
        used,
    )


@on_hopper_first
@pytest.mark.parametrize(
    ("rows", "features", "columns"),
    [(2400, 8, 300), (20, 384, 2100), exhaustive(20, 8, 5000), exhaustive(300, 2400, 520)],
    ids=[
        "two bands of rows",
        "an odd tile, and a split sum",
        "many tiles a block",
        "an odd tile in the second band",
    ],
)
def test_schedules(route, rows, features, columns, rng):
    check_on_route(route, draw(rng, (rows,), features, columns, "bfloat16"), {"reduction": "mean"})


@on_hopper_first
@pytest.mark.parametrize(("transposed", "chunk_size"), [(True, 2100), exhaustive(False, None)])
def test_a_small_kernels_gradient_is_summed_in_parts(route, transposed, chunk_size, rng):
    hidden, kernel, _, labels = draw(rng, (4200,), 8, 270, "bfloat16")
    labels[:1000] = -100
    options = {"reduction": "mean", "label_smoothing": 0.125, "chunk_size": chunk_size}
    args = hidden, kernel.T if transposed else kernel, None, labels
    check_on_route(route, args, options | {"transpose_kernel": transposed}, wrt=[1])


@on_hopper_first
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("chunk_size", [None, 30])
def test_the_kernels_gradient_in_each_layout(route, transposed, chunk_size, rng):
    """Its last tiles are ragged both ways. Chunks add in float32."""
    hidden, kernel, _, labels = draw(rng, (70,), 264, 296, "bfloat16")
    options = {"transpose_kernel": transposed, "chunk_size": chunk_size, "reduction": "mean"}
    check_on_route(
        route, (hidden, kernel.T if transposed else kernel, None, labels), options, wrt=[1]
    )


@on_hopper_first
@pytest.mark.parametrize("level", [-100, exhaustive(100)])
@pytest.mark.parametrize(
    "options", [exhaustive({}), {"label_smoothing": 0.125}], ids=["plain", "smoothed"]
)
def test_logits_far_from_zero(route, level, options, rng):
    check_on_route(route, draw(rng, (100,), 512, 700, "bfloat16", level, spread=4), options)


@on_hopper_first
@pytest.mark.exhaustive
@reductions
def test_cap_with_smoothing(route, reduction, rng, x64):
    hidden, kernel, _, labels = draw(rng, (70,), 16, 300, "bfloat16", spread=20)
    options = {"softcap": 30.0, "label_smoothing": 0.25, "num_classes": 290, "reduction": reduction}
    check_on_route(route, (hidden, kernel, np.zeros(300, np.float32), labels % 290), options)


@on_hopper_first
@reductions
@pytest.mark.parametrize("peak", [71, *map(exhaustive, (69, 100, 1000, 1e30)), -1e30])
def test_rows_whose_max_is_far_from_the_first_tile(route, peak, reduction, rng):
    """Only the first row has the peak, and its label is not there."""
    hidden, kernel, _, labels = draw(rng, (260,), 8, 520, "bfloat16", spread=0.1)
    hidden[:, 0], kernel[0], labels[0] = 0, 0, 300
    hidden[0, 0], kernel[0, 400 if peak > 0 else slice(256)] = 1, peak
    check_on_route(route, (hidden, kernel, None, labels), {"reduction": reduction}, wrt=[1])


@on_hopper_first
@reductions
def test_classes_that_the_bias_masks(route, reduction, rng):
    hidden, kernel, _, labels = draw(rng, (9,), 8, 600, "bfloat16")
    bias = np.where(np.arange(600) < 530, -np.inf, 500).astype(np.float32)
    options = {"reduction": reduction, "return_aux": True}
    check_on_route(route, (hidden, kernel, bias, 530 + labels % 70), options)


@on_hopper_first
@reductions
@pytest.mark.parametrize(
    ("logit", "expected", "slope"), [(18, 1.523e-8, 1.523e-8), (-100, 100, 1), (-1000, 1000, 1)]
)
def test_a_label_far_from_the_other_class(route, logit, expected, slope, reduction):
    def f(kernel):
        return heads.ours(jnp.bfloat16([[1]]), kernel, None, [0], reduction=reduction).sum()

    got = jax.value_and_grad(f)(jnp.bfloat16([[logit, 0]]))
    assert_close(got, (expected, np.array([[-slope, slope]])))


@on_hopper_first
@pytest.mark.parametrize(
    "pair", [(heads.ours, heads.reference), heads.LOG_PROBS], ids=["loss", "log_probs"]
)
@pytest.mark.parametrize("offset", [exhaustive(0), 2**20])
def test_a_temperature_for_each_row(route, offset, pair, rng):
    """The logits are multiples of 1/4, which stay exact beside the offset."""
    hidden, kernel = (rng.integers(-2, 3, shape) / 2 for shape in [(300, 8), (8, 600)])
    bias, labels = np.full(600, offset, np.float32), rng.integers(0, 600, 300)
    options = {"temperature": np.float32(np.exp(rng.uniform(-2, 4, 300))), "chunk_size": 200}
    options |= {"return_entropy": True} if pair is heads.LOG_PROBS else {"label_smoothing": 0.125}
    check_on_route(
        route, (jnp.bfloat16(hidden), jnp.bfloat16(kernel), bias, labels), options, pair=pair
    )


@on_ampere_first
@pytest.mark.parametrize("masked_by", ["label", "weight", "cotangent"])
def test_a_masked_row_may_have_an_invalid_temperature(route, masked_by, rng):
    hidden, kernel, _, labels = draw(rng, (9,), 8, 300, "bfloat16")
    real = np.arange(9) != 2
    labels = np.where(real | (masked_by != "label"), labels, -100)

    def loss(hidden, kernel, temperature):
        weights = real if masked_by == "weight" else None
        losses = heads.ours(hidden, kernel, None, labels, temperature=temperature, weights=weights)
        return losses.sum(where=real | (masked_by != "cotangent"))

    f = jax.jit(jax.value_and_grad(loss, (0, 1)))
    assert [plan.route for plan in jax_ops.explain(f, hidden, kernel, real * 0.7)] == [route]
    assert_close(f(hidden, kernel, real * 0.7), f(hidden, kernel, np.full(9, 0.7)))


@on_hopper_first
@pytest.mark.parametrize("label_smoothing", [0.0, 0.125])
def test_a_nan_row_under_a_cap_reaches_the_gradient_of_every_class(route, label_smoothing, rng):
    hidden, kernel, _, labels = draw(rng, (5,), 8, 300, "bfloat16")
    hidden[2] = np.nan
    options = {"softcap": 30.0, "label_smoothing": label_smoothing, "reduction": "mean"}
    gradient = jax.jit(jax.grad(lambda bias: heads.ours(hidden, kernel, bias, labels, **options)))
    assert np.isnan(gradient(np.zeros(300, np.float32))).all()


@on_hopper_first
def test_the_cap_keeps_the_prediction(route):
    logits, best = np.zeros((3, 600)), [7, 300, 599]
    logits[:, ::256], logits[range(3), best] = 280, 400
    args = jnp.eye(3, dtype="bfloat16"), jnp.bfloat16(logits), None, best
    f = jax.jit(lambda: heads.ours(*args, softcap=30.0, return_aux=True)[1].prediction)
    assert f().tolist() == best and custom_calls(f.lower().as_text()) == [f"head_forward_{route}"]


@on_hopper_first
@pytest.mark.parametrize("fault", ["nan", "label"])
def test_a_bad_row_that_is_masked_afterwards(route, fault, rng):
    hidden, kernel, _, labels = draw(rng, (5,), 8, 300, "bfloat16")
    if fault == "label":
        labels[2] = 300
    else:
        hidden[2] = np.nan
    real = np.arange(5) != 2
    check_on_route(
        route,
        (hidden, kernel, None, labels),
        {},
        around=lambda f: lambda *xs: f(*xs).sum(where=real),
    )


@on_hopper_first
@pytest.mark.parametrize("weight", [1e-25, 1e25])
def test_weights_of_any_size(route, weight, rng):
    hidden, kernel, _, labels = draw(rng, (9,), 8, 300, "bfloat16")
    bias = np.float32(65) * (np.arange(300) >= 256)
    options = {"reduction": "sum", "weights": np.float32(weight)}
    check_on_route(route, (hidden, kernel, bias, labels), options)


@on_ampere_first
@pytest.mark.parametrize("options", [{}, {"reduction": "mean"}, {"chunk_size": 2}], ids=str)
def test_every_row_ignored(route, options):
    def f(hidden, kernel):
        return heads.ours(hidden, kernel, None, [-100] * 5, **options).sum()

    got = jax.value_and_grad(f, (0, 1))(
        jnp.full((5, 2), np.nan, "bfloat16"), jnp.eye(2, dtype="bfloat16")
    )
    assert not any(np.any(x) for x in jax.tree.leaves(got))


@on_hopper_first
@reductions
def test_a_nan_row_of_weight_zero_that_is_measured_spoils_no_gradient(route, reduction, rng):
    hidden, kernel, _, labels = draw(rng, (5,), 8, 300, "bfloat16")
    hidden[2] = np.nan
    options = {"weights": np.arange(5) != 2, "return_aux": True, "reduction": reduction}
    check_on_route(
        route, (hidden, kernel, None, labels), options, around=lambda f: lambda *xs: f(*xs)[0]
    )


@on_hopper_first
@reductions
@pytest.mark.parametrize("fault", ["nan", exhaustive("inf"), "label"])
def test_a_bad_row_is_nan_alone(route, fault, reduction, rng):
    hidden, kernel, _, labels = draw(rng, (5,), 8, 300, "bfloat16")
    if fault == "label":
        labels[2] = 300
    else:
        hidden[2, 0] = float(fault)
    f = jax.jit(with_gradients(lambda h: heads.ours(h, kernel, None, labels, reduction=reduction)))
    losses, [gradient] = f(hidden)
    assert np.isnan(losses).sum() == 1
    assert np.isnan(gradient.astype(float)).all(1).tolist() == [False, False, True, False, False]


@on_hopper_first
def test_three_products_that_repeat_to_the_bit_and_raise_no_alarm(route, rng):
    hidden, kernel, _, labels = draw(rng, (300,), 8, 300, "bfloat16")
    labels[40:] = -100
    f = with_gradients(lambda h, k: heads.ours(h, k, None, labels))
    with jax.debug_nans(True), jax.debug_infs(True):
        assert_same_bits(f(hidden, kernel), f(hidden, kernel))
    text = jax.jit(f).lower(hidden, kernel).compile().as_text()
    # The first tile, the product itself, and the rows that are made again.
    assert custom_calls(text).count(f"head_forward_{route}") == 3


@on_hopper_first
@reductions
def test_exported_programs_take_the_portable_route(route, reduction, rng):
    hidden, kernel, _, labels = draw(rng, (5,), 8, 300, "bfloat16")
    f = jax.jit(with_gradients(lambda h, k: heads.ours(h, k, None, labels, reduction=reduction)))
    exported = jax.export.export(f, disabled_checks=jax_ops.export_checks())(hidden, kernel)
    assert "head_" not in " ".join(custom_calls(exported.mlir_module()))
    (losses, gradients), (expected, dexpected) = exported.call(hidden, kernel), f(hidden, kernel)
    assert_close(losses, expected)
    assert_close(gradients, dexpected, 1e-2, terms=0.1)


@pytest.mark.parametrize("emulated_route", ["hopper", exhaustive("ampere")], indirect=True)
@pytest.mark.parametrize(
    ("table", "columns"),
    [
        exhaustive(P(), 600),
        exhaustive(P(("x", "y")), 600),
        (P("x", "y"), 600),
        (P("x"), 601),
        exhaustive(P("x"), 21),
    ],
    ids=str,
)
def test_the_default_layout_of_several_auto_axes(table, columns, emulated_route, rng):
    args = draw(rng, (4, 9), 8, columns, "bfloat16")
    args[3][:3] = -100
    with jax.set_mesh(Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"))):
        options = {"reduction": "mean", "label_smoothing": 0.125}
        check_on_route(
            emulated_route,
            args,
            options,
            place=lambda xs: jax.device_put(xs, [P("x"), table, P("x")]),
        )


@pytest.mark.parametrize("emulated_route", ["hopper", exhaustive("ampere")], indirect=True)
@pytest.mark.parametrize(
    "kind", [exhaustive(AxisType.Auto), AxisType.Explicit, AxisType.Manual], ids=str
)
def test_split_rows_and_classes(kind, emulated_route):
    rng, manual = np.random.default_rng(kind.value), kind == AxisType.Manual
    hidden, kernel, _, labels = draw(rng, (4, 49), 8, 600, "bfloat16")
    bias = np.float32(200) * (np.arange(600) >= 300)
    kernel[:, 590:], labels = np.nan, np.where(labels < 590, labels, -100)
    options = {"num_classes": 590, "label_smoothing": 0.125, "return_aux": True}
    options["reduction"] = "mean" if kind == AxisType.Auto else "none"
    types = (AxisType.Auto if manual else kind,) * 2
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"), axis_types=types)
    specs = P("x"), P(None, "y"), P("y"), P("x")

    def around(f):
        if not manual or f.func is heads.reference:
            return f
        return jax.shard_map(lambda *xs: f(*xs, axis_name="y"), in_specs=specs, out_specs=P("x"))

    def place(arrays):
        return jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])

    options |= {} if manual else {"vocabulary_axes": "y"}
    with jax.set_mesh(mesh):
        check_on_route(
            emulated_route, (hidden, kernel, bias, labels), options, around=around, place=place
        )


@on_hopper_first
@pytest.mark.parametrize(
    "head",
    [
        lambda x: 30 * jnp.tanh((0.7 * x).at[:, 290:].set(-1e30) / 30),
        exhaustive(lambda x: jnp.where(np.arange(300) < 290, -30 * jnp.tanh(x / 30), -np.inf)),
        exhaustive(lambda x: x[:, :290] / 0.7),
    ],
    ids=["a mask under a cap", "a mask after a cap", "padding and a factor"],
)
def test_lazy_logits(route, head, rng):
    hidden, kernel, _, labels = draw(rng, (70,), 16, 300, "bfloat16", spread=5)

    def loss(operators, call, *arrays):
        logits = call(lambda: head(wide_dot(*arrays)))
        return operators.softmax_cross_entropy(logits, labels % 290, reduction="mean")

    ours, dense = partial(loss, jax_ops, jax_ops.lazy_logits), partial(loss, ref, operator.call)
    targets = custom_calls(heads.compare(ours, dense, [hidden, kernel], route=route).as_text())
    assert targets and all(target.startswith("head_") for target in targets)
