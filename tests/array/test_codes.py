"""`from_codes`, `to_codes` and `dequantize`, and the layout between them."""

import jax
import numpy as np
import pytest

import jaxq
from jaxq._src.array.codes import dequantize_channels
from oracle import (
    BF16,
    CODE_BITS,
    E4M3,
    F32,
    FEW_SCHEMES,
    LOW_BIT_SCHEMES,
    SCHEMES,
    SUB1,
    TILE_K,
    Scheme,
    abstract_qarray,
    assert_same_bits,
    float64,
    random_weights,
)

FLOAT32_ROUNDINGS = 2**-22  # Of the subtraction and of the product.


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_round_trip_and_dequantize(rng, scheme):
    weights = random_weights(rng, (2, 333, 41), scheme)

    @jax.jit
    def round_trip(codes, scales, zeros, levels):
        qw = jaxq.from_codes(
            codes, scales, scheme.format, zeros, levels=levels, group_size=scheme.group_size
        )
        return qw, jaxq.to_codes(qw), jaxq.dequantize(qw)

    arrays = weights.codes, weights.scales, weights.zeros, weights.levels
    qw, (codes, scales, zeros), dense = jax.device_get(round_trip(*arrays))
    jax.tree.map(assert_same_bits, qw, weights.qw)
    assert_same_bits(codes, weights.codes)
    np.testing.assert_array_equal(scales, weights.scales, strict=True)
    np.testing.assert_array_equal(zeros, weights.zeros, strict=True)
    assert dense.dtype == F32
    np.testing.assert_allclose(dense, weights.dense, rtol=FLOAT32_ROUNDINGS)


