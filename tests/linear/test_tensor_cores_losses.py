"""The tensor-core routes with many ids, mixed options, float16, distillation and adapters."""

import operator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from support import assert_close, custom_calls, exhaustive, heads, normal, wide_dot
from support import references as ref
from support.heads import draw, draw_with_options
from support.routes import check_on_route, on_ampere_first, on_hopper_first
from support.strategies import generators

import jax_ops
from jax_ops._linear import plan
from jax_ops._linear.chunk_sizes import Chunks

rows = st.sampled_from([(1,), (3, 43), (300,)])
columns = st.sampled_from([5, 256, 601])
chunk_sizes = st.sampled_from([None, None, 100])
divergences = pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl"])


@on_hopper_first
@pytest.mark.parametrize(
    ("ids_per_row", "dtype"),
    [
        exhaustive(None, "bfloat16"),
        (129, "bfloat16"),
        exhaustive(2, "bfloat16"),
        exhaustive(256, "bfloat16"),
        exhaustive(3, "float16"),
    ],
)
@given(generators, rows, columns, chunk_sizes)
def test_log_probs(route, ids_per_row, dtype, rng, rows, columns, chunk_size):
    args, options = heads.draw_for_log_probs(rng, rows, 64, columns, dtype, ids_per_row)
    options["chunk_size"] = chunk_size
    targets = check_on_route(route, args, options, pair=heads.LOG_PROBS)
    # In one chunk the two passes share their matmul, and at most two small launches go with it.
    assert chunk_size or targets.count(f"head_forward_{route}") in (1, 3)


@on_ampere_first
@given(generators, rows, st.sampled_from([3, 136]), columns, chunk_sizes)
def test_float16(route, rng, rows, features, columns, chunk_size):
    args, options = draw_with_options(rng, rows, features, columns, "float16")
    check_on_route(route, args, options | {"chunk_size": chunk_size})


@on_hopper_first
@pytest.mark.parametrize("loss_scale", [2.0**-6, exhaustive(2.0**15)])
def test_float16_keeps_small_probabilities_at_any_loss_scale(route, loss_scale, rng):
    """The other classes' dlogits are below float16's range, but their sums over rows are not."""
    hidden, kernel, _, labels = draw(rng, (64,), 8, 2000, "float16", spread=0.5)
    args = hidden, kernel.astype(np.float32), None, labels
    options = {"compute_dtype": "float16", "reduction": "mean"}
    check_on_route(route, args, options, around=lambda f: lambda *xs: loss_scale * f(*xs), wrt=[1])


@on_hopper_first
@pytest.mark.parametrize("dtype", ["bfloat16", exhaustive("float16")])
@pytest.mark.parametrize(
    "pair", [(heads.ours, heads.reference), heads.LOG_PROBS], ids=["smoothing", "entropy"]
)
def test_a_cap_with_a_temperature_for_each_row(route, pair, dtype, rng):
    hidden, kernel, _, labels = draw(rng, (70,), 16, 300, dtype, spread=20)
    options = {"softcap": 30.0, "temperature": np.float32(np.exp(rng.uniform(-2, 4, 70)))}
    options |= {"return_entropy": True} if pair is heads.LOG_PROBS else {"label_smoothing": 0.25}
    targets = check_on_route(route, (hidden, kernel, None, labels), options, pair=pair)
    assert targets.count(f"head_forward_{route}") == targets.count("head_dlogits_of_softmax") == 1


@on_hopper_first
@pytest.mark.parametrize("softcap", [None, 50.0])
def test_confident_rows_keep_their_precision_at_any_id(route, softcap, rng):
    """Each row's argmax is its last id, and has all but 1e-6 of the probability."""
    logits, best = normal(rng, (4, 300), "bfloat16"), np.array([0, 70, 256, 299])
    logits[range(4), best] = 21
    args = jnp.eye(4, dtype="bfloat16"), logits, None, (best[:, None] + np.arange(-2, 1)) % 300
    options = {"return_entropy": True, "softcap": softcap}
    got = jax.jit(partial(heads.our_log_probs, **options))(*args)
    with jax.enable_x64():
        want = ref.log_probs(logits.astype(float), args[3], **options)
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, 1e-4)

    def entropy_of_other_ids(f):
        return lambda hidden, kernel, ids: f(hidden, kernel, ids[:, 0])[1]

    check_on_route(route, args, options, around=entropy_of_other_ids, pair=heads.LOG_PROBS, wrt=[1])


