"""`quantize`: its error, its size, and what it refuses."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from oracle import (
    BF16,
    E4M3,
    F16,
    F32,
    FEW_SCHEMES,
    LARGEST_CODES,
    SCHEMES,
    Scheme,
    abstract_qarray,
    assert_product,
    float64,
    normal,
    weights_of,
)

K, N = 300, 50
SOME_SCHEMES = [*FEW_SCHEMES, Scheme("fp8", -1), Scheme("ternary", 128)]


@functools.partial(jax.jit, static_argnums=1)
def quantize(w, scheme):
    return jaxq.quantize(w, scheme.format, group_size=scheme.group_size, symmetric=scheme.symmetric)


def split_groups(w, scheme):
    size = len(w) if scheme.group_size == -1 else scheme.group_size
    return np.split(float64(w), range(size, len(w), size))


def max_abs_error(w, scheme):
    """The squared error of each channel, when each group's largest weight sets its scale."""
    top = (LARGEST_CODES | {"int2": 1, "ternary": 1})[scheme.format]
    total = 0
    for group in split_groups(w, scheme):
        peak = np.abs(group).max(axis=0)
        scale = np.where(peak == 0, 1, peak / top)
        codes = (group / scale).astype(E4M3) if scheme.format == "fp8" else np.round(group / scale)
        total += np.square(float64(codes) * scale - group).sum(axis=0)
    return total


def squared_error(w, qw):
    return np.square(weights_of(qw).dense - float64(w)).sum(axis=0)


def assert_beats_max_abs(w, qw, scheme):
    assert squared_error(w, qw).sum() < max_abs_error(w, scheme).sum()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_search_is_never_worse_than_max_abs(rng, scheme):
    samples = [
        rng.standard_normal((K, N)),
        rng.standard_t(3, (K, N)),
        rng.uniform(-1, 1, (K, N)),
        rng.uniform(1, 2, (K, N)),
    ]
    for w in np.float32(samples):
        qw = quantize(w, scheme)
        assert (qw.shape, qw.format, qw.group_size) == ((K, N), scheme.format, scheme.group_size)
        assert_beats_max_abs(w, qw, scheme)
        if scheme.symmetric:  # Then it holds for each channel, but for storing scales in 11 bits.
            limit = np.sqrt(max_abs_error(w, scheme)) + 2**-11 * np.linalg.norm(w, axis=0)
            assert (np.sqrt(squared_error(w, qw)) <= limit).all()


@pytest.mark.parametrize("scheme", SOME_SCHEMES, ids=str)
def test_weights_of_any_magnitude(rng, scheme):
    for magnitude in [1e-25, 1e-8, 1e6, 1e30]:
        w = normal(rng, (K, N)) * np.float32(magnitude)
        assert_beats_max_abs(w, quantize(w, scheme), scheme)


@pytest.mark.parametrize("scheme", SOME_SCHEMES, ids=str)
def test_channels_of_different_magnitudes(rng, scheme):
    magnitudes = np.logspace(-8, 6, N)
    w = (normal(rng, (K, N)) * magnitudes).astype(F32)
    error = squared_error(w, quantize(w, scheme))
    assert (error / magnitudes**2).sum() < (max_abs_error(w, scheme) / magnitudes**2).sum()


@pytest.mark.parametrize("scheme", SOME_SCHEMES, ids=str)
def test_zero_groups_channels_and_matrices(rng, scheme):
    w = normal(rng, (K, N))
    w[:, 7] = 0
    if scheme.group_size != -1:
        w[128:256, :20] = 0
    qw = quantize(w, scheme)
    assert not weights_of(qw).dense[w == 0].any()
    assert_beats_max_abs(w, qw, scheme)
    assert not weights_of(quantize(np.zeros_like(w), scheme)).dense.any()


@pytest.mark.parametrize(("shape", "dtype"), [((1, 1), F32), ((100, 1), BF16), ((33, 17), F16)])
def test_small_matrices_can_be_multiplied(rng, shape, dtype):
    w, x = normal(rng, shape, dtype), normal(rng, (3, shape[0]))
    qw = jaxq.quantize(w, "int4")
    dense = weights_of(qw).dense
    assert np.abs(dense - float64(w)).max() <= np.abs(float64(w)).max() / 7
    assert_product(x @ qw, x, dense)


