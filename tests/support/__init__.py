"""The tests' shared helpers. This module compares an operator with its float64 reference.

references    Every operator in plain jax.numpy
cases         The table of calls that the transform and sharding tests run over
draws         Random arguments for those calls
sharded       Placing the arguments on a mesh, and reading the compiled program's collectives
heads         Random linear losses, and their comparison with float64
drawn_heads   Random model heads for lazy_logits
sampling      The float64 distribution of `sample`, and logits of many kinds
layers        Checks of the Dropout layers
strategies    Hypothesis strategies
each_choice   The subset of parameter combinations that `make test` runs
"""

import doctest
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops

FLOATS = ["float16", "bfloat16", "float32", "float64"]
# The 16-bit tolerances allow two roundings.
TOLERANCE = {"float16": 1.5e-3, "bfloat16": 1e-2, "float32": 1e-5, "float64": 1e-11}


def wide_dot(x, y):
    """Returns `x @ y` without rounding the result to 16 bits."""
    return jnp.dot(x, y, preferred_element_type=jnp.promote_types(x.dtype, np.float32))


def exhaustive(*values):
    """Marks a set of test parameters so that only `make test-all` runs it."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def precision_of(dtype):
    """Returns a context in which x64 is enabled only if `dtype` is float64."""
    return jax.enable_x64(np.dtype(dtype) == np.float64)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def widened(tree):
    """Casts the floating-point leaves to float64."""
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float64) if is_float(x) else x, tree)


def normal(rng, shape, dtype="float32", scale=1.0):
    return np.asarray(scale * rng.standard_normal(shape)).astype(jnp.dtype(dtype))


def uniform(rng, shape, dtype="float32", low=0.5, high=1.5):
    return np.asarray(rng.uniform(low, high, shape)).astype(jnp.dtype(dtype))


def assert_close(actual, expected, at_least=0.0, terms=0.0):
    """Compares pytrees, each leaf as closely as its own dtype allows.

    An entry's error may be a fraction of its magnitude, plus a fraction of the median magnitude in
    its leaf. Using the largest magnitude would hide errors in every entry of a softmax gradient but
    the label's. `at_least` is a lower bound on that fraction. Where small entries result from much
    larger terms that cancel, `terms` gives the magnitude of those terms.
    """
    for (path, got), want in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert got.shape == np.shape(want)
        if not is_float(got):
            np.testing.assert_array_equal(got, want)
            continue
        tolerance = max(TOLERANCE[got.dtype.name], at_least)
        want = np.asarray(want).astype(np.float64)
        magnitudes = np.abs(want[np.isfinite(want) & (want != 0)])
        scale = max(np.median(magnitudes) if magnitudes.size else 0, terms)
        floor = float(jnp.finfo(got.dtype).smallest_subnormal) if got.dtype == np.float16 else 1e-30
        # A 16-bit result is rounded from a float32 one, so it gets float32's absolute tolerance.
        absolute = scale * max(
            TOLERANCE["float32"] if got.dtype.itemsize == 2 else tolerance, at_least
        )
        np.testing.assert_allclose(
            np.asarray(got).astype(np.float64),
            want,
            rtol=tolerance,
            atol=absolute + floor,
            err_msg=f"at {jax.tree_util.keystr(path)}",
        )


def assert_same_bits(actual, expected):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert np.asarray(got).tobytes() == np.asarray(want).tobytes()


def assert_docstring_runs(public):
    names = {"jax": jax, "jnp": jnp, "np": np, "jax_ops": jax_ops}
    examples = doctest.DocTestParser().get_doctest(
        public.__doc__, names, public.__name__, None, None
    )
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


def function_of_floats(f, args, wrt=None):
    """Returns `f` as a function of the arguments `wrt` alone, and those arguments.

    By default, `wrt` has the positions of all floating-point arguments.
    """
    wrt = [i for i, x in enumerate(args) if is_float(x)] if wrt is None else wrt

    def g(*floats):
        given = dict(zip(wrt, floats, strict=True))
        return f(*(given.get(i, x) for i, x in enumerate(args)))

    return g, [args[i] for i in wrt]


def probe(outputs):
    """Returns a weighted sum of the outputs. The weights vary, and are exact in every dtype."""
    total = 0.0
    for i, y in enumerate(filter(is_float, jax.tree.leaves(outputs))):
        pattern = (np.arange(y.size).reshape(y.shape) + i) * 5 % 7 / 4 - 0.625
        total += (y.astype(jnp.promote_types(y.dtype, "float32")) * pattern.astype("float32")).sum()
    return total


def with_gradients(f, wrt=None):
    """Returns a function that gives `f`'s outputs and the gradients of `probe(outputs)`."""

    def run(*args):
        g, floats = function_of_floats(f, args, wrt)

        def loss(*xs):
            outputs = g(*xs)
            return probe(outputs), outputs

        gradients, outputs = jax.grad(loss, range(len(floats)), has_aux=True)(*floats)
        return outputs, gradients

    return run


def in_float64(reference, *args, wrt=None):
    """Runs `with_gradients(reference)` in float64, under jit because that is faster than eagerly.

    Only floats are traced, because the dropout references need a concrete key.
    """
    g, floats = function_of_floats(with_gradients(reference, wrt), widened(args))
    with jax.enable_x64():
        return jax.jit(g)(*floats)


def check(f, reference, *args, wrt=None, at_least=0.0, terms=0.0):
    """Compares `f`'s values and gradients under jit with the reference's in float64."""
    expected = in_float64(reference, *args, wrt=wrt)
    with precision_of(next(x.dtype for x in args if is_float(x))):
        assert_close(jax.jit(f)(*args), expected[0], at_least, terms)
        outputs, gradients = jax.jit(with_gradients(f, wrt))(*args)
    assert_close((outputs, gradients), expected, at_least, terms)
    assert [g.dtype for g in gradients] == [x.dtype for x in function_of_floats(f, args, wrt)[1]]


def custom_calls(text):
    """Returns the FFI targets of jax_ops in StableHLO or HLO text, without their prefix."""
    return re.findall(r'(?:custom_call @|custom_call_target=")jax_ops_(\w+)', text)
