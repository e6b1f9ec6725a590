"""lazy_logits reads the head from a program, and leaves the rest of that program as it was."""

import inspect
import operator
import re
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, note
from jax.ad_checkpoint import checkpoint_name
from support import assert_close, assert_same_bits, check, normal, probe, wide_dot, widened
from support import references as ref
from support.drawn_heads import Head
from support.draws import draw_transcripts
from support.strategies import generators

import jax_ops
from jax_ops import lazy_logits
from jax_ops._lazy import consumers

pytestmark = pytest.mark.jax_dependent

RNG = np.random.default_rng(0)
H, W, B = normal(RNG, (3, 5, 4)), normal(RNG, (4, 11)), normal(RNG, 11)
LABELS = RNG.integers(0, 8, (3, 5))


def assert_fused(monkeypatch):
    monkeypatch.setattr(jax_ops.LazyLogits, "materialize", lambda _: pytest.fail("materialized"))


def check_drawn(heads, loss, is_fused=True):
    """`loss(operators, *logits)`, on lazy logits in float32 and on dense ones in float64."""
    note(str([head.names for head in heads]))
    parameters = [head.parameters for head in heads]

    def run(operators, call, parameters):
        logits = [call(*pair) for pair in zip(heads, parameters, strict=True)]
        results = loss(operators, *logits)
        return probe(results), results

    with jax.enable_x64():
        dense = jax.jit(jax.grad(partial(run, ref, operator.call), has_aux=True))(
            widened(parameters)
        )
        logits = jax.jit(heads[0].__call__)(widened(parameters[0]))
    with pytest.MonkeyPatch.context() as monkeypatch:
        if is_fused:
            assert_fused(monkeypatch)
        got = jax.jit(jax.grad(partial(run, jax_ops, lazy_logits), has_aux=True))(parameters)
    # The terms of a gradient, and the rounding errors of the logits, grow with the logits.
    size = max(1, np.abs(np.asarray(logits)[np.isfinite(logits)]).max())
    assert_close(got, dense, 1e-4, terms=size)
    array = jax.jit(lambda p: lazy_logits(heads[0], p).materialize())(parameters[0])
    assert_close(array, logits, 1e-5, terms=size)


def some(rng, **options):
    return {name: value for name, value in options.items() if rng.random() < 0.4}


def is_masked(head):
    return not np.isfinite(jax.jit(head.__call__)(head.parameters)).all()


@given(generators)
def test_any_head_in_the_cross_entropy(rng):
    head = Head(rng)
    *rows, classes = head.shape
    options = some(
        rng,
        temperature=rng.uniform(0.5, 2, rows).astype(np.float32),
        weights=rng.integers(0, 3, rows).astype(np.float32),
        class_weights=rng.uniform(0.5, 2, classes).astype(np.float32),
        num_classes=classes - 1,
        reduction="mean",
        z_loss=2.0**-8,
        softcap=4.0,
        label_smoothing=0.0 if is_masked(head) else 0.125,
    )
    labels = rng.integers(0, 8, rows)
    is_fused = not ("softcap" in options and "tanh" in head.names)
    check_drawn([head], lambda ops, x: ops.softmax_cross_entropy(x, labels, **options), is_fused)


@given(generators)
def test_any_head_in_log_probs(rng):
    head = Head(rng)
    rows = head.shape[:-1]
    options = some(rng, temperature=0.7, mask=rng.random(rows) < 0.7, return_entropy=True)
    ids = rng.integers(0, 8, (*rows, *[3] * rng.integers(2)))
    check_drawn([head], lambda ops, x: ops.log_probs(x, ids, **options))


@pytest.mark.exhaustive
@given(generators)
def test_any_heads_in_distillation(rng):
    heads = [Head(rng, (2, 3), 18, allows_masks=False) for _ in range(2)]
    options = some(rng, temperature=2.0, divergence="jsd", num_classes=15, reduction="sum")
    is_fused = not any(
        "traced" in name and "tanh" in head.names[:i]
        for head in heads
        for i, name in enumerate(head.names)
    )
    check_drawn(heads, lambda ops, x, y: ops.distillation_loss(x, y, **options), is_fused)