@pytest.mark.parametrize("format", CODE_BITS)
def test_words_follow_the_documented_layout(rng, format):
    """Decodes in plain Python, by the comment in cc/formats/bitfields.h."""
    weights, bits = random_weights(rng, (150, 60), Scheme(format)), CODE_BITS[format]
    pairs = 16 // bits
    tile_k = TILE_K[format]
    words = np.asarray(weights.qw.codes).reshape(-(-150 // tile_k), 4, -1, 8, 4, 2, 2)
    decoded = np.full((len(words) * tile_k, 64), 999)
    for (k_tile, n_tile, vector, g, t, c, r), word in np.ndenumerate(words):
        for pair, half in np.ndindex(pairs, 2):
            field = int(word) >> (16 * half + 8 * (pair % 2) + bits * (pair // 2)) & (2**bits - 1)
            k = tile_k * k_tile + (2 * vector + c) * 8 * pairs + 8 * pair + 2 * t + half
            decoded[k, 16 * n_tile + 2 * g + r] = field - (field >> (bits - 1) << bits)
    padded = np.pad(weights.codes.view(np.int8), [(0, -150 % tile_k), (0, 4)])
    np.testing.assert_array_equal(decoded, padded)


def test_ternary_bytes_follow_the_documented_layout(rng):
    """Decodes in plain Python, by the comment in cc/formats/ternary.h."""
    weights = random_weights(rng, (150, 20), Scheme("ternary"))
    tiles, decoded = np.asarray(weights.qw.codes).view(np.uint8), np.full((256, 32), 999)
    for k_tile, n_tile, g, t, word, half, pair in np.ndindex(2, 2, 8, 4, 16, 2, 2):
        tile, lane, byte = tiles[k_tile, n_tile], 4 * g + t, 2 * half + pair
        if word == 15:
            digit = int(tile[384 + lane]) >> 2 * byte & 3
        else:
            fraction = int(tile[word // 5 * 128 + 4 * lane + byte])
            digit = 3 * (fraction * 3 ** (word % 5) % 256) // 256
        k = 128 * k_tile + word // 2 * 16 + 8 * pair + 2 * t + half
        decoded[k, 16 * n_tile + 2 * g + word % 2] = digit - 1
    np.testing.assert_array_equal(decoded, np.pad(weights.codes, [(0, 106), (0, 12)]))


@pytest.mark.parametrize("dtype", [E4M3, BF16, F32], ids=str)
def test_every_fp8_code_survives(dtype):
    codes = np.delete(np.arange(256, dtype=np.uint8), [127, 255]).view(E4M3).reshape(127, 2)
    qw = jaxq.from_codes(codes.astype(dtype), np.ones(2, F32), "fp8")
    assert_same_bits(jaxq.to_codes(qw)[0], codes)
    np.testing.assert_array_equal(jaxq.dequantize(qw), codes.astype(F32))


def test_traced_nan_codes_spoil_their_channel():
    codes = np.ones((64, 3), E4M3)
    codes[40, 1] = np.nan
    multiply = jax.jit(lambda c: np.ones(64, F32) @ jaxq.from_codes(c, np.ones((2, 3), F32), "fp8"))
    np.testing.assert_array_equal(multiply(codes), [64, np.nan, 64])


@pytest.mark.parametrize(
    "scheme",
    [Scheme("int3", 32, False), *map(Scheme, ["fp8", "ternary", "lut4", "nvfp4"]), SUB1],
    ids=str,
)
def test_x64_and_strict_dtype_promotion(rng, scheme):
    weights = random_weights(rng, (70, 20), scheme)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        qw = jaxq.from_codes(weights.codes, weights.scales, scheme.format, weights.zeros)
        for dense in (jaxq.dequantize(qw), jax.jit(dequantize_channels)(qw, np.arange(20)).T):
            np.testing.assert_allclose(dense, weights.dense, rtol=FLOAT32_ROUNDINGS)


def test_float16_scales_are_kept_exactly(rng):
    every_finite = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    scales = rng.permutation(every_finite).reshape(16, -1)
    qw = jaxq.from_codes(np.ones((512, scales.shape[1]), np.int8), scales, "int4")
    np.testing.assert_array_equal(jaxq.to_codes(qw)[1], scales.astype(F32))


def test_per_channel_scales_may_be_a_vector(rng):
    codes = rng.integers(-128, 128, (70, 20))
    scales, zeros = rng.uniform(1, 2, 20).astype(F32), rng.integers(-9, 9, 20)
    dense = jaxq.dequantize(jaxq.from_codes(codes, scales, "int8", zeros))
    np.testing.assert_allclose(dense, (codes - zeros) * float64(scales), rtol=FLOAT32_ROUNDINGS)


def test_dequantize_to_bfloat16(rng):
    weights = random_weights(rng, (70, 20))
    dense = jaxq.dequantize(weights.qw, BF16)
    assert dense.dtype == BF16
    np.testing.assert_allclose(float64(dense), weights.dense, rtol=2**-8)


@pytest.mark.parametrize(
    "scheme",
    [*FEW_SCHEMES[1:3], *LOW_BIT_SCHEMES, *map(Scheme, ["fp8", "int3", "int6", "lut4", "mxfp4"])],
    ids=str,
)
def test_dequantize_channels_clamps_its_indices(rng, scheme):
    weights, channels = random_weights(rng, (150, 41), scheme), np.array([[0, 17, 40], [41, -5, 8]])
    rows = jax.jit(dequantize_channels)(weights.qw, channels)
    np.testing.assert_allclose(rows, weights.dense.T[channels.clip(0, 40)], rtol=FLOAT32_ROUNDINGS)


@pytest.mark.parametrize("scheme", [Scheme(symmetric=False), Scheme("lut4"), SUB1], ids=str)
def test_an_empty_stack(rng, scheme):
    qw = random_weights(rng, (2, 70, 20), scheme).qw[:0]
    assert jaxq.dequantize(qw, BF16).shape == jaxq.to_codes(qw)[0].shape == (0, 70, 20)


def test_a_group_size_in_doubt_is_not_guessed_silently(rng):
    weights = random_weights(rng, (192, 16), Scheme("int4", 128))
    arguments = weights.codes, weights.scales, "int4"
    with pytest.warns(UserWarning, match=r"equal groups of 96.* Pass group_size=128"):
        jaxq.from_codes(*arguments)
    with pytest.raises(ValueError, match=r"group_size must be 16, .* got 96"):
        jaxq.from_codes(*arguments, group_size=96)
    with pytest.raises(ValueError, match=r"need \(3, 16\) for group_size=64"):
        jaxq.from_codes(*arguments, group_size=64)
    jax.tree.map(assert_same_bits, jaxq.from_codes(*arguments, group_size=128), weights.qw)
    with pytest.warns(UserWarning, match="assuming groups of 128"):
        jax.eval_shape(lambda c: jaxq.from_codes(c, weights.scales, "int4"), weights.codes[:150])


def test_fp8_takes_a_scale_for_each_block(rng):
    codes = random_weights(rng, (200, 150), Scheme("fp8")).codes
    scales = rng.uniform(1e-4, 1e-3, (2, 2)).astype(F32)
    qw = jaxq.from_codes(codes, scales, "fp8")
    assert qw.group_size == 128
    expected = float64(codes) * np.kron(scales, np.ones((128, 128)))[:200, :150]
    np.testing.assert_allclose(jaxq.dequantize(qw), expected, rtol=2**-11)


def test_mxfp8_is_exact(rng):
    codes = random_weights(rng, (64, 16), Scheme("fp8")).codes
    exponents = rng.integers(-12, 12, (2, 16)) + 10 * np.arange(-8, 8)
    scales = (exponents + 127).astype(np.uint8).view(jax.numpy.float8_e8m0fnu)
    dense = jaxq.dequantize(jaxq.from_codes(codes, scales, "fp8"))
    np.testing.assert_array_equal(dense, float64(codes) * 2.0 ** exponents.repeat(32, axis=0))


def test_dequantize_to_an_integer_type():
    with pytest.raises(TypeError, match="dtype must be a floating-point type"):
        jaxq.dequantize(abstract_qarray((64, 16)), np.int8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"codes": np.full((64, 4), 8)}, ValueError, r"codes must be signed values in \[-8, 7\]"),
        ({"codes": np.full((64, 4), -9)}, ValueError, "codes must be signed"),
        ({"codes": np.full((64, 4), 2**32)}, ValueError, "codes holds integers that do not fit"),
        ({"codes": np.full((64, 4), 255, np.uint8), "format": "int8"}, ValueError, "codes must"),
        ({"codes": np.ones((64, 4), F32)}, TypeError, "codes must have an integer dtype"),
        ({"codes": np.ones(64, np.int8)}, ValueError, "codes must have shape"),
        ({"scales": np.ones((3, 4), F32)}, ValueError, r"scales has shape \(3, 4\)"),
        ({"scales": np.ones((4, 2), F32)}, ValueError, r"scales has shape \(4, 2\)"),
        ({"scales": np.ones((2, 4), np.int32)}, TypeError, "scales must"),
        ({"scales": np.ones((2, 4), np.uint8)}, TypeError, r"scales\.view\(jnp\.float8_e8m0fnu"),
        ({"scales": np.full((2, 4), np.nan, F32)}, ValueError, "scales holds NaN or Inf"),
        ({"zeros": np.ones((1, 4), F32)}, ValueError, "zeros must have scales' shape"),
        ({"zeros": np.full((2, 4), 1e6, F32)}, ValueError, "zeros must fit float16"),
        ({"format": "fp8"}, TypeError, "codes must have a floating-point dtype for fp8"),
        ({"format": "fp8", "codes": np.full((64, 4), np.nan, E4M3)}, ValueError, "without NaN"),
        ({"format": "fp8", "codes": np.full((64, 4), 17, F32)}, ValueError, "float8_e4m3fn values"),
        (
            {"format": "fp8", "codes": np.full((64, 4), 480, F32)},
            ValueError,
            "float8_e4m3fn values",
        ),
        (
            {"format": "fp8", "codes": np.ones((64, 4), E4M3), "zeros": np.ones((2, 4), F32)},
            ValueError,
            "zeros must be None for fp8",
        ),
        ({"format": "int2", "codes": np.full((64, 4), 2)}, ValueError, r"values in \[-2, 1\]"),
        ({"format": "ternary", "codes": np.full((64, 4), -2)}, ValueError, r"in \[-1, 1\]"),
        ({"format": "ternary", "zeros": np.ones((2, 4), F32)}, ValueError, "None for ternary"),
        ({"format": "sub1", "codes": np.full((64, 4), 2)}, ValueError, r"values in \[-1, 1\]"),
        ({"format": "sub1", "zeros": np.ones((2, 4), F32)}, ValueError, "None for sub1"),
        ({"format": "sub1", "scales": np.ones((3, 4), F32)}, ValueError, r"\(4,\), or \(2, 4\)"),
        ({"format": "uint4"}, ValueError, "format must be one of"),
    ],
)
def test_from_codes_refuses(change, error, message):
    good = {"codes": np.ones((64, 4), np.int8), "scales": np.ones((2, 4), F32), "format": "int4"}
    with pytest.raises(error, match=message):
        jaxq.from_codes(**good | change)
