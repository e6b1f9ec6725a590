"""jax_ops.compat.optax against optax."""

import functools
import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import FLOATS, assert_close, custom_calls, normal, uniform, with_gradients

from jax_ops.compat import optax as ours

SOFT, INTEGER = "softmax_cross_entropy", "softmax_cross_entropy_with_integer_labels"
SIGMOID, FOCAL = "sigmoid_binary_cross_entropy", "sigmoid_focal_loss"
SHAPE = (3, 4, 5)


def both(name, **options):
    return [functools.partial(getattr(module, name), **options) for module in (ours, optax.losses)]


def assert_agree(name, *args, wrt=None, **options):
    got, want = (jax.jit(with_gradients(f, wrt))(*args) for f in both(name, **options))
    assert got[0].dtype == want[0].dtype
    assert_close(got, want)


def ctc_inputs(rng, blank=0, padding_type="float32"):
    """Frames padded nowhere, at the end, at the start and in between; labels that repeat."""
    frames = np.array([[0] * 7, [0] * 4 + [1] * 3, [1] * 2 + [0] * 5, [0, 1, 0, 0, 1, 1, 0]])
    labels = (np.array([[1, 1, 2], [3, 2, 2], [4, 0, 0], [0, 0, 0]]) + blank) % 5
    labels[3] = (blank + 1) % 5
    paddings = np.arange(3) >= np.array([[3], [2], [0], [2]])
    return (
        normal(rng, (4, 7, 5)),
        frames.astype(padding_type),
        labels,
        paddings.astype(padding_type),
    )


def ordinary(name, rng):
    return {
        SOFT: (normal(rng, (4, 5)), uniform(rng, (4, 5))),
        INTEGER: (normal(rng, (4, 5)), rng.integers(5, size=4)),
        SIGMOID: (normal(rng, (4, 5)), uniform(rng, (4, 5), low=0, high=1)),
        FOCAL: (normal(rng, (4, 5)), uniform(rng, (4, 5), low=0, high=1)),
        f"safe_{SOFT}": (normal(rng, (4, 5)), uniform(rng, (4, 5))),
        "smooth_labels": (uniform(rng, (4, 5)), np.float32(0.1)),
        "ctc_loss": ctc_inputs(rng),
    }[name]


@pytest.mark.parametrize("name", ours.__all__)
def test_signature(name):
    got, want = (inspect.signature(f.func).parameters.values() for f in both(name))
    assert [(p.name, p.kind, p.default) for p in got] == [(p.name, p.kind, p.default) for p in want]


@pytest.mark.parametrize("name", ours.__all__)
def test_runs_our_kernels(name, rng):
    assert custom_calls(jax.jit(getattr(ours, name)).lower(*ordinary(name, rng)).as_text())


@pytest.mark.parametrize("name", ours.__all__)
@pytest.mark.parametrize("x64", [False, True])
def test_result_dtype(name, x64, rng):
    first, second, *rest = ordinary(name, rng)
    others = ["int32", "uint8"] if name == INTEGER else ["bfloat16", "float32", "int32"]
    with jax.enable_x64(x64):
        for dtype in FLOATS if x64 else FLOATS[:3]:
            for other in others:
                args = first.astype(dtype), second.astype(other), *rest
                got, want = (jax.eval_shape(f, *args) for f in both(name))
                assert (got.shape, got.dtype) == (want.shape, want.dtype), (dtype, other)


@pytest.mark.parametrize("name", ours.__all__)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_split_batch_stays_split(name, axis_type, rng):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    args = ordinary(name, rng)
    split = [jax.device_put(x, NamedSharding(mesh, P("data") if x.ndim else P())) for x in args]
    f, original = both(name)
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.value_and_grad(lambda *xs: f(*xs).sum())).lower(*split).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(*split)[0], jax.jit(original)(*args).sum())


# axis, the shape of `where`
LAYOUTS = [
    (-1, None),
    (0, None),
    ((2, 0), None),
    (-1, SHAPE),
    (-1, (3, 4)),
    (-1, (1, 1, 5)),
    (1, (3, 5)),
    ((0, 2), SHAPE),
]


def random_mask(rng, shape):
    if shape is None:
        return None
    mask = rng.random(shape) < 0.7
    mask[1:2] = False
    return mask


