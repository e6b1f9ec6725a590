import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    FLOATS,
    assert_close,
    check,
    exhaustive,
    in_float64,
    normal,
    precision_of,
    with_gradients,
)
from support import references as ref
from support.draws import ctc_batch

from jax_ops import ctc_loss


def value_and_gradient(logits, *args, **options):
    losses, pullback = jax.vjp(lambda x: ctc_loss(x, *args, **options), jnp.asarray(logits))
    assert_close(ctc_loss(logits, *args, **options), losses)
    return losses, pullback(jnp.ones_like(losses))[0]


@pytest.mark.parametrize("labels", [[], [0], [0, 0], [0, 2], [2, 0, 2], [2, 2, 0], [0, 0, 0]])
def test_against_every_alignment(labels, x64, rng):
    blank, frames = 1, 5

    def collapsed(path):
        return [symbol for symbol, _ in itertools.groupby(path) if symbol != blank]

    paths = [p for p in itertools.product(range(3), repeat=frames) if collapsed(p) == labels]

    def brute_force(logits):
        log_p = jax.nn.log_softmax(logits[0])[np.arange(frames), np.array(paths)]
        return -jax.nn.logsumexp(log_p.sum(1), keepdims=True)

    def ours(logits):
        return ctc_loss(logits, [frames], np.array([labels], int), [len(labels)], blank=blank)

    check(ours, brute_force, normal(rng, (1, frames, 3), "float64", 2))


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((3, 1, 2, 1), "float32"),
        ((9, 70, 2, 31), "float32"),
        ((5, 90, 29, 32), "bfloat16"),
        ((2, 30, 40_001, 9), "float16"),
        ((3, 301, 1001, 130), "float64"),
        ((2, 1300, 50, 1100), "float32"),  # More labels than a block has threads.
        pytest.param((1, 4000, 99, 3700), "float64", marks=pytest.mark.gpu),  # Or shared memory.
    ],
    ids=str,
)
def test_sizes(sizes, dtype, rng):
    # A gradient is a probability less a share of the paths.
    check(ctc_loss, ref.ctc_loss, *ctc_batch(rng, *sizes, dtype), at_least=1e-9, terms=0.05)


@pytest.mark.parametrize(
    ("frames", "labels", "spread"), [(50, 10, 1), exhaustive(2000, 200, 1), (500, 50, 10)]
)
def test_float32_error_is_no_worse_than_optax(frames, labels, spread, rng):
    logits, lengths, symbols, counts = ctc_batch(rng, 4, frames, 30, labels)

    def theirs(x):
        paddings = np.arange(frames) >= lengths[:, None], np.arange(labels) >= counts[:, None]
        return optax.ctc_loss(x, paddings[0] * 1.0, symbols, paddings[1] * 1.0)

    exact = in_float64(ref.ctc_loss, logits.astype(float) * spread, lengths, symbols, counts)

    def errors(f):
        got = jax.tree.leaves(jax.jit(with_gradients(f))(logits * np.float32(spread)))
        return [
            np.abs(np.asarray(a) - np.asarray(b)).max()
            for a, b in zip(got, jax.tree.leaves(exact), strict=True)
        ]

    ours, optax_errors = errors(lambda x: ctc_loss(x, lengths, symbols, counts)), errors(theirs)
    one_rounding = np.spacing(np.asarray(exact[0], np.float32).max())
    assert ours[0] <= max(optax_errors[0], one_rounding)
    assert ours[1] <= optax_errors[1]


@pytest.mark.parametrize("dtype", FLOATS)
def test_no_labels(dtype):
    with precision_of(dtype):
        got = value_and_gradient(jnp.zeros((2, 2, 3), dtype), [2, 0], [[], []], [0, 0])
    frame = [-2 / 3, 1 / 3, 1 / 3]
    assert_close(got, (np.array([2 * np.log(3), 0]), np.array([[frame] * 2, [[0] * 3] * 2])))


def test_no_frames_at_all():
    losses, _ = value_and_gradient(np.zeros((2, 0, 3), np.float32), [0, 0], [[1], [1]], [0, 1])
    assert losses.tolist() == [0, np.inf]


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_impossible_alignment(zero_infinity):
    logits, args = jnp.zeros((2, 2, 3)), ([2, 2], [[1, 1], [1, 2]], [2, 2])
    losses, gradient = value_and_gradient(logits, *args, zero_infinity=zero_infinity)
    assert_close(losses, np.array([0 if zero_infinity else np.inf, 2 * np.log(3)]))
    assert_close(gradient, np.array([np.zeros((2, 3)), 1 / 3 - np.eye(3)[1:]]))
    assert jax.jvp(lambda x: ctc_loss(x, *args), [logits], [logits + 1])[1][0] == 0


def test_masked_classes():
    logits = jnp.array([[[0, 0, -jnp.inf]] * 2, [[-jnp.inf] * 3] * 2])
    args = [2, 2], [[1], [1]], [1, 1]
    losses, gradient = value_and_gradient(logits, *args)
    assert_close(losses, np.array([0.287682, np.inf]))
    assert_close(gradient, np.array([[[1 / 6, -1 / 6, 0]] * 2, np.zeros((2, 3))]))
    assert_close(jax.jacfwd(lambda x: ctc_loss(x, *args).sum())(logits), gradient)


def test_huge_logits():
    losses, gradient = value_and_gradient(jnp.array([[[0, -1e30, 1e30]] * 3]), [3], [[1]], [1])
    assert_close(losses, np.array([4e30]))
    assert jnp.isfinite(gradient).all()


def test_loss_is_never_negative(rng):
    logits = normal(rng, (200, 20, 2)) + np.array([-9, 9], np.float32)
    losses = ctc_loss(logits, [20] * 200, [[1]] * 200, [1] * 200)
    assert not np.signbit(losses).any()


def test_padding_has_no_effect(rng):
    logits, lengths, labels, counts = ctc_batch(rng, 6, 20, 5, 6)
    want = value_and_gradient(logits, lengths, labels, counts)
    logits[np.arange(20) >= lengths[:, None]] = np.nan
    labels[np.arange(6) >= counts[:, None]] = -(2**31)
    assert_close(value_and_gradient(logits, lengths, labels, counts), want)


@pytest.mark.parametrize(
    ("argument", "value"),
    [(0, np.nan), (1, -1), (1, 21), (1, 2**32 + 20), (2, 0), (2, 5), (2, -1), (3, -1), (3, 7)],
)
def test_a_bad_example_spoils_only_itself(argument, value, rng):
    args = [x if i == 0 else x.astype(np.int64) for i, x in enumerate(ctc_batch(rng, 3, 20, 5, 6))]
    want = jax.tree.map(np.array, value_and_gradient(*args))
    args[argument].flat[0] = value
    want[0][0] = want[1][0] = np.nan
    assert_close(value_and_gradient(*args), want)


def test_norm_by_times_divides_only_the_derivative(rng):
    logits, lengths, labels, counts = ctc_batch(rng, 3, 20, 5, 4)
    losses, gradient = value_and_gradient(logits, lengths, labels, counts)
    got = value_and_gradient(logits, lengths, labels, counts, norm_by_times=True)
    assert_close(got, (losses, gradient / np.maximum(lengths, 1)[:, None, None]))


def test_no_temporary_of_the_logits_size(rng):
    args = ctc_batch(rng, 4, 50, 4096, 10)
    compiled = (
        jax.jit(jax.value_and_grad(partial(ctc_loss, reduction="mean"))).lower(*args).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < args[0].nbytes / 8
