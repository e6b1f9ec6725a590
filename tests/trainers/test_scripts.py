"""The fine-tuning example, on a tiny random model or a pretrained one, and the benchmark."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import exhaustive
from tunix.models.llama3 import model as llama

from jax_ops.compat import tunix as adapter

ROOT = Path(__file__).parents[2]
WORDS = ["<end>", "<unknown>", *"abcdefghijklmn"]


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script in this process, to save the imports' time. Gives its status and its output."""

    def run(script, *args):
        monkeypatch.syspath_prepend((ROOT / script).parent)
        monkeypatch.setattr(llama, "apply_rope", llama.apply_rope)
        monkeypatch.setattr(sys, "argv", [script, *map(str, args)])
        try:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        except SystemExit as stop:
            return stop.code, "".join(capsys.readouterr())
        finally:
            adapter.unpatch()
        return 0, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("llama"), np.random.default_rng(0)
    layer = {f"self_attn.{x}_proj": (16, 16) for x in "qkvo"}
    layer |= {f"mlp.{x}_proj": (16, 16) for x in ("gate", "up", "down")}
    layer |= {f"{x}_layernorm": 16 for x in ("input", "post_attention")}
    shapes = {"embed_tokens": (len(WORDS), 16), "norm": 16}
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    weights = {
        f"model.{n}.weight": rng.normal(0, 0.5, s).astype("float32") for n, s in shapes.items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {"hidden_size": 16, "intermediate_size": 16, "vocab_size": len(WORDS)}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer["model"] = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unknown>"}
    for name, content in {
        "config": config | {"tie_word_embeddings": True},
        "tokenizer": tokenizer,
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def file(tmp_path):
    lines = (
        json.dumps({"prompt": " ".join(WORDS[2 : 2 + i % 5]), "completion": " m n"})
        for i in range(50)
    )
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(lines))
    return path


def losses_in(output):
    return map(float, re.search(r"held-out loss: (\S+) before, (\S+) after", output).groups())


@pytest.mark.parametrize("flags", ["--lora 4 --mesh 2 2 --bfloat16", exhaustive("--batch-size 3")])
def test_the_example_trains_and_compares(flags, run, tiny, file, tmp_path, fused_heads):
    options = "--model", tiny, "--learning-rate", 0.03, "--output", tmp_path / "out"
    status, output = run("examples/fine_tune.py", file, *options, *flags.split())
    before, after = losses_in(output)
    assert status == 0 and after < 0.7 * before and fused_heads
    assert len(re.findall(r"a step with.*: \S+ ms and \d+ MiB", output)) == 2
    assert (tmp_path / "out" / "30").is_dir()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-length 5", "line 3 has 6 tokens"),
        ("--mesh 4 2", "needs 8 devices"),
        ("--mesh 1 4", "key-value heads"),
        ("--mesh 4 1 --batch-size 6", "multiple of 4"),
        ("--output .", "exists already"),
        ("--learning-rate 0", "must be positive"),
    ],
)
def test_the_example_names_a_bad_argument(flags, message, run, tiny, file):
    status, output = run("examples/fine_tune.py", file, "--model", tiny, *flags.split())
    assert status == 2 and message in output


@pytest.mark.parametrize(
    ("change", "message"),
    [({"hidden_act": "gelu"}, "hidden_act is gelu"), ({"mlp_bias": True}, "mlp_bias is True")],
)
def test_the_example_refuses_a_model_that_tunix_would_change(change, message, run, tiny, tmp_path):
    config = shutil.copytree(tiny, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    status, output = run("examples/fine_tune.py", "--model", config.parent)
    assert status == 2 and message in output


@pytest.mark.pretrained
def test_the_example_on_the_pretrained_model(run, fused_heads):
    status, output = run("examples/fine_tune.py", "--steps", 10)
    print(output)
    before, after = losses_in(output)
    assert status == 0 and after < before / 2


@pytest.mark.parametrize(
    "model", ["gemma3", "gpt2", exhaustive("qwen3"), exhaustive("gpt2-no-dropout")]
)
def test_the_benchmark_runs(model, run, fused_heads):
    tiny = "--tiny", "--batch", 1, "--length", 8
    status, output = run("benchmarks/trainers.py", model, "--patch", *tiny)
    assert status == 0 and fused_heads and re.search(r"patched: loss \d", output)
