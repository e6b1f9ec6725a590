"""The driver of elementwise losses, such as sigmoid_cross_entropy, which have one term per logit.

It applies ignored labels, weights and reductions. These losses have no rows and no statistics, so
they share only two derivative helpers with the row losses in `_loss/`.
"""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._affine import lower_multiply_in_place
from jax_ops._core import (
    Lowering,
    Named,
    Record,
    Static,
    avals,
    backend,
    checks,
    map_instances,
    xla_fusion,
)
from jax_ops._core.derivatives import (
    TimesOrZero,
    WithPullback,
    is_constant_one,
    times_zero_safe_grad,
)
from jax_ops._core.guards import masked_by, mean_divisor, ratio_or_zero
from jax_ops._core.layout import call_unsharded
from jax_ops._loss import masking
from jax_ops._loss.saved_gradient import loss_tangent


class ElementLoss(Record):
    """A loss with one term per logit.

    A subclass's array fields broadcast to the logits, and are operands of its kernels. Its Static
    fields are the kernels' attributes.
    """

    targets: ClassVar[str]  # This is the name that the C++ side gives to ElementTargets.

    def losses(self, x: Array, labels: Array) -> Array:
        """Returns the unweighted losses. The arguments and the fields have the arithmetic type."""
        raise NotImplementedError

    def run(
        self,
        x: Array,
        labels: object,
        weights: object,
        ignore_index: object,
        normalize: object,
        reduction: str,
    ) -> Array:
        """Checks the arguments that have these names in `sigmoid_cross_entropy`, and runs the loss.

        The logits `x` are checked already.
        """
        y, one = checks.real("labels", labels), avals.arithmetic_type(x.dtype).type(1)
        checks.shape("labels", y, x.shape, "that of logits")
        y, ignored = _kernel_labels(y, checks.ignore_index(ignore_index), x.dtype)
        if checks.flag("normalize", normalize) and reduction == "mean":
            raise ValueError(
                "normalize=True already divides by a count: use reduction='sum', not 'mean'"
            )
        weight = one if weights is None else checks.weights("weights", weights, x.shape)
        op = _Elements(x, y, self, weight, one, ignored, "loss")
        # A jit would hide a constant cotangent, which the pullback of a float16 sum looks for.
        run = _run if x.dtype == np.float16 and reduction != "none" else _jitted_run
        return run(op, bool(normalize), checks.reduction(reduction))


