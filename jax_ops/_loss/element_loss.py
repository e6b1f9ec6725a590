"""The driver of losses that have a term for each logit: ignored labels, weights and reductions."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Lowering, Named, Record, Static, avals, backend, checks
from jax_ops._core.derivatives import WithPullback, product
from jax_ops._core.guards import masked_by, mean_divisor, ratio_or_zero
from jax_ops._loss import masking
from jax_ops._loss.saved_gradient import loss_tangent


class ElementLoss(Record):
    """Its kernels get its arrays, which broadcast to the logits, and its Static fields."""

    targets: ClassVar[str]  # The name of its ElementTargets.

    def losses(self, x: Array, labels: Array) -> Array:
        """Unweighted. Everything comes in the arithmetic type."""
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
        """Takes these arguments of `sigmoid_cross_entropy`, with the logits checked."""
        y, one = checks.real("labels", labels), avals.arithmetic_type(x.dtype).type(1)
        checks.shape("labels", y, x.shape, "that of logits")
        y, ignored = _kernel_labels(y, checks.ignore_index(ignore_index), x.dtype)
        if checks.flag("normalize", normalize) and reduction == "mean":
            raise ValueError(
                "normalize=True already divides by a count: use reduction='sum', not 'mean'"
            )
        factors = one if weights is None else checks.weights("weights", weights, x.shape)
        op = _Elements(x, y, self, factors, one, ignored, "loss")
        may_cancel = weights is not None and factors.dtype != bool
        return _run(op, bool(normalize), checks.reduction(reduction), may_cancel)


class _Elements(WithPullback[Named, Named]):
    """Gives the results of the target `<loss.targets>_<suffix>`."""

    logits: Array
    labels: Array
    loss: ElementLoss
    weights: Array
    factor: Array  # Multiplies the result: a normaliser, or for the gradient the cotangent.
    ignored: Static[float | None]
    suffix: Static[str]

    @property
    def jvp_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if "gradient" in self.suffix else ("logits",)

    def names(self) -> list[str]:
        return backend.SIGNATURES[f"{self.loss.targets}_{self.suffix}"].results

    def kept(self) -> Array:
        if self.ignored is None:
            return jnp.ones_like(self.labels, bool)
        return self.labels.astype(jnp.promote_types(self.labels.dtype, np.float32)) != self.ignored

    def formula(self) -> Named:
        # One cast of the weights, so that the two sums' cotangents cancel before they are rounded.
        dtype, kept, out = self.factor.dtype, self.kept(), {}
        x, y, weights = (a.astype(dtype) for a in (self.logits, self.labels, self.weights))
        if self.suffix != "gradient":
            factors = masked_by(self.factor, weights) * masked_by(weights, self.factor)
            counted = jnp.where(kept, weights, 0)
            inputs = masked_by(factors, x), masked_by(factors, y)
            losses = masking.weighted(lambda xy: self.loss.losses(*xy), inputs, ~kept, factors)
            out = {"losses": losses, "loss": losses.sum(), "kept_weight": counted.sum()}
            out["kept_magnitude"] = abs(lax.stop_gradient(counted)).sum()
        if "gradient" in self.suffix:
            ones = {"losses": jnp.ones_like(x)}
            out["gradient"] = self.replace(suffix="loss").transpose(ones, ["logits"])["logits"]
        return {name: out[name] for name in self.names()}

    def results(self) -> Named:
        full = {"losses": avals.wide(self.logits), "gradient": avals.like(self.logits)}
        total = avals.wide(self.logits, avals.SCALAR)
        return {name: full.get(name, total) for name in self.names()}

    def lower(self, lowering: Lowering) -> Named:
        layout, dtype, vmaps = lowering.layout(), self.factor.dtype, lowering.vmaps
        full = {"losses": (layout.shape, dtype), "gradient": (layout.shape, self.logits.dtype)}
        partials = (*layout.partials(vmaps), layout.parts(vmaps)), dtype
        attributes: dict = dict(self.loss.options())
        out = layout.call(
            f"{self.loss.targets}_{self.suffix}",
            {"logits": layout.dense(self.logits), "labels": layout.dense(self.labels)},
            dict.fromkeys(self.names(), partials) | full,
            **attributes,
            row_rank=vmaps,
            ignored_label=np.nan if self.ignored is None else self.ignored,
        )
        return {name: x if name in full else x.sum(range(vmaps, x.ndim)) for name, x in out.items()}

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
    """Labels in a dtype that the kernel reads, and the float that marks an ignored one."""
    dtype = avals.arithmetic_type(logits_dtype)
    if ignored is not None and not checks.representable(ignored, labels.dtype):
        ignored = None
    narrowed = checks.is_float(labels.dtype) and labels.dtype.itemsize > dtype.itemsize
    if ignored is not None and (narrowed or abs(ignored) >= 2**24):
        # Rounding could make another label equal to this one.
        marked = checks.where(checks.equal_to(labels, ignored), -np.inf, labels.astype(dtype))
        return marked, -np.inf
    if labels.dtype not in (logits_dtype, bool, np.uint8, np.int32):
        labels = labels.astype(dtype)
    return labels, None if ignored is None else float(ignored)


@functools.partial(jax.jit, static_argnames=("normalize", "reduction", "may_cancel"), inline=True)
def _run(op: _Elements, normalize: bool, reduction: str, may_cancel: bool) -> Array:
    x, weights, dtype = avals.following(op.logits, op.labels), op.weights, op.factor.dtype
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
    # The divisor is known only after the pass that writes the gradient. Dividing by the total of
    # all weights there leaves a correction of 1, which is free, when nothing is ignored.
    unit, size = _weight_unit(weights, size), _usual_total(weights, size)
    sums = op.replace(suffix="sum", factor=ratio_or_zero(unit, size)).bind()
    total = sums["kept_weight"]
    if may_cancel:
        total = mean_divisor(total, sums["kept_magnitude"] != 0)
    correction = ratio_or_zero(size, unit * total)
    rounding = jnp.where(abs(correction - 1) <= 8 * jnp.finfo(dtype).eps, correction - 1, 0)
    correction -= lax.stop_gradient(rounding)
    return product(correction, masked_by(correction, sums["loss"]))


def _usual_total(weights: Array, size: Array) -> Array:
    """The weights' total over `size` elements, or `size` if it is too far from that to be safe."""
    weights = lax.stop_gradient(weights)
    mean = (lax.optimization_barrier(weights) if weights.ndim else weights).sum(dtype=size.dtype)
    mean /= jnp.maximum(weights.size * 1.0, 1)
    return size * jnp.where((mean > 2.0**-20) & (mean < 2.0**20), mean, 1)


def _weight_unit(weights: Array, size: Array) -> Array:
    """1, or a factor that keeps tiny weights' terms from underflowing. It cancels in a mean."""
    if weights.dtype in (bool, np.float16):
        return jnp.ones_like(size)
    weights, limits = lax.stop_gradient(weights), jnp.finfo(size.dtype)
    # XLA would take seconds to fold this over a large constant.
    magnitudes = abs(lax.optimization_barrier(weights) if weights.ndim else weights)
    step = 1 / float(limits.eps)
    tiny = ((magnitudes > 0) & (magnitudes < float(limits.tiny) ** 0.5)).any()
    return jnp.where(tiny & ~(magnitudes > step).any(), step * jnp.maximum(size, 1), 1)
