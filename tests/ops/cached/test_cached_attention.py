"""`cached_attention` against float64, on the default back end."""

import jax
import numpy as np
import pytest

import jaxq
from cached_cases import (
    FORMATS,
    PROMISED,
    attend,
    check_call,
    encode,
    exact_row,
    filled_cache,
    new_tokens,
    relative_error,
    rotary_tables,
)
from oracle import BF16, F16, F32, assert_same_bits, float64, normal


# float32 runs in plain JAX, where memcheck and synccheck crash.
@pytest.mark.parametrize(
    "format",
    [f if f == "float32" else pytest.param(f, marks=pytest.mark.sanitizer) for f in FORMATS],
)
def test_rows_of_every_kind(rng, format):
    """Empty, across a block's end, filling up, idle, overflowing, and of negative length."""
    cache = filled_cache(rng, [0, 127, 297, 40, 299, -1, 0], 300, 2, 64, format)
    check_call(rng, cache, 3, 3, lengths=[3, 2, 9, -4, 2, 1, 0])


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("format", "dtype", "tokens", "dim", "rotated", "window"),
    [
        ("bfloat16", BF16, 1, 80, 32, 100),
        ("int8", F16, 140, 64, 64, 7),
        ("fp8", F32, 17, 40, 20, 1),
    ],
)
def test_every_option_at_once(rng, format, dtype, tokens, dim, rotated, window):
    cache = filled_cache(rng, [0, 260, 131], 400, 2, dim, format)
    options = {"scale": 0.2, "softcap": 3.0, "sinks": normal(rng, (4,), dtype), "window": window}
    lengths = [tokens, tokens, tokens // 2]
    check_call(rng, cache, tokens, 2, dtype, lengths, rotary=rotary_tables(410, rotated), **options)


@pytest.mark.parametrize("format", ["bfloat16", "int8", "fp8"])
def test_error_against_unquantized_attention(rng, format):
    cache = jaxq.KVCache.empty(1, 200, 2, 128, format)
    q, k, v = new_tokens(rng, cache, 200, 2)
    result, after = attend(q, k, v, cache)
    held = [x[0].transpose(1, 0, 2) for x in (k, v)]
    expected = exact_row(q[0], *map(float64, held))
    assert relative_error(result[0], expected) < PROMISED[format]
    assert relative_error(result[0, -8:], expected[-8:]) < PROMISED[format]
    # Every back end stores the same codes.
    for stored, new in zip((after.keys, after.values), held, strict=True):
        assert_same_bits(stored[0], encode(new, format)[0].view(stored.dtype))


def test_rolling_back_and_resetting(rng):
    cache = filled_cache(rng, [130, 20], 160, 2, 64, "int8")
    inputs = new_tokens(rng, cache, 3, 3)
    first, _ = attend(*inputs, cache)
    _, spoiled = attend(*(np.full_like(x, np.nan) for x in inputs), cache)
    _, spoiled = attend(*(np.full_like(x, np.inf) for x in inputs), spoiled)
    again, after = attend(*inputs, spoiled.replace(lengths=spoiled.lengths - 6))
    assert_same_bits(again, first)
    from_nothing, _ = attend(*inputs, jaxq.KVCache.empty(2, 160, 2, 64, "int8"))
    assert_same_bits(attend(*inputs, after.replace(lengths=0))[0], from_nothing)


def test_a_row_has_the_same_bits_alone_and_in_a_batch(rng):
    cache = filled_cache(rng, [700, 5, 290], 720, 2, 64, "bfloat16")
    inputs = new_tokens(rng, cache, 1, 4)
    together = attend(*inputs, cache)
    for row in range(3):
        alone = attend(*jax.tree.map(lambda x, row=row: x[row : row + 1], (*inputs, cache)))
        for own, of_all in zip(*map(jax.tree.leaves, (alone, together)), strict=True):
            assert np.asarray(own[0]).tobytes() == np.asarray(of_all[row]).tobytes()


def test_sinks_may_be_extreme_and_the_scale_traced(rng):
    cache = filled_cache(rng, [9], 16, 1, 64, "float32")
    q, k, v = new_tokens(rng, cache, 1, 2)
    sinks = np.float32([-np.inf, 1e4])
    result, _ = jax.jit(jaxq.cached_attention)(q, k, v, cache, 0.125, sinks=sinks)
    np.testing.assert_allclose(result[:, :, 0], attend(q, k, v, cache)[0][:, :, 0], atol=1e-5)
    assert not result[:, :, 1].any()


@pytest.mark.parametrize(("batch", "tokens"), [(0, 2), (2, 0)])
def test_nothing_to_append(rng, batch, tokens):
    cache = jaxq.KVCache.empty(batch, 8, 1, 64)
    q, k, v = new_tokens(rng, cache, tokens, 2)
    result, after = jaxq.cached_attention(q, k, v, cache)
    assert result.shape == q.shape
    assert after.lengths.tolist() == [0] * batch