@pytest.mark.parametrize(("axis", "where"), [*LAYOUTS, (None, None), (None, SHAPE), ((0, 2), (4,))])
def test_soft_labels(axis, where, rng):
    logits, labels, mask = normal(rng, SHAPE), uniform(rng, SHAPE), random_mask(rng, where)
    got, want = (
        jax.jit(with_gradients(f))(logits, labels) for f in both(SOFT, axis=axis, where=mask)
    )
    # Where optax's gradient is NaN, something is masked and ours must be 0.
    assert_close(got, (want[0], jax.tree.map(np.nan_to_num, want[1])))


@pytest.mark.parametrize(("axis", "where"), LAYOUTS)
def test_integer_labels(axis, where, rng):
    mask, axes = random_mask(rng, where), np.atleast_1d(axis)
    scores = uniform(rng, SHAPE)
    if mask is not None:
        scores *= mask if mask.ndim == 3 else np.expand_dims(mask, axis)
    scores = np.moveaxis(scores, axes, range(-len(axes), 0))
    labels = scores.reshape(*scores.shape[: -len(axes)], -1).argmax(-1)
    assert_agree(INTEGER, normal(rng, SHAPE), labels, axis=axis, where=mask)


@pytest.mark.parametrize(
    ("name", "logits", "labels", "dtype"),
    [
        (SOFT, (3, 5), (5,), "float32"),
        (SOFT, (5,), (3, 5), "int32"),
        (SOFT, (3, 5), (3, 5), "bool"),
        (INTEGER, (3, 4, 5), (1, 4), "uint8"),
        (INTEGER, (1, 5), (3,), "int32"),
        (INTEGER, (5,), (), "int32"),
        (SIGMOID, (3, 5), (3, 5), "float32"),
        (SIGMOID, (3, 1), (5,), "bool"),
        (SIGMOID, (), (), "int32"),
    ],
)
def test_labels_broadcast_and_have_any_dtype(name, logits, labels, dtype, rng):
    assert_agree(name, normal(rng, logits), uniform(rng, labels).astype(dtype))


@pytest.mark.parametrize(
    ("alpha", "axis", "masked"),
    [((), -1, 0), ((), 0, 0), ((), (0, 2), 0), ((), None, 0), ((3, 1, 1), -1, 0), ((), (1, 2), 1)],
)
def test_smooth_labels(alpha, axis, masked, rng):
    where = rng.random(SHAPE) < 0.7 if masked else None
    args = uniform(rng, SHAPE), uniform(rng, alpha, low=0, high=1)
    assert_agree("smooth_labels", *args, axis=axis, where=where)


@pytest.mark.parametrize("where", [None, np.array([True, True, False])])
def test_smooth_labels_with_a_python_alpha(where):
    labels = jnp.array([0, 1, 0], jnp.bfloat16)
    got, want = (f(labels, 0.25) for f in both("smooth_labels", where=where))
    assert got.dtype == want.dtype
    assert_close(got, want)


@pytest.mark.parametrize(("blank", "padding_type"), [(0, "float32"), (4, "int32"), (2, "bool")])
def test_ctc(blank, padding_type, rng):
    args = ctc_inputs(rng, blank, padding_type)
    assert_agree("ctc_loss", *args, wrt=[0], blank_id=blank, log_epsilon=-1e4)


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        (SOFT, ([-np.inf, 0, 0], [0.0, 1, 0]), np.log(2)),
        (SIGMOID, ([-np.inf, np.inf], [0.0, 1]), [0, 0]),
        ("ctc_loss", ([[[0, 0, -np.inf]] * 2], [[0, 0]], [[1]], [[0]]), [np.log(4 / 3)]),
        ("ctc_loss", ([[[0, 0], [np.nan] * 2]], [[0, 1]], [[1]], [[0]]), [np.log(2)]),
    ],
)
def test_right_where_optax_gives_nan(name, args, expected):
    got, original = (jax.jit(f)(*map(np.array, args)) for f in both(name))
    assert np.isnan(original).all()
    assert_close(got, np.array(expected))


