"""Draws the headline rows of a GPU run of run.py."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

HEADLINES = {
    "dropout, 65536 x 4096 bfloat16": "dropout",
    "dropout_add_norm +grad, 32768 x 4096": "dropout + residual + norm",
    "sigmoid mean +grad, 65536 x 4096": "sigmoid loss",
    "softmax smoothed mean +grad, 8192 x 128256": "softmax loss, 128256 classes",
    "linear mean +grad, 16384 x 768 x 50304": "linear + softmax loss",
    "ctc +grad, B 32": "CTC loss",
    "rnnt +grad, B 16": "transducer loss",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="results.json, as run.py writes it")
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    report = json.loads(options.results.read_text())
    rows = [
        (label, record["results"])
        for prefix, label in HEADLINES.items()
        for record in report["records"]
        if record["workload"].startswith(prefix)
    ]
    if not rows:
        parser.error(f"{options.results} has none of the headline workloads")

    figure, axes = plt.subplots(figsize=(8, 0.62 * len(rows) + 1), layout="constrained")
    for name, label, colour, shift in (
        ("usual", "usual JAX", "#b8bcc4", -0.2),
        ("ours", "jax_ops", "#1f6feb", 0.2),
    ):
        times = [results[name]["milliseconds"] for _, results in rows]
        shares = [
            t / results["usual"]["milliseconds"]
            for t, (_, results) in zip(times, rows, strict=True)
        ]
        bars = axes.barh(
            [i + shift for i in range(len(rows))], shares, 0.38, color=colour, label=label
        )
        axes.bar_label(bars, [f"{t:.3g} ms" for t in times], padding=3, fontsize=9)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.invert_yaxis()
    axes.set(
        xlim=(0, 1.13),
        xticks=[],
        title=f"Time a call; all but dropout with gradient\n{report['device']}",
    )
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
