"""Our Dropout layer against that of Equinox."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import assert_docstring_runs, assert_same_bits
from support.layers import (
    TRANSFORMS,
    X,
    assert_interchangeable,
    assert_runs_our_kernel,
    assert_same_signatures,
    key,
)

from jax_ops.compat.equinox import Dropout as EquinoxDropout

pytestmark = pytest.mark.jax_dependent

EQUINOX = EquinoxDropout, eqx.nn.Dropout


def test_signatures_and_docstring():
    assert_same_signatures(EQUINOX)
    assert_docstring_runs(EquinoxDropout)


def test_runs_our_kernel():
    assert_runs_our_kernel(lambda k, x: EquinoxDropout(0.25)(x, key=k))


def equinox_model(dropout, k, p=0.25):
    return eqx.nn.Sequential([dropout(p), eqx.nn.Linear(8, 8, key=k), dropout(p)])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int32"])
def test_equinox_options(dtype):
    def run(dropout):
        x = jnp.asarray(4 * X).astype(dtype)
        return (
            [dropout(p)(x, key=key()) for p in (0.25, 1.0, jnp.float32(0.5))],
            dropout()(x, key=jax.random.PRNGKey(0)),
            dropout(inference=True)(x, key=key(), inference=False),
            [dropout(0)(x), dropout(inference=True)(x), dropout()(x, inference=True)],
        )

    assert_interchangeable(run, EQUINOX)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_equinox_transforms(transform):
    def loss(model):
        def call(x, k):
            return model(x, key=k)

        xs, keys = X[0], jax.random.split(key(1), 4)
        if transform == "scan":
            y = jax.lax.scan(lambda x, k: (call(x, k), None), xs[0], keys)[0]
        elif transform == "vmap":
            y = eqx.filter_vmap(call)(xs, keys)
        else:
            wrap = eqx.filter_jit if transform == "jit" else eqx.filter_checkpoint
            y = wrap(call)(xs[0], keys[0])
        return (y**2).sum()

    def run(dropout):
        # An array rate is traced, and must get the original's gradient of 0.
        model = equinox_model(dropout, key(), jnp.float32(0.25))
        return eqx.filter_jit(eqx.filter_value_and_grad(loss))(model)

    assert_interchangeable(run, EQUINOX)


def test_equinox_switches_and_checkpoints():
    original, file = equinox_model(eqx.nn.Dropout, key()), io.BytesIO()
    eqx.tree_serialise_leaves(file, original)
    file.seek(0)
    ours = eqx.tree_deserialise_leaves(file, equinox_model(EquinoxDropout, key(1), 0.5))
    assert ours[0].p == 0.25
    assert_same_bits(*(eqx.nn.inference_mode(model)(X[0, 0]) for model in (ours, original)))


@pytest.mark.parametrize("dropout", EQUINOX)
def test_equinox_errors_and_warnings(dropout):
    with pytest.raises(RuntimeError, match="requires a key"):
        dropout()(X)
    with pytest.warns(UserWarning, match="deprecated"):
        assert dropout()(X, deterministic=True) is X