@pytest.mark.exhaustive
@given(generators)
def test_any_head_in_the_transducer(rng):
    head, transcripts = Head(rng, (2, 3, 3), 18), draw_transcripts(rng, 2, 3, 2, 8)
    check_drawn([head], lambda ops, x: ops.rnnt_loss(x, *transcripts))


def check_head(head, *arrays):
    def loss(operators, call, *arrays):
        return operators.softmax_cross_entropy(call(head, *arrays), LABELS, reduction="sum")

    check(partial(loss, jax_ops, lazy_logits), partial(loss, ref, operator.call), *arrays, terms=1)


@pytest.mark.parametrize("s", [1.7, -0.6, 0])
@pytest.mark.parametrize(
    "head",
    [
        lambda h, w, b, s: 30 * jnp.tanh(s * (h @ w) / 30),
        lambda h, w, b, s: s * jnp.tanh(h @ w + b),
        lambda h, w, b, s: s * (h @ w + b),
    ],
    ids=["under a cap", "after a cap", "alone"],
)
def test_a_learned_factor(head, s, monkeypatch):
    assert_fused(monkeypatch)
    check_head(head, H, W, B, np.float32(s))


def test_a_mask_before_a_cap_becomes_finite_and_may_be_a_label():
    check_head(lambda h, w: -2 * jnp.tanh(jnp.where(np.arange(11) != 3, h @ w, -jnp.inf)), H, W)


def test_a_mask_that_a_negative_factor_turns_to_plus_infinity_gives_nan():
    def head(s):
        return s * jnp.where(np.arange(11) < 9, jnp.tanh(H @ jnp.asarray(W)), -jnp.inf)

    loss = jax.jit(lambda s: jax_ops.softmax_cross_entropy(lazy_logits(head, s), LABELS))
    assert np.isnan(loss(-1.0)).all() and np.isfinite(loss(1.0)).all()


def test_a_masked_row_of_nan_leaves_a_learned_factor_alone():
    def loss(call, s):
        logits = call(lambda: jnp.take(jnp.dot(H, W) * s, np.array([0, 1, 99]), 0))
        return jax_ops.softmax_cross_entropy(logits, LABELS, weights=[[1.0], [1], [0]]).sum()

    assert_close(
        *(jax.grad(partial(loss, call))(0.7) for call in (lazy_logits, operator.call)), 1e-4
    )


@pytest.mark.parametrize(
    "head",
    [
        lambda h, w, s: wide_dot(h, w) * s,
        lambda h, w, s: wide_dot(h, w) + 64 * wide_dot(4096 * h[..., :2], w[:2] / 4096) * (s + 1),
    ],
    ids=["a tiny factor", "a large adapter"],
)
def test_a_factor_does_not_leave_the_range_of_float16(head):
    def loss(call, s):
        logits = call(head, jnp.asarray(H, np.float16), jnp.asarray(W, np.float16), s)
        return jax_ops.softmax_cross_entropy(logits, LABELS, reduction="mean")

    got, want = (
        jax.value_and_grad(partial(loss, call))(1e-6) for call in (lazy_logits, operator.call)
    )
    assert_close(got, want, 1e-4)


def test_projections_whose_rows_broadcast():
    check_head(lambda h, w, v: h[:, :1] @ w + jnp.cos(h[:1]) @ v, H, W, W[::-1])


