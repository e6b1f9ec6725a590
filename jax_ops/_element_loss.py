"""The driver of elementwise losses, such as sigmoid_cross_entropy, which have one term per logit.

It applies ignored labels, weights and reductions. These losses have no rows and no statistics, so
they share only two derivative helpers with the row losses in `_loss/`.
"""

import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Lowering, Named, Record, Static, avals, backend, checks
from jax_ops._core.derivatives import WithPullback, times_zero_safe_grad
from jax_ops._core.guards import masked_by, mean_divisor, ratio_or_zero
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
        # Weights of both signs may sum to 0, which leaves a mean undefined.
        may_cancel = weights is not None and weight.dtype != bool
        return _run(op, bool(normalize), checks.reduction(reduction), may_cancel)


class _Elements(WithPullback[Named, Named]):
    """Computes the results of the target `<loss.targets>_<suffix>`.

    The suffix "loss" gives every element's loss, and "gradient" gives the logits' gradient. "sum"
    gives three sums: of the losses, of the weights that are not ignored, and of those weights'
    absolute values. "sum_and_gradient" gives the sums and the gradient in one pass.
    """

    logits: Array
    labels: Array
    loss: ElementLoss
    weights: Array
    # This multiplies the losses. It is a normalizer, and for "gradient" it includes the cotangent.
    factor: Array
    ignored_label: Static[float | None]
    suffix: Static[str]

    @property
    def jvp_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if "gradient" in self.suffix else ("logits",)

    def result_names(self) -> list[str]:
        return backend.SIGNATURES[f"{self.loss.targets}_{self.suffix}"].results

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
            out = {"losses": losses, "loss": losses.sum(), "kept_weight": kept_weights.sum()}
            out["kept_magnitude"] = abs(lax.stop_gradient(kept_weights)).sum()
        if "gradient" in self.suffix:
            ones = {"losses": jnp.ones_like(x)}
            out["gradient"] = self.replace(suffix="loss").transpose(ones, ["logits"])["logits"]
        return {name: out[name] for name in self.result_names()}

    def results(self) -> Named:
        per_element = {
            "losses": avals.arithmetic_like(self.logits),
            "gradient": avals.like(self.logits),
        }
        total = avals.arithmetic_like(self.logits, avals.SCALAR)
        return {name: per_element.get(name, total) for name in self.result_names()}

    def lower(self, lowering: Lowering) -> Named:
        layout, dtype, vmaps = lowering.layout(), self.factor.dtype, lowering.vmaps
        per_element = {
            "losses": (layout.shape, dtype),
            "gradient": (layout.shape, self.logits.dtype),
        }
        partials = (*layout.partials(vmaps), layout.segments(vmaps)), dtype
        out = layout.call(
            f"{self.loss.targets}_{self.suffix}",
            {"logits": layout.dense(self.logits), "labels": layout.dense(self.labels)},
            dict.fromkeys(self.result_names(), partials) | per_element,
            **dict(self.loss.options()),
            row_rank=vmaps,
            ignored_label=np.nan if self.ignored_label is None else self.ignored_label,
        )
        return {
            name: x if name in per_element else x.sum(range(vmaps, x.ndim))
            for name, x in out.items()
        }

    def jvp(self, tangents: Named) -> tuple[Named, Named]:
        # A float16 gradient would underflow before a loss scale could reach it.
        if self.suffix == "loss" or self.logits.dtype == np.float16:
            return super().jvp(tangents)
        out = self.replace(suffix="sum_and_gradient").bind()
        return out, {"loss": loss_tangent(out["loss"], {"logits": out.pop("gradient")}, tangents)}

    def pullback(self, saved: Named, cotangents: Named, wrt: Sequence[str]) -> Named:
        cotangent = cotangents.get("losses", cotangents.get("loss"))
        if cotangent is None:
            return {"logits": jnp.zeros_like(self.logits)}
        op = self.replace(suffix="gradient", factor=self.factor * cotangent)
        return {"logits": op.bind()["gradient"]}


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


@functools.partial(jax.jit, static_argnames=("normalize", "reduction", "may_cancel"), inline=True)
def _run(op: _Elements, normalize: bool, reduction: str, may_cancel: bool) -> Array:
    x, weights, dtype = avals.adopt_sharding(op.logits, op.labels), op.weights, op.factor.dtype
    if weights.dtype not in (x.dtype, bool):
        weights = weights.astype(dtype)
    size, factor = jnp.asarray(x.size * 1.0, dtype), jnp.ones((), dtype)
    if normalize:
        count_type = np.uint32 if isinstance(x.size, int) and x.size < 2**32 else dtype
        factor = ratio_or_zero(factor, op.kept().sum(dtype=count_type).astype(dtype))
    loss = jax.tree.map(lambda y: y.astype(dtype), op.loss)
    op = op.replace(logits=x, loss=loss, weights=weights, factor=factor)
    if reduction == "none":
        return op.bind()["losses"]
    if reduction == "sum":
        return op.replace(suffix="sum").bind()["loss"]
    # A mean's divisor is known only after the pass that writes the gradient. So that pass divides
    # by an estimate, and a correction follows. If nothing is ignored the correction is 1, and the
    # saved gradient needs no rescaling.
    boost, estimate = _tiny_weight_boost(weights, size), _estimated_divisor(weights, size)
    sums = op.replace(suffix="sum", factor=ratio_or_zero(boost, estimate)).bind()
    divisor = sums["kept_weight"]
    if may_cancel:
        divisor = mean_divisor(divisor, sums["kept_magnitude"] != 0)
    correction = ratio_or_zero(estimate, boost * divisor)
    # A correction that differs from 1 only by rounding becomes exactly 1.
    rounding = jnp.where(abs(correction - 1) <= 8 * jnp.finfo(dtype).eps, correction - 1, 0)
    correction -= lax.stop_gradient(rounding)
    return times_zero_safe_grad(correction, masked_by(correction, sums["loss"]))


def _estimated_divisor(weights: Array, size: Array) -> Array:
    """Returns the weights' sum over all `size` elements, or `size` if their mean is extreme."""
    weights = lax.stop_gradient(weights)
    mean = (lax.optimization_barrier(weights) if weights.ndim else weights).sum(dtype=size.dtype)
    mean /= jnp.maximum(weights.size * 1.0, 1)
    return size * jnp.where((mean > 2.0**-20) & (mean < 2.0**20), mean, 1)


def _tiny_weight_boost(weights: Array, size: Array) -> Array:
    """Returns a factor that keeps tiny weights' terms from underflowing, or else 1.

    The factor cancels in a mean.
    """
    if weights.dtype in (bool, np.float16):
        return jnp.ones_like(size)
    weights, limits = lax.stop_gradient(weights), jnp.finfo(size.dtype)
    # Without the barrier, XLA would take seconds to constant-fold this over large constant weights.
    magnitudes = abs(lax.optimization_barrier(weights) if weights.ndim else weights)
    inverse_eps = 1 / float(limits.eps)
    has_tiny = ((magnitudes > 0) & (magnitudes < float(limits.tiny) ** 0.5)).any()
    return jnp.where(
        has_tiny & ~(magnitudes > inverse_eps).any(), inverse_eps * jnp.maximum(size, 1), 1
    )
