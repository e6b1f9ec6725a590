"""Implements `sample` from its definition, in NumPy and float64, for rows of any width."""

from typing import NamedTuple

import jax
import numpy as np

import jax_ops
from support import assert_close, custom_calls
from support.references import exponential_variates


class Distribution(NamedTuple):
    log_probs: np.ndarray
    kept: np.ndarray

    @property
    def truncated_log_probs(self):
        log_probs = np.where(self.kept, self.log_probs, -np.inf)
        return log_probs - np.logaddexp.reduce(log_probs, -1, keepdims=True)


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, softcap=None, slack=0.0):
    """Takes one row. `slack` moves top p and min p outwards, or inwards if it is negative."""
    x = np.asarray(logits).astype(float)
    scores = np.where(x > -np.inf, softcap * np.tanh(x / softcap), x) if softcap else x
    gaps = (scores.max() - scores) / (temperature or 1)
    values, inverse = np.unique(-x, return_inverse=True)
    counts = np.bincount(inverse)
    kept = (values < np.inf) & ((np.cumsum(counts) - counts < top_k) | (top_k <= 0))
    mass = np.bincount(inverse, np.exp(-gaps)) * kept
    above = (np.cumsum(mass) - mass) / mass.sum()
    kept &= (above < top_p + slack) | (top_p == 1) | (above == 0)
    kept = kept[inverse] & ((np.exp(-gaps) >= min_p * (1 - 10 * slack)) | (x == x.max()))
    return Distribution(-gaps - np.log1p(np.delete(np.exp(-gaps), gaps.argmin()).sum()), kept)


def check_draws(key, logits, f=jax_ops.sample, slack=2e-6, tolerance=1e-5, **options):
    """Checks the ids and both log-probabilities, and lets only rounding decide otherwise."""
    ids, aux = jax.device_get(f(key, logits, return_aux=True, **options))
    np.testing.assert_array_equal(f(key, logits, **options), ids)
    x = np.asarray(logits).astype(float)[..., : options.pop("num_classes", None)]
    assert (ids.shape, ids.dtype) == (x.shape[:-1], np.int32)
    softcap = options.pop("softcap", None)
    per_row = {n: np.broadcast_to(v, ids.shape).astype(float) for n, v in options.items()}
    variates = exponential_variates(key, x.shape)
    for row in np.ndindex(ids.shape):
        own, drawn = {n: v[row] for n, v in per_row.items()} | {"softcap": softcap}, ids[row]
        inner, outer = (distribution(x[row], slack=s, **own) for s in (-slack, slack))
        assert outer.kept[drawn], row
        if own.get("temperature") == 0:
            assert drawn == x[row].argmax(), row
        else:
            log_rates = inner.log_probs - np.log(variates[row])
            assert log_rates[drawn] >= log_rates[inner.kept].max() - 10 * tolerance, row
        assert_close(aux.log_probs[row], inner.log_probs[drawn], tolerance)
        least, most = (
            np.logaddexp.reduce(d.log_probs[d.kept]) + s
            for d, s in [(inner, -tolerance), (outer, tolerance)]
        )
        margin = 1e-6 * abs(aux.log_probs[row])
        assert (
            least - margin <= aux.log_probs[row] - aux.truncated_log_probs[row] <= most + margin
        ), row
    return ids


def targets_of(f, *args):
    return custom_calls(jax.jit(f).lower(*args).as_text())


def draw_logits(rng, kind, shape, dtype="float32"):
    """Each kind of row takes the searches down another path."""
    x = rng.standard_normal(shape)
    ranks = rng.permuted(np.broadcast_to(np.arange(1, shape[-1] + 1), shape), axis=-1)
    x = {
        "flat": lambda: x,
        "peaked": lambda: 20 - 2 * np.log(ranks) + x / 4,
        "nearly equal": lambda: 3 + x * 1e-6,
        "far from zero": lambda: 2 * x - 100,
        "few values": lambda: np.round(x),
        "equal": lambda: 0 * x,
        "ascending": lambda: np.sort(3 * x),
        "masked": lambda: np.where((ranks <= 7) | (x > 2.5), x, -np.inf),
        "wide range": lambda: x * 10.0 ** rng.integers(-4, 4, shape),
    }[kind]()
    return x.astype(jax.numpy.dtype(dtype))


KINDS = "flat", "peaked", "nearly equal", "far from zero", "few values", "equal", "ascending"
KINDS += "masked", "wide range"


def every_kind(rng, width, dtype="float32"):
    return np.stack([draw_logits(rng, kind, (width,), dtype) for kind in KINDS])
