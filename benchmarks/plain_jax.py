"""The peers in JAX: what users write today (`usual_*`), and the fastest found (`best_*`)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array


def usual_dropout(key: Array, x: Array, rate: float) -> Array:
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def best_dropout(key: Array, x: Array, rate: float) -> Array:
    # Older JAX versions have no Philox keys.
    try:
        key = jax.random.key(key[1], impl="philox2x32")
    except ValueError:
        key = jax.random.wrap_key_data(key)
    return usual_dropout(key, x, rate)


def layer_norm(x: Array, scale: Array, offset: Array) -> Array:
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    unit = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
    return (unit * scale + offset).astype(x.dtype)


def dropout_add_norm(
    dropout: Callable[..., Array],
    key: Array,
    x: Array,
    residual: Array,
    bias: Array,
    scale: Array,
    offset: Array,
    rate: float = 0.1,
) -> tuple[Array, Array]:
    total = residual + dropout(key, x + bias.astype(x.dtype), rate)
    return layer_norm(total, scale, offset), total


def sequence_scale(x: Array, offsets: Array, scales: Array) -> Array:
    factors = jnp.repeat(scales, jnp.diff(offsets), total_repeat_length=len(x))
    return (x * factors[:, None]).astype(x.dtype)


def usual_sigmoid(logits: Array, labels: Array, ignores: bool = False) -> Array:
    x, y = logits.astype(jnp.float32), labels.astype(jnp.float32)
    losses = optax.sigmoid_binary_cross_entropy(x, y)
    return losses.mean(where=y != -100) if ignores else losses.mean()


def best_sigmoid(logits: Array, labels: Array) -> tuple[Array, Array]:
    x, y = logits.astype(jnp.float32), labels.astype(jnp.float32)
    losses = jnp.maximum(x, 0) - x * y + jnp.log1p(jnp.exp(-jnp.abs(x)))
    return losses.mean(), ((jax.nn.sigmoid(x) - y) / x.size).astype(logits.dtype)


def usual_softmax(logits: Array, labels: Array, smoothing: float = 0.0) -> Array:
    """Unreduced."""
    x = logits.astype(jnp.float32)
    if labels.ndim == logits.ndim:
        return optax.softmax_cross_entropy(x, labels.astype(jnp.float32))
    if smoothing:
        targets = optax.smooth_labels(jax.nn.one_hot(labels, x.shape[-1]), smoothing)
        return optax.softmax_cross_entropy(x, targets)
    return optax.softmax_cross_entropy_with_integer_labels(x, labels)


def usual_capped_softmax(logits: Array, labels: Array, softcap: float, z_loss: float) -> Array:
    x = softcap * jnp.tanh(logits.astype(jnp.float32) / softcap)
    return (usual_softmax(x, labels) + z_loss * jax.nn.logsumexp(x, -1) ** 2).mean()


def best_softmax(logits: Array, labels: Array, smoothing: float = 0.0) -> tuple[Array, Array]:
    """The mean and its gradient, derived by hand."""
    x, classes = logits.astype(jnp.float32), logits.shape[-1]
    logsumexp = jax.nn.logsumexp(x, -1)
    chosen = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0].astype(jnp.float32)
    losses = logsumexp - (1 - smoothing) * chosen
    if smoothing:
        losses -= smoothing * x.mean(-1)
    target = (1 - smoothing) * (labels[..., None] == jnp.arange(classes)) + smoothing / classes
    gradient = (jnp.exp(x - logsumexp[..., None]) - target) / labels.size
    return losses.mean(), gradient.astype(logits.dtype)


@jax.custom_vjp
def best_softmax_mean(logits: Array, labels: Array) -> Array:
    return best_softmax(logits, labels)[0]


best_softmax_mean.defvjp(best_softmax, lambda saved, ct: ((saved * ct).astype(saved.dtype), None))


def usual_ctc(logits: Array, frames: Array, labels: Array, counts: Array) -> Array:
    def padding(lengths: Array, size: int) -> Array:
        return (jnp.arange(size) >= lengths[:, None]).astype(jnp.float32)

    x = logits.astype(jnp.float32)
    return optax.ctc_loss(
        x, padding(frames, x.shape[1]), labels, padding(counts, labels.shape[1])
    ).sum()


def usual_log_probs(logits: Array, ids: Array, temperature: float) -> tuple[Array, Array]:
    log_p = jax.nn.log_softmax(logits.astype(jnp.float32) / temperature)
    return jnp.take_along_axis(log_p, ids[:, None], -1)[:, 0], -(jnp.exp(log_p) * log_p).sum(-1)


def best_log_probs(logits: Array, ids: Array, temperature: float) -> tuple[Array, Array]:
    """Three sums in one reduction, with no gather whose gradient would be scattered."""
    x = logits.astype(jnp.float32) / temperature
    x -= jax.lax.stop_gradient(x.max(-1, keepdims=True))
    own, e = jnp.where(ids[:, None] == jnp.arange(x.shape[-1]), x, 0).sum(-1), jnp.exp(x)
    return own - jnp.log(e.sum(-1)), jnp.log(e.sum(-1)) - (e * x).sum(-1) / e.sum(-1)


def usual_distillation(
    logits: Array, teacher_logits: Array, divergence: str, temperature: float = 1.0
) -> Array:
    def kl(log_a: Array, log_b: Array) -> Array:
        return temperature**2 * (jnp.exp(log_a) * (log_a - log_b)).sum(-1).mean()

    log_q, log_p = (
        jax.nn.log_softmax(x.astype(jnp.float32) / temperature) for x in (logits, teacher_logits)
    )
    if divergence == "jsd":
        log_m = jnp.logaddexp(log_p, log_q) - jnp.log(2)
        return (kl(log_p, log_m) + kl(log_q, log_m)) / 2
    return kl(log_p, log_q) if divergence == "forward_kl" else kl(log_q, log_p)
