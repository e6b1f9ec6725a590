"""The factory that turns a formula and a kernel into a JAX primitive.

An operator's rules are written for one instance, as if there were no vmap. Each vmap adds a leading
dimension to every operand, of size 1 where the operand is not mapped; the parameter `depth` counts
them. The factory maps the rules over those dimensions, and only a kernel sees them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_ops._core import avals, backend
from jax_ops._core.avals import Aval
from jax_ops._core.checks import on_device
from jax_ops._core.launch import Launch, can_launch
from jax_ops._core.promotion import standard_promotion

# Stands for a tangent or cotangent of zero, or for an operand that a transpose is solving for.
MaybeArray = Array | None
Rule = Callable[..., Any]

_kernels_enabled = True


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


class Operator:
    """A primitive with abstract eval, lowering, JVP, transpose and batching rules.

    Args:
      name: of the primitive, less its prefix.
      formula: `(*operands, **params) -> results`, in jax.numpy or other operators. It is the
        lowering where there is no kernel, and the source of every derivative that has no rule.
      results: `(*avals, **params) -> avals`.
      kernel: `(launch, *operands, **params) -> results`, the lowering for CUDA and the CPU. It may
        return None to leave a case to the formula.
    """

    def __init__(self, name: str, formula: Rule, results: Rule, kernel: Rule | None = None) -> None:
        self.name, self.results = name, results
        self._formula, self._kernel = formula, kernel
        self._jvp_rule: tuple[Sequence[int], Rule] | None = None
        self._transpose_rule: Rule | None = None

        p = self._primitive = Primitive(f"jax_ops_{name}")
        p.multiple_results = True
        p.def_impl(functools.partial(xla.apply_primitive, p))
        p.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[p] = self._jvp
        ad.primitive_transposes[p] = self._transpose
        batching.fancy_primitive_batchers[p] = self._batch
        mlir.register_lowering(p, functools.partial(self._lower, None))
        for platform in ("cpu", "cuda") if kernel else ():
            mlir.register_lowering(p, functools.partial(self._lower, platform), platform=platform)

    def __call__(self, *operands: Any, **params: Any) -> list[Array]:
        return self._primitive.bind(*avals.varying_together(*operands), depth=0, **params)

    def define_jvp(self, wrt: Sequence[int], rule: Rule) -> None:
        """`rule(operands, tangents, **params) -> (results, tangents)` covers the operands `wrt`."""
        self._jvp_rule = wrt, rule

    def define_transpose(self, rule: Rule) -> None:
        """`rule(cotangents, operands, **params)` gives a cotangent for each operand that is None.

        It may return None to leave a case to the formula.
        """
        self._transpose_rule = rule

    def formula(self, *operands: Array, **params: Any) -> Sequence[Array]:
        results = self.results(*map(jax.typeof, operands), **params)
        mesh = avals.mesh_of(*map(jax.typeof, operands), *results)
        results = [avals.reshaped(r, r.shape, avals.spec_of(r), mesh) for r in results]
        return avals.with_auto_axes(functools.partial(self._formula, **params), results)(*operands)

    def formula_tangents(
        self, operands: Sequence[Array], tangents: Sequence[MaybeArray], **params: Any
    ) -> list[MaybeArray]:
        return self.formula_jvp(operands, tangents, **params)[1]

    def formula_jvp(
        self, operands: Sequence[Array], tangents: Sequence[MaybeArray], **params: Any
    ) -> tuple[Sequence[Array], list[MaybeArray]]:
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        results, out = jax.jvp(
            self._formula_in(moving, operands, params),
            [operands[i] for i in moving],
            [tangents[i] for i in moving],
        )
        return results, [
            t if avals.is_floating(r) else None for r, t in zip(results, out, strict=True)
        ]

    def formula_cotangents(
        self,
        operands: Sequence[Array],
        wrt: Sequence[int],
        cotangents: Sequence[MaybeArray],
        **params: Any,
    ) -> Sequence[Array]:
        f = self._formula_in(wrt, operands, params)
        used = [i for i, cotangent in enumerate(cotangents) if cotangent is not None]
        results, pullback = jax.vjp(
            lambda *xs: [r for i, r in enumerate(f(*xs)) if i in used], *(operands[i] for i in wrt)
        )
        given = [c for c in cotangents if c is not None]
        return pullback([_fit(c, jax.typeof(r)) for c, r in zip(given, results, strict=True)])

    def _formula_in(self, wrt: Sequence[int], operands: Sequence[Array], params: Any) -> Rule:
        def f(*chosen: Array) -> Sequence[Array]:
            replaced = dict(zip(wrt, chosen, strict=True))
            return self.formula(*(replaced.get(i, x) for i, x in enumerate(operands)), **params)

        return f

    def _abstract_eval(self, *operands: Aval, depth: int, **params: Any) -> list[Aval]:
        shape, spec = _mapped_dims(operands, depth)
        results = self.results(
            *(avals.like(x, dims=slice(depth, None)) for x in operands), **params
        )
        mesh = avals.mesh_of(*operands, *results)
        return [avals.reshaped(r, shape + r.shape, spec + avals.spec_of(r), mesh) for r in results]

    def _batch(
        self, axis: Any, operands: Sequence[Array], dims: Any, *, depth: int, **params: Any
    ) -> Any:
        if all(dim is None for dim in dims):
            results = self._primitive.bind(*operands, depth=depth, **params)
            return results, [None] * len(results)
        operands = [
            jnp.expand_dims(x, 0) if dim is None else jnp.moveaxis(x, dim, 0)
            for x, dim in zip(operands, dims, strict=True)
        ]
        results = self._primitive.bind(*operands, depth=depth + 1, **params)
        return results, [0] * len(results)

    @standard_promotion
    def _jvp(
        self, operands: Sequence[Array], tangents: Sequence[Any], *, depth: int, **params: Any
    ) -> Any:
        wrt, rule = self._jvp_rule or ((), None)
        # jax.jvp passes Python scalars through as they are.
        operands = [x if hasattr(x, "dtype") else on_device(x) for x in operands]

        def instance(operands: Sequence[Array], tangents: Sequence[MaybeArray]) -> Any:
            ruled = [t if i in wrt else None for i, t in enumerate(tangents)]
            others = [None if i in wrt else t for i, t in enumerate(tangents)]
            if rule and any(t is not None for t in ruled):
                results, out = rule(operands, ruled, **params)
            else:
                results = self(*operands, **params)
                out = [None] * len(results)
            if any(t is not None for t in others):
                more = self.formula_tangents(operands, others, **params)
                out = [add(a, b) for a, b in zip(out, more, strict=True)]
            return list(results), list(out)

        present = [
            None if isinstance(t, ad.Zero) or not avals.is_floating(x) else on_device(t)
            for x, t in zip(operands, tangents, strict=True)
        ]
        results, out = _mapped(instance, depth)(list(operands), present)
        return results, [
            ad.Zero(jax.typeof(r).to_tangent_aval()) if t is None else t
            for r, t in zip(results, out, strict=True)
        ]

    @standard_promotion
    def _transpose(
        self, cotangents: Sequence[Any], *operands: Any, depth: int, **params: Any
    ) -> list[MaybeArray]:
        unknown = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
        own = {i: avals.like(aval, dims=slice(depth, None)) for i, aval in unknown.items()}

        def instance(cotangents: Sequence[MaybeArray], known: Sequence[Any]) -> list[MaybeArray]:
            out = self._transpose_rule and self._transpose_rule(cotangents, known, **params)
            if out is None:
                origin = [
                    ad.zeros_like_aval(own[i]) if i in own else x for i, x in enumerate(known)
                ]
                out = self.formula_cotangents(origin, list(own), cotangents, **params)
            return [c if c is None else _fit(c, a) for c, a in zip(out, own.values(), strict=True)]

        present = [None if isinstance(c, ad.Zero) else on_device(c) for c in cotangents]
        if all(c is None for c in present):
            return [None] * len(operands)
        known = [None if i in unknown else x for i, x in enumerate(operands)]
        solved = dict(zip(unknown, _mapped(instance, depth)(present, known), strict=True))
        return [
            None if solved.get(i) is None else _fit(solved[i], unknown[i])
            for i in range(len(operands))
        ]

    @standard_promotion
    def _lower(
        self, platform: str | None, ctx: Any, *operands: Any, depth: int, **params: Any
    ) -> Any:
        if platform == "cuda":
            backend.require_cuda()

        def lowered(*operands: Array) -> Sequence[Array]:
            if platform and self._kernel and _kernels_enabled and can_launch(ctx):
                launch = Launch(platform, ctx, *_mapped_dims(ctx.avals_in, depth))
                results = self._kernel(launch, *operands, **params)
                if results is not None:
                    return results
            return _mapped(functools.partial(self._formula, **params), depth)(*operands)

        return mlir.lower_fun(avals.with_auto_axes(lowered, ctx.avals_out))(ctx, *operands)


def add(a: MaybeArray, b: MaybeArray) -> MaybeArray:
    return b if a is None else a if b is None else a + b


def _fit(cotangent: Array, aval: Aval) -> Array:
    """Sums over the dimensions that the operand was broadcast along, and takes on its type."""
    if cotangent.ndim > aval.ndim:
        cotangent = cotangent.sum(range(cotangent.ndim - aval.ndim))
    if axes := [i for i, size in enumerate(aval.shape) if size != cotangent.shape[i]]:
        cotangent = cotangent.sum(axes, keepdims=True)
    return avals.sharded_as(cotangent.astype(aval.dtype), aval)


def _mapped_dims(operands: Sequence[Aval], depth: int) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The sizes and the Explicit axes of the dimensions that vmap added."""
    shape = tuple(next((x.shape[i] for x in operands if x.shape[i] != 1), 1) for i in range(depth))
    specs = [avals.spec_of(x) for x in operands]
    return shape, tuple(next((s[i] for s in specs if s[i]), None) for i in range(depth))


def _mapped(f: Rule, depth: int) -> Rule:
    """Maps `f` over `depth` leading dimensions of pytrees, where size 1 means "not mapped"."""
    if depth == 0:
        return f

    def mapped(*args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        single = all(x.shape[0] == 1 for x in leaves)
        axes = [0 if single or x.shape[0] != 1 else None for x in leaves]
        leaves = [x if axis == 0 else x[0] for x, axis in zip(leaves, axes, strict=True)]
        inner = _mapped(f, depth - 1)
        return jax.vmap(lambda *xs: inner(*jax.tree.unflatten(tree, xs)), tuple(axes))(*leaves)

    return mapped
