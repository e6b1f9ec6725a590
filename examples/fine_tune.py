"""Fine-tunes a pretrained Llama-style model in Tunix's own trainer, with one line from jax_ops.

It reports the held-out loss, and then the time and memory of a step with and without that line.
"""

import argparse
import functools
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
import transformers
from flax import nnx
from post_training.pairs import Pair, read_pairs, reversed_lists
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.sft import peft_trainer, sharding_utils, utils

import jax_ops.compat.tunix

MOST_HELD_OUT = 64
# Tunix's Llama would ignore any other value, and so train another model.
SUPPORTED = {"model_type": "llama", "rope_type": "default", "hidden_act": "silu"}
SUPPORTED |= {"attention_bias": False, "mlp_bias": False}
Example = tuple[list[int], list[int]]  # The tokens of a prompt and of its completion.


def load_model(folder: str, mesh: jax.sharding.Mesh, dtype: Any, lora_rank: int) -> nnx.Module:
    given = transformers.AutoConfig.from_pretrained(folder)
    settings = given.to_dict() | (getattr(given, "rope_parameters", None) or {})
    for name, wanted in SUPPORTED.items():
        if settings.get(name) != wanted:
            raise ValueError(f"its {name} is {settings.get(name)}, and must be {wanted}")
    config = llama.ModelConfig(
        num_layers=given.num_hidden_layers,
        vocab_size=given.vocab_size,
        embed_dim=given.hidden_size,
        hidden_dim=given.intermediate_size,
        num_heads=given.num_attention_heads,
        head_dim=given.head_dim,
        num_kv_heads=given.num_key_value_heads,
        rope_theta=given.rope_parameters["rope_theta"],
        norm_eps=given.rms_norm_eps,
        weight_tying=given.tie_word_embeddings,
    )
    if config.num_kv_heads % mesh.shape["tp"]:
        raise ValueError(f"the TP of --mesh must divide its {config.num_kv_heads} key-value heads")
    if config.embed_dim % mesh.shape["fsdp"]:
        raise ValueError(f"the FSDP of --mesh must divide its {config.embed_dim} features")
    # The attention layers of Tunix 0.1.8 do not pass the configured base on.
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=config.rope_theta)
    model = create_model_from_safe_tensors(folder, config, mesh, dtype)
    if lora_rank:
        adapters = qwix.LoraProvider(module_path=".*_proj", rank=lora_rank, alpha=2 * lora_rank)
        model = qwix.apply_lora_to_model(
            model, adapters, rngs=nnx.Rngs(0), **model.get_model_input()
        )
    return model


def tokenized(pairs: list[Pair], folder: str, longest: int, classes: int) -> list[Example]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if (end := tokenizer.eos_token_id) is None:
        raise ValueError("the model's tokenizer has no end-of-sequence token")
    start = end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    examples = []
    for pair in pairs:
        prompt, completion = (tokenizer.encode(x, add_special_tokens=False) for x in pair[:2])
        if (length := len(prompt) + len(completion) + 2) > longest:
            raise ValueError(f"{pair.place} has {length} tokens, and --max-length is {longest}")
        if (largest := max(start, end, *prompt, *completion)) >= classes:
            raise ValueError(f"{pair.place} has token {largest}, but the model has only {classes}")
        examples.append(([start, *prompt], [*completion, end]))
    return examples


def batches(examples: list[Example], size: int, length: int) -> Iterator[dict[str, np.ndarray]]:
    """The last batch is filled with rows that do not count."""
    for first in range(0, len(examples), size):
        tokens, (starts, ends) = np.zeros((size, length), np.int32), np.ones((2, size, 1), int)
        for row, (prompt, completion) in enumerate(examples[first : first + size]):
            starts[row], ends[row] = len(prompt), len(prompt) + len(completion)
            tokens[row, : ends[row, 0]] = prompt + completion
        is_token = np.arange(length) < ends
        yield {
            "tokens": tokens,
            "is_token": is_token,
            "counts": is_token & (np.arange(length) >= starts),
        }


def model_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    return {
        "input_tokens": batch["tokens"],
        "input_mask": batch["counts"],
        "positions": utils.build_positions_from_mask(batch["is_token"]),
        "attention_mask": utils.make_causal_attn_mask(batch["is_token"]),
    }


