"""The speech operators as users write them in plain JAX."""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

_NEVER = -1e30


def usual_ctc(logits: Array, frames: Array, labels: Array, counts: Array) -> Array:
    def padding(lengths: Array, size: int) -> Array:
        return (jnp.arange(size) >= lengths[:, None]).astype(jnp.float32)

    x = logits.astype(jnp.float32)
    return optax.ctc_loss(
        x, padding(frames, x.shape[1]), labels, padding(counts, labels.shape[1])
    ).sum()


def _shifted(x: Array, by: int) -> Array:
    return jnp.pad(x[..., :-by], [(0, 0)] * (x.ndim - 1) + [(by, 0)], constant_values=_NEVER)


def usual_alignment(logits: Array, frames: Array, labels: Array, count: Array) -> tuple[Array, ...]:
    """For one example: a scan forward, and one back."""
    states = jnp.zeros(2 * len(labels) + 1, int).at[1::2].set(labels)
    scores = jax.nn.log_softmax(logits.astype(jnp.float32))[:, states]
    may_skip, real = states != jnp.roll(states, 2), jnp.arange(len(logits)) < frames

    def step(best: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
        ways = jnp.stack([best, _shifted(best, 1), jnp.where(may_skip, _shifted(best, 2), _NEVER)])
        return jnp.where(frame[1], ways.max(0) + frame[0], best), ways.argmax(0) * frame[1]

    best, moves = lax.scan(step, jnp.full(len(states), _NEVER).at[0].set(0), (scores, real))
    last = 2 * count - (best[2 * count - 1] > best[2 * count])
    _, visited = lax.scan(lambda s, move: (s - move[s], s), last, moves, reverse=True)
    return jnp.where(real, states[visited], -1), best[last]


def usual_transducer(logits: Array, frames: Array, labels: Array, counts: Array) -> Array:
    """A scan over the anti-diagonals."""
    x, (batch, size, positions, _) = logits.astype(jnp.float32), logits.shape
    ids = jnp.pad(labels[:, None, :, None], [(0, 0), (0, 0), (0, 1), (1, 0)])
    log_p = jnp.take_along_axis(x, ids, 3) - jax.nn.logsumexp(x, 3, keepdims=True)
    u = jnp.arange(positions)
    t = jnp.arange(size + positions - 1)[:, None] - u
    diagonals = jnp.where(((t >= 0) & (t < size))[..., None], log_p[:, t, u], _NEVER)

    def step(alpha: Array, moves: Array) -> tuple[Array, Array]:
        waited = alpha + moves[..., 0]
        return jnp.logaddexp(waited, _shifted(alpha + moves[..., 1], 1)), waited

    start = jnp.full((batch, positions), _NEVER).at[:, 0].set(0)
    _, waited = lax.scan(step, start, diagonals.swapaxes(0, 1))
    return -waited[frames - 1 + counts, jnp.arange(batch), counts].sum()
