"""A row that is ignored or has weight 0 reaches no second derivative, even if it holds NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from support import assert_close, exhaustive, normal, probe

import jax_ops


def softmax(rows, shared, labels, **options):
    return jax_ops.softmax_cross_entropy(rows, labels, class_weights=shared[0] ** 2, **options)


def linear(rows, shared, labels, **options):
    return jax_ops.linear_cross_entropy(rows, shared, labels, bias=shared[0], **options)


def split_softmax(rows, shared, labels, **options):
    return jax.shard_map(
        lambda x, w: softmax(x, w, labels, axis_name="k", **options),
        mesh=Mesh(jax.devices("cpu")[:2], "k"),
        in_specs=P(None, "k"),
        out_specs=P(),
    )(rows, shared)


MASKED = [(-100, np.nan, "mean", None), (0, np.nan, "mean", 3.0), (0, np.inf, "none", None)]


@pytest.mark.parametrize(
    ("loss", "label", "junk", "reduction", "softcap"),
    [
        (loss, *row) if i == j else exhaustive(loss, *row)
        for i, loss in enumerate([linear, softmax, split_softmax])
        for j, row in enumerate(MASKED)
    ],
)
def test_second_derivatives_are_as_without_the_row(loss, label, junk, reduction, softcap, rng):
    def derivatives(rows, shared, labels, weights):
        def f(inputs):
            options = {"weights": weights, "reduction": reduction, "softcap": softcap}
            return loss(*inputs, labels, z_loss=0.1, **options).sum()

        direction = jnp.ones_like(rows).cumsum(1), shared
        return (
            jax.grad(lambda p: probe((jax.grad(f)(p)[0][:2], jax.grad(f)(p)[1])))((rows, shared)),
            jax.grad(lambda p: jax.jvp(f, [p], [direction])[1])((rows, shared)),
            jax.jvp(jax.grad(f), [(rows, shared)], [direction])[1],
        )

    rows, shared = normal(rng, (3, 4)), normal(rng, (4, 4))
    labels, weights = np.array([1, 3, label]), np.float32([1, 2, label != 0])
    rows[2, 1] = junk
    got = jax.jit(derivatives)(rows, shared, labels, weights)
    want = jax.jit(derivatives)(rows[:2], shared, labels[:2], weights[:2])
    assert_close(got, [(np.pad(drows, [(0, 1), (0, 0)]), d) for drows, d in want], 1e-4)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_weight_of_zero_masks_a_z_loss_that_overflows(reduction):
    def f(x):
        options = {"weights": [0.0], "z_loss": 0.1, "reduction": reduction}
        return jax_ops.softmax_cross_entropy(x, [0], **options).sum()

    assert_close(jax.value_and_grad(f)(jnp.array([[1e20, 0]])), (0, np.zeros((1, 2))))
