"""What `KVCache` and `cached_attention` accept, and what they say to the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq

Q, K = np.ones((2, 3, 4, 16), np.float32), np.ones((2, 3, 2, 16), np.float32)
TABLE = np.ones((8, 8), np.float32)


@pytest.fixture
def cache():
    return jaxq.KVCache.empty(2, 8, 2, 16, "int8")


def test_an_empty_cache(cache):
    assert repr(cache) == "KVCache(batch=2, capacity=8, kv_heads=2, head_dim=16, format='int8')"
    assert (cache.lengths.dtype, cache.lengths.tolist()) == (np.int32, [0, 0])
    assert len({leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(cache)}) == 6
    assert cache.replace(lengths=[1, 2]).lengths.tolist() == [1, 2]
    for dtype in (jnp.float16, np.dtype("float16"), np.float16):
        assert jaxq.KVCache.empty(1, 1, 1, 1, dtype).format == "float16"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1, 8, 1, 16, "int4"), ValueError, "format must be one of 'bfloat16', .* got 'int4'"),
        ((1, 8, 1, 16, None), ValueError, "format must be one of"),
        ((1, 0, 1, 16), ValueError, "capacity must be at least 1, got 0"),
        ((1, 8.0, 1, 16), TypeError, "capacity must be an integer"),
    ],
)
def test_a_bad_cache(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxq.KVCache.empty(*arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, r"each must be \[batch, tokens, heads, head_dim\]"),
        ({"q": Q[:, :, :3]}, ValueError, "heads must be a multiple"),
        ({"q": Q[:, :2]}, ValueError, "batch, tokens and head_dim must be the same"),
        ({"q": Q.astype(np.int32)}, TypeError, "q must have a floating-point dtype"),
        ({"v": Q}, ValueError, "k and v must have the same shape"),
        ({"k": Q, "v": Q}, ValueError, r"does not fit KVCache\(batch=2, capacity=8, kv_heads=2"),
        ({"cache": (K, K)}, TypeError, "cache must be a jaxq.KVCache, got tuple"),
        ({"lengths": [1.0, 2.0]}, TypeError, "lengths must have an integer dtype"),
        ({"lengths": [1, 2, 3]}, ValueError, r"lengths has shape \(3,\)"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": (4, 0)}, TypeError, "window must be an integer"),
        ({"softcap": 0.0}, ValueError, "softcap must be a positive"),
        ({"scale": np.inf}, ValueError, "scale must be finite"),
        ({"sinks": np.ones(2)}, ValueError, "q has 4 heads"),
        ({"rotary": TABLE}, TypeError, r"a pair \(cos, sin\)"),
        ({"rotary": (TABLE[:7], TABLE[:7])}, ValueError, "the cache has 8 positions"),
        ({"rotary": [np.ones((8, 16))] * 2}, ValueError, r"\[positions, 1 to 8\]"),
    ],
)
def test_a_bad_argument(cache, changes, error, message):
    with pytest.raises(error, match=message):
        jaxq.cached_attention(**{"q": Q, "k": K, "v": K, "cache": cache} | changes)


@pytest.mark.parametrize("name", ["window", "softcap"])
def test_a_traced_option_that_must_be_static(cache, name):
    with pytest.raises(TypeError, match=f"{name} .* make it a static argument"):
        jax.jit(jaxq.cached_attention).trace(Q, K, K, cache, **{name: 2})


def test_an_overflow_that_is_known_when_tracing_is_an_error(cache):
    long = [np.tile(x, (1, 3, 1, 1)) for x in (Q, K, K)]
    with pytest.raises(ValueError, match="9 new tokens exceed the cache's capacity of 8"):
        jax.eval_shape(jaxq.cached_attention, *long, cache)
    # Padding needs no room.
    jax.eval_shape(lambda cache: jaxq.cached_attention(*long, cache, lengths=[8, 1]), cache)
    with pytest.raises(ValueError, match="a row would hold 9 tokens"):
        jaxq.cached_attention(Q, K, K, cache.replace(lengths=[0, 6]))
    with pytest.raises(ValueError, match="must not be negative, got -1"):
        jaxq.cached_attention(Q, K, K, cache.replace(lengths=[0, -1]))
