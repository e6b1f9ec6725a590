"""The random numbers of `sample`. cuda/sampling/exponential_race.h defines them."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._random.keys import key_words
from jax_ops._random.philox import philox

_GROUP_SIZE = 32


def exponential_variates(key: Array, rows: Array, classes: Array, dtype: np.dtype) -> Array:
    """Returns the variate of each pair of uint32 `rows` and `classes`, which broadcast together."""
    w0, w1, w2, w3 = key_words(key)
    # Mixing this into each word gives the loop's carry one type under shard_map.
    zero = rows & classes & w0 & np.uint32(0)
    # The classes' own counters and their groups' counters go through Philox together.
    counters = jnp.stack([classes // 4 | zero, classes // _GROUP_SIZE + np.uint32(2**31) | zero])
    zero = jnp.broadcast_to(zero, counters.shape)
    own, group = zip(
        *philox([counters, *(x | zero for x in (rows[None], w2, w3))], [w0, w1]), strict=True
    )
    word = jnp.where(
        classes & 2, jnp.where(classes & 1, own[3], own[2]), jnp.where(classes & 1, own[1], own[0])
    )
    return _variate(classes, word, group, dtype)


def unrolled_variates(key: Array, rows: Array, count: int, for_gpu: bool) -> list[Array]:
    """Returns the float32 variates of the first `count` classes, as one array for each class.

    These classes must fit in one group. They share their calls of Philox, as they do in the kernel.
    """
    w0, w1, w2, w3 = key_words(key)
    zero = rows & w0 & np.uint32(0)

    def words(counter: int) -> Sequence[Array]:
        return philox([x | zero for x in (np.uint32(counter), rows, w2, w3)], [w0, w1], for_gpu)

    own, group = [word for i in range(0, count, 4) for word in words(i // 4)], words(2**31)
    return [_variate(np.uint32(c), own[c], group, np.dtype(np.float32)) for c in range(count)]


def _variate(
    classes: Array | np.uint32, word: Array, group: Sequence[Array], dtype: np.dtype
) -> Array:
    """Returns the variates of `classes`, from the word of each and the words of its group."""
    excess = -jnp.log(((word >> 9).astype(dtype) + 0.5) * 2.0**-23)
    uniform = group[0].astype(dtype) * 2.0**-32 + (group[1].astype(dtype) + 0.5) * 2.0**-64
    least = -jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24)) / _GROUP_SIZE
    return least + jnp.where(group[2] % _GROUP_SIZE == classes % _GROUP_SIZE, 0, excess)
