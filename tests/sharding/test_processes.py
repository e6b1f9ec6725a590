"""What needs a Python process of its own."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import jax
import pytest
from support import exhaustive

import jax_ops

TESTS = Path(__file__).parents[1]
WORKER, LAYOUTS = TESTS / "sharding/mesh_worker.py", ["data-parallel", "fsdp", "split-vocabulary"]
# The worker imports the package `support`, which only pytest puts on the path.
PYTHONPATH = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": PYTHONPATH, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process):
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize("disable_avx2", [exhaustive(""), "1"], ids=["best", "baseline"])
def test_self_check_runs_every_operator(disable_avx2):
    output = output_of(start("-m", "jax_ops", JAX_OPS_DISABLE_AVX2=disable_avx2))
    operators = set(jax_ops.__all__) - {
        "LazyLogits",
        "SampleAux",
        "SoftmaxAux",
        "explain",
        "export_checks",
        "sparse",
    }
    operators |= {f"sparse.{name}" for name in jax_ops.sparse.__all__}
    assert {line[:-4] for line in output.splitlines() if line.endswith(": ok")} == operators
    on_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    assert ("bfloat16 linear head: ok, with the Hopper kernels" in output) == on_hopper
    assert "float32 linear head: ok" in output
    assert not disable_avx2 or "CPU kernels: baseline" in output


@pytest.mark.jax_dependent
def test_persistent_compilation_cache_hits(tmp_path):
    program = """
import jax, numpy as np, jax_ops
jax.monitoring.register_event_listener(lambda event, **_: print(event))
mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
x = jax.device_put(np.ones((8, 12), np.float32), jax.NamedSharding(mesh, jax.P("x")))
jax.jit(jax.grad(lambda x: jax_ops.softmax_cross_entropy(x, x, reduction="sum")))(x)
"""
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (output_of(start("-c", program, **environment)) for _ in range(2))
    assert "cache_misses" in first
    assert "cache_hits" in second
    assert "cache_misses" not in second


def run_together(environments, layout, names=""):
    """One process of mesh_worker.py for each environment."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
    workers = [
        start(
            WORKER, "distributed", address, len(environments), rank, layout, *names.split(), **own
        )
        for rank, own in enumerate(environments)
    ]
    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            # The first to fail has the cause. The others would wait for it in a collective.
            for output in as_completed([pool.submit(output_of, worker) for worker in workers]):
                assert "every case passed" in output.result()
        finally:
            for worker in workers:
                worker.kill()


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("split-vocabulary", "dropout softmax_mean linear_mean"),
        *(exhaustive(name, "") for name in LAYOUTS),
    ],
)
@pytest.mark.jax_dependent
def test_two_distributed_processes(layout, names):
    environment = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    run_together([environment] * 2, layout, names)


@pytest.mark.processes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_four_gpu_processes(layout):
    """Each has its own GPU if the machine has four. Otherwise they share."""
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or subprocess.check_output(query, text=True)
    gpus = visible.replace(",", " ").split()
    environments = [
        {
            "JAX_PLATFORMS": "cuda",
            "CUDA_VISIBLE_DEVICES": gpus[rank % len(gpus)],
            "NCCL_SOCKET_IFNAME": "lo",
        }
        for rank in range(4)
    ]
    if len(gpus) < 4:
        # NCCL refuses two ranks on one GPU of one host. So each is a host, and they use sockets.
        sockets = {f"NCCL_{way}_DISABLE": "1" for way in ("IB", "P2P", "SHM")} | {
            "NCCL_NVLS_ENABLE": "0"
        }
        for rank, environment in enumerate(environments):
            environment |= sockets | {"NCCL_HOSTID": f"rank{rank}"}
    run_together(environments, layout)


@pytest.mark.parametrize(
    "names",
    [
        "softmax_mean log_probs ctc_align ctc_greedy_decode optax_ctc rnnt",
        exhaustive(""),
    ],
)
@pytest.mark.jax_dependent
def test_a_shard_map_over_one_axis_of_three(names):
    """XLA's partitioner aborts its process on some gathers there."""
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=8"
    worker = start(WORKER, "partly-manual", *names.split(), JAX_PLATFORMS="cpu", XLA_FLAGS=flags)
    assert "every case passed" in output_of(worker)


@pytest.mark.gpu
def test_compiles_for_four_mocked_gpus():
    # With sharded autotuning, the compiler waits for the devices that are not there.
    environment = {"XLA_FLAGS": "--xla_gpu_shard_autotuning=false"}
    assert "every case passed" in output_of(start(WORKER, "mocked", **environment))


def test_importing_loads_no_framework():
    code = (
        "import sys, jax_ops, jax_ops.compat, jax_ops.compat.optax;"
        "print(sorted({'optax', 'flax', 'equinox'} & set(sys.modules)))"
    )
    # -P keeps a source tree in the working directory from hiding the installed package.
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip() == "[]"


@pytest.mark.jax_dependent
def test_a_dimension_split_128_ways():
    program = """
import jax, numpy as np, jax_ops
x, key = np.ones((2, 128), np.float32), np.uint32([1, 2])
mesh = jax.sharding.Mesh(jax.devices(), "x")
f = jax.jit(lambda x: jax_ops.dropout(key, x))
print((f(jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "x")))) == np.asarray(f(x))).all())
"""
    environment = {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=128",
    }
    assert "True" in output_of(start("-c", program, **environment))


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", ["1", "2"], ids=["sm_86", "with clusters of two"])
def test_plans_for_99_kb_of_shared_memory(cluster):
    limits = {"JAX_OPS_MAX_SHARED_BYTES": str(99 * 1024), "JAX_OPS_MAX_CLUSTER_SIZE": cluster}
    files = TESTS / "ops/test_softmax_cross_entropy.py", TESTS / "ops/test_dropout_add.py"
    chosen = "(test_widths and sum) or (test_norm_widths and rms) or float64-float64"
    assert " passed" in output_of(
        start("-m", "pytest", "-q", *files, "-m", "", "-k", chosen, **limits)
    )
