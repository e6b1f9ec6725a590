"""The warning that a trainer's adapter gives when it runs the trainer's own code."""

import functools
import warnings


@functools.cache
def warn_once(trainer: str, cause: str) -> None:
    """Warns once per cause. The cache is needed because libraries reset Python's warning record."""
    warnings.warn(f"jax_ops leaves this loss to {trainer}'s own code. {cause}.", stacklevel=2)
