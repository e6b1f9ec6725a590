"""Rules for the operations that compute the logits: the matmul, and elementwise ones after it."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import avals, checks
from jax_ops._lazy.expression import Expression, Factor, Term
from jax_ops._lazy.graph import Broadcast, Step, Value, known_scalar, possible_entries
from jax_ops._lazy.requests import Request, Rewrite, Rule, unsupported


def _matmul(step: Step, request: Request) -> Rewrite:
    contracted, (batch, _) = step.params["dimension_numbers"]
    if batch:
        raise unsupported(step, "it has batch dimensions, so the rows do not share one weight")
    if not all(checks.is_float(x.aval.dtype) for x in step.inputs):
        raise unsupported(step, "its operands must be floats of 16 bits or more")
    # The result has the free axes of the left operand, and then those of the right one.
    free = [
        (side, axis)
        for side, x in enumerate(step.inputs)
        for axis in range(len(x.shape))
        if axis not in contracted[side]
    ]
    side = free[request.classes[0]][0]
    shared_rows = (free[axis][0] != side or request.value.shape[axis] == 1 for axis in request.rows)
    if any(free[axis][0] != side for axis in request.classes) or not all(shared_rows):
        raise unsupported(step, "one operand must have all the classes, and the other all the rows")

    compute_dtype = np.dtype(jnp.promote_types(*(x.aval.dtype for x in step.inputs)))
    stored, axes, stops_gradient = _stored_weight(step.inputs[side], compute_dtype)
    pairs = sorted(
        zip((axes[axis] for axis in contracted[side]), contracted[1 - side], strict=True)
    )
    features, classes = [axis for axis, _ in pairs], [axes[free[i][1]] for i in request.classes]
    sizes = [math.prod(stored.shape[axis] for axis in group) for group in (features, classes)]
    transposed = bool(features) and classes[0] < features[0]
    dtype, precision = request.value.aval.dtype, step.params["precision"]

    def as_rows(x: Array) -> Array:
        x = jnp.moveaxis(x, [axis for _, axis in pairs], range(x.ndim - len(pairs), x.ndim))
        return x.reshape(*request.rows_shape, sizes[0])

    def apply(hidden: Array, kernel: Array) -> Expression:
        hidden, kernel = checks.on_device(hidden), checks.on_device(kernel)
        hidden = avals.with_auto_axes(as_rows, hidden, request.hidden_type(hidden, sizes[0]))
        order = classes + features if transposed else features + classes
        if kernel.ndim != 2 or len(features) != 1:
            kernel = jnp.moveaxis(kernel, order, range(len(order)))
            kernel = kernel.reshape(sizes[::-1] if transposed else sizes)
        kernel = lax.stop_gradient(kernel) if stops_gradient else kernel
        options = transposed, compute_dtype, dtype, precision or (lax.Precision.DEFAULT,) * 2
        return Expression((Term(hidden, kernel, Factor(), *options),), sizes[1], dtype)

    return Rewrite([step.inputs[1 - side], stored], apply)


def _stored_weight(value: Value, compute_dtype: np.dtype) -> tuple[Value, list[int], bool]:
    """Looks back through a weight's transposes and its cast to `compute_dtype`, to save copies.

    Returns the stored array, its axis for each axis of `value`, and whether its gradient is
    stopped.
    """
    axes, stops_gradient = [*range(len(value.shape))], False
    while step := value.producer:
        if step.name == "transpose":
            axes = [step.params["permutation"][axis] for axis in axes]
        elif step.name == "stop_gradient":
            stops_gradient = True
        elif not (_is_float_cast(step) and value.aval.dtype == compute_dtype):
            break
        value = step.inputs[0]
    return value, axes, stops_gradient


def _is_float_cast(step: Step) -> bool:
    return step.name == "convert_element_type" and checks.is_float(step.inputs[0].aval.dtype)


def _unchanged(step: Step, request: Request) -> Rewrite:
    if not checks.is_float(step.inputs[0].aval.dtype):
        raise unsupported(step, f"it takes logits of dtype {step.inputs[0].aval.dtype}")
    return Rewrite([request.of(step.inputs[0])], lambda logits: logits)


def _stop_gradient(step: Step, request: Request) -> Rewrite:
    return Rewrite([request.of(step.inputs[0])], lax.stop_gradient)


def _negation(step: Step, request: Request) -> Rewrite:
    return Rewrite([request.of(step.inputs[0])], lambda logits: logits.scaled(Factor(-1.0)))


def _tanh(step: Step, request: Request) -> Rewrite:
    if request.uncapped_for is not None:
        raise unsupported(
            request.uncapped_for,
            f"it follows the soft cap {step.describe()}. Only scalar factors, and masks that are "
            "known to be -inf, such as `jnp.where(keep, logits, -jnp.inf)`, may follow one",
        )
    return Rewrite([Request(step.inputs[0], request.classes, step)], Expression.tanh)


def _logits_first(request: Request, operands: list[Value]) -> list[int]:
    """Returns the positions of two operands, starting with the one that is most like logits."""

    def likeness(position: int) -> tuple[bool, ...]:
        varying = Broadcast.of(operands[position]).varying_axes
        per_class, per_row = (bool(varying & {*axes}) for axes in (request.classes, request.rows))
        follows_matmul = "dot_general" in operands[position].upstream
        return per_class and per_row, follows_matmul and per_class, per_class, follows_matmul

    return sorted((0, 1), key=likeness, reverse=True)


def _broadcast_rows(
    step: Step, request: Request, operand: Value
) -> Callable[[Expression], Expression]:
    """Returns a function that broadcasts an elementwise operand's rows to the result's."""
    shape = request.value.shape
    if operand.shape == shape:
        return lambda logits: logits
    if not operand.shape or any(operand.shape[axis] != shape[axis] for axis in request.classes):
        raise unsupported(step, "it broadcasts one logit to several classes")
    return lambda logits: request.rearranged(
        logits, lambda x: jnp.broadcast_to(x, (*request.rows_shape, x.shape[-1]))
    )


def _class_vector(request: Request, operand: Broadcast, source: Array) -> Array:
    """Returns an operand that does not vary along the rows as a vector with one value per class."""
    shape = [
        size if axis in request.classes else 1 for axis, size in enumerate(request.value.shape)
    ]
    x = operand.cast(source)
    x, axes = (x, operand.axes) if operand.varying_axes else (x.reshape(()), ())
    x = lax.broadcast_in_dim(x, shape, axes)
    return jnp.moveaxis(x, request.classes, range(len(request.classes))).reshape(-1)


def _multiply_or_divide(step: Step, request: Request) -> Rewrite:
    first, second = _logits_first(request, step.inputs)
    scalar = Broadcast.of(step.inputs[second])
    if scalar.varying_axes or (step.name == "div" and first == 1):
        raise unsupported(step, "logits may be multiplied or divided only by a scalar")
    known = known_scalar(step.inputs[second])

    def apply(logits: Expression, *source: Array) -> Expression:
        factor = Factor.of(scalar.cast(*source) if known is None else known)
        return logits.scaled(factor.reciprocal() if step.name == "div" else factor)

    return Rewrite([request.of(step.inputs[first]), *[scalar.source] * (known is None)], apply)


def _add_or_subtract(step: Step, request: Request) -> Rewrite:
    first, second = _logits_first(request, step.inputs)
    logits, other = step.inputs[first], step.inputs[second]
    signs = Factor(), Factor(-1.0 if step.name == "sub" else 1.0)
    uncapped, offset = request._replace(uncapped_for=step), Broadcast.of(other)

    def signed(position: int) -> Callable[[Expression], Expression]:
        broadcast = _broadcast_rows(step, request, step.inputs[position])
        return lambda x: broadcast(x).scaled(signs[position])

    if offset.varying_axes <= {*request.classes}:
        # Only a mask may follow a soft cap. Reading the entries copies a concrete bias to the
        # host, so that is left out where no soft cap precedes the sum.
        entries = possible_entries(other) if "tanh" in logits.upstream else None
        sign, signed_logits = signs[second].known, signed(first)
        is_mask = entries is not None and {sign * float(x) for x in entries} <= {0, -np.inf}
        return Rewrite(
            [(request if is_mask else uncapped).of(logits), offset.source],
            lambda x, source: signed_logits(x).shifted(
                sign * _class_vector(request, offset, source)
            ),
        )
    if not ("dot_general" in other.upstream and offset.varying_axes & {*request.classes}):
        raise unsupported(step, "only a bias for each class, or another projection, may be added")
    left, right = signed(0), signed(1)
    return Rewrite([uncapped.of(x) for x in step.inputs], lambda x, y: left(x).plus(right(y)))


def _replacement(
    step: Step, request: Request, logits: Value, fill: Value, selector: Value, keep: Callable
) -> Rewrite:
    """Rewrites `where(keep(selector), logits, fill)`. `keep` returns one boolean per class."""
    if known_scalar(fill) == -np.inf:
        return Rewrite([request.of(logits), selector], lambda x, which: x.masked(keep(which)))
    values = Broadcast.of(fill)
    return Rewrite(
        [request._replace(uncapped_for=step).of(logits), selector, values.source],
        lambda x, which, source: x.filled(keep(which), _class_vector(request, values, source)),
    )


def _select(step: Step, request: Request) -> Rewrite:
    which, *cases = step.inputs
    if len(cases) != 2:
        raise unsupported(step, "it chooses among more than two arrays")
    first, second = _logits_first(request, cases)
    selector = Broadcast.of(which)
    if not selector.varying_axes | Broadcast.of(cases[second]).varying_axes <= {*request.classes}:
        raise unsupported(step, "a mask and its fill value must be the same for every row")

    def keep(source: Array) -> Array:
        is_second_case = _class_vector(request, selector, source).astype(bool)
        return is_second_case if first == 1 else ~is_second_case

    return _replacement(step, request, cases[first], cases[second], selector.source, keep)


def _scatter(step: Step, request: Request) -> Rewrite:
    """Rewrites `logits.at[..., ids].set(scalar)` and `logits.at[..., ids].add(scalar)`."""
    (logits, indices, updates), numbers = step.inputs, step.params["dimension_numbers"]
    axes = (axis for axis in range(len(logits.shape)) if axis not in numbers.inserted_window_dims)
    window = dict(zip(axes, numbers.update_window_dims, strict=False))
    if (
        numbers.operand_batching_dims
        or tuple(numbers.scatter_dims_to_operand_dims) != request.classes
        or Broadcast.of(updates).varying_axes
        or any(i not in window or updates.shape[window[i]] != logits.shape[i] for i in request.rows)
    ):
        raise unsupported(step, "it must change the same classes of every row, by one scalar")

    def one_row(shape: avals.Shape, rows: list[int]) -> list[int]:
        return [1 if axis in rows else size for axis, size in enumerate(shape)]

    def counts(indices: Array) -> Array:
        """Returns how often each class is among the ids."""
        zeros = jnp.zeros(one_row(logits.shape, request.rows), np.int32)
        ones = jnp.ones(one_row(updates.shape, [window[i] for i in request.rows]), np.int32)
        sums = lax.scatter_add(zeros, indices, ones, numbers, mode=step.params["mode"])
        return jnp.moveaxis(sums, request.classes, range(len(request.classes))).reshape(-1)

    if step.name == "scatter":
        return _replacement(step, request, logits, updates, indices, lambda x: counts(x) == 0)
    scalar = Broadcast.of(updates)

    def added(x: Expression, indices: Array, source: Array) -> Expression:
        count, value = counts(indices), scalar.cast(source).reshape(()).astype(x.arithmetic_dtype)
        return x.shifted(jnp.where(count > 0, count * value, 0))

    return Rewrite([request._replace(uncapped_for=step).of(logits), indices, scalar.source], added)


RULES: dict[str, Rule] = {
    "dot_general": _matmul,
    "convert_element_type": _unchanged,
    "copy": _unchanged,
    "name": _unchanged,
    "stop_gradient": _stop_gradient,
    "neg": _negation,
    "tanh": _tanh,
    "mul": _multiply_or_divide,
    "div": _multiply_or_divide,
    "add": _add_or_subtract,
    "sub": _add_or_subtract,
    "select_n": _select,
    "scatter": _scatter,
    "scatter-add": _scatter,
}
