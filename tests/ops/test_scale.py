"""scale, label_smooth, sequence_scale and the sparse operators, which share a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from support import (
    FLOATS,
    assert_close,
    assert_same_bits,
    check,
    exhaustive,
    normal,
    precision_of,
    uniform,
)
from support import references as ref

import jax_ops


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(), (7,), (257,), (3, 100_003)])
def test_scale_sizes(shape, dtype, rng):
    scalars = uniform(rng, (), dtype), uniform(rng, (), dtype)
    check(jax_ops.scale, lambda x, a, b: a * x + b, normal(rng, shape, dtype), *scalars)


@pytest.mark.parametrize(
    "dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
def test_integers_are_exact_and_wrap(dtype, x64, rng):
    limits = np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, 20_011, dtype, endpoint=True)
    span = 2**limits.bits

    def wrapped(values):
        return ((values - limits.min) % span + limits.min).astype(dtype)

    exact = x.astype(object)
    assert_same_bits(jax_ops.scale(x, -3, 2**70 + 5), wrapped(-3 * exact + 2**70 + 5))
    traced = jax.jit(lambda x, a: jax_ops.scale(x, a, 7.0, bias_after_scale=False))
    assert_same_bits(traced(x, -5), wrapped(-5 * (exact + 7)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_rounded_once(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32)
        want = (wide * np.float32(1.7)).astype(x.dtype).astype(np.float32)
    # XLA's CPU threads flush float32 subnormals.
    normal_range = ~(np.abs(wide) < np.finfo(np.float32).tiny)
    got = np.asarray(jax_ops.scale(x, 1.7)).astype(np.float32)
    np.testing.assert_array_equal(got[normal_range], want[normal_range])


def test_python_and_numpy_inputs():
    assert jax_ops.scale(2.0, 3) == 6
    assert jax_ops.scale([[1, 2]], 3, np.int8(1)).tolist() == [[4, 7]]


def test_differentiating_python_scalars_and_lists_of_them():
    assert jax.jvp(jax_ops.scale, (3.0, 2.0), (1.0, 1.0)) == (6, 5)
    assert jax.grad(lambda a: jax_ops.scale(a, a, a))(0.5) == 2
    assert jax.grad(lambda a: jax_ops.sequence_scale([1.0, 2.0], [0, 1, 2], [a, a]).sum())(1.0) == 3


def test_linear_transpose_in_the_factor():
    x = np.array([1.0, 2.0], np.float32)
    assert jax.linear_transpose(lambda a: jax_ops.scale(x, a), 1.0)(x) == (5,)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "shape", [(1,), (999, 3), (33, 1024), (3, 50257), exhaustive((2048, 1024))]
)
def test_label_smooth_widths(shape, dtype, rng):
    check(
        lambda y, prior: jax_ops.label_smooth(y, 0.25, prior=prior),
        lambda y, prior: ref.label_smooth(y, 0.25, prior),
        uniform(rng, shape, dtype),
        uniform(rng, (1, shape[-1]))[0],
    )


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_label_smooth_gives_float32_for_integers(dtype, x64):
    out = jax_ops.label_smooth(np.eye(2, dtype=dtype), 0.5, prior=[[1, 0]])
    assert_same_bits(out, np.array([[1, 0], [0.5, 0.5]], np.float32))


def test_traced_epsilon_out_of_range_is_nan():
    assert jnp.isnan(jax.jit(jax_ops.label_smooth)(jnp.eye(2), 1.5)).all()


@pytest.mark.parametrize(
    ("shape", "offsets"),
    [
        ((6, 3), [0]),
        ((6,), [2, 2, 2, 5, 5]),
        ((3000, 5), [7, 255, 256, 513, 2900, 3000]),
        ((2048, 64), [0, 256, 2048]),
        ((5, 2, 20_001), [0, 1, 4]),
        ((70_000,), list(range(0, 70_000, 997))),
    ],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_sequence_scale_layouts(shape, offsets, dtype, rng):
    scales = normal(rng, len(offsets) - 1, "float64" if dtype == "float64" else "float32")
    offsets = np.array(offsets, np.int32)
    check(jax_ops.sequence_scale, ref.sequence_scale, normal(rng, shape, dtype), offsets, scales)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64", "uint64"])
def test_offsets_of_any_integer_dtype(dtype, x64):
    out = jax_ops.sequence_scale(jnp.ones(300), jnp.array([1, 2, 255], dtype), [2, 3])
    assert out.tolist() == [1, 2] + [3] * 253 + [1] * 45


def test_nan_padding_stays_out_of_the_scales_gradient():
    x = jnp.array([jnp.nan, 1.0, 2.0, jnp.nan])
    gradient = jax.grad(lambda s: jax_ops.sequence_scale(x, [1, 3], s)[1:3].sum())(jnp.ones(1))
    assert gradient == 3


DENSE = np.array([[0, 1, 0], [-2, 0, 4]], np.float32)
FORMATS = {
    "BCOO": lambda x: sparse.BCOO.fromdense(x, nse=5),
    "BCSR": lambda x: sparse.BCSR.fromdense(x, nse=5),
    "CSR": lambda x: sparse.CSR(jax.tree.leaves(FORMATS["BCSR"](x)), shape=x.shape),
    "COO": lambda x: sparse.coo_fromdense(x),
    "batched BCOO": lambda x: sparse.BCOO.fromdense(x, n_batch=1),
    "batched BCSR": lambda x: sparse.BCSR.fromdense(jnp.stack([x, x * (x > 0)]), n_batch=1),
    "BCOO with dense rows": lambda x: sparse.BCOO.fromdense(x[..., None], n_dense=1, nse=5),
}


@pytest.mark.parametrize("make", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_sparse_formats(make, transform):
    matrix = make(jnp.asarray(DENSE))
    halved, by_zero = (transform(jax_ops.sparse.divide)(matrix, s) for s in (2.0, 0.0))
    assert jax.tree.structure(halved) == jax.tree.structure(matrix)
    assert_same_bits(jax.tree.leaves(halved)[1:], jax.tree.leaves(matrix)[1:])
    assert_close(halved.data, matrix.data / 2)
    assert_close(transform(jax_ops.sparse.scale)(matrix, 3.0).data, matrix.data * 3)
    assert_close(by_zero.data, jnp.where(matrix.data == 0, 0, matrix.data * np.inf))


def test_sparse_integers():
    matrix = sparse.BCOO.fromdense(DENSE.astype(np.int32))
    assert_same_bits(jax_ops.sparse.divide(matrix, 2).todense(), DENSE / 2)
    assert_same_bits(jax_ops.sparse.scale(matrix, 2).todense(), 2 * DENSE.astype(np.int32))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_divisors_whose_reciprocal_is_out_of_range(dtype, transform):
    def divided(values, scalar):
        matrix = sparse.BCOO((values, np.arange(len(values))[:, None]), shape=(len(values),))
        return jax_ops.sparse.divide(matrix, scalar).data

    limits = jnp.finfo(dtype)
    huge, tiny = 2.0 ** (limits.maxexp - 1), float(limits.tiny)
    with precision_of(dtype):
        values = jnp.array([0, huge / 4, -1.5 * huge], dtype)
        assert_close(transform(divided)(values, huge), np.array([0, 0.25, -1.5]))
        # The CPU reads a traced subnormal as 0, in JAX's own division too.
        by_subnormal = transform(lambda values: divided(values, -tiny / 1024))
        got = by_subnormal(jnp.array([0, tiny, 3 * tiny, 1], dtype))
        assert_close(got, np.array([0, -1024, -3072, -np.inf]))
