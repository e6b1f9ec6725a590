"""A jaxpr as a dataflow graph that looks into `jit` and `checkpoint`, and facts about values."""

import dataclasses
import functools
import os
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core, source_info_util

from jax_ops._core import avals

CHECKPOINT = "remat2"
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# These frequent primitives are bound through `_jitted`.
_JITTED_PRIMITIVES = {
    *("add", "sub", "mul", "div", "neg", "square", "integer_pow", "sqrt", "rsqrt"),
    *("exp", "tanh", "logistic", "reduce_sum", "reduce_max", "dot_general"),
    *("convert_element_type", "broadcast_in_dim", "reshape", "transpose"),
    *("slice", "split", "concatenate"),
}


@dataclasses.dataclass(eq=False)
class Value:
    """A variable or a literal of the jaxpr."""

    aval: Any  # This is a ShapedArray, unless the value is a token or a reference.
    producer: "Step | None" = None
    # A value without a producer has this array or literal, which may be an outer tracer.
    constant: Any = None
    # These are the names of the primitives that led to the value. The search goes back through
    # primitives that have a rule, and ends at a matmul.
    upstream: frozenset[str] = frozenset()

    @property
    def shape(self) -> avals.Shape:
        return self.aval.shape


@dataclasses.dataclass(eq=False)
class Step:
    """One equation. The outputs of a `jit` or a `checkpoint` are the Values in its body."""

    name: str
    params: dict[str, Any]
    inputs: list[Value]
    eqn: core.JaxprEqn
    parent: "Step | None"
    outputs: list[Value] = dataclasses.field(default_factory=list)
    body: list["Step"] = dataclasses.field(default_factory=list)

    def callers(self) -> Iterator["Step"]:
        """Yields the `jit` and `checkpoint` steps around this step, from the innermost outwards."""
        step = self.parent
        while step is not None:
            yield step
            step = step.parent

    def bind(self, *arguments: Array) -> Sequence[Array]:
        # A step whose name differs from its equation's is a constraint that `_constrained` added.
        if self.name != self.eqn.primitive.name:
            return [jax.jit(_identity, out_shardings=self.params["sharding"])(*arguments)]
        primitive = self.eqn.primitive
        if self.name in _JITTED_PRIMITIVES:
            results = _jitted(primitive, **self.params)(*arguments)
        else:
            results = primitive.bind(*arguments, **primitive.get_bind_params(self.params))
        return results if primitive.multiple_results else [results]

    def describe(self) -> str:
        """Returns the operation's name and the user's source line, for an error message."""
        # JAX caches the jaxprs of its own functions, so their source lines may be another caller's.
        library = [call for call in self.callers() if _is_jax_function(call)]
        step = library[-1] if library else self
        function = step.params.get("name")
        if step.name == "custom_jvp_call" or step.name == "custom_vjp_call":
            function = step.params["call_jaxpr"].debug_info.func_name
        name = f"`{self.name}`" + (f" in `{function}`" if function else "")
        return f"{name} at {source_info_util.summarize(step.eqn.source_info)}"


@functools.lru_cache(maxsize=4096)
def _jitted(primitive: core.Primitive, **params: Any) -> Callable[..., Any]:
    """Wraps a primitive in a `jit`, whose derivative JAX caches for a model's identical layers.

    The functions of `jax.numpy` have such a `jit` too, but it is inlined in a jaxpr.
    """
    return jax.jit(functools.partial(primitive.bind, **params), inline=True)


def _identity(x: Array) -> Array:
    return x


def _is_jax_function(call: Step) -> bool:
    return call.name == "jit" and _JAX_FOLDER in call.params["jaxpr"].debug_info.func_src_info


def build(
    jaxpr: Any, arguments: list[Value], transparent: Container[str], parent: Step | None = None
) -> tuple[list[Step], list[Value]]:
    """Returns the steps and outputs of a jaxpr. `transparent` names the primitives with a rule."""
    constants = zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True)
    values = {var: Value(var.aval, None, x) for var, x in constants}
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(var: Any) -> Value:
        return Value(var.aval, None, var.val) if isinstance(var, core.Literal) else values[var]

    steps = []
    for eqn in jaxpr.eqns:
        step = Step(eqn.primitive.name, eqn.params, [*map(read, eqn.invars)], eqn, parent)
        if step.name == CHECKPOINT:
            step.body, step.outputs = build(eqn.params["jaxpr"], step.inputs, transparent, step)
        elif step.name == "jit":
            inner = eqn.params["jaxpr"]
            inputs = _constrained(step, step.inputs, eqn.params["in_shardings"], inner.invars)
            body, outputs = build(inner, inputs, transparent, step)
            step.body += body
            step.outputs = _constrained(step, outputs, eqn.params["out_shardings"], eqn.outvars)
        else:
            sources = step.inputs if step.name in transparent and step.name != "dot_general" else []
            upstream = frozenset([step.name]).union(*(x.upstream for x in sources))
            step.outputs = [Value(var.aval, step, None, upstream) for var in eqn.outvars]
        values.update(zip(eqn.outvars, step.outputs, strict=True))
        steps.append(step)
    return steps, [*map(read, jaxpr.outvars)]


