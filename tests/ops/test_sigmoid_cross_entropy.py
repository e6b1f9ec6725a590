from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    FLOATS,
    assert_close,
    check,
    custom_calls,
    normal,
    precision_of,
    uniform,
    widened,
)
from support import references as ref

from jax_ops import sigmoid_cross_entropy as loss

REDUCTIONS = ["none", "sum", "mean"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("shape", "dtype", "label_dtype"),
    [
        ((), "float32", "float32"),
        ((7, 9001), "bfloat16", "bfloat16"),
        ((7, 9001), "bfloat16", "float32"),
        ((65536,), "float16", "int8"),
        ((7, 9001), "float32", "bool"),
        ((3, 7001), "float64", "uint8"),
        ((3, 7001), "float64", "int32"),
    ],
)
def test_sizes_and_label_dtypes(shape, dtype, label_dtype, reduction, rng):
    labels = np.asarray(rng.choice([0, 1, 1, 7], shape)).astype(jnp.dtype(label_dtype))
    options = {"ignore_index": 7, "label_smoothing": 0.125, "reduction": reduction}
    reference = partial(ref.sigmoid_cross_entropy, **options)
    check(partial(loss, **options), reference, normal(rng, shape, dtype, 4), labels, wrt=[0])


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("shape", [(), (37,), (6, 1, 1), (6, 1, 37), (50, 1), (6, 50, 37)])
def test_broadcast_weights(shape, reduction, rng):
    def call(f, x, y, pos_weight, mask):
        return f(x, y, pos_weight=pos_weight, weights=mask, reduction=reduction)

    args = normal(rng, (6, 50, 37)), uniform(rng, (6, 50, 37), low=0, high=1)
    mask = np.asarray(rng.random(shape) < 0.8)
    check(
        partial(call, loss),
        partial(call, ref.sigmoid_cross_entropy),
        *args,
        uniform(rng, shape),
        mask,
    )


