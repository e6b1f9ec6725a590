"""`sample` and `top_k` on four CPU devices give the results of one, and exchange little."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same_bits, custom_calls, exhaustive, normal, with_gradients
from support.sampling import every_kind
from support.sharded import largest_transfer

import jax_ops

pytestmark = pytest.mark.jax_dependent

KEY, WIDTH, ROWS = np.uint32([3, 4]), 4 * 1001, 12
ANY_COLLECTIVE = "all-gather|all-to-all|collective-permute|all-reduce|reduce-scatter"
PER_ROW = {
    "temperature": np.float32([0.7, 0, 1.5] * 4),
    "top_k": np.int32([0, 50, 1500, 3] * 3),
    "top_p": np.float32([0.9] * 9 + [1, 0, 0.5]),
    "min_p": np.float32([0] * 10 + [0.1, 1e-3]),
}
SETTINGS = {
    "temperature": {"temperature": PER_ROW["temperature"], "softcap": 8.0},
    "known top k": {"top_k": 40, "top_p": 0.9, "num_classes": 2500},
    "per row": PER_ROW,
}


def logits_for(rng, dtype):
    """Beside every kind of row, there are two invalid ones and one with a single finite logit."""
    others = np.full((3, WIDTH), -np.inf, jnp.dtype(dtype))
    others[0], others[0, 2400], others[1, 1500] = 0, np.nan, 1
    return np.concatenate([every_kind(rng, WIDTH, dtype), others])


def run_split(f, x, how, spec):
    """Returns the results and the compiled program. `how` is a type of axis, or "axis_name"."""
    kind = AxisType.Explicit if how == "Explicit" else AxisType.Auto
    with jax.set_mesh(Mesh(jax.devices("cpu"), ("x",), axis_types=(kind,))):
        if how == "axis_name":
            f = jax.shard_map(partial(f, axis_name="x"), in_specs=(spec,), out_specs=P())
        x = jax.device_put(x, spec)
        compiled = jax.jit(f).lower(x).compile()
        return compiled(x), compiled.as_text()


@pytest.mark.parametrize("how", ["Auto", "Explicit"])
def test_split_rows_need_no_communication(how, rng):
    def f(x):
        draws = [
            jax_ops.sample(KEY, x, return_aux=True, **SETTINGS[name])
            for name in ("temperature", "per row")
        ]
        return draws, jax_ops.top_k(x, 5)

    x = logits_for(rng, "float32")
    got, text = run_split(f, x, how, P("x"))
    assert_close(got, jax.jit(f)(x))
    assert largest_transfer(text, ANY_COLLECTIVE) == 0


@pytest.mark.parametrize(
    ("how", "name", "dtype"),
    [
        ("Auto", "temperature", "float32"),
        ("Auto", "per row", "float32"),
        ("Explicit", "per row", "bfloat16"),
        ("axis_name", "known top k", "bfloat16"),
        ("axis_name", "per row", "float32"),
        exhaustive("Explicit", "known top k", "float32"),
        exhaustive("Explicit", "temperature", "float16"),
        exhaustive("axis_name", "temperature", "float16"),
    ],
)
def test_sample_with_split_classes(how, name, dtype, rng):
    f, x = partial(jax_ops.sample, KEY, return_aux=True, **SETTINGS[name]), logits_for(rng, dtype)
    got, text = run_split(f, x, how, P(None, "x"))
    assert_close(got, f(x), terms=1)
    assert ("top_k" in custom_calls(text)) == (name == "known top k")
    per_row = {
        "temperature": 4 * 6,
        "known top k": 4 * 40,
        "per row": WIDTH if how == "Auto" else 4 * 6,
    }
    assert 0 < largest_transfer(text, ANY_COLLECTIVE) <= ROWS * per_row[name]


@pytest.mark.parametrize("how", ["Auto", "Explicit", "axis_name"])
@pytest.mark.parametrize(("k", "num_classes"), [(30, 2010), exhaustive(1200, None)])
def test_top_k_with_split_classes(how, k, num_classes, rng):
    x = logits_for(rng, "bfloat16")
    got, text = run_split(
        partial(jax_ops.top_k, k=k, num_classes=num_classes), x, how, P(None, "x")
    )
    assert_same_bits(got, jax_ops.top_k(x[:, :num_classes], k))
    assert largest_transfer(text, ANY_COLLECTIVE) <= ROWS * 4 * k


@pytest.mark.parametrize(
    ("how", "rows", "classes"),
    [
        ("Auto", "x", None),
        ("Explicit", None, "x"),
        ("axis_name", None, "x"),
        exhaustive("Auto", None, "x"),
        exhaustive("Explicit", "x", None),
    ],
)
def test_lazy_logits(how, rows, classes, rng):
    def f(head, **options):
        logits = jax_ops.LazyLogits(*head, chunk_size=8)
        draws = jax_ops.sample(KEY, logits, return_aux=True, **PER_ROW, **options)
        return draws, jax_ops.top_k(logits, 6, **options)

    head = normal(rng, (ROWS, 16)), normal(rng, (16, WIDTH), scale=0.5)
    got, text = run_split(f, head, how, (P(rows), P(None, classes)))
    assert_close(got, jax.jit(f)(head), terms=1)
    gathers_chunks = (how, classes) == ("Auto", "x")
    assert largest_transfer(text, ANY_COLLECTIVE) <= (
        8 * WIDTH if gathers_chunks else ROWS * 24 * (rows is None)
    )


@pytest.mark.parametrize("check_vma", [False, exhaustive(True)])
def test_gradient_of_top_k_with_axis_name(check_vma, rng):
    x, mesh = normal(rng, (3, 40)), Mesh(jax.devices("cpu"), ("x",))
    top_k = partial(jax_ops.top_k, k=5, axis_name="x")
    split = jax.shard_map(
        top_k, mesh=mesh, in_specs=P(None, "x"), out_specs=P(), check_vma=check_vma
    )
    assert_close(*(jax.jit(with_gradients(f))(x) for f in (split, partial(jax.lax.top_k, k=5))))


def test_a_training_step_through_top_k_holds_no_whole_row(rng):
    hidden, kernel = normal(rng, (ROWS, 16)), normal(rng, (16, WIDTH))

    def step(kernel):
        return kernel - jax.grad(lambda w: jnp.mean(jax_ops.top_k(hidden @ w, 3)[0]))(kernel)

    got, text = run_split(step, kernel, "Auto", P(None, "x"))
    assert_close(got, jax.jit(step)(kernel))
    assert f",{WIDTH // 4}]" in text and f",{WIDTH}]" not in text


def test_axis_name_of_a_vmap(rng):
    def f(x, **options):
        return jax_ops.top_k(x, 3, **options), jax_ops.sample(KEY, x, top_k=9, **options)

    x = normal(rng, (3, 4, 50))
    got = jax.jit(jax.vmap(partial(f, axis_name="x"), 1, None, axis_name="x"))(x)
    assert_close(got, f(x.reshape(3, 200)))


def test_axis_name_beside_an_explicit_axis_of_rows(rng):
    x, f = (
        normal(rng, (4, 100)),
        partial(jax_ops.sample, KEY, top_p=0.9, top_k=np.int32([0, 5, 9, 50])),
    )
    mesh = Mesh(
        np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"), axis_types=(AxisType.Explicit,) * 2
    )
    with jax.set_mesh(mesh):
        split = jax.shard_map(
            partial(f, axis_name="y"), in_specs=P(None, "y"), out_specs=P(), axis_names={"y"}
        )
        got = jax.jit(split)(jax.device_put(x, P("x", "y")))
    assert_close(got, f(x))
