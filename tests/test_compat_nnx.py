"""Our Dropout layer against that of Flax NNX."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from layers import (
    FLAX_OPTIONS,
    TRANSFORMS,
    X,
    assert_interchangeable,
    assert_runs_our_kernel,
    assert_same_signatures,
    key,
    plain,
)
from support import assert_docstring_runs, assert_same_bits

from jax_ops.compat.nnx import Dropout as NnxDropout

pytestmark = pytest.mark.jax_dependent

NNX = NnxDropout, nnx.Dropout


def test_signatures_and_docstring():
    assert_same_signatures(NNX)
    assert_docstring_runs(NnxDropout)


def test_runs_our_kernel():
    assert_runs_our_kernel(lambda k, x: NnxDropout(0.25)(x, rngs=k))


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


@pytest.mark.parametrize(
    "misuse",
    [
        lambda dropout: dropout(0.5)(X),
        lambda dropout: dropout(0.5)(X, rngs=0),
        lambda dropout: dropout(0.5)(X, rngs=nnx.Rngs(params=0)),
        lambda dropout: dropout(0.5, deterministic=None)(X),
    ],
    ids=["no rngs", "bad rngs", "no stream", "no mode"],
)
def test_nnx_errors_are_flax_errors(misuse):
    def error_of(dropout):
        with pytest.raises((AttributeError, KeyError, TypeError, ValueError)) as error:
            misuse(dropout)
        return error.type, str(error.value)

    assert error_of(NnxDropout) == error_of(nnx.Dropout)
