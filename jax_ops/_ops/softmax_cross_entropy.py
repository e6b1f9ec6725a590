"""softmax_cross_entropy: the cross entropy of logits that are in memory, or lazy."""

from collections.abc import Hashable
from typing import Any

from jax_ops._core import ArrayLike, checks, standard_promotion
from jax_ops._lazy import consumers
from jax_ops._lazy.consumers import LogitsLike
from jax_ops._loss.driver import NO_LABELS, Driver
from jax_ops._row_losses.cross_entropy import cross_entropy


@standard_promotion
def softmax_cross_entropy(
    logits: LogitsLike,
    labels: ArrayLike,
    *,
    label_smoothing: ArrayLike = 0.0,
    prior: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    z_loss: float = 0.0,
    softcap: float | None = None,
    reduction: str = "none",
    return_aux: bool = False,
    axis_name: Hashable | None = None,
    temperature: ArrayLike = 1.0,
    num_classes: int | None = None,
) -> Any:  # A union type would force typed callers to test what `return_aux` has already decided.
    """Computes the cross entropy from logits, for integer or soft labels.

    With `x = softcap * tanh(logits / softcap) / temperature` and the smoothed target
    `q = label_smooth(target, label_smoothing)`, a row's loss is
    `weights * (-sum(class_weights * q * log_softmax(x)) + z_loss * logsumexp(x)**2)`.
    Classes masked with -inf are fine, unless `q` has mass there, which gives +inf.

    Pass `weights` and `reduction` rather than applying them yourself: then the loss and its
    gradient take one pass over the logits.

    The z-loss is from Chowdhery et al., "PaLM: Scaling Language Modeling with Pathways" (2022), and
    the soft cap is from "Gemma 2: Improving Open Language Models at a Practical Size" (2024).

    Args:
      logits: `[..., K]` floats. `LazyLogits` with integer labels run as `linear_cross_entropy`.
      labels: `[...]` integers, or `[..., K]` floats. An integer outside `[0, K)` makes its row NaN,
        unless the row's weight is 0.
      label_smoothing: a scalar in [0, 1], which may be traced.
      prior: `[K]`, the distribution to smooth towards. The default is uniform.
      class_weights: `[K]`, the weight of each class.
      weights: the rows' weights, which broadcast to `[...]`.
      ignore_index: an integer label that gives loss 0 and gradient 0. None ignores nothing.
      z_loss: the weight of `logsumexp(x)**2`.
      softcap: the soft cap of the logits. None leaves them as they are.
      reduction: `"none"`, `"sum"`, or `"mean"`. The mean divides by the total weight of the rows
        that are not ignored. For integer labels, that weight is `weights * class_weights[label]`.
      return_aux: whether to return a `SoftmaxAux` too.
      axis_name: inside `shard_map`, the mesh axis that splits the classes. Integer labels and the
        prediction are then global, and every array with a class axis is this shard's slice.
      temperature: positive numbers that broadcast to `[...]`. They may be traced.
      num_classes: the columns from this one on are padding. They get no probability, smoothing or
        gradient, and are not read in any array. With `axis_name` it counts all shards' columns.

    Returns:
      `[...]` losses or a scalar, in float32 (float64 for float64 logits); or `(loss, aux)`.

    >>> logits = jnp.array([[-jnp.inf, 0.0, 0.0], [0.0, 200.0, 0.0]])
    >>> print(jax_ops.softmax_cross_entropy(logits, [1, 0]).round(2))
    [  0.69 200.  ]
    """
    x, given = consumers.checked("logits", logits), checks.real("labels", labels)
    shape = x.shape
    if isinstance(labels, list | tuple) and given.size == 0 and given.ndim < len(shape):
        given = given.astype(int)  # An empty list has no dtype of its own.
    hard, soft = (NO_LABELS, given) if checks.is_float(given.dtype) else (given, None)
    if soft is not None:
        checks.shape("labels", soft, shape, "that of the logits, when they are floats")
        x = consumers.materialized(x, "soft labels have no linear form")
    allows_padding = prior is None and class_weights is None and axis_name is None
    resolved = consumers.resolved(x, softcap, num_classes, allows_padding=allows_padding)
    driver = Driver.checked(
        resolved.source,
        hard,
        weights,
        ignore_index,
        resolved.softcap,
        reduction,
        axis_name,
        temperature=temperature,
        num_classes=resolved.num_classes,
        logits_scale=resolved.logits_scale,
    )
    return cross_entropy(driver, soft, label_smoothing, prior, class_weights, z_loss, return_aux)
