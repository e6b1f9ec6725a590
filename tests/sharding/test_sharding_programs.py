"""Programs in which XLA's partitioner, not the test, picks the layout that reaches an operator."""

import math

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, is_float, normal, with_gradients
from support.cases import each_case

import jax_ops

pytestmark = pytest.mark.jax_dependent

DEVICES = jax.devices("cpu")
KEY = np.array([1, 2], np.uint32)
# Sizes that the devices divide, partly divide and do not divide, and sizes below their number.
SIZES = {"b": [1, 2, 3, 4, 6, 8], "s": [4, 5, 6, 8], "k": [3, 4, 6, 7, 61, 64], "h": [2, 5, 8]}


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw_mesh(rng):
    first = pick(rng, [n for n in range(1, len(DEVICES)) if len(DEVICES) % n == 0])
    types = pick(rng, ["Auto Auto"] * 3 + ["Explicit Auto", "Explicit Explicit"]).split()
    types = tuple(getattr(AxisType, name) for name in types)
    return Mesh(np.reshape(DEVICES, (first, -1)), ("x", "y"), axis_types=types)


# A producer takes an argument and one of its dimensions. It gives an array that the devices divide
# along that dimension, and the function that makes the argument from it.


def padded(x, dim, before=0):
    after = -(x.shape[dim] + before) % len(DEVICES)
    return np.pad(x, [(before, after) if i == dim else (0, 0) for i in range(x.ndim)])


def sliced(rng, x, dim):
    start = int(rng.integers(2))
    stop = start + x.shape[dim]
    return padded(x, dim, start), lambda y: jax.lax.slice_in_dim(y, start, stop, axis=dim)


def concatenated(rng, x, dim):
    def join(y):
        last, others, _ = jnp.split(y, [1, x.shape[dim]], dim)
        return jnp.concatenate([others, last], dim)

    return padded(np.roll(x, 1, dim), dim), join


def transposed(rng, x, dim):
    source, cut = sliced(rng, x, dim)
    return source, lambda y: cut(jax.lax.optimization_barrier(y.T).T)


def projected(rng, x, dim):
    if not is_float(x):
        return sliced(rng, x, dim)
    source = padded(x, dim)
    selector = np.eye(source.shape[dim], x.shape[dim], dtype=x.dtype)
    return source, lambda y: jnp.moveaxis(jnp.moveaxis(y, dim, -1) @ selector, -1, dim)


def draw_argument(rng, x, dims, mesh, explicit):
    """An array, its layout, and the function that makes `x` from it."""
    spec = [[axis for axis, letter in explicit.items() if letter == own] for own in dims]
    if rng.random() < 0.2:
        spec = [[] for _ in dims]
    free = [dim for dim, letter in enumerate(dims) if letter not in explicit.values()]
    produce = jnp.asarray
    if free and rng.random() < 0.8:
        x, produce = pick(rng, [sliced, concatenated, transposed, projected])(
            rng, x, pick(rng, free)
        )
    for axis in rng.permutation(mesh.auto_axes).tolist():
        counts = [math.prod(mesh.shape[name] for name in [*axes, axis]) for axes in spec]
        if fitting := [dim for dim, count in enumerate(counts) if x.shape[dim] % count == 0]:
            spec[pick(rng, fitting)].append(axis)
    return x, P(*(tuple(axes) or None for axes in spec)), produce


def in_scan(f):
    def scanned(*args):
        body = jax.checkpoint(lambda carry, _: (carry, f(*carry)))
        return jax.tree.map(lambda y: y[1], jax.lax.scan(body, args, length=2)[1])

    return scanned


def in_vmap(f):
    def mapped(*args):
        # Equal instances would let the cotangents of two scalar losses cancel.
        pairs = [jnp.stack([x, x / 2]) if is_float(x) else x for x in args]
        return jax.vmap(f, [0 if is_float(x) else None for x in args])(*pairs)

    return mapped


@pytest.mark.parametrize("seed", range(max(hypothesis.settings().max_examples // 4, 1)))
@each_case
def test_drawn_program(case, seed, rng):
    mesh, sizes = draw_mesh(rng), {letter: pick(rng, options) for letter, options in SIZES.items()}
    explicit = dict(zip(mesh.explicit_axes, rng.permutation(list(SIZES)).tolist(), strict=False))
    for axis, letter in explicit.items():
        sizes[letter] += -sizes[letter] % mesh.shape[axis]
    args = case.draw(seed=seed, **sizes)
    sources, specs, producers = zip(
        *(
            draw_argument(rng, x, dims, mesh, explicit)
            for x, (dims, _) in zip(args, case.arguments, strict=True)
        ),
        strict=True,
    )
    transform = pick(rng, [lambda f: f, jax.checkpoint, in_scan, in_vmap])

    @transform
    def program(*sources):
        return case.function(*(f(x) for f, x in zip(producers, sources, strict=True)))

    print(mesh, sizes, specs)
    run, shardings = with_gradients(program), [NamedSharding(mesh, spec) for spec in specs]
    if explicit or rng.random() < 0.5:
        with jax.set_mesh(mesh):
            got = jax.jit(run)(*jax.device_put(list(sources), shardings))
    else:
        got = jax.jit(run, in_shardings=shardings)(*sources)
    assert_close(got, jax.jit(run)(*sources), 1e-4)


@pytest.mark.parametrize(
    ("rows", "matrix"),
    [(P(("x", "y")), P(None, ("x", "y"))), (P("x"), P(None, "x", "y"))],
    ids=["fsdp", "fsdp and tensor parallel"],
)
def test_scanned_rematerialised_model(rows, matrix, rng):
    def loss(layers, head, x, labels):
        @jax.checkpoint
        def layer(carry, weights):
            return jax_ops.dropout_add_norm(KEY, jnp.tanh(carry[0] @ weights), carry[1], 0.1), None

        (x, _), _ = jax.lax.scan(layer, (x, x), layers)
        return jax_ops.linear_cross_entropy(x[:, :-1], head, labels[:, 1:], reduction="mean")

    mesh = Mesh(np.reshape(DEVICES, (2, -1)), ("x", "y"))
    size = 4 * len(DEVICES)
    floats = [normal(rng, s, scale=0.3) for s in ((3, size, size), (size, size), (size, 6, size))]
    args = [*floats, rng.integers(0, size, (size, 6), np.int32)]
    shardings = [NamedSharding(mesh, spec) for spec in (matrix, P(*matrix[1:]), rows, rows)]
    f = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    assert_close(f(*jax.device_put(args, shardings)), f(*args), 1e-4)
