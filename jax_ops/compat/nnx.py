"""For Flax NNX: its `Dropout` on jax_ops' kernel, and `lazy_logits` for modules that have state."""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array

import jax_ops
from jax_ops._lazy.arguments import substituted
from jax_ops._ops.lazy_logits import logits_and_aux

__all__ = ["Dropout", "lazy_logits"]


class Dropout(nnx.Dropout):
    """`flax.nnx.Dropout` with the mask of `jax_ops.dropout_mask`.

    The arguments, the state and the keys drawn are the original's, so `train`, `eval`, `nnx.view`
    and existing checkpoints work as before.

    >>> from flax import nnx
    >>> from jax_ops.compat.nnx import Dropout
    >>> layer = Dropout(0.5, rngs=nnx.Rngs(dropout=0))
    >>> print(jnp.unique(layer(jnp.ones(100))))
    [0. 2.]
    >>> layer.eval()
    >>> print(layer(jnp.ones(4)))
    [1. 1. 1. 1.]
    """

    def __call__(
        self,
        inputs: Array,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    ) -> Array:
        """Drops elements of `inputs`. `deterministic` and `rngs` override the layer's own."""
        inference = self.deterministic if deterministic is None else deterministic
        source = self.rngs if rngs is None else rngs
        # Flax's own layer takes the cases that draw no key, and so gives its own errors.
        draws = inference is not None and not inference and self.rate not in (0, 1)
        if not (draws and isinstance(source, nnx.Rngs | nnx.RngStream | Array)):
            return super().__call__(inputs, deterministic=deterministic, rngs=rngs)
        if isinstance(source, nnx.Rngs):
            source = source[self.rng_collection]
        key = source() if isinstance(source, nnx.RngStream) else source
        return jax_ops.dropout(key, inputs, self.rate, broadcast_dims=self.broadcast_dims)


def lazy_logits(f: Callable[..., Any], *args: Any, has_aux: bool = False, **kwargs: Any) -> Any:
    """Acts like `jax_ops.lazy_logits`, for a call that updates its modules.

    Afterwards the modules' random streams, batch statistics, caches and sown values are as a plain
    call would leave them. That holds for `f`, if it is a module or a module's method, and for the
    modules among the arguments. A module that `f` only closes over cannot be updated.

    >>> from flax import nnx
    >>> from jax_ops.compat.nnx import lazy_logits
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 4, rngs=rngs))
    >>> print(lazy_logits(model, jnp.ones((3, 8))))
    LazyLogits(shape=(3, 4), dtype=float32)
    >>> print(model.layers[0].rngs.count[...])
    1
    """
    arguments, tag = (_as_pytree(f), args, kwargs), object()
    modules: list[Any] = []

    def collect(module: Any) -> Any:
        modules.append(module)
        return module

    def call() -> tuple[Array, tuple[Any, Any]]:
        with nnx.merge_context(tag, inner=True) as merger:
            copies = merger.merge(graphdef, state)
        before, remaining = [_snapshot(x) for x in copies], iter(copies)
        with substituted(arguments, _has_state, lambda _: next(remaining)) as (f, args, kwargs):
            logits, aux = logits_and_aux(f(*args, **kwargs), has_aux)
        # An unchanged module may belong to an outer trace, where Flax allows no update at all.
        changed = [x for x, old in zip(copies, before, strict=True) if _differs(x, old)]
        with nnx.split_context(tag) as splitter:
            return logits, (aux, splitter.split(changed))

    with substituted(arguments, _has_state, collect), nnx.update_context(tag):
        with nnx.split_context(tag) as splitter:
            graphdef, state = splitter.split(modules)
        logits, (aux, updates) = jax_ops.lazy_logits(call, has_aux=True)
        with nnx.merge_context(tag, inner=False) as merger:
            merger.merge(*updates)
    return (logits, aux) if has_aux else logits


def _has_state(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _as_pytree(f: Callable[..., Any]) -> Any:
    """Exposes the module of a bound method, and the arguments of a `functools.partial`."""
    if isinstance(f, types.MethodType):
        return jax.tree_util.Partial(f.__func__, f.__self__)
    if type(f) is functools.partial:
        return jax.tree_util.Partial(operator.call, _as_pytree(f.func), *f.args, **f.keywords)
    return f


def _snapshot(node: object) -> tuple[Any, list[Any]]:
    with nnx.split_context() as splitter:
        graphdef, state = splitter.split(node)
    leaves, tree = jax.tree.flatten(state)
    return (graphdef, tree), leaves


def _differs(node: object, snapshot: tuple[Any, list[Any]]) -> bool:
    structure, leaves = _snapshot(node)
    return structure != snapshot[0] or any(map(operator.is_not, leaves, snapshot[1]))
