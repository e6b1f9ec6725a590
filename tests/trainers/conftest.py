"""These tests need the trainers' own environment. `make test-trainers` makes it and runs them."""

import os
import warnings

import pytest

# The trainers would otherwise look for cloud services.
os.environ.update(WANDB_MODE="disabled", NO_GCE_CHECK="true", DECOUPLE_GCLOUD="TRUE")
os.environ.update(KERAS_BACKEND="jax")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

from jax_ops._lazy import fusion
from jax_ops.compat import _fallback


@pytest.fixture
def fused_heads(monkeypatch):
    """Gets the shape of each head that is fused. Falling back or materializing fails the test."""
    shapes, fused = [], fusion.fused
    monkeypatch.setattr(fusion, "fused", lambda x, *xs: shapes.append(x.shape) or fused(x, *xs))
    monkeypatch.setattr("jax_ops._lazy.consumers._LARGE", 0)
    _fallback.warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "jax_ops")
        yield shapes


@pytest.fixture
def fallbacks():
    """A function that gives the warnings of jax_ops so far."""
    _fallback.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield lambda: [str(x.message) for x in seen if "jax_ops" in str(x.message)]
