"""Agreement with values recorded from Paddle and PyTorch."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import jax_ops


def scale(x, dtype, scale, **options):
    return jax_ops.scale(x.astype(dtype), scale, **options)


def label_smooth(label, epsilon, prior_dist=None):
    return jax_ops.label_smooth(label, epsilon, prior=prior_dist)


def dropout_eval(x, p, mode, training, axis):
    varying = range(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim
    shared = [dim for dim in range(x.ndim) if dim not in varying]
    key = jax.random.key(0)
    return jax_ops.dropout(key, x, p, deterministic=not training, mode=mode, broadcast_dims=shared)


def sparse_divide_scalar(values, format, shape, scalar, indices=None, crows=None, cols=None):
    if format == "coo":
        matrix = sparse.BCOO((values, indices.T.astype(int)), shape=tuple(shape))
    elif len(shape) == 2:
        matrix = sparse.BCSR((values, cols.astype(int), crows), shape=tuple(shape))
    else:
        # Paddle's batches may differ in their number of entries, so stack them as rows.
        counts = np.diff(np.reshape(crows, (shape[0], -1))).ravel()
        rows = np.concatenate([[0], np.cumsum(counts)])
        matrix = sparse.CSR((values, cols, rows), shape=(shape[0] * shape[1], shape[2]))
    return jax_ops.sparse.divide(matrix, scalar).data


def sigmoid_cross_entropy(logits, labels, reduction, weight=None, **options):
    loss = jax.tree_util.Partial(jax_ops.sigmoid_cross_entropy, logits, labels, **options)
    if weight is not None and reduction == "mean":
        return loss(weights=weight, reduction="sum") / logits.size
    return loss(weights=weight, reduction=reduction)


def softmax_cross_entropy(logits, labels, soft_label, weight=None, **options):
    labels = labels.astype(float if soft_label else int)
    return jax_ops.softmax_cross_entropy(logits, labels, class_weights=weight, **options)


def on_transcripts(f):
    @functools.wraps(f)
    def adapter(logits, labels, input_lengths, label_lengths, **options):
        out = f(logits, input_lengths, labels.astype(int), label_lengths, **options)
        return dict(zip(("path", "log_prob"), out, strict=True)) if f is jax_ops.ctc_align else out

    return adapter


def recorded(adapter, tolerance):
    path = Path(__file__).parents[1] / "recorded" / f"{adapter.__name__}.json"
    return [
        pytest.param(adapter, tolerance, case, id=f"{adapter.__name__}-{case['name']}")
        for case in json.loads(path.read_text())["cases"]
    ]


@pytest.mark.parametrize(
    ("adapter", "tolerance", "case"),
    [
        *recorded(scale, 1e-10),
        *recorded(label_smooth, 1e-7),
        *recorded(dropout_eval, 1e-7),
        *recorded(sparse_divide_scalar, 1e-7),
        *recorded(jax_ops.sequence_scale, 1e-10),
        *recorded(sigmoid_cross_entropy, 1e-10),
        *recorded(jax_ops.sigmoid_focal_loss, 1e-10),
        *recorded(softmax_cross_entropy, 1e-10),
        *recorded(on_transcripts(jax_ops.ctc_loss), 1e-10),
        *recorded(on_transcripts(jax_ops.ctc_align), 1e-10),
        *recorded(on_transcripts(jax_ops.rnnt_loss), 2e-4),
    ],
)
def test_recorded(adapter, tolerance, case, x64):
    inputs = {name: np.asarray(value) for name, value in case["inputs"].items()}
    wanted = case["grads"] or {}
    moving = {name: inputs[name].astype(float) for name in wanted}

    @jax.jit
    def run(moving):
        def f(moving):
            return adapter(**{**inputs, **moving}, **case["params"])

        if not wanted:
            return f(moving), {}
        output, pullback = jax.vjp(f, moving)
        return output, *pullback(jnp.asarray(case["cotangent"], float).reshape(output.shape))

    output, gradients = run(moving)

    def compare(got, want):
        if jnp.issubdtype(got.dtype, jnp.integer):
            np.testing.assert_array_equal(got, want)
        np.testing.assert_allclose(got, want, tolerance, tolerance)

    jax.tree.map(compare, output, case["output"])
    for name, gradient in wanted.items():
        np.testing.assert_allclose(gradients[name], gradient, tolerance, tolerance, err_msg=name)
