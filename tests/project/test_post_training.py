"""The example of post-training, on tiny random models. `make test-pretrained` takes real ones."""

import importlib
import json
import os
import random
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import safetensors.numpy
from support import assert_same_bits
from support import references as ref

FOLDER = Path(__file__).parents[2] / "examples" / "post_training"
RECORDED = json.loads((Path(__file__).parents[1] / "recorded" / "gpt2.json").read_text())
WORDS = ["<end>", "<unknown>", *"abcdefghijklmn"]
pretrained = pytest.mark.pretrained


def write_model(folder, width, seed):
    rng = np.random.default_rng(seed)
    shapes = {"wte.weight": (len(WORDS), width), "wpe.weight": (24, width)}
    layers = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name, (rows, columns) in layers.items():
        shapes[f"h.0.{name}.weight"] = rows * width, columns * width
        shapes[f"h.0.{name}.bias"] = (columns * width,)
    shapes |= {
        f"{n}.{p}": (width,) for n in ("h.0.ln_1", "h.0.ln_2", "ln_f") for p in ("weight", "bias")
    }
    weights = {
        f"transformer.{n}": rng.normal(0, 0.4, s).astype(np.float32) for n, s in shapes.items()
    }
    folder.mkdir()
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    config = {"model_type": "gpt2", "n_layer": 1, "n_head": 2, "n_embd": width, "n_positions": 24}
    config |= {"layer_norm_epsilon": 1e-5, "eos_token_id": 0, "vocab_size": len(WORDS)}
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    tokenizer["model"] = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unknown>"}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The folders of a student and of a wider teacher."""
    folder = tmp_path_factory.mktemp("models")
    return write_model(folder / "student", 8, 0), write_model(folder / "teacher", 12, 1)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    names = "gpt2", "modes", "pairs", "prompts", "trainer"
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


@pytest.fixture
def command(tiny, monkeypatch, capsys):
    """Runs in this process, to save the imports' time. Gives the exit status and all it printed."""

    def run(*args):
        models = "--model", tiny[0], "--teacher", tiny[1]
        monkeypatch.setattr(sys, "argv", ["post_training", *models, *map(str, args)])
        try:
            runpy.run_path(str(FOLDER), run_name="__main__")
        except SystemExit as stop:
            return stop.code, "".join(capsys.readouterr())
        return 0, "".join(capsys.readouterr())

    return run


def test_every_mode_improves_on_a_users_file(example, command, tiny, tmp_path, monkeypatch):
    for mode in example.modes.FineTuning, example.modes.Distillation, example.modes.Grpo:
        monkeypatch.setattr(mode, "learning_rate", 0.03)
    rng, path = random.Random(0), tmp_path / "pairs.jsonl"
    prompts = (" ".join(rng.sample(WORDS[2:], rng.randint(0, 3))) for _ in range(300))
    lines = (json.dumps({"id": 1, "prompt": text, "completion": " a b"}) for text in prompts)
    # As Windows saves it, with a blank line.
    path.write_text("\n".join(lines).replace("\n", "\n\n", 1), "utf-8-sig", newline="\r\n")
    status, output = command(path, "--output", tmp_path / "out")
    assert status == 0 and "300 examples" in output and "30/30" in output
    for figure, factor in ("loss", 0.5), ("KL to the teacher", 0.5), ("reward", -2):
        before, _, after = map(float, re.findall(rf"held-out {figure} ([\d.]+)", output))
        assert after * np.sign(factor) < before * factor

    before, after = (
        example.gpt2.Model.load(x).params for x in (tiny[0], str(tmp_path / "out/sft"))
    )
    assert before.keys() == after.keys() and all((before[n] != after[n]).any() for n in before)
    status, output = command(path, "--output", tmp_path / "out")
    assert status and "already has sft" in output


GOOD = '{"prompt": "a", "completion": "b"}\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        (GOOD, "1 examples"),
        (GOOD + '{"prompt": "a",\n', "line 2 is not one JSON object"),
        (GOOD + '\n{"prompt": "a", "completion": 3}', 'line 3 needs a "completion"'),
        (f"[{GOOD.strip()}]", "JSON array"),
        (json.dumps([json.loads(GOOD)] * 2, indent=2), "JSON array"),
        (GOOD + "[1]", 'line 2 needs a "prompt"'),
        (GOOD + GOOD.replace('"a"', f'"{"a " * 22}"'), "line 2 has 25 tokens"),
        (GOOD + GOOD.replace('"a"', r'"\ud83d"'), "line 2 has half of a surrogate pair"),
        (GOOD.encode("utf-16"), "utf-8"),
    ],
)
def test_a_bad_file_is_named_with_its_line(text, message, command, tmp_path):
    path = tmp_path / "pairs.jsonl"
    if text:
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    status, output = command(path)
    assert status and message in output and str(path) in output


def test_another_kind_of_model_is_refused(command, tmp_path):
    assert "has no model.safetensors" in command("--teacher", tmp_path)[1]
    config = Path(write_model(tmp_path / "other", 8, 0), "config.json")
    config.write_text(config.read_text().replace("gpt2", "llama"))
    assert "its model_type is llama" in command("--model", config.parent)[1]


def rewrite_weights(folder, change):
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    change(weights)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")


