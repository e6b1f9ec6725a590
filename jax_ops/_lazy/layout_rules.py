"""Rules for the operations that rearrange or reshard logits, which apply to the hidden states."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._core import avals
from jax_ops._lazy.expression import Expression, Term
from jax_ops._lazy.graph import Step, Value, known_scalar
from jax_ops._lazy.requests import Request, Rewrite, Rule, unsupported

_MOVES_CLASSES = "the classes must stay in order, and only the last ones may be dropped"


def _with_entry(entries: Sequence, position: int, entry: object) -> tuple:
    return (*entries[:position], entry, *entries[position + 1 :])


def _transpose(step: Step, request: Request) -> Rewrite:
    permutation = step.params["permutation"]
    source = request.of(step.inputs[0], [permutation[axis] for axis in request.classes])
    order = [source.rows.index(permutation[axis]) for axis in request.rows]
    return Rewrite([source], lambda x: x.map_hidden(lambda y: y.transpose(*order, len(order))))


def _reshape(step: Step, request: Request) -> Rewrite:
    """Accepts adjacent class axes that have as many entries before them in both shapes."""
    old, new, first = step.inputs[0].shape, request.value.shape, request.classes[0]
    end = first + len(request.classes)
    wanted = math.prod(new[:first]), math.prod(new[first:end])
    runs = (
        range(start, stop)
        for start, stop in itertools.combinations(range(len(old) + 1), 2)
        if (math.prod(old[:start]), math.prod(old[start:stop])) == wanted
    )
    classes = min(runs, key=len, default=None)
    permutes = step.name == "reshape" and step.params["dimensions"] is not None
    if classes is None or permutes or request.classes != tuple(range(first, end)):
        raise unsupported(step, "it mixes the rows with the classes")

    def reshaped(hidden: Array) -> Array:
        return hidden.reshape(*request.rows_shape, hidden.shape[-1])

    return Rewrite([request.of(step.inputs[0], classes)], lambda x: request.rearranged(x, reshaped))


def _broadcast(step: Step, request: Request) -> Rewrite:
    operand, axes = step.inputs[0], step.params["broadcast_dimensions"]
    sizes = dict(zip(axes, operand.shape, strict=True))
    if any(sizes.get(axis) != request.value.shape[axis] for axis in request.classes):
        raise unsupported(step, "it broadcasts one logit to several classes")
    source = request.of(operand, [axes.index(axis) for axis in request.classes])
    rows = [request.rows.index(axes[axis]) for axis in source.rows]

    def broadcast(hidden: Array) -> Array:
        shape = (*request.rows_shape, hidden.shape[-1])
        return lax.broadcast_in_dim(hidden, shape, (*rows, len(shape) - 1))

    return Rewrite([source], lambda x: request.rearranged(x, broadcast))


def _class_axis(step: Step, request: Request) -> int:
    if len(request.classes) != 1:
        raise unsupported(step, "its classes lie along several axes")
    return request.classes[0]


def _indexing(step: Step, request: Request, axis: int, f: Callable[..., Array]) -> Rewrite:
    """Rewrites a step that indexes the rows, and may drop trailing classes.

    `f` applies the step to hidden states whose features are on `axis`, the input's class axis.
    """
    classes = request.value.shape[request.classes[0]]

    def apply(logits: Expression, *indices: Array) -> Expression:
        def indexed(hidden: Array) -> Array:
            return jnp.moveaxis(f(jnp.moveaxis(hidden, -1, axis), *indices), request.classes[0], -1)

        return request.rearranged(logits, indexed).replace(classes=classes)

    return Rewrite([request.of(step.inputs[0], [axis]), *step.inputs[1:]], apply)


def _slice(step: Step, request: Request) -> Rewrite:
    axis, starts = _class_axis(step, request), step.params["start_indices"]
    limits, strides = step.params["limit_indices"], step.params["strides"]
    if starts[axis] != 0 or (strides and strides[axis] != 1):
        raise unsupported(step, _MOVES_CLASSES)
    return _indexing(
        step,
        request,
        axis,
        lambda x: lax.slice(x, starts, _with_entry(limits, axis, x.shape[axis]), strides),
    )


def _dynamic_slice(step: Step, request: Request) -> Rewrite:
    axis, sizes = _class_axis(step, request), step.params["slice_sizes"]
    if sizes[axis] != step.inputs[0].shape[axis] and known_scalar(step.inputs[1 + axis]) != 0:
        raise unsupported(step, _MOVES_CLASSES)

    def sliced(x: Array, *starts: Array) -> Array:
        hidden_sizes = _with_entry(sizes, axis, x.shape[axis])
        return lax.dynamic_slice(x, starts, hidden_sizes, allow_negative_indices=False)

    return _indexing(step, request, axis, sliced)


def _gather(step: Step, request: Request) -> Rewrite:
    numbers, sizes, mode = (step.params[x] for x in ("dimension_numbers", "slice_sizes", "mode"))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(sizes)) if axis not in dropped]
    axis = dict(zip(numbers.offset_dims, kept, strict=True)).get(_class_axis(step, request))
    starts = [*numbers.start_index_map]
    if axis is None or (axis in starts and not _is_zero(step.inputs[1], starts.index(axis))):
        raise unsupported(step, _MOVES_CLASSES)
    fill = step.params["fill_value"]
    if mode == lax.GatherScatterMode.FILL_OR_DROP and fill is not None and not np.isnan(fill):
        raise unsupported(step, f"it fills the rows that are out of bounds with {fill}")

    def gathered(x: Array, indices: Array) -> Array:
        hints = {name: step.params[name] for name in ("unique_indices", "indices_are_sorted")}
        return lax.gather(
            x, indices, numbers, _with_entry(sizes, axis, x.shape[axis]), mode=mode, **hints
        )

    return _indexing(step, request, axis, gathered)


def _is_zero(indices: Value, column: int) -> bool:
    """Returns whether this column of a gather's indices is known to be 0."""
    step = indices.producer
    if step and step.name == "concatenate" and step.params["dimension"] == len(indices.shape) - 1:
        indices = [part for part in step.inputs for _ in range(part.shape[-1])][column]
    return known_scalar(indices) == 0


