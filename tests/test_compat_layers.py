"""Our Dropout layers against those of Flax NNX, Flax Linen and Equinox."""

import inspect
import io
import subprocess
import sys
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization
from support import assert_close, assert_same_bits, custom_calls

import jax_ops
from jax_ops.compat.equinox import Dropout as EquinoxDropout
from jax_ops.compat.linen import Dropout as LinenDropout
from jax_ops.compat.nnx import Dropout as NnxDropout

NNX = NnxDropout, nnx.Dropout
LINEN = LinenDropout, linen.Dropout
EQUINOX = EquinoxDropout, eqx.nn.Dropout
X = np.random.default_rng(0).standard_normal((3, 4, 8)).astype("float32")
TRANSFORMS = ["jit", "scan", "vmap", "remat"]


def key(seed=0):
    return jax.random.key(seed)


def plain(tree):
    def data(x):
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(x) if is_key else jnp.asarray(x)

    return jax.tree.map(data, tree)


def assert_interchangeable(run, layers):
    """The original, made to draw our mask, agrees only if it is handed the very same keys."""

    def our_mask(key, p, shape, **_):
        return jax_ops.dropout_mask(key, shape, 1 - p)

    got = plain(run(layers[0]))
    with mock.patch.object(jax.random, "bernoulli", our_mask):
        want = plain(run(layers[1]))
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]
    assert_close(got, want)


def test_importing_loads_no_framework():
    code = (
        "import sys, jax_ops, jax_ops.compat, jax_ops.compat.optax;"
        "print(sorted({'optax', 'flax', 'equinox'} & set(sys.modules)))"
    )
    # -P keeps a source tree in the working directory from hiding the installed package.
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("layers", [NNX, LINEN, EQUINOX])
@pytest.mark.parametrize("method", ["__init__", "__call__"])
def test_signature(layers, method):
    got, want = (inspect.signature(getattr(x, method)).parameters.values() for x in layers)
    assert [(p.name, p.kind, p.default) for p in got] == [(p.name, p.kind, p.default) for p in want]
    assert issubclass(*layers)


@pytest.mark.parametrize(
    "f",
    [
        lambda k, x: NnxDropout(0.25)(x, rngs=k),
        lambda k, x: LinenDropout(0.25).apply({}, x, False, k),
        lambda k, x: EquinoxDropout(0.25)(x, key=k),
    ],
)
def test_runs_our_kernel(f):
    assert custom_calls(jax.jit(f).lower(key(), X).as_text()) == ["dropout"]
    assert_same_bits(f(key(), X), jax_ops.dropout(key(), X, 0.25))


FLAX_OPTIONS = [
    {"rate": 0.25},
    {"rate": 0.0},
    {"rate": 1.0},
    {"rate": 0.5, "broadcast_dims": (0, -1)},
    {"rate": 0.5, "rng_collection": "noise"},
]


class NnxBlock(nnx.Module):
    def __init__(self, dropout, rngs):
        self.dropout = dropout(0.25, rngs=rngs)
        self.linear = nnx.Linear(8, 8, kernel_init=nnx.initializers.uniform(), rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.linear(self.dropout(x)))


@pytest.mark.parametrize("options", FLAX_OPTIONS)
def test_nnx_draws_the_same_keys(options):
    def run(dropout):
        rngs = nnx.Rngs(dropout=1, noise=2)
        layer, x = dropout(**options, rngs=rngs), jnp.asarray(X, jnp.bfloat16)
        outputs = [layer(x, rngs=source) for source in (None, None, rngs, rngs.noise, key())]
        return outputs, layer(x, deterministic=True), nnx.state(layer), nnx.state(rngs)

    assert_interchangeable(run, NNX)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_nnx_transforms(transform):
    def run(dropout):
        if transform in ("jit", "remat"):
            model = NnxBlock(dropout, nnx.Rngs(0))
            forward = getattr(nnx, transform)(lambda model, x: model(x))
        else:
            model = nnx.vmap(lambda k: NnxBlock(dropout, nnx.Rngs(k)))(jax.random.split(key(), 3))
            axes = {"in_axes": (0, nnx.Carry), "out_axes": nnx.Carry} if transform == "scan" else {}
            forward = getattr(nnx, transform)(lambda model, x: model(x), **axes)
        step = nnx.jit(nnx.value_and_grad(lambda model: (forward(model, X) ** 2).sum()))
        return step(model), step(model), nnx.state(model)

    assert_interchangeable(run, NNX)


def test_nnx_switches_and_checkpoints():
    ours, original = (NnxBlock(dropout, nnx.Rngs(seed)) for seed, dropout in enumerate(NNX))
    original(X)
    assert jax.tree.structure(nnx.state(ours)) == jax.tree.structure(nnx.state(original))
    nnx.update(ours, nnx.state(original))
    assert_same_bits(plain(nnx.state(ours)), plain(nnx.state(original)))
    original.eval()
    assert_same_bits(nnx.view(ours, deterministic=True)(X), original(X))
    ours.eval()
    assert_same_bits(ours(X), original(X))
    ours.train()
    assert (ours(X) == 0).any()


@pytest.mark.parametrize("dropout", NNX)
def test_nnx_errors(dropout):
    with pytest.raises(ValueError, match="rngs"):
        dropout(0.5)(X)
    with pytest.raises(TypeError, match="rngs"):
        dropout(0.5)(X, rngs=0)
    with pytest.raises(ValueError, match="deterministic"):
        dropout(0.5, deterministic=None)(X)


class LinenBlock(linen.Module):
    dropout: type
    train: bool = True

    @linen.compact
    def __call__(self, x, _=None):
        x = self.dropout(0.25, deterministic=not self.train)(x)
        x = linen.Dense(8, kernel_init=linen.initializers.uniform())(x)
        return self.dropout(0.25)(x, not self.train), None


@pytest.mark.parametrize("options", FLAX_OPTIONS)
def test_linen_draws_the_same_keys(options):
    def calls(layer, x):
        outputs = layer(x, False), layer(x, True), layer(x, False, key()), layer(x, False)
        return outputs, layer.make_rng("dropout"), layer.make_rng("noise")

    def run(dropout):
        rngs = {"dropout": key(1), "noise": key(2)}
        return dropout(**options).apply({}, jnp.asarray(X, jnp.bfloat16), rngs=rngs, method=calls)

    assert_interchangeable(run, LINEN)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linen_transforms(transform):
    stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True, "dropout": True}}
    options = {"scan": {**stacked, "length": 3}, "vmap": stacked}.get(transform, {})

    def run(dropout):
        model = getattr(linen, transform)(LinenBlock, **options)(dropout)
        variables = jax.jit(model.init)({"params": key(), "dropout": key(1)}, X, None)

        def loss(variables):
            return (model.apply(variables, X, None, rngs={"dropout": key(2)})[0] ** 2).sum()

        return jax.jit(jax.value_and_grad(loss))(variables)

    assert_interchangeable(run, LINEN)


def test_linen_evaluation_and_checkpoints():
    ours, original = (LinenBlock(dropout, train=False) for dropout in LINEN)
    saved = original.init(key(), X)
    restored = serialization.from_bytes(ours.init(key(1), X), serialization.to_bytes(saved))
    assert_same_bits(ours.apply(restored, X), original.apply(saved, X))


@pytest.mark.parametrize("dropout", LINEN)
def test_linen_errors(dropout):
    with pytest.raises(Exception, match='needs PRNG for "dropout"'):
        dropout(0.5).apply({}, X, False)
    for own in None, True:
        with pytest.raises(ValueError, match="deterministic"):
            dropout(0.5, deterministic=own).apply({}, X, own)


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
