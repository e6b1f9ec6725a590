"""Prompts with their completions, as batches of tokens."""

from typing import NamedTuple

import numpy as np
from gpt2 import Model
from pairs import Pair


class Example(NamedTuple):
    prompt: list[int]
    completion: list[int]


class Batch(NamedTuple):
    tokens: np.ndarray  # [B, T]
    is_completion: np.ndarray  # [B, T]


def tokenized(model: Model, pair: Pair, longest: int) -> Example:
    """The end-of-text token comes before the prompt, and ends the completion."""
    end = model.config.eos_token_id
    prompt, completion = model.encode(pair.prompt), model.encode(pair.completion)
    if (length := len(prompt) + len(completion) + 2) > longest:
        raise ValueError(f"{pair.place} has {length} tokens, and the model takes {longest}")
    return Example([end, *prompt], [*completion, end])


def batch_of(examples: list[Example], longest: int) -> Batch:
    """Padded to one of a few lengths, since each is compiled."""
    length = max(len(prompt) + len(completion) for prompt, completion in examples)
    step = max(4, 2 ** length.bit_length() // 4)
    tokens = np.zeros((len(examples), min(-(-length // step) * step, longest)), np.int32)
    is_completion = np.zeros(tokens.shape, bool)
    for row, (prompt, completion) in enumerate(examples):
        end = len(prompt) + len(completion)
        tokens[row, :end], is_completion[row, len(prompt) : end] = prompt + completion, True
    return Batch(tokens, is_completion)
