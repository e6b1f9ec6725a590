"""Imports and includes point one way: a folder uses only itself and those before it."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("sources", "levels", "use"),
    [
        (
            "jax_ops/_[!_]*",
            "_core _affine _random _loss _row_losses _element_loss _linear _lazy _speech "
            "_sampling _ops _route_times",
            r"^from jax_ops\.(\w+)",
        ),
        ("cuda/*/", "simd ffi loop gemm shared head sampling ops", r'^#include "(?!xla)(\w+)/'),
    ],
    ids=["python", "c++"],
)
def test_no_level_uses_a_later_one(sources, levels, use):
    levels = levels.split()
    paths = [path for path in ROOT.glob(sources) if path.suffix == ".py" or any(path.glob("*.*"))]
    found = {path.stem: path for path in paths}
    assert set(found) == set(levels)
    for level, path in found.items():
        for file in [path] if path.is_file() else path.rglob("*.*"):
            used = set() if file.suffix == ".pyc" else set(re.findall(use, file.read_text(), re.M))
            assert used <= set(levels[: levels.index(level) + 1]), file
