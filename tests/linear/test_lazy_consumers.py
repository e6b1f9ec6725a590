"""LazyLogits as a value: its own operations, the operators that take it, transforms and meshes."""

import pickle
import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same_bits, check, custom_calls, normal, with_gradients
from support import references as ref
from support.sharded import largest_transfer

import jax_ops
from jax_ops import LazyLogits, lazy_logits
from jax_ops._lazy import consumers
from jax_ops.compat import optax as compat

pytestmark = pytest.mark.jax_dependent

RNG = np.random.default_rng(0)
H, W, B = normal(RNG, (4, 6, 8)), normal(RNG, (8, 32)), normal(RNG, 32)
LABELS = RNG.integers(1, 30, (4, 6), np.int32)
MASK = RNG.random((4, 6)) < 0.6
SOFT = jax.nn.softmax(normal(RNG, (4, 6, 32)))


def model(h, w, b):
    return 5 * jnp.tanh((jnp.sin(h) @ w + b) / 4)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[:, :-1],
        lambda x: x[-1, None, ::2, :],
        lambda x: x[..., 1:, :31],
        lambda x: x[np.array([2, 0]), np.array([1, 1])],
        lambda x: x[MASK],
        lambda x: x[..., :-1][..., :9],
        lambda x: x[1, ...],
        lambda x: x.reshape(-1, 32),
        lambda x: x.reshape((2, -1, 3, 32)),
        lambda x: x.astype(jnp.bfloat16),
        lambda x: x.astype(jnp.bfloat16) * 2 / 4,
        lambda x: np.float32(-2) * x / jnp.asarray(3),
        lambda x: jnp.asarray([0.5]) * x * 0,
        lambda x: [*x][-1],
        jax.lax.stop_gradient,
        jax.jit(lambda x: x[0] / 2),
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_operations_that_stay_lazy(f):
    lazy, dense = f(lazy_logits(model, H, W, B)), f(model(H, W, B))
    assert isinstance(lazy, LazyLogits)
    assert (lazy.shape, lazy.ndim, lazy.dtype) == (dense.shape, dense.ndim, dense.dtype)
    assert_close(lazy.materialize(), dense, terms=1)


@pytest.mark.parametrize(
    ("error", "message", "f"),
    [
        (IndexError, "leading classes", lambda x: x[..., 0]),
        (IndexError, "leading classes", lambda x: x[:, :, 1:]),
        (IndexError, "leading classes", lambda x: x[..., None]),
        (IndexError, "leading classes", lambda x: x[np.ones(x.shape, bool)]),
        (ValueError, "shape must end", lambda x: x.reshape(4, -1)),
        (TypeError, "dtype must be a float", lambda x: x.astype(int)),
        (ValueError, "must be a scalar", lambda x: x * B),
        (TypeError, "unsupported operand", lambda x: x + 1),
        (TypeError, "materialize", np.asarray),
        (TypeError, "materialize", jnp.asarray),
        (TypeError, "materialize|LazyLogits", jnp.sum),
        (TypeError, "materialize|LazyLogits", jax.nn.log_softmax),
        (
            TypeError,
            "materialize|LazyLogits",
            lambda x: optax.softmax_cross_entropy_with_integer_labels(x, LABELS),
        ),
        (ValueError, "labels must have shape", lambda x: jax_ops.softmax_cross_entropy(x, [1])),
        (ValueError, "softcap", lambda x: jax_ops.log_probs(x, LABELS, softcap=-1.0)),
        (
            ValueError,
            "K, which is 31",
            lambda x: jax_ops.log_probs(x[..., :31], LABELS, num_classes=32),
        ),
        (ValueError, "teacher_logits", lambda x: jax_ops.distillation_loss(x, x[:2])),
        (ValueError, "teacher_logits", lambda x: jax_ops.distillation_loss(x, x[..., :31])),
        (ValueError, "kernel must have shape", lambda x: LazyLogits(H, W.T)),
    ],
)
def test_errors(error, message, f):
    with pytest.raises(error, match=message):
        f(LazyLogits(H, W))


def test_its_parts_give_the_linear_operators_program():
    parts = {"bias": B, "transpose_kernel": True, "compute_dtype": jnp.bfloat16, "chunk_size": 7}
    options = {"z_loss": 1e-4, "temperature": 0.5, "weights": MASK, "reduction": "mean"}
    lazy, linear = (
        jax.jit(jax.value_and_grad(f, (0, 1))).lower(H, W.T).as_text()
        for f in (
            lambda *xs: jax_ops.softmax_cross_entropy(LazyLogits(*xs, **parts), LABELS, **options),
            lambda *xs: jax_ops.linear_cross_entropy(*xs, LABELS, **parts, **options),
        )
    )
    assert lazy == linear


