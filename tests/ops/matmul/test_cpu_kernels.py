"""The CPU's matmul kernels against float64 NumPy, on the instruction set of this process."""

import concurrent.futures
import dataclasses
import types

import jax
import numpy as np
import pytest

import oracle
from cpu_cases import (  # noqa: F401
    E4M3,
    HALVES,
    LARGEST_CODE,
    SCALE_DTYPES,
    Sub1Weights,
    Weights,
    active_isa,
    assert_product,
    dequantize,
    every_e4m3,
    matmul,
    on_cpu,
    pad,
    ragged_dot,
    random_inputs,
    random_symbols,
    random_weights,
    to_codes,
)
from jaxq._src.formats import dictionary
from jaxq._src.runtime import native


@pytest.mark.parametrize(
    ("format", "group_size", "with_zeros"),
    # Groups of 16 have kernels of their own, and so do zeros.
    [(format, 16, False) for format in oracle.FORMATS]
    + [(format, 16, True) for format in oracle.FORMATS if format not in oracle.WITHOUT_ZEROS]
    + [(format, size, False) for format in oracle.CODE_PRODUCT_FORMATS for size in (128, -1)]
    + [("int2", 32, True), ("int3", 32, True), ("int4", 32, True), ("int8", 32, True)]
    + [("int2", -1, True), ("int4", -1, True), ("int6", -1, True), ("int8", -1, True)]
    + [("int3", 128, False), ("int4", 64, False), ("int5", 64, False), ("fp8", 32, False)]
    + [("ternary", 32, False), ("ternary", 64, False), ("nf4", 64, False), ("lut4", -1, False)]
    + [("mxfp4", 32, False), ("nvfp4", 128, False), ("sub1", -1, False)],
)
def test_every_encoding(format, group_size, with_zeros):
    k, n = 512 + 65, 83  # Several times the kernels' depth, and ending inside a tile and a group.
    w = random_weights((2, k, n), format, group_size, with_zeros)
    for m in (1, 11, 29):
        x = random_inputs(2, m, k)
        assert_product(matmul(x, w), x, w)
    for activations in oracle.ACTIVATIONS.get(format, ()):
        assert_product(matmul(x, w, activations), x, w, activations)
    np.testing.assert_allclose(dequantize(w), w.matrix, rtol=2**-22)


@pytest.mark.parametrize(
    ("format", "scale_bytes"),
    [("mxfp4", np.arange(2, 127 + 9)), ("nvfp4", np.arange(127))],  # To 2^8 and to 448.
)
def test_every_e2m1_level_meets_every_scale_exactly(format, scale_bytes):
    scales = np.uint8(scale_bytes)[None].view(SCALE_DTYPES[format])
    codes = np.tile(oracle.E2M1_LEVELS[:, None], scales.size)
    w = Weights(format, codes, group_size=16, group_scales=scales)
    np.testing.assert_array_equal(dequantize(w), w.matrix)
    np.testing.assert_array_equal(matmul(np.eye(16, dtype=np.float32), w), w.matrix)


def test_a_tables_levels_keep_all_their_bits():
    w = random_weights((2, 16, 40), "lut4", -1)
    w = dataclasses.replace(w, channel_scales=1)
    np.testing.assert_array_equal(dequantize(w), w.matrix)
    identity = np.stack([np.eye(16, dtype=np.float32)] * 2)
    np.testing.assert_array_equal(matmul(identity, w), w.matrix)


@pytest.mark.parametrize("m", [1, 17])
def test_padding_adds_nothing_though_no_level_is_zero(m):
    levels = np.linspace(1, 2, 16, dtype=np.float32)
    w = Weights("lut4", np.full((3, 5), 2, np.float32), levels=levels)
    np.testing.assert_array_equal(matmul(np.ones((m, 3), np.float32), w), 6)


def test_every_fp8_weight_is_decoded_exactly():
    w = Weights("fp8", every_e4m3()[None])
    np.testing.assert_array_equal(dequantize(w), w.matrix)
    np.testing.assert_array_equal(matmul(np.ones((1, 1), np.float32), w), w.matrix)


