"""Plans and runs a traced model, with its head rewritten to build an Expression.

Planning goes once backwards through the steps. A step whose result is wanted as an Expression is
replaced by its rule. Any other step is bound again as it was, if its result is needed or it has
an effect. A `jit` or a `checkpoint` is opened only if it holds part of the head.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util

from jax_ops._core import checks, standard_promotion
from jax_ops._lazy import consumers, layout_rules, value_rules
from jax_ops._lazy.expression import Expression
from jax_ops._lazy.graph import CHECKPOINT, Step, Value
from jax_ops._lazy.requests import Request, UnsupportedHeadError, unsupported

RULES = value_rules.RULES | layout_rules.RULES
# The key of an array is its Value, and the key of an Expression is its Request.
Key = Value | Request


class _Instruction(NamedTuple):
    step: Step
    inputs: Sequence[Key]
    outputs: Sequence[Key]
    function: Callable[..., Sequence[Any]]


def run(steps: list[Step], outputs: Sequence[Key]) -> list[Any]:
    """Returns the outputs. An UnsupportedHeadError is raised before any step has run."""
    planner = _Planner()
    planner.need(outputs, None)
    instructions = planner.plan(steps)
    for value in planner.requests:
        if value in planner.needed and value.producer and value.producer.name == "dot_general":
            cause = "the model also uses them for its aux, its state or an effect"
            consumers.warn_if_large(value.shape, cause)
    return _execute(instructions, {}, outputs)


class _Planner:
    def __init__(self) -> None:
        self.needed: set[Value] = set()
        self.requests: dict[Value, dict[Request, None]] = {}  # The inner dicts are ordered sets.
        # These calls hold part of the head, so they run step by step.
        self.opened: set[Step] = set()

    def need(self, keys: Sequence[Key], consumer: Step | None) -> None:
        """Records that `consumer`, or the caller if that is None, needs these keys."""
        for key in keys:
            if isinstance(key, Value):
                self.needed.add(key)
                continue
            if key.value.producer is None:
                if consumer is None:
                    raise UnsupportedHeadError("lazy_logits found no matmul: f returns an input")
                raise unsupported(consumer, "it takes an input of f, not the result of a matmul")
            self.requests.setdefault(key.value, {})[key] = None
            self.opened.update(key.value.producer.callers())

    def plan(self, steps: list[Step]) -> list[_Instruction]:
        instructions = []
        for step in reversed(steps):
            if step in self.opened:
                instructions.append(self._opened_call(step))
                continue
            produced = [x for x in step.outputs if x.producer is step]
            instructions += [
                self._rewritten(step, r) for x in produced for r in self.requests.get(x, ())
            ]
            if step.eqn.effects or any(
                x in self.needed and _is_made_in(step, x) for x in step.outputs
            ):
                self.need(step.inputs, step)
                instructions.append(_Instruction(step, step.inputs, step.outputs, step.bind))
        return instructions[::-1]

    def _rewritten(self, step: Step, request: Request) -> _Instruction:
        dtype = request.value.aval.dtype
        if step.name not in RULES:
            raise unsupported(
                step, "f must end in a projection, and docs/lazy-logits.md lists what may follow it"
            )
        if not checks.is_float(dtype):
            raise unsupported(step, f"it gives logits of dtype {dtype}")
        inputs, apply = RULES[step.name](step, request)
        self.need(inputs, step)
        for x in inputs:
            # A rule may reach past a broadcast or a transpose, to a value inside an earlier call.
            if isinstance(x, Value) and x.producer is not None:
                self.opened.update(call for call in x.producer.callers() if x not in call.outputs)

        @standard_promotion
        def function(*arguments: Any) -> list[Expression]:
            return [apply(*arguments).replace(dtype=dtype)]

        return _Instruction(step, inputs, [request], function)

    def _opened_call(self, step: Step) -> _Instruction:
        """Plans the body of a `jit` or a `checkpoint`. A checkpoint is rebuilt with its policy."""
        used_later = self.needed | {key for keys in self.requests.values() for key in keys}
        body = self.plan(step.body)
        made = dict.fromkeys(
            key for instruction in body for key in instruction.outputs if _is_made_in(step, key)
        )
        inputs = [*dict.fromkeys(key for x in body for key in x.inputs if key not in made)]
        outputs = [key for key in made if key in used_later]

        def function(*arguments: Any) -> list[Any]:
            call = functools.partial(
                _execute, body, dict(zip(inputs, arguments, strict=True)), outputs
            )
            if step.name != CHECKPOINT:
                return call()
            prevent_cse = bool(np.any(step.params["prevent_cse"]))
            return jax.checkpoint(
                lambda: call(), policy=step.params["policy"], prevent_cse=prevent_cse
            )()

        return _Instruction(step, inputs, outputs, function)


def _is_made_in(step: Step, key: Key) -> bool:
    """Returns whether `step` or its body computes `key`, and does not just pass it through."""
    producer = (key if isinstance(key, Value) else key.value).producer
    return producer is not None and (producer is step or step in producer.callers())


def _execute(
    instructions: list[_Instruction], given: dict[Key, Any], outputs: Sequence[Key]
) -> list[Any]:
    values = dict(given)
    last_use = {key: i for i, instruction in enumerate(instructions) for key in instruction.inputs}
    last_use |= dict.fromkeys(outputs, len(instructions))

    def read(key: Key) -> Any:
        return key.constant if isinstance(key, Value) and key.producer is None else values[key]

    for i, instruction in enumerate(instructions):
        eqn = instruction.step.eqn
        name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        context = source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack)
        with context, eqn.ctx.manager:
            results = instruction.function(*map(read, instruction.inputs))
        values.update(zip(instruction.outputs, results, strict=True))
        # Outside `jit`, this frees each array after its last use.
        for key in (*instruction.inputs, *instruction.outputs):
            if last_use.get(key, i) <= i:
                values.pop(key, None)
    return [*map(read, outputs)]
