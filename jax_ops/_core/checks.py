"""Argument checks. Every error names the argument, what was expected and what was given.

A check that takes a `value` returns it converted, and a check that takes an array `x` only raises.
"""

import math
import numbers
import reprlib
from collections.abc import Hashable, Sequence
from typing import Protocol, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_ops._core import avals
from jax_ops._core.guards import nan_unless

ArrayLike = jax.typing.ArrayLike | Sequence[object]
# Values is a JAX array or a NumPy array. A NumPy array stays on the host, where its values can be
# checked and where JAX has not narrowed them to 32 bits.
Values: TypeAlias = Array

FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
_FLOAT_NAMES = "float16, bfloat16, float32 or float64"
_MAX_LENGTH = 2**31 - 2**20  # This is kMaxRangeLength in work.h.


class Shaped(Protocol):
    """An array, or lazy logits."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...


def is_integer(dtype: np.dtype) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iu"


def is_float(dtype: np.dtype) -> bool:
    return isinstance(dtype, np.dtype) and dtype in FLOATS


def _complete_reductions_if_jax(x: Values) -> Values:
    return avals.complete_reductions(x) if isinstance(x, jax.Array) else x


def array(name: str, value: object) -> Values:
    """Converts `value` to a JAX array if it is or contains one, and otherwise to a NumPy array."""
    if isinstance(value, jax.Array):
        return avals.complete_reductions(value)
    try:
        try:
            x = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            return jnp.asarray(jax.tree.map(_complete_reductions_if_jax, value))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}") from error
    if x.dtype.kind == "O" and hasattr(value, "__jax_array__"):
        return avals.complete_reductions(jnp.asarray(value))
    if x.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers, got {reprlib.repr(value)}")
    return cast(Values, x)


def real(name: str, value: object) -> Values:
    """Accepts an array of booleans, integers or floats."""
    x = array(name, value)
    if not (is_float(x.dtype) or is_integer(x.dtype) or x.dtype == bool):
        raise TypeError(f"{name} must be boolean, integer, {_FLOAT_NAMES}, got dtype {x.dtype}")
    return x


def on_device(x: Values) -> Array:
    # jnp.asarray would copy a tracer under eager grad.
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def floating(name: str, value: object) -> Array:
    """Accepts an array of floats, and converts Python integers and lists of them to floats."""
    x = real(name, value)
    if isinstance(value, int | list | tuple) and is_integer(x.dtype):
        x = x.astype(float)
    if not is_float(x.dtype):
        raise TypeError(f"{name} must be {_FLOAT_NAMES}, got dtype {x.dtype}")
    return on_device(x)


def integers(name: str, value: object) -> Values:
    """Accepts an array of integers, or an empty list."""
    x = real(name, value)
    if isinstance(value, list | tuple) and x.size == 0:
        x = x.astype(int)
    if not is_integer(x.dtype):
        raise TypeError(f"{name} must have an integer dtype, got {x.dtype}")
    return x


def saturated(x: Values, dtype: type[np.integer] = np.int32) -> Values:
    """Casts integers to `dtype`. Values that do not fit are clamped instead of wrapping."""
    old, new = np.iinfo(x.dtype), np.iinfo(dtype)
    if old.min < new.min or old.max > new.max:
        x = x.clip(x.dtype.type(max(old.min, new.min)), x.dtype.type(min(old.max, new.max)))
    return x.astype(dtype)


def where(condition: Values, if_true: Values | float, if_false: Values | float) -> Values:
    """Calls NumPy's `where` for a NumPy condition, and JAX's for a JAX condition."""
    return (jnp if isinstance(condition, jax.Array) else np).where(condition, if_true, if_false)


def representable(value: int, dtype: np.dtype) -> bool:
    """Returns whether `dtype` can hold `value` exactly."""
    if dtype.kind == "b":
        return value in (0, 1)
    if is_integer(dtype):
        return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    with np.errstate(over="ignore"):
        return float(np.float64(value).astype(dtype)) == value


def equal_to(x: Values, value: int | None) -> Values:
    """Returns `x == value` exactly: a value that the dtype of `x` cannot hold equals nothing."""
    if value is None or not representable(value, x.dtype):
        return (jnp if isinstance(x, jax.Array) else np).zeros_like(x, bool)
    return x == x.dtype.type(value)


def scalar(name: str, value: object) -> Values:
    x = real(name, value)
    if x.ndim != 0:
        raise ValueError(f"{name} must be a scalar, got shape {x.shape}")
    return x


def fraction(name: str, value: object, dtype: DTypeLike) -> Values:
    """Accepts a scalar in [0, 1]. A JAX array cannot be checked, and becomes NaN if outside."""
    x = scalar(name, value)
    if isinstance(x, jax.Array):
        return x.astype(dtype) + nan_unless((x >= 0) & (x <= 1), 0, dtype)
    if not 0 <= x <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {value}")
    return x.astype(dtype)


def not_negative(name: str, value: object, dtype: DTypeLike) -> Values:
    """Accepts a finite scalar of at least 0. An invalid JAX array becomes NaN."""
    x = scalar(name, value)
    if isinstance(x, jax.Array):
        return x.astype(dtype) + nan_unless((x >= 0) & jnp.isfinite(x), 0, dtype)
    static_float(name, x.item())
    return x.astype(dtype)


def reciprocal(name: str, value: object, dtype: DTypeLike, target: Sequence[int] = ()) -> Values:
    """Accepts positive numbers that broadcast to `target`, and returns their reciprocals.

    A single number gives a scalar. Both a number and its reciprocal must be finite, and in a JAX
    array any other number gives NaN.
    """
    x, tiny = broadcasting(name, value, target), float(np.finfo(dtype).tiny)
    x = x.reshape(()) if x.size == 1 else x
    if x.dtype == bool:
        raise TypeError(f"{name} must be a number, got a boolean")
    if isinstance(x, jax.Array):
        x = x.astype(dtype)
        is_valid = (x >= tiny) & (x <= 1 / tiny)
        return 1 / jnp.where(is_valid, x, 1) + nan_unless(is_valid, 0, dtype)
    as_float64 = x.astype(float)
    if (invalid := x[~((as_float64 >= tiny) & (as_float64 <= 1 / tiny))]).size:
        raise ValueError(f"{name} must be in [{tiny:.1e}, {1 / tiny:.1e}], got {invalid[0]}")
    return 1 / x.astype(dtype)


def float_type(name: str, value: object) -> np.dtype:
    """Accepts a dtype in FLOATS. As in JAX, float64 becomes float32 without `jax_enable_x64`."""
    try:
        dtype = np.dtype(value)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        dtype = None
    if not is_float(dtype):
        raise TypeError(f"{name} must be None, {_FLOAT_NAMES}, got {reprlib.repr(value)}")
    return jax.dtypes.canonicalize_dtype(dtype)


def is_known(x: Values, value: float) -> bool:
    """Returns whether `x` is known, while tracing, to equal `value` everywhere."""
    return not isinstance(x, jax.Array) and bool((x == value).all())


def static_float(name: str, value: object, *, positive: bool = False) -> float:
    """Accepts a finite Python number that is at least 0, or with `positive` greater than 0."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not math.isfinite(value) or value < 0 or (positive and value == 0):
        expected = "positive" if positive else "at least 0"
        raise ValueError(f"{name} must be finite and {expected}, got {value}")
    return float(value)