def test_materialize_rounds_as_the_model_does():
    def head(h, w):
        return (h @ w).astype(np.float32)

    arrays = jnp.asarray(H, jnp.bfloat16), jnp.asarray(W, jnp.bfloat16)
    assert_same_bits(lazy_logits(head, *arrays).materialize(), head(*arrays))


def test_a_cap_of_the_operator_keeps_the_models_mask():
    def head(h, w):
        return jnp.where(np.arange(32) < 30, h @ w * 0.7, -jnp.inf)

    def loss(operators, call, *arrays):
        return operators.softmax_cross_entropy(call(head, *arrays), LABELS, softcap=2.0)

    check(
        partial(loss, jax_ops, lazy_logits),
        partial(loss, ref, lambda f, *xs: f(*xs)),
        H,
        W,
        terms=1,
    )


TRANSCRIPTS = np.full(4, 6), LABELS[:, :2], np.full(4, 2)
OPTAX = compat.softmax_cross_entropy_with_integer_labels
FUSED = {
    "cross entropy": lambda x: jax_ops.softmax_cross_entropy(x, LABELS, return_aux=True),
    "padded, with a prior": lambda x: jax_ops.softmax_cross_entropy(
        x[..., :31], LABELS, label_smoothing=0.1, prior=SOFT[0, 0, :31]
    ),
    "log_probs": lambda x: jax_ops.log_probs(x[..., :31], LABELS, mask=MASK, return_entropy=True),
    "distillation": lambda x: jax_ops.distillation_loss(x[..., :31], x[::-1, :, :31] / 2),
    "transducer": lambda x: jax_ops.rnnt_loss(x, 4, LABELS[0, :5], 3),
    "optax": lambda x: OPTAX(x, -LABELS, where=MASK),
}
MATERIALIZED = {
    "soft labels": lambda x: jax_ops.softmax_cross_entropy(x, SOFT),
    "softcap is given": lambda x: jax_ops.log_probs(x, LABELS, softcap=2.0),
    "both sides are lazy": lambda x: jax_ops.distillation_loss(SOFT, x),
    "traced factor": lambda x: jax_ops.distillation_loss(x * jnp.asarray(0.5), x),
    "sigmoid_cross_entropy": lambda x: jax_ops.sigmoid_cross_entropy(x, SOFT),
    "sigmoid_focal_loss": lambda x: jax_ops.sigmoid_focal_loss(x, SOFT),
    "ctc_loss": lambda x: jax_ops.ctc_loss(x, *TRANSCRIPTS),
    "ctc_align": lambda x: jax_ops.ctc_align(x, *TRANSCRIPTS),
    "ctc_greedy_decode": lambda x: jax_ops.ctc_greedy_decode(x, TRANSCRIPTS[0]),
    "compat.optax": lambda x: (
        OPTAX(x, LABELS, where=SOFT > 1e-3),
        OPTAX(x, LABELS[:, :1] % 6 * np.ones(32, np.int32), axis=1),
        compat.softmax_cross_entropy(x, SOFT),
    ),
}


@pytest.mark.parametrize("name", FUSED | MATERIALIZED)
def test_each_operator_gives_its_dense_result_and_warns_only_if_it_materializes(name, monkeypatch):
    f = (FUSED | MATERIALIZED)[name]
    monkeypatch.setattr(consumers, "_LARGE", 100)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        got = jax.jit(with_gradients(lambda *xs: f(lazy_logits(model, *xs))))(H, W, B)
    assert_close(got, jax.jit(with_gradients(lambda *xs: f(model(*xs))))(H, W, B), 1e-4, terms=0.1)
    assert bool(seen) == (name in MATERIALIZED) and all(name in str(x.message) for x in seen)


@pytest.mark.parametrize(("rows", "warns"), [(2**11, False), (2**11 + 1, True)])
def test_the_size_from_which_materializing_warns(rows, warns):
    def loss():
        logits = LazyLogits(jnp.ones((rows, 1)), jnp.ones((1, 2**15)))
        return jax_ops.sigmoid_cross_entropy(logits, jnp.ones(logits.shape))

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        jax.eval_shape(loss)
    assert len(seen) == warns


def lazy_loss(h, w, b, labels=LABELS, head=model, **options):
    logits = lazy_logits(head, h, w, b)
    return jax_ops.softmax_cross_entropy(logits, labels, reduction="sum", **options)


