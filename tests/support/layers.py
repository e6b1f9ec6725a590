"""Checks that the tests of all three Dropout layers use. `layers` is (ours, the framework's)."""

import inspect
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from support import assert_close, assert_same_bits, custom_calls

X = np.random.default_rng(0).standard_normal((3, 4, 8)).astype("float32")
TRANSFORMS = ["jit", "scan", "vmap", "remat"]
FLAX_OPTIONS = [
    {"rate": 0.25},
    {"rate": 0.0},
    {"rate": 1.0},
    {"rate": 0.5, "broadcast_dims": (0, -1)},
    {"rate": 0.5, "rng_collection": "noise"},
]


def key(seed=0):
    return jax.random.key(seed)


def as_arrays(tree):
    """Converts the leaves to JAX arrays, and PRNG keys to their data, for comparison."""

    def data(x):
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(x) if is_key else jnp.asarray(x)

    return jax.tree.map(data, tree)


def assert_interchangeable(run, layers):
    """Patches the framework's layer to draw our mask, so the two agree only if their keys do."""

    def our_mask(key, p, shape, **_):
        return jax_ops.dropout_mask(key, shape, 1 - p)

    got = as_arrays(run(layers[0]))
    with mock.patch.object(jax.random, "bernoulli", our_mask):
        want = as_arrays(run(layers[1]))
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]
    assert_close(got, want)


def assert_same_signatures(layers):
    for method in "__init__", "__call__":
        got, want = (inspect.signature(getattr(x, method)).parameters.values() for x in layers)
        assert [(p.name, p.kind, p.default) for p in got] == [
            (p.name, p.kind, p.default) for p in want
        ]
    assert issubclass(*layers)


def assert_runs_our_kernel(f):
    assert custom_calls(jax.jit(f).lower(key(), X).as_text()) == ["dropout"]
    assert_same_bits(f(key(), X), jax_ops.dropout(key(), X, 0.25))
