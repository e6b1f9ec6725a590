"""Draws one class of each row. cuda/ops/sample.cc has the kernel.

With whole rows, the kernel does everything. With split classes, threshold.py finds the lowest kept
logit, the kernel draws a winner in each shard, and the winner that arrives first is the row's.
"""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._core import (
    Layout,
    Lowering,
    Named,
    Operator,
    Record,
    Static,
    avals,
    guards,
    map_instances,
    xla_fusion,
)
from jax_ops._core.layout import tuning_size
from jax_ops._random.race import exponential_variates, unrolled_variates
from jax_ops._sampling.classes import Classes, gathered, per_row
from jax_ops._sampling.settings import Settings
from jax_ops._sampling.threshold import lowest_kept

_AUX = "log_probs", "truncated_log_probs"
# Up to this many classes, a row's setup takes most of the kernel's instructions.
_MAX_FUSED_CLASSES = 16


class Winner(NamedTuple):
    """The draw from some of a row's classes. Their weights are relative to their own `max`."""

    ids: Array
    gap: Array  # This is -log(weight) of the winner.
    max: Array  # This is the largest score.
    sum_exp_minus_one: Array  # This is NaN in an invalid row.
    kept_weight: Array
    log_rate: Array  # This is the winner's log(weight / variate), or in a greedy row its logit.


class Rows(Record):
    """The logits, and what else a draw takes."""

    logits: Array
    classes: Classes
    key: Array
    numbers: Array | None  # These number the rows for Philox. With None they count from 0.
    settings: Settings

    def drawn(self, with_aux: bool, axis_name: Hashable | None, is_split: bool = False) -> Named:
        """Returns "ids", and with `with_aux` the fields of SampleAux."""
        op = _Draw(self, with_aux, is_split)
        if axis_name is None:
            return op.bind()

        # An operator cannot hold collectives, so these stay outside of one.
        def across_shards(rows: Rows) -> Named:
            shards = (gathered(x[..., None], axis_name) for x in rows.winner(axis_name))
            return _results(_merged(Winner(*shards), rows.settings), with_aux)

        return avals.with_auto_axes(across_shards, self, jax.tree.map(jax.typeof, op).results())

    def winner(self, axis_name: Hashable | None = None) -> Winner:
        """Returns the draw from this device's classes, with the threshold of all devices'."""
        floor = None
        if self.settings.truncates:
            floor = lowest_kept(self.logits, self.classes, self.settings, axis_name)
        return _DrawFromShards(self.replace(settings=self.settings.untruncated()), floor).bind()

    def call_kernel(self, layout: Layout, floor: Array | None, names: tuple[str, ...]) -> Named:
        """Returns the results `names`, with one column for each piece of the classes."""
        pieces = layout.pieces[-1]
        # The kernel can count the rows itself if it has them all, which saves a launch.
        counts_rows = (
            self.numbers is None and not layout.vmaps and math.prod(layout.pieces[:-1]) == 1
        )
        numbers = np.uint32(0) if counts_rows else self.row_numbers(layout.vmaps)
        arrays = self.settings.operands() | {"row_number": cast(Array, numbers)}
        arrays["floor"] = cast(Array, np.float32(-np.inf)) if floor is None else floor
        operands = {name: per_row(layout, x) for name, x in arrays.items()}
        operands |= self.classes.operands(layout) | {"logits": self.logits}
        operands["key"] = jnp.tile(self.key, (1,) * layout.vmaps + (pieces,))
        shape = *layout.shape[:-1], pieces
        results = {name: (shape, np.int32 if name == "ids" else np.float32) for name in names}
        attributes = {"softcap": self.settings.softcap, "key_words": self.key.shape[-1]}
        attributes["counts_rows"] = counts_rows
        return layout._replace(origin_strides=(1,)).call("sample", operands, results, **attributes)

    def row_numbers(self, vmaps: int = 0) -> Array:
        """Returns the rows' numbers. The first `vmaps` dimensions of the logits are not rows."""
        if self.numbers is not None:
            return self.numbers
        shape = self.logits.shape[vmaps:-1]
        return jnp.arange(math.prod(shape), dtype=np.uint32).reshape((1,) * vmaps + shape)


def result_types(rows: avals.Aval, with_aux: bool) -> Named:
    """Returns the types of what `Rows.drawn` gives. `rows` is the type of a log-probability."""
    return {"ids": avals.like(rows, np.int32)} | dict.fromkeys(_AUX if with_aux else (), rows)


