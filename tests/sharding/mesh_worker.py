"""The cases on meshes that the suite's own process cannot make. test_processes.py starts it.

mocked                           compiles every case for four mocked GPUs
partly-manual [CASE ...]         runs cases in a shard_map over one axis of three, on 8 CPU devices
distributed ADDRESS COUNT RANK LAYOUT [CASE ...]
                                 is one of COUNT processes that have four devices between them
"""

import os
import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, custom_calls, draws, heads, is_float, probe, with_gradients
from support.cases import BY_NAME, CASES, EVERY_CASE, TRANSCRIPTS, Case, X
from support.sharded import SIZES, largest_transfer, place, shardings_for, spec_for, transfer_limit

import jax_ops
from jax_ops._core import backend, xla_fusion
from jax_ops.compat import optax as compat

BOTH = "x", "y"
# For each layout, the axes that split the examples and those that split the classes.
LAYOUTS = {"data-parallel": (BOTH, None), "fsdp": (BOTH, None), "split-vocabulary": ("x", "y")}
# What marks a row as masked, by the way that the argument is drawn.
MASKED = dict.fromkeys(
    [draws.classes, draws.first_classes, draws.repeated_classes, draws.binary], -100
)
MASKED |= {draws.flags: False, draws.symbol_counts: 0, draws.frame_counts: 1}


def mesh_for(number):
    """test_sharding.py runs every case on both kinds of axis. Here they take turns."""
    kind = (AxisType.Auto, AxisType.Explicit)[number % 2]
    return Mesh(np.reshape(jax.devices(), (2, 2)), BOTH, axis_types=(kind, kind))


def compile_for_mocked_gpus():
    jax.config.update("jax_mock_gpu_topology", "4x1x1")
    for number, case in enumerate(CASES):
        args, mesh = case.draw(**SIZES), mesh_for(number)
        shardings = shardings_for(case, mesh, {"b": "x", case.splits[1:][-1:]: "y"})
        types = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s)
            for x, s in zip(args, shardings, strict=True)
        ]
        with jax.set_mesh(mesh):
            text = jax.jit(with_gradients(case.function)).lower(*types).compile().as_text()
        assert custom_calls(text) or not case.targets, case.name
        assert largest_transfer(text) <= transfer_limit(case, args, mesh), case.name


def optax_ctc(logits, frames, labels, counts):
    paddings = (
        jnp.arange(x.shape[1]) >= n[:, None] for x, n in ((logits, frames), (labels, counts))
    )
    return compat.ctc_loss(logits, next(paddings), labels, next(paddings))


def run_partly_manual(*names):
    """Each dimension but the examples takes a turn on an Auto axis. A fault aborts the process."""
    cases = BY_NAME | {"optax_ctc": Case("optax_ctc", optax_ctc, None, (X, *TRANSCRIPTS), (), ())}
    mesh = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("data", "fsdp", "tp"))
    for case in map(cases.get, names or cases):
        args = case.draw(**SIZES, l=3)
        specs = [spec_for(dims, {"b": "data"}) for dims, _ in case.arguments]

        def own(*xs, case=case):
            return probe(case.function(*xs))

        def halves(*xs, specs=specs):
            pairs = list(zip(xs, specs, strict=True))
            return sum(
                own(*(jnp.split(x, 2)[i] if any(s) else x for x, s in pairs)) for i in (0, 1)
            )

        expected = jax.jit(with_gradients(halves))(*args)
        f = jax.shard_map(
            lambda *xs: jax.lax.psum(own(*xs), "data"),
            in_specs=(*specs,),
            out_specs=P(),
            axis_names={"data"},
        )
        sizes = {
            d: n
            for (dims, _), x in zip(case.arguments, args, strict=True)
            for d, n in zip(dims, x.shape, strict=True)
        }
        for dim in (dim for dim in "skuh" if sizes.get(dim, 1) % 2 == 0):
            print(case.name, dim, flush=True)
            with jax.set_mesh(mesh):
                placed = place(case, args, mesh, {"b": ("data", "fsdp"), dim: "tp"})
                assert_close(jax.jit(with_gradients(f))(*placed), expected, 1e-4, case.terms)


def spec_in(layout, dims, x):
    examples, classes = LAYOUTS[layout]
    if layout == "fsdp" and is_float(x) and "b" not in dims:
        split = next((dim for dim, size in zip(dims, x.shape, strict=True) if size % 4 == 0), None)
        return spec_for(dims, {split: BOTH})
    has_even_classes = "k" in dims and x.shape[dims.index("k")] % 2 == 0
    return spec_for(dims, {"b": examples, "k": classes if has_even_classes else None})


def compare_with_one_device(f, args, all_dims, layout, mesh, check):
    """Returns the targets of the sharded program."""
    f = jax.jit(with_gradients(f))
    shardings = [
        NamedSharding(mesh, spec_in(layout, *pair)) for pair in zip(all_dims, args, strict=True)
    ]
    placed = [
        jax.make_array_from_callback(x.shape, s, x.__getitem__)
        for x, s in zip(args, shardings, strict=True)
    ]
    with jax.set_mesh(mesh):
        compiled = f.lower(*placed).compile()
    # The sharded program goes first, so that a process's first kernel runs beside collectives.
    results = jax.block_until_ready(compiled(*placed))
    for got, want in zip(*map(jax.tree.leaves, (results, jax.device_get(f(*args)))), strict=True):
        for shard in got.addressable_shards:
            check(np.asarray(shard.data), want, shard.index)
    return set(custom_calls(compiled.as_text()))


