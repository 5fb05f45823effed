"""nf4, lut4, mxfp4 and nvfp4, whose fields index a table of levels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from oracle import (
    E2M1_LEVELS,
    E4M3,
    F32,
    FP4_FORMATS,
    TABLE_FORMATS,
    Scheme,
    assert_same_bits,
    float64,
    normal,
    random_weights,
    weights_of,
)

SHAPE, GROUPS = (2, 128, 24), (2, 4, 24)


def dense(qw):
    return weights_of(qw).dense


def per_input(scales):
    return float64(scales).repeat(32, axis=-2)


@pytest.mark.parametrize("format", TABLE_FORMATS + FP4_FORMATS)
def test_codes_may_be_indices_or_levels(rng, format):
    weights = random_weights(rng, SHAPE, Scheme(format))
    indexed = jaxq.from_codes(weights.fields, weights.scales, format, levels=weights.levels)
    jax.tree.map(assert_same_bits, indexed, weights.qw)
    codes, scales, zeros = jaxq.to_codes(indexed)
    np.testing.assert_array_equal(
        dense(jaxq.from_codes(codes, scales, format, zeros)), weights.dense
    )


@pytest.mark.parametrize("size", [1e-12, 0.01, 127, 1e9])
def test_a_table_of_any_size_and_with_repeated_levels(rng, size):
    levels = (rng.choice(rng.uniform(-1, 1, 9), 16) * size).astype(F32)
    indices, scales = rng.integers(16, size=SHAPE, dtype=np.uint8), normal(rng, GROUPS, np.float16)
    for codes, table in [(indices, levels), (levels[indices], None)]:
        qw = jaxq.from_codes(codes, scales.astype(F32), "lut4", levels=table)
        np.testing.assert_array_equal(dense(qw), levels[indices] * per_input(scales))
        assert 0.5 <= np.abs(qw.levels).max() <= 128  # What the kernels' 16-bit floats can take.


def test_mxfp4_scales_of_any_size_and_sign(rng):
    codes = rng.choice(E2M1_LEVELS, SHAPE)
    exponents = rng.integers(-30, 30, GROUPS) + 7 * np.arange(-12, 12)
    scales = (rng.choice([-1, 0, 1], GROUPS) * 2.0**exponents).astype(F32)
    qw = jaxq.from_codes(codes.astype(jnp.float4_e2m1fn), scales, "mxfp4")
    np.testing.assert_array_equal(dense(qw), codes * per_input(scales))


@pytest.mark.parametrize("shape", [(), (2,), (2, 24)], ids=str)
def test_nvfp4_keeps_its_tensor_scale_through_plain_floats(rng, shape):
    codes, factors = rng.choice(E2M1_LEVELS, SHAPE), rng.uniform(1e-5, 1e-3, shape).astype(F32)
    scales = rng.integers(127, size=GROUPS, dtype=np.uint8).view(E4M3)
    qw = jaxq.from_codes(codes, scales, "nvfp4", tensor_scale=factors)
    expected = codes * per_input(scales) * factors.reshape(shape + (1,) * (2 - len(shape)))[:, None]
    np.testing.assert_allclose(dense(qw), expected, rtol=2**-23)
    again = jaxq.from_codes(*jaxq.to_codes(qw)[:2], "nvfp4")
    np.testing.assert_allclose(dense(again), dense(qw), rtol=2**-22)


def test_a_fitted_table_follows_each_matrix(rng):
    shape = 256, 128
    w = np.float32([normal(rng, shape), rng.uniform(-1, 1, shape), rng.choice([-3, 1, 2], shape)])

    def errors(format):
        return np.square(dense(jaxq.quantize(w, format, group_size=32)) - w).mean(axis=(1, 2))

    fitted = errors("lut4")
    assert (fitted[:2] < errors("nf4")[:2]).all()
    assert fitted[0] < 0.9 * errors("int4")[0]
    assert fitted[2] < 1e-5


def test_mxfp4_finds_the_best_power_of_two_for_weights_on_its_grid(rng):
    weights = random_weights(rng, SHAPE, Scheme("mxfp4"))
    qw = jaxq.quantize(weights.dense.astype(F32), "mxfp4")
    np.testing.assert_array_equal(dense(qw), weights.dense)


ONES, RAMP = np.ones((2, 4), F32), np.arange(16, dtype=F32)


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("nf4", {"codes": np.full((64, 4), 16)}, r"in \[0, 15\]"),
        ("mxfp4", {"codes": np.full((64, 4), -1)}, r"in \[0, 15\]"),
        ("nf4", {"codes": np.full((64, 4), 0.5, F32)}, "exactly the 16 levels"),
        ("nvfp4", {"codes": np.full((64, 4), 5, F32)}, "exactly the 16 levels"),
        ("lut4", {"codes": np.arange(256, dtype=F32).reshape(64, 4)}, "exactly the 16 levels"),
        ("lut4", {}, "pass it as levels="),
        ("lut4", {"levels": RAMP[:8]}, r"levels has shape \(8,\)"),
        ("lut4", {"levels": RAMP * np.nan}, "levels holds NaN"),
        ("nf4", {"levels": RAMP}, "levels must be None"),
        ("nf4", {"zeros": ONES}, "zeros must be None"),
        ("mxfp4", {"scales": 3 * ONES}, "powers of two"),
        ("mxfp4", {"codes": np.ones((256, 4), np.int8), "scales": ONES[0]}, "scales has shape"),
        ("mxfp4", {"tensor_scale": 2.0}, "tensor_scale must be None"),
        ("nvfp4", {"scales": ONES * np.float32([[1], [1.01]])}, "times one float"),
        ("nvfp4", {"scales": 1.01 * ONES, "tensor_scale": 2.0}, "beside a tensor_scale"),
        ("nvfp4", {"tensor_scale": np.ones(3, F32)}, r"tensor_scale has shape \(3,\)"),
        ("nvfp4", {"tensor_scale": np.inf}, "tensor_scale holds NaN or Inf"),
    ],
)
def test_from_codes_refuses(format, change, message):
    good = {"codes": np.ones((64, 4), np.int8), "scales": ONES, "format": format}
    with pytest.raises(ValueError, match=message):
        jaxq.from_codes(**good | change)