def cost_of_a_step(trainer: peft_trainer.PeftTrainer, batch: Any, trained: type) -> str:
    """The loss and the gradients, which is all that the patch changes."""
    graphdef, weights, frozen = nnx.split(trainer.model, trained, ...)

    def loss(weights: Any, frozen: Any, batch: Any) -> jax.Array:
        model = nnx.merge(graphdef, weights, frozen)
        return trainer.loss_fn(model, **model_inputs(batch)).primary_loss.unreduced_sum

    arguments = weights, frozen, sharding_utils.shard_input(batch, ("fsdp",))
    step, seconds = jax.jit(jax.value_and_grad(loss)).lower(*arguments).compile(), []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        seconds.append(time.perf_counter() - start)
    memory = step.memory_analysis().temp_size_in_bytes / 2**20
    return f"{1e3 * min(seconds):.1f} ms and {memory:.0f} MiB of temporary memory a device"


def parse() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=Path,
        help='JSON Lines with the strings "prompt" and "completion", which are joined as they are. '
        "A tenth is held out. Without a file, the task is to reverse lists of words",
    )
    add(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="on the Hugging Face hub, or a folder"
    )
    add(
        "--lora", type=int, default=0, metavar="RANK", help="trains adapters; 0 trains every weight"
    )
    add("--mesh", type=int, nargs=2, default=(1, 1), metavar=("FSDP", "TP"), help="device counts")
    add("--bfloat16", action="store_true", help="for the weights and the activations")
    add("--batch-size", type=int, default=8, help="examples in a step, on all devices together")
    add("--learning-rate", type=float, default=2e-4, help="of Adam")
    add("--steps", type=int, default=30, help="the file is repeated as often as this needs")
    add("--max-length", type=int, default=2048, help="a longer example is an error")
    add("--output", type=Path, help="a new folder for Tunix's checkpoint")
    args = parser.parse_args()
    if min(args.steps, args.batch_size, *args.mesh) < 1 or args.lora < 0:
        parser.error("--steps, --batch-size and --mesh must be at least 1, and --lora at least 0")
    if not 0 < args.learning_rate < math.inf:
        parser.error(f"--learning-rate must be positive, got {args.learning_rate}")
    if math.prod(args.mesh) > jax.device_count():
        parser.error(
            f"--mesh needs {math.prod(args.mesh)} devices, and JAX has {jax.device_count()}"
        )
    if args.batch_size % args.mesh[0]:
        parser.error(f"--batch-size must be a multiple of {args.mesh[0]}, the FSDP of --mesh")
    if args.output and args.output.exists():
        parser.error(f"--output {args.output} exists already")
    return parser, args


def main() -> None:
    parser, args = parse()
    devices = np.reshape(jax.devices()[: math.prod(args.mesh)], args.mesh)
    mesh, source = jax.sharding.Mesh(devices, ("fsdp", "tp")), args.file
    try:
        pairs = read_pairs(args.file) if args.file else reversed_lists()
        source, folder = f"--model {args.model}", args.model
        if not Path(folder).is_dir():
            files = ["*.json", "*.safetensors", "*.txt", "*.model"]
            folder = huggingface_hub.snapshot_download(folder, allow_patterns=files)
        with mesh:
            model = load_model(
                folder, mesh, jnp.bfloat16 if args.bfloat16 else jnp.float32, args.lora
            )
        source = args.file or source
        examples = tokenized(pairs, folder, args.max_length, model.config.vocab_size)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {source}: {error}")

    rng, count = random.Random(0), min(max(len(examples) // 10, 1), MOST_HELD_OUT)
    rng.shuffle(examples)
    length = -(-max(len(x) + len(y) for x, y in examples) // 8) * 8
    held_out, training = [*batches(examples[:count], args.batch_size, length)], examples[count:]
    epochs = -(-args.steps * args.batch_size // len(training))
    stream = [x for _ in range(epochs) for x in rng.sample(training, len(training))]
    print(f"{jax.default_backend()}: {len(training)} examples, padded to {length} tokens")

    jax_ops.compat.tunix.patch()  # The one line.
    config = peft_trainer.TrainingConfig(
        max_steps=args.steps,
        eval_every_n_steps=args.steps,
        checkpoint_root_directory=args.output and str(args.output.resolve()),
    )
    trainer = peft_trainer.PeftTrainer(model, optax.adam(args.learning_rate), config)
    with mesh:
        trainer.with_gen_model_input_fn(model_inputs).train(
            batches(stream, args.batch_size, length), held_out
        )
        before, after = trainer.metrics_logger.get_metric_history("", "loss", "eval")
        print(f"held-out loss: {before:.4f} before, {after:.4f} after", flush=True)

        batch, trained = (
            next(batches(stream, args.batch_size, length)),
            nnx.LoRAParam if args.lora else nnx.Param,
        )
        print("a step with the patch:", cost_of_a_step(trainer, batch, trained), flush=True)
        jax_ops.compat.tunix.unpatch()
        try:
            print("a step without it:", cost_of_a_step(trainer, batch, trained))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            print("a step without it: out of memory")


if __name__ == "__main__":
    main()
