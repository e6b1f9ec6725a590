"""`sample` and `top_k` of lazy logits agree with those of the materialized logits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, check, exhaustive, normal, wide_dot
from support import references as ref

import jax_ops
from jax_ops._sampling import chunks

KEY = np.uint32([5, 6])
MODELS = {
    "capped and scaled": lambda h, w, down, up: 7 * jnp.tanh(h @ w / 5) / 1.3,
    "LoRA": lambda h, w, down, up: -(h @ w + h @ down @ up),
    "padded and masked": lambda h, w, down, up: (h @ w + jnp.where(up[0] > 0, -jnp.inf, 0))[
        ..., :295
    ],
}


@pytest.fixture
def args(rng, monkeypatch):
    """Gives the models' arguments, whose logits then take chunks of five rows."""
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", 5 * 300 * 4)
    return [normal(rng, shape, scale=0.7) for shape in [(3, 7, 8), (8, 300), (8, 2), (2, 300)]]


@pytest.mark.parametrize("name", MODELS)
def test_models(name, args):
    temperature = np.float32([0, 0.5, 1, 1, 2, 1, 1])

    def f(call, *args):
        logits = call(MODELS[name], *args)
        limits = {"top_k": np.int32([[0], [9], [100]]), "top_p": 0.9}
        return jax_ops.sample(
            KEY, logits, temperature=temperature, return_aux=True, **limits
        ), jax_ops.top_k(logits, 4)

    lazy = jax.jit(partial(f, jax_ops.lazy_logits))
    assert_close(lazy(*args), jax.jit(partial(f, lambda model, *xs: model(*xs)))(*args), terms=1)
    assert "1x1x5x300xf32" in lazy.lower(*args).as_text()


@pytest.mark.parametrize("name", ["capped and scaled", exhaustive("LoRA")])
def test_gradients_of_the_top_values(name, args):
    def ours(*args):
        return jax_ops.top_k(jax_ops.lazy_logits(MODELS[name], *args), 4)

    check(ours, lambda *args: ref.top_k(MODELS[name](*args), 4), *args, at_least=3e-5)


def test_16_bit_heads_keep_float32_logits_and_odd_vocabularies_are_padded(rng):
    hidden, table = normal(rng, (600, 8), "bfloat16"), normal(rng, (201, 8), "bfloat16")
    lazy, dense = (
        jax_ops.LazyLogits(hidden, table, transpose_kernel=True),
        wide_dot(hidden, table.T),
    )
    values, ids = jax_ops.top_k(lazy, 201)
    assert values.dtype == np.float32 and ids.max() == 200
    assert_close(values, jax_ops.top_k(dense, 201)[0], terms=1)
    assert (
        jax_ops.sample(KEY, lazy, top_p=0.9) == jax_ops.sample(KEY, dense, top_p=0.9)
    ).mean() > 0.995


@pytest.mark.parametrize("under_vmap", [False, True])
def test_memory_stays_under_one_gib(under_vmap):
    def f(hidden, kernel):
        logits = jax_ops.LazyLogits(hidden, kernel)
        return jax_ops.top_k(logits, 64), None if under_vmap else jax_ops.sample(KEY, logits)

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(8, 1024, 16), (16, 151936)]]
    compiled = jax.jit(jax.vmap(f, (0, None)) if under_vmap else f).lower(*shapes).compile()
    # XLA may run the two loops side by side.
    assert compiled.memory_analysis().temp_size_in_bytes < (1 if under_vmap else 2) * 2**30
