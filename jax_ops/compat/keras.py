"""Makes a Keras model's `fit` and `evaluate` compute its logits inside jax_ops' linear loss.

Keras's own step still runs, with two substitutions while it is traced. The model's forward pass
also computes the loss, and the compiled loss returns that value. In place of the logits and labels,
the metrics get those of a two-class problem that has the same accuracy.

`Sampler` makes a KerasHub model's `generate` draw its tokens with `jax_ops.sample`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import keras
from jax import Array
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

import jax_ops
from jax_ops._lazy.requests import UnsupportedHeadError
from jax_ops.compat._fallback import warn_once

if TYPE_CHECKING:
    from jax_ops.compat._keras_sampler import Sampler

__all__ = ["Sampler", "patch"]

_Model = TypeVar("_Model", bound=keras.Model)
# A model that overrides one of these methods may read its logits there.
_METHODS_WITH_LOGITS = "compute_loss", "compute_metrics", "compute_loss_and_updates"
_IGNORED = -100


def __getattr__(name: str) -> Any:
    """Imports `Sampler` at its first use, because `patch` works without KerasHub."""
    if name != "Sampler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jax_ops.compat._keras_sampler import Sampler

    return Sampler


def patch(model: _Model) -> _Model:
    """Makes `fit` and `evaluate` fuse this model's last projection with its loss.

    The model needs one output, sparse categorical cross entropy from logits as its loss, and no
    metric but accuracy. Otherwise, or if its head cannot be fused, there is one warning and Keras's
    own code runs. Call this before or after `compile`. It changes neither `predict` nor saved
    files, so call it again on a model that you load.

    Returns:
      `model`.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a keras.Model, got {type(model).__name__}")
    if (backend := keras.config.backend()) != "jax":
        raise RuntimeError(f"Keras must run on JAX, not on {backend}. Set KERAS_BACKEND=jax")
    if keras.config.is_nnx_enabled():
        warn_once("Keras", "With KERAS_NNX_ENABLED, a model's steps cannot be replaced")
        return model
    for name in "train_step", "test_step":
        original = getattr(model, name)
        if getattr(original, "__func__", None) is getattr(keras.Model, name):
            setattr(model, name, _Step(model, original))
        elif not isinstance(original, _Step):
            warn_once("Keras", f"{model.name} has its own {name}")
    model.train_function = model.test_function = None
    return model


class _Step:
    """Takes the place of a model's `train_step` or `test_step`."""

    def __init__(self, model: keras.Model, original: Callable[..., Any]) -> None:
        self.model, self.original = model, original
        self.__name__ = original.__name__

    def __call__(self, state: Any, data: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if (cause := _obstacle(self.model, y)) is None:
            batch = _Batch(self.model, y, sample_weight)
            try:
                with batch.substituted():
                    labels = keras.tree.map_structure(jnp.zeros_like, y)
                    return self.original(state, (x, labels, sample_weight))
            except UnsupportedHeadError as error:
                cause = str(error)
        warn_once("Keras", cause)
        return self.original(state, data)


def _obstacle(model: keras.Model, y: Any) -> str | None:
    """Returns why the model's loss or metrics need its logits, or None if they do not."""
    for name in _METHODS_WITH_LOGITS:
        if getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name):
            return f"{model.name} has its own {name}"
    compiled = model._compile_loss
    entries = compiled._flat_losses if compiled is not None and compiled.built else []
    if len(entries) != 1 or y is None or len(keras.tree.flatten(y)) != 1:
        return f"{model.name} must have one loss and one array of labels"
    loss = entries[0].loss
    is_sparse = type(loss) is keras.losses.SparseCategoricalCrossentropy
    if not (is_sparse and loss._fn_kwargs["from_logits"] and loss._fn_kwargs["axis"] == -1):
        return (
            f"The loss {loss.name} is not SparseCategoricalCrossentropy(from_logits=True, axis=-1)"
        )
    for option, value in loss._fn_kwargs.items():
        if value and option not in ("from_logits", "axis", "ignore_class"):
            return f"The loss {loss.name} has the option {option}"
    if loss.reduction in (None, "none"):
        return f"The loss {loss.name} has no reduction"
    for metric in _metrics(model, weighted=False) + _metrics(model, weighted=True):
        is_accuracy = getattr(metric, "_fn", None) is keras.metrics.sparse_categorical_accuracy
        if not (
            is_accuracy
            and type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state
        ):
            return f"The metric {metric.name} needs the logits"
    return None


