"""JAX's debugging aids stay silent on healthy input, and still report what is wrong."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, exhaustive, with_gradients
from support.cases import BY_NAME

import jax_ops

pytestmark = pytest.mark.jax_dependent

NAMES = ["dropout_shared_mask", "dropout_add_rms_norm", "sigmoid_mean", "sparse_divide"]
NAMES += ["softmax", "softmax_mean", "linear_mean", "ctc_mean", "rnnt"]
NAMES += map(exhaustive, ["log_probs", "distillation_reverse_kl", "distillation_jsd", "ctc_align"])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, exhaustive(jax.disable_jit)], ids=["eager", "no jit"]
)
def test_healthy_gradient_sets_off_no_alarm(name, mode):
    """The cases have ignored labels and padded frames."""
    f, args = with_gradients(BY_NAME[name].function), BY_NAME[name].draw()
    with jax.debug_nans(True), jax.debug_infs(True), mode():
        got = f(*args)
    assert_close(got, jax.jit(f)(*args), 3e-5)


def test_a_bad_label_sets_off_debug_nans():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax_ops.softmax_cross_entropy(jnp.zeros(3), jnp.array(3))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "draw",
    [
        jax_ops.dropout,
        lambda key, x: jax_ops.dropout(key, x + 1j),
        lambda key, x: jax_ops.dropout_mask(key, x.shape),
        lambda key, x: jax_ops.dropout_add(key, x, x),
        lambda key, x: jax_ops.dropout_add_norm(key, x, x),
    ],
    ids=["dropout", "complex", "mask", "add", "norm"],
)
def test_key_reuse_is_reported(draw, transform):
    x = np.ones(8, np.float32)
    with jax.debug_key_reuse(True):
        got = transform(lambda key: draw(key, x))(jax.random.key(0))
        with pytest.raises(jax.errors.KeyReuseError):
            transform(lambda key: (draw(key, x), draw(key, x)))(jax.random.key(0))
    assert_close(got, draw(jax.random.key(0), x))


def test_masked_row_with_an_infinite_loss_sets_off_no_alarm():
    logits = jnp.array([[0, 0], [-np.inf, 0]])
    options = {"weights": [1.0, 0.0], "reduction": "mean", "return_aux": True}
    with jax.debug_infs(True), jax.disable_jit():
        loss, _ = jax_ops.softmax_cross_entropy(logits, [0, 0], **options)
    assert_close(loss, np.log(2))