class _Elements(WithPullback[Named, Named]):
    """Computes the results of the target `<loss.targets>_<suffix>`.

    The suffix "loss" gives every element's loss, and "gradient" gives the logits' gradient. "sum"
    gives the sum of the losses, and "sum_and_gradient" gives its gradient too, in the same pass.

    A mean's divisor is known only after that pass. So with `is_mean` the factor is an estimate of
    the divisor's reciprocal, and the result "correction" has been applied to the other results. If
    nothing is ignored it is 1, and the gradient is not rescaled.
    """

    logits: Array
    labels: Array
    loss: ElementLoss
    weights: Array
    # This multiplies the losses. It is a normalizer, and for "gradient" it includes the cotangent.
    factor: Array
    ignored_label: Static[float | None]
    suffix: Static[str]
    is_mean: Static[bool] = False

    @property
    def jvp_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if "gradient" in self.suffix else ("logits",)

    def result_names(self) -> list[str]:
        if self.suffix == "loss":
            return ["losses"]
        sums = ["loss", *["correction"] * self.is_mean] if "sum" in self.suffix else []
        return sums + ["gradient"] * ("gradient" in self.suffix)

    def kept(self) -> Array:
        """Returns the mask of the elements whose label is not ignored."""
        if self.ignored_label is None:
            return jnp.ones_like(self.labels, bool)
        return (
            self.labels.astype(jnp.promote_types(self.labels.dtype, np.float32))
            != self.ignored_label
        )

    def formula(self) -> Named:
        # The weights are cast only once, so that the cotangents of a mean's numerator and divisor
        # cancel before they are rounded.
        dtype, kept, out = self.factor.dtype, self.kept(), {}
        x, y, weights = (a.astype(dtype) for a in (self.logits, self.labels, self.weights))
        if self.suffix != "gradient":
            scale = masked_by(self.factor, weights) * masked_by(weights, self.factor)
            kept_weights = jnp.where(kept, weights, 0)
            inputs = masked_by(scale, x), masked_by(scale, y)
            losses = masking.weighted(lambda xy: self.loss.losses(*xy), inputs, ~kept, scale)
            out = {"losses": losses, "loss": losses.sum()}
            if self.is_mean:
                magnitude = abs(lax.stop_gradient(kept_weights)).sum()
                out = _mean(self.factor, out["loss"], kept_weights.sum(), magnitude)
        if "gradient" in self.suffix:
            cotangents = {"losses": jnp.ones_like(x) * out.get("correction", 1)}
            unreduced = self.replace(suffix="loss", is_mean=False)
            out["gradient"] = unreduced.transpose(cotangents, ["logits"])["logits"]
        return {name: out[name] for name in self.result_names()}

    def results(self) -> Named:
        per_element = {
            "losses": avals.arithmetic_like(self.logits),
            "gradient": avals.like(self.logits),
        }
        total = avals.arithmetic_like(self.logits, avals.SCALAR)
        return {name: per_element.get(name, total) for name in self.result_names()}

    def fused(self) -> Named:
        """Returns the losses or the gradient for XLA to fuse. They are never differentiated."""
        x, y, weights = (a.astype(np.float32) for a in (self.logits, self.labels, self.weights))
        values, derivatives = jax.jvp(lambda x: self.loss.losses(x, y), [x], [jnp.ones_like(x)])
        is_masked = ~self.kept() | (weights == 0) | (self.factor == 0)
        terms = values if self.suffix == "loss" else derivatives
        out = jnp.where(is_masked, 0, weights * self.factor * terms)
        return (
            {"losses": out}
            if self.suffix == "loss"
            else {"gradient": out.astype(self.logits.dtype)}
        )

    def lower(self, lowering: Lowering) -> Named:
        if "sum" not in self.suffix and xla_fusion.is_chosen(lowering):
            return map_instances(_Elements.fused, lowering.vmaps, self)
        out = self._call_kernel(lowering, self.suffix, {})
        # A float16 gradient with the wrong factor may be out of range, so it cannot be rescaled.
        is_recomputed = self.is_mean and self.logits.dtype == np.float16 and "gradient" in out
        earlier = out.pop("gradient") if is_recomputed else None
        out = self._add_partial_sums(lowering, out)
        if earlier is not None:
            operands = {"earlier": earlier, "correction": out["correction"]}
            out |= self._call_kernel(lowering, "gradient", operands, ("earlier", "gradient"))
        return {name: out[name] for name in self.result_names()}

    def _call_kernel(
        self,
        lowering: Lowering,
        suffix: str,
        operands: Named,
        in_place: tuple[str, str] | None = None,
    ) -> Named:
        layout, dtype, vmaps = lowering.layout(), self.factor.dtype, lowering.vmaps
        target = f"{self.loss.targets}_{suffix}"
        segments = layout.segments(vmaps, blocks_per_wave=384, max_waves=4)
        partials = (*layout.partials(vmaps), segments), dtype
        results = dict.fromkeys(backend.SIGNATURES[target].results, partials)
        results |= {"losses": (layout.shape, dtype), "gradient": (layout.shape, self.logits.dtype)}
        return layout.call(
            target,
            operands | {"logits": layout.dense(self.logits), "labels": layout.dense(self.labels)},
            results,
            in_place,
            **dict(self.loss.options()),
            row_rank=vmaps,
            ignored_label=np.nan if self.ignored_label is None else self.ignored_label,
        )

    def _add_partial_sums(self, lowering: Lowering, out: Named) -> Named:
        """Adds up any partial sums among the kernel's results, and applies a mean's correction."""
        layout, vmaps, gradient = lowering.layout(), lowering.vmaps, out.get("gradient")
        is_one_array = not vmaps and math.prod(layout.pieces) == 1 and not layout.explicit_axes
        if self.is_mean and is_one_array and self.logits.ndim:
            # This one launch takes the place of four.
            given, scalar = (
                self.logits.dtype.type(0) if gradient is None else gradient,
                ((), self.factor.dtype),
            )
            mean = call_unsharded(
                "element_mean",
                out | {"gradient": given, "factor": self.factor},
                {"rescaled": (given.shape, given.dtype), "mean": scalar, "correction": scalar},
                None if gradient is None else ("gradient", "rescaled"),
            )
            return mean | {"loss": mean["mean"], "gradient": mean["rescaled"]}
        sums = out.keys() - {"losses", "gradient"}
        out |= {name: out[name].sum(range(vmaps, out[name].ndim)) for name in sorted(sums)}
        if self.is_mean:
            out |= _mean(self.factor, out["loss"], out["kept_weight"], out["kept_magnitude"])
            if gradient is not None:
                out["gradient"] = lower_multiply_in_place(lowering, gradient, out["correction"])
        return out

    def forward(self, wrt: Sequence[str]) -> tuple[Named, Named]:
        op = _MaybeWithGradient(**vars(self)).replace(suffix="sum_and_gradient")
        saved = (op if self.suffix == "sum" else self).bind()
        return {name: saved[name] for name in self.result_names()}, saved

    def jvp(self, tangents: Named) -> tuple[Named, Named]:
        # A float16 gradient would underflow before a loss scale could reach it. So `pullback` takes
        # it only if there is no such scale, and otherwise it is not even written.
        if self.suffix == "loss" or self.logits.dtype == np.float16:
            return super().jvp(tangents)
        out = self.replace(suffix="sum_and_gradient").bind()
        return out, {"loss": loss_tangent(out["loss"], {"logits": out.pop("gradient")}, tangents)}

    def pullback(self, saved: Named, cotangents: Named, wrt: Sequence[str]) -> Named:
        cotangent = cotangents.get("losses", cotangents.get("loss"))
        if cotangent is None:
            return {"logits": jnp.zeros_like(self.logits)}
        if "gradient" in saved and is_constant_one(cotangent):
            return {"logits": saved["gradient"]}
        if self.is_mean:
            cotangent = TimesOrZero(cotangent, saved["correction"]).bind()
        op = self.replace(suffix="gradient", factor=self.factor * cotangent, is_mean=False)
        return {"logits": op.bind()["gradient"]}