@pytest.mark.parametrize(
    ("operation", "head"),
    [
        ("relu", lambda x: jax.nn.relu(x)),
        ("log_softmax", lambda x: jax.nn.log_softmax(x)),
        ("exp", lambda x: jnp.exp(x) + B),
        ("convert_element_type", lambda x: x.astype(int)),
        ("convert_element_type", lambda x: x.astype(int).astype(float)),
        ("convert_element_type", lambda x: x.astype(jnp.float8_e4m3fn).astype(float)),
        ("tanh", lambda x: jnp.tanh(30 * jnp.tanh(x / 30))),
        ("add", lambda x: jnp.tanh(x) + B),
        ("add", lambda x: jnp.tanh(x) + x),
        ("add", lambda x: x + H[..., :1]),
        ("add", lambda x: x + np.ones(x.shape, np.float32)),
        ("mul", lambda x: x * B),
        ("mul", lambda x: x * H[..., :1]),
        ("mul", lambda x: x * x),
        ("div", lambda x: 1 / x),
        ("select_n", lambda x: jnp.where(x > 0, x, 0)),
        ("select_n", lambda x: jnp.where(B > 0, jnp.tanh(x), -1e9)),
        ("scatter", lambda x: x.at[0].set(0)),
        ("scatter", lambda x: x.at[0, :, 2].set(0)),
        ("slice", lambda x: x[..., 1:]),
        ("slice", lambda x: x[..., ::2]),
        ("dynamic_slice", lambda x: jax.lax.dynamic_slice_in_dim(x, jnp.argmax(B), 4, 2)),
        ("rev", lambda x: x[..., ::-1]),
        ("gather", lambda x: x[..., np.array([2, 0])]),
        ("gather", lambda x: x[np.array([1, 0]), :, 1:]),
        ("gather", lambda x: jnp.take(x, np.array([7]), 0, fill_value=0)),
        ("reshape", lambda x: x.reshape(3, 11, 5)),
        ("dot_general", lambda x: x.swapaxes(1, 2)),
        ("dot_general", lambda x: jnp.einsum("bth,bhk->btk", x, np.ones((3, 11, 2), np.float32))),
        ("concatenate", lambda x: jnp.concatenate([x, x], -1)),
        ("cond", lambda x: jax.lax.cond(x[0, 0, 0] > 0, lambda: x, lambda: -x)),
        ("custom_jvp_call", lambda x: with_doubled_derivative(x)),
    ],
)
def test_any_other_operation_raises_with_its_name_and_line(operation, head):
    jax.nn.log_softmax(H @ W)  # JAX caches the jaxpr, with this line in it.
    ran = []

    def model():
        jax.debug.callback(lambda: ran.append(True))
        return head(H @ jnp.asarray(W))

    with pytest.raises(ValueError, match=rf"`{operation}`.* at \S*test_lazy_logits.py:") as error:
        lazy_logits(model)
    line = int(re.search(r"\.py:(\d+)", str(error.value))[1])
    first = inspect.getsourcelines(model)[1]
    assert line in (head.__code__.co_firstlineno, first + 2)
    jax.effects_barrier()
    assert not ran


@jax.custom_jvp
def with_doubled_derivative(x):
    return x


with_doubled_derivative.defjvps(lambda tangent, *_: 2 * tangent)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "f must be callable", lambda: lazy_logits(H)),
        (TypeError, "pass has_aux=True", lambda: lazy_logits(lambda: (jnp.dot(H, W), None))),
        (TypeError, "must return a pair", lambda: lazy_logits(jnp.dot, H, W, has_aux=True)),
        (ValueError, r"shape \[..., K\]", lambda: lazy_logits(jnp.dot, B, B)),
        (ValueError, "no matmul", lambda: lazy_logits(lambda x: x, jnp.asarray(H))),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_arguments_and_aux_need_not_be_arrays():
    thing, array = object(), jnp.ones(2)

    def model(h, name, *, weights):
        logits = jnp.sin(h) @ weights[name]
        return logits, {"best": logits.argmax(-1), "others": (thing, "text", None, 3, array)}

    logits, aux = lazy_logits(model, H, "head", weights={"head": W}, has_aux=True)
    expected, expected_aux = model(H, "head", weights={"head": W})
    assert_same_bits((logits.materialize(), aux["best"]), (expected, expected_aux["best"]))
    assert all(x is y for x, y in zip(aux["others"], expected_aux["others"], strict=True))