@pytest.mark.parametrize(
    "options",
    [{"alpha": 0.25}, {"alpha": np.float32([0.1, 0.5, 0.9])}, {"alpha": 0.5, "gamma": jnp.ones(3)}],
    ids=["numbers", "alpha by class", "gamma by class"],
)
def test_focal_loss(options, rng):
    assert_agree(FOCAL, normal(rng, (4, 3), scale=3), uniform(rng, 3, low=0.1, high=0.9), **options)


def test_focal_options_under_strict_promotion():
    x, half = jnp.zeros(2, jnp.bfloat16), jnp.bfloat16(0.5)
    with jax.numpy_dtype_promotion("strict"):
        losses = ours.sigmoid_focal_loss(x, x, alpha=half, gamma=half)
    assert_close(losses, np.full(2, 0.5**1.5 * np.log(2)))


def test_safe_softmax_with_a_masked_class():
    args = np.float32([[-np.inf, 0, 1]]), np.float32([[0, 0.5, 0.5]])
    assert_agree(f"safe_{SOFT}", *args, wrt=[0])


def test_negative_labels_count_from_the_end_and_none_is_ignored(rng):
    logits = normal(rng, (4, 200))
    assert_agree(INTEGER, logits, np.array([-1, -100, -200, 0]))
    assert_agree(INTEGER, logits, np.int8([-1, -100, -128, 0]))
    assert np.isnan(getattr(ours, INTEGER)(logits, np.array([200, -201, 2**32, -(2**32)]))).all()
    assert_agree(SIGMOID, np.ones(1, "float32"), np.array([-100]))


@pytest.mark.parametrize("classes", [5, 200])
@pytest.mark.parametrize("padding", [-1, -100])
@pytest.mark.parametrize("masking", ["where", "product"])
def test_padding_that_is_masked_afterwards(masking, padding, classes, rng):
    labels = np.array([1, 2, padding, padding])

    def masked(f, x):
        losses, real = f(x, labels), labels >= 0
        return losses.mean(where=real) if masking == "where" else losses @ (real / 2)

    logits = normal(rng, (4, classes))
    got, want = (jax.value_and_grad(functools.partial(masked, f))(logits) for f in both(INTEGER))
    assert_close(got, want)
    assert np.isfinite(got[1]).all()


@pytest.mark.parametrize(("name", "labels"), [(INTEGER, [-100, 1]), (SOFT, [[np.nan] * 2, [0, 1]])])
@pytest.mark.parametrize("where", [[False, True], [[False, False], [True, True]]])
def test_a_row_left_out_may_hold_anything(name, labels, where):
    def loss(x):
        return getattr(ours, name)(x, np.array(labels), where=np.array(where)).sum()

    got = jax.jit(jax.value_and_grad(loss))(jnp.array([[np.nan, np.inf], [0, 0]]))
    assert_close(got, (np.log(2), np.array([[0, 0], [0.5, -0.5]])))


def test_a_padding_label_on_a_masked_class_is_finite(rng):
    where = np.array([[False, True, True, False], [True, True, True, False], [False] * 4])
    assert_agree(INTEGER, normal(rng, (3, 4)), np.array([0, -1, 0]), where=where)


def test_a_padding_label_on_a_masked_class_beside_a_very_low_logit():
    where = np.array([[True, True, True, False]])
    assert_agree(INTEGER, np.float32([[-1e9, 1, 2, 0.5]]), np.array([3]), where=where)


def test_focal_options_by_class_with_nan_that_is_masked_afterwards(rng):
    labels, real = uniform(rng, (4, 3), low=0, high=1), np.arange(4)[:, None] < 2

    def gradients(f, x):
        def masked(x, alpha, gamma):
            return f(x, labels, alpha=alpha, gamma=gamma).sum(where=real)

        return jax.jit(jax.grad(masked, range(3)))(x, jnp.full(3, 0.25), jnp.full(3, 2.0))

    (f, theirs), x = both(FOCAL), normal(rng, (4, 3))
    assert_close(gradients(f, np.where(real, x, np.nan)), gradients(theirs, x))


def test_smoothing_over_no_classes_spreads_nothing():
    got, original = (f(jnp.ones(2), 0.5) for f in both("smooth_labels", where=np.zeros(2, bool)))
    assert got.tolist() == [0.5, 0.5] and np.isinf(original).all()


