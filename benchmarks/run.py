"""Times each operator beside the copy floor and its peers, and writes a Markdown table."""

import argparse
import dataclasses
import itertools
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

# PyTorch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.7")

import everyday_workloads
import jax
import linear_workloads
import measure
import post_training_workloads
import sampling_workloads
import speech_workloads
import workloads

HEADER = (
    "| workload | floor | ours | % of floor | usual | usual / ours | best JAX | PyTorch "
    "| temporary MiB: ours, usual |\n" + "| --- " * 9 + "|"
)


def run(workload: workloads.Workload, peers: str) -> dict[str, Any]:
    args = workload.inputs()
    contenders = [(name, f, measure.measure_jax) for name, f in workload.contenders.items()]
    if peers == "all":
        contenders += [(name, f, measure.measure_torch) for name, f in workload.torch().items()]
    results = {}
    for name, f, time_it in contenders[: 1 if peers == "none" else None]:
        try:
            results[name] = dataclasses.asdict(time_it(f, args))
            results[name]["milliseconds"] /= workload.steps
        except (RuntimeError, ImportError) as error:
            if name == "ours":
                raise
            print(f"{workload.name}: {name} failed: {str(error)[:200]}", file=sys.stderr)
    floor = None
    if workload.passes:
        largest = max(x.nbytes for x in jax.tree.leaves(args))
        floor = workload.passes * largest / measure.copy_rate()[0]
    elif workload.products:
        del args
        floor = measure.measure_jax(workload.products[0], workload.products[1]()).milliseconds
    return {"workload": workload.name, "floor": floor, "results": results}


def best_times(results: dict[str, Any]) -> dict[str, float]:
    """Of a peer's settings, named "peer (setting)", only the fastest."""
    times = {name: result["milliseconds"] for name, result in results.items()}
    peers = itertools.groupby(times, lambda name: name.split(" (")[0])
    return {name: times[name] for name in (min(names, key=times.__getitem__) for _, names in peers)}


def table_row(record: dict[str, Any]) -> str:
    times = best_times(record["results"])
    floor, ours, usual = record["floor"], times.pop("ours"), times.pop("usual", None)
    best = next((times.pop(name) for name in [*times] if name.startswith("best JAX")), None)
    memory = [record["results"].get(name, {}).get("temporary_mib") for name in ("ours", "usual")]
    cells = [
        record["workload"],
        floor and f"{floor:.3g}",
        f"{ours:.3g}",
        floor and f"{floor / ours:.0%}",
        usual and f"{usual:.3g}",
        usual and f"{usual / ours:.2f}",
        best and f"{best:.3g}",
        ", ".join(f"{time:.3g} {name}" for name, time in times.items()),
        ", ".join(f"{mib:.0f}" for mib in memory if mib is not None),
    ]
    return "| " + " | ".join(cell or "" for cell in cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--peers", choices=["all", "jax", "none"], default="all")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="a directory")
    parser.add_argument("--tiny", action="store_true", help="only checks that the workloads run")
    options = parser.parse_args()
    kinds = workloads, everyday_workloads, linear_workloads, post_training_workloads
    sizes = "tiny" if options.tiny else "for_gpu" if measure.on_gpu() else "for_cpu"
    available = [
        w for kind in (*kinds, speech_workloads, sampling_workloads) for w in getattr(kind, sizes)()
    ]
    chosen = [workload for workload in available if re.search(options.filter, workload.name)]
    if not chosen:
        parser.error("the filter matches none of:\n" + "\n".join(w.name for w in available))

    rate, copier = measure.copy_rate()
    device = f"{jax.devices()[0].device_kind}, jax {jax.__version__}"
    lines = [f"{device}. Times in ms. Floor: {copier}, {rate / 1e6:.0f} GB/s.\n", HEADER]
    print(*lines, sep="\n")
    options.output.mkdir(parents=True, exist_ok=True)
    records = []
    for workload in chosen:
        records.append(run(workload, options.peers))
        lines.append(table_row(records[-1]))
        print(lines[-1], flush=True)
        (options.output / "table.md").write_text("\n".join(lines) + "\n")
        report = {"device": device, "records": records}
        (options.output / "results.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
