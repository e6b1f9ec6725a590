"""The linear loss's own layouts: what moves between devices, and how often."""

import math
import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, exhaustive, with_gradients
from support.heads import check_head, compare, draw, draw_with_options, ours, reference

import jax_ops

pytestmark = pytest.mark.jax_dependent

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
ROWS, FEATURES, COLUMNS = (8, 24), 32, 200
SHARD = math.prod(ROWS) // 4


def mesh_of(shape, kind):
    return Mesh(np.reshape(jax.devices("cpu"), shape), ("x", "y"), axis_types=(kind, kind))


def collectives(hlo):
    """Those of more than two values a row: their kind, their size, and whether a loop has them."""
    entry = hlo.index("\nENTRY")
    pattern = r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\("
    return sorted(
        (found[2], size, found.start() < entry)
        for found in re.finditer(pattern, hlo)
        for shape in re.findall(r"\[([\d,]+)\]", found[1])
        if (size := math.prod(map(int, shape.split(",")))) > 2 * math.prod(ROWS)
    )


def rows_of_logits(hlo, columns):
    return {int(rows) for rows in re.findall(rf"f32\[(\d+),{columns}\]\S* custom-call", hlo)}


def skips_masked_rows(hlo):
    """The formula's loop has a fixed trip count. That of the package's own depends on the mask."""
    return any("known_trip_count" not in loop for loop in re.findall(r" while\(.*", hlo))


def placer(mesh, rows, kernel):
    def place(arrays):
        specs = P(rows), kernel, *[P()] * (len(arrays) - 3), P(rows)
        return jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])

    return place


@pytest.mark.parametrize(
    ("shape", "kind", "kernel", "options"),
    [
        ((4, 1), AUTO, P(), {}),
        ((4, 1), AUTO, P("x"), {"reduction": "none"}),
        ((1, 4), AUTO, P(None, "y"), {}),
        ((2, 2), AUTO, P("y"), {"vocabulary_axes": ()}),
        ((4, 1), EXPLICIT, P(), {"reduction": "sum"}),
        ((2, 2), EXPLICIT, P(None, ("x", "y")), {}),
    ],
    ids=lambda x: str(x).replace(" ", ""),
)
def test_data_parallel_and_fsdp(shape, kind, kernel, options, rng):
    args, mesh = draw(rng, ROWS, FEATURES, COLUMNS, "float32"), mesh_of(shape, kind)
    args[3][:3] = -100  # The devices' loops have different lengths.
    options = {"reduction": "mean", "chunk_size": 64} | options
    with jax.set_mesh(mesh):
        hlo = check_head(args, options, place=placer(mesh, ("x", "y"), kernel)).as_text()
    whole = FEATURES * COLUMNS
    gathers = [("all-gather", whole, False)] * any(kernel)
    assert collectives(hlo) == [*gathers, ("all-reduce", whole, False)]
    assert rows_of_logits(hlo, COLUMNS) == {16}


