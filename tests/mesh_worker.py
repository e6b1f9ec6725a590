"""The cases on a 2 x 2 mesh that spans processes. test_processes.py starts it.

Given a coordinator's address and a process number, it runs the cases that are named after those, or
else one for each set of targets. Otherwise it compiles every case for four mocked GPUs.
"""

import sys

import jax
import numpy as np
from cases import BY_NAME, CASES
from jax.sharding import AxisType, Mesh
from sharded import SIZES, largest_transfer, place, shardings_for
from support import assert_close, custom_calls, is_float, with_gradients


def check(case, mesh, run):
    args, f = case.draw(**SIZES), with_gradients(case.function)
    layout = {"b": "x", case.splits[1:][-1:]: "y"}
    shardings = shardings_for(case, mesh, layout)
    specs = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s)
        for x, s in zip(args, shardings, strict=True)
    ]
    with jax.set_mesh(mesh):
        compiled = jax.jit(f).lower(*specs).compile()
    assert custom_calls(compiled.as_text()) or not case.targets, case.name
    assert largest_transfer(compiled.as_text()) < next(filter(is_float, args)).size // 4, case.name
    if run:
        results = jax.tree.leaves(compiled(*place(case, args, mesh, layout)))
        expected = jax.tree.leaves(jax.jit(f)(*args))
        for got, want in zip(results, expected, strict=True):
            for shard in got.addressable_shards:
                assert_close(shard.data, np.asarray(want)[shard.index], 1e-4)


if __name__ == "__main__":
    distributed = len(sys.argv) > 1
    if distributed:
        jax.distributed.initialize(
            sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
        )
    else:
        jax.config.update("jax_mock_gpu_topology", "4x1x1")
    devices = np.array(jax.devices()).reshape(2, 2)
    # test_sharding.py runs every case on both kinds of axis. Here they take turns.
    one_of_a_kind = {(c.is_linear, c.targets, c.gradient_targets): c for c in CASES}.values()
    named = [BY_NAME[name] for name in sys.argv[3:]]
    for i, case in enumerate(named or (one_of_a_kind if distributed else CASES)):
        kind = (AxisType.Auto, AxisType.Explicit)[i % 2]
        check(case, Mesh(devices, ("x", "y"), axis_types=(kind, kind)), run=distributed)
    print("every case passed")
