"""`quantize`: its error, its size, and what it refuses."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from oracle import (
    BF16,
    E2M1_LEVELS,
    E4M3,
    F16,
    F32,
    FEW_SCHEMES,
    LARGEST_CODES,
    NF4_LEVELS,
    Scheme,
    abstract_qarray,
    assert_product,
    float64,
    normal,
    weights_of,
)

K, N = 300, 50
SOME_SCHEMES = [*FEW_SCHEMES, Scheme("fp8", -1), Scheme("ternary", 128)]
SOME_SCHEMES += [Scheme("lut4", 32), Scheme("mxfp4", 32), Scheme("nvfp4", 16)]
SCHEMES = [
    *SOME_SCHEMES,
    *(Scheme("int4", 16), Scheme("int4", 64, False), Scheme("int8", 128), Scheme("fp8", 32)),
    *(Scheme("int2", 128), Scheme("int2", 16, False), Scheme("ternary", 16), Scheme("ternary", -1)),
    *(Scheme("int3", 128), Scheme("int3", 32, False), Scheme("int5", 128), Scheme("nf4", 64)),
    *(Scheme("int6", 16), Scheme("int6", -1, False), Scheme("lut4", -1), Scheme("nvfp4", 128)),
]
LEVELS = {"nf4": NF4_LEVELS, "lut4": NF4_LEVELS, "mxfp4": E2M1_LEVELS, "nvfp4": E2M1_LEVELS}


@functools.partial(jax.jit, static_argnums=1)
def quantize(w, scheme):
    return jaxq.quantize(w, scheme.format, group_size=scheme.group_size, symmetric=scheme.symmetric)


def split_groups(w, scheme):
    size = len(w) if scheme.group_size == -1 else scheme.group_size
    return np.split(float64(w), range(size, len(w), size))


def max_abs_error(w, scheme):
    """The squared error of each channel, when each group's largest weight sets its scale."""
    format = scheme.format
    tops = LARGEST_CODES | {"int2": 1, "ternary": 1, "int3": 3, "int5": 15, "int6": 31}
    top = LEVELS[format].max() if format in LEVELS else tops[format]
    total = 0
    for group in split_groups(w, scheme):
        peak = np.abs(group).max(axis=0)
        scale = np.where(peak == 0, 1, peak / top)
        if format == "mxfp4":  # As the Open Compute Project's specification has it.
            scale = 2 ** (np.floor(np.log2(scale * top)) - 2)
        elif format == "nvfp4":
            mantissa, exponent = np.frexp(scale)
            scale = np.ldexp(np.round(mantissa * 16) / 16, exponent)
        steps = group / scale
        if format in LEVELS:
            codes = LEVELS[format][np.abs(steps[..., None] - LEVELS[format]).argmin(axis=-1)]
        else:
            codes = steps.astype(E4M3) if format == "fp8" else np.round(steps)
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
        # Where the search starts from that grid, it holds for each channel, to a scale's 11 bits.
        if scheme.symmetric and scheme.format not in ("lut4", "mxfp4"):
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
    "scheme",
    [Scheme("int5", -1, False), *map(Scheme, ["fp8", "ternary", "lut4", "mxfp4", "nvfp4"])],
    ids=str,
)
def test_x64_and_strict_dtype_promotion(rng, scheme):
    w = rng.standard_normal((70, 20))
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        assert_beats_max_abs(w, quantize(w, scheme), scheme)


@pytest.mark.parametrize(
    ("format", "group_size", "least", "most"),
    [
        *(("int8", -1, 8, 8.02), ("fp8", -1, 8, 8.02), ("int6", 128, 6.125, 6.2)),
        *(("int5", 128, 5.125, 5.2), ("int4", 128, 4.125, 4.2), ("int3", 128, 3.125, 3.2)),
        *(("int2", 128, 2.125, 2.2), ("ternary", 128, 1.75, 1.81), ("nf4", 64, 4.25, 4.3)),
        *(("lut4", 32, 4.5, 4.6), ("mxfp4", 32, 4.25, 4.3), ("nvfp4", 16, 4.5, 4.6)),
    ],
)
def test_default_groups_and_bits_per_weight(format, group_size, least, most):
    for shape in [(4096, 4096), (2880, 73448)]:
        qw = abstract_qarray(shape, format)
        assert qw.group_size == group_size
        assert least <= qw.bits_per_weight < most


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
        (np.ones((4, 4), F32), {"format": "nf4", "symmetric": False}, ValueError, "be True"),
        (np.ones((4, 4), F32), {"format": "mxfp4", "group_size": -1}, ValueError, "64 or 128"),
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
