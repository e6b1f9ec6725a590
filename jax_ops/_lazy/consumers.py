"""Helpers for operators whose logits may be lazy.

An operator's linear form, such as `linear_cross_entropy`, takes the projection in place of logits.
"""

import math
import warnings
from typing import Any, NamedTuple, TypeVar

from jax import Array

from jax_ops._core import ArrayLike, avals, checks
from jax_ops._lazy import fusion
from jax_ops._lazy.expression import Expression, Factor
from jax_ops._lazy.logits import LazyLogits, expression_of
from jax_ops._loss.logits import Logits
from jax_ops._loss.scores import checked_softcap
from jax_ops._loss.source import LogitsSource

LogitsLike = ArrayLike | LazyLogits
_Dense = TypeVar("_Dense")
# Materializing more logits than this gives a warning.
_LARGE = 2**26


class Resolved(NamedTuple):
    """A source of logits, and the operator's options combined with the model's own."""

    source: LogitsSource
    softcap: Any
    num_classes: Any
    logits_scale: Array | None = None


def warn_if_large(shape: avals.Shape, cause: str) -> None:
    if isinstance(size := math.prod(shape), int) and size > _LARGE:
        message = f"jax_ops is materializing logits of shape {shape}, because {cause}."
        warnings.warn(message, stacklevel=2)


def materialized(logits: _Dense | LazyLogits, cause: str) -> _Dense | Array:
    """Returns the logits as an array. If they are lazy and large, warns with the given `cause`."""
    if not isinstance(logits, LazyLogits):
        return logits
    warn_if_large(logits.shape, cause)
    return logits.materialize()


def dense_logits(logits: object, operator: str) -> Array:
    """Checks the logits of an operator that has no linear form, and materializes lazy ones."""
    return checks.floating("logits", materialized(logits, f"{operator} has no linear form"))


def checked(name: str, logits: object) -> Array | LazyLogits:
    """Checks the argument `name`, and leaves lazy logits lazy."""
    return logits if isinstance(logits, LazyLogits) else Logits.checked(logits, name).logits


def obstacle(logits: object, softcap: object, has_temperature: bool = True) -> str | None:
    """Returns why lazy logits cannot be fused under the operator's `softcap`, or else None."""
    if not isinstance(logits, LazyLogits):
        return None
    return fusion.obstacle(expression_of(logits), softcap, has_temperature)


def resolved(
    logits: Array | LazyLogits,
    softcap: object,
    num_classes: object,
    *,
    allows_padding: bool,
    has_temperature: bool = True,
    prefix: str = "",
) -> Resolved:
    """Returns a `Projection` for lazy logits that can be fused, and otherwise dense `Logits`.

    With `allows_padding`, the source may have more columns than the logits have classes. With
    `has_temperature`, the operator accepts a `logits_scale`. `prefix` starts the name of the soft
    cap's argument in errors.
    """
    if cause := obstacle(logits, softcap, has_temperature):
        logits = materialized(logits, cause)
    if not isinstance(logits, LazyLogits):
        return Resolved(Logits(logits), softcap, num_classes)

    expression = expression_of(logits)
    if cap := checked_softcap(f"{prefix}softcap", softcap, expression.arithmetic_dtype):
        expression = (
            expression.scaled(Factor.of(1 / cap)).tanh(keeps_masks=True).scaled(Factor.of(cap))
        )
    if allows_padding and _keeps_padding(expression, num_classes):
        num_classes = expression.classes if num_classes is None else num_classes
    else:
        expression = expression.trimmed()
    projection, softcap, inverse_temperature = fusion.fused(expression, has_temperature)
    return Resolved(projection, softcap, num_classes, inverse_temperature)


def _keeps_padding(logits: Expression, num_classes: object) -> bool:
    """Returns whether the padding costs less than a trimmed copy of the kernel would."""
    if num_classes is not None and checks.static_int("num_classes", num_classes) > logits.classes:
        return False  # The operator's error then names the right K.
    return logits.classes != logits.columns and 16 * logits.classes >= 15 * logits.columns
