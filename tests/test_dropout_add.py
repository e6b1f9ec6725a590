from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references as ref
from support import (
    TOLERANCE,
    assert_close,
    assert_same_bits,
    check,
    custom_calls,
    normal,
    with_gradients,
)

import jax_ops
from jax_ops._core import primitive

KEY = np.array([1, 2], np.uint32)
# Part of a warp, a block, a cluster, beyond shared memory; aligned and not; many rows a team.
SHAPES = [
    (9,),
    (300, 3),
    (70, 64),
    (5000, 40),
    (41, 771),
    (50, 4096),
    (20, 12288),
    (3, 150_000),
    (9, 20_001),
]


def inputs(rng, shape, dtype, residual_dtype):
    streams = normal(rng, shape, dtype), normal(rng, shape, residual_dtype)
    return *streams, *(normal(rng, shape[-1], residual_dtype) for _ in range(3))


def check_norm(rng, shape, dtype, residual_dtype, norm):
    def ours(x, residual, bias, scale, offset):
        return jax_ops.dropout_add_norm(
            KEY, x, residual, 0.5, bias=bias, scale=scale, offset=offset, norm=norm
        )

    def reference(x, residual, bias, scale, offset):
        total = ref.rounded(residual + ref.dropout(KEY, x + bias, 0.5), residual_dtype)
        return ref.norm(total, scale, offset, norm), total

    # The gradient passes through the total, so it is no finer than a narrower residual.
    slack = TOLERANCE[residual_dtype] if TOLERANCE[residual_dtype] > TOLERANCE[dtype] else 1e-5
    check(ours, reference, *inputs(rng, shape, dtype, residual_dtype), at_least=slack)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "residual_dtype", "norm"),
    [
        ("bfloat16", "float32", "layer"),
        ("float32", "float32", "rms"),
        pytest.param("bfloat16", "bfloat16", "layer", marks=pytest.mark.gpu),
    ],
)
def test_norm_widths(shape, dtype, residual_dtype, norm, rng):
    check_norm(rng, shape, dtype, residual_dtype, norm)


@pytest.mark.parametrize(
    ("dtype", "residual_dtype"),
    [
        ("bfloat16", "bfloat16"),
        ("float16", "bfloat16"),
        ("float64", "float16"),
        ("float64", "float64"),
    ],
)
def test_norm_sees_the_rounded_total(dtype, residual_dtype, rng):
    check_norm(rng, (33, 1000), dtype, residual_dtype, "layer")


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_add_widths(shape, rng):
    check(
        lambda x, residual, bias: jax_ops.dropout_add(KEY, x, residual, 0.2, bias=bias),
        lambda x, residual, bias: residual + ref.dropout(KEY, x + bias, 0.2),
        *inputs(rng, shape, "bfloat16", "float32")[:3],
    )


@pytest.mark.parametrize("shape", [(), (7, 333)])
def test_total_agrees_with_dropout(shape, rng):
    x, residual = normal(rng, shape), normal(rng, shape)
    want = residual + jax_ops.dropout(KEY, x, 0.5)
    assert_same_bits(jax_ops.dropout_add(KEY, x, residual), want)
    if shape:
        assert_same_bits(jax_ops.dropout_add_norm(KEY, x, residual)[1], want)


@pytest.mark.parametrize("output", [0, 1])
def test_one_output_and_no_parameters(output, rng):
    check(
        lambda x, r: jax_ops.dropout_add_norm(None, x, r, deterministic=True)[output],
        lambda x, r: (ref.norm(x + r), x + r)[output],
        *inputs(rng, (5, 77), "float32", "float32")[:2],
    )


def test_float64_residual(x64, rng):
    x, residual = inputs(rng, (4, 9), "bfloat16", "float64")[:2]
    normed, total = jax_ops.dropout_add_norm(None, x, residual, deterministic=True)
    assert (normed.dtype, total.dtype) == (x.dtype, residual.dtype)
    assert_close((normed, total), (ref.norm(x + residual), x + residual))


def test_variance_is_centred(rng):
    residual = (1e4 + normal(rng, (3, 5000))).astype(np.float32)
    normed, _ = jax_ops.dropout_add_norm(KEY, np.zeros_like(residual), residual)
    with jax.enable_x64():
        assert_close(normed, ref.norm(residual.astype(np.float64)), 1e-3)


def test_rate_is_differentiable(rng):
    x, residual = inputs(rng, (6, 20), "float32", "float32")[:2]
    check(
        partial(jax_ops.dropout_add_norm, KEY),
        lambda x, r, rate: (ref.norm(total := r + ref.dropout(KEY, x, rate)), total),
        x,
        residual,
        np.float32(0.25),
    )


def test_one_kernel_each_way(rng):
    def f(x, residual, bias, scale, offset):
        return jax_ops.dropout_add_norm(KEY, x, residual, bias=bias, scale=scale, offset=offset)

    text = jax.jit(with_gradients(f)).lower(*inputs(rng, (8, 16), "bfloat16", "float32")).as_text()
    assert custom_calls(text) == ["dropout_add_norm", "dropout_add_norm_backward"]


def test_a_nan_row_spoils_no_other():
    x = jnp.ones((5, 13)).at[2].set(jnp.nan)
    (normed, total), (dx, _) = with_gradients(partial(jax_ops.dropout_add_norm, KEY))(x, x)
    for result in normed, total, dx:
        assert jnp.isnan(result).any(-1).tolist() == [False, False, True, False, False]


def on_every_route(f, *args):
    """`f` through the kernel, and through the formula, which split features take."""
    with primitive.formulas_only():
        by_formula = jax.jit(f)(*args)
    return jax.jit(f)(*args), by_formula


def test_equal_values_normalise_to_exactly_zero():
    def f(residuals):
        return [jax_ops.dropout_add_norm(KEY, jnp.zeros_like(r), r)[0] for r in residuals]

    levels = np.array([1000, 0.1, -3333.33, 1e30])[:, None]
    residuals = [
        (levels * np.ones(width)).astype(jnp.dtype(dtype))
        for width in (7, 24, 1000, 4099, 40_000)
        for dtype in ("float32", "bfloat16")
    ]
    for normed in jax.tree.leaves(on_every_route(f, residuals)):
        assert not np.asarray(normed).any(), normed.shape


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_a_variance_that_overflows_gives_nan(norm):
    def f(residual):
        return jax_ops.dropout_add_norm(KEY, jnp.zeros_like(residual), residual, norm=norm)[0]

    for normed in on_every_route(f, np.float32([[2e19, -2e19], [2e18, -2e18]])):
        assert_close(normed, np.array([[np.nan, np.nan], [1, -1]]))
