"""The warning that a trainer's adapter gives when it runs the trainer's own code."""

import functools
import warnings


@functools.cache
def warn_once(trainer: str, cause: str) -> None:
    """Libraries reset Python's record of the warnings shown, so this keeps its own."""
    warnings.warn(f"jax_ops leaves this loss to {trainer}'s own code. {cause}.", stacklevel=2)