def _reverse(step: Step, request: Request) -> Rewrite:
    axis, dimensions = _class_axis(step, request), step.params["dimensions"]
    if axis in dimensions:
        raise unsupported(step, _MOVES_CLASSES)
    return _indexing(step, request, axis, lambda x: lax.rev(x, dimensions))


def _split(step: Step, request: Request) -> Rewrite:
    axis, along, sizes = _class_axis(step, request), step.params["axis"], step.params["sizes"]
    part = step.outputs.index(request.value)
    if along == axis and part > 0:
        raise unsupported(step, _MOVES_CLASSES)
    return _indexing(
        step, request, axis, lambda x: x if along == axis else lax.split(x, sizes, along)[part]
    )


def _unstack(step: Step, request: Request) -> Rewrite:
    axis, along = _class_axis(step, request), step.params["axis"]
    part = step.outputs.index(request.value)
    return _indexing(
        step, request, axis + (along <= axis), lambda x: lax.index_in_dim(x, part, along, False)
    )


def _constraint(step: Step, request: Request) -> Rewrite:
    """Constrains the rows of the hidden states. The class axes become `vocabulary_axes`."""
    sharding, source = step.params["sharding"], request.of(step.inputs[0])
    if not isinstance(sharding, NamedSharding):
        return Rewrite([source], lambda logits: logits)
    mesh, spec = sharding.mesh, (*sharding.spec, *[None] * len(request.value.shape))
    if mesh.explicit_axes and not mesh.auto_axes:
        return _reshard(step, request)

    def auto_axes(entry: avals.Axes) -> tuple:
        return tuple(axis for axis in avals.axes_in(entry) if axis in mesh.auto_axes)

    unconstrained = PartitionSpec.UNCONSTRAINED
    rows = [
        unconstrained if spec[i] is unconstrained else auto_axes(spec[i]) or None
        for i in request.rows
    ]
    constraint = NamedSharding(mesh, PartitionSpec(*rows, None))
    axes = [axis for i in request.classes for axis in auto_axes(spec[i]) if mesh.shape[axis] > 1]

    def apply(logits: Expression) -> Expression:
        logits = logits.map_hidden(lambda x: lax.with_sharding_constraint(x, constraint))
        return logits.replace(vocabulary_axes=tuple(axes) or logits.vocabulary_axes)

    return Rewrite([source], apply)


def _reshard(step: Step, request: Request) -> Rewrite:
    """Reshards the hidden states. On Explicit axes, a loss splits the classes as the kernel is."""
    mesh, spec = avals.mesh_of(request.value.aval), avals.spec_of(request.value.aval)
    classes = sum((avals.axes_in(spec[axis]) for axis in request.classes), ()) or None

    def moved(x: Array, *spec: avals.Axes) -> Array:
        return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))

    def on_mesh(x: Array, *spec: avals.Axes) -> Array:
        # `jax.sharding.auto_axes` changes the types of the mesh's axes.
        return x if avals.mesh_of(x) == mesh else moved(x, *spec)

    def apply(logits: Expression) -> Expression:
        class_axes = classes if logits.classes == logits.columns else None

        def term_on_mesh(term: Term) -> Term:
            hidden = moved(term.hidden, *(spec[axis] for axis in request.rows), None)
            kernel = on_mesh(
                term.kernel, *([class_axes] if term.transposed else [None, class_axes])
            )
            return term.replace(hidden=hidden, kernel=kernel)

        return jax.tree.map(on_mesh, logits.map_terms(term_on_mesh))

    return Rewrite([request.of(step.inputs[0])], apply)


def _varying(step: Step, request: Request) -> Rewrite:
    """Marks the hidden states as varying over mesh axes of a `shard_map`, as the logits were."""
    return Rewrite(
        [request.of(step.inputs[0])],
        lambda x: x.map_hidden(lambda y: _pvary(y, step.params["axes"])),
    )


def _pvary(x: Array, axes: Sequence) -> Array:
    varying = jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(axis for axis in axes if axis not in varying), to="varying")


RULES: dict[str, Rule] = {
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "rev": _reverse,
    "split": _split,
    "unstack": _unstack,
    "sharding_constraint": _constraint,
    "reshard": _reshard,
    "pvary": _varying,
}
