"""LazyLogits: the public type around an Expression."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_ops._core import ArrayLike, avals, checks, standard_promotion
from jax_ops._lazy.expression import Expression, Factor, Term
from jax_ops._linear.projection import Projection


@jax.tree_util.register_pytree_node_class
class LazyLogits:
    """The logits `hidden @ kernel + bias`, not yet computed. `lazy_logits` makes them from a model.

    The softmax losses take a `LazyLogits` in place of an array, and then run as their `linear_`
    forms do. `sample` and `top_k` take one too. A `LazyLogits` is a pytree. Indexing or reshaping
    its rows, taking its leading classes, `astype`, and `*` or `/` by a scalar give another one. For
    anything else, call `materialize`.

    Args:
      hidden: `[..., H]` floats.
      kernel: `[H, K]` floats.
      The other arguments are those of `linear_cross_entropy`.

    >>> logits = jax_ops.LazyLogits(jnp.ones((2, 6, 8)), jnp.zeros((8, 4)))
    >>> print(logits[:, :-1] / 0.7)
    LazyLogits(shape=(2, 5, 4), dtype=float32)
    >>> print(jax_ops.log_probs(logits[:, 0], [0, 3]).round(3))
    [-1.386 -1.386]
    """

    _expression: Expression
    # These are the original shapes, which show whether a transform has split a kernel.
    _kernel_shapes: tuple[avals.Shape, ...]

    @standard_promotion
    def __init__(
        self,
        hidden: ArrayLike,
        kernel: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        transpose_kernel: bool = False,
        compute_dtype: DTypeLike | None = None,
        logits_dtype: DTypeLike | None = None,
        chunk_size: int | None = None,
        vocabulary_axes: str | Sequence[str] | None = None,
    ) -> None:
        head = Projection.checked(
            hidden,
            kernel,
            bias,
            chunk_size,
            transpose_kernel=transpose_kernel,
            compute_dtype=compute_dtype,
            logits_dtype=logits_dtype,
            vocabulary_axes=vocabulary_axes,
        )
        dtype, classes = head.logits_type()
        term = Term(
            head.hidden,
            head.matrix,
            Factor(),
            head.transposed,
            head.compute_dtype,
            dtype,
            head.precision,
        )
        self._expression = Expression(
            (term,),
            classes,
            dtype,
            head.bias,
            logits_dtype=None if logits_dtype is None else dtype,
            chunk_size=head.chunk_size,
            vocabulary_axes=head.vocabulary_axes,
        )
        self._kernel_shapes = _kernel_shapes(self._expression)

    def tree_flatten(self) -> tuple[tuple[Expression], tuple[avals.Shape, ...]]:
        return (self._expression,), self._kernel_shapes

    @classmethod
    def tree_unflatten(
        cls, kernel_shapes: tuple[avals.Shape, ...], children: Sequence[Expression]
    ) -> Self:
        logits = object.__new__(cls)
        (logits._expression,), logits._kernel_shapes = children, kernel_shapes
        return logits

    @property
    def shape(self) -> tuple[int, ...]:
        return self._expression.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the array that the model would return."""
        return self._expression.dtype

    @standard_promotion
    def materialize(self) -> Array:
        """Computes the logits as an array."""
        return expression_of(self).evaluated()

    def astype(self, dtype: DTypeLike) -> "LazyLogits":
        """Sets the dtype that `materialize` returns. The losses never round logits to 16 bits."""
        if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a float for LazyLogits, got {dtype}. {_ADVICE}")
        return wrapped(expression_of(self).replace(dtype=checks.float_type("dtype", dtype)))

    @standard_promotion
    def reshape(self, *shape: Any) -> "LazyLogits":
        """Reshapes the rows. The last size must stay the number of classes."""
        dense = jax.ShapeDtypeStruct(self.shape, self.dtype)
        new = jax.eval_shape(lambda x: x.reshape(*shape), dense).shape
        if new[-1:] != self.shape[-1:]:
            raise ValueError(
                f"shape must end in the logits' {self.shape[-1]} classes, got {new}. {_ADVICE}"
            )
        rows = self._with_shared_kernel()
        return wrapped(rows.map_hidden(lambda x: x.reshape(*new[:-1], x.shape[-1])))

    @standard_promotion
    def __getitem__(self, index: Any) -> "LazyLogits":
        entries = index if isinstance(index, tuple) else (index,)
        logits, last = self._with_shared_kernel(), entries[-1] if entries else ...
        has_inner_ellipsis = any(entry is ... for entry in entries[:-1])
        if has_inner_ellipsis or sum(map(_indexed_dimensions, entries)) >= self.ndim:
            # The last entry indexes the classes.
            kept = range(self.shape[-1])[last] if isinstance(last, slice) else range(0)
            if not kept or kept != range(len(kept)):
                raise IndexError(
                    f"Only a slice of the leading classes can index LazyLogits there, got {last!r} "
                    f"in {index!r}. {_ADVICE}"
                )
            logits, entries = logits.replace(classes=len(kept)), (*entries[:-1], slice(None))
        return wrapped(logits.map_hidden(lambda hidden: hidden[entries]))

    def __mul__(self, factor: ArrayLike) -> "LazyLogits":
        return self._scaled(factor, divides=False)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "LazyLogits":
        return self._scaled(divisor, divides=True)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["LazyLogits"]:
        # Python's fallback would never stop, because JAX clamps an index that is out of bounds.
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        if not hasattr(self._expression.terms[0].hidden, "shape"):
            return f"LazyLogits({self._expression})"  # `jax.tree.map` has replaced the arrays.
        return f"LazyLogits(shape={self.shape}, dtype={self.dtype})"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"LazyLogits is not an array, and only jax_ops' operators take it. {_ADVICE}"
        )

    __array_ufunc__ = None  # A NumPy scalar times LazyLogits then calls `__rmul__`.

    @standard_promotion
    def _scaled(self, value: Any, divides: bool) -> "LazyLogits":
        x = checks.real("The factor of LazyLogits", value)
        if math.prod(x.shape) != 1 or x.ndim > self.ndim:
            raise ValueError(
                f"The factor of LazyLogits must be a scalar, got shape {x.shape}. A loss's "
                "temperature may have a value for each row"
            )
        dtype = np.dtype(jnp.result_type(self.dtype, value if np.isscalar(value) else x))
        factor = Factor.of(x if isinstance(x, Array) else x.item())
        factor = factor.reciprocal() if divides else factor
        logits = expression_of(self).replace(dtype=dtype)
        if logits.is_stacked:
            return wrapped(jax.vmap(lambda instance: instance.scaled(factor))(logits))
        return wrapped(logits.scaled(factor))

    def _with_shared_kernel(self) -> Expression:
        if (logits := expression_of(self)).is_stacked:
            raise ValueError(
                "The rows of this LazyLogits cannot be rearranged, because a vmap or a scan "
                "stacked its kernel. Use it inside that transform, or call lazy_logits on the vmap"
            )
        return logits


_ADVICE = "Call materialize() to get the array"


def wrapped(expression: Expression) -> LazyLogits:
    return LazyLogits.tree_unflatten(_kernel_shapes(expression), [expression])


def expression_of(logits: LazyLogits) -> Expression:
    """Returns the logits' expression, after checking that no transform has split its kernels."""
    if _kernel_shapes(logits._expression) != logits._kernel_shapes:
        raise ValueError(
            "A vmap, scan, shard_map or tree map has split the kernel of this LazyLogits as if it "
            "were rows. Call lazy_logits inside that transform, or index the LazyLogits itself"
        )
    return logits._expression


def _kernel_shapes(expression: Expression) -> tuple[avals.Shape, ...]:
    return tuple(term.kernel.shape[-2:] for term in expression.terms)


def _indexed_dimensions(entry: Any) -> int:
    """Returns the number of dimensions that one entry of an index consumes."""
    if entry is None or entry is ...:
        return 0
    is_mask = not isinstance(entry, slice) and checks.array("index", entry).dtype == bool
    return np.ndim(entry) if is_mask else 1
