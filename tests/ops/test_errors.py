"""What is known to be wrong when tracing raises an error that names the argument."""

import ctypes
import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from support import custom_calls
from support.cases import BY_NAME, all_sizes

import jax_ops
from jax_ops._core import backend

pytestmark = [pytest.mark.quick, pytest.mark.jax_dependent]

X, KEY = np.ones((2, 3), np.float32), np.array([0, 1], np.uint32)
INTEGERS = X.astype(np.int32)
SOFTMAX = {
    "label_smoothing": [-0.1, X],
    "prior": [np.ones(2), X],
    "class_weights": [np.ones(4)],
    "weights": [np.ones(3), X],
    "ignore_index": [1.5],
    "z_loss": [-1, np.nan, jnp.ones(())],
    "temperature": [0, -1.0, np.nan, np.inf, [1.0, 2.0, 3.0], [1.0, 0.0], X, None, 1e-50, True],
    "num_classes": [0, 4, 2.0, True],
    "softcap": [0, 1e39, np.inf, "30"],
    "reduction": ["max", None],
    "return_aux": ["yes"],
    "axis_name": ["unbound", {}],
}
HEAD = {
    "hidden": [1.0],
    "kernel": [X, X[0]],
    "bias": [np.ones(2)],
    "chunk_size": [0, 1.5],
    "transpose_kernel": ["yes", None],
    "compute_dtype": ["int8", "half a float", 16],
    "logits_dtype": [np.int32],
    "vocabulary_axes": [0],
}
SCORES = {
    n: SOFTMAX[n] for n in ("ignore_index", "temperature", "num_classes", "softcap", "axis_name")
}
LOG_PROBS = {
    **SCORES,
    "ids": [[0], [0.0, 1.0], INTEGERS.T, INTEGERS[..., None]],
    "mask": [[1, 0], [1.0, 0.0], X > 0],
    "return_entropy": [None],
}
DISTILLATION = {
    **SCORES,
    "labels": [X, [0]],
    "divergence": ["kl", None],
    "teacher_share": [0, 1, -0.5, jnp.float32(0.5)],
    "label_weight": [1.5, X],
    "teacher_softcap": [0, "30"],
    "weights": [X],
    "reduction": ["batchmean"],
}
ADD = {
    "key": [None],
    "x": [INTEGERS],
    "residual": [X[0], INTEGERS],
    "rate": [2],
    "bias": [np.ones(2), X, INTEGERS[0]],
    "deterministic": [None],
}

TRANSCRIPT = {"logit_lengths": [2], "labels": [[1]], "label_lengths": [1]}
BAD_TRANSCRIPTS = {
    "logit_lengths": [[2.0], [2, 2], 2],
    "labels": [[1], [[1.0]], [[1], [1]]],
    "label_lengths": [[[1]]],
    "blank": [3, -1, 0.0],
}
BAD_SPEECH_OPTIONS = {"zero_infinity": [None], "reduction": ["batchmean"]}

