"""Seeded searches over shapes, dtypes, options and special values, against the references."""

from functools import partial

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FLOATS,
    assert_close,
    check,
    heads,
    in_float64,
    normal,
    precision_of,
    uniform,
    widened,
    with_gradients,
)
from support import references as ref
from support.strategies import generators, widths

import jax_ops

KEY = np.array([3, 4], np.uint32)
dtypes = st.sampled_from(FLOATS)
reductions = st.sampled_from(["none", "sum", "mean"])
fractions = st.sampled_from([0.0, 0.125, 0.75])
leading = st.lists(st.integers(1, 3), max_size=2).map(tuple)
shapes = st.builds(lambda rows, width: (*rows, width), leading, widths)


def with_specials(rng, x):
    limits = jax.numpy.finfo(x.dtype)
    specials = [np.inf, -np.inf, np.nan, -0.0, limits.smallest_subnormal, limits.max / 16]
    chosen = rng.choice(np.array(specials, float), x.shape).astype(x.dtype)
    return np.where(rng.random(x.shape) < 0.1, chosen, x)


def check_special_values(f, reference, *args):
    """Element by element, so that a huge value hides no error in a small one."""
    with jax.enable_x64():
        want = np.asarray(reference(*widened(args)))
    with precision_of(args[0].dtype):
        got = np.asarray(jax.jit(f)(*args))
    tolerance = 8 * float(jax.numpy.finfo(got.dtype).eps)
    np.testing.assert_allclose(got.astype(float), want, tolerance, 4 * tolerance)


@given(generators, shapes, dtypes, st.booleans())
def test_scale(rng, shape, dtype, after):
    check_special_values(
        lambda x: jax_ops.scale(x, -1.5, 0.25, bias_after_scale=after),
        lambda x: -1.5 * x + 0.25 if after else -1.5 * (x + 0.25),
        with_specials(rng, normal(rng, shape, dtype)),
    )


@given(generators, shapes, dtypes, fractions)
def test_label_smooth(rng, shape, dtype, epsilon):
    check_special_values(
        lambda y, prior: jax_ops.label_smooth(y, epsilon, prior=prior),
        lambda y, prior: ref.label_smooth(y, epsilon, prior),
        with_specials(rng, uniform(rng, shape, dtype)),
        uniform(rng, shape[-1], dtype),
    )


@given(generators, shapes, dtypes, st.integers(0, 9))
def test_sequence_scale(rng, shape, dtype, sequences):
    x = normal(rng, shape[::-1], dtype)
    offsets = np.sort(rng.integers(0, len(x) + 1, sequences + 1, np.int32))
    args = offsets, normal(rng, sequences, dtype)
    check(jax_ops.sequence_scale, ref.sequence_scale, x, *args)
    check_special_values(jax_ops.sequence_scale, ref.sequence_scale, with_specials(rng, x), *args)


@given(
    generators,
    shapes,
    dtypes,
    fractions,
    st.sampled_from(["upscale_in_train", "downscale_in_infer"]),
)
def test_dropout(rng, shape, dtype, rate, mode):
    shared = [dim for dim in range(len(shape)) if rng.random() < 0.3]
    options = {"rate": rate, "mode": mode, "broadcast_dims": shared}
    x = with_specials(rng, normal(rng, shape, dtype))
    check_special_values(
        partial(jax_ops.dropout, KEY, **options), partial(ref.dropout, KEY, **options), x
    )


@given(generators, shapes, dtypes, fractions, st.sampled_from(["layer", "rms"]))
def test_dropout_add_norm(rng, shape, dtype, rate, norm):
    def total(x, residual, bias):
        return residual + ref.dropout(KEY, x + bias, rate)

    def ours(x, residual, bias, scale):
        options = {"bias": bias, "scale": scale, "norm": norm, "epsilon": 0.5}
        return jax_ops.dropout_add_norm(KEY, x, residual, rate, **options)

    def reference(x, residual, bias, scale):
        return ref.norm(total(x, residual, bias), scale, 0, norm, 0.5), total(x, residual, bias)

    wide = "float64" if dtype == "float64" else "float32"
    x, residual, bias = (
        normal(rng, shape, dtype),
        normal(rng, shape, wide),
        normal(rng, shape[-1], dtype),
    )
    check(ours, reference, x, residual, bias, uniform(rng, shape[-1], wide))
    check_special_values(
        lambda x, r, b: jax_ops.dropout_add(KEY, x, r, rate, bias=b),
        total,
        with_specials(rng, x),
        residual,
        bias,
    )


@given(generators, shapes, dtypes, fractions, reductions, st.booleans(), st.sampled_from([1, 1000]))
def test_sigmoid_cross_entropy(rng, shape, dtype, smoothing, reduction, weighted, spread):
    options = {"label_smoothing": smoothing, "reduction": reduction}
    if weighted:
        options["weights"] = uniform(rng, [n if rng.random() < 0.5 else 1 for n in shape])
        options["pos_weight"] = uniform(rng, shape[-1]).astype(float)
        options["normalize"] = reduction != "mean"
    labels = rng.choice(np.array([0, 1, -100], np.int32), shape)
    x = normal(rng, shape, dtype, spread)
    junk = np.where(labels == -100, with_specials(rng, x), np.zeros_like(x))
    check(
        lambda x: jax_ops.sigmoid_cross_entropy(x + junk, labels, **options),
        lambda x: ref.sigmoid_cross_entropy(x, labels, **options),
        x,
        at_least=2e-7,
    )


