"""Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._core import uint32_pairs


def philox(counter: Sequence[Array], key: Sequence[Array]) -> Sequence[Array]:
    def one_round(step: Array, state: Sequence[Array]) -> Sequence[Array]:
        c0, c1, c2, c3 = state
        low0, high0 = uint32_pairs.multiply_wide(c0, 0xD2511F53)
        low2, high2 = uint32_pairs.multiply_wide(c2, 0xCD9E8D57)
        # Without jit, `step` is a NumPy scalar, and NumPy's multiplication warns when it wraps.
        k0 = key[0] + jnp.multiply(step, np.uint32(0x9E3779B9))
        k1 = key[1] + jnp.multiply(step, np.uint32(0xBB67AE85))
        return [high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0]

    # If the rounds are unrolled, XLA fuses them and recomputes shared terms exponentially often.
    return jax.lax.fori_loop(np.uint32(0), np.uint32(10), one_round, list(counter))
