"""What the planner knows about the devices that a program is lowered for."""

import re
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh

from jax_ops._core import Lowering, backend

# An abstract mesh need not give its GPUs' number of multiprocessors. This is the H100 SXM's.
_ASSUMED_MULTIPROCESSORS = 132
# Of a GPU that is not on this host, only the name is known. These patterns give one compute
# capability for each family.
_FAMILIES = {
    r"NVIDIA ([AL]\d{1,3}[A-Z]?\b|GeForce RTX [345]0|RTX (A\d|PRO|\d+ .*Ada))": "8.0",
    r"NVIDIA G?H\d{2,3}\b": "9.0",
    r"NVIDIA G?B\d{3}\b": "10.0",
}


class Gpu(NamedTuple):
    """A GPU and the tensor-core kernels that it runs. cuda/gemm/geometry.h defines the sizes."""

    route: str
    multiprocessors: int
    tile_m: int
    tile_n: int
    warp_n: int  # The forward matmul gives its statistics for tiles of this many classes.
    cluster_size: int

    @staticmethod
    def of(route: str, multiprocessors: int) -> "Gpu":
        geometry = backend.cpu.sm90_geometry if route == "hopper" else backend.cpu.sm80_geometry
        return Gpu(route, multiprocessors, *geometry)

    @property
    def has_tma(self) -> bool:
        """Without TMA, the kernels read and write a matrix's rows only in whole 16 bytes."""
        return self.route == "hopper"

    @property
    def row_block(self) -> int:
        """One cluster of the forward matmul takes this many rows at a time."""
        return self.cluster_size * self.tile_m


class Devices(NamedTuple):
    mesh: AbstractMesh  # It is empty if the program names no mesh.
    # The platform is None where only an operator's formula can run.
    platform: str | None = None
    auto_devices: int = 1  # XLA's partitioner may split the call over this many devices.
    gpu: Gpu | None = None
    has_kernels: bool = False  # The build includes the kernels of `gpu`.
    is_export: bool = False


def devices_of(lowering: Lowering, mesh: AbstractMesh, forces_ampere: bool) -> Devices:
    gpu = tensor_core_gpu(lowering, forces_ampere)
    has_kernels = gpu is not None and f"head_forward_{gpu.route}" in backend.SIGNATURES
    return Devices(
        mesh, lowering.platform, lowering.auto_devices(), gpu, has_kernels, lowering.is_export
    )


def tensor_core_gpu(lowering: Lowering, forces_ampere: bool) -> Gpu | None:
    """Describes the mesh's devices, or else this host's, if they all take one tensor-core route."""
    if lowering.platform != "cuda":
        return None
    abstract = lowering.abstract_device()
    local = [
        d for d in jax.local_devices() if not abstract or abstract.device_kind == d.device_kind
    ]
    capabilities = [getattr(device, "compute_capability", "0") for device in local] or [
        capability for name, capability in _FAMILIES.items() if re.match(name, abstract.device_kind)
    ]
    routes = {route_for(capability, forces_ampere) for capability in capabilities}
    if len(routes) != 1 or (route := routes.pop()) is None:
        return None
    multiprocessors = abstract.num_cores if abstract else local[0].core_count
    return Gpu.of(route, multiprocessors or _ASSUMED_MULTIPROCESSORS)


def route_for(compute_capability: str, forces_ampere: bool) -> str | None:
    """Returns a GPU's tensor-core route, if it has one.

    Every GPU from Ampere on has mma.sync. On Hopper and on data-center Blackwell that instruction
    is far below the tensor cores' peak, so these take the "ampere" route only if it is forced.
    """
    major = compute_capability.partition(".")[0]
    if major in ("8", "12") or (forces_ampere and major.isdigit() and int(major) >= 8):
        return "ampere"
    return "hopper" if major == "9" else None
