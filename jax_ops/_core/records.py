"""Records: pytrees of arrays whose leaves have dotted names, such as `mask.rate`.

The functions here take any pytree with named leaves: a `Record`, a NamedTuple or a dict.
"""

import dataclasses
import functools
from collections.abc import Container, Iterable
from typing import Annotated, Any, ClassVar, Self, TypeVar, dataclass_transform, get_origin

import jax
from jax import Array

_T = TypeVar("_T")
# Named holds arrays by name, which for the leaves of a record is the dotted name.
Named = dict[str, Array]
# A Static field holds a hashable value that is known while tracing, and not an array.
Static = Annotated[_T, "static"]


@dataclass_transform(frozen_default=True)
class Record:
    """A base class that makes each subclass a frozen dataclass and a pytree."""

    _static: ClassVar[list[str]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore
        cls._static = [field.name for field in fields if get_origin(field.type) is Annotated]
        arrays = [field.name for field in fields if field.name not in cls._static]
        jax.tree_util.register_dataclass(cls, arrays, cls._static)

    def options(self) -> tuple[tuple[str, Any], ...]:
        """Returns the names and values of the Static fields, with those of nested records."""
        inner = [pair for x in vars(self).values() if isinstance(x, Record) for pair in x.options()]
        return *((name, getattr(self, name)) for name in self._static), *inner

    def replace(self, **fields: object) -> Self:
        return type(self)(**vars(self) | fields)


@functools.lru_cache(1024)
def leaf_names(tree: "jax.tree_util.PyTreeDef") -> list[str]:
    """Returns the dotted name of each leaf of `tree`, in order."""
    paths = jax.tree.leaves_with_path(jax.tree.unflatten(tree, range(tree.num_leaves)))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]


def named_leaves(record: object) -> Named:
    """Returns the record's leaves by their dotted names."""
    leaves, tree = jax.tree.flatten(record)
    return dict(zip(leaf_names(tree), leaves, strict=True))


def with_only_leaves(record: _T, leaves: Named) -> _T:
    """Returns a record of the same structure that holds `leaves`, and None elsewhere."""
    return jax.tree.unflatten(jax.tree.structure(record), map(leaves.get, named_leaves(record)))


def select_leaves(record: _T, names: Container[str]) -> _T:
    """Returns the record with None in place of each leaf that is not among `names`."""
    return with_only_leaves(
        record, {name: x for name, x in named_leaves(record).items() if name in names}
    )


def replace_leaves(record: _T, leaves: Named) -> _T:
    """Returns the record with `leaves` in place of its leaves of the same names."""
    return with_only_leaves(record, named_leaves(record) | leaves)


def prefixed(field: str, leaves: Named) -> Named:
    """Returns the leaves under the names that they have inside the field `field`."""
    return {f"{field}.{name}": x for name, x in leaves.items()}


def last_names(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the last component of each dotted name."""
    return tuple(name.rpartition(".")[2] for name in names)