# A function, good arguments, and bad values to try in their place.
TABLE = [
    (
        jax_ops.scale,
        {"x": X},
        {"x": [X > 0, X + 1j, "text", None, [[1], [1, 2]]], "scale": [X, None], "bias": [[1]]},
    ),
    (jax_ops.scale, {"x": INTEGERS}, {"scale": [0.5, np.inf, jnp.ones(())], "bias": [0.5]}),
    (
        jax_ops.label_smooth,
        {"labels": X},
        {"labels": [1.0], "epsilon": [-0.1, 1.1, np.nan, X], "prior": [np.ones(2), X]},
    ),
    (
        jax_ops.sequence_scale,
        {"x": X, "offsets": [0, 2], "scales": [1.0]},
        {
            "x": [1.0, INTEGERS],
            "offsets": [[2, 1], [0, 3], [-1, 1], [0, 2**32 + 1], [0.0, 1.0], [0], [[0, 1]]],
            "scales": [1.0, [[1.0]]],
        },
    ),
    *(
        (f, {"matrix": BCOO.fromdense(X), "scalar": 2}, {"matrix": [X], "scalar": [X, "2"]})
        for f in (jax_ops.sparse.divide, jax_ops.sparse.scale)
    ),
    (
        jax_ops.dropout,
        {"key": KEY, "x": X},
        {
            "key": [None, 0, X[0], np.zeros(3, np.uint32), jax.random.split(jax.random.key(0))],
            "x": [INTEGERS],
            "rate": [X, None],
            "mode": ["upscale"],
            "broadcast_dims": [(2,), (-3,), 0, (0.5,)],
            "deterministic": [jnp.array(True)],
        },
    ),
    (jax_ops.dropout_mask, {"key": KEY, "shape": (2,)}, {"shape": [(-1,), (1.5,)], "rate": [2]}),
    (jax_ops.dropout_add, {"key": KEY, "x": X, "residual": X}, ADD),
    (
        jax_ops.dropout_add_norm,
        {"key": KEY, "x": X, "residual": X},
        {**ADD, "scale": [X], "offset": [1.0], "norm": ["batch", None], "epsilon": [-1]},
    ),
    (
        partial(jax_ops.sigmoid_cross_entropy, reduction="mean"),
        {"logits": X, "labels": X},
        {
            "logits": [INTEGERS],
            "labels": [X[0]],
            "pos_weight": [np.ones(2)],
            "weights": [np.ones((1, 2, 3))],
            "label_smoothing": [2],
            "ignore_index": [0.5],
            "normalize": [True],
            "reduction": ["avg"],
        },
    ),
    (
        jax_ops.softmax_cross_entropy,
        {"logits": X, "labels": [0, 1]},
        {
            **SOFTMAX,
            "logits": [1.0, X[:, :0], INTEGERS],
            "labels": [[0], [0.0, 1.0], INTEGERS, [True, False]],
        },
    ),
    (
        jax_ops.linear_cross_entropy,
        {"hidden": X, "kernel": np.eye(3), "labels": [0, 1]},
        {**SOFTMAX, **HEAD, "labels": [X, [0]]},
    ),
    (jax_ops.log_probs, {"logits": X, "ids": [0, 1]}, {**LOG_PROBS, "logits": [1.0, INTEGERS]}),
    (jax_ops.linear_log_probs, {"hidden": X, "kernel": np.eye(3), "ids": [0, 1]}, LOG_PROBS | HEAD),
    (
        jax_ops.distillation_loss,
        {"logits": X, "teacher_logits": X},
        {**DISTILLATION, "teacher_logits": [X[0], X[:1], X[:, :2], np.ones((2, 4)), INTEGERS]},
    ),
    (
        partial(jax_ops.distillation_loss, num_classes=2, label_weight=0.5, labels=[0, 1]),
        {"logits": X, "teacher_logits": X[:, :2]},
        {"teacher_logits": [X[:, :1]], "labels": [None]},
    ),
    (
        jax_ops.linear_distillation_loss,
        {"hidden": X, "kernel": np.eye(3), "teacher_hidden": X[:, :2], "teacher_kernel": X},
        {
            **DISTILLATION,
            **HEAD,
            "teacher_hidden": [1.0, X[:1, :2]],
            "teacher_kernel": [X.T, X[:, :2]],
            "teacher_bias": [np.ones(2)],
            "teacher_transpose_kernel": ["yes"],
        },
    ),
    (
        jax_ops.ctc_loss,
        {"logits": X[None]} | TRANSCRIPT,
        {"logits": [X], "norm_by_times": ["no"]} | BAD_TRANSCRIPTS | BAD_SPEECH_OPTIONS,
    ),
    (
        jax_ops.ctc_align,
        {"logits": X, "logit_lengths": 2, "labels": [1], "label_lengths": 1},
        {"logits": [X[0], X[:, :0, None, None]], "labels": [1, [[1]]], "label_lengths": [[1]]},
    ),
    (
        jax_ops.ctc_greedy_decode,
        {"logits": X[None], "logit_lengths": [2]},
        {"logits": [X]} | {name: BAD_TRANSCRIPTS[name] for name in ("logit_lengths", "blank")},
    ),
    (
        jax_ops.rnnt_loss,
        {"logits": np.ones((1, 2, 2, 3))} | TRANSCRIPT,
        {"logits": [X[None], np.ones((1, 2, 1, 3))], "fastemit": [-0.1, np.inf, [0.1], None, True]}
        | BAD_TRANSCRIPTS
        | BAD_SPEECH_OPTIONS,
    ),
    (
        jax_ops.linear_rnnt_loss,
        {"hidden": np.ones((1, 2, 2, 2)), "kernel": X} | TRANSCRIPT,
        {"hidden": [np.ones((1, 2, 2)), np.ones((1, 2, 3, 2))], "kernel": [X.T]} | BAD_TRANSCRIPTS,
    ),
]


