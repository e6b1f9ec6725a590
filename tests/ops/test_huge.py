"""Past 2^32 elements. Inputs repeat with an odd period, so a wrapped index gives a wrong answer."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal, widened
from support import references as ref

import jax_ops

pytestmark = [pytest.mark.gpu, pytest.mark.huge]

ROWS, WIDTH, PERIOD = 85462, 50257, 7
KEY = np.array([5, 6], np.uint32)
# The rows that hold elements 2^31 and 2^32, and both ends.
SAMPLE = np.array([0, 2**31 // WIDTH, 2**32 // WIDTH, ROWS - 1])
BLOCK = normal(np.random.default_rng(0), (PERIOD, WIDTH), "bfloat16")
SAMPLED = widened(BLOCK[SAMPLE % PERIOD])


@pytest.fixture(scope="module")
def x():
    return jax.jit(lambda block: block[jnp.arange(ROWS) % PERIOD])(BLOCK)


def rows_of(result):
    return jnp.stack([result[int(row)] for row in SAMPLE])


def mask():
    return ref.kept_at(KEY, SAMPLE[:, None] * WIDTH + np.arange(WIDTH), 0.5)


def test_scale_and_label_smooth(x):
    assert_close(rows_of(jax_ops.scale(x, 2.0, 1.0)), 2 * SAMPLED + 1)
    smoothed = jax_ops.label_smooth(x, 0.5, prior=BLOCK[0])
    assert_close(rows_of(smoothed), (SAMPLED + SAMPLED[0]) / 2)


def test_sequence_scale(x):
    offsets, scales = jnp.array([0, 9, ROWS - 1, ROWS]), jnp.array([2.0, 4.0, 8.0])
    f = partial(jax_ops.sequence_scale, offsets=offsets)
    out, pullback = jax.vjp(lambda x, scales: f(x, scales=scales), x, scales)
    want = SAMPLED * np.array([2, 4, 4, 8])[:, None]
    assert_close(rows_of(out), want)
    del out
    dx, dscales = pullback(x)
    squares = (widened(BLOCK) ** 2).sum(1)[np.arange(ROWS) % PERIOD]
    assert_close((rows_of(dx), dscales), (want, np.add.reduceat(squares, offsets[:-1])))


def test_sample_and_top_k(x):
    _, top_ids = jax_ops.top_k(x, 5)
    assert_close(rows_of(top_ids), np.argsort(-SAMPLED, stable=True)[:, :5])
    variates = [ref.exponential_variates(KEY, (WIDTH,), row) for row in SAMPLE]
    assert_close(rows_of(jax_ops.sample(KEY, x)), (SAMPLED - np.log(variates)).argmax(-1))


def test_dropout(x):
    assert_close(rows_of(jax_ops.dropout(KEY, x)), 2 * SAMPLED * mask())
    assert_close(rows_of(jax_ops.dropout_mask(KEY, x.shape)), mask())
    assert_close(rows_of(jax_ops.dropout_add(KEY, x, x)), SAMPLED + 2 * SAMPLED * mask())


def test_dropout_add_norm(x, x64):
    @jax.jit
    def ours(x):
        normed, pullback = jax.vjp(lambda b: jax_ops.dropout_add_norm(KEY, b, x)[0], x)
        return rows_of(normed), rows_of(pullback(x)[0])

    normed, pullback = jax.vjp(
        lambda b: ref.norm(ref.rounded(SAMPLED + 2 * b * mask(), x.dtype)), SAMPLED
    )
    assert_close(ours(x), (normed, pullback(SAMPLED)[0]))


def test_sigmoid_cross_entropy(x, x64):
    def mean(x):
        return jax_ops.sigmoid_cross_entropy(x, x > 1, reduction="mean")

    value, gradient = jax.jit(jax.value_and_grad(mean))(x)
    losses = ref.sigmoid_cross_entropy(widened(BLOCK), BLOCK > 1)
    assert_close(value, losses.mean(1)[np.arange(ROWS) % PERIOD].mean())
    assert_close(rows_of(gradient), (jax.nn.sigmoid(SAMPLED) - (SAMPLED > 1)) / x.size)
    del gradient
    assert_close(rows_of(jax_ops.sigmoid_cross_entropy(x, x > 1)), losses[SAMPLE % PERIOD])


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_softmax_cross_entropy(x, reduction, x64):
    labels = np.arange(ROWS) % PERIOD
    f = partial(jax_ops.softmax_cross_entropy, labels=labels, reduction=reduction)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: f(x).sum()))(x)
    losses = ref.softmax_cross_entropy(widened(BLOCK), np.arange(PERIOD))
    want = jax.nn.softmax(SAMPLED) - jax.nn.one_hot(labels[SAMPLE], WIDTH)
    assert_close((value, rows_of(gradient)), (losses[labels].sum(), want))


def test_short_rows_and_the_focal_loss(x, x64):
    """50257 is 29 times 1733."""

    def gradients(module, x):
        def total(x):
            labels = jnp.zeros((len(x), 1733), np.int32)
            return module.softmax_cross_entropy(x.reshape(-1, 1733, 29), labels, reduction="sum")

        focal = partial(module.sigmoid_focal_loss, labels=x > 1, reduction="sum")
        return jax.grad(total)(x), jax.grad(focal)(x)

    got = jax.tree.map(rows_of, jax.jit(partial(gradients, jax_ops))(x))
    assert_close(got, gradients(ref, SAMPLED))


def test_log_probs(x, x64):
    def total(f, x, rows):
        found, entropy = f(x, np.stack([rows % PERIOD, rows % WIDTH], 1), return_entropy=True)
        return found.sum() + entropy.sum(), (found, entropy)

    ours = jax.grad(partial(total, jax_ops.log_probs, rows=np.arange(ROWS)), has_aux=True)
    want = jax.grad(partial(total, ref.log_probs, rows=SAMPLE), has_aux=True)(SAMPLED)
    assert_close(jax.tree.map(rows_of, jax.jit(ours)(x)), want, terms=1 / WIDTH)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_distillation_loss(x, reduction, x64):
    def gradient(f, x):
        return jax.grad(lambda y: f(y, -x, divergence="jsd", reduction=reduction).sum())(x)

    got = rows_of(jax.jit(partial(gradient, jax_ops.distillation_loss))(x))
    assert_close(got, gradient(ref.distillation_loss, SAMPLED), terms=1 / WIDTH)


@pytest.mark.parametrize("rows", [42731, 85462])
def test_softmax_of_zero_logits(rows):
    losses = jax_ops.softmax_cross_entropy(jnp.zeros((rows, WIDTH), jnp.bfloat16), [1] * rows)
    assert_close(losses, np.full(rows, 10.824905))


def test_linear_cross_entropy(x64):
    labels = np.arange(ROWS) % PERIOD
    hidden = jax.nn.one_hot(labels, PERIOD, dtype=jnp.bfloat16)
    losses = jax_ops.linear_cross_entropy(hidden, BLOCK, labels, chunk_size=ROWS)
    assert_close(losses, ref.softmax_cross_entropy(widened(BLOCK), np.arange(PERIOD))[labels])


def cross_entropy(operators, head, labels):
    return operators.softmax_cross_entropy(head(1), labels)


def capped_log_probs(operators, head, labels):
    ids = jnp.where(labels[:, None] < 0, -100, labels[:, None] + np.arange(0, 50000, 2500))
    log_probs, entropy = operators.log_probs(head(1), ids, softcap=30.0, return_entropy=True)
    return log_probs.mean(1) + entropy


def distillation(operators, head, labels):
    return operators.distillation_loss(head(1), jax.lax.stop_gradient(head(-1)), labels)


@pytest.mark.parametrize(
    ("loss", "dtype", "tensor_cores", "masked_rows"),
    [
        (cross_entropy, "bfloat16", "0", 0),
        (cross_entropy, "bfloat16", "1", 0),
        (cross_entropy, "float16", "1", 0),
        (cross_entropy, "bfloat16", "ampere", 0),
        (capped_log_probs, "bfloat16", "1", 0),
        # With so many masked rows, the route's own backward matmuls run.
        (capped_log_probs, "bfloat16", "ampere", ROWS // 3),
        (distillation, "bfloat16", "1", 0),
    ],
)
def test_linear_gradient_in_one_chunk(loss, dtype, tensor_cores, masked_rows, monkeypatch):
    monkeypatch.setenv("JAX_OPS_TENSOR_CORES", tensor_cores)
    labels = np.pad(np.arange(ROWS) % PERIOD, (0, masked_rows), constant_values=-100)
    arrays = jax.nn.one_hot(labels, PERIOD, dtype=dtype), BLOCK.astype(dtype)

    def total(hidden, kernel):
        def head(sign):
            return jax_ops.LazyLogits(sign * hidden, kernel, chunk_size=len(labels))

        return loss(jax_ops, head, labels).sum()

    f = jax.jit(jax.grad(total, (0, 1)))
    [plan] = jax_ops.explain(f, *arrays)
    assert plan.chunk_rows == len(labels)
    if jax.devices()[0].compute_capability == "9.0":
        assert plan.route == {"0": "xla", "1": "hopper", "ampere": "ampere"}[tensor_cores]
    dhidden, dkernel = f(*arrays)
    with jax.enable_x64():
        block = widened(arrays[1])
        dlogits = jax.grad(lambda x: loss(ref, lambda s: s * x, np.arange(PERIOD)).sum())(block)
        dlogits = np.asarray(dlogits)
    assert_close(dhidden[SAMPLE], (dlogits @ block.T)[labels[SAMPLE]], 1e-2, terms=0.1)
    errors = widened(dkernel) - np.bincount(labels[:ROWS])[:, None] * dlogits
    assert np.linalg.norm(errors) <= 5e-3 * np.linalg.norm(widened(dkernel))


def test_ctc_loss(x, x64):
    def lengths_and_labels(count):
        return np.full(count, 2), np.full((count, 1), 3), np.full(count, 1)

    def total(f, x):
        return f(x.reshape(-1, 2, WIDTH), *lengths_and_labels(len(x) // 2)).sum()

    gradient = jax.jit(jax.grad(partial(total, jax_ops.ctc_loss)))(x)
    want = jax.grad(partial(total, ref.ctc_loss))(
        widened(BLOCK[np.arange(ROWS - 4, ROWS) % PERIOD])
    )
    assert_close(gradient[-4:], want)


def test_ctc_align_and_decode(x):
    args = np.full(ROWS // 2, 2), np.full((ROWS // 2, 1), 3), np.full(ROWS // 2, 1)

    def both(module, x, *args):
        x = x.reshape(-1, 2, WIDTH)
        return module.ctc_align(x, *args), module.ctc_greedy_decode(x, args[0])

    got = jax.tree.map(lambda y: y[-7:], jax.jit(partial(both, jax_ops))(x, *args))
    with jax.enable_x64():
        last = widened(BLOCK[np.arange(ROWS - 14, ROWS) % PERIOD])
        assert_close(got, both(ref, last, *(y[-7:] for y in args)))


def test_rnnt_loss(x):
    def total(f, x):
        count = len(x) // 26
        args = np.full(count, 13), np.full((count, 1), 3), np.full(count, 1)
        losses = f(x.reshape(count, 13, 2, WIDTH), *args)
        return losses.sum(), losses[-1]

    gradient, loss = jax.jit(jax.grad(partial(total, jax_ops.rnnt_loss), has_aux=True))(x)
    with jax.enable_x64():
        last = widened(BLOCK[np.arange(ROWS - 26, ROWS) % PERIOD])
        want = jax.grad(partial(total, ref.rnnt_loss), has_aux=True)(last)
    assert_close((gradient[-26:], loss), want)
