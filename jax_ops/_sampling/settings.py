"""The options of `sample`, and the weights that they give to the classes."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import Named, Record, Static, avals, checks, records
from jax_ops._loss.scores import Scoring

# These values turn an option off.
_OFF = {"temperature": 1, "scale": 1, "top_k": 0, "top_p": 1, "min_p": 0}


class Settings(Record):
    """Each array broadcasts to the rows. An option that is known to be off is None."""

    temperature: Array | None
    # A model multiplies its scores by this. Unlike a temperature, it applies to a greedy row too.
    scale: Array | None
    top_k: Array | None
    top_p: Array | None
    min_p: Array | None
    softcap: Static[float]  # A value of 0 means no soft cap.
    known_top_k: Static[int | None] = None  # This is top_k, if that is one number in Python.

    @staticmethod
    def checked(
        rows: avals.Aval, classes: int, softcap: float, scale: Array | None, **given: object
    ) -> "Settings":
        """Checks the public arguments `temperature`, `top_k`, `top_p` and `min_p`."""
        arrays: dict[str, Any] = {
            name: None if value is None and name != "temperature" else _checked(name, value, rows)
            for name, value in given.items()
        }
        known_top_k, top_k = None, arrays["top_k"]
        is_known = isinstance(top_k, np.ndarray | np.generic) and top_k.ndim == 0
        if is_known and isinstance(classes, int):
            known_top_k = int(top_k) if 0 < top_k < classes else None
            arrays["top_k"] = known_top_k and top_k
        for name, x in arrays.items():
            arrays[name] = None if x is None or checks.is_known(x, _OFF[name]) else x
        scale = None if scale is None else scale.astype(rows.dtype)
        return Settings(**arrays, scale=scale, softcap=softcap, known_top_k=known_top_k)

    @property
    def truncates(self) -> bool:
        return any(x is not None for x in (self.top_k, self.top_p, self.min_p))

    def untruncated(self) -> "Settings":
        """Turns the limits off. A row with an invalid one gets an invalid temperature instead."""
        temperature = self.temperature
        if self.top_p is not None or self.min_p is not None:
            temperature = jnp.where(self.is_valid(), self._get("temperature"), -1)
        return Settings(temperature, self.scale, None, None, None, self.softcap)

    def is_valid(self) -> Array:
        temperature, scale, top_p, min_p = map(
            self._get, ("temperature", "scale", "top_p", "min_p")
        )
        conditions = [temperature >= 0, jnp.isfinite(temperature), scale > 0]
        conditions += [(x >= 0) & (x <= 1) for x in (top_p, min_p)]
        return jnp.stack(jnp.broadcast_arrays(*conditions)).all(0)

    def is_greedy(self) -> Array:
        temperature = self._get("temperature")
        return temperature < jnp.finfo(temperature.dtype).tiny

    def gaps(self, scores: Array, row_max: Array) -> Array:
        """Returns `(row_max - scores) / temperature`. The scores end in the classes."""
        limits = jnp.finfo(scores.dtype)
        temperature = jnp.where(self.is_greedy(), 1, self._get("temperature"))
        inverse = (self._get("scale") / temperature).astype(scores.dtype)
        inverse = jnp.broadcast_to(inverse.clip(limits.tiny, 1 / limits.tiny), row_max.shape)
        return (jnp.maximum(row_max, limits.min)[..., None] - scores) * inverse[..., None]

    def scores(self, logits: Array) -> Array:
        return Scoring(self.softcap).scores(logits.astype(avals.arithmetic_type(logits.dtype)))[0]

    def for_rows(self, shape: Sequence[int]) -> "Settings":
        """Broadcasts every array that is not a scalar to the rows."""
        return jax.tree.map(lambda x: jnp.broadcast_to(x, shape) if x.ndim else x, self)

    def operands(self) -> Named:
        """Returns the kernel's operands, which include the options that are off."""
        off = {name: np.float32(value) for name, value in _OFF.items()} | {"top_k": np.int32(0)}
        return cast(Named, off | records.named_leaves(self))

    def _get(self, name: str) -> Array:
        """Returns an option that is a float. One that is off has a weak type."""
        return jnp.asarray(float(_OFF[name])) if (x := getattr(self, name)) is None else x


def _checked(name: str, value: object, rows: avals.Aval) -> Array:
    """Checks one option. The values of a JAX array are left to the kernel."""
    x = checks.broadcasting(name, value, rows.shape)
    x = x.reshape(()) if x.size == 1 else x
    if name == "top_k":
        return checks.saturated(checks.integers(name, x))
    if x.dtype == bool:
        raise TypeError(f"{name} must be a number, got a boolean")
    if not isinstance(x, jax.Array):
        limit = float(np.finfo(rows.dtype).max) if name == "temperature" else 1
        as_float64 = x.astype(float)
        if (invalid := x[~((as_float64 >= 0) & (as_float64 <= limit))]).size:
            expected = "finite and at least 0" if name == "temperature" else "in [0, 1]"
            raise ValueError(f"{name} must be {expected}, got {invalid[0]}")
    return x.astype(rows.dtype)
