"""Keeps a user's strict promotion settings from reaching this package's jax.numpy code."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def standard_promotion(f: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes `f` run with JAX's default rank promotion and dtype promotion."""

    @functools.wraps(f)
    def wrapped(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return f(*args, **kwargs)

    return wrapped
