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

rng = np.random.default_rng(0)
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


def inputs(shape, dtype, residual_dtype):
    streams = normal(rng, shape, dtype), normal(rng, shape, residual_dtype)
    return *streams, *(normal(rng, shape[-1], residual_dtype) for _ in range(3))


def rounded(x, dtype):
    return x + jax.lax.stop_gradient(x.astype(dtype).astype(x.dtype) - x)


def check_norm(shape, dtype, residual_dtype, norm):
    def ours(x, residual, bias, scale, offset):
        return jax_ops.dropout_add_norm(
            KEY, x, residual, 0.5, bias=bias, scale=scale, offset=offset, norm=norm
        )

    def reference(x, residual, bias, scale, offset):
        total = rounded(residual + ref.dropout(KEY, x + bias, 0.5), residual_dtype)
        return ref.norm(total, scale, offset, norm), total

    # The gradient passes through the total, so it is no finer than a narrower residual.
    slack = TOLERANCE[residual_dtype] if TOLERANCE[residual_dtype] > TOLERANCE[dtype] else 1e-5
    check(ours, reference, *inputs(shape, dtype, residual_dtype), at_least=slack)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "residual_dtype", "norm"),
    [
        ("bfloat16", "float32", "layer"),
        ("float32", "float32", "rms"),
        pytest.param("bfloat16", "bfloat16", "layer", marks=pytest.mark.gpu),
    ],
)
def test_norm_widths(shape, dtype, residual_dtype, norm):
    check_norm(shape, dtype, residual_dtype, norm)


@pytest.mark.parametrize(
    ("dtype", "residual_dtype"),
    [
        ("bfloat16", "bfloat16"),
        ("float16", "bfloat16"),
        ("float64", "float16"),
        ("float64", "float64"),
    ],
)
def test_norm_sees_the_rounded_total(dtype, residual_dtype):
    check_norm((33, 1000), dtype, residual_dtype, "layer")


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_add_widths(shape):
    check(
        lambda x, residual, bias: jax_ops.dropout_add(KEY, x, residual, 0.2, bias=bias),
        lambda x, residual, bias: residual + ref.dropout(KEY, x + bias, 0.2),
        *inputs(shape, "bfloat16", "float32")[:3],
    )


@pytest.mark.parametrize("shape", [(), (7, 333)])
def test_total_agrees_with_dropout(shape):
    x, residual = normal(rng, shape), normal(rng, shape)
    want = residual + jax_ops.dropout(KEY, x, 0.5)
    assert_same_bits(jax_ops.dropout_add(KEY, x, residual), want)
    if shape:
        assert_same_bits(jax_ops.dropout_add_norm(KEY, x, residual)[1], want)


@pytest.mark.parametrize("output", [0, 1])
def test_one_output_and_no_parameters(output):
    check(
        lambda x, r: jax_ops.dropout_add_norm(None, x, r, deterministic=True)[output],
        lambda x, r: (ref.norm(x + r), x + r)[output],
        *inputs((5, 77), "float32", "float32")[:2],
    )


def test_float64_residual(x64):
    x, residual = inputs((4, 9), "bfloat16", "float64")[:2]
    normed, total = jax_ops.dropout_add_norm(None, x, residual, deterministic=True)
    assert (normed.dtype, total.dtype) == (x.dtype, residual.dtype)
    assert_close((normed, total), (ref.norm(x + residual), x + residual))


def test_variance_is_centred():
    residual = (1e4 + normal(rng, (3, 5000))).astype(np.float32)
    normed, _ = jax_ops.dropout_add_norm(KEY, np.zeros_like(residual), residual)
    with jax.enable_x64():
        assert_close(normed, ref.norm(residual.astype(np.float64)), 1e-3)


def test_rate_is_differentiable():
    x, residual = inputs((6, 20), "float32", "float32")[:2]
    check(
        partial(jax_ops.dropout_add_norm, KEY),
        lambda x, r, rate: (ref.norm(total := r + ref.dropout(KEY, x, rate)), total),
        x,
        residual,
        np.float32(0.25),
    )


def test_one_kernel_each_way():
    def f(x, residual, bias, scale, offset):
        return jax_ops.dropout_add_norm(KEY, x, residual, bias=bias, scale=scale, offset=offset)

    text = jax.jit(with_gradients(f)).lower(*inputs((8, 16), "bfloat16", "float32")).as_text()
    assert custom_calls(text) == ["dropout_add_norm", "dropout_add_norm_backward"]


def test_a_nan_row_spoils_no_other():
    x = jnp.ones((5, 13)).at[2].set(jnp.nan)
    (normed, total), (dx, _) = with_gradients(partial(jax_ops.dropout_add_norm, KEY))(x, x)
    for result in normed, total, dx:
        assert jnp.isnan(result).any(-1).tolist() == [False, False, True, False, False]
