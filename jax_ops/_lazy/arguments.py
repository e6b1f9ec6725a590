"""Replaces some leaves of a call's arguments, and leaves everything else as the caller made it."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax


@contextlib.contextmanager
def substituted(
    arguments: Any, is_leaf: Callable[[Any], bool], substitute: Callable[[Any], Any]
) -> Iterator[Any]:
    """Acts like `jax.tree.map`, but keeps a dict's order and copies only containers that change.

    Leaving the context raises a ValueError if a dict or a list got an update that cannot last,
    because the update went to a copy or holds a tracer.
    """
    containers: list[tuple[Any, list[Any], bool]] = []

    def visit(node: Any) -> Any:
        if is_leaf(node):
            return substitute(node)
        old, rebuild = _children(node)
        new = [*map(visit, old)]
        result = node if all(map(operator.is_, new, old)) else rebuild(new)
        if isinstance(node, dict | list):
            containers.append((result, new, result is not node))
        return result

    yield visit(arguments)
    for node, before, is_copy in containers:
        after, old = _children(node)[0], {*map(id, before)}
        added = jax.tree.leaves([x for x in after if id(x) not in old])
        is_lost = is_copy and [*map(id, after)] != [*map(id, before)]
        if is_lost or any(isinstance(x, jax.core.Tracer) for x in added):
            raise ValueError(
                f"f updates a {type(node).__name__} among its arguments in place, and lazy_logits "
                "cannot carry that out. Return the new entries, and pass has_aux=True"
            )


def _children(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Returns a container's entries, and a function that rebuilds it from other entries."""
    if isinstance(node, dict):

        def rebuild(values: list[Any]) -> dict:
            result = copy.copy(node)
            result.update(zip(node, values, strict=True))
            return result

        return [*node.values()], rebuild
    children, tree = jax.tree.flatten(node, lambda x: x is not node)
    is_container = not jax.tree_util.treedef_is_leaf(tree)
    return (children if is_container else []), functools.partial(jax.tree.unflatten, tree)
