"""Which calls a GPU leaves to XLA's fusion, and whether those calls are right on this backend."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    assert_close,
    check,
    custom_calls,
    normal,
    uniform,
    widened,
    with_gradients,
)
from support import references as ref
from support.sampling import check_draws, every_kind

import jax_ops
from jax_ops._core import xla_fusion
from jax_ops._random.philox import philox

KEY = np.array([3, 4], np.uint32)


@pytest.fixture(scope="module", autouse=True)
def _always_fused():
    with xla_fusion.forced("fusion"):
        yield


def sigmoid(x, **options):
    return jax_ops.sigmoid_cross_entropy(x, x > 0, **options)


def softmax(x, **options):
    return jax_ops.softmax_cross_entropy(x, jnp.zeros(x.shape[:-1], int), **options)


def gradient(f, **options):
    return jax.value_and_grad(lambda x: f(x, **options).sum())


def sequences(x):
    return jax_ops.sequence_scale(x, [0, 5], [2.0])


def rms_norm(x, rate=0.0, **options):
    return jax_ops.dropout_add_norm(KEY, x, x.astype(np.float32), rate, norm="rms", **options)[0]


RULE = [
    (rms_norm, (512, 1024), ["dropout_add_norm"]),
    (gradient(rms_norm), (512, 1024), []),
    (gradient(rms_norm), (2**15, 1024), ["dropout_add_norm", "dropout_add_norm_backward"]),
    (gradient(rms_norm, rate=0.1), (512, 1024), ["dropout_add_norm", "dropout_add_norm_backward"]),
    (gradient(rms_norm, rate=0.1, broadcast_dims=[1]), (64, 512, 1024), []),
    (
        jax.vmap(gradient(rms_norm, rate=0.1, broadcast_dims=[1])),
        (64, 512, 1024),
        ["dropout_add_norm", "dropout_add_norm_backward"],
    ),
    (sigmoid, (512, 80), []),
    (gradient(sigmoid), (512, 80), []),
    (gradient(sigmoid, reduction="mean"), (512, 80), ["sigmoid_sum_and_gradient", "element_mean"]),
    (partial(jax_ops.dropout, KEY), (8, 16, 32), ["dropout"]),
    (partial(jax_ops.dropout, KEY, broadcast_dims=[1]), (8, 16, 32), []),
    (partial(jax_ops.dropout, KEY, broadcast_dims=[0]), (2, 2**11, 2**10), ["dropout_mask"]),
    (softmax, (2**16, 16), []),
    (softmax, (2**16, 64), ["short_softmax"]),
    (lambda x: softmax(x.astype(np.float32)), (2**16, 64), []),
    (lambda x: softmax(x.astype(np.float32), reduction="sum"), (2**16, 64), ["short_softmax"]),
    (lambda x: jax_ops.distillation_loss(x, -x), (2**16, 128), []),
    (lambda x: jax_ops.distillation_loss(x, -x), (2**16, 100), ["short_distillation"]),
    (gradient(softmax), (2**16, 4), ["short_softmax"]),
    (softmax, (512, 1000), ["softmax_statistics"]),
    (gradient(softmax, reduction="mean"), (512, 1000), ["softmax_statistics_and_gradient"]),
    (partial(jax_ops.sample, KEY), (512, 16), []),
    (partial(jax_ops.sample, KEY), (512, 17), ["sample"]),
    (partial(jax_ops.sample, KEY, top_p=0.9), (512, 16), ["sample"]),
    (sequences, (512, 16), ["sequence_spread"]),
    (sequences, (512, 1024), ["sequence_spread", "scale"]),
]


@pytest.mark.jax_dependent
def test_the_rule():
    def targets(f, shape, dtype, platform):
        traced = jax.jit(f).trace(jax.ShapeDtypeStruct(shape, dtype))
        return custom_calls(traced.lower(lowering_platforms=(platform,)).as_text())

    with xla_fusion.forced(None):
        got = [sorted(targets(f, shape, jnp.bfloat16, "cuda")) for f, shape, _ in RULE]
        assert got == [sorted(expected) for *_, expected in RULE]
        assert targets(sigmoid, (512, 80), np.float32, "cpu") == ["sigmoid_loss"]
        with jax.enable_x64():
            assert targets(sigmoid, (512, 80), np.float64, "cuda") == ["sigmoid_loss"]


def check_value(f, reference, *args, terms=0.0):
    assert not custom_calls(jax.jit(f).lower(*args).as_text())
    with jax.enable_x64():
        expected = jax.jit(reference)(*widened(args))
    assert_close(jax.jit(f)(*args), expected, terms=terms)


def draw_rows(rng, classes, dtype):
    labels = np.where(rng.random((3, 7)) < 0.2, -100, rng.integers(0, classes, (3, 7)))
    return normal(rng, (3, 7, classes), dtype, 3.0), labels.astype(np.int32)


sizes = pytest.mark.parametrize(
    ("classes", "dtype"), [(3, "bfloat16"), (13, "float16"), (64, "float32")]
)


@sizes
@pytest.mark.parametrize("kind", ["plain", "smoothed", "by class", "soft"])
def test_cross_entropy(kind, classes, dtype, rng):
    x, labels = draw_rows(rng, classes, dtype)
    by_class = {"class_weights": uniform(rng, classes), "prior": uniform(rng, classes) / classes}
    options = {
        "plain": {"reduction": "mean"},
        "smoothed": {"label_smoothing": 0.125, "temperature": uniform(rng, 7)},
        "by class": {"label_smoothing": 0.125, "reduction": "mean", **by_class},
        "soft": {"weights": uniform(rng, (3, 1)), "reduction": "sum", **by_class},
    }[kind]
    labels = uniform(rng, x.shape, "float16", 0, 1) if kind == "soft" else labels
    pair = jax_ops.softmax_cross_entropy, ref.softmax_cross_entropy
    check_value(*(partial(f, **options) for f in pair), x, labels)


@sizes
@pytest.mark.parametrize("entropy", [False, True])
def test_log_probs(entropy, classes, dtype, rng):
    options = {"return_entropy": entropy, "temperature": 0.5, "mask": rng.random((3, 7)) < 0.8}
    pair = jax_ops.log_probs, ref.log_probs
    check_value(*(partial(f, **options) for f in pair), *draw_rows(rng, classes, dtype))


@sizes
@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl"])
def test_distillation(divergence, classes, dtype, rng):
    x, teacher = (draw_rows(rng, classes, dtype)[0] for _ in range(2))
    options = {"divergence": divergence, "temperature": 2.0}
    f, reference = (
        partial(f, **options) for f in (jax_ops.distillation_loss, ref.distillation_loss)
    )
    check_value(f, reference, x, teacher, terms=1)
    assert not np.any(jax.jit(f)(x, x))


@pytest.mark.parametrize("name", ["softmax_cross_entropy", "log_probs", "distillation_loss"])
@pytest.mark.parametrize("classes", [13, 64])
def test_edges_of_longer_rows_are_those_of_the_kernels(name, classes, rng):
    """test_short_rows.py does the same for a few classes."""
    x, labels = normal(rng, (9, classes)), np.int32([0, 0, 0, 0, 0, 0, -100, classes, 0])
    x[0, 0], x[1, 0], x[2], x[3, 7], x[4, 7], x[5, 1:] = 30, -np.inf, -np.inf, np.inf, np.nan, -1e38
    x[6] = np.nan
    args = (x, x[::-1], labels) if name == "distillation_loss" else (x, labels)
    f = partial(getattr(jax_ops, name), **{"return_entropy": True} if name == "log_probs" else {})
    assert not custom_calls(jax.jit(f).lower(*args).as_text())
    got = jax.jit(f)(*args)
    with xla_fusion.forced("kernel"):
        np.testing.assert_allclose(got, jax.jit(f)(*args), 1e-4, 1e-30)


# On the CPU, which takes the kernels anyway, jax 0.10 skips the rounding despite the barrier.
@pytest.mark.gpu
def test_the_value_sees_rounded_logits_as_the_gradient_does(rng):
    def f(hidden):
        return jax_ops.log_probs(hidden @ kernel, np.arange(32) % 16)

    hidden, kernel = (normal(rng, shape, "bfloat16") for shape in ((32, 16), (16, 16)))
    assert_close(jax.jit(f)(hidden), jax.jit(lambda x: jax.vjp(f, x)[0])(hidden))


@sizes
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_row_losses_under_transforms(axis_type, classes, dtype, rng):
    def mapped(module, x, labels):
        return jax.vmap(module.softmax_cross_entropy)(x, labels)

    x, labels = (np.concatenate([y, y[:1]]) for y in draw_rows(rng, classes, dtype))
    with jax.enable_x64():
        expected = with_gradients(partial(mapped, ref))(*widened((x, labels)))
    mesh = Mesh(jax.devices("cpu")[:2], "x", axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        args = jax.device_put((x, labels), NamedSharding(mesh, P("x")))
        assert_close(jax.jit(partial(mapped, jax_ops))(*args), expected[0])
        assert_close(jax.jit(with_gradients(partial(mapped, jax_ops)))(*args), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["sigmoid_cross_entropy", "sigmoid_focal_loss"])
def test_elementwise_losses(name, dtype, rng):
    x, labels = (
        normal(rng, (6, 37), dtype, 4),
        rng.choice([0, 1, 1, -100], (6, 37)).astype(np.int32),
    )
    options = {"weights": uniform(rng, 37) * (np.arange(37) > 0)}
    is_focal = name == "sigmoid_focal_loss"
    options |= {"gamma": 1.5} if is_focal else {"pos_weight": uniform(rng, 37), "normalize": True}
    f = partial(getattr(jax_ops, name), **options)
    assert not custom_calls(jax.jit(with_gradients(f)).lower(x, labels).as_text())
    check(f, partial(getattr(ref, name), **options), x, labels)


@pytest.mark.parametrize("name", ["sigmoid_cross_entropy", "sigmoid_focal_loss"])
def test_edges_of_elementwise_losses_are_those_of_the_kernels(name):
    grid = np.meshgrid(
        [-np.inf, -200, -30, 0, 1e-3, 30, np.inf, np.nan],
        [0, 0.25, 1, -100, np.nan],
        [0, 2],
        [0, 1],
    )

    def run(x, labels, weights, cotangents):
        out, pullback = jax.vjp(lambda x: getattr(jax_ops, name)(x, labels, weights=weights), x)
        return out, *pullback(cotangents)

    got = jax.jit(run)(*np.float32(grid))
    with xla_fusion.forced("kernel"):
        np.testing.assert_allclose(got, jax.jit(run)(*np.float32(grid)), 1e-4, 1e-30)


@pytest.mark.parametrize(("dtype", "rate"), [("float32", 0.0), ("bfloat16", 0.25)])
def test_rms_norm(dtype, rate, rng):
    def f(x, residual, bias, scale, offset):
        options = {"bias": bias, "scale": scale, "offset": offset, "broadcast_dims": (1,)}
        return jax_ops.dropout_add_norm(KEY, x, residual, rate, norm="rms", **options)

    args = normal(rng, (3, 5, 37), dtype), normal(rng, (3, 5, 37)), *normal(rng, (3, 37))
    assert not custom_calls(jax.jit(with_gradients(f)).lower(*args).as_text())
    check(f, lambda *xs: ref.dropout_add_norm(KEY, *xs, rate, "rms", (1,)), *args, terms=1)


@pytest.mark.parametrize(
    ("width", "dtype", "options"),
    [(3, "bfloat16", {}), (10, "float32", {"softcap": 5.0, "num_classes": 9})],
)
def test_sample(width, dtype, options, rng):
    """`check_draws` compares the fused ids with the kernel's, which come with `return_aux`."""
    x = np.stack([every_kind(rng, width, dtype) for _ in range(8)])
    options = options | {"temperature": np.float32([1, 0.7, 0, 1e30, 1e-30, 2, 1, 1])[:, None]}
    f = jax.jit(partial(jax_ops.sample, **options))
    assert not custom_calls(f.lower(KEY, x).as_text())
    np.testing.assert_array_equal(f(KEY, x), check_draws(KEY, x, **options))


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_sample_of_bad_rows_under_vmap(softcap):
    x = np.zeros((2, 10, 4), np.float32)
    x[:, [0, 3], 1], x[:, [1, 4], 2], x[:, [2, 5]] = np.nan, np.inf, -np.inf
    temperature = jnp.array([1, 1, 1, 0, 0, 0, -1, np.nan, np.inf, 1])
    f = jax.jit(jax.vmap(partial(jax_ops.sample, temperature=temperature, softcap=softcap)))
    keys = np.stack([KEY, KEY + 1])
    assert not custom_calls(f.lower(keys, x).as_text())
    ids = f(keys, x)
    is_bad = np.isin(np.arange(10), [0, 2, 3, 5, 6, 7, 8, *([] if softcap else [1, 4])])
    np.testing.assert_array_equal(ids == -1, [is_bad] * 2)
    with xla_fusion.forced("kernel"):
        np.testing.assert_array_equal(ids, f(keys, x))


