"""Post-trains a pretrained GPT-2: fine-tuning with masked prompts, distillation, and GRPO.

Each mode starts from the pretrained model, and reports a figure on held-out examples.
"""

import argparse
import contextlib
import random
from collections.abc import Iterator
from pathlib import Path

import jax
import modes
import numpy as np
import prompts
from gpt2 import Model
from pairs import read_pairs, reversed_lists
from tqdm import trange
from trainer import Trainer

MODES = "sft", "distill", "grpo"
MOST_HELD_OUT, HELD_OUT_BATCH = 64, 32


def run(
    name: str, mode: modes.FineTuning, examples: list[prompts.Example], longest: int, steps: int
) -> Model:
    rng, trainer = random.Random(0), Trainer(mode, steps)
    examples = rng.sample(examples, len(examples))
    count = min(max(len(examples) // 10, 1), MOST_HELD_OUT)
    unseen, training = examples[:count], examples[count:]

    def report(step: int) -> str:
        figures = [
            mode.held_out(
                trainer.params,
                prompts.batch_of(unseen[i : i + HELD_OUT_BATCH], longest),
                jax.random.key(i),
            )
            for i in range(0, count, HELD_OUT_BATCH)
        ]
        values, counts = zip(*figures, strict=True)
        return (
            f"{name} step {step}: held-out {mode.figure} {np.average(values, weights=counts):.4f}"
        )

    print(report(0), flush=True)
    for step in (progress := trange(1, steps + 1, desc=name)):
        batch = prompts.batch_of(rng.choices(training, k=mode.prompts), longest)
        key = jax.random.fold_in(jax.random.key(0), step)
        progress.set_postfix(loss=f"{trainer.step(mode.inputs(trainer.params, batch, key)):.4f}")
        if step in (steps // 2, steps):
            progress.write(report(step))
    return mode.model._replace(params=trainer.params)


def main() -> None:
    parser = argparse.ArgumentParser("post_training", description=__doc__)
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        help='JSON Lines with the strings "prompt" and "completion", which are joined as they are. '
        "A tenth is held out. Default: reversing lists of words",
    )
    parser.add_argument("--mode", choices=MODES, help="default: each in turn")
    where = "a GPT-2 on the Hugging Face hub, or a folder; default: %(default)s"
    parser.add_argument("--model", default="distilbert/distilgpt2", help=where)
    parser.add_argument("--teacher", default="openai-community/gpt2", help=where)
    parser.add_argument("--steps", type=int, default=30, help="of each mode; default: %(default)s")
    parser.add_argument("--output", type=Path, help="saves each trained model in OUTPUT/MODE")
    args = parser.parse_args()
    names = [args.mode] if args.mode else MODES

    @contextlib.contextmanager
    def using(what: object) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            parser.error(f"cannot use {what}: {error}")

    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    with using(args.file):
        pairs = read_pairs(args.file) if args.file else reversed_lists()
    if args.output:
        with using(f"--output {args.output}"):
            args.output.mkdir(parents=True, exist_ok=True)
            if taken := [name for name in names if (args.output / name).exists()]:
                raise ValueError(f"it already has {', '.join(taken)}")
    with using(f"--model {args.model}"):
        model = teacher = Model.load(args.model)
    if "distill" in names:
        with using(f"--teacher {args.teacher}"):
            teacher = Model.load(args.teacher)
            if teacher.vocabulary != model.vocabulary:
                raise ValueError("its vocabulary differs from the model's")
    longest = min(model.config.n_positions, teacher.config.n_positions)
    with using(args.file or f"--model {args.model}"):
        examples = [prompts.tokenized(model, pair, longest) for pair in pairs]

    print(f"backend: {jax.default_backend()}, {len(examples)} examples")
    kinds = modes.FineTuning(model), modes.Distillation(model, teacher), modes.Grpo(model)
    for name in names:
        trained = run(name, kinds[MODES.index(name)], examples, longest, args.steps)
        if args.output:
            trained.save(args.output / name)


if __name__ == "__main__":
    main()