def _metrics(model: keras.Model, weighted: bool) -> list[keras.metrics.Metric]:
    compiled = model._compile_metrics
    if compiled is None:
        return []
    groups = compiled._flat_weighted_metrics if weighted else compiled._flat_metrics
    return [metric for group in groups if group for metric in group.metrics]


class _GivenLosses(keras.losses.Loss):
    """Applies Keras's masks, sample weights and reduction to losses that are passed as `y_pred`."""

    def call(self, y_true: Array, y_pred: Array) -> Array:
        return y_pred


class _Batch:
    """The substitutions for one trace of a step, on one batch."""

    def __init__(self, model: keras.Model, y: Any, sample_weight: Any) -> None:
        self.model, self.stateless_call = model, model.stateless_call
        self.labels, self.sample_weight = (keras.tree.flatten(x)[0] for x in (y, sample_weight))
        self.entry = model._compile_loss._flat_losses[0]
        self.total: Any = None

    @contextlib.contextmanager
    def substituted(self) -> Iterator[None]:
        entries = self.model._compile_loss._flat_losses
        entries[0] = self.entry._replace(loss=lambda *_: self.total)
        vars(self.model)["stateless_call"] = self._forward
        try:
            yield
        finally:
            entries[0] = self.entry
            del vars(self.model)["stateless_call"]

    def _forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        def model() -> tuple[Array, Any]:
            outputs, *others = self.stateless_call(*args, **kwargs)
            if len(flat := keras.tree.flatten(outputs)) != 1:
                raise UnsupportedHeadError(f"{self.model.name} has {len(flat)} outputs, not one")
            structure = keras.tree.map_structure(lambda _: 0, outputs)
            return flat[0], (get_keras_mask(flat[0]), structure, others)

        logits, (mask, structure, others) = jax_ops.lazy_logits(model, has_aux=True)
        is_correct = self._compute_loss(logits, mask)
        # A Keras mask is an attribute of a tracer, and the metrics lose it if `grad` unwraps that
        # tracer. The scores formally depend on the loss, so that they keep or lose the mask exactly
        # as the logits would.
        scores = jnp.where(True, jnp.stack([is_correct, ~is_correct], -1), self.total)
        set_keras_mask(scores, mask)
        return keras.tree.pack_sequence_as(structure, [scores]), *others

    def _compute_loss(self, logits: jax_ops.LazyLogits, mask: Array | None) -> Array:
        """Sets `total`, and returns which predictions Keras's accuracy would count as correct."""
        loss, rows = self.entry.loss, logits.shape[:-1]
        if self.labels.shape not in (rows, (*rows, 1)):
            raise UnsupportedHeadError(f"Labels of shape {self.labels.shape} do not fit {logits}")
        given = jnp.asarray(self.labels).reshape(rows)
        labels = given.astype(loss.dtype).astype(jnp.int32)
        if (ignored := loss._fn_kwargs["ignore_class"]) is not None:
            is_counted = given.astype(loss.dtype) != ignored
            mask = is_counted if mask is None else mask & is_counted
        weights = self._weights(rows, mask)
        # Keras's one-hot labels give no loss for an out-of-range label.
        is_needed = (labels >= 0) & (labels < logits.shape[-1])
        unweighted, weighted = (_metrics(self.model, weighted) for weighted in (False, True))
        if self.sample_weight is not None and not unweighted:
            is_needed &= self._weights(rows, None) != 0
        fused = functools.partial(
            jax_ops.softmax_cross_entropy,
            logits,
            jnp.where(is_needed, labels, _IGNORED),
            weights=weights,
            reduction="sum",
        )
        if not (unweighted or weighted):
            self.total = fused()
            return jnp.zeros(rows, bool)
        self.total, aux = fused(return_aux=True)
        # Keras compares the prediction and the label in the dtype of the logits.
        return is_needed & (aux.prediction.astype(logits.dtype) == given.astype(logits.dtype))

    def _weights(self, rows: tuple[int, ...], mask: Array | None) -> Array:
        """Returns each row's weight in the loss, as the gradient of Keras's linear reduction."""
        loss = self.entry.loss
        reducer = _GivenLosses(loss.name, loss.reduction, loss.dtype)

        def reduced(losses: Array) -> Array:
            set_keras_mask(losses, mask)
            return reducer(losses, losses, self.sample_weight)

        return jax.grad(reduced)(jnp.zeros(rows, loss.dtype))
