"""A context that the caller enters inside `jit` still holds when the operators are lowered."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    assert_close,
    exhaustive,
    function_of_floats,
    heads,
    in_float64,
    probe,
    with_gradients,
)
from support.cases import BY_NAME, parameter

pytestmark = pytest.mark.jax_dependent

LINEAR = [case for case in BY_NAME.values() if case.is_linear]


def matmul_precisions(f, *args):
    dots = re.findall(r"stablehlo.dot_general.*", jax.jit(f).lower(*args).as_text())
    assert dots
    return {"HIGHEST" in dot for dot in dots}


@pytest.mark.parametrize(("inside", "outside"), [("highest", None), exhaustive(None, "highest")])
@pytest.mark.parametrize("case", LINEAR, ids=lambda case: case.name)
def test_matmul_precision(case, inside, outside):
    """The gradients are taken outside the context, and every matmul must still have it."""
    args = case.draw()
    f, floats = function_of_floats(jax.default_matmul_precision(inside)(case.function), args)
    gradient = jax.grad(lambda *xs: probe(f(*xs)), range(len(floats)))
    with jax.default_matmul_precision(outside):
        for g in f, gradient, jax.grad(lambda *xs: probe(gradient(*xs))):
            assert matmul_precisions(g, *floats) == {inside == "highest"}


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_float32_at_the_default_precision(reduction, rng):
    """On a GPU that is TensorFloat-32, whose operands keep 10 bits, as many as float16's."""
    args = heads.draw(rng, (300,), 256, 1000, "float32")
    with jax.default_matmul_precision(None):
        heads.check_head(args, {"reduction": reduction}, limits=(1e-2, 2e-3))


@pytest.mark.parametrize("case", [parameter(case) for case in BY_NAME.values()])
def test_x64_entered_inside_jit(case):
    args = case.draw()

    def widening(*xs):
        with jax.enable_x64():
            wide = [x.astype("float64") if jnp.issubdtype(x.dtype, jnp.floating) else x for x in xs]
            out = with_gradients(case.function)(*wide)
            return jax.tree.map(
                lambda y: y.astype("float32" if y.dtype.kind == "f" else "int32"), out
            )

    expected = in_float64(case.reference, *args)
    for got, want in zip(*map(jax.tree.leaves, (jax.jit(widening)(*args), expected)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("name", ["softmax_mean", "linear_mean", "sigmoid_mean", "rnnt"])
def test_x64_left_inside_jit(name, x64):
    case = BY_NAME[name]
    with jax.enable_x64(False):
        expected = jax.jit(with_gradients(case.function))(*case.draw())
    inside = jax.enable_x64(False)(with_gradients(case.function))
    assert_close(jax.jit(inside)(*case.draw()), expected)
