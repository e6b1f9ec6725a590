"""Turns an Expression into the arguments of a `linear_` operator, whose scores are

    softcap * tanh((hidden @ kernel + bias) / softcap) * inverse_temperature

Multiplying 16-bit hidden states by a factor would round them once more. So where possible `hidden`
absorbs only signs and powers of two, and the rest goes into the soft cap and the temperature.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import avals
from jax_ops._lazy.expression import FACTOR_RANGE, Expression, Factor, Term
from jax_ops._linear.projection import Projection

_PRECISIONS = [lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST]


def obstacle(logits: Expression, softcap: object, has_temperature: bool) -> str | None:
    """Returns why these logits cannot be fused under the operator's `softcap`, or else None."""
    if softcap is not None and logits.cap is not None:
        return "softcap is given and the model has a soft cap of its own"
    if logits.is_stacked:
        return (
            "a vmap or a scan stacked their kernel. Call the loss inside that transform, or put "
            "the vmap inside lazy_logits"
        )
    if not has_temperature and logits.cap is not None and logits.cap.traced is not None:
        return "a traced factor follows their soft cap"
    if _common_precision(logits.terms) is None:
        return "their matmuls ask for different algorithms"
    return None


def fused(
    logits: Expression, has_temperature: bool
) -> tuple[Projection, float | None, Array | None]:
    """Returns the projection, the soft cap and, with `has_temperature`, the inverse temperature."""
    dtype, widest = logits.arithmetic_dtype, max(logits.terms, key=lambda term: term.features)
    if logits.cap is None:
        softcap, outer = None, _magnitude(widest.scale) if has_temperature else Factor()
        inner = outer.reciprocal()
    else:
        softcap, inner, outer = _split_cap(logits.cap, widest.scale, has_temperature, dtype)
    linear = logits.replace(cap=None).scaled(inner)
    bias = linear.bias
    if logits.mask is not None:
        # The soft cap would hide a +inf, which makes the dense loss NaN.
        masked = jnp.where(logits.mask > 0, np.nan, logits.mask).astype(dtype)
        bias = masked if bias is None else bias.astype(dtype) + masked
    term, adapter = _joined_terms(linear.terms, dtype)
    mesh = avals.mesh_of(term.hidden, term.kernel)
    projection = Projection.checked(
        term.hidden,
        term.kernel,
        bias,
        logits.chunk_size,
        transpose_kernel=term.transposed,
        compute_dtype=term.compute_dtype,
        logits_dtype=logits.logits_dtype or dtype,
        vocabulary_axes=None if mesh.empty and logits.vocabulary_axes else logits.vocabulary_axes,
    )
    inverse = None if outer.is_one(dtype) else outer.applied_to(jnp.ones((), dtype), dtype)
    if adapter is not None:
        projection = projection.replace(hidden=adapter.hidden, adapter=adapter.kernel)
    return projection.replace(precision=term.precision), softcap, inverse


def _magnitude(factor: Factor) -> Factor:
    """Returns the absolute value of `factor`, or 1 for a traced factor that is tiny or huge.

    The result has no derivative, so a learned factor gets its derivative through the gradient of
    `hidden`, which is fast.
    """
    if factor.traced is None:
        return Factor(abs(factor.known))
    magnitude = abs(factor.known * lax.stop_gradient(factor.traced))
    return Factor(
        1.0, jnp.where((magnitude >= 1 / FACTOR_RANGE) & (magnitude <= FACTOR_RANGE), magnitude, 1)
    )


def _split_cap(
    cap: Factor, scale: Factor, has_temperature: bool, dtype: np.dtype
) -> tuple[float, Factor, Factor]:
    """Writes `cap * tanh(u)` as `softcap * tanh(inner * u / softcap) * outer`, with outer > 0.

    `scale` is the factor of the widest term in u.
    """
    softcap = abs(cap.known)
    if has_temperature:
        exact = 2.0 ** round(math.log2(softcap * abs(scale.known))) / abs(scale.known)
        softcap = softcap if Factor(exact / softcap).is_one(dtype) else exact
    inner, outer = Factor(math.copysign(softcap, cap.known)), Factor(abs(cap.known) / softcap)
    if cap.traced is None:
        return softcap, inner, outer
    sign = jnp.where(cap.traced < 0, -1, 1).astype(cap.traced.dtype)
    magnitude = sign * cap.traced
    # A temperature cannot be infinite, so 0 becomes a tiny factor with the same derivative.
    magnitude += lax.stop_gradient(jnp.maximum(magnitude, 1 / FACTOR_RANGE) - magnitude)
    return softcap, inner.replace(traced=sign), outer.replace(traced=magnitude)


