"""The CPU's kernels of `cached_attention`, and the plain JAX that other platforms take."""

import itertools

import jax
import numpy as np
import pytest

import jaxq
from accelerated import launches
from cached_cases import FORMATS, check_call, check_results, filled_cache, new_tokens, rotary_tables
from cpu_cases import on_cpu  # noqa: F401
from jaxq._src.ops.cached.operands import Operands, Options
from jaxq._src.ops.cached.plain import plain_attention
from oracle import DTYPES, F32, normal

DIMS = [16, 80, 256]
# Up to 16 rows for each head of keys take one kernel, and more take the other.
TOKENS_AND_GROUPS = [(1, 1), (5, 3), (1, 17), (70, 2)]


def shapes():
    for (f, format), (t, sizes) in itertools.product(*map(enumerate, (FORMATS, TOKENS_AND_GROUPS))):
        yield format, DIMS[(f + t) % 3], *sizes, DTYPES[(f + 2 * t) % 3]


@pytest.mark.parametrize(("format", "dim", "tokens", "group", "dtype"), list(shapes()), ids=str)
def test_shapes(rng, format, dim, tokens, group, dtype):
    capacity = 601
    starts = [0, 255, capacity - tokens, 63, capacity - tokens + 1, -2]
    lengths = [tokens, tokens - tokens // 3, tokens + 5, 0, tokens, 1]
    check_call(
        rng, filled_cache(rng, starts, capacity, 2, dim, format), tokens, group, dtype, lengths
    )


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize(("window", "softcap", "rotated"), [(300, 1.5, 48), (3, 1e4, 64)])
def test_options(rng, tokens, window, softcap, rotated):
    cache = filled_cache(rng, [0, 2, 299, 700], 750, 2, 64, "float32")
    options = {"window": window, "softcap": softcap, "rotary": rotary_tables(750, rotated)}
    sinks = np.float32([-np.inf, 4, -1, 0])
    check_call(rng, cache, tokens, 2, scale=0.3, sinks=sinks, **options)


def test_a_long_row_is_cut_into_parts(rng):
    check_call(rng, filled_cache(rng, [5000, 4096], 5003, 1, 16, "int8"), 3, 2)


def test_it_is_one_call(rng):
    cache = filled_cache(rng, [3], 8, 1, 64, "float32")
    text = jax.jit(jaxq.cached_attention).lower(*new_tokens(rng, cache, 1, 2), cache).as_text()
    assert launches(text) == ["cached_attention"]


@pytest.mark.parametrize(("format", "tokens"), [("float32", 140), ("fp8", 3)])
def test_plain_jax(rng, format, tokens):
    cache = filled_cache(rng, [0, 127, 299, 40, -1], 300, 2, 40, format)
    lengths, sinks = np.int32([tokens, 2, 2, 0, 1]), normal(rng, (4,))
    inputs, rotary = new_tokens(rng, cache, tokens, 2, F32, lengths), rotary_tables(300, 20)
    options = Options(scale=0.2, window=100, softcap=3.0)
    attend = jax.jit(plain_attention, static_argnums=1)
    result, after = attend(Operands(*inputs, cache, lengths, sinks, rotary), options)
    check_results(result, after, inputs, cache, lengths, rotary, sinks=sinks, **options._asdict())
