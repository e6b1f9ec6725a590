import gc
import os
import re
import tempfile
import zlib

# Four CPU devices serve the sharding tests, also where the rest runs on a GPU.
_FLAGS = ["--xla_force_host_platform_device_count=4"]
# Most of the suite's time goes into compiling small programs, and they need not run fast.
_FLAGS += ["--xla_backend_optimization_level=0", "--xla_gpu_autotune_level=0"]
# Before JAX 0.12, XLA's older emitters for the CPU compile them in less than half the time.
_FLAGS += ["--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"]
os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, os.environ.get("XLA_FLAGS", "")])
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import numpy as np
import pytest
from support.each_choice import redundant_items

from jax_ops._core import xla_fusion

# TensorFloat-32 would hide the kernels' own errors behind the matmuls' errors.
jax.config.update("jax_default_matmul_precision", "highest")

# Tracing makes many objects, and a traceback for each operation. Neither is worth its time here.
gc.set_threshold(100_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)

for _profile, _examples in ("long", 100), ("all", 8), ("quick", 5), ("few", 3):
    hypothesis.settings.register_profile(
        _profile,
        max_examples=_examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--lowering",
        choices=["kernel", "fusion", "rule"],
        default="kernel",
        help="What runs a call that a kernel and XLA's fusion can both serve. A GPU's rule would "
        "leave many of the tests' small calls to XLA, and test_xla_fusion.py covers those.",
    )
    parser.addoption(
        "--each-choice",
        action="store_true",
        help="Run a test with every value of each parameter, but not with every combination.",
    )


def pytest_configure(config):
    """Many tests compile the same programs, so one run's workers share a compilation cache."""
    xla_fusion.forced_choice = None if config.option.lowering == "rule" else config.option.lowering
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="jax_ops-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_OPS_TEST_CACHE"] = folder.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_OPS_TEST_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    # The emulator's tests come first, where xdist won't steal them, so one worker compiles it.
    items.sort(key=lambda item: not item.path.name.startswith("test_tensor_cores"))
    if config.option.each_choice:
        redundant = redundant_items(items)
        config.hook.pytest_deselected(items=list(redundant))
        items[:] = [item for item in items if item not in redundant]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def rng(request):
    """The test's name is the seed, so a test draws the same values alone as in the suite.

    A route's name is left out, so that both routes get the same values.
    """
    name = re.sub(r"(hopper|ampere)-|-(hopper|ampere)|\[(hopper|ampere)\]", "", request.node.name)
    return np.random.default_rng(zlib.crc32(name.encode()))


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
