"""What users stored with a release must work in every later one. Never change tests/stored/.

To store a program for a new case, run this file as a script. It overwrites nothing.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import BY_NAME, CASES
from support import assert_close, custom_calls, widened, with_gradients

import jax_ops
from jax_ops._core import backend

STORED = Path(__file__).parent / "stored"


def program(case):
    def run(*args):
        return jax.tree.leaves((case.function(*args), with_gradients(case.function)(*args)))

    return run


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


@pytest.mark.parametrize("path", sorted(STORED.glob("*.jaxexport")), ids=lambda path: path.stem)
def test_stored_program_still_runs(path):
    case = BY_NAME[path.stem]
    args = case.draw()
    with jax.enable_x64():
        outputs, gradients = with_gradients(case.reference)(*widened(args))
    assert_close(load(path).call(*args), (outputs, outputs, gradients), 3e-5)


def test_every_target_has_a_stored_program():
    modules = (load(path).mlir_module() for path in STORED.glob("*.jaxexport"))
    assert {f"jax_ops_{name}" for m in modules for name in custom_calls(m)} == set(backend.TARGETS)


@pytest.mark.parametrize("record", json.loads((STORED / "masks.json").read_text()))
def test_stored_mask(record):
    key, dims = np.array(record["key"], np.uint32), record["broadcast_dims"]
    mask = jax_ops.dropout_mask(key, record["shape"], record["rate"], broadcast_dims=dims)
    assert np.packbits(mask).tobytes().hex() == record["bits"]


if __name__ == "__main__":
    covered = {
        t for path in STORED.glob("*.jaxexport") for t in custom_calls(load(path).mlir_module())
    }
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_default_matmul_precision", "highest")
    for case in CASES:
        options = {"platforms": ["cpu", "cuda"], "disabled_checks": jax_ops.export_checks()}
        exported = jax.export.export(jax.jit(program(case)), **options)(*case.draw())
        if new := set(custom_calls(exported.mlir_module())) - covered:
            with (STORED / f"{case.name}.jaxexport").open("xb") as file:
                file.write(exported.serialize())
            covered |= new