def _common_precision(terms: tuple[Term, ...]) -> Any:
    """Returns a precision that is at least as high as each term's, or None if there is none."""
    given = {term.precision for term in terms}
    if len(given) == 1:
        return given.pop()
    if not all(isinstance(pair, tuple) for pair in given):
        return None
    return max((precision for pair in given for precision in pair), key=_PRECISIONS.index)


class _Adapter(NamedTuple):
    hidden: Array  # These are the widest term's hidden states, followed by the other terms'.
    kernel: Array  # These are the other terms' kernels, concatenated along H.


def _joined_terms(terms: tuple[Term, ...], dtype: np.dtype) -> tuple[Term, _Adapter | None]:
    """Writes the sum of the terms as one matmul along all their features, with a scale of 1.

    The widest term's kernel stays a separate array, so that it gets no gradient if it is frozen.
    """
    widest = max(terms, key=lambda term: term.features)
    parts = [part for term in terms for part in _unit_scale_terms(term, widest, dtype)]
    if len(parts) == 1:
        return parts[0], None
    parts.sort(key=lambda part: -part.features)
    compute = np.dtype(functools.reduce(jnp.promote_types, [x.compute_dtype for x in parts]))
    base, features = parts[0], sum(part.features for part in parts)
    feature_axis = int(base.transposed)

    def concatenated(parts: list[Term]) -> _Adapter:
        hidden = [part.hidden.astype(part.compute_dtype).astype(compute) for part in parts]
        kernels = [
            (part.kernel if part.transposed == base.transposed else part.kernel.T)
            .astype(part.compute_dtype)
            .astype(compute)
            for part in parts[1:]
        ]
        return _Adapter(jnp.concatenate(hidden, -1), jnp.concatenate(kernels, feature_axis))

    def resized(x: Array, axis: int, size: int) -> avals.Aval:
        shape, spec = [*x.shape], [*avals.spec_of(x)]
        shape[axis], spec[axis] = size, None
        return avals.with_shape_and_spec(x, shape, tuple(spec))

    results = _Adapter(
        resized(base.hidden, -1, features),
        resized(base.kernel, feature_axis, features - base.features),
    )
    term = base.replace(
        kernel=base.kernel.astype(base.compute_dtype),
        compute_dtype=compute,
        precision=_common_precision(terms),
    )
    return term, avals.with_auto_axes(concatenated, parts, results)


def _unit_scale_terms(term: Term, widest: Term, dtype: np.dtype) -> Iterator[Term]:
    """Yields terms of scale 1 whose sum is `term`."""
    if not term.scale.is_one(dtype):
        if term.compute_dtype == np.float16:
            # Scaled hidden states, or their gradient, could leave the narrow range of float16.
            hidden, kernel = (x.astype(np.float16) for x in (term.hidden, term.kernel))
            term = term.replace(hidden=hidden, kernel=kernel, compute_dtype=dtype)
        scaling_dtype = np.dtype(jnp.result_type(term.hidden, dtype))
        hidden = term.scale.applied_to(term.hidden.astype(term.compute_dtype), scaling_dtype)
        term = term.replace(hidden=hidden.astype(term.compute_dtype), scale=Factor())
    is_float32_adapter = (
        (term.compute_dtype, widest.compute_dtype) == (np.float32, jnp.bfloat16)
        and term.precision == (lax.Precision.DEFAULT,) * 2
        and 3 * term.features <= widest.features
    )
    if not is_float32_adapter:
        yield term
        return
    # Promotion would take the whole head off the bfloat16 tensor cores. Three narrow bfloat16
    # matmuls are more precise than the TensorFloat-32 that a GPU gives this one.
    hidden, hidden_rest = _split_bfloat16(term.hidden)
    kernel, kernel_rest = _split_bfloat16(term.kernel)
    for x, y in (hidden, kernel), (hidden_rest, kernel), (hidden, kernel_rest):
        yield term.replace(hidden=x, kernel=y, compute_dtype=widest.compute_dtype)


def _split_bfloat16(x: Array) -> tuple[Array, Array]:
    """Returns the leading bfloat16 bits of `x`, which carry the derivative, and the remainder."""
    x = x.astype(np.float32)
    # XLA may drop a pair of casts, but it keeps `reduce_precision`.
    rest = lax.stop_gradient(x - lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
    return x - rest, rest
