"""Our Dropout layer against that of Flax Linen."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, serialization
from support import assert_docstring_runs, assert_same_bits
from support.layers import (
    FLAX_OPTIONS,
    TRANSFORMS,
    X,
    assert_interchangeable,
    assert_runs_our_kernel,
    assert_same_signatures,
    key,
)

from jax_ops.compat.linen import Dropout as LinenDropout

pytestmark = pytest.mark.jax_dependent

LINEN = LinenDropout, linen.Dropout


def test_signatures_and_docstring():
    assert_same_signatures(LINEN)
    assert_docstring_runs(LinenDropout)


def test_runs_our_kernel():
    assert_runs_our_kernel(lambda k, x: LinenDropout(0.25).apply({}, x, False, k))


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
