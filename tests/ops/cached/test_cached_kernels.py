"""The CUDA kernels of `cached_attention`."""

import itertools

import jax
import numpy as np
import pytest

from cached_cases import attend, check_call, check_results, filled_cache, new_tokens, rotary_tables
from gpus import skip_without_attention_kernels
from oracle import BF16, DTYPES, F32, normal

pytestmark = pytest.mark.gpu

FORMATS = ["bfloat16", "float16", "int8", "fp8"]
DIMS = [64, 80, 96, 128, 256]
GROUPS = [1, 3, 4, 8, 32]
TOKENS = [1, 3, 16, 17, 200]


@pytest.fixture(autouse=True)
def has_kernels():
    skip_without_attention_kernels()


def shapes():
    """Each format meets each size of head with each count of tokens, and with each ratio."""
    for (f, format), (d, dim), (t, tokens) in itertools.product(
        *map(enumerate, (FORMATS, DIMS, TOKENS))
    ):
        yield format, dim, tokens, GROUPS[(f + d + t) % 5], DTYPES[(f + d + 2 * t) % 3]


@pytest.mark.parametrize(("format", "dim", "tokens", "group", "dtype"), list(shapes()), ids=str)
def test_shapes(rng, format, dim, tokens, group, dtype):
    capacity = 701
    starts = [0, 255, capacity - tokens, 63, capacity - tokens + 1, 0, -2]
    lengths = [tokens, tokens - tokens // 3, tokens + 5, 0, tokens, 0, 1]
    cache = filled_cache(rng, starts, capacity, 1 if group == 32 else 2, dim, format)
    check_call(rng, cache, tokens, group, dtype, lengths)


@pytest.mark.parametrize("tokens", [1, 16, 40])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("option", ["window", "softcap", "sinks", "rotary", "partly_rotary"])
def test_options(rng, format, tokens, option):
    options = {
        "window": {"window": 300 if tokens == 1 else 5},
        "softcap": {"softcap": 1.5, "scale": 0.15},
        "sinks": {"sinks": (4 + normal(rng, (8,))).astype(BF16 if tokens == 1 else F32)},
        "rotary": {"rotary": rotary_tables(1100, 128)},
        "partly_rotary": {"rotary": rotary_tables(1200, 24 if format == "int8" else 48)},
    }
    cache = filled_cache(rng, [0, 2, 299, 1000], 1100, 2, 128, format)
    check_call(rng, cache, tokens, 4, BF16, **options[option])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("tokens", "window"), [(1, None), (16, None), (3, 4100), (70, None)])
def test_long_contexts_twice(rng, format, tokens, window):
    """The second call meets the counters that the first one left."""
    cache = filled_cache(rng, [9000, 8191, 257], 9200, 1, 64, format)
    for _ in range(2):
        cache = check_call(rng, cache, tokens, 4, BF16, window=window, sinks=normal(rng, (4,)))


@pytest.mark.parametrize("format", ["bfloat16", "fp8"])
@pytest.mark.parametrize("tokens", [1, 5, 33])
def test_a_long_row_has_the_same_bits_alone_and_in_a_batch(rng, format, tokens):
    cache = filled_cache(rng, [8500, 300, *[30] * 14], 8600, 1, 64, format)
    inputs = new_tokens(rng, cache, tokens, 4, BF16)
    together = np.asarray(attend(*inputs, cache)[0])
    for row in range(3):
        alone, _ = attend(*jax.tree.map(lambda x, row=row: x[row : row + 1], (*inputs, cache)))
        assert np.asarray(alone).tobytes() == together[row].tobytes()


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", FORMATS)
def test_steps_in_a_loop(rng, format):
    """Each launch follows the last at once, and the context grows past the point of splitting."""
    cache = filled_cache(rng, [250, 0, 505], 520, 2, 128, format)
    inputs = new_tokens(rng, cache, 12, 4, BF16)
    steps = [x.transpose(1, 0, 2, 3)[:, :, None] for x in inputs]
    after, results = jax.lax.scan(lambda cache, new: attend(*new, cache)[::-1], cache, steps)
    check_results(np.asarray(results)[:, :, 0].transpose(1, 0, 2, 3), after, inputs, cache)
