"""Times the linear loss on each route that this machine has: `python -m jax_ops --time-routes`."""

import functools
import os
import timeit
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops

_CALLS, _BATCHES = 4, 5


def print_table(rows: int, features: int, classes: int) -> None:
    """Prints the milliseconds of a bfloat16 mean loss in three uses, beside plain JAX's."""
    keys = jax.random.split(jax.random.key(0), 3)
    hidden = jax.random.normal(keys[0], (rows, features), jnp.bfloat16)
    kernel = jax.random.normal(keys[1], (features, classes), jnp.bfloat16) * features**-0.5
    labels = jax.random.randint(keys[2], (rows,), 0, classes)
    half_masked = jnp.where(np.arange(rows) % 2, -100, labels)
    print(f"Milliseconds for {rows} rows, {features} features and {classes} classes in bfloat16:")
    print(f"{'':12}{'value':>12}{'+ gradients':>14}{'half masked':>14}")
    for name, value, with_gradients in _programs(hidden, kernel, labels):
        uses = (value, labels), (with_gradients, labels), (with_gradients, half_masked)
        times = [_milliseconds(functools.partial(f, hidden, kernel, y)) for f, y in uses]
        print(f"{name:12}{times[0]:12.2f}{times[1]:14.2f}{times[2]:14.2f}", flush=True)


def _programs(*args: Array) -> Iterator[tuple[str, Any, Any]]:
    """Yields each route's name, and its compiled programs without and with the gradients."""

    def compiled(name: str, loss: Callable[..., Array]) -> tuple[str, Any, Any]:
        value, both = jax.jit(loss), jax.jit(jax.value_and_grad(loss, (0, 1)))
        return name, value.lower(*args).compile(), both.lower(*args).compile()

    seen = set()
    for setting in "1", "ampere", "0":
        with mock.patch.dict(os.environ, JAX_OPS_TENSOR_CORES=setting):
            # The variable is read while tracing, so each setting needs a new function.
            loss = functools.partial(jax_ops.linear_cross_entropy, reduction="mean")
            [plan] = jax_ops.explain(loss, *args)
            if plan.route not in seen:
                seen.add(plan.route)
                yield compiled(plan.route, loss)
    yield compiled("plain JAX", _plain_loss)


def _plain_loss(hidden: Array, kernel: Array, labels: Array) -> Array:
    logits, kept = (hidden @ kernel).astype(np.float32), labels >= 0
    label_logits = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[:, None], 1)[:, 0]
    return (jax.nn.logsumexp(logits, 1) - label_logits).mean(where=kept)


def _milliseconds(call: Callable[[], Any]) -> float:
    def batch() -> None:
        jax.block_until_ready([call() for _ in range(_CALLS)])

    return float(np.median(timeit.repeat(batch, repeat=1 + _BATCHES, number=1)[1:])) * 1e3 / _CALLS
