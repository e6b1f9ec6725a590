"""How logits become the scores that a row loss sees: the cap and the padding.

The temperature is not in the scores. A loss subtracts a row's maximum first and divides second, so
that large logits neither overflow nor lose their differences to rounding.
"""

from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Named, Record, Static, avals, checks, guards


class Scoring(Record):
    softcap: Static[float] = 0.0  # 0 for none.
    # A scalar or one for each row, and NaN if bad. In a Driver it need only broadcast to the rows.
    inverse_temperature: Array | None = None
    classes: Static[int | None] = None  # The classes from this one on are padding.
    first: Array | None = None  # The class of column 0, in a shard that may have padding.
    teacher_softcap: Static[float] = 0.0

    @staticmethod
    def checked(
        softcap: object, temperature: object, num_classes: object, rows: avals.Aval, columns: int
    ) -> "Scoring":
        """`rows` has the arithmetic type, and `columns` counts those of all shards."""
        cap = checked_cap("softcap", softcap, rows.dtype)
        given = checks.reciprocal("temperature", temperature, rows.dtype, rows.shape)
        classes = None if num_classes is None else checks.static_int("num_classes", num_classes)
        if classes is not None and not 1 <= classes <= columns:
            raise ValueError(f"num_classes must be from 1 to K, which is {columns}, got {classes}")
        inverse = None if checks.is_known(given, 1) else given
        return Scoring(cap, inverse, None if classes == columns else classes)

    def of_teacher(self) -> "Scoring":
        return self.replace(softcap=self.teacher_softcap)

    def on_shard(self, axes: Hashable, columns: int) -> "Scoring":
        """For this device's `columns` of classes that the mesh `axes` split."""
        if self.classes is None:
            return self
        first = lax.axis_index(axes) * columns
        return self.replace(first=first if self.first is None else self.first + first)

    def padded_from(self, columns: int) -> "Scoring":
        """For logits that get padding after their `columns`."""
        if self.classes is None or self.first is None:
            return self.replace(classes=min(self.classes or columns, columns))
        return self.replace(first=jnp.maximum(self.first, self.classes - columns))

    def local_class_count(self) -> Array:
        """How many columns come before the padding. It may be more than there are, or negative."""
        count: Array = np.int32(self.classes or np.iinfo(np.int32).max)  # type: ignore[assignment]
        return count if self.first is None else count - self.first

    def is_class(self, columns: int) -> Array:
        return jnp.arange(columns, dtype=np.int32) < self.local_class_count()

    def mask_padding(self, x: Array, fill: float = 0, axis: int = -1) -> Array:
        """`x` with `fill` for the padding along its class `axis`."""
        if self.classes is None:
            return x
        is_class = jnp.expand_dims(self.is_class(x.shape[axis]), range(axis + 1, 0))
        return jnp.where(is_class, x, fill)

    def operands(self, dtype: np.dtype) -> Named:
        """Those of a RowTarget."""
        if self.inverse_temperature is None and self.classes is None:
            return {}
        inverse = dtype.type(1) if self.inverse_temperature is None else self.inverse_temperature
        return {"inverse_temperature": inverse, "classes": self.local_class_count()}

    def has_temperature(self) -> Array:
        """False for the rows whose temperature is bad."""
        inverse = self.inverse_temperature
        return jnp.ones((), bool) if inverse is None else ~jnp.isnan(inverse)

    def over_temperature(self, x: Array) -> Array:
        """`x / temperature`, where `x` starts with the rows' dimensions.

        A bad temperature counts as 1 here, because its row's statistics are NaN already.
        """
        if (inverse := self.inverse_temperature) is None:
            return x
        return guards.times(avals.spread(jnp.where(self.has_temperature(), inverse, 1), x), x)

    def scores(self, logits: Array) -> tuple[Array, Array | int]:
        """The scores, and the cap's slope. A logit of -inf makes no derivative NaN."""
        x = self.mask_padding(logits, -np.inf)
        slope: Array | int = 1
        if self.softcap:
            tanh = jnp.tanh(x / self.softcap)
            x = jnp.where(guards.is_minus_infinity(x), lax.stop_gradient(x), self.softcap * tanh)
            slope = 1 - tanh**2
        return x, slope


def checked_cap(name: str, value: object, dtype: np.dtype) -> float:
    if value is None:
        return 0.0
    cap = checks.static_float(name, value, positive=True)
    checks.reciprocal(name, cap, dtype)
    return cap