def rewrite_json(path, **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in settings.items() if x is not None}))


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda p: (p / "model.safetensors").write_text(POINTER),
            "safetensors is a Git LFS pointer",
        ),
        (
            lambda p: (p / "tokenizer.json").write_text(POINTER),
            "tokenizer.json is a Git LFS pointer",
        ),
        (lambda p: os.truncate(p / "model.safetensors", 2000), "safetensors cannot be read"),
        (lambda p: rewrite_json(p / "config.json", n_head=None), "config.json has no n_head"),
        (lambda p: rewrite_weights(p, lambda w: w.pop("transformer.ln_f.bias")), "no ln_f.bias"),
    ],
)
def test_a_damaged_model_is_refused_with_the_cause(damage, message, command, tmp_path):
    damage(Path(write_model(tmp_path / "model", 8, 0)))
    status, output = command("--model", tmp_path / "model")
    assert status and message in output


def test_other_ways_to_save_a_model_change_nothing(example, tiny, tmp_path):
    folder = Path(write_model(tmp_path / "model", 8, 0))
    rewrite_weights(folder, lambda w: w.update({"lm_head.weight": w.pop("transformer.wte.weight")}))
    padding = {"strategy": {"Fixed": 16}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<end>"}
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    rewrite_json(folder / "tokenizer.json", padding=padding, truncation=truncation)
    got, want = (example.gpt2.Model.load(str(name)) for name in (folder, tiny[0]))
    assert got.encode("a b c d") == [2, 3, 4, 5]
    assert_same_bits(got.params, want.params)


@pytest.mark.parametrize(
    "name", [name if name == "tiny" else pytest.param(name, marks=pretrained) for name in RECORDED]
)
def test_log_probs_match_the_reference_implementation(name, example, tiny):
    model = example.gpt2.Model.load(tiny[0] if name == "tiny" else name)
    record = RECORDED[name]
    encoded = example.prompts.tokenized(model, example.pairs.Pair("", record["text"], ""), 99)
    batch = example.prompts.batch_of([encoded], model.config.n_positions)
    [found], _ = example.modes.token_log_probs(model.config, model.params, batch)
    np.testing.assert_allclose(found[batch.is_completion[0, 1:]], record["log_probs"], atol=2e-4)


def test_sampling_with_a_cache_draws_what_whole_passes_would(example, tiny):
    config, params, *_ = example.gpt2.Model.load(tiny[0])
    examples = [([0], [1] * 3), ([0, 4, 5, 6, 7, 8], [1] * 2), ([0, 9], [1])]
    tokens, is_free = example.prompts.batch_of(examples, 24)
    got = jax.jit(example.gpt2.sample, static_argnums=0)(
        config, params, jax.random.key(0), tokens, is_free
    )
    forward = jax.jit(example.gpt2.hidden_states, static_argnums=0)
    for step in range(3):
        logits = forward(config, params, tokens) @ params["wte.weight"].T
        last = logits[np.arange(3), is_free.argmax(1) + step - 1]
        drawn = ref.sample(jax.random.fold_in(jax.random.key(0), step), last)[0]
        tokens[is_free & (is_free.cumsum(1) == step + 1)] = drawn[is_free.sum(1) > step]
    np.testing.assert_array_equal(got, tokens)


def plain_distillation(hidden, table, teacher_hidden, teacher_table, labels, **options):
    teacher = teacher_hidden @ teacher_table.T
    return ref.projected(ref.distillation_loss)(hidden, table, teacher, labels, **options)


PLAIN = SimpleNamespace(
    linear_cross_entropy=ref.projected(ref.softmax_cross_entropy),
    linear_log_probs=ref.projected(ref.log_probs),
    linear_distillation_loss=plain_distillation,
)


@pytest.mark.parametrize("kind", ["FineTuning", "Distillation", "Grpo"])
@pytest.mark.parametrize(
    "real", [False, pytest.param(True, marks=pretrained)], ids=["tiny", "real"]
)
def test_twenty_losses_match_plain_jax(kind, real, example, tiny, monkeypatch):
    names = ("distilbert/distilgpt2", "openai-community/gpt2") if real else tiny
    if not real:
        monkeypatch.setattr(example.pairs, "_WORDS", " ".join(WORDS[2:]))
    models = [example.gpt2.Model.load(name) for name in names[: 1 + (kind == "Distillation")]]
    mode, pairs = getattr(example.modes, kind)(*models), example.pairs.reversed_lists()
    examples = [example.prompts.tokenized(models[0], pair, 24) for pair in pairs]
    trainer, steps, losses = example.trainer.Trainer(mode, 20), [], []
    for step in range(20):
        batch = example.prompts.batch_of(examples[step::20][: mode.prompts], 24)
        steps.append(mode.inputs(trainer.params, batch, jax.random.key(step)))
        losses.append(trainer.step(steps[-1]))

    monkeypatch.setattr(example.modes, "jax_ops", PLAIN)
    monkeypatch.setattr(example.modes, "token_log_probs", example.modes.token_log_probs.__wrapped__)
    trainer = example.trainer.Trainer(mode, 20)
    errors = np.abs(np.subtract(losses, list(map(trainer.step, steps))))
    print(f"{kind}: the losses differ by at most {errors.max():.1e}")
    assert errors.max() < 1e-3 and np.ptp(losses) > 2e-3
