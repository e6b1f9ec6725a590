"""Dropout, label smoothing, scaling, losses and sampling for JAX, as CUDA and CPU kernels."""

from jax_ops import sparse
from jax_ops._core.backend import export_checks
from jax_ops._lazy.logits import LazyLogits
from jax_ops._linear.explain import explain
from jax_ops._ops.ctc_align import ctc_align
from jax_ops._ops.ctc_greedy_decode import ctc_greedy_decode
from jax_ops._ops.ctc_loss import ctc_loss
from jax_ops._ops.distillation_loss import distillation_loss, linear_distillation_loss
from jax_ops._ops.dropout import dropout, dropout_mask
from jax_ops._ops.dropout_add import dropout_add
from jax_ops._ops.dropout_add_norm import dropout_add_norm
from jax_ops._ops.label_smooth import label_smooth
from jax_ops._ops.lazy_logits import lazy_logits
from jax_ops._ops.linear_cross_entropy import linear_cross_entropy
from jax_ops._ops.log_probs import linear_log_probs, log_probs
from jax_ops._ops.rnnt_loss import linear_rnnt_loss, rnnt_loss
from jax_ops._ops.sample import SampleAux, sample
from jax_ops._ops.scale import scale
from jax_ops._ops.sequence_scale import sequence_scale
from jax_ops._ops.sigmoid_cross_entropy import sigmoid_cross_entropy
from jax_ops._ops.sigmoid_focal_loss import sigmoid_focal_loss
from jax_ops._ops.softmax_cross_entropy import softmax_cross_entropy
from jax_ops._ops.top_k import top_k
from jax_ops._row_losses.cross_entropy import SoftmaxAux

__version__ = "0.3.0"

__all__ = [
    "LazyLogits",
    "SampleAux",
    "SoftmaxAux",
    "ctc_align",
    "ctc_greedy_decode",
    "ctc_loss",
    "distillation_loss",
    "dropout",
    "dropout_add",
    "dropout_add_norm",
    "dropout_mask",
    "explain",
    "export_checks",
    "label_smooth",
    "lazy_logits",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_rnnt_loss",
    "log_probs",
    "rnnt_loss",
    "sample",
    "scale",
    "sequence_scale",
    "sigmoid_cross_entropy",
    "sigmoid_focal_loss",
    "softmax_cross_entropy",
    "sparse",
    "top_k",
]
