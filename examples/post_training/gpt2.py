"""GPT-2 in plain JAX, with weights under the names that Hugging Face's checkpoints give them."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors.flax
from jax import Array
from tokenizers import Tokenizer

import jax_ops

Params = dict[str, Array]
Cache = list[tuple[Array, Array]]  # Each layer's keys and values, by position.

WEIGHTS, SETTINGS = "model.safetensors", ("config.json", "tokenizer.json")
TABLE = "wte.weight"  # [K, H]. It embeds the tokens, and is the head too.
_LFS_POINTER = b"version https://git-lfs"
# Settings that other GPT-2 checkpoints may change, and that this code assumes.
_ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


class Config(NamedTuple):
    n_layer: int
    n_head: int
    n_positions: int
    layer_norm_epsilon: float
    eos_token_id: int


class Model(NamedTuple):
    config: Config
    params: Params
    encode: Callable[[str], list[int]]
    vocabulary: dict[str, int]
    folder: Path

    @staticmethod
    def load(name: str) -> "Model":
        """From a folder, or else from the hub."""
        folder = Path(name)
        if not folder.is_dir():
            folder = Path(
                huggingface_hub.snapshot_download(name, allow_patterns=[WEIGHTS, *SETTINGS])
            )
        if missing := [file for file in (WEIGHTS, *SETTINGS) if not (folder / file).is_file()]:
            raise ValueError(f"it has no {' or '.join(missing)}")
        for file in WEIGHTS, *SETTINGS:
            with (folder / file).open("rb") as stream:
                if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise ValueError(f"its {file} is a Git LFS pointer: run `git lfs pull` there")
        settings = json.loads((folder / "config.json").read_bytes())
        for key, assumed in _ASSUMED.items():
            if settings.get(key, assumed) != assumed:
                raise ValueError(f"its {key} is {settings[key]}, and this example needs {assumed}")
        if missing := [key for key in Config._fields if settings.get(key) is None]:
            raise ValueError(f"its config.json has no {' or '.join(missing)}")
        config = Config(*(settings[key] for key in Config._fields))
        description = json.loads((folder / "tokenizer.json").read_bytes())
        # A saved tokenizer keeps these steps from its last use. This example lays out its own rows.
        unwanted = dict.fromkeys(("padding", "truncation", "post_processor"))
        tokenizer = Tokenizer.from_str(json.dumps(description | unwanted))
        # Transformers still needs a tokenizers from before 1.0, which has no such step.
        encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        params, vocabulary = _read_weights(folder / WEIGHTS, config), description["model"]["vocab"]
        return Model(config, params, lambda text: encoder.encode(text).ids, vocabulary, folder)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        safetensors.flax.save_file(dict(self.params), folder / WEIGHTS)
        for file in SETTINGS:
            shutil.copyfile(self.folder / file, folder / file)


def _read_weights(path: Path, config: Config) -> Params:
    try:
        stored = safetensors.flax.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"its {path.name} cannot be read: {error}") from error
    stored = {key.removeprefix("transformer."): x for key, x in stored.items()}
    if "lm_head.weight" in stored:  # A checkpoint keeps a tied table under either of its names.
        stored.setdefault(TABLE, stored["lm_head.weight"])
    in_layer = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
    modules = [*(f"h.{i}.{name}" for i in range(config.n_layer) for name in in_layer), "ln_f"]
    names = [TABLE, "wpe.weight", *(f"{m}.{kind}" for m in modules for kind in ("weight", "bias"))]
    if missing := [name for name in names if name not in stored]:
        raise ValueError(f"its {path.name} has no {missing[0]}")
    return {name: stored[name].astype(jnp.float32) for name in names}


def hidden_states(config: Config, params: Params, tokens: Array) -> Array:
    """`[B, T, H]`, which the head turns into the logits of each next token."""
    return _forward(config, params, tokens, jnp.arange(tokens.shape[1])[None], None)[0]


def sample(config: Config, params: Params, key: Array, tokens: Array, is_free: Array) -> Array:
    """`tokens`, with the model's own draws in place of each row's one run of free ones."""
    rows, start = jnp.arange(len(tokens)), is_free.argmax(1)
    hidden, cache = _forward(config, params, tokens, jnp.arange(tokens.shape[1])[None], None)

    def step(count: Array, state: tuple[Array, Array, Cache]) -> tuple[Array, Array, Cache]:
        tokens, last, cache = state
        drawn = jax_ops.sample(jax.random.fold_in(key, count), last @ params[TABLE].T)
        position = jnp.minimum(start + count, tokens.shape[1] - 1)
        drawn = jnp.where(count < is_free.sum(1), drawn, tokens[rows, position])
        hidden, cache = _forward(config, params, drawn[:, None], position[:, None], cache)
        return tokens.at[rows, position].set(drawn), hidden[:, 0], cache

    state = tokens, hidden[rows, start - 1], cache
    return jax.lax.fori_loop(0, is_free.sum(1).max(), step, state)[0]


def _forward(
    config: Config, params: Params, tokens: Array, positions: Array, cache: Cache | None
) -> tuple[Array, Cache]:
    def norm(name: str, x: Array) -> Array:
        x = jax.nn.standardize(
            x, variance=x.var(-1, keepdims=True), epsilon=config.layer_norm_epsilon
        )
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    def dense(name: str, x: Array) -> Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    x, updated = params[TABLE][tokens] + params["wpe.weight"][positions], []
    for i in range(config.n_layer):
        qkv = dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x))
        q, k, v = jnp.split(qkv.reshape(*tokens.shape, 3 * config.n_head, -1), 3, axis=2)
        if cache:
            places = jnp.arange(len(tokens))[:, None], positions
            k, v = (old.at[places].set(new) for old, new in zip(cache[i], (k, v), strict=True))
        updated.append((k, v))
        visible = jnp.arange(k.shape[1]) <= positions[:, None, :, None]
        attended = jax.nn.dot_product_attention(q, k, v, mask=visible).reshape(x.shape)
        x += dense(f"h.{i}.attn.c_proj", attended)
        x += dense(
            f"h.{i}.mlp.c_proj", jax.nn.gelu(dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x)))
        )
    return norm("ln_f", x), updated
