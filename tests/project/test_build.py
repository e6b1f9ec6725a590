"""How the build reads JAX_OPS_CUDA_ARCHITECTURES."""

import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "cuda" / "architectures.cmake"
KNOWN = "sm_52 sm_70 sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 sm_103"


def expand(wanted, local_gpus, folder):
    script = folder / "script.cmake"
    call = f'expand_architectures("{wanted}" "{KNOWN}" "{local_gpus}" result)'
    script.write_text(f'include("{SOURCE}")\n{call}\nmessage("${{result}}")\n')
    command = [sys.executable, "-m", "cmake", "-P", script]
    return subprocess.run(command, capture_output=True, text=True).stderr.strip()


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("native", "90-real;120-real"),
        ("all", "75-real;80-real;86-real;90-real;100-real;103-real;120"),
        ("all-major", "75-real;80-real;90-real;100-real;120"),
        ("80-real,90", "80-real;90"),
    ],
)
def test_keywords_become_numbers_that_include_hopper(wanted, expected, tmp_path):
    assert expand(wanted, "9.0\n9.0\n12.0\n", tmp_path) == expected


def test_native_needs_a_gpu(tmp_path):
    assert "nvidia-smi lists no GPU" in " ".join(expand("native", "", tmp_path).split())
