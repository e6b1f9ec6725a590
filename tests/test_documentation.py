"""The examples in docstrings and in the manual run, and print what they say."""

import doctest
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops

ROOT = Path(__file__).parent.parent
MODULES = ["", ".sparse", ".compat.optax", ".compat.nnx", ".compat.linen", ".compat.equinox"]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (importlib.import_module(f"jax_ops{suffix}") for suffix in MODULES)
    for name in module.__all__
    if name not in ("sparse", "SoftmaxAux")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_example(name):
    names = {"jax": jax, "jnp": jnp, "np": np, "jax_ops": jax_ops}
    examples = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


@pytest.mark.parametrize("page", ["README.md", "docs/sharding.md"])
def test_manual_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    for block in blocks:
        exec(block, names)
        assert np.isfinite(names.pop("loss"))
    assert blocks