@pytest.mark.parametrize("words", [1, 2, 4])
def test_shared_mask(words, rng):
    key, x = rng.integers(0, 2**32, words, np.uint32), normal(rng, (5, 3, 37))
    f = partial(jax_ops.dropout, rate=0.25, broadcast_dims=(1,))
    assert not custom_calls(jax.jit(f).lower(key, x).as_text())
    assert_close(jax.jit(f)(key, x), ref.dropout(key, x, 0.25, broadcast_dims=(1,)))


@pytest.mark.jax_dependent
def test_the_philox_of_a_gpu(rng):
    counter, key = rng.integers(0, 2**32, (4, 9), np.uint32), rng.integers(0, 2**32, 2, np.uint32)
    got = philox(jnp.asarray(counter), jnp.asarray(key), for_gpu=True)
    np.testing.assert_array_equal(got, ref.philox(counter, key))


def test_sequences_of_narrow_rows(rng):
    args = normal(rng, (40, 3), "bfloat16"), np.int32([1, 4, 4, 37]), uniform(rng, 3)
    targets = custom_calls(jax.jit(with_gradients(jax_ops.sequence_scale)).lower(*args).as_text())
    assert set(targets) == {"sequence_spread", "sequence_sum"}
    check(jax_ops.sequence_scale, ref.sequence_scale, *args, terms=1)
