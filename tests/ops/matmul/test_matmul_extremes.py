"""`matmul` on zeros, tiny and huge values, and NaN."""

import dataclasses
import itertools

import numpy as np
import pytest

from oracle import (
    BF16,
    DTYPES,
    F16,
    F32,
    FEW_SCHEMES,
    MANY_TOKENS,
    Call,
    assert_same_bits,
    check_calls,
    float64,
    normal,
    random_weights,
    run_calls,
)

TOKENS = [4, 16, MANY_TOKENS]

pytestmark = pytest.mark.parametrize("scheme", FEW_SCHEMES, ids=str)


def test_zero_tokens_groups_channels_and_matrices(rng, scheme):
    weights = random_weights(rng, (300, 70), scheme)
    weights.scales[:, 5] = 0
    weights.scales[0, 20:40] = 0
    nothing = dataclasses.replace(weights, scales=np.zeros_like(weights.scales))
    calls = [
        Call(normal(rng, (m, 300), dtype), matrix)
        for matrix, dtype, m in itertools.product([weights, nothing], DTYPES, [4, MANY_TOKENS])
    ]
    for call in calls:
        call.x[2] = 0
    for y in check_calls(calls):
        assert not y[2].any()
        assert not y[:, 5].any()


@pytest.mark.parametrize(("magnitude", "x_magnitude"), [(1e-8, 1e4), (1e6, 1e-3)])
def test_tiny_and_huge_weights(rng, scheme, magnitude, x_magnitude):
    # float16 holds x and the results, but not the weights.
    weights = random_weights(rng, (200, 70), scheme, magnitude)
    calls = [
        Call((rng.uniform(-1, 1, (m, 200)) * x_magnitude).astype(dtype), weights)
        for m, dtype in itertools.product(TOKENS, DTYPES)
    ]
    check_calls(calls + [call._replace(kernel="dequantize") for call in calls[-len(DTYPES) :]])


def test_tiny_and_huge_activations(rng, scheme):
    weights = random_weights(rng, (200, 70), scheme)
    cases = itertools.product([1e-20, 1e20], [BF16, F32], [4, 16])
    check_calls([Call((normal(rng, (m, 200)) * size).astype(t), weights) for size, t, m in cases])


@pytest.mark.parametrize(("magnitude", "x_magnitude"), [(1e-6, 1e32), (1e33, 1e-6)])
def test_nothing_overflows_on_the_way_to_a_result_in_range(rng, scheme, magnitude, x_magnitude):
    weights = random_weights(rng, (200, 70), scheme, magnitude)
    calls = [
        Call((normal(rng, (m, 200)) * x_magnitude).astype(dtype), weights)
        for m, dtype in itertools.product(TOKENS, [BF16, F32])
    ]
    calls += [call._replace(activations="int8") for call in calls[1::2]]
    check_calls(calls + [calls[index]._replace(kernel="dequantize") for index in (0, 1, -3)])


def test_activations_of_one_sign(rng, scheme):
    # Their large sum exposes a kernel that loses precision to an offset in the codes.
    weights = random_weights(rng, (4096, 70), scheme)
    sizes = itertools.product(DTYPES, [4, 16])
    check_calls([Call(rng.uniform(5, 6, (m, 4096)).astype(dtype), weights) for dtype, m in sizes])


def test_float16_partial_sums_may_pass_its_range(rng, scheme):
    weights = random_weights(rng, (1024, 70), scheme)
    limit = int(weights.codes.max())
    weights.scales[:] = 0.5 / (limit + 1)
    if weights.zeros is not None:
        weights.zeros[:] = 0
    # The second half of K nearly cancels the first.
    weights.codes[:512] = rng.integers(limit // 2, limit, (512, 70))
    weights.codes[512:] = -weights.codes[:512]
    weights.codes[-8:] = 0
    calls = [Call(np.full((m, 1024), 3000, F16), weights) for m in TOKENS]
    assert 3000 * weights.dense[:512].sum(axis=0).min() > 65504
    check_calls(calls)


@pytest.mark.parametrize("k", [77, 104])
def test_nan_or_inf_spoils_only_its_token(rng, scheme, k):
    weights = random_weights(rng, (k, 40), scheme)
    sizes = list(itertools.product(DTYPES, TOKENS))
    clean = [Call(normal(rng, (m, k), dtype), weights) for dtype, m in sizes]
    spoiled = [call._replace(x=call.x.copy()) for call in clean]
    for call in spoiled:
        call.x[1], call.x[3, 0] = np.nan, np.inf  # Just past the ends of tokens 0 and 2.

    results = run_calls(clean + spoiled)
    for before, after in zip(results[: len(sizes)], results[len(sizes) :], strict=True):
        assert np.isfinite(float64(before)).all()
        assert not np.isfinite(float64(after[[1, 3]])).any()
        assert_same_bits(np.delete(after, [1, 3], 0), np.delete(before, [1, 3], 0))
