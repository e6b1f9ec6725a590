"""Records: pytrees of arrays whose leaves have dotted names, such as `draw.rate`."""

import dataclasses
import functools
from collections.abc import Container, Hashable, Iterable
from typing import Annotated, ClassVar, Self, TypeVar, dataclass_transform, get_origin

import jax
from jax import Array

_T = TypeVar("_T")
Named = dict[str, Array]
# A field that is no array, but a hashable value known when tracing.
Static = Annotated[_T, "static"]


@dataclass_transform(frozen_default=True)
class Record:
    """A subclass is a frozen dataclass and a pytree."""

    _static: ClassVar[list[str]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore
        static = [field.name for field in fields if get_origin(field.type) is Annotated]
        cls._static = static
        arrays = [field.name for field in fields if field.name not in static]
        jax.tree_util.register_dataclass(cls, arrays, static)

    def options(self) -> tuple[tuple[str, Hashable], ...]:
        """The Static fields, with those of the records in it."""
        inner = [pair for x in vars(self).values() if isinstance(x, Record) for pair in x.options()]
        return *((name, getattr(self, name)) for name in self._static), *inner

    def replace(self, **fields: object) -> Self:
        return type(self)(**vars(self) | fields)


@functools.lru_cache(1024)
def names_in(tree: "jax.tree_util.PyTreeDef") -> list[str]:
    paths = jax.tree.leaves_with_path(jax.tree.unflatten(tree, range(tree.num_leaves)))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]


def named(record: object) -> Named:
    leaves, tree = jax.tree.flatten(record)
    return dict(zip(names_in(tree), leaves, strict=True))


def only(record: _T, leaves: Named) -> _T:
    """A record of the same kind that holds `leaves`, and None elsewhere."""
    return jax.tree.unflatten(jax.tree.structure(record), map(leaves.get, named(record)))


def chosen(record: _T, names: Container[str]) -> _T:
    return only(record, {name: x for name, x in named(record).items() if name in names})


def replaced(record: _T, leaves: Named) -> _T:
    return only(record, named(record) | leaves)


def prefixed(field: str, leaves: Named) -> Named:
    return {f"{field}.{name}": x for name, x in leaves.items()}


def last_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name.rpartition(".")[2] for name in names)
