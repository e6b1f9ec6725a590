"""Drawing a linear loss with any of its options, and comparing it with float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import references as ref
from support import normal, uniform, widened, with_gradients

import jax_ops

# By the dtype of the products: a loss's absolute error, and a gradient's relative one in norm.
LIMITS = {"bfloat16": (2e-3, 5e-3), "float16": (2e-3, 1e-3), "float32": (2e-4, 5e-5)}
ONLY_OURS = "chunk_size", "compute_dtype", "vocabulary_axes", "axis_name"


def ours(hidden, kernel, bias, labels, **options):
    return jax_ops.linear_cross_entropy(hidden, kernel, labels, bias=bias, **options)


def reference(hidden, kernel, bias, labels, transpose_kernel=False, **options):
    """NaN marks what must not be read, so here it is 0."""
    hidden, kernel = (jnp.where(jnp.isnan(x), 0, x) for x in (hidden, kernel))
    logits = hidden @ (kernel.T if transpose_kernel else kernel) + (0 if bias is None else bias)
    options = {name: x for name, x in options.items() if name not in ONLY_OURS}
    return ref.softmax_cross_entropy(logits, labels, **options)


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


def bound(f, bias, options):
    """`f` of the arrays alone, less a bias of None."""
    if bias is None:
        return lambda hidden, kernel, labels: f(hidden, kernel, None, labels, **options)
    return partial(f, **options)


def check_head(args, options, around=lambda f: f, wrt=None, place=lambda arrays: arrays):
    """Values and gradients of `around(loss)`. Returns the compiled program of both."""
    arrays = [x for x in args if x is not None]
    f, g = (around(bound(f, args[2], options)) for f in (ours, reference))
    with jax.enable_x64(), jax.set_mesh(None):
        want, dwant = jax.jit(with_gradients(g, wrt))(*widened(arrays))
    placed = place(arrays)
    compiled = jax.jit(with_gradients(f, wrt)).lower(*placed).compile()
    got, dgot = compiled(*placed)
    absolute, relative = LIMITS[args[0].dtype.name]
    for x, y in zip(
        jax.tree.leaves((got, jax.jit(f)(*placed))), jax.tree.leaves((want, want)), strict=True
    ):
        np.testing.assert_allclose(x, y, 2e-5, absolute)
    for i, x, y in zip(wrt or range(len(dgot)), dgot, dwant, strict=True):
        assert (x.shape, x.dtype) == (arrays[i].shape, arrays[i].dtype)
        x, y = np.asarray(x).astype(float), np.asarray(y)
        assert np.linalg.norm(x - y) <= relative * np.linalg.norm(y), f"gradient {i}"
    return compiled
