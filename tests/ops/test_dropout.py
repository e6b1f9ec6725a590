from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FLOATS, assert_close, assert_same_bits, check, normal
from support import references as ref

import jax_ops
from jax_ops._core import uint32_pairs

pytestmark = pytest.mark.quick

KEY = np.array([0xDEADBEEF, 7], np.uint32)


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_reference_philox_gives_the_known_answers_of_random123(counter, key, answer):
    assert ref.philox(counter, key).tolist() == answer


def test_threshold_is_inclusive():
    """A word that float32 holds exactly is kept at its own rate, and dropped just above it."""
    drawn = ref.philox([np.arange(1024), 0, 0, 0], KEY).T.ravel()
    index = np.flatnonzero(drawn % 256 == 0)[0]
    rate = np.float32(drawn[index] / 2**32)
    assert jax_ops.dropout_mask(KEY, drawn.shape, rate)[index]
    assert not jax_ops.dropout_mask(KEY, drawn.shape, rate + np.float32(2**-24))[index]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((), ()),
        ((5,), ()),
        ((3, 40_001), ()),
        ((5, 3, 37), (1,)),
        ((4, 6, 64), (0, -2)),
        ((3, 11, 5, 7), (2, 3)),
        ((2, 3, 2, 3, 2), (0, 2, 4)),
    ],
)
def test_mask_in_every_dtype_and_layout(shape, dims, dtype, rng):
    options = {"rate": 0.3, "broadcast_dims": dims}
    ours, reference = partial(jax_ops.dropout, **options), partial(ref.dropout, **options)
    check(ours, reference, KEY, normal(rng, shape, dtype))
    assert_same_bits(jax_ops.dropout_mask(KEY, shape, **options), ref.mask(KEY, shape, **options))


@pytest.mark.parametrize(
    "make",
    [
        lambda: jax.random.key(3),
        lambda: jax.random.PRNGKey(3),
        lambda: jax.random.split(jax.random.key(3, impl="rbg"))[1],
        lambda: np.array([3], np.uint32),
    ],
    ids=["typed", "raw", "four words", "one word"],
)
def test_kinds_of_key(make):
    assert_same_bits(jax_ops.dropout_mask(make(), (99,)), ref.mask(make(), (99,), 0.5))


def test_indices_past_32_bits_in_the_formula():
    strides = [2**40 + 12345, 2**32 - 1]
    low, high = map(np.asarray, uint32_pairs.strided_index((5, 70_000), strides))
    want = np.arange(5)[:, None] * strides[0] + np.arange(70_000) * strides[1]
    np.testing.assert_array_equal(high.astype(np.int64) << 32 | low, want)


@pytest.mark.parametrize("first", [2**34 - 8, 2**34 - 5, 2**40 + 4])
def test_counters_past_32_bits_in_the_kernel(first):
    """A shard that starts there, since no array that large fits in a test."""
    call = jax.ffi.ffi_call("jax_ops_dropout_mask", jax.ShapeDtypeStruct((200,), bool))
    origin = np.array([[first % 2**32, first >> 32]], np.uint32)
    draw = *KEY, np.uint32(0), np.uint32(0), np.float32(0.5)
    mask = call(*draw, origin, row_rank=np.int64(0), mask_strides=np.array([1, 0]))
    assert_same_bits(mask, ref.kept_at(KEY, first + np.arange(200), 0.5))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["static", "traced"])
def test_rates_0_and_1(transform):
    x = jnp.array([1.0, jnp.inf, jnp.nan])
    f = transform(lambda x, rate: jax.vjp(lambda x: jax_ops.dropout(KEY, x, rate), x))
    for rate, want in (0.0, x), (1.0, jnp.zeros(3)):
        out, pullback = f(x, rate)
        assert_close((out, pullback(x)), (want, want))


@pytest.mark.parametrize("rate", [-0.5, 1.5, np.nan])
@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_bad_rates(rate, mode, deterministic):
    f = partial(jax_ops.dropout, KEY, jnp.ones(9), mode=mode, deterministic=deterministic)
    with pytest.raises(ValueError, match=r"rate must be in \[0, 1\]"):
        f(rate)
    assert jnp.isnan(jax.jit(f)(rate)).all()
    assert not jax_ops.dropout_mask(KEY, (9,), jnp.asarray(rate)).any()


def test_dropped_inf_and_nan_become_zero_both_ways():
    x = jnp.tile(jnp.array([jnp.inf, jnp.nan]), 50)
    out, pullback = jax.vjp(partial(jax_ops.dropout, KEY), x)
    want = np.where(ref.mask(KEY, x.shape, 0.5), x, 0)
    assert_close((out, pullback(x)), (want, want))


def test_no_mask_is_stored():
    _, pullback = jax.vjp(partial(jax_ops.dropout, KEY), jnp.ones(1000))
    assert sum(np.size(saved) for saved in jax.tree.leaves(pullback)) < 10


def test_inference_needs_no_key():
    x = jnp.arange(3.0)
    assert jax_ops.dropout(None, x, deterministic=True) is x


def z_score(successes, probability):
    return (successes.mean() - probability) / np.sqrt(
        probability * (1 - probability) / successes.size
    )


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_kept_share(rate):
    assert abs(z_score(np.asarray(jax_ops.dropout_mask(KEY, (2**22,), rate)), 1 - rate)) < 4


@pytest.mark.parametrize("lag", [1, 2, 3, 4, 8, 32, 1024, 16384])
def test_neighbours_are_independent(lag):
    mask = np.asarray(jax_ops.dropout_mask(KEY, (2**22,)))
    assert abs(z_score(mask[lag:] == mask[:-lag], 0.5)) < 4


@pytest.mark.parametrize(
    "related", [partial(jax.random.split, num=16), None], ids=["split", "seeds"]
)
def test_keys_are_independent(related):
    keys = related(jax.random.key(0)) if related else jax.vmap(jax.random.key)(jnp.arange(16))
    masks = np.asarray(jax.vmap(lambda key: jax_ops.dropout_mask(key, (2**18,)))(keys))
    assert max(abs(z_score(masks[i] == masks[j], 0.5)) for i in range(16) for j in range(i)) < 4.5


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_both_parts_of_a_complex_number_share_a_mask(dtype, x64, rng):
    x = (normal(rng, (5, 9)) + 1j * normal(rng, (5, 9))).astype(dtype)
    f, kept = partial(jax_ops.dropout, KEY, broadcast_dims=[0]), ref.mask(KEY, x.shape, 0.5, [0])
    out, pullback = jax.vjp(f, x)
    assert_same_bits((out, pullback(x)), [np.where(kept, 2 * x, 0)] * 2)
    assert_same_bits(jax_ops.dropout(None, x, deterministic=True), x)
