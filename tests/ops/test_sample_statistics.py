"""Seeded chi-square tests of `sample`'s draws against float64 probabilities.

Each test is shown to reject a sampler with the fault that it is meant to find.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import exhaustive, normal
from support.references import exponential_variates
from support.sampling import distribution

import jax_ops

SIGNIFICANCE = 1e-4


def draws(logits, count, **options):
    """Half of the variety comes from the rows' numbers, and half from the keys."""
    rows = jnp.broadcast_to(logits, (20, len(logits)))
    keys = jax.random.split(jax.random.key(27), count // 20)
    return np.ravel(jax.vmap(partial(jax_ops.sample, logits=rows, **options))(keys))


def p_value(ids, probabilities, cells=None):
    """Pools the classes into `cells`, or else by rank until a cell expects 20 draws."""
    if (probabilities[ids] == 0).any():
        return 0.0
    if cells is None:
        order, cells = np.argsort(probabilities), np.zeros(len(probabilities), int)
        cells[order] = np.maximum(np.cumsum(probabilities[order]) * len(ids) // 20, 1)
    expected = np.bincount(cells, probabilities) * len(ids)
    observed = np.bincount(cells[ids], minlength=len(expected))
    return stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue


def probabilities_of(logits, **options):
    return np.exp(distribution(logits, **options).truncated_log_probs)


@pytest.mark.parametrize("width", [40, 3000])
@pytest.mark.parametrize(
    ("options", "slightly_wrong"),
    [
        ({"temperature": 0.7}, {"temperature": 0.73}),
        ({"top_k": 20}, {"top_k": 21}),
        ({"top_p": 0.9}, {"top_p": 0.92}),
        ({"min_p": 0.05}, {"min_p": 0.04}),
        exhaustive({"top_k": 30, "top_p": 0.8, "softcap": 4.0}, {"top_k": 38}),
    ],
    ids=["temperature", "top_k", "top_p", "min_p", "all"],
)
def test_draws_follow_the_distribution(width, options, slightly_wrong):
    logits = normal(np.random.default_rng(1), width, scale=1.5)
    ids = draws(logits, 60000, **options)
    assert p_value(ids, probabilities_of(logits, **options)) > SIGNIFICANCE
    # The wrong distribution keeps more classes, so only the frequencies can reject it.
    assert p_value(ids, probabilities_of(logits, **options | slightly_wrong)) < SIGNIFICANCE


@pytest.mark.quick
@pytest.mark.parametrize(
    ("top_p", "expected"), [(0.4, [1, 0, 0]), (0.6, [5 / 8, 3 / 8, 0]), (0, [1, 0, 0])]
)
def test_top_p_keeps_the_class_that_crosses_it(top_p, expected):
    ids = draws(np.log(np.float32([0.5, 0.3, 0.2])), 20000, top_p=top_p)
    np.testing.assert_allclose(np.bincount(ids, minlength=3) / len(ids), expected, 0.03)


@pytest.mark.parametrize(
    "options", [{"top_k": 50}, exhaustive({"top_p": 0.9})], ids=["top_k", "top_p"]
)
def test_equal_logits_are_all_kept(options):
    width = 262144
    ids = draws(jnp.zeros(width, "bfloat16"), 1000, **options)
    for cells in np.arange(width) // 8192, np.arange(width) % 32:
        assert p_value(ids, np.full(width, 1 / width), cells) > SIGNIFICANCE


def test_the_tail_of_a_large_vocabulary():
    """One class has probability 0.99, and 150000 share the rest."""
    probabilities = np.append(0.99, np.full(150000, 0.01 / 150000))
    cells = np.append(0, 1 + np.arange(150000) // 75000)
    count = 2_000_000 if jax.default_backend() == "gpu" else 20000
    ids = draws(np.float32(np.log(probabilities)), count)
    assert p_value(ids, probabilities, cells) > SIGNIFICANCE

    # A Gumbel-max draw with 16-bit uniforms nearly never reaches the tail. A row's best uniform in
    # the tail decides it, so only that one is drawn.
    rng = np.random.default_rng(0)
    uniforms = np.stack([rng.random(20000), rng.random(20000) ** (1 / 150000)])
    for bits, is_accepted in (50, True), (16, False):
        coarse = (np.floor(uniforms * 2**bits) + 0.5) / 2**bits
        in_tail = (np.log(probabilities[:2, None]) - np.log(-np.log(coarse))).argmax(0)
        ids = in_tail * rng.integers(1, 150001, 20000)
        assert (p_value(ids, probabilities, cells) > SIGNIFICANCE) == is_accepted


def test_the_defined_variates_are_independent_and_exponential():
    """Both the classes within a group and neighboring rows share part of their counters."""
    uniforms = -np.expm1(-exponential_variates(np.uint32([1, 2]), (4000, 64)))
    assert stats.kstest(uniforms.ravel(), "uniform").pvalue > SIGNIFICANCE
    for a, b in (uniforms[:, ::2], uniforms[:, 1::2]), (uniforms[::2], uniforms[1::2]):
        counts, *_ = np.histogram2d(a.ravel(), b.ravel(), 32, [(0, 1)] * 2)
        assert stats.chisquare(counts.ravel()).pvalue > SIGNIFICANCE
