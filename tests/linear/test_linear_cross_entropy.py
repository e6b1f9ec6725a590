from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, check, heads, normal
from support import references as ref

from jax_ops import linear_cross_entropy as loss
from jax_ops._linear import chunk_sizes
from jax_ops._linear.head import Head


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(
    ("rows", "chunk_size"),
    [((), 1), ((13,), None), ((13,), 1), ((13,), 5), ((3, 7), 4), ((8,), 99)],
)
def test_chunk_sizes(rows, chunk_size, reduction, rng):
    options = {"softcap": 5.0, "reduction": reduction, "return_aux": True}
    check(
        partial(loss, chunk_size=chunk_size, **options),
        lambda hidden, kernel, labels: ref.softmax_cross_entropy(
            hidden @ kernel, labels, **options
        ),
        normal(rng, (*rows, 6)),
        normal(rng, (6, 301)),
        rng.integers(0, 301, rows, np.int32),
    )


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_unreduced_losses_take_any_cotangent(chunk_size):
    def f(hidden):
        return loss(hidden, jnp.eye(2), [0, 0], chunk_size=chunk_size) @ jnp.array([0.0, 2.0])

    assert jax.grad(f)(jnp.zeros((2, 2))).tolist() == [[0, 0], [-1, 1]]


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_sums_across_chunks_are_in_float32(reduction):
    """In bfloat16, a sum of halves stops growing at 128."""

    def f(kernel, bias):
        hidden, labels = jnp.ones((1024, 1), jnp.bfloat16), np.zeros(1024, int)
        return loss(hidden, kernel, labels, bias=bias, chunk_size=1, reduction=reduction).sum()

    dkernel, dbias = jax.grad(f, (0, 1))(
        jnp.zeros((1, 2), jnp.bfloat16), jnp.zeros(2, jnp.bfloat16)
    )
    assert dkernel.tolist() == [dbias.tolist()] == [[-512, 512]]