@st.composite
def softmax_options(draw, rng, rows, classes, live):
    options = {
        "label_smoothing": draw(fractions),
        "z_loss": draw(st.sampled_from([0.0, 2.0**-10])),
        "softcap": draw(st.sampled_from([None, 2.0, 32.0])),
        "reduction": draw(reductions),
    }
    if draw(st.booleans()) or not live.all():
        options["prior"] = (live / live.sum()).astype(np.float32).astype(float)
    if draw(st.booleans()):
        options["class_weights"] = uniform(rng, classes).astype(float)
    if draw(st.booleans()):
        options["weights"] = rng.integers(0, 3, rows)
    return options


@given(generators, shapes, dtypes, st.booleans(), st.sampled_from([0, 1000]), st.data())
def test_softmax_cross_entropy(rng, shape, dtype, soft, level, data):
    *rows, classes = shape
    start, stop = np.sort(rng.integers(0, classes, 2))
    live = np.roll(
        (np.arange(classes) < start) | (np.arange(classes) >= stop), rng.integers(classes)
    )
    options = data.draw(softmax_options(rng, rows, classes, live))
    offset = 0 if options["softcap"] else level
    x = np.where(live, normal(rng, shape, "float64", 3) + offset, -np.inf).astype(
        jax.numpy.dtype(dtype)
    )
    labels = np.asarray(rng.choice([*np.flatnonzero(live)[[0, -1]], -100], rows), np.int32)
    if soft:
        labels = (uniform(rng, shape, "float64") * live / classes).astype(x.dtype)
    if not offset and data.draw(st.booleans()):
        options["temperature"] = 0.75
    if padding := data.draw(st.sampled_from([0, 0, 1, 7, 5000])):

        def padded(y):
            return np.concatenate([y, np.full((*y.shape[:-1], padding), np.nan, y.dtype)], -1)

        x, labels, options["num_classes"] = padded(x), padded(labels) if soft else labels, classes
        options |= {n: padded(options[n]) for n in ("prior", "class_weights") if n in options}
    ours = partial(jax_ops.softmax_cross_entropy, labels=labels, **options)
    reference = partial(ref.softmax_cross_entropy, labels=widened(labels), **options)
    with jax.enable_x64():
        want = jax.value_and_grad(lambda x: reference(x).sum())(widened(x))
    with precision_of(dtype):
        value, gradient = jax.jit(jax.value_and_grad(lambda x: ours(x).sum()))(x)
    # With one live class, the masses that a gradient is made of cancel.
    assert_close((value, gradient), want, terms=1 / live.sum() ** 2)


@settings(max_examples=2 * settings().max_examples)
@given(
    generators,
    st.sampled_from([(), (1,), (37,), (3, 50), (2, 3, 33)]),
    st.sampled_from([3, 40, 130]),
    st.sampled_from([5, 301, 4099]),
    st.sampled_from(["bfloat16", "float16", "float32"]),
    st.sampled_from([None, None, 1, 7, 64]),
    st.sampled_from([None, [0], [1]]),
)
def test_linear_cross_entropy(rng, rows, features, columns, dtype, chunk_size, wrt):
    args, options = heads.draw_with_options(rng, rows, features, columns, dtype)
    if dtype == "float16":
        options["reduction"] = "sum"  # A mean's gradient needs a loss scale.
    heads.check_head(args, options | {"chunk_size": chunk_size}, wrt=wrt)


@given(
    generators,
    st.integers(1, 40),
    st.integers(2, 300),
    dtypes,
    reductions,
    st.sampled_from([1, 30]),
)
def test_ctc_loss(rng, labels, classes, dtype, reduction, spread):
    blank, frames = int(rng.integers(classes)), 2 * labels + 1
    symbols = (blank + rng.integers(1, min(classes, 4), (3, labels))) % classes
    counts = rng.integers(0, labels + 1, 3)
    args = rng.integers(2 * counts, frames + 1), symbols, counts
    x = normal(rng, (3, frames, classes), dtype, spread)
    x[..., (blank + 4) % classes] = -np.inf if classes > 4 else 0
    options = {"blank": blank, "reduction": reduction}
    want, [dwant] = in_float64(lambda x: ref.ctc_loss(x, *args, **options), x)
    with precision_of(dtype):
        ours = partial(jax_ops.ctc_loss, **options)
        value, (again, [gradient]) = (
            jax.jit(ours)(x, *args),
            jax.jit(with_gradients(ours))(x, *args),
        )
    at_least = 1e-9 if dtype == "float64" else 1e-5 * spread
    # A certain outcome has loss and gradient 0, reached by cancelling terms of size 1.
    assert_close((value, again), (want, want), at_least, terms=1)
    assert_close(gradient, dwant, at_least, terms=0.1)
    assert gradient.dtype == x.dtype
