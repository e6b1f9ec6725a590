"""Exports whose batch and sequence sizes are symbolic."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, custom_calls, function_of_floats, is_float
from support.cases import BY_NAME, EVERY_CASE, parameter

import jax_ops

pytestmark = pytest.mark.jax_dependent


def exported(f, specs, platforms=None):
    return jax.export.export(
        jax.jit(f), platforms=platforms, disabled_checks=jax_ops.export_checks()
    )(*specs)


def with_pullback(function):
    def run(*args):
        f, floats = function_of_floats(function, args)
        outputs, pullback = jax.vjp(f, *floats)
        return jax.tree.leaves((outputs, pullback(outputs)))

    return run


def unchunked_linear(hidden, kernel, labels, bias):
    return jax_ops.linear_cross_entropy(hidden, kernel, labels, bias=bias, reduction="mean")


# Chunks and sparse matrices need known sizes.
SYMBOLIC = [case for case in EVERY_CASE if not case.is_linear and "sparse" not in case.name]
SYMBOLIC.append(replace(BY_NAME["linear"], function=unchunked_linear))


@pytest.mark.parametrize("case", [parameter(case) for case in SYMBOLIC])
def test_symbolic_sizes_keep_the_kernels(case):
    def floats(*args):
        return list(filter(is_float, jax.tree.leaves(case.function(*args))))

    args, f = case.draw(), with_pullback(floats)
    shapes = [", ".join(d if d in "bs" else "_" for d in dims) for dims, _ in case.arguments]
    program = exported(f, jax.export.symbolic_args_specs(args, shapes))
    assert custom_calls(program.mlir_module()) or not case.targets
    assert_close(program.call(*args), jax.jit(f)(*args))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_symbolic_sizes_on_a_mesh(kind):
    def f(x):
        x = jax_ops.dropout(np.array([1, 2], np.uint32), x)
        return x, jax_ops.softmax_cross_entropy(x, abs(x))

    x = np.linspace(-2, 2, 120, dtype=np.float32).reshape(8, 3, 5)
    rows = NamedSharding(Mesh(jax.devices("cpu"), "x", axis_types=(kind,)), P("x"))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4 * b, s, 5"), x.dtype, sharding=rows)
    assert_close(jax.jit(exported(f, [spec], ["cpu"]).call)(jax.device_put(x, rows)), f(x))


def test_a_symbolic_number_of_ids_is_refused():
    args = np.zeros((4, 9), np.float32), np.zeros((4, 3), np.int32)
    specs = jax.export.symbolic_args_specs(args, ["b, _", "b, n"])
    with pytest.raises(ValueError, match="ids must have a fixed number a row"):
        exported(jax_ops.log_probs, specs)
