"""What an operator's lowering knows: the platform, the mesh, and the dimensions that vmap added."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import mlir

from jax_ops._core import avals, records
from jax_ops._core.avals import Shape
from jax_ops._core.layout import Layout
from jax_ops._core.vmaps import mapped_dims

# The copies of a broadcast operand multiply across dimensions, so only the first dimension that is
# split may have a piece for every device.
_MAX_INNER_PIECES = 64


def auto_pieces(shape: Sequence[int], devices: int) -> Shape:
    """Returns, for each dimension, the most equal shards that `devices` devices could give it."""
    pieces: list[int] = []
    for size in shape:
        count = math.gcd(size, devices) if isinstance(size, int) else devices
        if math.prod(pieces) > 1:
            count = max(n for n in range(1, _MAX_INNER_PIECES + 1) if count % n == 0)
        pieces.append(count)
    return tuple(pieces)


class Lowering(NamedTuple):
    """The context that `Operator.lower` gets."""

    platform: str | None  # This is "cpu", "cuda", or None for a platform without kernels.
    ctx: mlir.LoweringRuleContext
    vmaps: int  # This many leading dimensions were added by vmap.
    operands: records.Named

    def can_call(self) -> bool:
        """Returns whether a kernel can be called.

        Handlers take no empty arrays, and a call can be sharded only if its sizes are known.
        """
        operands, results = avals.of_equation(self.ctx)
        sizes = [aval.size for aval in operands + results]
        is_sharded = self.auto_devices() > 1 or bool(avals.mesh_of(*results).explicit_axes)
        return 0 not in sizes and not (is_sharded and any(map(jax.export.is_symbolic_dim, sizes)))

    def auto_devices(self) -> int:
        """Returns the number of devices over which XLA's partitioner may shard the call."""
        mesh = avals.mesh_of(*self.ctx.avals_out)
        if mesh.empty:
            return getattr(self.ctx.module_context.axis_context, "num_devices", 1)
        return avals.shard_count(mesh, mesh.auto_axes)

    def abstract_device(self) -> Any:
        """That of the devices that the program is lowered for, if a mesh names them."""
        context = self.ctx.module_context.axis_context
        meshes = avals.mesh_of(*self.ctx.avals_out), getattr(context, "abstract_mesh", None)
        devices = (mesh.abstract_device for mesh in meshes if mesh is not None)
        return next(filter(None, devices), None)

    @property
    def is_export(self) -> bool:
        return self.ctx.module_context.lowering_parameters.for_export

    def aval(self, name: str) -> avals.Aval:
        """Returns the aval of the operand whose name ends with `name`.

        The aval has the Explicit axes, which the operand lacks while it is lowered.
        """
        pairs = zip(self.operands, avals.of_equation(self.ctx)[0], strict=True)
        return next(aval for full_name, aval in pairs if full_name.endswith(name))

    def layout(self, *, of_result: bool = False, whole: int = 0, extra: Shape = ()) -> Layout:
        """Returns the layout of the first operand or result, followed by `extra` dimensions.

        The last `whole` dimensions and the `extra` ones are not sharded, because the kernel needs
        them on one device.
        """
        operands, results = avals.of_equation(self.ctx)
        main = (results if of_result else operands)[0]
        mapped_shape, mapped_spec = mapped_dims(operands, self.vmaps)
        shape = mapped_shape + main.shape[self.vmaps :]
        spec = (mapped_spec + avals.spec_of(main)[self.vmaps :])[: len(shape) - whole]
        mesh = avals.mesh_of(*results)
        explicit = [avals.shard_count(mesh, axes) for axes in spec]
        local = [n // e for n, e in zip(shape, explicit, strict=False)]
        auto = auto_pieces(local, self.auto_devices())
        padding, names = whole + len(extra), records.last_names(self.operands)
        return Layout(
            self.vmaps,
            shape + extra,
            tuple(e * a for e, a in zip(explicit, auto, strict=True)) + (1,) * padding,
            auto + (1,) * padding,
            spec + (None,) * padding,
            mesh.explicit_axes,
            {
                name: x
                for name, x in zip(names, self.operands.values(), strict=True)
                if names.count(name) == 1
            },
        )
