"""Draws a linear loss with any of its options, and compares it with a float64 reference."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from support import normal, uniform, widened, with_gradients
from support import references as ref
from support.draws import draw_transcripts, padded_cells

# Each matmul dtype has a limit on a loss's absolute error, and on a gradient's relative error norm.
LIMITS = {"bfloat16": (2e-3, 5e-3), "float16": (2e-3, 1e-3), "float32": (2e-4, 5e-5)}
FEW_ENTRIES = 5  # The errors of this many entries or fewer do not average out.
NOT_IN_REFERENCE = "chunk_size", "compute_dtype", "vocabulary_axes", "axis_name"


def ours(hidden, kernel, bias, labels, **options):
    return jax_ops.linear_cross_entropy(hidden, kernel, labels, bias=bias, **options)


def reference(hidden, kernel, bias, labels, dense=ref.softmax_cross_entropy, **options):
    logits = logits_of(hidden, kernel, bias, options.pop("transpose_kernel", False))
    return dense(logits, labels, **{n: x for n, x in options.items() if n not in NOT_IN_REFERENCE})


def logits_of(hidden, kernel, bias, transposed):
    """Returns the logits with NaN inputs read as 0, since NaN marks what a loss must not read."""
    hidden, kernel = (jnp.where(jnp.isnan(x), 0, x) for x in (hidden, kernel))
    kernel = kernel.T if transposed else kernel
    return project(hidden, kernel, jnp.zeros(kernel.shape[1:]) if bias is None else bias)


def project(hidden, kernel, bias):
    return hidden @ kernel + bias


def term_magnitudes(g, arrays, wrt):
    """Returns the gradients of a reference `g`, with each sum's terms added in quadrature.

    That is how the terms' rounding errors add up, even where the terms themselves cancel.
    """
    unpatched = project

    def pullback(arrays, dlogits):
        squares = jax.vjp(unpatched, *map(jnp.square, arrays))[1](dlogits**2)
        return tuple(map(jnp.sqrt, squares))

    patched = jax.custom_vjp(unpatched)
    patched.defvjp(lambda *arrays: (unpatched(*arrays), arrays), pullback)
    with jax.enable_x64(), jax.set_mesh(None), mock.patch.dict(globals(), project=patched):
        return jax.device_get(jax.jit(with_gradients(g, wrt))(*widened(arrays))[1])


def our_log_probs(hidden, kernel, bias, ids, **options):
    return jax_ops.linear_log_probs(hidden, kernel, ids, bias=bias, **options)


LOG_PROBS = our_log_probs, partial(reference, dense=ref.log_probs)


def draw(rng, rows, features, columns, dtype, level=0, spread=2):
    """Draws hidden, kernel, a bias of None and labels. `hidden @ kernel` is centred on `level`."""
    hidden = normal(rng, (*rows, features), "float64")
    kernel = normal(rng, (features, columns), "float64", spread / features**0.5)
    if level:
        hidden[..., 0], kernel[0] = 10, level / 10
    labels = rng.integers(0, columns, rows, np.int32)
    return hidden.astype(jnp.dtype(dtype)), kernel.astype(jnp.dtype(dtype)), None, labels


def draw_with_options(rng, rows, features, columns, dtype):
    """Draws the arguments and the options. Every entry that the loss must not read is NaN."""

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
    if "weights" in options and not options["weights"].any():
        options["weights"] += 1  # XLA would drop the kernels, whose presence the tests assert.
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


def bind_options(f, bias, options):
    """Returns `f` as a function of the arrays alone, which leave out a bias of None."""
    if bias is None:
        return lambda hidden, kernel, labels: f(hidden, kernel, None, labels, **options)
    return partial(f, **options)


def check_head(args, options, around=lambda f: f, pair=(ours, reference), **others):
    """Runs `compare` on our loss and the reference in `pair`, each transformed by `around`."""
    f, g = (around(bind_options(f, args[2], options)) for f in pair)
    class_axis = 0 if options.get("transpose_kernel") else 1
    unlabelled = ~np.isin(np.arange(args[1].shape[class_axis]), args[3])
    subsets = {1: (unlabelled,) if class_axis == 0 else (..., unlabelled), 2: unlabelled}
    subsets = subsets if unlabelled.sum() > FEW_ENTRIES else {}
    return compare(f, g, [x for x in args if x is not None], subsets=subsets, **others)


def compare(
    f, g, arrays, wrt=None, place=lambda arrays: arrays, subsets=None, limits=None, route=None
):
    """Compares `f`'s values and gradients with `g`'s in float64. Returns the compiled program.

    `subsets` maps an array's position to an index of entries whose gradient is also checked
    separately. Otherwise the labels' large gradients would hide an error in the other classes.
    With `route`, every linear head in the program must take that route.
    """
    with jax.enable_x64(), jax.set_mesh(None):
        want, dwant = jax.jit(with_gradients(g, wrt))(*widened(arrays))
    placed = place(arrays)
    program = jax.jit(with_gradients(f, wrt))
    if route:
        assert {plan.route for plan in jax_ops.explain(program, *placed)} == {route}
    compiled = program.lower(*placed).compile()
    got, dgot = compiled(*placed)
    subsets = subsets or {}
    absolute, relative = limits or LIMITS[arrays[0].dtype.name]
    for x, y in zip(
        jax.tree.leaves((got, jax.jit(f)(*placed))), jax.tree.leaves((want, want)), strict=True
    ):
        np.testing.assert_allclose(x, y, 2e-5, absolute)
    for position, (i, x, y) in enumerate(zip(wrt or range(len(dgot)), dgot, dwant, strict=True)):
        assert (x.shape, x.dtype) == (arrays[i].shape, arrays[i].dtype)
        x, y = np.asarray(x).astype(float), np.asarray(y)
        for name, index in [("whole", ...), *[("unlabelled", subsets.get(i))] * (i in subsets)]:
            error = np.linalg.norm((x - y)[index])
            # Probabilities that underflow leave exact zeros.
            limit = relative * np.linalg.norm(y[index]) + 1e-15 * np.linalg.norm(y)
            # A few entries may all cancel, and so may the gradients of classes that are all alike.
            if error > limit and (y.size <= FEW_ENTRIES or name == "unlabelled"):
                limit = relative * np.linalg.norm(term_magnitudes(g, arrays, wrt)[position][index])
            assert error <= limit, f"gradient {i}, {name}: {error:.3g} > {limit:.3g}"
    return compiled


def check_transducer(rng, sizes, dtype, transposed, chunk_size):
    """Checks linear_rnnt_loss with NaN in the padding. Returns the compiled program."""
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