def test_mixed_dtypes(rng):
    check(
        partial(loss, chunk_size=4, reduction="mean"),
        lambda h, kernel, y: ref.softmax_cross_entropy(h @ kernel, y, reduction="mean"),
        normal(rng, (9, 6), "bfloat16"),
        normal(rng, (6, 30)),
        np.arange(9, dtype=np.int32),
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(("labels", "weights"), [([1, -100], None), ([1, 1], [1, 0])])
def test_masked_nan_row_spoils_no_gradient(labels, weights, reduction):
    def gradients(last_row):
        def f(hidden, kernel):
            return loss(hidden, kernel, labels, weights=weights, reduction=reduction).sum()

        return jax.grad(f, (0, 1))(jnp.array([[1.0, 2.0], last_row]), jnp.eye(2))

    assert_close(gradients([np.nan, np.inf]), gradients([0.0, 0.0]))


@pytest.mark.parametrize("level", [-100, 100])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_bfloat16_logits_far_from_zero(level, reduction, rng):
    args = heads.draw(rng, (200,), 512, 3001, "bfloat16", level, spread=4)
    heads.check_head(args, {"reduction": reduction})


@pytest.mark.parametrize(
    ("logits_dtype", "expected"), [(None, 0.632599), ("float32", 0.632599), ("bfloat16", 0.693147)]
)
def test_logits_are_rounded_only_on_request(logits_dtype, expected):
    hidden, kernel = jnp.bfloat16([[1, 1]]), jnp.bfloat16([[32, 32], [0.125, 0]])
    assert_close(loss(hidden, kernel, [0], logits_dtype=logits_dtype), np.array([expected]))


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize(
    ("logit", "expected", "slope"), [(18, 1.523e-8, 1.523e-8), (-100, 100, 1), (-1000, 1000, 1)]
)
def test_a_label_far_from_the_other_class(logit, expected, slope, reduction):
    def f(kernel):
        return loss(jnp.bfloat16([[1]]), kernel, [0], reduction=reduction).sum()

    got = jax.value_and_grad(f)(jnp.bfloat16([[logit, 0]]))
    assert_close(got, (expected, np.array([[-slope, slope]])))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_every_row_ignored(reduction):
    def f(hidden, kernel):
        return loss(hidden, kernel, [-100] * 5, chunk_size=2, reduction=reduction).sum()

    got = jax.value_and_grad(f, (0, 1))(jnp.full((5, 2), np.nan), jnp.eye(2))
    assert not any(np.any(x) for x in jax.tree.leaves(got))


def test_a_master_kernel_gets_float32_sums():
    """301 halves, which bfloat16 cannot hold."""

    def f(kernel):
        hidden, labels = jnp.ones((301, 1)), np.zeros(301, int)
        return loss(hidden, kernel, labels, compute_dtype=jnp.bfloat16, reduction="sum")

    assert jax.grad(f)(jnp.zeros((1, 2))).tolist() == [[-150.5, 150.5]]


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_kernel_gradient_that_comes_last(reduction, rng):
    """With few rows and many features, the chunks carry no sum."""
    hidden, kernel, _, labels = heads.draw(rng, (150,), 80, 6000, "bfloat16")
    labels[::3], bias = -100, normal(rng, 6000)
    heads.check_head((hidden, kernel, bias, labels), {"reduction": reduction})


@pytest.fixture
def rows_multiplied(monkeypatch):
    """The number of rows in each product that has made logits."""
    counts, logits = [], Head.logits

    def note(x):
        counts.append(len(x))
        return x

    def counted(head):
        x = logits(head)
        return jax.pure_callback(note, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    monkeypatch.setattr(Head, "logits", counted)
    yield counts
    jax.clear_caches()


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("gradient", [False, True], ids=["value", "gradient"])
def test_masked_rows_cost_no_product(reduction, gradient, rows_multiplied, rng, monkeypatch):
    # A GPU would take so few rows in one chunk.
    for least in (
        chunk_sizes.MIN_CHUNK_BYTES,
        chunk_sizes.MIN_MATMUL_ROWS,
        chunk_sizes.MIN_ACCUMULATING_ROWS,
    ):
        monkeypatch.setitem(least, "cuda", least["cpu"])
    # With up to 512 float32 features, it would also do so for the gradient of an unreduced loss.
    hidden, kernel, _, labels = heads.draw(rng, (4, 256), 520, 4096, "float32")

    def f(hidden, kernel, labels, weights):
        return loss(hidden, kernel, labels, weights=weights, reduction=reduction).sum()

    f = jax.jit(jax.grad(f, (0, 1)) if gradient else f)
    program = f.lower(hidden, kernel, labels, labels > 0).compile()
    for kept in 0, 100, 600, 1024:
        masked, by_weight = rng.permutation(1024).reshape(4, 256) >= kept, labels % 2 == 0
        given = np.where(masked & ~by_weight, -100, labels), ~(masked & by_weight)
        rows_multiplied.clear()
        jax.block_until_ready(program(hidden, kernel, *given))
        # XLA cannot merge two callbacks, so here an unreduced loss repeats its first product.
        passes = 2 if gradient and reduction == "none" else 1
        assert kept <= sum(rows_multiplied) / passes < kept + 0.15 * 1024


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_rows_of_weight_zero_still_give_what_is_asked_of_them(reduction, rng):
    hidden, kernel, _, labels = heads.draw(rng, (9,), 4, 7, "float32")

    def f(loss, hidden, weights, **options):
        return loss(hidden, kernel, None, labels, weights=weights, chunk_size=2, **options)

    weights = np.float32([0, 1, 0] * 3)
    for options in {"reduction": reduction}, {"reduction": reduction, "return_aux": True}:
        ours, expected = (partial(f, g, **options) for g in (heads.ours, heads.reference))
        check(ours, expected, hidden, weights, wrt=[0] if "return_aux" in options else None)


def lowered(f, hidden=(4096, 16), columns=8192, wrt=(0, 1), dtype="float32"):
    args = (
        jnp.zeros(hidden, dtype),
        jnp.zeros((hidden[-1], columns), dtype),
        jnp.zeros(hidden[:-1], int),
    )
    return jax.jit(jax.value_and_grad(f, wrt) if wrt else f).lower(*args)


def memory(lowered):
    return lowered.compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("reduction", "wrt", "products"),
    [("mean", (0, 1), 3), ("none", (0, 1), 4), ("mean", (0,), 2), ("mean", (), 1)],
)
def test_matrix_products_and_memory(reduction, wrt, products):
    program = lowered(lambda *xs: loss(*xs, chunk_size=128, reduction=reduction).sum(), wrt=wrt)
    assert program.as_text().count("stablehlo.dot_general") == products
    # cuBLAS takes a workspace of 32 MiB, whatever the sizes.
    assert memory(program) < 4096 * 8192 * 4 / 3


def products_in(program):
    """On a GPU, XLA has other names for them."""
    return program.compile().as_text().count(" dot(")


@pytest.mark.parametrize(("rows", "products"), [(8, 3), (2**17, 3), (2**17 + 1, 4)])
def test_unreduced_losses_keep_their_logits_up_to_4_gib(rows, products):
    with jax.default_device(jax.devices("cpu")[0]):
        assert products_in(lowered(lambda *xs: loss(*xs).sum(), (rows, 4))) == products


@pytest.mark.parametrize("chunk_size", [None, 512])
def test_a_scan_keeps_the_logits_of_one_step(chunk_size):
    def f(hidden, kernel, labels):
        def step(rows):
            return loss(rows[0], kernel, rows[1], chunk_size=chunk_size)

        return jax.lax.map(step, (hidden, labels)).sum()

    assert memory(lowered(f, (32, 512, 16))) < 32 * 512 * 8192 * 4 / 4


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_vmap_over_rows_takes_the_memory_of_a_flat_batch(reduction):
    f, sizes = partial(loss, reduction=reduction), {"hidden": (32, 64, 256)}
    flat = lowered(lambda *xs: f(*xs).mean(), **sizes)
    mapped = lowered(lambda *xs: jax.vmap(f, (0, None, 0))(*xs).mean(), **sizes)
    assert memory(mapped) < 1.1 * memory(flat) + 256 * 8192 * 4


@pytest.mark.parametrize("shares", [[2, 2, 2], [1, 0, 3]], ids=["equal", "unequal"])
def test_mapped_means_make_their_logits_again_only_for_unequal_shares(shares, rows_multiplied, rng):
    def around(f):
        return lambda *xs: jax.vmap(f, (0, None, None, 0))(*xs) @ np.float32(shares)

    hidden, kernel, _, labels = heads.draw(rng, (3, 8), 4, 9, "float32")
    args = hidden, kernel, normal(rng, 9), labels
    program = heads.check_head(args, {"reduction": "mean", "chunk_size": 4}, around)
    rows_multiplied.clear()
    jax.block_until_ready(program(*args))
    assert sum(rows_multiplied) == 24 + (16 if 0 in shares else 0)


def test_a_tied_table_is_never_transposed():
    def f(hidden, table):
        labels = np.zeros(64, int)
        return loss(hidden, table, labels, transpose_kernel=True, chunk_size=8, reduction="mean")

    program = jax.jit(jax.grad(f, (0, 1))).lower(jnp.zeros((64, 16)), jnp.zeros((104, 16)))
    assert "16x104" not in program.as_text()
