"""distillation_loss and linear_distillation_loss: a student's divergence from a teacher."""

import functools
from collections.abc import Hashable, Sequence

from jax import Array
from jax.typing import DTypeLike

from jax_ops._core import ArrayLike, checks, standard_promotion
from jax_ops._lazy import consumers
from jax_ops._lazy.consumers import LogitsLike
from jax_ops._lazy.logits import LazyLogits
from jax_ops._linear.projection import Projection
from jax_ops._loss.driver import NO_LABELS, Driver
from jax_ops._row_losses.distillation import distillation


@standard_promotion
def distillation_loss(
    logits: LogitsLike,
    teacher_logits: LogitsLike,
    labels: ArrayLike | None = None,
    *,
    divergence: str = "forward_kl",
    teacher_share: float = 0.5,
    temperature: ArrayLike = 1.0,
    label_weight: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    num_classes: int | None = None,
    reduction: str = "none",
    axis_name: Hashable | None = None,
) -> Array:
    """Computes a student's divergence from a teacher, mixed with its cross entropy on labels.

    With `q` the student's softmax and `p` the teacher's, both at temperature `T`, a row's loss is
    `weights * ((1 - label_weight) * T**2 * D + label_weight * cross entropy at T = 1)`.

    The mix is from Hinton et al., "Distilling the Knowledge in a Neural Network" (2015), and the
    JSD is from Agarwal et al., "On-Policy Distillation of Language Models" (2024).

    Args:
      logits: the student's `[..., K]` floats. If both sides are `LazyLogits`, the call runs as
        `linear_distillation_loss`.
      teacher_logits: the teacher's `[..., K]` floats, in any float dtype. They are differentiable
        too, at the cost of plain JAX. With `num_classes` they may have another K.
      labels: `[...]` integers. A label outside `[0, K)` makes its row NaN.
      divergence: `D`. `"forward_kl"` is `KL(p, q)`, `"reverse_kl"` is `KL(q, p)`, and `"jsd"` is
        `s * KL(p, m) + (1 - s) * KL(q, m)` with `m = s * p + (1 - s) * q`.
      teacher_share: `s`, strictly between 0 and 1.
      temperature: positive numbers that broadcast to `[...]`. They may be traced.
      label_weight: a scalar in [0, 1], which may be traced. Unless it is 0, `labels` are needed.
      weights: the rows' weights, which broadcast to `[...]`.
      ignore_index: a label that drops its whole row. None ignores nothing.
      softcap: the soft cap of the student's logits, which become
        `softcap * tanh(logits / softcap)`.
      teacher_softcap: the soft cap of the teacher's logits.
      num_classes: the columns from this one on are padding on both sides, and are not read.
      reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the total weight of the rows that
        are not ignored.
      axis_name: inside `shard_map`, the mesh axis that splits both sides' classes.

    Returns:
      `[...]` losses or a scalar, in float32 (float64 for float64 `logits`).

    >>> student, teacher = jnp.array([0.0, 0.0]), jnp.array([0.0, -jnp.inf])
    >>> for name in "forward_kl", "reverse_kl", "jsd":
    ...     print(f"{jax_ops.distillation_loss(student, teacher, divergence=name):.4f}")
    0.6931
    inf
    0.2158
    """
    x, y = consumers.checked("logits", logits), consumers.checked("teacher_logits", teacher_logits)
    checks.shape("teacher_logits", y, (*x.shape[:-1], y.shape[-1]), "with the rows of logits")
    # Both sides are fused or neither is, so that is decided here, before either is resolved. The
    # temperature is shared and also scales the loss, so it cannot absorb a model's own factor.
    obstacle = consumers.obstacle(x, softcap, has_temperature=False)
    obstacle = obstacle or consumers.obstacle(y, teacher_softcap, has_temperature=False)
    if isinstance(x, LazyLogits) != isinstance(y, LazyLogits):
        obstacle = "distillation has a linear form only if both sides are lazy"
    if obstacle:
        x, y = (consumers.materialized(side, obstacle) for side in (x, y))
    resolved = functools.partial(
        consumers.resolved,
        num_classes=num_classes,
        allows_padding=axis_name is None and x.shape == y.shape,
        has_temperature=False,
    )
    student, teacher = resolved(x, softcap), resolved(y, teacher_softcap, prefix="teacher_")
    classes = student.num_classes if teacher.num_classes is None else teacher.num_classes
    driver = Driver.checked(
        student.source,
        NO_LABELS if labels is None else labels,
        weights,
        ignore_index,
        student.softcap,
        reduction,
        axis_name,
        temperature=temperature,
        num_classes=classes,
    )
    return distillation(
        driver,
        teacher.source,
        "teacher_logits",
        divergence,
        teacher_share,
        label_weight,
        teacher.softcap,
        classes,
    )


@standard_promotion
def linear_distillation_loss(
    hidden: ArrayLike,
    kernel: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_kernel: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    teacher_bias: ArrayLike | None = None,
    teacher_transpose_kernel: bool | None = None,
    divergence: str = "forward_kl",
    teacher_share: float = 0.5,
    temperature: ArrayLike = 1.0,
    label_weight: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    num_classes: int | None = None,
    reduction: str = "none",
    axis_name: Hashable | None = None,
    bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    transpose_kernel: bool = False,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    vocabulary_axes: str | Sequence[str] | None = None,
) -> Array:
    """Computes the `distillation_loss` of two linear heads, in far less memory.

    The logits are not rounded to 16 bits, and exist for one chunk of rows at a time. Rows that are
    ignored or have weight 0 are skipped. With a `reduction`, the loss and the student's gradients
    take three matmuls for the student and one for the teacher.

    Args:
      hidden: `[..., H]` floats.
      kernel: `[H, K]` floats.
      teacher_hidden: `[..., G]` floats, where G need not be H.
      teacher_kernel: `[G, K]` floats.
      teacher_bias: `[K]` floats. `bias` applies only to the student.
      teacher_transpose_kernel: whether `teacher_kernel` is `[K, G]`. None follows
        `transpose_kernel`.
      The arguments from `bias` on are those of `linear_cross_entropy`, and apply to both heads. The
      others are those of `distillation_loss`.

    >>> student, teacher = (jnp.ones((6, 8)), jnp.zeros((8, 2))), (jnp.ones((6, 3)), jnp.eye(3, 2))
    >>> print(jax_ops.linear_distillation_loss(*student, *teacher, reduction="mean"))
    0.0
    """
    shared: dict = {
        "compute_dtype": compute_dtype,
        "logits_dtype": logits_dtype,
        "vocabulary_axes": vocabulary_axes,
    }
    source = Projection.checked(
        hidden, kernel, bias, chunk_size, transpose_kernel=transpose_kernel, **shared
    )
    teacher = Projection.checked(
        teacher_hidden,
        teacher_kernel,
        teacher_bias,
        None,
        transpose_kernel=(
            transpose_kernel if teacher_transpose_kernel is None else teacher_transpose_kernel
        ),
        prefix="teacher_",
        **shared,
    )
    shape = (*source.rows.shape, teacher.hidden.shape[-1])
    checks.shape("teacher_hidden", teacher.hidden, shape, "with the rows of hidden")
    driver = Driver.checked(
        source,
        NO_LABELS if labels is None else labels,
        weights,
        ignore_index,
        softcap,
        reduction,
        axis_name,
        temperature=temperature,
        num_classes=num_classes,
    )
    return distillation(
        driver,
        teacher,
        "teacher_kernel",
        divergence,
        teacher_share,
        label_weight,
        teacher_softcap,
        num_classes,
    )
