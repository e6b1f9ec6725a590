"""`sample` against its definition in float64. test_sample_statistics.py tests the definition."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_same_bits, exhaustive, normal, precision_of
from support.sampling import KINDS, check_draws, draw_logits, every_kind, targets_of
from support.strategies import generators, widths

import jax_ops
from jax_ops._core import xla_fusion

KEY = np.uint32([2026, 12])
# One call has a row for each of these, with every kind of logits.
REQUESTS = [
    {},
    {"temperature": 0.7, "top_p": 0.95},
    {"temperature": 1.3, "top_p": 0.3},
    {"top_p": 0.9999},
    {"top_p": 0},
    {"top_k": 1},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    {"top_k": 7, "top_p": 0.8},
    {"top_k": 5000, "top_p": 0.99, "min_p": 1e-3},
    {"top_k": 40000},
    {"min_p": 0.05},
    {"min_p": 1},
    {"temperature": 0, "top_k": 20},
    {"temperature": 0},
    {"temperature": 1e30, "top_p": 0.5},
]


def per_row(requests):
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    return {
        name: jnp.array([r.get(name, x) for r in requests], type(x)) for name, x in defaults.items()
    }


@pytest.mark.parametrize(
    ("width", "dtype", "softcap"),
    [
        (2, "float32", None),
        (31, "bfloat16", None),
        (32, "float32", 2.0),
        (100, "float16", None),
        (129, "float32", None),
        (1000, "float32", None),
        (1001, "bfloat16", 5.0),
        (70001, "float32", None),
        exhaustive(50257, "float16", None),
        exhaustive(70001, "float32", 30.0),
        exhaustive(151936, "bfloat16", None),
    ],
)
def test_every_request_on_every_kind_of_row(width, dtype, softcap, rng):
    x = np.repeat(every_kind(rng, width, dtype)[:, None], len(REQUESTS), 1)
    options = per_row(REQUESTS) | {"softcap": softcap}
    assert targets_of(partial(jax_ops.sample, **options), KEY, x) == ["sample"]
    check_draws(KEY, x, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "width", "dtype", "softcap"),
    [
        (2**20, 3, "float32", None),
        (2**15, 33, "bfloat16", 5.0),
        (2**15, 150, "float32", None),
        (2**13, 365, "float16", None),
    ],
)
def test_many_narrow_rows(rows, width, dtype, softcap, rng):
    """A thread gets several tiny rows, a whole row or a long slice. The first rows are checked."""
    x = np.repeat(every_kind(rng, width, dtype), 2 * len(REQUESTS), 0)

    def among_many(key, logits, softcap=None, return_aux=False, **options):
        logits = np.resize(logits, (rows, width))
        options = {name: np.resize(values, rows) for name, values in options.items()}
        out = jax_ops.sample(key, logits, softcap=softcap, return_aux=return_aux, **options)
        return jax.tree.map(lambda y: y[: len(x)], out)

    check_draws(KEY, x, among_many, softcap=softcap, **per_row(len(x) // len(REQUESTS) * REQUESTS))


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(2**20 + 7, "bfloat16"), exhaustive(262144, "float32"), exhaustive(5_000_000, "float32")],
)
def test_very_wide_rows(width, dtype, rng):
    x = np.stack([draw_logits(rng, kind, (width,), dtype) for kind in ("flat", "peaked", "flat")])
    check_draws(KEY, x, top_p=jnp.float32([0.9, 0.9, 1]), top_k=jnp.int32([0, 50, 0]))


@pytest.mark.parametrize("shape", [(140, 3000), exhaustive((700, 9001))], ids=str)
def test_many_rows(shape, rng):
    check_draws(KEY, normal(rng, shape, scale=2), temperature=0.7, top_p=0.9)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 16385), (2, 40000), (1, 70001)], ids=["2 blocks", "4 blocks", "8 blocks"]
)
def test_few_rows_get_a_cluster_each(shape, rng):
    f = jax.jit(jax_ops.sample, static_argnames="return_aux")
    for kind in KINDS:
        x = draw_logits(rng, kind, (7 * shape[0], shape[1]))
        for start in range(0, len(REQUESTS), 7):
            requests = (2 * REQUESTS)[start : start + 7]
            check_draws(KEY, x, f, **per_row(requests * shape[0]))


@given(
    generators, widths, st.sampled_from(KINDS), st.sampled_from(["float16", "bfloat16", "float32"])
)
def test_any_shape_and_options(rng, width, kind, dtype):
    classes = int(rng.integers(1, width + 1)) if rng.random() < 0.4 else width
    x = np.full((2, 3, width), np.nan, jnp.dtype(dtype))
    x[..., :classes] = draw_logits(rng, kind, (2, 3, classes), dtype)
    options = {
        "temperature": np.float32(np.exp(rng.uniform(-2, 2, 3))),
        "top_k": int(classes ** rng.random()),
        "top_p": np.float32(rng.random((2, 1)) ** 0.3),
        "min_p": np.float32(rng.random() ** 8),
        "softcap": 30.0,
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.5}
    key = rng.integers(0, 2**32, rng.choice([1, 2, 4]), np.uint32)
    check_draws(key, x, num_classes=classes, **options)


@pytest.mark.parametrize("dtype", ["float64", exhaustive("bfloat16")])
@pytest.mark.parametrize("known_top_k", [False, True])
def test_formula(dtype, known_top_k, rng):
    x = np.repeat(every_kind(rng, 150, dtype)[:, None], len(REQUESTS), 1)
    with precision_of(dtype), xla_fusion.forced("formula"):
        options = per_row(REQUESTS) | ({"top_k": 20, "softcap": 30.0} if known_top_k else {})
        check_draws(KEY, x, num_classes=141, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [2, 20, 100, 50257, 2**20 + 7])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cpu_and_the_gpu_draw_the_same_ids(width, dtype, rng):
    x = np.repeat(every_kind(rng, width, dtype)[:2, None], len(REQUESTS), 1)
    f = jax.jit(partial(jax_ops.sample, **jax.device_get(per_row(REQUESTS))))
    on_cpu, on_gpu = (f(KEY, jax.device_put(x, jax.devices(name)[0])) for name in ("cpu", "gpu"))
    assert {d.platform for d in (*on_cpu.devices(), *on_gpu.devices())} == {"cpu", "gpu"}
    assert_same_bits(on_cpu, on_gpu)


@pytest.mark.parametrize("width", [5, 5000])
def test_log_probs_are_those_that_training_computes(width, rng):
    """The last row is so confident that `1 - p` would cancel."""
    x = normal(rng, (6, width), "bfloat16", 3)
    x[-1, 2] = 60
    options = {"temperature": np.float32(rng.uniform(0.5, 1.5, 6)), "softcap": 50.0}
    ids, aux = jax_ops.sample(KEY, x, top_p=0.9, return_aux=True, **options)
    np.testing.assert_allclose(aux.log_probs, jax_ops.log_probs(x, ids, **options), 2e-5)
    assert aux.log_probs[-1] < 0
    _, aux = jax_ops.sample(KEY, x, return_aux=True, **options)
    assert_same_bits(aux.log_probs, aux.truncated_log_probs)


@pytest.mark.quick
@pytest.mark.parametrize(("width", "dtype"), [(4, "float32"), (500, "float32"), (4, "float64")])
def test_a_bad_row_gives_minus_one_and_spoils_no_other(width, dtype):
    bad_options = [{"temperature": t} for t in (-1, np.nan, np.inf)]
    bad_options += [{name: p} for name in ("top_p", "min_p") for p in (-0.1, 1.5, np.nan)]
    requests = [{"top_p": 0.9}] * 3 + [{"temperature": 0}] * 3 + bad_options + [{}]
    x = np.zeros((len(requests), width), dtype)
    x[[0, 3], 1], x[[1, 4], 2], x[[2, 5]] = np.nan, np.inf, -np.inf
    with precision_of(dtype):
        ids, aux = jax_ops.sample(KEY, x, return_aux=True, **per_row(requests))
        assert_same_bits(jax_ops.sample(KEY, x, **per_row(requests)), ids)
    assert (np.asarray(ids[:-1]) == -1).all() and np.isnan(np.stack(aux)[:, :-1]).all()
    assert ids[-1] >= 0
    assert_close([x[-1] for x in aux], [-np.log(width)] * 2)


@pytest.mark.parametrize("width", [4, 100])
def test_extreme_logits_and_temperatures(width):
    x = np.full((4, width), -3e38, np.float32)
    x[:, 1:3] = [[3e38, 2e38], [1e-30, 0], [0.0, -0.0], [1, 1 + 2**-23]]
    temperature = np.float32([1, 2e-38, 1e-10, 1e-30])
    ids, aux = jax_ops.sample(KEY, x, temperature=temperature, top_k=1, top_p=0.9, return_aux=True)
    assert ids[np.array([0, 1, 3])].tolist() == [1, 1, 2]
    assert_close(aux.truncated_log_probs, np.log([1, 1, 0.5, 1]))


def test_a_tiny_temperature_where_the_soft_cap_rounds_out_of_order():
    """Each row has two neighboring floats. In a few rows the smaller gets the larger score."""
    best = np.linspace(15, 16, 5000, dtype=np.float32)
    best[0] = 15.709309577941895
    x = np.zeros((len(best), 256), np.float32)
    x[:, 0], x[:, 100] = best, np.nextafter(best, np.float32(99))
    ids = jax_ops.sample(KEY, x, temperature=1e-8, top_p=0.9, softcap=30.0)
    assert set(ids.tolist()) == {0, 100}


def test_a_generation_loop_compiles_once_for_all_requests(rng):
    table = jnp.asarray(normal(rng, (300, 300), scale=3))

    def step(state, **options):
        count, tokens = state
        key = jax.random.fold_in(jax.random.key(0), count)
        return count + 1, jax_ops.sample(key, table[tokens], **options)

    @jax.jit
    def generate(options):
        start = 0, jnp.arange(len(REQUESTS))
        return jax.lax.while_loop(lambda state: state[0] < 4, partial(step, **options), start)[1]

    for requests in REQUESTS, REQUESTS[::-1]:
        state = 0, jnp.arange(len(REQUESTS))
        for _ in range(4):
            state = step(state, **per_row(requests))
        assert_same_bits(generate(per_row(requests)), state[1])
    assert generate._cache_size() == 1


def test_a_vmap_over_keys_does_not_copy_the_logits(rng):
    x, keys = normal(rng, (2, 20000)), jax.random.split(jax.random.key(0), 50)
    f = jax.jit(jax.vmap(partial(jax_ops.sample, top_p=0.9), (0, None))).lower(keys, x).compile()
    assert f.memory_analysis().temp_size_in_bytes < x.nbytes
    assert_same_bits(f(keys, x)[7], jax_ops.sample(keys[7], x, top_p=0.9))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be finite and at least 0, got -1"),
        ({"temperature": [1, np.inf]}, ValueError, "temperature must be finite"),
        ({"temperature": None}, TypeError, "temperature must be an array of numbers"),
        ({"temperature": np.ones(3)}, ValueError, r"temperature must broadcast to shape \(2,\)"),
        ({"top_p": 95}, ValueError, r"top_p must be in \[0, 1\], got 95"),
        ({"top_p": True}, TypeError, "top_p must be a number"),
        ({"min_p": np.nan}, ValueError, r"min_p must be in \[0, 1\]"),
        ({"top_k": 0.9}, TypeError, "top_k must have an integer dtype"),
        ({"softcap": 0}, ValueError, "softcap must be finite and positive"),
        ({"num_classes": 0}, ValueError, "num_classes must be from 1 to K"),
        ({"return_aux": "yes"}, TypeError, "return_aux must be a Python bool"),
        ({"key": 0}, TypeError, "key must be a JAX random key"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        jax_ops.sample(**{"key": KEY, "logits": np.zeros((2, 5), np.float32)} | options)
