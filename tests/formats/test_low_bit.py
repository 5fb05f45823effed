"""int2 and ternary: how they round, and awkward weights. The general tests cover the rest."""

import itertools

import jax
import numpy as np
import pytest

import jaxq
from oracle import (
    BF16,
    F16,
    F32,
    INT8,
    MANY_TOKENS,
    Call,
    Scheme,
    assert_same_bits,
    check_calls,
    float64,
    normal,
    random_weights,
    weights_of,
)

K, N = 301, 24


def ternary_codes(rng):
    """With a channel of each awkward kind, and an all-zero group in the others."""
    codes = rng.integers(-1, 2, (K, N), INT8)
    codes[128:256] = 0
    codes[:, 0], codes[:, 1], codes[:, 2], codes[:, 3] = 0, 1, -1, rng.choice([-1, 1], K)
    return codes


@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_ternary_weights_with_one_magnitude_a_channel_are_exact(rng, group_size):
    magnitudes = np.append(np.full(8, 0.1), np.logspace(-37, 38, N - 8)).astype(F32)
    codes = ternary_codes(rng)
    w = codes * magnitudes
    qw = jaxq.quantize(w, "ternary", group_size=group_size)
    np.testing.assert_array_equal(jaxq.dequantize(qw), w)
    unpacked, scales, _ = jaxq.to_codes(qw)
    np.testing.assert_array_equal(unpacked, codes)
    jax.tree.map(assert_same_bits, jaxq.from_codes(unpacked, scales, "ternary"), qw)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_ternary_groups_with_16_bit_scales_are_exact(rng, dtype):
    scales = (2 ** rng.uniform(-14, 14, (3, N))).astype(dtype).astype(F32)
    w = ternary_codes(rng) * scales.repeat(128, axis=0)[:K]
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.quantize(w, "ternary")), w)


def test_ternary_groups_with_other_scales_keep_their_codes_and_11_bits(rng):
    codes = ternary_codes(rng)
    w = codes * rng.uniform(0.01, 1, (3, N)).astype(F32).repeat(128, axis=0)[:K]
    stored = weights_of(jaxq.quantize(w, "ternary"))
    np.testing.assert_array_equal(stored.codes, codes)
    np.testing.assert_allclose(stored.dense, w, rtol=2**-11)


def test_a_shared_scale_keeps_its_signs_and_reaches_the_kernels(rng):
    weights = random_weights(rng, (K, N), Scheme("ternary", 128))
    weights.scales[:] = np.float32(0.1) * rng.choice([-1, 0, 1], weights.scales.shape)
    qw = jaxq.from_codes(weights.codes, weights.scales, "ternary")
    np.testing.assert_array_equal(jaxq.to_codes(qw)[1], weights.scales)
    calls = [Call(normal(rng, (m, K), t), weights) for m in (2, MANY_TOKENS) for t in (F16, F32)]
    results = jax.jit(lambda inputs, qw: [x @ qw for x in inputs])([c.x for c in calls], qw)
    for call, y in zip(calls, results, strict=True):
        assert call.mismatch(np.asarray(y)) is None


def test_ternary_has_the_least_error_of_all_codes_and_scales(rng):
    w = (rng.standard_t(2, (7, 200)) * (rng.random((7, 200)) < 0.9)).astype(F32)
    every = np.array([codes for codes in itertools.product([-1, 0, 1], repeat=7) if any(codes)])
    removed = np.square(every @ float64(w)) / np.abs(every).sum(axis=1, keepdims=True)
    energy = np.square(float64(w)).sum(axis=0)
    error = np.square(weights_of(jaxq.quantize(w, "ternary", group_size=-1)).dense - w).sum(axis=0)
    assert (np.abs(error - (energy - removed.max(axis=0))) <= 1e-6 * energy).all()


def test_no_threshold_beats_ternary_in_whole_groups(rng):
    w = rng.standard_t(4, (K, N)).astype(F32)
    errors = np.square(weights_of(jaxq.quantize(w, "ternary")).dense - w)
    for start, channel in itertools.product(range(0, K, 128), range(N)):
        sizes = np.abs(float64(w[start : start + 128, channel]))
        least = min(
            np.square(sizes - (sizes >= threshold) * sizes[sizes >= threshold].mean()).sum()
            for threshold in sizes
        )
        stored_in_11_bits = 2**-21 * np.square(sizes).sum()
        assert errors[start : start + 128, channel].sum() <= least + stored_in_11_bits


@pytest.mark.parametrize("symmetric", [True, False])
def test_int2_keeps_weights_that_are_on_its_grid(rng, symmetric):
    weights = random_weights(rng, (384, N), Scheme("int2", 128, symmetric))
    qw = jaxq.quantize(weights.dense.astype(F32), "int2", symmetric=symmetric)
    # A negative scale comes back positive, with a mirrored zero that float16 has to round.
    allowed = 0 if symmetric else 2**-11 * np.abs(weights.scales).max()
    np.testing.assert_allclose(weights_of(qw).dense, weights.dense, rtol=0, atol=allowed)


@pytest.mark.parametrize("symmetric", [True, False])
def test_int2_comes_near_the_best_grid_for_normal_weights(rng, symmetric):
    w = normal(rng, (384, N))
    error = weights_of(jaxq.quantize(w, "int2", symmetric=symmetric)).dense - w
    zero = 0 if symmetric else -0.5
    least = min(
        np.linalg.norm(((w / step + zero).round().clip(-2, 1) - zero) * step - w)
        for step in np.linspace(0.5, 2, 31)
    )
    assert np.linalg.norm(error) < 1.02 * least


@pytest.mark.parametrize("scheme", [Scheme("int2", 128), Scheme("ternary", 128)], ids=str)
def test_odd_sizes_and_uniform_channels(rng, scheme):
    calls = []
    for k in (1, 127, 129, 2881):
        weights = random_weights(rng, (k, 19), scheme)
        weights.codes[:, :4] = [0, 1, -1, weights.codes.min()]
        weights.codes[:, 4] = rng.choice([-1, 1], k)
        kinds = itertools.product([1, 16, 40], [None, "int8"])
        calls += [Call(normal(rng, (m, k), BF16), weights, None, F32, kind) for m, kind in kinds]
    for y in check_calls(calls):
        assert not y[:, 0].any()
