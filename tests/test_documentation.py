"""The examples in docstrings and in the manual run, and print what they say."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from support import assert_docstring_runs

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parent.parent
# Each layer's docstring runs with its framework's tests.
MODULES = ["", ".sparse", ".compat.optax"]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (importlib.import_module(f"jax_ops{suffix}") for suffix in MODULES)
    for name in module.__all__
    if name not in ("sparse", "SoftmaxAux")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_example(name):
    assert_docstring_runs(PUBLIC[name])


@pytest.mark.parametrize("page", ["README.md", "docs/sharding.md"])
def test_manual_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    for block in blocks:
        exec(block, names)
        assert np.isfinite(names.pop("loss"))
    assert blocks