@pytest.mark.parametrize("chunk_size", [None, 64])
def test_in_shardings_alone(chunk_size, rng):
    hidden, kernel, _, labels = draw(rng, ROWS, FEATURES, COLUMNS, "float32")
    f = jax.value_and_grad(
        lambda h, k, y: ours(h, k, None, y, chunk_size=chunk_size, reduction="mean"), (0, 1)
    )
    split = NamedSharding(mesh_of((2, 2), AUTO), P(("x", "y")))
    compiled = jax.jit(f, in_shardings=split).lower(hidden, kernel, labels).compile()
    assert_close(compiled(hidden, kernel, labels), jax.jit(f)(hidden, kernel, labels), 3e-5)
    hlo, whole = compiled.as_text(), kernel.size
    assert collectives(hlo) == [("all-gather", whole, False), ("all-reduce", whole, False)]
    assert rows_of_logits(hlo, COLUMNS) == {16 if chunk_size else SHARD}


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("seed", [0, 1, exhaustive(2)])
def test_split_vocabulary_stays_split(kind, seed):
    rng, mesh = np.random.default_rng([seed, kind == AUTO]), mesh_of((2, 2), kind)
    args, options = draw_with_options(rng, ROWS, FEATURES, COLUMNS, "float32")
    options |= {
        "chunk_size": [None, 40, 40][seed],
        "vocabulary_axes": "y" if kind == AUTO else None,
    }
    kernel = P("y") if "transpose_kernel" in options else P(None, "y")
    with jax.set_mesh(mesh):
        hlo = check_head(args, options, place=placer(mesh, "x", kernel)).as_text()
    sums = {2 * SHARD * FEATURES, FEATURES * COLUMNS // 2}
    assert set(collectives(hlo)) == {("all-reduce", size, False) for size in sums}


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_vmap_over_split_rows(kind, rng):
    args, mesh = draw(rng, ROWS, FEATURES, COLUMNS, "float32"), mesh_of((4, 1), kind)
    with jax.set_mesh(mesh):
        compiled = check_head(
            args,
            {"reduction": "mean", "chunk_size": 64},
            around=lambda f: jax.vmap(f, (0, None, 0)),
            place=placer(mesh, "x", P()),
        )
    assert {found[:2] for found in collectives(compiled.as_text())} == {
        ("all-reduce", args[1].size)
    }


@pytest.mark.parametrize("shares", [1.0, np.arange(4.0)], ids=["equal", "unequal"])
def test_vmap_of_sums_in_a_shard_map_over_one_axis(shares, rng):
    hidden, kernel, _, labels = draw(rng, ROWS, FEATURES, COLUMNS, "float32")

    def total(loss, hidden, kernel, labels):
        each = jax.vmap(lambda h, y: loss(h, kernel, None, y, reduction="sum"))(hidden, labels)
        return (each.reshape(-1, 4) * shares).sum()

    sharded = jax.shard_map(
        lambda *xs: jax.lax.psum(total(ours, *xs), "x"),
        in_specs=(P("x"), P(), P("x")),
        out_specs=P(),
        axis_names={"x"},
    )
    with jax.set_mesh(mesh_of((2, 2), AUTO)):
        compare(sharded, partial(total, reference), [hidden, kernel, labels])


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_unreduced_losses_take_three_products_and_one_gather(kind, rng):
    args, mesh = draw(rng, (8, 128), FEATURES, 4096, "float32"), mesh_of((4, 1), kind)
    args[3][:3] = -100
    with jax.set_mesh(mesh):
        hlo = check_head(args, {}, place=placer(mesh, "x", P("x"))).as_text()
    assert (hlo.count(" dot("), hlo.count(" all-gather(")) == (3, 1)


TABLES = {
    "replicated": P(),
    "FSDP": P("x"),
    "FSDP over both axes": P(("x", "y")),
    "tensor parallel": P(None, "y"),
    "FSDP and tensor parallel": P("x", "y"),
}


@pytest.mark.parametrize(
    ("table", "columns"),
    [(name, columns) for name in TABLES for columns in (40, 1000)]
    + [("replicated", 1001), ("FSDP", 1001), ("FSDP and tensor parallel", 1002)],
)
@pytest.mark.parametrize("reduction", ["mean", exhaustive("none")])
def test_several_auto_axes_get_a_layout(table, columns, reduction, rng, capfd):
    """A small vocabulary splits the rows over all axes, and a large one the classes."""
    args, mesh = draw(rng, ROWS, FEATURES, columns, "float32"), mesh_of((2, 2), AUTO)
    args[3][:3] = -100
    options = {"reduction": reduction, "chunk_size": 64, "label_smoothing": 0.125}
    with jax.set_mesh(mesh):
        hlo = check_head(args, options, place=placer(mesh, "x", TABLES[table])).as_text()
    local_columns = {40: 40, 1000: 250, 1001: 256, 1002: 501}[columns]
    assert rows_of_logits(hlo, local_columns) == {{40: 16, 1002: 32}.get(columns, 64)}
    assert skips_masked_rows(hlo)
    assert not any(in_loop for *_, in_loop in collectives(hlo))
    assert "rematerialization" not in capfd.readouterr().err
    if table.endswith("parallel") and columns >= 1000:
        assert max(size for _, size, _ in collectives(hlo)) <= args[1].size // 2


@pytest.mark.parametrize(
    ("shape", "rows", "options"),
    [((4, 1), (3, 7), {}), ((2, 2), (3, 7), {"vocabulary_axes": "y"}), ((2, 2), (2, 100), {})],
    ids=str,
)
def test_axes_that_divide_no_rows_split_an_odd_vocabulary(shape, rows, options, rng):
    args, drawn = draw_with_options(rng, rows, FEATURES, 101, "float32")
    with jax.set_mesh(mesh_of(shape, AUTO)):
        hlo = check_head(args, drawn | options | {"chunk_size": 8}).as_text()
    assert skips_masked_rows(hlo)


@pytest.mark.parametrize("divergence", ["reverse_kl", exhaustive("jsd")])
def test_a_teacher_with_an_odd_vocabulary_follows_the_layout(divergence, rng):
    student, teacher = (draw(rng, ROWS, width, 1001, "float32") for width in (FEATURES, 8))
    options = {"divergence": divergence, "reduction": "mean", "label_weight": 0.5}

    def f(hidden, kernel):
        return jax_ops.linear_distillation_loss(hidden, kernel, *teacher[:2], student[3], **options)

    expected = jax.jit(with_gradients(f))(*student[:2])
    with jax.set_mesh(mesh_of((2, 2), AUTO)):
        placed = jax.device_put(student[:2], P("x"))
        assert_close(jax.jit(with_gradients(f))(*placed), expected, 1e-4)


@pytest.mark.parametrize("axes", ["z", ("y", "y"), [1]], ids=str)
def test_vocabulary_axes_must_be_the_meshs(axes):
    refusal = pytest.raises((TypeError, ValueError), match=r"^vocabulary_axes")
    with jax.set_mesh(mesh_of((2, 2), AUTO)), refusal:
        ours(np.ones((4, 2)), np.ones((2, 4)), None, [0] * 4, vocabulary_axes=axes)
