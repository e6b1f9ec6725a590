"""Emits the XLA custom call, with what XLA's partitioner and the handler need to shard it.

layout.py explains pieces and the origin. The partitioner may split dimension i of every array into
any number of shards that divides `pieces[i]`, and in no other way. Shardy's rule gives such a
sharding to the origin, which is the last operand, but leaves the other operands as their producers
sharded them. So the origin alone must decide the sharding:

- Before jax 0.12.1 it does, because no other operand has more dimensions than `num_batch_dims`.
- From jax 0.12.1 on, the operands' shardings are merged in order, and the first operand decides if
  the merge fails. The merge fails where a replicated operand follows a sharded one. So two extra
  operands, the guides, go first: the origin again, and a scalar. The handler skips them.

XLA documents none of this, so the handler also refuses shards that do not fit the pieces.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jax_ops._core import avals
from jax_ops._core.avals import Aval, Shape
from jax_ops._core.records import Named

Result = tuple[Shape, DTypeLike]
Attribute = int | float | tuple[int, ...]


def _sharding_rule(operands: Sequence[Aval], results: Sequence[Aval], pieces: Shape) -> str:
    """Returns Shardy's rule, in which dimension i of every array shares a factor `pieces[i]`.

    Every other factor belongs to one array and must stay replicated.
    """
    shared = {dim: factor for factor, dim in enumerate(d for d, n in enumerate(pieces) if n > 1)}
    sizes = [pieces[dim] for dim in shared]

    def name(factor: int) -> str:
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def new_factor(size: int) -> str:
        sizes.append(size)
        return name(len(sizes) - 1)

    def factors(dim: int, size: int) -> str:
        if dim not in shared:
            return new_factor(size)
        return name(shared[dim]) + (new_factor(size // pieces[dim]) if size > pieces[dim] else "")

    def mappings(arrays: Sequence[Aval]) -> str:
        return ", ".join(
            f"[{', '.join(factors(*dim) for dim in enumerate(x.shape))}]" for x in arrays
        )

    mapping = f"({mappings(operands)})->({mappings(results)})"
    listed = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    replicated = ", ".join(map(name, range(len(shared), len(sizes))))
    return (
        f"#sdy.op_sharding_rule<{mapping} {{{listed}}} need_replication={{{replicated}}}, custom>"
    )


def _attribute(value: Attribute) -> np.ndarray | np.generic:
    if isinstance(value, tuple):
        return np.array(value, np.int64)
    return np.float64(value) if isinstance(value, float) else np.int64(value)


def _abstract_eval(
    *operands: Aval, results: Sequence[Result], guides: int, **_: object
) -> list[Aval]:
    return [avals.like(operands[guides], dtype, avals.SCALAR, shape) for shape, dtype in results]


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.Value,
    target: str,
    pieces: Shape,
    guides: int,  # This many leading operands are only for the partitioner.
    in_place: Sequence[tuple[int, int]],
    options: Sequence[tuple[str, Attribute]],
    **_: object,
) -> Sequence:
    attributes, partitioning = dict(options), None
    avals_in, avals_out = avals.of_equation(ctx)
    # The handler compares its shards with these sizes of the unsharded arrays.
    sizes = tuple(size for x in (*avals_in[guides:], *avals_out) for size in x.shape)
    if not any(map(jax.export.is_symbolic_dim, sizes)):
        attributes["whole_sizes"] = sizes
    if guides:
        attributes.update(guides=guides, pieces=pieces)
        rule = _sharding_rule(avals_in, avals_out, pieces)
        partitioning = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(pieces))}),
            "sdy.sharding_rule": mlir.ir.Attribute.parse(rule),
        }
    aliases = {guides + operand: result for operand, result in in_place}
    lowering = jax.ffi.ffi_lowering(
        target, extra_attributes=partitioning, operand_output_aliases=aliases
    )
    return lowering(ctx, *operands, **{name: _attribute(x) for name, x in attributes.items()})


# This primitive is bound only inside lowering rules, so it needs no transformation rules.
_primitive = Primitive("jax_ops_custom_call")
_primitive.multiple_results = True
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _lower)


def custom_call(
    target: str,
    operands: Sequence[Array],
    results: Mapping[str, Result],
    pieces: Shape,
    in_place: Mapping[int, int],
    attributes: Mapping[str, Attribute],
) -> Named:
    """Calls the FFI target `jax_ops_<target>`. Operands and results are in the target's order.

    The last operand is the origin. `in_place` maps an operand's index to the index of the result
    that aliases it.
    """
    guides = [operands[-1], np.uint32(0)] if math.prod(pieces) > 1 else []
    out = _primitive.bind(
        *guides,
        *operands,
        target=f"jax_ops_{target}",
        results=tuple((shape, np.dtype(dtype)) for shape, dtype in results.values()),
        pieces=pieces,
        guides=len(guides),
        in_place=tuple(in_place.items()),
        options=tuple(attributes.items()),
    )
    return dict(zip(results, out, strict=True))