def run_cases(layout, cases):
    for number, case in enumerate(cases):
        print(case.name, flush=True)
        args = case.draw(**SIZES)
        # Of four devices, the first two keep next to nothing, and the third half of its rows.
        for x, (_, how) in zip(args, case.arguments, strict=True):
            if how in MASKED:
                x[:5] = MASKED[how]

        def check(got, want, index, case=case):
            assert_close(got, want[index], 1e-4, case.terms)

        all_dims = [dims for dims, _ in case.arguments]
        targets = compare_with_one_device(
            case.function, args, all_dims, layout, mesh_for(number), check
        )
        # A norm whose features are split on an Explicit axis is left to XLA.
        is_split_anyway = layout == "split-vocabulary" and "k" not in case.splits
        assert targets or not case.targets or is_split_anyway


def run_large_heads(layout):
    """Heads large enough for a tensor-core route, whose devices loop over 0 to 4 chunks of rows."""
    rng = np.random.default_rng(0)
    major = int(float(getattr(jax.local_devices()[0], "compute_capability", 0)))
    route = {8: "ampere", 9: "hopper", 12: "ampere"}.get(major)
    mean = partial(jax_ops.linear_cross_entropy, reduction="mean", label_smoothing=0.125)
    entropy = partial(jax_ops.linear_log_probs, temperature=0.7, return_entropy=True)
    capped = partial(entropy, softcap=30.0)

    def many_ids(hidden, kernel, labels, **options):
        ids = jnp.where(
            labels[..., None] < 0, -100, (labels[..., None] + 997 * np.arange(9)) % 30000
        )
        return jax_ops.linear_log_probs(hidden, kernel, ids, **options)

    def distilled(hidden, kernel, labels, **options):
        teacher = jax.lax.stop_gradient((abs(hidden), kernel))
        options |= {"label_weight": 0.25, "reduction": "mean"}
        return jax_ops.linear_distillation_loss(hidden, kernel, *teacher, labels, **options)

    def on_ampere(*args, **options):
        with mock.patch.dict(os.environ, JAX_OPS_TENSOR_CORES="ampere"):
            return mean(*args, **options)

    named = {"vocabulary_axes": "y" if layout == "split-vocabulary" else ()}

    def check(got, want, index):
        error = np.linalg.norm(got.astype(float) - want[index].astype(float))
        assert error <= 1e-2 * np.linalg.norm(want[index].astype(float))

    for number, f, classes, options in [
        (0, mean, 32768, named),
        (0, mean, 32768, {}),
        (0, mean, 30001, {}),
        (1, mean, 32768, {}),
        (0, entropy, 32768, named),
        (0, entropy, 32768, {}),
        (0, capped, 32768, named),
        (0, partial(many_ids), 32768, named),
        (0, partial(distilled), 32768, named),
        (0, partial(on_ampere), 32768, named),
        (0, mean, 32768, named | {"compute_dtype": "float16"}),
    ]:
        print(f.func.__name__, classes, options, flush=True)
        hidden, kernel, _, labels = heads.draw(rng, (8, 512), 128, classes, "bfloat16")
        labels[:3], labels[4:6, 30:] = -100, -100
        f, args = partial(f, chunk_size=1024, **options), (hidden, kernel, labels)
        targets = compare_with_one_device(
            f, args, ("bsh", "hk", "bs"), layout, mesh_for(number), check
        )
        wanted = f"head_forward_{route}" if route else None
        if f.func is distilled:
            wanted = "head_distillation_hopper" if route == "hopper" else None
        if f.func is on_ampere and major >= 8:
            wanted = "head_forward_ampere"
        assert wanted in targets if wanted else not any(x.startswith("head_") for x in targets)


def run_split_sampling(layout):
    """Rows this wide take clusters, and Explicit axes of classes take a search across devices."""
    logits = np.random.default_rng(0).standard_normal((8, 70000), np.float32)

    def f(x):
        draws = [jax_ops.sample(np.uint32([1, 2]), x, top_k=k, top_p=0.9) for k in (None, 50)]
        return jax_ops.top_k(x, 20), draws

    def check(got, want, index):
        assert_close(got, want[index])

    for number in range(2):
        targets = compare_with_one_device(f, [logits], ["bk"], layout, mesh_for(number), check)
        assert targets == {"sample", "top_k"}


def run_distributed(address, count, rank, layout, *names):
    on_gpus = os.environ["JAX_PLATFORMS"] == "cuda"
    jax.distributed.initialize(
        address,
        int(count),
        int(rank),
        local_device_ids=[0] if on_gpus else None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    if on_gpus:
        assert backend.cuda.devices_with_kernels_loaded() == 0
        run_large_heads(layout)
        # Only XLA's initialize stage loads them.
        assert backend.cuda.devices_with_kernels_loaded() == 1
    if not names or "sample" in names:
        run_split_sampling(layout)
    run_cases(layout, [BY_NAME[name] for name in names] or EVERY_CASE)


if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")
    # As in the rest of the suite, these small calls take the kernels, which are what is tested.
    xla_fusion.forced_choice = "kernel"
    modes = {
        "mocked": compile_for_mocked_gpus,
        "partly-manual": run_partly_manual,
        "distributed": run_distributed,
    }
    modes[sys.argv[1]](*sys.argv[2:])
    print("every case passed")