def test_every_ternary_byte_is_decoded_in_every_place():
    w = Weights("ternary", np.zeros((128, 16 * 256), np.int8))
    byte = np.arange(256)[:, None]
    w.operands[0] = np.repeat(np.uint32(byte * 0x01010101), 104, axis=1)[None]
    k, channel = np.ogrid[:128, :16]
    word = k // 16 * 2 + channel % 2
    digits = (byte[..., None] * 3 ** (word % 5) % 256 * 3) >> 8
    fields = byte[..., None] >> (k % 2 * 4 + k // 8 % 2 * 2) & 3
    expected = np.hstack(np.where(word == 15, fields, digits)) - 1
    np.testing.assert_array_equal(dequantize(w), expected)
    np.testing.assert_array_equal(matmul(np.eye(128, dtype=np.int8), w, "int8"), expected)


@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize(("k", "n"), [(1, 1), (31, 17), (100, 1100), (131072, 16)])
def test_awkward_shapes(k, n, activations):
    w = random_weights((k, n), with_zeros=True)
    for m in (16, 17):
        x = random_inputs(m, k)
        assert_product(matmul(x, w, activations), x, w, activations)


@pytest.mark.parametrize("activations", ["float", "int8", "fp8"])
@pytest.mark.parametrize("group_size", [32, -1])
def test_several_blocks_of_tokens(group_size, activations):
    w = random_weights((300, 130), group_size=group_size)
    x = random_inputs(601, 300)
    assert_product(matmul(x, w, activations), x, w, activations)


@pytest.mark.parametrize(("m", "activations"), [(1, "float"), (17, "float"), (1, "int8")])
def test_a_long_sum_of_equal_terms_does_not_drift(m, activations):
    codes, scales = np.full((131072, 16), 7, np.int8), np.ones((4096, 16), np.float16)
    w = Weights("int4", codes, group_size=32, group_scales=scales)
    x = np.full((m, 131072), 0.1, np.float32)
    assert_product(matmul(x, w, activations), x, w, activations)


@pytest.mark.parametrize("m", [1, 17])
def test_an_outlier_that_meets_a_zero_weight_leaves_no_trace(m):
    codes = np.random.default_rng(0).integers(-8, 8, (64, 16), np.int8)
    codes[5] = 3
    w = Weights("int4", codes, zeros=np.full((1, 16), 3, np.float16))
    x = random_inputs(m, 64)
    x[:, 5] = 1e12
    assert_product(matmul(x, w), x, w)


@pytest.mark.parametrize("activations", LARGEST_CODE)
def test_every_activation_code_and_tie_rounds_as_in_numpy(activations):
    largest = LARGEST_CODE[activations]
    codes = np.unique(every_e4m3().astype(np.float32))
    if activations != "fp8":
        codes = np.arange(-largest, largest + 1, dtype=np.float32)
    ties = (codes[1:] + codes[:-1]) / 2
    near_ties = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    x = pad(np.concatenate([codes, ties, *near_ties]), 15).reshape(-1, 15)
    x = np.insert(x, 0, largest, axis=1)
    x = np.concatenate([x, x * np.float32(0.37)])  # Ties again, but only once rounded to float32.
    w = Weights("int8" if activations == "int16" else "int4", np.eye(16, dtype=np.int8))
    expected = np.float32(np.multiply(*to_codes(x, activations)))
    np.testing.assert_array_equal(matmul(x, w, activations), expected)


@pytest.mark.parametrize(("format", "activations"), oracle.PAIRS)
@pytest.mark.parametrize("group_size", [32, -1])
def test_awkward_activations(format, activations, group_size):
    w = random_weights((300, 21), format, group_size, with_zeros=format not in oracle.WITHOUT_ZEROS)
    x = random_inputs(8, 300)
    x[0] = 0
    x[1, 32:64] = 0
    x[2, 290] = 1e5
    x[3] *= 1e-25
    x[4] *= 1e25
    x[5:, 270] = np.nan, np.inf, -np.inf
    y = matmul(x, w, activations)
    np.testing.assert_array_equal(y[0], 0)
    assert_product(y[:5], x[:5], w, activations)
    assert not np.isfinite(y[5:]).any()


def with_magnitude(w, magnitude):
    """As `quantize` stores weights: group scales near their type's largest, whatever the size."""
    if w.group_scales is not None:
        factor = 2**14 if w.group_scales.dtype == np.float16 else 2**7
        scales = (w.group_scales.astype(np.float32) * factor).astype(w.group_scales.dtype)
        w = dataclasses.replace(w, group_scales=scales)
    return dataclasses.replace(w, channel_scales=w.channel_scales * magnitude / w.matrix.std())


@pytest.mark.parametrize(
    ("format", "group_size", "activations"),
    [("int4", 32, activations) for activations in ("float", "int8", "fp8")]
    + [("int8", -1, activations) for activations in ("float", "int8", "int16")]
    + [("fp8", -1, "fp8"), ("int6", 16, "float"), ("lut4", 32, "float"), ("nvfp4", 16, "float")],
)
@pytest.mark.parametrize("m", [4, 17])
def test_no_step_overflows_when_the_result_is_in_range(format, group_size, activations, m):
    w = random_weights((600, 21), format, group_size)
    small, large = with_magnitude(w, 1e-6), with_magnitude(w, 1e35)
    ordinary = random_inputs(m, 600)
    x = ordinary.copy()
    x[0] *= 1e32
    x[1] *= 3e38 / np.abs(x[1]).max()
    x[2, 590] = -1e37  # It turns up when most of the sum is done.
    y = matmul(x, small, activations)
    assert_product(y, x, small, activations)
    np.testing.assert_array_equal(y[3:], matmul(ordinary, small, activations)[3:])
    x = ordinary * np.float32(1e-6)
    assert_product(matmul(x, large, activations), x, large, activations)


def test_a_small_x_scale_keeps_large_weights_in_range():
    w = with_magnitude(random_weights((600, 21), "int8", -1), 1e35)
    x, x_scale = random_inputs(4, 600, dtype=np.int16), np.float32([1e-4, -1e-12, 1e-30, 0])
    assert_product(matmul(x, w, "int16", x_scale=x_scale), x * np.float64(x_scale[:, None]), w)


def test_huge_inputs_stay_in_range_in_ragged_groups():
    w, x = with_magnitude(random_weights((2, 300, 21)), 1e-6), random_inputs(2, 3, 300) * 1e32
    assert_product(ragged_dot(np.concatenate(x), w, [3, 3]).reshape(2, 3, 21), x, w)


@pytest.mark.parametrize("activations", ["int8", "fp8"])
@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_inputs_are_quantized_in_float32(dtype, activations):
    w = random_weights((4, 21))
    x = np.array([[0, 0, 0.1, 0.1], [6e-8, 0, 0, -2e-7], [6e4, 1, -300, 2e4]], dtype)
    assert_product(matmul(x, w, activations), x, w, activations)


@pytest.mark.parametrize(("dtype", "k"), [(np.int8, 131072), (np.int16, 4096), (np.int16, 131072)])
def test_integer_sums_are_exact(dtype, k):
    codes, x = random_inputs(k, 5, dtype=np.int8), random_inputs(4, k, dtype=dtype)
    codes[:, 0], codes[:, 1] = -128, 127
    x[0], x[1] = np.iinfo(dtype).min, np.iinfo(dtype).max
    x[2] = np.repeat([x[1, 0], -x[1, 0]], k // 2)  # A huge sum that cancels to a small one.
    x[2, 0] -= 1
    expected = (x.astype(np.int64) @ codes.astype(np.int64)).astype(np.float32)
    np.testing.assert_array_equal(matmul(x, Weights("int8", codes), x.dtype.name), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("scale_shape", [(), (2, 19)])
def test_integer_x_is_scaled_in_the_documented_order(dtype, scale_shape):
    w = random_weights((2, 301, 21), "int8", -1)
    x, bias = random_inputs(2, 19, 301, dtype=dtype), random_inputs(2, 21)
    x_scale = random_inputs(*scale_shape)
    sums = (x.astype(np.int64) @ w.codes.astype(np.int64)).astype(np.float32)
    expected = sums * w.channel_scales[:, None] * x_scale[..., None] + bias[:, None]
    np.testing.assert_array_equal(matmul(x, w, x.dtype.name, bias, x_scale), expected)


@pytest.mark.parametrize(("format", "dtype"), [("int4", np.int8), ("int8", np.int16)])
def test_integer_x_meets_groups_and_zeros(format, dtype):
    w = random_weights((301, 21), format, with_zeros=True)
    x = random_inputs(19, 301, dtype=dtype)
    assert_product(matmul(x, w, x.dtype.name, x_scale=np.float32(0.25)), x / 4, w)


@pytest.mark.parametrize(
    ("format", "group_size", "activations"),
    [("int4", 32, activations) for activations in ("float", "int8", "fp8")]
    + [("int2", 64, "float"), ("ternary", 128, "float"), ("sub1", -1, "float")]
    + [("int3", 16, "float"), ("lut4", 32, "float"), ("nvfp4", 16, "float")],
)
def test_a_tokens_bits_do_not_depend_on_its_batch(format, group_size, activations):
    # Threaded only at the larger M.
    w = random_weights((2500, 200), format, group_size, with_zeros=format == "int4")
    x = random_inputs(16, 2500)
    together = matmul(x, w, activations)
    for m in (1, 2, 3, 4, 5, 6, 7, 13):
        np.testing.assert_array_equal(matmul(x[-m:], w, activations), together[-m:])


@pytest.mark.parametrize("m", [3, 19])
@pytest.mark.parametrize("dtype", [np.float32, *HALVES])
def test_nan_stays_in_its_token(m, dtype):
    w = random_weights((37, 21), with_zeros=True)
    x = random_inputs(m, 37, dtype=dtype)
    x[1] = np.nan
    y = matmul(x, w)
    assert np.isnan(y[1]).all()
    assert_product(np.delete(y, 1, axis=0), np.delete(x, 1, axis=0), w)


def test_a_fused_bias_gives_the_bits_of_a_separate_one():
    w = random_weights((100, 45), "int8", -1)
    x, bias = random_inputs(5, 100), random_inputs(45)
    np.testing.assert_array_equal(matmul(x, w, bias=bias), matmul(x, w) + bias)


@pytest.mark.parametrize("dtype", HALVES)
@np.errstate(all="ignore")
def test_every_16_bit_value_and_tie_converts_as_in_numpy(dtype):
    def through_bias(bias, out_dtype):
        w = Weights("int4", np.zeros((1, bias.size), np.int8))
        y = matmul(np.zeros((1, 1), np.float32), w, bias=bias, out_dtype=out_dtype)
        return y[0].astype(np.float32)

    narrow = np.arange(2**16, dtype=np.uint16).view(dtype)
    # XLA's threads flush float32 subnormals to zero.
    narrow = narrow[~(np.abs(narrow.astype(np.float32)) < np.finfo(np.float32).tiny)]
    wide = narrow.astype(np.float32)
    np.testing.assert_array_equal(through_bias(narrow, np.float32), wide)

    ties = wide / 2 + np.roll(wide, 1) / 2
    extremes = np.float32([65519.99, 65520, 3.4e38, 2**-25, 2**-25 * 1.001])
    nans = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    near_ties = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    values = np.concatenate([wide, ties, *near_ties, extremes, nans])
    values = values[~(np.abs(values) < np.finfo(np.float32).tiny)]
    expected = values.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(through_bias(values, dtype), expected)


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_no_tokens(activations):
    assert matmul(random_inputs(0, 37), random_weights((37, 21)), activations).shape == (0, 21)


@pytest.mark.parametrize(("k", "n"), [(1, 1), (31, 17), (1024, 5), (2049, 21), (100, 1100)])
def test_sub1_takes_any_shape(k, n):
    w = random_weights((k, n), "sub1")
    for m in (0, 1, 2, 24, 33, 300):
        x = random_inputs(m, k)
        assert_product(matmul(x, w), x, w)
    np.testing.assert_array_equal(dequantize(w), w.matrix)


@pytest.mark.parametrize("dtype", HALVES)
def test_sub1_takes_16_bit_types_and_a_bias(dtype):
    w = random_weights((2, 1100, 21), "sub1")
    x, bias = random_inputs(2, 3, 1100, dtype=dtype), random_inputs(2, 21, dtype=dtype)
    y = matmul(x, w)
    assert_product(y, x, w)
    expected = (y + np.float32(bias)[:, None]).astype(dtype)
    np.testing.assert_array_equal(matmul(x, w, bias=bias, out_dtype=dtype), expected)


def test_a_long_sub1_sum_does_not_drift():
    symbols = np.uint8(np.arange(131072)[:, None] % np.arange(1, 17) == 0)
    w, x = Sub1Weights("sub1", symbols), np.full((1, 131072), 0.1, np.float32)
    assert_product(matmul(x, w), x, w)


@pytest.mark.parametrize("place", [0, 1030, 2098])
def test_sub1_does_not_skip_nan_or_inf(place):
    w, x = random_weights((2099, 21), "sub1"), random_inputs(6, 2099)
    x[::2, place] = np.nan, np.inf, -np.inf
    y = matmul(x, w)
    assert not np.isfinite(y[::2]).any()
    assert not np.isfinite(matmul(x[2:3], w)).any()
    assert_product(y[1::2], x[1::2], w)


@pytest.mark.parametrize("k", [1, 27, 1025, 3000])
@pytest.mark.parametrize("starts", ["kept", "shuffled", "random"])
def test_a_corrupt_sub1_stream_still_stands_for_one_matrix(k, starts, rng):
    w = random_weights((2, k, 70), "sub1")
    codes, *_, kept = w.operands
    w.operands[0] = rng.integers(0, 2**16, codes.shape, np.uint16)
    w.operands[3] = {
        "kept": kept,
        "shuffled": rng.permuted(kept, axis=1),
        "random": rng.integers(-(2**31), 2**31, kept.shape, np.int32),
    }[starts]
    decoded = dequantize(w)
    w.codes = (decoded < 0) + 2 * (decoded > 0)
    np.testing.assert_array_equal(decoded, w.matrix)
    for m in (1, 35):
        x = random_inputs(2, m, k)
        assert_product(matmul(x, w), x, w)


@pytest.mark.parametrize("format", ["int4", "fp8", "ternary", "int5", "lut4", "mxfp4", "sub1"])
def test_ragged_groups(format):
    w = random_weights((4, 150, 83), format)
    x = random_inputs(300, 150)
    for sizes in ([1, 0, 17, 282], [0, 0, 300, 0], [0] * 4, [5, -9, 3, 0], [40] + [2**31 - 1] * 3):
        *groups, rest = np.split(np.arange(300), np.maximum(sizes, 0).cumsum())
        y = ragged_dot(x, w, sizes)
        np.testing.assert_array_equal(y[rest], 0)
        for rows, matrix in zip(groups, w.matrix, strict=True):
            assert_product(y[rows], x[rows], types.SimpleNamespace(matrix=matrix))
    assert ragged_dot(x[:0], w, [1] * 4).shape == (0, 83)


@pytest.mark.parametrize("format", ["int4", "sub1"])
def test_a_small_group_gives_the_bits_of_its_own_matmul(format):
    w, x = random_weights((3, 1100, 600), format), random_inputs(3, 16, 1100)
    y = ragged_dot(np.concatenate(x), w, [16] * 3)
    np.testing.assert_array_equal(y, np.concatenate(matmul(x, w)))


def test_the_codec_has_the_generated_dictionary():
    words = native.module("cpu").sub1_dictionary()
    np.testing.assert_array_equal(words, np.uint32(dictionary.sparse_entries()), strict=True)


@pytest.mark.parametrize("k", [1, 2, 27, 28, 29, 1001])
def test_the_codec_takes_the_longest_match(k):
    symbols = random_symbols((200, k), np.linspace(0, 1, 200)[:, None])
    encoded = native.module("cpu").encode_sub1(symbols)
    for actual, expected in zip(encoded, oracle.encode_rows(symbols), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_the_codec_gives_each_entry_its_own_code():
    entries = dictionary.entries()
    for length in range(2, dictionary.MAX_SYMBOLS + 1, 2):
        codes = [code for code, entry in enumerate(entries) if len(entry) == length]
        encoded, _ = native.module("cpu").encode_sub1(np.uint8([entries[code] for code in codes]))
        np.testing.assert_array_equal(encoded, codes)


def test_the_codec_matches_qmoe():
    symbols = np.zeros((1, 40), np.uint8)
    symbols[0, [3, 10, 37]] = 1, 2, 2
    codes, offsets = native.module("cpu").encode_sub1(symbols)
    assert (codes.tolist(), offsets.tolist()) == ([7427, 85], [0, 2])


@pytest.mark.parametrize("place", [0, 1, 4])
def test_the_codec_refuses_other_symbols(place):
    symbols = np.zeros((3, 5), np.uint8)
    symbols[2, place] = 3
    with pytest.raises(ValueError, match="must be 0, 1 or 2, but row 2 holds 3"):
        native.module("cpu").encode_sub1(symbols)


def test_the_plan_names_sub1s_kernel():
    kernel, _ = native.module("cpu").plan_cpu(1, format="sub1")
    assert kernel == f"sparse ({active_isa()})"


def test_dequantize_refuses_16_bit_results():
    with pytest.raises(Exception, match="must be float32"):
        dequantize(random_weights((37, 21)), np.float16)


def test_concurrent_calls():
    w = random_weights((1024, 1024))
    inputs = jax.device_put(list(random_inputs(32, 4, 1024)), jax.devices("cpu")[0])
    expected = [matmul(x, w) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: matmul(x, w), inputs))
    np.testing.assert_array_equal(results, expected)