def _constrained(
    call: Step, values: list[Value], shardings: Sequence[Any], variables: Sequence[Any]
) -> list[Value]:
    """Adds a jit's `in_shardings` or `out_shardings` to its body, as sharding constraints."""
    results = []
    for value, sharding, var in zip(values, shardings, variables, strict=True):
        if isinstance(sharding, jax.sharding.Sharding):
            step = Step("sharding_constraint", {"sharding": sharding}, [value], call.eqn, call)
            value = Value(var.aval, step, None, value.upstream)
            step.outputs = [value]
            call.body.append(step)
        results.append(value)
    return results


class Broadcast(NamedTuple):
    """Describes a value by the smaller array from which it was broadcast and cast."""

    source: Value
    axes: tuple[int, ...]  # This is the value's axis for each axis of the source.
    casts: tuple[np.dtype, ...]

    @staticmethod
    def of(value: Value) -> "Broadcast":
        axes, casts = tuple(range(len(value.shape))), []
        while (step := value.producer) and step.name in _BROADCASTS:
            if step.name == "broadcast_in_dim":
                axes = tuple(axes[axis] for axis in step.params["broadcast_dimensions"])
            casts.append(value.aval.dtype)
            value = step.inputs[0]
        return Broadcast(value, axes, tuple(casts[::-1]))

    @property
    def varying_axes(self) -> set[int]:
        return {axis for axis, size in zip(self.axes, self.source.shape, strict=True) if size != 1}

    def cast(self, x: Any) -> Array:
        """Applies the casts to `x`, which is the array of `source`."""
        x = jax.numpy.asarray(x, self.source.aval.dtype)
        for dtype in self.casts:
            x = x.astype(dtype)
        return x


_BROADCASTS = "broadcast_in_dim", "convert_element_type", "pvary"
# Every entry of these primitives' results is an entry of one of the inputs that the slice picks.
_COPIES = dict.fromkeys([*_BROADCASTS, "reshape", "squeeze", "reshard", "copy"], slice(1))
_COPIES |= {"scatter": slice(0, 3, 2), "select_n": slice(1, None), "concatenate": slice(None)}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "lt": np.less,
    "mul": np.multiply,
    "neg": np.negative,
    "sqrt": np.sqrt,
}


def possible_entries(value: Value, depth: int = 12) -> np.ndarray | None:
    """Returns all the numbers that `value` can hold, or None if they are unknown while tracing.

    A value with known entries has no derivative. The search goes back at most `depth` steps.
    """
    step, dtype = value.producer, value.aval.dtype
    if step is None:
        is_known = not isinstance(value.constant, jax.core.Tracer)
        return np.unique(np.asarray(value.constant, dtype)) if is_known else None
    if depth == 0 or not (step.name in _COPIES or step.name in _ARITHMETIC):
        return None
    inputs = step.inputs[_COPIES.get(step.name, slice(None))]
    if step.name == "select_n" and (which := known_scalar(step.inputs[0], depth - 1)) is not None:
        inputs = [inputs[int(which)]]
    entries = []
    for x in inputs:
        if (input_entries := possible_entries(x, depth - 1)) is None:
            return None
        entries.append(input_entries)
    with np.errstate(all="ignore"):
        if step.name in _COPIES:
            return np.unique(np.concatenate(entries).astype(dtype))
        if any(input_entries.size != 1 for input_entries in entries):
            return None
        return _ARITHMETIC[step.name](*entries).astype(dtype)


def known_scalar(value: Value, depth: int = 12) -> float | None:
    """Returns the one number that fills `value`, or None if that is not known while tracing."""
    entries = possible_entries(value, depth)
    return float(entries[0]) if entries is not None and entries.size == 1 else None