@pytest.mark.parametrize("log_epsilon", [-1e5, -1e3])
def test_ctc_without_an_alignment_or_with_a_bad_label(log_epsilon, rng):
    labels, unpadded = np.array([[1, 1], [0, 1], [1, 3], [-1, 1], [1, 2]]), np.zeros((5, 2))
    f, original = (
        functools.partial(g, logit_paddings=unpadded, labels=labels, label_paddings=unpadded)
        for g in both("ctc_loss", log_epsilon=log_epsilon)
    )
    logits = normal(rng, (5, 2, 3))
    losses, [gradient] = jax.jit(with_gradients(f))(logits)
    assert losses[:4].tolist() == [-log_epsilon] * 4 and not gradient[:4].any()
    got, want = (
        jax.value_and_grad(lambda x, g=g: g(x) @ np.eye(5)[4])(logits) for g in (f, original)
    )
    assert_close(got, want)
    assert np.isnan(f(logits * np.nan)[4])


Z = np.zeros


@pytest.mark.parametrize(
    ("name", "args", "options", "error", "message"),
    [
        (SOFT, (Z(3, int), Z(3)), {}, TypeError, "logits"),
        (SOFT, (Z(3), Z(4)), {}, ValueError, "labels"),
        (SOFT, (Z(3), Z(3)), {"axis": 1}, ValueError, "axis"),
        (SOFT, (Z(SHAPE), Z(SHAPE)), {"where": Z(5, bool)}, ValueError, "where"),
        (INTEGER, (Z((3, 3)), Z((3, 3))), {}, TypeError, "labels"),
        (INTEGER, (Z((3, 3)), Z((3, 1), int)), {}, ValueError, "labels"),
        (INTEGER, (Z(3), 0), {"axis": None}, ValueError, "axis"),
        (SIGMOID, (Z(3), Z(2)), {}, ValueError, "labels"),
        ("smooth_labels", (Z(3, int), 0.1), {}, TypeError, "labels"),
        ("ctc_loss", (Z(SHAPE), Z(3), Z((3, 2), int), Z((3, 2))), {}, ValueError, "logit_paddings"),
        ("ctc_loss", (Z(SHAPE), Z((3, 4)), Z((3, 2), int), Z(3)), {}, ValueError, "label_paddings"),
        ("ctc_loss", (Z(SHAPE), 0, Z((3, 2), int), 0), {"blank_id": 5}, ValueError, "blank_id"),
    ],
)
def test_errors_name_the_argument(name, args, options, error, message):
    with pytest.raises(error, match=message):
        getattr(ours, name)(*args, **options)


@pytest.mark.parametrize("name", ours.__all__)
@pytest.mark.parametrize("value", [None, {"a": 1.0}])
def test_what_is_no_array_is_named(name, value, rng):
    f = getattr(ours, name)
    good = dict(zip(inspect.signature(f).parameters, ordinary(name, rng), strict=False))
    for argument in good:
        with pytest.raises(TypeError, match=f"^{argument} must be an array"):
            f(**{**good, argument: value})


@pytest.mark.parametrize(
    ("logits", "labels", "axis"),
    [((3, 1), (3, 5), -1), ((1, 4), (3, 4), (0, 1)), ((5,), (3, 5), None), ((4, 5), (3, 4, 5), 1)],
)
def test_logits_that_broadcast_along_the_classes(logits, labels, axis, rng):
    args = normal(rng, logits), uniform(rng, labels)
    assert_close(*(jax.jit(with_gradients(f))(*args) for f in both(SOFT, axis=axis)), terms=1)


def test_every_other_name_is_forwarded():
    for name in dir(optax.losses):
        if not name.startswith("_"):
            assert (getattr(ours, name) is getattr(optax.losses, name)) != (name in ours.__all__)
    assert not hasattr(ours, "no_such_loss")


def test_objects_that_convert_themselves():
    class Wrapped:
        def __jax_array__(self):
            return jnp.array([0.0, 1.0])

    assert_close(ours.softmax_cross_entropy(Wrapped(), Wrapped()), np.log1p(np.exp(-1)))


def test_without_optax_other_names_are_missing_attributes(monkeypatch):
    monkeypatch.setitem(sys.modules, "optax", None)
    with pytest.raises(AttributeError, match="'l2_loss' from optax, which is not installed"):
        ours.l2_loss(1.0)
