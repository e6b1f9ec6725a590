"""The classes that one device's columns of logits stand for."""

from collections.abc import Hashable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import Layout, Named, Record, Static, avals

NO_CLASS = np.iinfo(np.int32).max


class Classes(Record):
    first: Array  # This is the class in column 0.
    count: Static[int | None]  # The classes from this one on are padding. None means no padding.

    @staticmethod
    def of(count: int | None, columns: int, axis_name: Hashable | None) -> "Classes":
        """Describes this device's `columns`, where `axis_name` may split the classes."""
        first = np.int32(0) if axis_name is None else lax.axis_index(axis_name) * columns
        return Classes(cast(Array, first), count)

    def ids(self, logits: Array) -> Array:
        """Returns the class of each logit."""
        return self.first + lax.broadcasted_iota(np.int32, logits.shape, logits.ndim - 1)

    def masked(self, logits: Array, fill: float) -> Array:
        """Returns the logits with `fill` in the padding."""
        return (
            logits if self.count is None else jnp.where(self.ids(logits) < self.count, logits, fill)
        )

    def operands(self, layout: Layout) -> Named:
        """Returns the operands of SelectionKernel in cuda/sampling/kernel.h."""
        count = cast(Array, np.int32(self.count or NO_CLASS))
        return {"first_class": per_row(layout, self.first), "classes": count}


def per_row(layout: Layout, x: Array) -> Array:
    """Lays out a PerRow of cuda/sampling/kernel.h, from an array that broadcasts to the rows."""
    if x.size == 1:
        return x.reshape(())
    rows = layout.shape[:-1]
    x = jnp.expand_dims(x, range(layout.vmaps, layout.vmaps + len(rows) - x.ndim))
    return jnp.broadcast_to(x[..., None], (*rows, 1))


def gathered(x: Array, axis_name: Hashable) -> Array:
    """Concatenates the devices' `x` along the last dimension, in the order of their classes."""
    # The invariant form has the right transpose only where shard_map tracks what varies.
    is_tracked = jax.typeof(x).manual_axis_type.varying.issuperset(avals.axes_in(axis_name))
    to = "invarying" if is_tracked else "varying"
    return lax.all_gather(x, axis_name, axis=x.ndim - 1, tiled=True, to=to)
