"""One compiled program gives the same bits, however it is run."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from support import assert_same_bits, exhaustive, with_gradients
from support.cases import each_case

GRAPHS_ON = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
    "xla_gpu_graph_min_graph_size": 1,
}
GRAPHS_OFF = {"xla_gpu_enable_command_buffer": ""}


@pytest.mark.parametrize(
    "options",
    [exhaustive(GRAPHS_OFF), pytest.param(GRAPHS_ON, marks=pytest.mark.gpu)],
    ids=["graphs off", "graphs on"],
)
@each_case
def test_100_runs_from_several_threads(case, options):
    args = list(map(jnp.asarray, case.draw("bfloat16", b=6, s=20, k=600, l=9)))
    run = jax.jit(with_gradients(case.function)).lower(*args).compile(options)
    first = jax.device_get(run(*args))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: assert_same_bits(run(*args), first), range(100)))