class _Draw(Operator[Named]):
    rows: Rows
    with_aux: Static[bool]
    is_split: Static[bool]  # The caller knows that Auto axes split the classes.

    def formula(self) -> Named:
        return _results(self.rows.winner(), self.with_aux)

    def fused(self, for_gpu: bool) -> Named:
        """Draws from a few classes without a limit, in elementwise operations for XLA to fuse."""
        rows, settings = self.rows, self.rows.settings
        # Without the barrier, XLA could skip the rounding of logits that it computes itself.
        logits = rows.classes.masked(lax.optimization_barrier(rows.logits), -np.inf)
        columns = jnp.unstack(logits.astype(np.float32), axis=-1)
        max_logit = functools.reduce(jnp.maximum, columns)
        row_max = settings.scores(max_logit)
        variates = unrolled_variates(rows.key, rows.row_numbers(), len(columns), for_gpu)
        ids, best = jnp.full_like(row_max, -1, np.int32), jnp.full_like(row_max, -np.inf)
        for i, (logit, variate) in enumerate(zip(columns, variates, strict=True)):
            gap = settings.gaps(settings.scores(logit)[..., None], row_max)[..., 0]
            if settings.softcap:
                # Rounding in the soft cap must leave the largest logit the largest weight, 1.
                gap = jnp.where(logit < max_logit, jnp.maximum(gap, 0), 0)
            rate = jnp.where(settings.is_greedy(), logit, jnp.exp(-gap) / variate)
            leads = rate > best
            ids, best = jnp.where(leads, i, ids), jnp.where(leads, rate, best)
        return {"ids": jnp.where(settings.is_valid() & jnp.isfinite(row_max), ids, -1)}

    def results(self) -> Named:
        return result_types(avals.arithmetic_like(self.rows.logits, avals.ROWS), self.with_aux)

    def lower(self, lowering: Lowering) -> Named | None:
        layout = lowering.layout()
        # Whether Auto axes split the classes is not known here. A draw from shards costs little
        # even if they do not, but a search for the threshold across shards would.
        may_be_split = layout.pieces[-1] > 1 and not self.rows.settings.truncates
        is_split = self.is_split or layout.pieces[-1] > layout.auto_pieces[-1]
        if is_split or may_be_split or self.rows.logits.dtype == np.float64:
            return None
        has_few_classes = tuning_size(layout.shape[-1]) <= _MAX_FUSED_CLASSES
        is_plain = not (self.with_aux or self.rows.settings.truncates)
        if has_few_classes and is_plain and xla_fusion.is_chosen(lowering):
            fused = functools.partial(_Draw.fused, for_gpu=lowering.platform == "cuda")
            return map_instances(fused, lowering.vmaps, self)
        names = ("ids", *_AUX) if self.with_aux else ("ids",)
        out = self.rows.call_kernel(lowering.layout(whole=1), None, names)
        return {name: x[..., 0] for name, x in out.items()}


class _DrawFromShards(Operator[Winner]):
    rows: Rows  # Its settings do not truncate.
    floor: Array | None  # No logit below this is kept.

    def formula(self) -> Winner:
        rows, settings = self.rows, self.rows.settings
        logits = rows.classes.masked(rows.logits, -np.inf)
        scores, ids = settings.scores(logits), rows.classes.ids(logits)
        logits, zeros = logits.astype(scores.dtype), jnp.zeros_like(scores)
        is_kept = ~guards.is_minus_infinity(logits)
        if self.floor is not None:
            is_kept &= logits >= self.floor[..., None]
        variates = exponential_variates(
            rows.key, rows.row_numbers()[..., None], ids.astype(np.uint32), scores.dtype
        )
        is_greedy, is_valid = (
            _with_rank_of(x, logits) for x in (settings.is_greedy(), settings.is_valid())
        )
        log_rate = jnp.where(is_greedy, logits, -jnp.log(variates))
        is_valid &= scores <= jnp.finfo(scores.dtype).max
        # Each class is the winner of a shard that has only that class.
        classes = Winner(
            ids,
            zeros,
            scores,
            guards.nan_unless(is_valid, 0, scores.dtype),
            is_kept.astype(scores.dtype),
            jnp.where(is_kept, log_rate, -np.inf),
        )
        return _merged(classes, settings)

    def results(self) -> Winner:
        floats = avals.arithmetic_like(self.rows.logits, avals.ROWS)
        return Winner(avals.like(floats, np.int32), *[floats] * 5)

    def lower(self, lowering: Lowering) -> Winner | None:
        if self.rows.logits.dtype == np.float64:
            return None
        out = self.rows.call_kernel(lowering.layout(), self.floor, (*_AUX, *Winner._fields))
        shards = Winner(*(out[name] for name in Winner._fields))
        return map_instances(_merged, lowering.vmaps, shards, self.rows.settings)


def _with_rank_of(option: Array, x: Array) -> Array:
    """Gives an option the rank of `x`, whose last dimension is not one of rows."""
    return jnp.broadcast_to(option, x.shape[:-1])[..., None]


def _merged(shards: Winner, settings: Settings) -> Winner:
    """Merges the winners along their last dimension, which is in the order of the classes."""
    row_max, axis = shards.max.max(-1), shards.max.ndim - 1
    places = lax.broadcasted_iota(np.int32, shards.max.shape, axis)
    shifts = settings.gaps(shards.max, row_max)
    scales, minus_one = jnp.exp(-shifts), shards.sum_exp_minus_one
    has_max = places == lax.argmax(shards.max, axis, np.int32)[..., None]
    log_rates = shards.log_rate - jnp.where(_with_rank_of(settings.is_greedy(), shifts), 0, shifts)
    wins = places == lax.argmax(log_rates, axis, np.int32)[..., None]
    return Winner(
        jnp.where(wins, shards.ids, 0).sum(-1, dtype=np.int32),
        jnp.where(wins, shards.gap + shifts, 0).sum(-1),
        row_max,
        jnp.where(has_max, minus_one, (1 + minus_one) * scales).sum(-1),
        (shards.kept_weight * scales).sum(-1),
        log_rates.max(-1),
    )


def _results(winner: Winner, with_aux: bool) -> Named:
    is_valid = jnp.isfinite(winner.sum_exp_minus_one) & (winner.kept_weight > 0)
    results = {"ids": jnp.where(is_valid, winner.ids, -1)}
    if with_aux:
        log_weight = guards.nan_unless(is_valid, 0, winner.gap.dtype) - winner.gap
        log_sum = jnp.log1p(winner.sum_exp_minus_one)
        results["log_probs"] = log_weight - log_sum
        results["truncated_log_probs"] = log_weight - jnp.log(winner.kept_weight).clip(0, log_sum)
    return results