def dense_loss(h, w, b, labels=LABELS, head=model):
    return ref.softmax_cross_entropy(head(h, w, b), labels, reduction="sum")


def scanned(loss, h, w, b):
    return jax.lax.scan(lambda total, xs: (total + loss(xs[0], w, b, xs[1]), None), 0, (h, LABELS))[
        0
    ]


@pytest.mark.parametrize(
    "transform",
    [
        lambda loss, *xs: jax.vmap(loss, (0, None, None, 0))(*xs, LABELS),
        lambda loss, h, w, b: jax.vmap(loss, (None, 0, None))(h, jnp.stack([w, -w]), b),
        lambda loss, *xs: loss(*xs, head=jax.vmap(model, (0, None, None))),
        lambda loss, *xs: jax.jvp(loss, xs, xs)[1],
        lambda loss, *xs: jax.grad(loss, 2)(*xs),
        lambda loss, *xs: jax.checkpoint(loss)(*xs),
        scanned,
    ],
    ids=["vmap", "vmap of weights", "vmap inside", "jvp", "grad", "checkpoint", "scan"],
)
def test_transforms(transform):
    check(
        partial(transform, lazy_loss),
        partial(transform, dense_loss),
        H,
        W,
        B,
        at_least=1e-4,
        terms=1,
    )


def test_eager_gradients():
    assert_close(*(jax.grad(f, (0, 1, 2))(H, W, B) for f in (lazy_loss, dense_loss)), 1e-4, terms=1)


def test_export_with_a_symbolic_batch():
    rows = jax.export.symbolic_shape("b, t")
    types = jax.ShapeDtypeStruct((*rows, 8), H.dtype), jax.ShapeDtypeStruct(rows, LABELS.dtype)

    def head(*xs):
        return model(*xs).reshape(-1, 32)

    f = jax.jit(lambda h, labels: lazy_loss(h, W, B, labels.ravel(), head))
    exported = jax.export.export(f, disabled_checks=jax_ops.export_checks())(*types)
    assert_close(exported.call(H, LABELS), dense_loss(H, W, B))


def test_logits_that_leave_a_vmap():
    stacked = jax.vmap(lambda h: lazy_logits(model, h, W, B))(H) / 2
    expected = jax_ops.log_probs(model(H, W, B) / 2, LABELS)
    assert_close(jax.vmap(jax_ops.log_probs)(stacked, LABELS), expected)
    assert_close(jax_ops.log_probs(stacked, LABELS), expected)
    with pytest.raises(ValueError, match="stacked its kernel"):
        stacked[:, 1:]
    with pytest.raises(ValueError, match="as if it were rows"):
        jax.vmap(jax_ops.log_probs)(LazyLogits(H[..., :4], W[:4]), LABELS)


