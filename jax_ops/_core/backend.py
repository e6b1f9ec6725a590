"""Loads the compiled handlers and registers them with XLA."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType
from typing import NamedTuple

import jax
import jaxlib


def _require_jaxlib(oldest: str) -> None:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:3]]

    # Handlers built for a newer XLA than the running one stop JAX's whole backend from starting.
    if numbers(jaxlib.__version__) < numbers(oldest):
        raise ImportError(
            f"jax_ops needs jaxlib {oldest} or later, but {jaxlib.__version__} is installed. "
            f"Run: pip install --upgrade 'jax>={oldest}'"
        )


def _load(name: str) -> ModuleType | None:
    """Returns an extension module, or None if it was not built. A broken module still raises."""
    name = f"jax_ops.{name}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def _load_cpu() -> ModuleType:
    baseline = _load("_cpu")
    if baseline is None:
        raise ImportError(
            "jax_ops' compiled extension is missing. If this is the source tree, it hides any "
            "installed copy: leave the directory, or install with `pip install -e .`"
        )
    if baseline.has_avx2 and not os.environ.get("JAX_OPS_DISABLE_AVX2"):
        return _load("_cpu_avx2") or baseline
    return baseline


cpu = _load_cpu()
_require_jaxlib(cpu.jaxlib_version)
cuda = _load("_cuda")
# Every backend has these targets, so an exported program may call them.
TARGETS = tuple(sorted(cpu.targets))


class Signature(NamedTuple):
    """The names of an FFI target's buffers, in order."""

    operands: list[str]
    results: list[str]
    shorter_counts: list[int]  # A call may also end its operands after any of these counts.


def _register(module: ModuleType, platform: str) -> dict[str, Signature]:
    """Registers the module's handlers for `platform`, and returns their targets' signatures."""
    signatures = {}
    for name, (handler, *names) in module.targets.items():
        if platform == "CUDA":
            # The initialize stage loads the kernels before any collective of the program can run.
            handler = {"initialize": module.initialize, "execute": handler}
        try:
            jax.ffi.register_ffi_target(name, handler, platform=platform)
        except RuntimeError as error:
            if "API version" not in str(error):
                raise
            raise ImportError(
                f"jax_ops was built with the headers of jaxlib {module.jaxlib_version}, which "
                f"jaxlib {jaxlib.__version__} no longer loads. Upgrade jax_ops, or rebuild it with "
                f"this jaxlib's headers: JAX_OPS_JAXLIB={jaxlib.__path__[0]} "
                "pip install --force-reinstall --no-deps --no-cache-dir <jax_ops source>"
            ) from error
        signatures[name.removeprefix("jax_ops_")] = Signature(*names)
    return signatures


# The CPU goes first: XLA checks CPU handlers at once, but GPU handlers only when their backend
# starts.
SIGNATURES = _register(cpu, "cpu") | (_register(cuda, "CUDA") if cuda else {})
for _name in SIGNATURES:
    jax.ffi.register_ffi_target_as_batch_partitionable(f"jax_ops_{_name}")


def require_cuda() -> None:
    """Raises if a program is lowered for a local GPU, but the CUDA kernels were not built."""
    # Lowering for a GPU that the machine lacks is allowed, because `jax.export` does that.
    if cuda is None and jax.default_backend() == "gpu":
        raise RuntimeError(
            "This jax_ops was built for the CPU alone, but the computation is on an NVIDIA GPU. "
            "Reinstall it with JAX_OPS_CUDA_ARCHITECTURES unset: "
            "pip install --force-reinstall --no-deps --no-cache-dir <jax_ops source>"
        )


@functools.cache
def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """Returns the `disabled_checks` that let `jax.export.export` accept jax_ops' custom calls.

    The calls keep their meaning in later releases. Import jax_ops before running the program.

    >>> f = jax.jit(lambda x: jax_ops.scale(x, 2.0))
    >>> exported = jax.export.export(f, disabled_checks=jax_ops.export_checks())(jnp.ones(2))
    >>> print(exported.call(jnp.ones(2)))
    [2. 2.]
    """
    return tuple(jax.export.DisabledSafetyCheck.custom_call(name) for name in TARGETS)
