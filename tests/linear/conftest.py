"""Runs a test on a tensor-core route. Without a suitable GPU, the kernels run on an emulator."""

import ctypes
import os
import subprocess
from pathlib import Path

import jax
import pytest

from jax_ops._core import backend
from jax_ops._linear import devices, plan

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    """Registers the targets for the CPU, and returns their signatures."""
    path, folders = tmp_path_factory.mktemp("emulated") / "module.so", [TESTS / "emulated"]
    folders += TESTS.parent / "cuda", jax.ffi.include_dir()
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-w", "-shared", "-fPIC"]
    options = ["-fvisibility=hidden", "-Wno-psabi", *(f"-I{folder}" for folder in folders)]
    subprocess.run([*compiler, *options, folders[0] / "module.cc", "-o", path], check=True)
    library, handler, signatures = ctypes.CDLL(path), ctypes.c_void_p(), {}
    library.describe.restype = ctypes.c_char_p
    while text := library.describe(ctypes.c_size_t(len(signatures)), ctypes.byref(handler)):
        name, operands, results = text.decode().split(";")
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
        signature = backend.Signature(operands.split(), results.split(), [])
        signatures[name.removeprefix("jax_ops_")] = signature
    return signatures


@pytest.fixture
def emulated_route(request, monkeypatch):
    """Emulates the route that the test's parameter names, on the CPU devices. Returns its name."""
    name = getattr(request, "param", "hopper")
    emulate(name, request, monkeypatch)
    with jax.default_device(jax.devices("cpu")[0]):
        yield name


@pytest.fixture
def route(request, monkeypatch):
    """This is like `emulated_route`, but takes the GPU if that can run the route."""
    name = getattr(request, "param", "hopper")
    # This is not the package's own detection, so that a GPU which that misses fails the tests.
    major = int(float(getattr(jax.devices()[0], "compute_capability", 0)))
    is_native = major == 9 if name == "hopper" else major >= 8
    if is_native:
        monkeypatch.setattr(plan, "MIN_TENSOR_CORE_LOGITS", 0)
        is_forced = name == "ampere" and major not in (8, 12)
        monkeypatch.setenv("JAX_OPS_TENSOR_CORES", "ampere" if is_forced else "")
    else:
        emulate(name, request, monkeypatch)
    with jax.default_device(None if is_native else jax.devices("cpu")[0]):
        yield name


def emulate(name, request, monkeypatch):
    for target, signature in request.getfixturevalue("emulator").items():
        monkeypatch.setitem(backend.SIGNATURES, target, signature)
    monkeypatch.setattr(plan, "MIN_TENSOR_CORE_LOGITS", 0)
    monkeypatch.setattr(devices, "tensor_core_gpu", lambda *_: devices.Gpu.of(name, 132))
    # The variable is part of JAX's cache keys, so the two routes share no lowering.
    monkeypatch.setenv("JAX_OPS_TENSOR_CORES", "ampere" if name == "ampere" else "")