def test_stacks_and_vmap(rng):
    scheme, w = Scheme(symmetric=False), normal(rng, (2, 3, 70, 20))
    for qw in (quantize(w, scheme), jax.jit(jax.vmap(lambda w: quantize(w, scheme)))(w)):
        assert qw.shape == w.shape
        errors = np.square(weights_of(qw).dense - w).sum(axis=(-2, -1))
        for index in np.ndindex(2, 3):
            assert errors[index] < max_abs_error(w[index], scheme).sum()


@pytest.mark.parametrize(
    "scheme", [Scheme(), Scheme("int8", -1, False), Scheme("fp8"), Scheme("ternary")], ids=str
)
def test_x64_and_strict_dtype_promotion(rng, scheme):
    w = rng.standard_normal((70, 20))
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        assert_beats_max_abs(w, quantize(w, scheme), scheme)


def test_default_groups():
    assert abstract_qarray((K, N), "int4").group_size == 128
    assert abstract_qarray((K, N), "int8").group_size == -1
    assert abstract_qarray((K, N), "fp8").group_size == -1
    assert abstract_qarray((K, N), "int2").group_size == 128
    assert abstract_qarray((K, N), "ternary").group_size == 128


@pytest.mark.parametrize("shape", [(4096, 4096), (14336, 4096), (2880, 73448), (8, 10944, 2048)])
def test_bits_per_weight(shape):
    assert 4.125 <= abstract_qarray(shape, "int4").bits_per_weight <= 4.2
    assert 8 <= abstract_qarray(shape, "int8").bits_per_weight <= 8.02
    assert 2.125 <= abstract_qarray(shape, "int2").bits_per_weight <= 2.2
    assert 1.75 <= abstract_qarray(shape, "ternary").bits_per_weight <= 1.81


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_weights_are_refused(value):
    w = np.ones((40, 8), F32)
    w[39, 7] = value
    with pytest.raises(ValueError, match="w holds NaN or Inf"):
        jaxq.quantize(w, "int4")
    with pytest.raises(ValueError, match="w holds NaN or Inf"):
        jax.jit(lambda: jaxq.quantize(w, "int4"))()


@pytest.mark.parametrize("scheme", SOME_SCHEMES, ids=str)
def test_traced_non_finite_weights_spoil_their_channel(rng, scheme):
    w = normal(rng, (K, N))
    w[200, 3], w[0, 9] = np.nan, np.inf
    y = np.asarray(normal(rng, (2, K)) @ quantize(w, scheme))
    assert np.isnan(y[:, [3, 9]]).all()
    assert np.isfinite(np.delete(y, [3, 9], axis=1)).all()


@pytest.mark.parametrize(
    ("w", "options", "error", "message"),
    [
        (np.ones((4, 4), F32), {"format": "int7"}, ValueError, "format must be one of .*'int7'"),
        (np.ones((4, 4), F32), {"format": np.int8}, ValueError, "format must be one of"),
        (np.ones((4, 4), F32), {"group_size": 48}, ValueError, "group_size must .* 48"),
        (np.ones((4, 4), F32), {"group_size": 0}, ValueError, "group_size must"),
        (np.ones((4, 4), F32), {"format": "fp8", "symmetric": False}, ValueError, "must be True"),
        (np.ones((4, 4), F32), {"format": "ternary", "symmetric": False}, ValueError, "be True"),
        (np.ones((4, 4), F32), {"format": "sub1", "symmetric": False}, ValueError, "be True"),
        (np.ones((4, 4), F32), {"format": "sub1", "group_size": 32}, ValueError, "-1 for sub1"),
        (np.full((4, 4), np.nan, F32), {"format": "sub1"}, ValueError, "w holds NaN or Inf"),
        (np.ones(4, F32), {}, ValueError, "w must have shape"),
        (np.ones((0, 4), F32), {}, ValueError, "w must .* not be empty"),
        (np.ones((4, 4), np.int32), {}, TypeError, "w must have a floating-point dtype"),
        ("text", {}, TypeError, "w must be an array"),
    ],
)
def test_bad_arguments(w, options, error, message):
    with pytest.raises(error, match=message):
        jaxq.quantize(w, **{"format": "int4", **options})
