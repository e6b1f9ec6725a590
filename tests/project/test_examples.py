"""The examples, run briefly as a user would run them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support import exhaustive

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *args, **environment):
    result = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py", *args],
        capture_output=True,
        text=True,
        env={**os.environ, **environment},
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result


def language_model(*args):
    # The CPU has the four devices that conftest.py asks for, whatever else the machine has.
    return run("language_model", *args, JAX_PLATFORMS="cpu")


@pytest.fixture
def refusal(monkeypatch, capsys):
    """What an example says as it fails. It runs in this process, to save the imports' time."""

    def run_to_failure(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert stop.value.code
        return f"{capsys.readouterr().err}{stop.value.code}"

    return run_to_failure


def figures(label, result):
    return [float(x) for x in re.findall(rf"{label}:? ([\d.]+|nan|inf)", result.stdout)]


def test_digits_reaches_its_accuracy():
    result = run("digits", "--steps", "200")
    assert f"backend: {jax.default_backend()}" in result.stdout
    assert "200/200" in result.stderr
    assert figures("held-out accuracy", result)[0] >= 95


def test_digits_fails_when_it_has_not_learned(refusal):
    assert "below the 95%" in refusal("digits", "--steps", 1)


@pytest.mark.parametrize(("loss", "steps"), [("ctc", "200"), exhaustive("transducer", "600")])
def test_digit_strips_are_read(loss, steps):
    result = run("digit_strips", "--loss", loss, "--steps", steps)
    assert figures("character error rate", result)[0] < 10
    assert re.search(r"#.*\n([-\d] ){20,}\n", result.stdout), "an alignment under its strip"


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    """The default text changes with Python's version, and takes longer to learn from."""
    path = tmp_path_factory.mktemp("language_model") / "text"
    path.write_text(" ".join(["the quick brown fox jumps over the lazy dog"] * 99))
    return path


@pytest.fixture(scope="module")
def one_device_losses(text_file):
    return figures("held-out loss", language_model(text_file, "--steps", "20"))


def test_language_model_learns(one_device_losses):
    assert len(one_device_losses) == 6
    assert (np.diff(one_device_losses) < 0).all()
    assert one_device_losses[-1] < 0.7 * one_device_losses[0]


def test_language_model_has_a_default_text():
    before, after = figures("held-out loss", language_model("--steps", "1"))
    assert after < before


@pytest.mark.parametrize("flags", [exhaustive([]), ["--fsdp"]], ids=["replicated", "fsdp"])
def test_language_model_on_a_mesh_matches_one_device(flags, text_file, one_device_losses):
    result = language_model(text_file, "--steps", "20", "--mesh", "2x2", *flags)
    assert "{'data': 2, 'vocabulary': 2}" in result.stdout
    np.testing.assert_allclose(figures("held-out loss", result), one_device_losses, atol=1e-3)


@pytest.mark.parametrize(("text", "message"), [(None, "cannot read"), ("brief", "too short")])
def test_language_model_rejects_a_file(text, message, tmp_path, refusal):
    path = tmp_path / "text"
    if text:
        path.write_text(text)
    error = refusal("language_model", path)
    assert message in error and str(path) in error


@pytest.mark.parametrize(
    ("mesh", "message"), [("16x8", "128 devices"), ("1x3", "must divide"), ("2", "such as 2x2")]
)
def test_language_model_rejects_a_mesh(mesh, message, refusal):
    assert message in refusal("language_model", "--mesh", mesh)
