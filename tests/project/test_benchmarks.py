"""Each benchmark script runs once, at a size whose times mean nothing."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.benchmark

FOLDER = Path(__file__).parents[2] / "benchmarks"


def run(script, *args):
    command = [sys.executable, FOLDER / f"{script}.py", *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0 and " failed: " not in result.stderr, result.stderr
    return result.stdout


def test_workloads_and_their_chart(tmp_path):
    run("run", "--tiny", "--peers", "jax", "--output", tmp_path)
    report = json.loads((tmp_path / "results.json").read_text())
    assert all(record["results"]["ours"]["milliseconds"] > 0 for record in report["records"])
    report["records"][0]["workload"] = "dropout, 65536 x 4096 bfloat16"  # A headline's name.
    (tmp_path / "results.json").write_text(json.dumps(report))
    run("chart", tmp_path / "results.json", tmp_path / "speed.png")
    assert (tmp_path / "speed.png").stat().st_size


def test_sweep(tmp_path):
    run("sweep", "--rounds", 1, "--megabytes", 0.01, 0.02, "--output", tmp_path)
    records = json.loads((tmp_path / "results.json").read_text())["records"]
    assert records and all(record["speed"] > 0 for record in records)
    assert (tmp_path / "sweep.png").stat().st_size


@pytest.mark.parametrize(
    ("script", "args", "last_words"),
    [
        ("sizes", "--tiny", "at ten times the rows"),
        (
            "gpt2_step",
            "--layers 1 --width 64 --vocabulary 256 --batch 2 --length 64",
            "dropout off",
        ),
        ("fine_tuning_step", "tiny --batch 2 --length 64", "with linear_cross_entropy"),
        ("generation", "tiny --batch 2 --length 4", "| ours |"),
    ],
)
def test_other_scripts(script, args, last_words):
    assert last_words in run(script, *args.split())


def test_the_command_that_times_the_routes():
    command = [sys.executable, "-m", "jax_ops", "--time-routes", "16", "8", "64"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line[:12].strip() for line in lines[-2:]] == ["xla", "plain JAX"]
    assert all(float(time) >= 0 for line in lines[-2:] for time in line[12:].split())
