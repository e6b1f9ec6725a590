"""A softmax's sum of exponentials, as `max` and `rest`, of the scores x at the temperature T:

    1 + rest = sum_k exp((x_k - max) / T)

Apart from the top class's 1, the sum keeps its precision in a confident row. `max` counts as a
constant. With no score above -inf, `max` is -inf and `rest` is 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core.guards import finite, is_minus_infinity
from jax_ops._loss.row_loss import NO_INDEX, Reduce
from jax_ops._loss.scores import Scoring


class Top(NamedTuple):
    """The first largest of `[..., K]` scores."""

    max: Array  # [..., 1]
    argmax: Array  # [..., 1]
    is_top: Array
    # XLA may compute x twice and differently, such as with two kinds of tanh. Then no score equals
    # the max, and the top's 1 must be taken from the sum.
    missed: Array

    @staticmethod
    def of(x: Array) -> "Top":
        fixed, index = lax.stop_gradient(x), jnp.arange(x.shape[-1], dtype=np.int32)
        maximum = fixed.max(-1, keepdims=True)
        # Unlike jnp.argmax, this gathers nothing across devices.
        largest = (fixed >= maximum) & ~is_minus_infinity(maximum)
        argmax = jnp.where(largest, index, NO_INDEX).min(-1, keepdims=True)
        missed = (argmax == NO_INDEX) & ~is_minus_infinity(maximum)
        return Top(maximum, argmax, index == argmax, missed[..., 0])


class Merged(NamedTuple):
    """The normaliser of whole rows."""

    max: Array
    sum_exp_minus_one: Array
    log_share: Array  # Of each part, in its row's probability. It is -inf for a part that has none.

    @staticmethod
    def of(maxima: Array, rests: Array, reduce: Reduce, scoring: Scoring) -> "Merged":
        """From those of the rows' parts."""
        maximum, has_top = reduce("max", lax.stop_gradient(maxima)), ~is_minus_infinity(maxima)
        shift = scoring.over_temperature(finite(maximum) - lax.stop_gradient(maxima))
        leads = has_top & (maxima == maximum)
        leaders = reduce("sum", leads.astype(rests.dtype))
        alone = leads & (leaders == 1)
        others = reduce("sum", jnp.where(alone, 0, (rests + has_top) * jnp.exp(-shift)))
        sum_exp_minus_one = reduce("sum", jnp.where(alone, rests, 0)) + others - (leaders > 1)
        # Nothing cancels in the first form or its derivative, where one part has nearly all.
        log_share = jnp.where(
            alone,
            -jnp.log1p(others / (1 + rests)),
            jnp.log1p(rests) - jnp.log1p(sum_exp_minus_one) - shift,
        )
        return Merged(maximum, sum_exp_minus_one, log_share)
