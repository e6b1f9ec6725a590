"""Keeps a user's strict promotion settings from reaching this package's jax.numpy code."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def _default_settings() -> Iterator[None]:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


# This decorator makes a function run with JAX's default rank promotion and dtype promotion.
standard_promotion = _default_settings()
