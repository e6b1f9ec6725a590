"""Our Dropout layer against that of Flax NNX, and lazy logits of modules that have state."""

import operator
from functools import partial

import flax
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import assert_close, assert_docstring_runs, assert_same_bits
from support.layers import (
    FLAX_OPTIONS,
    TRANSFORMS,
    X,
    as_arrays,
    assert_interchangeable,
    assert_runs_our_kernel,
    assert_same_signatures,
    key,
)

import jax_ops
from jax_ops.compat.nnx import Dropout as NnxDropout
from jax_ops.compat.nnx import lazy_logits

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
    assert_same_bits(as_arrays(nnx.state(ours)), as_arrays(nnx.state(original)))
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


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.head = nnx.BatchNorm(8, rngs=rngs), nnx.Linear(8, 5, rngs=rngs)
        self.dropout, self.calls = nnx.Dropout(0.5, rngs=rngs), 0

    def __call__(self, x, rngs=None):
        self.calls += 1
        setattr(self, f"normed_{self.calls}", nnx.Intermediate(x := self.norm(x)))
        return self.head(self.dropout(x, rngs=rngs))


ROWS = jnp.sin(jnp.arange(32.0)).reshape(4, 8)


def arrays_of(*modules):
    leaves = jax.tree.leaves(nnx.state(modules))
    return [
        jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in leaves
    ]


@pytest.mark.parametrize(
    "call",
    [
        lambda call, model, rngs: call(model, ROWS),
        lambda call, model, rngs: call(model.__call__, ROWS, rngs=rngs),
        lambda call, model, rngs: call(partial(model, rngs=rngs), ROWS),
        lambda call, model, rngs: call(lambda x, given: given["model"](x), ROWS, {"model": model}),
    ],
    ids=["module", "method", "partial", "argument"],
)
def test_lazy_logits_carries_every_update_out(call):
    def two_steps(apply):
        @nnx.jit
        @partial(nnx.value_and_grad, argnums=0)
        def step(model, rngs):
            return jax_ops.softmax_cross_entropy(call(apply, model, rngs), [0, 1, 2, 3]).sum()

        model, rngs = Stateful(), nnx.Rngs(1)
        results = [step(model, rngs) for _ in range(2)]
        assert results[0][0] != results[1][0] and model.calls == 2 and hasattr(model, "normed_2")
        return jax.tree.leaves(results), arrays_of(model, rngs)

    plain_call = two_steps(operator.call)
    assert_close(two_steps(lazy_logits), plain_call, 1e-4, terms=1)


def test_lazy_logits_leaves_an_unchanged_module_of_an_outer_trace_alone():
    head = nnx.Linear(8, 5, rngs=nnx.Rngs(0))
    logits, aux = jax.jit(lambda x: lazy_logits(lambda f: (f(x), x), head, has_aux=True))(ROWS)
    assert_close((logits.materialize(), aux), (head(ROWS), ROWS), terms=1)


def test_lazy_logits_keeps_the_order_of_a_dict():
    def model(layers):
        return nnx.Sequential(*layers.values())(ROWS)

    layers = {name: nnx.Linear(8, 8, rngs=nnx.Rngs(ord(name))) for name in "ba"}
    with jax.checking_leaks():
        assert_close(lazy_logits(model, layers).materialize(), model(layers), terms=1)


def test_no_update_is_lost_without_it():
    with pytest.raises(flax.errors.TraceContextError):
        jax_ops.lazy_logits(Stateful(), ROWS)


def test_a_head_that_raises_leaves_the_module_as_it_was():
    model = Stateful()
    with pytest.raises(ValueError, match="relu"):
        lazy_logits(lambda model: jax.nn.relu(model(ROWS)), model)
    assert model.calls == 0
    assert_same_bits(arrays_of(model), arrays_of(Stateful()))


def test_docstring_of_lazy_logits():
    assert_docstring_runs(lazy_logits)
