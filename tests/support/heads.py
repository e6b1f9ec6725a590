"""Drawing a linear loss with any of its options, and comparing it with float64."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from support import normal, uniform, widened, with_gradients
from support import references as ref
from support.draws import draw_transcripts, padded_cells

# By the dtype of the products: a loss's absolute error, and a gradient's relative one in norm.
LIMITS = {"bfloat16": (2e-3, 5e-3), "float16": (2e-3, 1e-3), "float32": (2e-4, 5e-5)}
FEW = 5  # Entries whose errors do not average out.
ONLY_OURS = "chunk_size", "compute_dtype", "vocabulary_axes", "axis_name"


def ours(hidden, kernel, bias, labels, **options):
    return jax_ops.linear_cross_entropy(hidden, kernel, labels, bias=bias, **options)


def reference(hidden, kernel, bias, labels, dense=ref.softmax_cross_entropy, **options):
    logits = logits_of(hidden, kernel, bias, options.pop("transpose_kernel", False))
    return dense(logits, labels, **{n: x for n, x in options.items() if n not in ONLY_OURS})


def logits_of(hidden, kernel, bias, transposed):
    """NaN marks what must not be read, so here it is 0."""
    hidden, kernel = (jnp.where(jnp.isnan(x), 0, x) for x in (hidden, kernel))
    kernel = kernel.T if transposed else kernel
    return project(hidden, kernel, jnp.zeros(kernel.shape[1:]) if bias is None else bias)


def project(hidden, kernel, bias):
    return hidden @ kernel + bias


def sizes_of_terms(g, arrays, wrt):
    """The gradients of a reference `g`, with each sum's terms added in quadrature.

    That is how the terms' rounding errors add up, even where the terms themselves cancel.
    """
    plain = project

    def pullback(arrays, dlogits):
        squares = jax.vjp(plain, *map(jnp.square, arrays))[1](dlogits**2)
        return tuple(map(jnp.sqrt, squares))

    patched = jax.custom_vjp(plain)
    patched.defvjp(lambda *arrays: (plain(*arrays), arrays), pullback)
    with jax.enable_x64(), jax.set_mesh(None), mock.patch.dict(globals(), project=patched):
        return jax.device_get(jax.jit(with_gradients(g, wrt))(*widened(arrays))[1])


def our_log_probs(hidden, kernel, bias, ids, **options):
    return jax_ops.linear_log_probs(hidden, kernel, ids, bias=bias, **options)


LOG_PROBS = our_log_probs, partial(reference, dense=ref.log_probs)


def draw(rng, rows, features, columns, dtype, level=0, spread=2):
    """hidden, kernel, bias and labels. Logits lie around `level`, which the product carries."""
    hidden = normal(rng, (*rows, features), "float64")
    kernel = normal(rng, (features, columns), "float64", spread / features**0.5)
    if level:
        hidden[..., 0], kernel[0] = 10, level / 10
    labels = rng.integers(0, columns, rows, np.int32)
    return hidden.astype(jnp.dtype(dtype)), kernel.astype(jnp.dtype(dtype)), None, labels


def draw_with_options(rng, rows, features, columns, dtype):
    """The arguments and options. Whatever must not be read is NaN."""

    def chance(p=0.4):
        return rng.random() < p

    hidden, kernel, bias, _ = draw(rng, rows, features, columns, dtype)
    classes = int(rng.integers(2, columns + 1)) if chance() else columns
    options = {"reduction": str(rng.choice(["none", "sum", "mean"])), "num_classes": classes}

    def by_class(x):
        return np.where(np.arange(columns) < classes, x, np.nan).astype(x.dtype)

    for name, value in {
        "label_smoothing": 0.125,
        "z_loss": 2.0**-8,
        "softcap": float(rng.choice([3, 30])),
        "temperature": float(rng.choice([0.25, 1.5])),
        "class_weights": by_class(uniform(rng, columns)),
        "prior": by_class(uniform(rng, columns) / np.float32(classes)),
        "weights": rng.integers(0, 3, rows).astype(np.float32),
        "return_aux": True,
        "transpose_kernel": True,
    }.items():
        if chance():
            options[name] = value
    if chance():
        bias = by_class(normal(rng, columns))
    kept = rng.random(rows) < rng.choice([0.2, 0.6, 1])
    labels = np.where(kept, rng.integers(0, classes, rows), -100).astype(np.int32)
    if "return_aux" not in options:
        kept &= options.get("weights", 1) != 0
    hidden, kernel = (
        np.where(kept[..., None], hidden, np.nan).astype(hidden.dtype),
        by_class(kernel),
    )
    if chance():
        kernel, options["compute_dtype"] = kernel.astype(np.float32), dtype
    return (hidden, kernel.T if "transpose_kernel" in options else kernel, bias, labels), options


def draw_for_log_probs(rng, rows, features, columns, dtype, ids_per_row=None):
    (*arrays, ids), drawn = draw_with_options(rng, rows, features, columns, dtype)
    shared = "num_classes", "softcap", "temperature", "transpose_kernel", "compute_dtype"
    options = {name: drawn[name] for name in shared if name in drawn}
    options |= {"mask": ~np.isnan(arrays[0][..., 0]), "return_entropy": bool(rng.random() < 0.7)}
    if ids_per_row:
        ids = rng.integers(0, options["num_classes"], (*rows, ids_per_row), np.int32)
        ids[rng.random(ids.shape) < 0.2] = -100
    return (*arrays, ids), options


def bound(f, bias, options):
    """`f` of the arrays alone, less a bias of None."""
    if bias is None:
        return lambda hidden, kernel, labels: f(hidden, kernel, None, labels, **options)
    return partial(f, **options)


def check_head(args, options, around=lambda f: f, pair=(ours, reference), **others):
    """`compare`, for `around(loss)`."""
    f, g = (around(bound(f, args[2], options)) for f in pair)
    class_axis = 0 if options.get("transpose_kernel") else 1
    unlabelled = ~np.isin(np.arange(args[1].shape[class_axis]), args[3])
    parts = {1: (unlabelled,) if class_axis == 0 else (..., unlabelled), 2: unlabelled}
    parts = parts if unlabelled.sum() > FEW else {}
    return compare(f, g, [x for x in args if x is not None], parts=parts, **others)


def compare(f, g, arrays, wrt=None, place=lambda arrays: arrays, parts=None, limits=None):
    """Values and gradients, with those of `g` in float64. Returns the compiled program of both.

    `parts` has, for some arrays, the index of entries whose gradient is also checked on its own.
    The labels' large entries would hide an error in those of the other classes.
    """
    with jax.enable_x64(), jax.set_mesh(None):
        want, dwant = jax.jit(with_gradients(g, wrt))(*widened(arrays))
    placed = place(arrays)
    compiled = jax.jit(with_gradients(f, wrt)).lower(*placed).compile()
    got, dgot = compiled(*placed)
    parts = parts or {}
    absolute, relative = limits or LIMITS[arrays[0].dtype.name]
    for x, y in zip(
        jax.tree.leaves((got, jax.jit(f)(*placed))), jax.tree.leaves((want, want)), strict=True
    ):
        np.testing.assert_allclose(x, y, 2e-5, absolute)
    for position, (i, x, y) in enumerate(zip(wrt or range(len(dgot)), dgot, dwant, strict=True)):
        assert (x.shape, x.dtype) == (arrays[i].shape, arrays[i].dtype)
        x, y = np.asarray(x).astype(float), np.asarray(y)
        for name, index in [("whole", ...), *[("unlabelled", parts.get(i))] * (i in parts)]:
            error = np.linalg.norm((x - y)[index])
            # Probabilities that underflow leave exact zeros.
            limit = relative * np.linalg.norm(y[index]) + 1e-15 * np.linalg.norm(y)
            # A few entries may all cancel, and so may those of classes that are all alike.
            if error > limit and (y.size <= FEW or name == "unlabelled"):
                limit = relative * np.linalg.norm(sizes_of_terms(g, arrays, wrt)[position][index])
            assert error <= limit, f"gradient {i}, {name}: {error:.3g} > {limit:.3g}"
    return compiled


def check_transducer(rng, sizes, dtype, transposed, chunk_size):
    """linear_rnnt_loss, with NaN in the padding. Returns the compiled program."""
    examples, frames, labels, features, classes = sizes
    hidden, kernel, _, _ = draw(rng, (examples, frames, labels + 1), features, classes, dtype)
    transcripts = draw_transcripts(rng, examples, frames, labels, classes)
    hidden[padded_cells(transcripts[0], transcripts[2], frames, labels)] = np.nan
    options = {"transpose_kernel": transposed, "chunk_size": chunk_size, "fastemit": 0.25}

    def ours(hidden, kernel, bias):
        return jax_ops.linear_rnnt_loss(hidden, kernel, *transcripts, bias=bias, **options)

    def reference(*arrays):
        return ref.rnnt_loss(logits_of(*arrays, transposed), *transcripts, fastemit=0.25)

    # As in a trained model, the blank often has nearly all the probability.
    bias = normal(rng, classes) + np.float32(10) * (np.arange(classes) == 0)
    return compare(ours, reference, [hidden, kernel.T if transposed else kernel, bias])
