"""What the driver gives a row loss that defines only what it must. This one has no kernels."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from support import assert_close, check, normal, uniform, with_gradients

from jax_ops._linear.projection import Projection
from jax_ops._loss.driver import Driver
from jax_ops._loss.logits import Logits
from jax_ops._loss.row_loss import RowLoss

pytestmark = pytest.mark.quick

LABELS = np.array([[0, 7, -100, 3, 4], [6, 1, 2, -100, 5]], np.int32)


class Sums(NamedTuple):
    total: Array
    own: Array


class Miss(RowLoss[Sums]):
    """1 - softmax(sharpness * x)[label], with a sharpness for each row."""

    sharpness: Array
    record = Sums

    def statistics(self, x, is_label, scoring):
        e = jnp.exp(self.sharpness * x)
        return Sums(e.sum(-1), jnp.where(is_label, e, 0).sum(-1))

    def merge(self, parts, reduce, scoring):
        return Sums(*(reduce("sum", part) for part in parts))

    def losses(self, s, scoring):
        return 1 - s.own / s.total


def miss(source, sharpness, weights, reduction, axis_name=None):
    driver = Driver.checked(source, LABELS, weights, -100, 4.0, reduction, axis_name)
    return driver.run(Miss(sharpness))


def dense(hidden, kernel, *others, **options):
    return miss(Logits.checked(hidden @ kernel), *others, **options)


def linear(hidden, kernel, *others, **options):
    return miss(Projection.checked(hidden, kernel, None, 4), *others, **options)


def reference(hidden, kernel, sharpness, weights, reduction):
    p = jax.nn.softmax(sharpness * 4 * jnp.tanh(hidden @ kernel / 4))
    weights = weights * (LABELS >= 0)
    losses = weights * (1 - (p * jax.nn.one_hot(LABELS, 8)).sum(-1))
    return losses.sum() / weights.sum() if reduction == "mean" else losses


def draw(rng):
    shapes = (2, 5, 3), (3, 8)
    return *(normal(rng, s) for s in shapes), uniform(rng, (2, 5, 1)), uniform(rng, (2, 5))


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("f", [dense, linear])
def test_value_and_gradients(f, reduction, rng):
    f, expected = (partial(g, reduction=reduction) for g in (f, reference))
    check(f, expected, *draw(rng), at_least=1e-4)


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split classes"])
def test_a_weight_of_zero_masks_nan_and_any_other_keeps_it(split, rng):
    hidden, kernel, sharpness, weights = draw(rng)
    logits, weights[0, 1] = hidden @ kernel, 0

    def f(x, weights):
        return miss(Logits.checked(x), sharpness, weights, "none", "k" if split else None)

    if split:
        mesh = Mesh(jax.devices("cpu"), "k")
        f = jax.shard_map(f, mesh=mesh, in_specs=(P(None, None, "k"), P()), out_specs=P())
    run = jax.jit(with_gradients(f, [0]))
    clean = run(logits, weights)
    assert_close(clean[0], reference(hidden, kernel, sharpness, weights, "none"))
    logits[0, 1, 2] = np.nan
    assert_close(run(logits, weights), clean)
    losses, [gradient] = run(logits, weights + 1)
    assert np.argwhere(np.isnan(losses)).tolist() == [[0, 1]]
    assert np.argwhere(np.isnan(gradient).any(-1)).tolist() == [[0, 1]]


def test_labels_of_none_are_refused():
    with pytest.raises(TypeError, match=r"^labels"):
        Driver.checked(Logits.checked([0.0, 1.0]), None, None, None, None, "none", None)