@pytest.mark.parametrize("route", ["ampere"], indirect=True)
@pytest.mark.parametrize(
    ("kept", "reduction"),
    [(0.3, "mean"), (0.9, "none"), exhaustive(0.3, "none"), exhaustive(0.9, "mean")],
)
def test_both_backward_passes_of_the_ampere_route(route, kept, reduction, rng):
    """With most rows kept XLA's matmuls run, and otherwise the route's own."""
    hidden, kernel, _, labels = draw(rng, (300,), 72, 301, "bfloat16")
    masked, kernel[:, 290:] = rng.permutation(300) >= 300 * kept, np.nan
    hidden[masked], labels = np.nan, np.where(masked, -100, labels % 290)
    options = {"num_classes": 290, "label_smoothing": 0.125, "reduction": reduction}
    if reduction == "mean":
        kernel, options = kernel.T, options | {"transpose_kernel": True, "chunk_size": 150}
    check_on_route(route, (hidden, kernel, np.zeros(301, np.float32), labels), options)


def check_distillation(
    student, teacher, labels=None, options=(), teacher_transposed=False, **others
):
    """Each model is (hidden, kernel, bias). Compares the student's gradients too."""
    options = dict(options)

    def ours(hidden, kernel, bias, teacher_hidden, teacher_kernel, teacher_bias):
        return jax_ops.linear_distillation_loss(
            *(hidden, kernel, teacher_hidden, teacher_kernel, labels),
            bias=bias,
            teacher_bias=teacher_bias,
            teacher_transpose_kernel=teacher_transposed,
            **options,
        )

    def reference(*arrays):
        teacher = heads.logits_of(*arrays[3:], teacher_transposed)

        def dense(logits, labels, **options):
            return ref.distillation_loss(logits, teacher, labels, **options)

        return heads.reference(*arrays[:3], labels, dense, **options)

    compiled = heads.compare(
        ours, reference, [*student, *teacher], [0, 1, 2], route="hopper", **others
    )
    assert custom_calls(compiled.as_text()).count("head_dlogits_of_divergence") == 1


def model(rng, rows, features, classes, dtype="bfloat16", spread=2):
    return *draw(rng, rows, features, classes, dtype, spread=spread)[:2], normal(rng, classes)


@pytest.mark.parametrize("divergence", ["forward_kl", exhaustive("reverse_kl")])
@pytest.mark.parametrize("dtype", ["bfloat16", exhaustive("float16")])
@given(generators, rows, st.sampled_from([(3, 70), (136, 8)]), columns, chunk_sizes)
def test_distillation(route, divergence, dtype, rng, rows, widths, columns, chunk_size):
    (hidden, kernel, bias, labels), drawn = draw_with_options(rng, rows, widths[0], columns, dtype)
    shared = "reduction", "num_classes", "softcap", "temperature", "weights", "transpose_kernel"
    options = {name: drawn[name] for name in (*shared, "compute_dtype") if name in drawn}
    options |= {"divergence": divergence, "label_weight": float(rng.choice([0, 0.25]))}
    options |= {"teacher_softcap": rng.choice([None, 5.0]), "chunk_size": chunk_size}
    teacher_hidden, table, teacher_bias = model(rng, rows, widths[1], columns, dtype)
    teacher_hidden[np.isnan(hidden[..., 0])], table[:, options["num_classes"] :] = np.nan, np.nan
    transposed = bool(rng.integers(2))
    check_distillation(
        (hidden, kernel, np.zeros(columns, np.float32) if bias is None else bias),
        (teacher_hidden, table.T if transposed else table, teacher_bias),
        labels,
        options,
        transposed,
    )


@divergences
@pytest.mark.parametrize(
    ("spreads", "difference"),
    [((2, 2), 1e-2), ((0.1, 10), None), exhaustive((10, 0.1), None), exhaustive((20, 20), None)],
    ids=["close", "flat and peaked", "peaked and flat", "both peaked"],
)
def test_distillation_keeps_its_precision(route, divergence, spreads, difference, rng):
    student, teacher = (model(rng, (40,), 16, 600, spread=spread) for spread in spreads)
    if difference:
        teacher = *student[:2], student[2] + difference * teacher[2]
    limits = (2e-6 if difference else 2e-3), 5e-3
    check_distillation(student, teacher, None, {"divergence": divergence}, limits=limits)


@divergences
def test_equal_models_give_exactly_zero(route, divergence, rng):
    hidden, kernel, bias = model(rng, (130,), 24, 600, spread=5)
    bias[:300], options = -np.inf, {"temperature": 0.7, "softcap": 30.0, "teacher_softcap": 30.0}

    def loss(*student):
        return jax_ops.linear_distillation_loss(
            *(*student[:2], hidden, kernel.T),
            bias=student[2],
            teacher_bias=bias,
            teacher_transpose_kernel=True,
            divergence=divergence,
            reduction="sum",
            **options,
        )

    f = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    assert [x.route for x in jax_ops.explain(f, hidden, kernel, bias)] == [route]
    assert not any(np.any(x) for x in jax.tree.leaves(f(hidden, kernel, bias)))


