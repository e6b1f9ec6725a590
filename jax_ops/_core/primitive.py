"""Operator: a record of operands and options, whose methods become a JAX primitive's rules."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_ops._core import avals, backend, records
from jax_ops._core.avals import Aval
from jax_ops._core.checks import on_device
from jax_ops._core.lowering import Lowering
from jax_ops._core.promotion import standard_promotion
from jax_ops._core.records import Named, Record
from jax_ops._core.vmaps import instance_of, map_instances, mapped_dims, repeated

Results = TypeVar("Results")
_Tree = Any  # PyTreeDef, which has no stubs.
_Arrays = Sequence[Array]
_kernels_enabled = True
_LEAST_ELEMENTS_TO_LOOP = 2**24


class _Form(NamedTuple):
    tree: _Tree
    options: tuple  # The tree has these too, but neither hashes them nor prints their names.
    x64: bool  # Whether the caller had `jax.enable_x64` on.

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={value}' for name, value in self.options)})"


def _as_when_bound(rule: Callable[..., Results]) -> Callable[..., Results]:
    """A rule may run after the caller has left a context such as `jax.enable_x64`."""

    @functools.wraps(rule)
    def wrapped(*args: object, form: _Form, vmaps: int) -> Results:
        with jax.enable_x64(form.x64):
            return rule(*args, form=form, vmaps=vmaps)

    return standard_promotion(wrapped)


@contextlib.contextmanager
def formulas_only() -> Iterator[None]:
    """Lowers every operator as a platform without kernels would. For checks, in one thread."""
    global _kernels_enabled
    jax.clear_caches()
    _kernels_enabled = False
    try:
        yield
    finally:
        _kernels_enabled = True
        jax.clear_caches()


class Operator(Record, Generic[Results]):
    """Each subclass gets a primitive, and `bind` applies it to the fields.

    The methods are written for one instance, as if there were no vmap. Only `lower` sees the
    dimensions that vmap added. A record of tangents or cotangents has None where they are zero.
    """

    # The fields that `jvp` covers. Tangents of the others go through the formula.
    jvp_fields: ClassVar[tuple[str, ...]] = ()
    _primitive: ClassVar[Primitive]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        name = re.sub("_?([A-Z])", r"_\1", cls.__name__).lower()
        p = cls._primitive = Primitive(f"jax_ops{name}")
        p.multiple_results = True
        p.def_impl(functools.partial(xla.apply_primitive, p))
        p.def_abstract_eval(_abstract_eval)
        ad.primitive_jvps[p] = _jvp
        ad.primitive_transposes[p] = _transpose
        batching.fancy_primitive_batchers[p] = functools.partial(_batch, p)
        mlir.register_lowering(p, functools.partial(_lower, None))
        for platform in ("cpu", "cuda") if cls.lower is not Operator.lower else ():
            mlir.register_lowering(p, functools.partial(_lower, platform), platform=platform)

    def bind(self) -> Results:
        leaves, tree = jax.tree.flatten(self)
        form = _Form(tree, self.options(), jax.enable_x64.value)
        results = self._primitive.bind(*avals.varying_together(*leaves), form=form, vmaps=0)
        return jax.tree.unflatten(_result_tree(form, *map(jax.typeof, leaves)), results)

    def formula(self) -> Results:
        """In jax.numpy or other operators: the lowering and the derivatives that have no rule."""
        raise NotImplementedError

    def results(self) -> Results:
        """The same on avals. By default, one array like the first operand."""
        return avals.like(jax.tree.leaves(self)[0])  # type: ignore[return-value]

    def lower(self, lowering: Lowering) -> Results | None:
        """Calls the kernels, on CUDA and the CPU. None leaves a case to the formula."""
        return None

    def by_row(self) -> Sequence[str]:
        """Operands for which a vmap is just more rows, if it maps the first and no other operand.

        The operator is then bound again, as `with_outer_rows` and with one more dimension of rows.
        """
        return ()

    def with_outer_rows(self) -> Self:
        return self

    def shared_cotangents(self) -> Sequence[str]:
        """Operands whose cotangent is too large to hold for each instance of a vmap.

        If the instances share one of them, the transpose loops over them and keeps only the sum.
        """
        return ()

    def jvp(self, tangents: Named) -> tuple[Results, Results]:
        """The results and their tangents. By default, both come from the formula."""
        wrt = records.named(records.chosen(self, tangents))
        results, out = jax.jvp(self._formula_with, [wrt], [tangents])
        return results, jax.tree.map(lambda r, t: t if avals.is_floating(r) else None, results, out)

    def transpose(self, cotangents: Results, unknown: Sequence[str]) -> Named:
        """The cotangents of the operands `unknown`. Their fields may hold avals."""
        given = records.named(cotangents)

        def used(wrt: Named) -> Named:
            results = records.named(self._formula_with(wrt))
            return {name: results[name] for name in given}

        wrt = records.named(records.chosen(self, unknown))
        results, pullback = jax.vjp(used, jax.tree.map(avals.zeros_if_abstract, wrt))
        return pullback(jax.tree.map(_fit, given, results))[0]

    def _formula_with(self, leaves: Named) -> Results:
        op = records.replaced(self, leaves)
        results: Results = jax.tree.map(jax.typeof, op).results()
        mesh = avals.mesh_of(*jax.tree.leaves((op, results)))
        results = jax.tree.map(lambda r: avals.typed(r, r.shape, avals.spec_of(r), mesh), results)
        return avals.with_auto_axes(type(op).formula, op, results)


@functools.lru_cache(1024)
def _result_tree(form: _Form, *operands: Aval) -> _Tree:
    return jax.tree.structure(jax.tree.unflatten(form.tree, operands).results())


@_as_when_bound
def _abstract_eval(*operands: Aval, form: _Form, vmaps: int) -> list[Aval]:
    shape, spec = mapped_dims(operands, vmaps)
    op = jax.tree.unflatten(form.tree, [instance_of(x, vmaps) for x in operands])
    results = jax.tree.leaves(op.results())
    mesh = avals.mesh_of(*operands, *results)
    return [avals.typed(r, shape + r.shape, spec + avals.spec_of(r), mesh) for r in results]


@_as_when_bound
def _batch(
    p: Primitive, _: object, operands: _Arrays, dims: Sequence[int | None], form: _Form, vmaps: int
) -> tuple[_Arrays, Sequence[int | None]]:
    if all(dim is None for dim in dims):
        results = p.bind(*operands, form=form, vmaps=vmaps)
        return results, [None] * len(results)
    leaves = dict(zip(records.names_in(form.tree), operands, strict=True))
    mapped = {
        name: jnp.moveaxis(leaves[name], dim, 0)
        for name, dim in zip(leaves, dims, strict=True)
        if dim is not None
    }
    instances = {name: instance_of(x, 1) for name, x in mapped.items()}
    op = jax.tree.unflatten(form.tree, (leaves | instances).values())
    by_row = () if vmaps else op.by_row()
    if by_row and by_row[0] in mapped and mapped.keys() <= {*by_row}:
        rows = {
            name: repeated(leaves[name], mapped[by_row[0]]) for name in by_row if name not in mapped
        }
        results = jax.tree.leaves(records.replaced(op, rows | mapped).with_outer_rows().bind())
    else:
        operands = [mapped[n] if n in mapped else jnp.expand_dims(x, 0) for n, x in leaves.items()]
        results = p.bind(*operands, form=form, vmaps=vmaps + 1)
    return results, [0] * len(results)


@_as_when_bound
def _jvp(operands: _Arrays, tangents: _Arrays, form: _Form, vmaps: int) -> tuple[object, object]:
    def instance(op: Operator, wrt: Named) -> tuple[object, Named]:
        jvp_fields = tuple(f"{field}." for field in op.jvp_fields)
        ruled = {name: wrt.pop(name) for name in [*wrt] if f"{name}.".startswith(jvp_fields)}
        results, out = op.jvp(ruled) if ruled else (op.bind(), None)
        total = records.named(out)
        for name, t in records.named(Operator.jvp(op, wrt)[1] if wrt else None).items():
            total[name] = total[name] + t if name in total else t
        return results, total

    # jax.jvp passes Python scalars through as they are.
    op = jax.tree.unflatten(
        form.tree, [x if hasattr(x, "astype") else on_device(x) for x in operands]
    )
    wrt = {
        name: on_device(t)
        for (name, x), t in zip(records.named(op).items(), tangents, strict=True)
        if avals.is_floating(x) and not isinstance(t, ad.Zero)
    }
    results, out = map_instances(instance, vmaps, op, wrt)
    zeros = {n: ad.Zero(jax.typeof(r).to_tangent_aval()) for n, r in records.named(results).items()}
    return jax.tree.leaves(results), list((zeros | out).values())


@_as_when_bound
def _transpose(cotangents: _Arrays, *operands: Array, form: _Form, vmaps: int) -> object:
    if all(isinstance(c, ad.Zero) for c in cotangents):
        return [None] * len(operands)
    leaves = dict(zip(records.names_in(form.tree), operands, strict=True))
    unknown = {name: x.aval for name, x in leaves.items() if ad.is_undefined_primal(x)}
    known = {name: x for name, x in leaves.items() if name not in unknown}
    types = {name: jax.typeof(x) for name, x in known.items()} | unknown
    own = {name: instance_of(types[name], vmaps) for name in leaves}

    def instance(given: object, known: Named) -> Named:
        out = jax.tree.unflatten(form.tree, (own | known).values()).transpose(given, list(unknown))
        return {name: _fit(out[name], own[name]) for name in unknown}

    given = [None if isinstance(c, ad.Zero) else on_device(c) for c in cotangents]
    given = jax.tree.unflatten(_result_tree(form, *own.values()), given)
    large = jax.tree.unflatten(form.tree, own.values()).shared_cotangents() if vmaps else ()
    shared = {name: x for name, x in unknown.items() if vmaps and x.shape[0] == 1}
    if any(_is_worth_a_loop(shared[name], types, vmaps) for name in large if name in shared):
        solved = _summed_in_a_loop(instance, vmaps, (given, known), shared)
    else:
        solved = map_instances(instance, vmaps, given, known)
    return [_fit(solved[name], unknown[name]) if name in unknown else None for name in leaves]


def _is_worth_a_loop(shared: Aval, operands: Named, vmaps: int) -> bool:
    """Devices that split the instances hold only their own, and a loop would gather them."""
    count, mesh = mapped_dims([*operands.values()], vmaps)[0][0], avals.mesh_of(*operands.values())
    copies = (count - 1) * shared.size
    is_local = avals.free_devices(mesh) == 1
    return is_local and isinstance(copies, int) and copies >= _LEAST_ELEMENTS_TO_LOOP


def _summed_in_a_loop(f: Callable[..., Named], vmaps: int, args: tuple, shared: Named) -> Named:
    """`map_instances`, with the results that have the types `shared` summed over the outer vmap."""
    leaves, tree = jax.tree.flatten(args)

    def step(sums: Named, mapped: list[Array | None]) -> tuple[Named, Named]:
        one = [x[0] if y is None else y for x, y in zip(leaves, mapped, strict=True)]
        out = map_instances(f, vmaps - 1, *jax.tree.unflatten(tree, one))
        return {name: x + _fit(out.pop(name)[None], x) for name, x in sums.items()}, out

    zeros = {name: avals.zeros_if_abstract(avals.wide(x)) for name, x in shared.items()}
    sums, others = lax.scan(step, zeros, [x if len(x) > 1 else None for x in leaves])
    return sums | others


@_as_when_bound
def _lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *operands: object, form: _Form, vmaps: int
) -> Sequence[mlir.Value]:
    if platform == "cuda":
        backend.require_cuda()

    def lowered(leaves: _Arrays) -> list[Array]:
        op = jax.tree.unflatten(form.tree, leaves)
        lowering = Lowering(platform, ctx, vmaps, records.named(op))
        out = op.lower(lowering) if platform and _kernels_enabled and lowering.can_call() else None
        return jax.tree.leaves(map_instances(type(op).formula, vmaps, op) if out is None else out)

    rule = mlir.lower_fun(lambda *xs: avals.with_auto_axes(lowered, xs, avals.in_and_out(ctx)[1]))
    return rule(ctx, *operands)


def _fit(cotangent: Array, aval: Aval) -> Array:
    """Sums over the dimensions that the operand was broadcast along, and takes on its type."""
    if cotangent.ndim > aval.ndim:
        cotangent = cotangent.sum(range(cotangent.ndim - aval.ndim))
    if axes := [i for i, size in enumerate(aval.shape) if size != cotangent.shape[i]]:
        cotangent = cotangent.sum(axes, keepdims=True)
    return avals.sharded_as(cotangent.astype(aval.dtype), aval)