def test_a_dict_keeps_its_order_and_may_have_any_keys():
    def model(layers):
        return reduce(jnp.dot, layers.values())

    layers = {"z": H, 2: W[:, :4], "a": W}
    assert_close(lazy_logits(model, layers).materialize(), model(layers), terms=1)


@pytest.mark.parametrize("cache", [{}, {"weight": W}], ids=["as it is", "copied"])
def test_an_update_of_an_argument_is_not_lost_in_silence(cache):
    def model(cache):
        cache["hidden"] = jnp.sin(H)
        return cache["hidden"] @ W

    with pytest.raises(ValueError, match="updates a dict"):
        lazy_logits(model, cache)


def test_no_tracer_leaks():
    with jax.checking_leaks():
        _, aux = lazy_logits(lambda h: (h @ W, h + 1), H, has_aux=True)
    assert_close(aux, H + 1)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_it_traces_once_and_effects_happen_once(wrap):
    traces, seen = [], []

    def model(h, w):
        traces.append(1)
        jax.debug.callback(lambda x: seen.append("before"), h)
        logits = jnp.sin(h) @ w
        jax.debug.callback(lambda x: seen.append(x.shape), logits)
        return logits / 2

    jax.jit(lambda h: jax_ops.log_probs(lazy_logits(wrap(model), h, W), LABELS))(H)
    jax.effects_barrier()
    assert len(traces) == 1 and sorted(seen, key=str) == [(3, 5, 11), "before"]


def test_a_mutable_reference_is_updated_once():
    counter = jax.new_ref(0)

    def model(h):
        counter[...] += 1
        return h @ jnp.asarray(W)

    jax.jit(lambda h: lazy_logits(jax.jit(model), h))(H)
    assert counter[...] == 1


def test_dropout_draws_the_models_own_masks():
    def model(key):
        return jax_ops.dropout(key, H) @ W

    lazy = jax.jit(lambda key: lazy_logits(model, key).materialize())
    first, second = map(jax.random.key, (1, 2))
    assert_close([lazy(first), lazy(second)], [model(first), model(second)], terms=1)
    assert not np.allclose(lazy(first), lazy(second))


@pytest.mark.parametrize("saves_names", [False, True])
def test_a_checkpoint_around_the_head_keeps_its_policy(saves_names):
    policy = jax.checkpoint_policies.save_only_these_names(*["kept"] * saves_names)

    @partial(jax.checkpoint, policy=policy)
    def model(h, w):
        wide = checkpoint_name(jnp.sin(jnp.tile(h, 9)), "kept")
        return jnp.sin(jnp.sin(wide))[..., :4] @ w

    _, pullback = jax.vjp(lambda *xs: jax_ops.log_probs(lazy_logits(model, *xs), LABELS), H, W)
    saved = [x.shape for x in jax.tree.leaves(pullback)]
    assert saved.count((3, 5, 36)) == saves_names and (3, 5, 11) not in saved
    check_head(model, H, W)


def test_calls_before_the_head_stay_whole_and_scopes_keep_their_names():
    @jax.jit
    def block(h):
        return jnp.sin(h)

    @jax.jit
    def model(h):
        with jax.named_scope("encoder"):
            return block(block(h)) @ W

    lowered = jax.jit(lambda h: lazy_logits(model, h)).lower(H)
    assert lowered.as_text().count("call @block") == 2
    assert "encoder/jit(block)" in lowered.as_text(debug_info=True)


def test_a_model_of_any_depth():
    def model(h, w):
        for _ in range(1200):
            h = jax.lax.neg(h)
        logits = h @ w
        for _ in range(1200):
            logits = jax.lax.neg(logits)
        return logits

    logits = jax.jit(partial(lazy_logits, model))(H, W)
    assert_close(logits.materialize(), H @ W, terms=1)