@divergences
def test_distillation_with_masked_classes_and_nan(route, divergence, rng):
    """The results are those of the dense loss, whose edge cases test_distillation.py checks."""

    def both(f, student, teacher):
        options = {"divergence": divergence, "label_weight": 0.25}
        losses, pullback = jax.vjp(lambda x: f(x, teacher, np.array([1]), **options), student)
        return losses, pullback(jnp.ones(1))[0]

    def linear(student, teacher, labels, **options):
        head = jnp.zeros((1, 8), "bfloat16"), jnp.zeros((8, 300), "bfloat16")
        return jax_ops.linear_distillation_loss(
            *head, *head, labels, bias=student, teacher_bias=teacher, **options
        )

    def dense(student, teacher, *args, **options):
        return jax_ops.distillation_loss(student[None], teacher[None], *args, **options)

    programs = [jax.jit(partial(both, f)) for f in (linear, dense)]
    some, last_tile, inf = slice(5, 9), slice(256, None), np.inf
    for classes, values in [
        (some, (-inf, -inf)),
        (some, (-inf, 0)),
        (some, (0, -inf)),
        (some, (-inf, -200)),
        (some, (-200, -inf)),
        (some, (-1e9, -1e9)),
        (some, (-1e6, 0)),
        (some, (0, -1e6)),
        (last_tile, (-inf, 0)),
        (last_tile, (0, -inf)),
        (last_tile, (-200, -inf)),
        (some, (np.nan, 0)),
        (some, (0, np.nan)),
        (some, (0, inf)),
        (slice(None), (0, -inf)),
    ]:
        logits = normal(rng, (2, 300))
        logits[:, classes] += np.float32(values)[:, None]
        (loss, gradient), (want, dwant) = (program(*logits) for program in programs)
        np.testing.assert_allclose(loss, want, 1e-4, err_msg=str(values))
        scale = np.abs(dwant).max(where=np.isfinite(dwant), initial=0)
        np.testing.assert_allclose(gradient, dwant, 0, 1e-2 * scale, err_msg=str(values))


@pytest.mark.parametrize(
    ("emulated_route", "loss"),
    [
        ("hopper", "distillation"),
        ("ampere", "many ids"),
        exhaustive("hopper", "many ids"),
        exhaustive("hopper", "float16"),
        exhaustive("ampere", "float16"),
    ],
    indirect=["emulated_route"],
)
def test_a_split_vocabulary(emulated_route, loss, rng):
    options = {"vocabulary_axes": "y", "num_classes": 590, "softcap": 30.0, "temperature": 0.7}
    student = model(rng, (4, 9), 8, 601, "float16" if loss == "float16" else "bfloat16")
    labels, student[1][:, 590:] = rng.integers(0, 590, (4, 9)), np.nan
    labels[0] = -100
    with jax.set_mesh(Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"))):
        place = {"place": lambda xs: jax.device_put(xs, P())}
        if loss == "distillation":
            options |= {"divergence": "reverse_kl", "label_weight": 0.25, "reduction": "mean"}
            check_distillation(student, model(rng, (4, 9), 16, 601), labels, options, **place)
        elif loss == "many ids":
            args, pair = (*student, rng.integers(0, 590, (4, 9, 40))), heads.LOG_PROBS
            check_on_route(emulated_route, args, options | {"return_entropy": True}, pair=pair)
        else:
            check_on_route(emulated_route, (*student, labels), options | {"label_smoothing": 0.125})


@on_ampere_first
@pytest.mark.parametrize(
    ("wrt", "transposed", "chunk_size"),
    [([0, 2, 3], False, None), exhaustive([3], True, 30), exhaustive([0, 1, 2, 3], True, 30)],
    ids=["a frozen kernel", "only the adapter", "everything"],
)
def test_an_adapter(route, wrt, transposed, chunk_size, monkeypatch, rng):
    hidden, kernel, _, labels = draw(rng, (70,), 20, 300, "bfloat16")
    low_rank, up, _, _ = draw(rng, (70,), 4, 300, "bfloat16")
    labels[:30] = -100

    def loss(operators, call, hidden, kernel, low_rank, up):
        def logits():
            return wide_dot(hidden, kernel.T if transposed else kernel) + wide_dot(low_rank, up)

        options = {"reduction": "mean", "label_smoothing": 0.125}
        return operators.softmax_cross_entropy(call(logits), labels, **options)

    if chunk_size:
        monkeypatch.setattr(plan.chunk_sizes, "for_tensor_cores", lambda *_: Chunks(chunk_size))
    ours, dense = partial(loss, jax_ops, jax_ops.lazy_logits), partial(loss, ref, operator.call)
    arrays = [hidden, kernel.T if transposed else kernel, low_rank, up]
    heads.compare(ours, dense, arrays, wrt, route=route)


@on_hopper_first
def test_a_nan_row_in_float16_spoils_no_other_row(route, rng):
    hidden, kernel, _, labels = draw(rng, (5,), 8, 300, "float16")
    f = jax.jit(jax.grad(lambda hidden: heads.ours(hidden, kernel, None, labels).sum()))
    want = np.array(f(hidden))
    hidden[2] = want[2] = np.nan
    assert_close(f(hidden), want, 2e-3, terms=0.1)
