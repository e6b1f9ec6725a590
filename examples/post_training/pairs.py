"""Prompts with their completions, from a user's file or a generated task."""

import json
import random
import re
from pathlib import Path
from typing import NamedTuple

_WORDS = """apple bird boat book bread car cat chair city cloud coat cow desk dog door egg farm fire
fish game gold hand hat hill horse house key king lake lamp leaf lion map milk moon nose park pen
rain ring river road rock salt sand ship shoe snow song star stone sun tree wall water wind wolf"""


class Pair(NamedTuple):
    prompt: str
    completion: str
    place: str  # For messages.


def reversed_lists(count: int = 2000, length: int = 3) -> list[Pair]:
    """Such as "Reverse: cat sun map =>" and " map sun cat". No two are equal."""
    rng, lists = random.Random(0), {}
    while len(lists) < count:
        words = rng.sample(_WORDS.split(), length)
        lists[f"Reverse: {' '.join(words)} =>"] = f" {' '.join(reversed(words))}"
    return [Pair(*texts, "the generated task") for texts in lists.items()]


def read_pairs(path: Path) -> list[Pair]:
    pairs, text = [], path.read_text("utf-8-sig")
    if text.lstrip().startswith("["):
        raise ValueError("it is a JSON array. Write JSON Lines: one object a line, with no commas")
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not one JSON object: {error.msg}") from error
        for key in "prompt", "completion":
            if not isinstance(record, dict) or not isinstance(record.get(key), str):
                raise ValueError(f'line {number} needs a "{key}" that is a string: {line[:80]}')
            if re.search("[\ud800-\udfff]", record[key]):
                raise ValueError(f'the "{key}" of line {number} has half of a surrogate pair')
        pairs.append(Pair(record["prompt"], record["completion"], f"line {number}"))
    if len(pairs) < 2:
        raise ValueError(
            f"it has {len(pairs)} examples, and needs one to train on and one to hold out"
        )
    return pairs
