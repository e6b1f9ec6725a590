"""lazy_logits: runs a model up to its last projection."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import checks
from jax_ops._lazy import graph, program
from jax_ops._lazy.arguments import substituted
from jax_ops._lazy.logits import wrapped
from jax_ops._lazy.requests import Request

_TRACED = object()  # This replaces a traced leaf of `aux`, which must not outlive the trace.


def lazy_logits(
    f: Callable[..., Any], *args: Any, has_aux: bool = False, **kwargs: Any
) -> Any:  # A union type would force typed callers to test what `has_aux` has already decided.
    """Calls `f(*args, **kwargs)`, but leaves its last projection for the loss to compute.

    This function traces `f` once, reads the projection from the jaxpr, and runs everything before
    it. After the matmul, `f` may cast, scale and soft-cap the logits, add a bias, a class mask or
    another projection, and rearrange the rows. docs/lazy-logits.md has the whole list.

    Args:
      f: a function that returns `[..., K]` logits. If it updates a Flax NNX module, call
        `jax_ops.compat.nnx.lazy_logits`.
      args, kwargs: the arguments of `f`, which need not be arrays.
      has_aux: whether `f` returns a pair of the logits and anything else.

    Returns:
      A `LazyLogits`, or `(LazyLogits, aux)`.

    Raises:
      ValueError: if `f` does anything else to its logits. The message names the operation and its
        line.

    >>> def model(table, tokens):
    ...     return 30 * jnp.tanh(table[tokens] @ table.T / 30)
    >>> tokens = jnp.array([[0, 1, 2, 3]])
    >>> logits = jax_ops.lazy_logits(model, jnp.ones((4, 8)), tokens)
    >>> loss = jax_ops.softmax_cross_entropy(logits[:, :-1], tokens[:, 1:], reduction="mean")
    >>> print(f"{loss:.4f}")
    1.3863
    """
    if not callable(f):
        raise TypeError(
            f"f must be callable, got {type(f).__name__}. Pass the model, not its result"
        )
    with_aux, trees = checks.flag("has_aux", has_aux), []
    leaves: list[Any] = []

    def traced() -> tuple[jax.Array, list[jax.Array]]:
        with substituted((args, kwargs), _is_opaque, _with_jax_matrix) as (positional, keywords):
            logits, aux = logits_and_aux(f(*positional, **keywords), with_aux)
        aux_leaves, tree = jax.tree.flatten(aux)
        leaves.extend(_TRACED if isinstance(x, jax.core.Tracer) else x for x in aux_leaves)
        trees.append(tree)
        return logits, [x for x in aux_leaves if isinstance(x, jax.core.Tracer)]

    steps, (logits, *tracers) = graph.build(jax.make_jaxpr(traced)(), [], program.RULES)
    expression, *arrays = program.run(steps, [Request(logits, (len(logits.shape) - 1,)), *tracers])
    if not with_aux:
        return wrapped(expression)
    # A tracer may stand for a literal, which comes back as a Python or NumPy value.
    remaining = map(checks.on_device, arrays)
    aux = [next(remaining) if x is _TRACED else x for x in leaves]
    return wrapped(expression), jax.tree.unflatten(trees[0], aux)


def _is_opaque(x: object) -> bool:
    """Treats all but plain containers as leaves, because `f` may update other pytrees in place."""
    return type(x) not in (dict, list, tuple)


def _with_jax_matrix(x: Any) -> Any:
    """Converts a NumPy matrix to JAX, because NumPy's matmul would not appear in the trace."""
    is_matrix = isinstance(x, np.ndarray) and x.ndim > 1 and checks.is_float(x.dtype)
    return jnp.asarray(x) if is_matrix else x


def logits_and_aux(result: Any, has_aux: bool) -> tuple[jax.Array, Any]:
    """Checks the result of `f`, and returns its logits and its aux."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(f"With has_aux, f must return a pair, got {type(result).__name__}")
    logits, aux = result if has_aux else (result, None)
    if not isinstance(logits, jax.Array):
        advice = ". For a pair of logits and anything else, pass has_aux=True"
        raise TypeError(
            f"f must return its logits as a JAX array, got {type(logits).__name__}"
            + (advice if is_pair and not has_aux else "")
        )
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"f must return logits of shape [..., K], K > 0, got {logits.shape}")
    return logits, aux
