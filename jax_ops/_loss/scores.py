"""How logits become the scores that a row loss sees:

    score = softcap * tanh(logit / softcap), or the logit itself without a soft cap
    score = -inf in the padding columns, and wherever the logit is -inf

The scores are not divided by the temperature. A loss subtracts a row's maximum first and divides
afterwards, so that large logits neither overflow nor lose their differences to rounding.
"""

from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, Record, Static, avals, checks, guards


class Scoring(Record):
    """The soft cap, the temperature and the padding of one call."""

    softcap: Static[float] = 0.0  # A value of 0 means no soft cap.
    # This is a scalar or has one value per row, though in a Driver it need only broadcast to the
    # rows. It is NaN where the temperature is invalid.
    inverse_temperature: Array | None = None
    classes: Static[int | None] = None  # The columns from this class index on are padding.
    # In a shard that may hold padding, this is the class index of column 0.
    first_class: Array | None = None
    teacher_softcap: Static[float] = 0.0

    @staticmethod
    def checked(
        softcap: object, temperature: object, num_classes: object, rows: avals.Aval, columns: int
    ) -> "Scoring":
        """Checks the public arguments of these names.

        `rows` has the arithmetic type, and `columns` counts the columns of all shards together.
        """
        cap = checked_softcap("softcap", softcap, rows.dtype)
        inverse = checks.reciprocal("temperature", temperature, rows.dtype, rows.shape)
        classes = None if num_classes is None else checks.static_int("num_classes", num_classes)
        if classes is not None and not 1 <= classes <= columns:
            raise ValueError(f"num_classes must be from 1 to K, which is {columns}, got {classes}")
        return Scoring(
            cap,
            None if checks.is_known(inverse, 1) else inverse,
            None if classes == columns else classes,
        )

    def on_shard(self, axes: Hashable, columns: int) -> "Scoring":
        """Returns the scoring of this device's `columns`, when mesh `axes` shard the classes."""
        if self.classes is None:
            return self
        offset = lax.axis_index(axes) * columns
        return self.replace(
            first_class=offset if self.first_class is None else self.first_class + offset
        )

    def padded_from(self, columns: int) -> "Scoring":
        """Returns the scoring of these logits once padding is appended after their `columns`."""
        if self.classes is None or self.first_class is None:
            return self.replace(classes=min(self.classes or columns, columns))
        return self.replace(first_class=jnp.maximum(self.first_class, self.classes - columns))

    def local_class_count(self) -> Array:
        """Returns the column where the padding starts, which may be negative or past the end."""
        count: Array = np.int32(self.classes or np.iinfo(np.int32).max)  # type: ignore[assignment]
        return count if self.first_class is None else count - self.first_class

    def is_class(self, columns: int) -> Array:
        """Returns the mask of the columns that are not padding."""
        return jnp.arange(columns, dtype=np.int32) < self.local_class_count()

    def mask_padding(self, x: Array, fill: float = 0, axis: int = -1) -> Array:
        """Returns `x` with `fill` in the padding of its class `axis`, which counts from the end."""
        if self.classes is None:
            return x
        is_class = jnp.expand_dims(self.is_class(x.shape[axis]), range(axis + 1, 0))
        return jnp.where(is_class, x, fill)

    def operands(self, dtype: np.dtype) -> Named:
        """Returns the optional operands that every RowTarget takes, or none if neither is used."""
        if self.inverse_temperature is None and self.classes is None:
            return {}
        inverse = dtype.type(1) if self.inverse_temperature is None else self.inverse_temperature
        return {"inverse_temperature": inverse, "classes": self.local_class_count()}

    def has_valid_temperature(self) -> Array:
        inverse = self.inverse_temperature
        return jnp.ones((), bool) if inverse is None else ~jnp.isnan(inverse)

    def over_temperature(self, x: Array) -> Array:
        """Returns `x / temperature`, where `x` starts with the rows' dimensions.

        An invalid temperature counts as 1 here, because its row's statistics are NaN already.
        """
        if (inverse := self.inverse_temperature) is None:
            return x
        return guards.times_finite_grad(
            avals.expand_trailing(jnp.where(self.has_valid_temperature(), inverse, 1), x), x
        )

    def scores(self, logits: Array) -> tuple[Array, Array | int]:
        """Returns the scores and the soft cap's derivative. A logit of -inf causes no NaN."""
        x = self.mask_padding(logits, -np.inf)
        if not self.softcap:
            return x, 1
        tanh = jnp.tanh(x / self.softcap)
        capped = jnp.where(guards.is_minus_infinity(x), lax.stop_gradient(x), self.softcap * tanh)
        return capped, 1 - tanh**2


def checked_softcap(name: str, value: object, dtype: np.dtype) -> float:
    """Returns the soft cap, or 0 for None. The soft cap and its reciprocal must fit `dtype`."""
    if value is None:
        return 0.0
    cap = checks.static_float(name, value, positive=True)
    checks.reciprocal(name, cap, dtype)
    return cap
