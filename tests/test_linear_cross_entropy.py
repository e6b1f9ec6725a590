from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references as ref
from support import assert_close, check, normal

from jax_ops import linear_cross_entropy as loss


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(
    ("rows", "chunk_size"),
    [((), 1), ((13,), None), ((13,), 1), ((13,), 5), ((3, 7), 4), ((8,), 99)],
)
def test_chunk_sizes(rows, chunk_size, reduction, rng):
    options = {"softcap": 5.0, "reduction": reduction, "return_aux": True}
    check(
        partial(loss, chunk_size=chunk_size, **options),
        lambda hidden, kernel, labels: ref.softmax_cross_entropy(
            hidden @ kernel, labels, **options
        ),
        normal(rng, (*rows, 6)),
        normal(rng, (6, 301)),
        rng.integers(0, 301, rows, np.int32),
    )


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_unreduced_losses_take_any_cotangent(chunk_size):
    def f(hidden):
        return loss(hidden, jnp.eye(2), [0, 0], chunk_size=chunk_size) @ jnp.array([0.0, 2.0])

    assert jax.grad(f)(jnp.zeros((2, 2))).tolist() == [[0, 0], [-1, 1]]


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_sums_across_chunks_are_in_float32(reduction):
    """In bfloat16, a sum of halves stops growing at 128."""

    def f(kernel, bias):
        hidden, labels = jnp.ones((1024, 1), jnp.bfloat16), np.zeros(1024, int)
        return loss(hidden, kernel, labels, bias=bias, chunk_size=1, reduction=reduction).sum()

    dkernel, dbias = jax.grad(f, (0, 1))(
        jnp.zeros((1, 2), jnp.bfloat16), jnp.zeros(2, jnp.bfloat16)
    )
    assert dkernel.tolist() == [dbias.tolist()] == [[-512, 512]]


def test_mixed_dtypes(rng):
    check(
        partial(loss, chunk_size=4, reduction="mean"),
        lambda h, kernel, y: ref.softmax_cross_entropy(h @ kernel, y, reduction="mean"),
        normal(rng, (9, 6), "bfloat16"),
        normal(rng, (6, 30)),
        np.arange(9, dtype=np.int32),
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(("labels", "weights"), [([1, -100], None), ([1, 1], [1, 0])])
def test_masked_nan_row_spoils_no_gradient(labels, weights, reduction):
    def gradients(last_row):
        def f(hidden, kernel):
            return loss(hidden, kernel, labels, weights=weights, reduction=reduction).sum()

        return jax.grad(f, (0, 1))(jnp.array([[1.0, 2.0], last_row]), jnp.eye(2))

    assert_close(gradients([np.nan, np.inf]), gradients([0.0, 0.0]))


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("none", 4)])
def test_matrix_products_and_memory(reduction, products):
    def f(hidden, kernel, labels):
        return loss(hidden, kernel, labels, chunk_size=128, reduction=reduction).sum()

    args = jnp.zeros((4096, 16)), jnp.zeros((16, 8192)), jnp.zeros(4096, int)
    lowered = jax.jit(jax.value_and_grad(f, (0, 1))).lower(*args)
    assert lowered.as_text().count("stablehlo.dot_general") == products
    all_logits = 4096 * 8192 * 4
    # cuBLAS takes a workspace of 32 MiB, whatever the sizes.
    assert lowered.compile().memory_analysis().temp_size_in_bytes < all_logits / 3