class _MaybeWithGradient(_Elements):
    """Computes the sum and its gradient, but leaves out a gradient that the program drops."""

    def with_results(self, used: Sequence[str]) -> Self:
        is_unused = self.suffix == "sum_and_gradient" and "gradient" not in used
        return self.replace(suffix="sum") if is_unused else self


def _kernel_labels(
    labels: checks.Values, ignored: int | None, logits_dtype: np.dtype
) -> tuple[checks.Values, float | None]:
    """Returns labels in a dtype that the kernel reads, and the float that marks ignored ones."""
    dtype = avals.arithmetic_type(logits_dtype)
    if ignored is not None and not checks.representable(ignored, labels.dtype):
        ignored = None
    narrowed = checks.is_float(labels.dtype) and labels.dtype.itemsize > dtype.itemsize
    if ignored is not None and (narrowed or abs(ignored) >= 2**24):
        # Rounding could make another label equal to the ignored one, so -inf takes its place.
        marked = checks.where(checks.equal_to(labels, ignored), -np.inf, labels.astype(dtype))
        return marked, -np.inf
    if labels.dtype not in (logits_dtype, bool, np.uint8, np.int32):
        labels = labels.astype(dtype)
    return labels, None if ignored is None else float(ignored)


def _run(op: _Elements, normalize: bool, reduction: str) -> Array:
    x, weights, dtype = avals.adopt_sharding(op.logits, op.labels), op.weights, op.factor.dtype
    if weights.dtype not in (x.dtype, bool):
        weights = weights.astype(dtype)
    op = op.replace(
        logits=x, loss=jax.tree.map(lambda y: y.astype(dtype), op.loss), weights=weights
    )
    if normalize:
        count_type = np.uint32 if isinstance(x.size, int) and x.size < 2**32 else dtype
        count = op.kept().sum(dtype=count_type).astype(dtype)
        op = op.replace(factor=ratio_or_zero(jnp.ones((), dtype), count))
    if reduction == "none":
        return op.bind()["losses"]
    if reduction == "mean":
        op = op.replace(factor=_estimated_factor(weights, x.size, dtype), is_mean=True)
    return op.replace(suffix="sum").bind()["loss"]


_jitted_run = jax.jit(_run, static_argnums=(1, 2), inline=True)


def _mean(factor: Array, loss: Array, kept_weight: Array, kept_magnitude: Array) -> Named:
    """Returns the mean and the correction, as cuda/ops/element_mean.cc does."""
    divisor = mean_divisor(kept_weight, kept_magnitude != 0)
    correction = ratio_or_zero(jnp.ones_like(loss), factor * divisor)
    # A correction that differs from 1 only by rounding becomes exactly 1.
    rounding = jnp.where(abs(correction - 1) <= 8 * jnp.finfo(loss.dtype).eps, correction - 1, 0)
    correction -= lax.stop_gradient(rounding)
    mean = times_zero_safe_grad(correction, masked_by(correction, loss))
    return {"loss": mean, "correction": correction}


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _estimated_factor(weights: Array, elements: int, dtype: np.dtype) -> Array:
    """Returns the reciprocal of the weights' sum over all of the `elements`.

    Any factor cancels in a mean. So the weights count as 1 if their mean is extreme, and the factor
    is raised if tiny weights' terms would underflow.
    """
    weights, size, limits = (
        lax.stop_gradient(weights),
        jnp.asarray(elements * 1.0, dtype),
        jnp.finfo(dtype),
    )
    # Without the barrier, XLA would take seconds to constant-fold this over large constant weights.
    weights = (lax.optimization_barrier(weights) if weights.ndim else weights).astype(dtype)
    inverse_eps, magnitudes = 1 / float(limits.eps), abs(weights)
    is_tiny = (magnitudes > 0) & (magnitudes < float(limits.tiny) ** 0.5)
    # One reduction tells both whether a weight is tiny and whether one is too large to be raised.
    extreme = jnp.where(magnitudes > inverse_eps, 2, is_tiny.astype(np.int32)).max(initial=0)
    mean = weights.sum() / jnp.maximum(weights.size * 1.0, 1)
    estimate = size * jnp.where((mean > 2.0**-20) & (mean < 2.0**20), mean, 1)
    boost = jnp.where(extreme == 1, inverse_eps * jnp.maximum(size, 1), 1)
    return ratio_or_zero(boost, estimate)
