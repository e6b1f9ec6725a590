"""The normalizer of a softmax, which the row losses share. For scores x at the temperature T:

    max = max_k x_k
    sum_exp_minus_one = sum_k exp((x_k - max) / T) - 1

The argmax contributes exactly 1 to the sum. Leaving that 1 out keeps the precision of the remaining
terms in a confident row, where the argmax has nearly all of the probability. Derivatives treat
`max` as a constant. If every score is -inf, then `max` is -inf and `sum_exp_minus_one` is 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core.guards import clamp_to_finite, is_minus_infinity
from jax_ops._loss.row_loss import NO_INDEX, Reduce
from jax_ops._loss.scores import Scoring


class RowMax(NamedTuple):
    """The largest of each row's `[..., K]` scores, and the first class that has it."""

    max: Array  # The shape is [..., 1].
    argmax: Array  # The shape is [..., 1].
    is_argmax: Array
    # XLA may compute the scores twice and differently, such as with two kinds of tanh. This marks
    # the rows where no score then equals the max, so that the caller subtracts the 1 from its sum.
    argmax_missed: Array

    @staticmethod
    def of(x: Array) -> "RowMax":
        constant, index = lax.stop_gradient(x), jnp.arange(x.shape[-1], dtype=np.int32)
        maximum = constant.max(-1, keepdims=True)
        # Unlike jnp.argmax, these two reductions need no all-gather of sharded classes.
        is_max = (constant >= maximum) & ~is_minus_infinity(maximum)
        argmax = jnp.where(is_max, index, NO_INDEX).min(-1, keepdims=True)
        missed = (argmax == NO_INDEX) & ~is_minus_infinity(maximum)
        return RowMax(maximum, argmax, index == argmax, missed[..., 0])


class Merged(NamedTuple):
    """The normalizer of whole rows."""

    max: Array
    sum_exp_minus_one: Array
    # This is the log of each segment's share of its row's probability, and -inf if it has none.
    log_share: Array

    @staticmethod
    def of(maxima: Array, sums: Array, reduce: Reduce, scoring: Scoring) -> "Merged":
        """Merges each segment's `max` and `sum_exp_minus_one`."""
        maximum, has_scores = reduce("max", lax.stop_gradient(maxima)), ~is_minus_infinity(maxima)
        shift = scoring.over_temperature(clamp_to_finite(maximum) - lax.stop_gradient(maxima))
        is_max = has_scores & (maxima == maximum)
        max_count = reduce("sum", is_max.astype(sums.dtype))
        is_only_max = is_max & (max_count == 1)
        outside = reduce("sum", jnp.where(is_only_max, 0, (sums + has_scores) * jnp.exp(-shift)))
        total = reduce("sum", jnp.where(is_only_max, sums, 0)) + outside - (max_count > 1)
        # Where one segment has nearly all of the probability, nothing cancels in the first form or
        # in its derivative.
        log_share = jnp.where(
            is_only_max,
            -jnp.log1p(outside / (1 + sums)),
            jnp.log1p(sums) - jnp.log1p(total) - shift,
        )
        return Merged(maximum, total, log_share)