@pytest.mark.parametrize("classes", [32, 8])
def test_a_tied_table_that_is_cut_like_the_rows_is_refused(classes):
    logits = LazyLogits(H, W.T, transpose_kernel=True)[..., :classes]
    with pytest.raises(ValueError, match="as if it were rows"):
        jax.tree.map(lambda x: x[: len(x) // 2], logits).materialize()


def test_a_model_that_also_uses_its_logits_gets_the_warning(monkeypatch):
    monkeypatch.setattr(consumers, "_LARGE", 100)
    with pytest.warns(UserWarning, match="also uses them"):
        lazy_logits(lambda: (logits := model(jnp.asarray(H), W, B), logits.max()), has_aux=True)


def mesh_of(kind):
    return Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("x", "y"), axis_types=(kind, kind))


def placed(mesh, kernel_spec):
    specs = P("x"), kernel_spec, P(kernel_spec[1]), P("x")
    return [
        jax.device_put(x, NamedSharding(mesh, s))
        for x, s in zip((H, W, B, LABELS), specs, strict=True)
    ]


SPLIT = P("x", None, "y")


def with_adapter(h, w, b, dot=jnp.dot):
    return dot(h, w) + 2 * dot(jnp.sin(h)[..., :2], jnp.cos(w)[:2]) + b


def explicit_model(h, w, b):
    logits = jnp.einsum("bth,hk->btk", h, w, out_sharding=SPLIT) + b
    logits = jax.sharding.auto_axes(lambda x: 3 * jnp.tanh(x)[:, ::-1], out_sharding=SPLIT)(logits)
    logits = jnp.where(jnp.arange(32) < 30, logits, -jnp.inf)
    return jax.sharding.reshard(logits, P(("x", "y")))


@pytest.mark.parametrize(
    ("kind", "kernel_spec", "head", "plain"),
    [
        (AxisType.Auto, P("x", "y"), model, model),
        (AxisType.Auto, P("x", "y"), with_adapter, with_adapter),
        (AxisType.Explicit, P("x", "y"), model, model),
        (AxisType.Explicit, P(None, "y"), with_adapter, with_adapter),
        (AxisType.Explicit, P(None, "y"), jax.jit(model, out_shardings=P("y")), model),
        (
            AxisType.Explicit,
            P("x", "y"),
            explicit_model,
            lambda h, w, b: jnp.where(
                np.arange(32) < 30, 3 * jnp.tanh(h @ w + b)[:, ::-1], -np.inf
            ),
        ),
    ],
)
def test_meshes(kind, kernel_spec, head, plain):
    expected = jax.jit(with_gradients(partial(dense_loss, head=plain)))(H, W, B, LABELS)
    with jax.set_mesh(mesh := mesh_of(kind)):
        arrays = placed(mesh, kernel_spec)
        got = jax.jit(with_gradients(partial(lazy_loss, head=head)))(*arrays)
        logits = jax.jit(lambda *xs: lazy_logits(head, *xs).materialize())(*arrays[:3])
    assert_close((got, logits), (expected, plain(H, W, B)), 1e-4, terms=1)


@pytest.mark.parametrize("by_jit", [False, True])
def test_a_constraint_on_the_logits_names_the_vocabularys_axes(by_jit):
    sharding = NamedSharding(mesh := mesh_of(AxisType.Auto), SPLIT)

    def head(*xs):
        if by_jit:
            return jax.jit(model, out_shardings=sharding)(*xs)
        return jax.lax.with_sharding_constraint(model(*xs), sharding)

    def axes(*xs):
        own = consumers.resolved(lazy_logits(head, *xs), None, None, allows_padding=True)
        assert own.source.vocabulary_axes == ("y",)

    arrays = placed(mesh, P(None, "y"))
    jax.jit(axes).trace(*arrays[:3])
    compiled = jax.jit(with_gradients(partial(lazy_loss, head=head))).lower(*arrays).compile()
    assert custom_calls(compiled.as_text()) and largest_transfer(compiled.as_text()) == 0
    assert_close(compiled(*arrays), with_gradients(dense_loss)(H, W, B, LABELS), 1e-4, terms=1)


def test_a_jits_in_shardings_reach_the_model():
    sharding = NamedSharding(mesh_of(AxisType.Auto), P("y"))
    head = jax.jit(model, in_shardings=(sharding, None, None))
    assert '[{"y"}, {}, {}]' in jax.jit(partial(lazy_logits, head)).lower(H, W, B).as_text()


@pytest.mark.parametrize("splits_classes", [False, True])
def test_inside_shard_map(splits_classes):
    axis = "y" if splits_classes else None

    def head(h, w, b):
        # The factor varies over the mesh, and the product does not.
        return model(h, w, b) * (1.0 + 0 * jax.lax.axis_index("y"))

    @partial(jax.shard_map, in_specs=(P("x"), P(None, axis), P(axis), P("x")), out_specs=P())
    def loss(*arrays):
        if splits_classes:
            return jax.lax.psum(lazy_loss(*arrays, axis_name=axis), "x")
        return jax.lax.psum(lazy_loss(*arrays, head=head), ("x", "y")) / 2

    expected = with_gradients(dense_loss)(H, W, B, LABELS)
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        got = jax.jit(with_gradients(loss))(*placed(mesh, P(None, axis)))
    assert_close(got, expected, 1e-4, terms=1)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_frozen_kernel_beside_an_adapter_takes_no_matmul_for_its_gradient(reduction, rng):
    arrays = normal(rng, (4, 6, 256)), normal(rng, (256, 32)), normal(rng, (256, 2)), W[:2]

    def loss(hidden, kernel, down, up):
        logits = lazy_logits(lambda: hidden @ kernel + hidden @ down @ up)
        return jax_ops.softmax_cross_entropy(logits, LABELS, reduction=reduction).sum()

    def matmul_results(wrt):
        text = jax.jit(jax.grad(loss, wrt)).lower(*arrays).as_text()
        return set(re.findall(r"dot_general.*-> tensor<(\d+)x32xf32>", text))

    # The results with a column for each class are the logits, and the gradient's rows.
    assert matmul_results((0, 2, 3)) == {"24", "2"}
    assert matmul_results((0, 1, 2, 3)) == {"24", "258"}