def static_int(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python integer, got {type(value).__name__}")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be a Python bool, got {type(value).__name__}")
    return bool(value)


def one_of(name: str, value: object, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def reduction(value: object) -> str:
    return one_of("reduction", value, ("none", "sum", "mean"))


def ignore_index(value: object) -> int | None:
    return None if value is None else static_int("ignore_index", value)


def axis_size(axis_name: Hashable | None) -> int:
    """Returns the number of shards along the argument `axis_name`, which is 1 for None."""
    try:
        return 1 if axis_name is None else jax.lax.axis_size(axis_name)
    except (NameError, TypeError) as error:
        raise ValueError(f"axis_name must be an axis of shard_map, got {axis_name!r}") from error


def shape(name: str, x: Shaped, expected: Sequence[int], why: str) -> None:
    if x.shape != tuple(expected):
        raise ValueError(f"{name} must have shape {tuple(expected)}, {why}, got {x.shape}")


def rank(name: str, x: Shaped, min_rank: int, max_rank: int | None, layout: str) -> None:
    if x.ndim < min_rank or (max_rank is not None and x.ndim > max_rank):
        raise ValueError(f"{name} must have shape {layout}, got {x.shape}")


def int32_indexable(name: str, x: Shaped, dim: int, what: str) -> None:
    """Checks the size of a dimension that the kernels index with 32 bits."""
    if isinstance(x.shape[dim], int) and x.shape[dim] > _MAX_LENGTH:
        raise ValueError(f"{name} must have at most {_MAX_LENGTH} {what}, got shape {x.shape}")


def _weights_on_device(x: Values) -> Array:
    # JAX would wrap 64-bit integers on their way to the device.
    return on_device(x if isinstance(x, jax.Array) or not is_integer(x.dtype) else x.astype(float))


def broadcasting(name: str, value: object, target: Sequence[int]) -> Values:
    """Accepts a real array that broadcasts to `target`, and leaves a NumPy array on the host."""
    x = real(name, value)
    sizes = zip(x.shape[::-1], target[::-1], strict=False)
    if x.ndim > len(target) or any(
        size != 1 and size != target_size for size, target_size in sizes
    ):
        raise ValueError(f"{name} must broadcast to shape {tuple(target)}, got {x.shape}")
    return x


def weights(name: str, value: object, target: Sequence[int]) -> Array:
    """Accepts an array of any real dtype that broadcasts to `target`."""
    return _weights_on_device(broadcasting(name, value, target))


def mask(name: str, value: object, target: Sequence[int]) -> Array:
    """Accepts booleans that broadcast to `target`."""
    x = weights(name, value, target)
    if x.dtype != bool:
        got = real(name, value).dtype
        raise TypeError(f"{name} must be boolean, got dtype {got}. Pass `{name} != 0`")
    return x


def per_class(name: str, value: object, classes: int) -> Array:
    """Accepts a `[K]` or `[1, K]` array, and returns it as `[K]`."""
    x = real(name, value)
    if x.shape not in ((classes,), (1, classes)):
        raise ValueError(f"{name} must have shape ({classes},) or (1, {classes}), got {x.shape}")
    return _weights_on_device(x[0] if x.ndim == 2 else x)
