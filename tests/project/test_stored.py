"""What users stored with a release must work in every later one. Never change tests/stored/.

The programs directly in that folder come from version 0.1.0, and the others from the version that
names their folder. A program's name is a case's, and for a sharded one also the kind of its axes.
To store more, run this with the oldest JAX:

    PYTHONPATH=tests python tests/project/test_stored.py tests/stored/0.2.0 dropout.Auto
"""

import json
import pickle
import sys
from pathlib import Path

import conftest  # noqa: F401  Sets JAX up when this runs as a script.
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from support import assert_close, custom_calls, in_float64, with_gradients
from support.cases import BY_NAME
from support.sharded import SIZES, place

import jax_ops
from jax_ops._core import backend

pytestmark = [pytest.mark.quick, pytest.mark.jax_dependent]

STORED = Path(__file__).parents[1] / "stored"
PROGRAMS = sorted(STORED.rglob("*.jaxexport"))


def inputs(name):
    """The case, its arguments, their mesh, and those arguments as the program takes them."""
    name, _, kind = name.partition(".")
    case = BY_NAME[name]
    if not kind:
        return case, case.draw(), None, case.draw()
    devices, args = np.reshape(jax.devices("cpu"), (2, 2)), case.draw(**SIZES)
    mesh = Mesh(devices, ("x", "y"), axis_types=(AxisType[kind],) * 2)
    return case, args, mesh, place(case, args, mesh, {"b": "x", case.splits[-1]: "y"})


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_stored_program_still_runs(path):
    case, args, mesh, placed = inputs(path.stem)
    outputs, gradients = in_float64(case.reference, *args)
    with jax.set_mesh(mesh):
        got = jax.jit(load(path).call)(*placed)
    assert_close(got, (outputs, outputs, gradients), 3e-5)


def test_every_target_has_a_stored_program():
    modules = (load(path).mlir_module() for path in PROGRAMS)
    assert {f"jax_ops_{name}" for m in modules for name in custom_calls(m)} == set(backend.TARGETS)


@pytest.mark.parametrize("record", json.loads((STORED / "masks.json").read_text()))
def test_stored_mask(record):
    key, dims = np.array(record["key"], np.uint32), record["broadcast_dims"]
    mask = jax_ops.dropout_mask(key, record["shape"], record["rate"], broadcast_dims=dims)
    assert np.packbits(mask).tobytes().hex() == record["bits"]


def test_pickled_aux_of_version_0_1():
    stored = (
        b"ccopy_reg\n_reconstructor\np0\n(cjax_ops._ops.softmax_loss\nSoftmaxAux\np1\n"
        b"c__builtin__\ntuple\np2\n(F1.5\nI2\ntp3\ntp4\nRp5\n."
    )
    aux = pickle.loads(stored)
    assert type(aux) is jax_ops.SoftmaxAux and aux == (1.5, 2)
    assert b"_loss" not in pickle.dumps(aux)


def test_pickled_sample_aux_names_the_public_module():
    stored = pickle.dumps(jax_ops.SampleAux(-1.5, -0.5))
    assert pickle.loads(stored) == (-1.5, -0.5) and b"_ops.sample" not in stored


def store(folder, name):
    case, _, mesh, placed = inputs(name)

    def run(*args):
        return jax.tree.leaves((case.function(*args), with_gradients(case.function)(*args)))

    options = {"platforms": ["cpu", "cuda"], "disabled_checks": jax_ops.export_checks()}
    with jax.set_mesh(mesh):
        program = jax.export.export(jax.jit(run), **options)(*placed).serialize()
    folder.mkdir(exist_ok=True)
    with (folder / f"{name}.jaxexport").open("xb") as file:
        file.write(program)


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)
    for name in sys.argv[2:]:
        store(Path(sys.argv[1]), name)
