"""Implements each operator from its definition, in plain jax.numpy and without jax_ops."""

import jax
import jax.numpy as jnp
import numpy as np


def philox(counter, key):
    """Computes Philox4x32-10 (Salmon et al., 2011) on NumPy arrays of 32-bit words."""
    c = [np.asarray(word, np.uint64) for word in np.broadcast_arrays(*counter)]
    k = [int(word) for word in key]
    low, half = np.uint64(2**32 - 1), np.uint64(32)
    for _ in range(10):
        p, q = c[0] * np.uint64(0xD2511F53), c[2] * np.uint64(0xCD9E8D57)
        c = [
            q >> half ^ c[1] ^ np.uint64(k[0]),
            q & low,
            p >> half ^ c[3] ^ np.uint64(k[1]),
            p & low,
        ]
        k = [(k[0] + 0x9E3779B9) % 2**32, (k[1] + 0xBB67AE85) % 2**32]
    return np.stack(c).astype(np.uint32)


def _key_words(key):
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    return [*np.asarray(key).tolist(), 0, 0, 0]


def kept_at(key, indices, rate):
    """Returns whether dropout keeps the elements with these row-major indices."""
    w, indices = _key_words(key), np.asarray(indices, np.int64)
    words = philox([indices // 4 % 2**32, indices // 4 >> 32, w[2], w[3]], w[:2])
    word = np.take_along_axis(words, (indices % 4)[None], 0)[0]
    xp = jnp if isinstance(rate, jax.core.Tracer) else np
    return word.astype(float) >= xp.floor(xp.float32(rate).astype(float) * 2.0**32)


def mask(key, shape, rate, broadcast_dims=()):
    shared = [dim % len(shape) for dim in broadcast_dims]
    sizes = [1 if dim in shared else size for dim, size in enumerate(shape)]
    return kept_at(key, np.arange(np.prod(sizes)).reshape(sizes), rate) | np.zeros(shape, bool)


def dropout(key, x, rate, mode="upscale_in_train", broadcast_dims=()):
    kept = mask(key, x.shape, jax.lax.stop_gradient(rate), broadcast_dims)
    return jnp.where(kept, x / (1 - rate) if mode == "upscale_in_train" else x, 0)


def rounded(x, dtype):
    """Rounds `x` to `dtype`, with derivative 1. The barrier stops XLA from dropping the casts."""
    narrow = jax.lax.optimization_barrier(jax.lax.stop_gradient(x).astype(dtype))
    return x + jax.lax.stop_gradient(narrow.astype(x.dtype) - x)


def norm(total, scale=1.0, offset=0.0, norm="layer", epsilon=1e-5):
    if norm == "layer":
        total = total - total.mean(-1, keepdims=True)
    return total / jnp.sqrt((total**2).mean(-1, keepdims=True) + epsilon) * scale + offset


def dropout_add(key, x, residual, bias, rate, broadcast_dims=()):
    return residual + dropout(key, x + bias, rate, broadcast_dims=broadcast_dims)


def dropout_add_norm(key, x, residual, bias, scale, offset, rate, kind, broadcast_dims=()):
    total = dropout_add(key, x, residual, bias, rate, broadcast_dims)
    return norm(total, scale, offset, kind), total


def label_smooth(labels, epsilon=0.1, prior=None):
    return (1 - epsilon) * labels + epsilon * (1 / labels.shape[-1] if prior is None else prior)


def sequence_scale(x, offsets, scales):
    row = jnp.arange(len(x))[:, None]
    member = (offsets[:-1] <= row) & (row < offsets[1:])
    factors = jnp.where(member.any(1), (member * scales).sum(1), 1)
    return x * factors.reshape((-1,) + (1,) * (x.ndim - 1))


def _reduce(losses, reduction, divisor):
    if reduction == "mean":
        return jnp.where(divisor == 0, 0, losses.sum() / jnp.where(divisor == 0, 1, divisor))
    return losses.sum() if reduction == "sum" else losses


def _kept(labels, ignore_index):
    return jnp.ones(labels.shape, bool) if ignore_index is None else labels * 1.0 != ignore_index


def _scores(logits, softcap, temperature):
    x = jnp.where(jnp.isneginf(logits), 0, logits)
    x = softcap * jnp.tanh(x / softcap) if softcap else x
    return jnp.where(jnp.isneginf(logits), -jnp.inf, x / jnp.expand_dims(temperature, -1))


def sigmoid_cross_entropy(
    logits,
    labels,
    pos_weight=1.0,
    weights=1.0,
    label_smoothing=0.0,
    ignore_index=-100,
    normalize=False,
    reduction="none",
):
    kept = _kept(labels, ignore_index)
    y = jnp.where(kept, labels, 0) * (1.0 - label_smoothing) + label_smoothing / 2
    losses = pos_weight * y * jax.nn.softplus(-logits) + (1 - y) * jax.nn.softplus(logits)
    losses = jnp.where(kept, weights * losses, 0) / (jnp.maximum(kept.sum(), 1) if normalize else 1)
    return _reduce(losses, reduction, (kept * weights).sum())


def sigmoid_focal_loss(
    logits, labels, alpha=None, gamma=2.0, weights=1.0, ignore_index=-100, reduction="none"
):
    kept = _kept(labels, ignore_index)
    y = jnp.where(kept, labels, 0) * 1.0
    missed = y * jax.nn.sigmoid(-logits) + (1 - y) * jax.nn.sigmoid(logits)
    balance = 1 if alpha is None else alpha * y + (1 - alpha) * (1 - y)
    losses = balance * missed**gamma * sigmoid_cross_entropy(logits, y)
    return _reduce(jnp.where(kept, weights * losses, 0), reduction, (kept * weights).sum())


def softmax_cross_entropy(
    logits,
    labels,
    label_smoothing=0.0,
    prior=None,
    class_weights=None,
    weights=1.0,
    ignore_index=-100,
    z_loss=0.0,
    softcap=None,
    reduction="none",
    return_aux=False,
    temperature=1.0,
    num_classes=None,
):
    logits, prior, class_weights = (
        x if x is None else x[..., :num_classes] for x in (logits, prior, class_weights)
    )
    classes = logits.shape[-1]
    class_weights = jnp.ones(classes) if class_weights is None else class_weights
    x = _scores(logits, softcap, temperature)
    if jnp.issubdtype(labels.dtype, jnp.integer):
        kept = _kept(labels, ignore_index)
        target = jax.nn.one_hot(labels, classes, dtype=x.dtype)
        counted = (target * class_weights).sum(-1)
    else:
        kept, target, counted = jnp.ones(x.shape[:-1], bool), labels[..., :classes], 1.0
    mass = class_weights * label_smooth(target, label_smoothing, prior)
    logsumexp = jax.nn.logsumexp(x, -1)
    neg_log_p = logsumexp[..., None] - jnp.where(jnp.isneginf(x) & (mass == 0), 0, x)
    losses = jnp.where(kept, weights * ((mass * neg_log_p).sum(-1) + z_loss * logsumexp**2), 0)
    loss = _reduce(losses, reduction, (kept * weights * counted).sum())
    if return_aux:
        return loss, (jnp.where(kept, logsumexp, 0), jnp.where(kept, logits.argmax(-1), -1))
    return loss


def log_probs(
    logits,
    ids,
    mask=True,
    temperature=1.0,
    softcap=None,
    num_classes=None,
    ignore_index=-100,
    return_entropy=False,
):
    log_p = jax.nn.log_softmax(_scores(logits[..., :num_classes], softcap, temperature))
    several = ids if ids.ndim == logits.ndim else ids[..., None]
    kept = _kept(several, ignore_index) & jnp.expand_dims(mask, -1)
    picked = jnp.where(kept, jnp.take_along_axis(log_p, jnp.where(kept, several, 0), -1), 0)
    entropy = -(jnp.exp(log_p) * jnp.where(jnp.isneginf(log_p), 0, log_p)).sum(-1)
    picked = picked.reshape(ids.shape)
    return (picked, jnp.where(kept.any(-1), entropy, 0)) if return_entropy else picked


def exponential_variates(key, shape, first_row=0):
    """Returns the variates of `sample` for logits of this shape, as docs/sampling.md has them."""
    w, c = _key_words(key), np.arange(shape[-1])
    rows = first_row + np.arange(np.prod(shape[:-1], dtype=int)).reshape(*shape[:-1], 1)
    a, b, j, _ = philox([2**31 + c[::32] // 32, rows, w[2], w[3]], w[:2])[..., c // 32]
    own = np.moveaxis(philox([c[::4] // 4, rows, w[2], w[3]], w[:2]), 0, -1)
    d = own.reshape(*shape[:-1], 4 * own.shape[-2])[..., c]
    u, v = (a * 2.0**32 + b + 0.5) / 2**64, (d // 2**9 + 0.5) / 2**23
    return -np.log1p(-u) / 32 - np.where(c % 32 == j % 32, 0, np.log(v))


def sample(key, logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0, softcap=None):
    """Compares every pair of classes, so it suits only narrow rows. Returns the ids and the aux."""
    logits, temperature = jax.lax.stop_gradient((logits, temperature))
    log_p = jax.nn.log_softmax(_scores(logits, softcap, temperature))
    is_above = logits[..., None, :] > logits[..., None]
    kept = is_above.sum(-1) < (top_k or logits.shape[-1])
    p = jax.nn.softmax(log_p, where=kept)
    kept &= (is_above * p[..., None, :]).sum(-1) < jnp.expand_dims(top_p, -1)
    kept &= p >= jnp.expand_dims(min_p, -1) * p.max(-1, keepdims=True)
    truncated = jax.nn.log_softmax(log_p, where=kept)
    ids = (truncated - np.log(exponential_variates(key, logits.shape))).argmax(-1)
    return ids, [jnp.take_along_axis(x, ids[..., None], -1)[..., 0] for x in (log_p, truncated)]


def top_k(logits, k):
    ids = jnp.argsort(-logits, stable=True)[..., :k]
    return jnp.take_along_axis(logits, ids, -1), ids


def _kl(log_a, log_b):
    counts = ~jnp.isneginf(log_a)
    return (jnp.exp(log_a) * jnp.where(counts, log_a - log_b, 0)).sum(-1)


def distillation_loss(
    logits,
    teacher_logits,
    labels=None,
    divergence="forward_kl",
    teacher_share=0.5,
    temperature=1.0,
    label_weight=0.0,
    weights=1.0,
    ignore_index=-100,
    softcap=None,
    teacher_softcap=None,
    num_classes=None,
    reduction="none",
):
    log_q, log_p = (
        jax.nn.log_softmax(_scores(x[..., :num_classes], cap, temperature))
        for x, cap in ((logits, softcap), (teacher_logits, teacher_softcap))
    )
    if divergence == "jsd":
        s, both = teacher_share, jnp.stack([log_p, log_q], -1)
        both = jnp.where(jnp.isneginf(both).all(-1, keepdims=True), 0, both)
        log_m = jax.nn.logsumexp(both + jnp.log(jnp.array([s, 1 - s])), -1)
        losses = s * _kl(log_p, log_m) + (1 - s) * _kl(log_q, log_m)
    else:
        losses = _kl(log_p, log_q) if divergence == "forward_kl" else _kl(log_q, log_p)
    losses, kept = (1 - label_weight) * temperature**2 * losses, jnp.ones(losses.shape, bool)
    if labels is not None:
        options = {"softcap": softcap, "num_classes": num_classes, "ignore_index": ignore_index}
        losses -= label_weight * log_probs(logits, labels, **options)
        kept = _kept(labels, ignore_index)
    return _reduce(jnp.where(kept, weights * losses, 0), reduction, (kept * weights).sum())


def projected(reference):
    """Turns a row loss's reference into the reference of its `linear_` form."""

    def linear(hidden, kernel, *others, bias=0, chunk_size=None, transpose_kernel=False, **options):
        return reference(
            hidden @ (kernel.T if transpose_kernel else kernel) + bias, *others, **options
        )

    return linear


def projected_distillation(
    hidden,
    kernel,
    teacher_hidden,
    table,
    *others,
    teacher_bias=0,
    teacher_transpose_kernel,
    **options,
):
    teacher = teacher_hidden @ (table.T if teacher_transpose_kernel else table) + teacher_bias
    return projected(distillation_loss)(hidden, kernel, teacher, *others, **options)


def ctc_loss(logits, logit_lengths, labels, label_lengths, blank=0, reduction="none"):
    """Runs the textbook forward algorithm over 2L + 1 states. Each example needs an alignment."""
    impossible = -1e30

    def example(scores, frames, symbols, count):
        states = jnp.full(2 * len(symbols) + 1, blank).at[1::2].set(symbols.astype(int))
        states = states.clip(0, scores.shape[-1] - 1)
        index = jnp.arange(len(states))
        jump = (index % 2 == 1) & (index >= 3) & (states != jnp.roll(states, 2))

        def step(alpha, inputs):
            t, log_p = inputs
            one = jnp.where(index >= 1, jnp.roll(alpha, 1), impossible)
            two = jnp.where(jump, jnp.roll(alpha, 2), impossible)
            new = jax.nn.logsumexp(jnp.stack([alpha, one, two]), 0) + log_p[states]
            return jnp.where(t < frames, jnp.maximum(new, impossible), alpha), None

        start = jnp.where(index == 0, 0, impossible).astype(scores.dtype)
        alpha, _ = jax.lax.scan(step, start, (jnp.arange(len(scores)), jax.nn.log_softmax(scores)))
        final = (index == 2 * count) | (index == 2 * count - 1)
        return -jax.nn.logsumexp(jnp.where(final, alpha, impossible))

    losses = jax.vmap(example)(logits, logit_lengths, labels, label_lengths)
    if reduction == "mean":
        losses = losses / jnp.maximum(label_lengths, 1)
    return _reduce(losses, reduction, len(logits))


def ctc_align(logits, logit_lengths, labels, label_lengths, blank=0):
    """Runs the textbook Viterbi algorithm over 2L + 1 states. Each example needs an alignment."""

    def example(scores, frames, symbols, count):
        states = jnp.full(2 * len(symbols) + 1, blank).at[1::2].set(symbols.astype(int))
        log_p, index = jax.nn.log_softmax(scores), jnp.arange(len(states))
        jump = (index % 2 == 1) & (index >= 3) & (states != jnp.roll(states, 2))
        allowed, times = jnp.stack([index >= 0, index >= 1, jump]), jnp.arange(len(scores))

        def step(best, t):
            ways = jnp.where(allowed, jnp.stack([jnp.roll(best, n) for n in range(3)]), -np.inf)
            new = ways.max(0) + log_p[t, states.clip(0, scores.shape[-1] - 1)]
            return jnp.where(t < frames, new, best), jnp.where(t < frames, ways.argmax(0), 0)

        start = jnp.where(index == 0, 0, -np.inf).astype(scores.dtype)
        best, moves = jax.lax.stop_gradient(jax.lax.scan(step, start, times))
        last = 2 * count - (best[jnp.maximum(2 * count - 1, 0)] > best[2 * count])
        back = jax.lax.scan(lambda s, move: (s - move[s], s), last.astype(int), moves, reverse=True)
        path, in_length = states[back[1]], times < frames
        return jnp.where(in_length, path, -1), jnp.where(in_length, log_p[times, path], 0).sum()

    return jax.vmap(example)(logits, logit_lengths, labels, label_lengths)


def ctc_greedy_decode(logits, logit_lengths, blank=0):
    best, times = logits.argmax(-1), jnp.arange(logits.shape[1])
    is_new = (times == 0) | (best != jnp.roll(best, 1, 1))
    kept = is_new & (best != blank) & (times < logit_lengths[:, None])
    order = jnp.argsort(~kept, 1, stable=True)
    return jnp.take_along_axis(jnp.where(kept, best, -1), order, 1), kept.sum(1)


def rnnt_loss(
    logits, logit_lengths, labels, label_lengths, blank=0, fastemit=0.0, reduction="none"
):
    """Computes Graves's forward variables cell by cell. Each example needs at least one frame."""
    impossible = jnp.asarray(-1e30, logits.dtype)

    def example(scores, frames, symbols, count):
        log_p, positions = jax.nn.log_softmax(scores), jnp.arange(scores.shape[1])
        emits = log_p[:, positions, jnp.pad(symbols, (0, 1)).clip(0, scores.shape[-1] - 1)]
        emits += fastemit * (emits - jax.lax.stop_gradient(emits))

        def cell(from_left, inputs):
            from_below, wait, emit = inputs
            alpha = jnp.logaddexp(from_below, from_left)
            return alpha + emit, alpha + wait

        def frame(from_below, moves):
            return (jax.lax.scan(cell, impossible, (from_below, *moves))[1],) * 2

        start = jnp.where(positions == 0, 0, impossible)
        return -jax.lax.scan(frame, start, (log_p[..., blank], emits))[1][frames - 1, count]

    losses = jax.vmap(example)(logits, logit_lengths, labels, label_lengths)
    return _reduce(losses, reduction, len(logits))
