"""What the planner knows about the devices that a program is lowered for."""

import re
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh

from jax_ops._core import Lowering, backend

# An abstract mesh need not give its GPUs' number of multiprocessors. This is the H100 SXM's.
_ASSUMED_MULTIPROCESSORS = 132


class Gpu(NamedTuple):
    """A GPU whose architecture has tensor-core kernels. cuda/gemm/geometry.h defines the sizes."""

    route: str
    multiprocessors: int
    tile_m: int
    tile_n: int
    cluster_size: int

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
    has_kernels: bool = False  # The build includes the tensor-core kernels.
    is_export: bool = False


def devices_of(lowering: Lowering, mesh: AbstractMesh) -> Devices:
    return Devices(
        mesh,
        lowering.platform,
        lowering.auto_devices(),
        tensor_core_gpu(lowering),
        has_kernels="head_forward" in backend.SIGNATURES,
        is_export=lowering.is_export,
    )


def tensor_core_gpu(lowering: Lowering) -> Gpu | None:
    """Describes the mesh's devices, or else this host's, if they are all Hopper GPUs."""
    abstract = lowering.abstract_device()
    local = [
        d for d in jax.local_devices() if not abstract or abstract.device_kind == d.device_kind
    ]
    if local:
        is_hopper = all(getattr(device, "compute_capability", None) == "9.0" for device in local)
    else:
        # Of a device that is not on this host, such as an H100, H20 or GH200, only the name is
        # known.
        is_hopper = bool(re.match(r"NVIDIA G?H\d{2,3}\b", abstract.device_kind))
    if lowering.platform != "cuda" or not is_hopper:
        return None
    multiprocessors = abstract.num_cores if abstract else local[0].core_count
    return Gpu("hopper", multiprocessors or _ASSUMED_MULTIPROCESSORS, *backend.cpu.sm90_geometry)