@pytest.mark.parametrize(("function", "good", "bad"), TABLE)
def test_error_names_the_argument(function, good, bad):
    jax.eval_shape(lambda: function(**good))
    for name, values in bad.items():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=f"^{name}"):
                function(**{**good, name: value})
    for name in good:
        for value, shown in (None, "None"), ({"a": X}, "dict|{'a'"):
            with pytest.raises(TypeError, match=f"^{name} .*({shown})"):
                function(**{**good, name: value})


def shapes_of(case, **sizes):
    sizes = all_sizes(sizes)
    return [
        jax.ShapeDtypeStruct([sizes[letter] for letter in dims], x.dtype)
        for x, (dims, _) in zip(case.draw(), case.arguments, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "letter", "message"),
    [
        ("softmax", "k", "logits .* classes"),
        ("linear", "k", "kernel .* classes"),
        ("dropout_add_rms_norm", "k", "x .* features"),
        ("ctc_mean", "k", "logits .* classes"),
        ("ctc_mean", "s", "logits .* frames"),
        ("linear_rnnt", "s", "hidden .* frames"),
    ],
)
def test_a_row_too_long_for_32_bits(name, letter, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        jax.eval_shape(BY_NAME[name].function, *shapes_of(BY_NAME[name], **{letter: 2**31}))


@pytest.mark.parametrize("name", ["sequence_scale", "sigmoid_mean", "linear_mean", "ctc_mean"])
def test_more_rows_than_32_bits_count(name):
    traced = jax.jit(BY_NAME[name].function).trace(*shapes_of(BY_NAME[name], b=2**31, s=1))
    assert custom_calls(traced.lower().as_text())


@pytest.mark.parametrize(
    ("operands", "result", "attributes", "message"),
    [
        ((X, 1.0, 0.0, KEY), X[0], {}, "out has 3 elements, expected 6"),
        ((X, 1.0, 0.0, KEY), INTEGERS, {}, "out has the wrong dtype"),
        ((X, X[0], 0.0, KEY), X, {}, "factor has the wrong rank"),
        ((X, X[:0], 0.0, KEY), X, {}, "factor is empty"),
        ((X, 1.0, KEY), X, {}, "got 3 operands, expected 4"),
        ((X + 1j, 1.0, 0.0, KEY), X, {}, "first operand has the wrong dtype"),
        ((X, 1.0, 0.0, KEY), X, {"row_rank": np.int64(3)}, "x has too few dimensions"),
    ],
)
def test_handler_rejects_mismatched_buffers(operands, result, attributes, message):
    call = jax.ffi.ffi_call("jax_ops_scale", jax.ShapeDtypeStruct(result.shape, result.dtype))
    attributes = {"row_rank": np.int64(0), "bias_first": np.int64(0), **attributes}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(call(*operands, **attributes))


def test_cpu_only_build_on_a_gpu_says_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(backend, "cuda", None)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    traced = jax.jit(lambda x: jax_ops.scale(x, 2.0)).trace(X)
    with pytest.raises(RuntimeError, match=r"built for the CPU alone.*Reinstall"):
        traced.lower(lowering_platforms=("cuda",))


def test_headers_that_jaxlib_has_dropped_say_how_to_rebuild(tmp_path):
    """The handler reports version 0.0 of the FFI, which no jaxlib accepts."""
    source = """#include "xla/ffi/api/c_api.h"
    extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
      auto& version = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata->api_version;
      version.major_version = version.minor_version = 0;
      return nullptr;
    }"""
    compiler = [
        os.environ.get("CXX", "c++"),
        "-w",
        "-shared",
        "-fPIC",
        f"-I{jax.ffi.include_dir()}",
    ]
    subprocess.run(
        [*compiler, "-o", tmp_path / "old.so", "-xc++", "-"], input=source, text=True, check=True
    )
    handler = jax.ffi.pycapsule(ctypes.CDLL(tmp_path / "old.so").handler)
    module = SimpleNamespace(targets={"jax_ops_old": (handler, [], [], [])}, jaxlib_version="0.1.0")
    with pytest.raises(
        ImportError, match=r"headers of jaxlib 0\.1\.0.*JAX_OPS_JAXLIB=\S*jaxlib pip"
    ):
        backend._register(module, "cpu")


def test_old_jaxlib_says_how_to_upgrade():
    program = "import jax, jaxlib; jaxlib.__version__ = '0.9.1'; import jax_ops"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "but 0.9.1 is installed. Run: pip install --upgrade" in result.stderr