def test_a_tied_master_table_is_neither_transposed_nor_cast_nor_multiplied():
    def model(h, table):
        return 30 * jnp.tanh((h @ table.astype(h.dtype).T).astype(np.float32) / 30)

    h, table = jnp.asarray(H, jnp.bfloat16), jnp.asarray(W.T)
    assert any(x is table for x in jax.tree.leaves(lazy_logits(model, h, table)))
    options = {"transpose_kernel": True, "compute_dtype": h.dtype, "softcap": 30.0}
    lazy, linear = (
        jax.jit(jax.value_and_grad(f, (0, 1))).lower(h, table).as_text()
        for f in (
            lambda *xs: jax_ops.softmax_cross_entropy(lazy_logits(model, *xs), LABELS).sum(),
            lambda *xs: jax_ops.linear_cross_entropy(*xs, LABELS, **options).sum(),
        )
    )
    assert lazy == linear


@pytest.mark.parametrize(
    "head",
    [
        lambda h, w: h @ w.astype(jnp.bfloat16),
        lambda h, w: h @ w.astype(jnp.bfloat16).astype(np.float32),
        lambda h, w: h.astype(jnp.bfloat16) @ w,
        lambda h, w: jnp.dot(
            h.astype(jnp.bfloat16),
            w.astype(jnp.float8_e4m3fn).astype(jnp.bfloat16),
            preferred_element_type=np.float32,
        ),
    ],
)
def test_an_operand_that_the_model_rounds_stays_rounded(head):
    arrays = jnp.asarray(H), jnp.asarray(W)
    got = jax_ops.log_probs(lazy_logits(head, *arrays), LABELS)
    assert_close(got, ref.log_probs(head(*arrays), LABELS), terms=1)


@pytest.mark.parametrize("precision", ["highest", "default", "BF16_BF16_F32_X6"])
def test_the_matmuls_precision_is_kept(precision):
    def loss(h, w):
        logits = lazy_logits(partial(jnp.dot, precision=precision), h, w)
        return jax_ops.softmax_cross_entropy(logits, LABELS, reduction="sum")

    def settings(f):
        text = jax.jit(f).trace(H, W).lower(lowering_platforms=("tpu",)).as_text()
        return {*re.findall(r"dot_general.*contracting_dims = \S+ x \S+?\](.*?) : ", text)}

    with jax.default_matmul_precision("high"):
        assert settings(jax.grad(loss, (0, 1))) == settings(partial(jnp.dot, precision=precision))


@pytest.mark.parametrize(
    "head",
    [
        lambda h, w, a, s: (h @ w).astype(s.dtype) * s,
        lambda h, w, a, s: 30 * jnp.tanh((h @ w).astype(s.dtype) * 0.7 / 30),
        lambda h, w, a, s: h @ w + (h @ a) @ jnp.sin(a.T @ w.astype(a.dtype)),
    ],
    ids=["traced factor", "factor under a cap", "float32 adapter"],
)
def test_bfloat16_operands_are_not_rounded_again(head, rng):
    arrays = [normal(rng, shape, "bfloat16") for shape in [(3, 5, 16), (16, 11)]]
    arrays += normal(rng, (16, 2), scale=0.3), np.float32(0.7)

    def loss(*arrays):
        return jax_ops.softmax_cross_entropy(lazy_logits(head, *arrays), LABELS)

    with jax.enable_x64():
        expected = ref.softmax_cross_entropy(head(*map(jnp.asarray, widened(arrays))), LABELS)
    with jax.default_matmul_precision("default"):
        # Rounding the logits, or the scaled hidden states, to bfloat16 would give about 1e-2.
        np.testing.assert_allclose(jax.jit(loss)(*arrays), expected, atol=2e-3)
        own = consumers.resolved(lazy_logits(head, *arrays), None, None, allows_padding=True)
    assert own.source.compute_dtype == jnp.bfloat16