# Rows shorter than a pack, of whole packs, of fewer packs than a warp takes, and of many packs.
@pytest.mark.parametrize(
    ("classes", "dtype"),
    [(3, "bfloat16"), (16, "float16"), (133, "float32"), (4233, "bfloat16"), (9000, "float32")],
)
def test_weights_for_each_class(classes, dtype, rng):
    shape = (80_000 // classes, classes)
    x, labels = normal(rng, shape, dtype, 4), rng.choice([0, 1, 1, -100], shape).astype(np.int32)
    weights = uniform(rng, classes) * (np.arange(classes) != 1)
    options = {"pos_weight": uniform(rng, classes), "weights": weights, "reduction": "mean"}
    with jax.enable_x64():
        want = jax.value_and_grad(partial(ref.sigmoid_cross_entropy, **options))(widened(x), labels)
    x[:, 1] = np.nan
    f = jax.jit(jax.value_and_grad(partial(loss, **options)))
    targets = custom_calls(f.lower(x, labels).as_text())
    assert targets[:2] == ["sigmoid_sum_and_gradient", "element_mean"]
    assert_close(f(x, labels), want)
    assert_close(jax.jit(partial(loss, **options))(x, labels), want[0])


@pytest.mark.parametrize("name", ["weights", "pos_weight"])
def test_one_option_by_class_beside_a_scalar(name, rng):
    x, labels = normal(rng, (2000, 37), "bfloat16", 4), rng.random((2000, 37)) < 0.3
    options = {"weights": 0.5, "pos_weight": 2.0, "reduction": "sum"} | {name: uniform(rng, 37)}
    check(partial(loss, **options), partial(ref.sigmoid_cross_entropy, **options), x, labels)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_extreme_logits(dtype, reduction):
    with precision_of(dtype):
        x = jnp.array([-jnp.inf, jnp.inf, -120, jnp.nan], dtype)
        f = partial(loss, labels=[0, 1, 1, -100], reduction=reduction)
        assert_close(f(x), np.array([0, 0, 120, 0]) if reduction == "none" else 120)
        for derivative in jax.grad, jax.jacfwd:
            assert derivative(lambda x: f(x).sum())(x).tolist() == [0, 0, -1, 0]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_derivatives_at_zero(reduction):
    f = partial(loss, labels=1, reduction=reduction)
    assert_close(
        (jax.grad(f)(0.0), jax.grad(jax.grad(f))(0.0), jax.hessian(f)(0.0)), (-0.5, 0.25, 0.25)
    )


def test_small_losses_keep_their_relative_precision():
    x = np.linspace(0, 80, 4001, dtype=np.float32)
    losses, pullback = jax.vjp(lambda x: loss(x, np.ones(x.shape, bool)), x)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(losses, np.log1p(np.exp(-wide)), rtol=1e-5)
    np.testing.assert_allclose(pullback(np.ones_like(x))[0], -1 / (1 + np.exp(wide)), rtol=1e-5)


@pytest.mark.parametrize(
    ("label", "options"),
    [
        (-100, {"normalize": True}),
        (-100, {"normalize": True, "reduction": "sum"}),
        (-100, {"reduction": "mean"}),
        (1, {"reduction": "mean", "weights": 0}),
    ],
)
def test_nothing_kept(label, options):
    x = jnp.array([1.0, jnp.nan])
    value, gradient = jax.value_and_grad(lambda x: loss(x, [label] * 2, **options).sum())(x)
    assert (value, gradient.tolist()) == (0, [0, 0])


@pytest.mark.parametrize(
    ("labels", "ignore_index", "ignored"),
    [
        (np.array([156, 1], np.uint8), -100, [False, False]),
        (np.array([2**24, 2**24 + 1], np.int32), 2**24 + 1, [False, True]),
        (np.array([2**32 - 100, -100], np.int64), -100, [False, True]),
        (np.array([256, 1], jnp.bfloat16), 257, [False, False]),
        (np.array([-100.000001, -100]), -100, [False, True]),
        (np.array([True, False]), 0, [False, True]),
        (np.array([-100, 1]), None, [False, False]),
    ],
)
def test_ignore_index_is_compared_exactly(labels, ignore_index, ignored):
    f = partial(loss, np.ones(2, np.float32), ignore_index=ignore_index)
    assert (f(labels) == 0).tolist() == ignored
    with jax.enable_x64():
        assert (jax.jit(f)(labels) == 0).tolist() == ignored


def test_weight_of_zero_keeps_a_nan_label_out_of_shared_gradients():
    def f(boost):
        return loss([0.0, 1.0], [1, np.nan], weights=[1, 0], pos_weight=boost, reduction="sum")

    assert_close(jax.grad(f)(1.0), np.log(2))


def test_float16_gradient_survives_under_a_loss_scale():
    x = jnp.full(2**20, 8, jnp.float16)
    gradient = jax.grad(lambda x: 2.0**20 * loss(x, x > 0, reduction="mean"))(x)
    assert_close(gradient, np.full(x.shape, -1 / (1 + np.exp(8))))


@pytest.mark.jax_dependent
@pytest.mark.parametrize(
    ("scale", "targets"),
    [(None, ["sigmoid_sum_and_gradient"]), (1024.0, ["sigmoid_sum", "sigmoid_gradient"])],
)
def test_float16_writes_its_gradient_once(scale, targets, rng):
    def scaled(f, x):
        total = f(x, x > 1, reduction="sum")
        return total if scale is None else scale * total

    x, f = normal(rng, 100, "float16"), jax.jit(jax.value_and_grad(partial(scaled, loss)))
    assert custom_calls(f.lower(x).as_text()) == targets
    with jax.enable_x64():
        want = jax.value_and_grad(partial(scaled, ref.sigmoid_cross_entropy))(widened(x))
    assert_close(f(x), want)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("weights", [1.0, 1e-8, 1e7, np.float32([1, 1, 1, 1e-20])], ids=str)
def test_a_float16_mean_whose_divisor_is_far_from_its_estimate(weights, mapped, rng):
    x, labels = normal(rng, (2**15, 4), "float16"), np.full((2**15, 4), -100, np.int32)
    labels[::5000] = 1
    options = {"labels": labels, "weights": weights, "reduction": "mean"}
    with jax.enable_x64():
        want = jax.grad(partial(ref.sigmoid_cross_entropy, **options))(widened(x))
    f = jax.grad(partial(loss, **options))
    assert_close(jax.jit(jax.vmap(f))(x[None])[0] if mapped else jax.jit(f)(x), want)


def test_mean_takes_one_pass_and_expands_nothing():
    def f(x, y, weights):
        return loss(x, y, pos_weight=weights[0], weights=weights, reduction="mean")

    x = jnp.zeros((64, 64, 256))
    compiled = jax.jit(jax.value_and_grad(f)).lower(x, x, x[0]).compile()
    assert custom_calls(compiled.as_text()) == ["sigmoid_sum_and_gradient", "element_mean"]
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 8


def test_saved_gradient_can_be_used_twice(rng):
    x = normal(rng, 100)
    _, pullback = jax.vjp(partial(loss, labels=x > 0, reduction="sum"), x)
    first, second = pullback(3.0), pullback(3.0)
    assert_close(second, first)


@pytest.mark.parametrize("size", [2.5e-38, 1e-25, 1e25, 1e35])
@pytest.mark.parametrize("shape", [(), (3, 40)], ids=["scalar", "full"])
def test_mean_does_not_depend_on_the_size_of_the_weights(size, shape, rng):
    x, labels = normal(rng, (3, 40), scale=3), rng.choice([0, 1, -100], (3, 40))
    weights = np.where(labels == -100, 1, uniform(rng, shape, low=1) * size) if shape else size
    weights = np.float32(weights)
    check(
        partial(loss, labels=labels, weights=weights, reduction="mean"),
        partial(
            ref.sigmoid_cross_entropy,
            labels=labels,
            weights=weights.astype(float),
            reduction="mean",
        ),
        x,
    )


@pytest.mark.parametrize(
    ("logits", "labels", "weights", "want"),
    [
        ([1, 2], [1, -100], [1e-30, 1e10], 0.31326169),
        ([1, 1e12], [0, 0], [1e-20, 1e9], 1e12),
        ([1, 1e12], [0, 0], [1e-30, 1e3], 1e12),
        ([1, 1], [1, 1], [3e38, 3e38], np.nan),
    ],
)
def test_mean_with_weights_of_very_different_sizes(logits, labels, weights, want):
    assert_close(loss(logits, labels, weights=weights, reduction="mean"), want)
