"""Draws random arguments for the cases, and ragged batches for the speech operators.

A case's arguments come from the functions of `(rng, shape, dtype, sizes)`, where `sizes` maps the
letter of each dimension to its size.
"""

import numpy as np

from support import normal, uniform


def values(rng, shape, dtype, sizes):
    return normal(rng, shape, dtype, 2.0)


def positive(rng, shape, dtype, sizes):
    return uniform(rng, shape, dtype)


def fraction(rng, shape, dtype, sizes):
    return uniform(rng, shape, dtype, 0.1, 0.4)


def key(rng, shape, dtype, sizes):
    return rng.integers(0, 2**32, shape, np.uint32)


def classes(rng, shape, dtype, sizes):
    """Draws integer labels, of which about a fifth are ignored."""
    labels = rng.integers(0, sizes["k"], shape, np.int32)
    return np.where(rng.random(shape) < 0.2, np.int32(-100), labels)


def first_classes(rng, shape, dtype, sizes):
    return classes(rng, shape, dtype, {"k": 3})


def repeated_classes(rng, shape, dtype, sizes):
    ids = classes(rng, shape, dtype, sizes)
    return np.where(rng.random(shape) < 0.3, ids[..., :1], ids)


def flags(rng, shape, dtype, sizes):
    return rng.random(shape) < 0.7


def binary(rng, shape, dtype, sizes):
    return rng.choice(np.array([0, 1, -100], np.int32), shape)


def offsets(rng, shape, dtype, sizes):
    return np.sort(rng.integers(0, sizes["b"] + 1, shape, np.int32))


def symbols(rng, shape, dtype, sizes):
    return rng.integers(1, 3, shape, np.int32)


def frame_counts(rng, shape, dtype, sizes):
    return rng.integers(2 * sizes["l"], sizes["s"] + 1, shape, np.int32)


def symbol_counts(rng, shape, dtype, sizes):
    return rng.integers(0, sizes["l"] + 1, shape, np.int32)


def ctc_batch(rng, examples, frames, classes, labels, dtype="float32"):
    """Draws the arguments of ctc_loss. One example has full length, and all have an alignment."""
    counts = np.append(labels, rng.integers(0, labels + 1, examples - 1))
    symbols = rng.integers(1, classes, (examples, labels))
    needed = counts + [
        (s[1:n] == s[: max(n - 1, 0)]).sum() for s, n in zip(symbols, counts, strict=True)
    ]
    lengths = np.append(frames, rng.integers(needed[1:], frames + 1))
    return normal(rng, (examples, frames, classes), dtype), *map(
        np.int32, (lengths, symbols, counts)
    )


def draw_transcripts(rng, examples, frames, labels, classes):
    """Draws logit lengths, labels and label lengths. One example has full length."""
    lengths = np.append(frames, rng.integers(1, frames + 1, examples - 1))
    counts = np.append(labels, rng.integers(0, labels + 1, examples - 1))
    return (
        np.int32(lengths),
        rng.integers(1, classes, (examples, labels), np.int32),
        np.int32(counts),
    )


def padded_cells(lengths, counts, frames, labels):
    """Returns the `[B, T, L + 1]` mask of a transducer's cells that lie past the lengths."""
    t, u = np.ogrid[:frames, : labels + 1]
    return (t >= lengths[:, None, None]) | (u > counts[:, None, None])
