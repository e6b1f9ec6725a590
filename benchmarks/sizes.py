"""The cost of a call on a tiny input, and its growth from a usual size to ten times that."""

import argparse
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")

import jax
import linear_workloads
import measure
import speech_workloads
import workloads


def jobs(scale: int, width: int) -> list[workloads.Workload]:
    """Each has `scale` times the rows of the smallest."""
    dtype = "bfloat16"
    return [
        next(workloads.scaling(8 * scale, width, dtype)),
        next(workloads.sequences(64 * scale, dtype)),
        next(workloads.norms(8 * scale, min(width, 4096), dtype)),
        next(workloads.dropouts(8 * scale, width, dtype)),
        next(workloads.sigmoids(8 * scale, width, dtype)),
        workloads.smoothed_softmax(8 * scale, width, dtype),
        linear_workloads.linear(8 * scale, 64, width, dtype),
        next(speech_workloads.on_frames(scale, 50, min(width, 1024), 10, "float32")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only checks that the script runs")
    options = parser.parse_args()
    print(
        "| µs a call | ours, eager | usual, eager | ours, jitted | usual, jitted |\n"
        + "| --- " * 5
        + "|"
    )
    for job in jobs(1, 128):
        args, pair = job.inputs(), [job.contenders[name] for name in ("ours", "usual")]
        times = [
            measure.milliseconds(lambda f=f, args=args: f(*args), jax.block_until_ready)
            for f in pair
        ]
        times += [measure.measure_jax(f, args).milliseconds for f in pair]
        print(f"| {job.name} | " + " | ".join(f"{1e3 * t:.0f}" for t in times) + " |", flush=True)

    print("\n| at ten times the rows | time grows by | temporary MiB |\n" + "| --- " * 3 + "|")
    scale, width = (1, 128) if options.tiny else (1024 if measure.on_gpu() else 8, 32768)
    for usual, tenfold in zip(jobs(scale, width), jobs(10 * scale, width), strict=True):
        small, large = (
            measure.measure_jax(w.contenders["ours"], w.inputs()) for w in (usual, tenfold)
        )
        memory = f"{small.temporary_mib:.0f} to {large.temporary_mib:.0f}"
        print(
            f"| {usual.name} | {large.milliseconds / small.milliseconds:.1f} | {memory} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
