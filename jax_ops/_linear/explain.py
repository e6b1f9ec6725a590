"""`jax_ops.explain`, and the marker that carries each plan to it.

A plan is made while JAX lowers a program, and JAX caches lowerings. So every plan is written into
the lowered module itself, as an attribute of an unused constant, which XLA discards. `explain`
reads the module's text. It therefore sees what the compiler sees: a call that JAX has eliminated is
missing, and a function that is called twice counts twice.
"""

import dataclasses
import json
import re
import textwrap
import urllib.parse
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_ops._core import avals
from jax_ops._linear.job import BackwardJob, Job
from jax_ops._linear.plan import Plan

_ATTRIBUTE = "jax_ops.plan"
# A call with more logits than this warns if it ends on the partitioner route.
_WARNING_LOGITS = 2**26
_OPERATORS = {
    "CrossEntropy": "linear_cross_entropy",
    "LogProbs": "linear_log_probs",
    "Distillation": "linear_distillation_loss",
}


@dataclasses.dataclass(frozen=True)
class HeadPlan:
    """How one linear-head computation will run."""

    operator: str
    """The `linear_` function that runs. A loss of lazy logits runs as its `linear_` form."""
    route: str
    """`"hopper"`, `"ampere"`, `"xla"` or `"partitioner"`, from the fastest to the slowest."""
    chunk_rows: int
    """How many rows a device takes at a time. On `"partitioner"`, all devices count together."""
    row_axes: tuple[Hashable, ...]
    """The mesh axes that split the rows. Both tuples are empty if the layout is left to XLA."""
    class_axes: tuple[Hashable, ...]
    """The mesh axes that split the classes."""
    reason: str
    """Why no faster route is taken, and what to change. It is empty on the fastest route."""


class Explanation(list[HeadPlan]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "The program has no linear head."
        names = [field.name for field in dataclasses.fields(HeadPlan)]
        rows = [names, *([_cell(getattr(plan, name)) for name in names] for plan in self)]
        widths = [max(len(row[column]) for row in rows) + 2 for column in range(len(names) - 1)]
        return "\n".join(
            "".join(map(str.ljust, row, widths))
            + ("\n" + " " * sum(widths)).join(textwrap.wrap(row[-1], 60))
            for row in rows
        )


def _cell(value: object) -> str:
    return (", ".join(map(str, value)) if isinstance(value, tuple) else str(value)) or "-"


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which route each linear head in `f(*args, **kwargs)` takes, and why no faster one.

    It lowers the call for the current devices and mesh, and runs nothing.

    Args:
      f: a function that `jax.jit` accepts, or one that is jitted already. A jitted function keeps
        its static arguments and shardings.
      args, kwargs: its arguments. `jax.ShapeDtypeStruct`s will do in place of arrays.

    Returns:
      A list that prints as a table, with one record for each linear-head computation. A loss and
      its gradient are one. A record has the fields `operator`, `route`, `reason`, `chunk_rows`,
      `row_axes` and `class_axes`.

    >>> def loss(hidden, kernel):
    ...     return jax_ops.linear_cross_entropy(hidden, kernel, [0, 1], reduction="mean")
    >>> [plan] = jax_ops.explain(jax.grad(loss), jnp.ones((2, 8)), jnp.ones((8, 16)))
    >>> plan.operator, plan.route, plan.chunk_rows
    ('linear_cross_entropy', 'xla', 2)
    """
    if not callable(f):
        raise TypeError(f"f must be a function, got {type(f).__name__}")
    jitted: Any = f if hasattr(f, "lower") else jax.jit(f)
    return plans_in(jitted.lower(*args, **kwargs).as_text())


def plans_in(module: str) -> Explanation:
    """Reads the plans from the text of a lowered module, in the order of the program."""
    _, *parts = re.split(r'^ *func\.func (?:\w+ )?@("[^"]*"|[^\s(]+)', module, flags=re.MULTILINE)
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))
    call_or_marker = rf'\bcall @("[^"]*"|[^\s(]+)|{re.escape(_ATTRIBUTE)} = "([^"]*)"'

    def markers(function: str) -> Iterator[dict[str, Any]]:
        for callee, encoded in re.findall(call_or_marker, bodies[function]):
            yield from markers(callee) if callee else [json.loads(urllib.parse.unquote(encoded))]

    plans = Explanation()
    # These are the positions of the forward passes whose backward pass has not come yet.
    waiting: dict[str, list[int]] = {}
    for marker in markers("main"):
        fields: dict = {
            name: tuple(x) if isinstance(x, list) else x for name, x in marker["plan"].items()
        }
        plan, forward_passes = HeadPlan(**fields), waiting.setdefault(marker["head"], [])
        if marker["is_backward"] and forward_passes:
            # The backward pass takes more time and memory, so its plan stands for both.
            plans[forward_passes.pop()] = plan
            continue
        if marker["is_one_of_two_passes"] and not marker["is_backward"]:
            forward_passes.append(len(plans))
        plans.append(plan)
    return plans


def reported(job: Job, plan: Plan) -> Job:
    """Passes the job's labels through the marker. Every result depends on them."""
    head, loss = job.head, type(job.forward_pass.loss).__name__
    operator = "linear_rnnt_loss" if head.is_transducer else _OPERATORS.get(loss, loss)
    row_axes = (plan.vmap_loop.axes if plan.vmap_loop else ()) + plan.layout.row_axes
    reason = " ".join(plan.reasons)
    label = _marker.bind(
        job.forward_pass.label,
        plan=HeadPlan(
            operator, plan.route, plan.chunks.rows, row_axes, plan.layout.class_axes, reason
        ),
        features=head.hidden.shape[-1],
        classes=head.classes,
        is_one_of_two_passes=job.is_one_of_two_passes,
        is_backward=isinstance(job, BackwardJob),
    )
    return job.with_label(label)


def _lower_marker(
    ctx: mlir.LoweringRuleContext,
    label: mlir.Value,
    *,
    plan: HeadPlan,
    features: int,
    classes: int,
    **flags: bool,
) -> Sequence[mlir.Value]:
    logits = avals.of_equation(ctx)[0][0].size * classes
    if plan.route == "partitioner" and isinstance(logits, int) and logits > _WARNING_LOGITS:
        warnings.warn(
            f"jax_ops.{plan.operator} takes its slowest route for {logits:,} logits, and skips no "
            f"masked rows. {plan.reason} See jax_ops.explain.",
            stacklevel=2,
        )
    if not ctx.module_context.lowering_parameters.for_export:
        head = f"{plan.operator} {features} {classes} {logits}"
        text = json.dumps({"plan": vars(plan), "head": head, **flags}, default=str)
        constant: Any = mlir.ir_constant(np.False_).owner
        constant.attributes[_ATTRIBUTE] = mlir.ir.StringAttr.get(urllib.parse.quote(text))
    return [label]


# The marker is the identity. Labels are integers, so it needs no derivative.
_marker = Primitive("jax_ops_plan")
_marker.def_impl(lambda label, **_: label)
_marker.def_abstract_eval(lambda label, **_: label)
batching.defvectorized(_marker)
mlir.register_lowering(_marker, _lower_marker)
