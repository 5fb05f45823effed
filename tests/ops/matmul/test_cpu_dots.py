"""The CPU kernels that multiply codes as they are: bytes, shorts and bfloat16."""

import dataclasses
import os

import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
import oracle
from cpu_cases import (
    CODE_RANGES,
    SCALE_DTYPES,
    Weights,
    active_isa,
    assert_product,
    matmul,
    on_cpu,  # noqa: F401
    random_inputs,
    random_weights,
)
from jaxq._src.runtime import native

IQ4_LEVELS = np.float32([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# A lone token, a vector kernel's passes, and AMX's tiles each have code of their own.
TOKENS = [1, 5, 30]
K, N = 256 + 77, 83
WITH_BFLOAT16 = "avx512_bf16", "amx"


def table_weights(shape, levels, group_size):
    indices = np.random.default_rng(0).integers(16, size=shape)
    codes = np.take_along_axis(levels[..., None, :], indices, axis=-1)
    return dataclasses.replace(
        random_weights(shape, "lut4", group_size), codes=codes, levels=levels
    )


def weights_of_bytes(format, group_size, with_zeros=False, shape=(K, N)):
    if format == "lut4":
        return table_weights(shape, IQ4_LEVELS / 64, group_size)
    return random_weights(shape, format, group_size, with_zeros)


# Each unpacker with groups, and each size of group with both depths of tile.
ENCODINGS = [
    *(("int4", size, False) for size in (16, 32, 64, 128, -1)),
    *(("ternary", size, False) for size in (16, 32, 64, 128, -1)),
    *(("int8", 32, False), ("int8", -1, False), ("int6", 16, False), ("int5", 128, False)),
    *(("int3", 64, False), ("lut4", 32, False), ("lut4", -1, False), ("mxfp4", 32, False)),
    *(("nvfp4", 16, False), ("int2", 16, True), ("int8", 128, True), ("int5", -1, True)),
]


@pytest.mark.parametrize(("format", "group_size", "with_zeros"), ENCODINGS)
def test_int8_activations_have_the_same_bits_in_any_batch(format, group_size, with_zeros):
    w, x = weights_of_bytes(format, group_size, with_zeros), random_inputs(TOKENS[-1], K)
    together = matmul(x, w, "int8")
    assert_product(together, x, w, "int8")
    for m in TOKENS[:-1]:
        np.testing.assert_array_equal(matmul(x[:m], w, "int8"), together[:m])


@pytest.mark.parametrize(
    ("format", "group_size"),
    [*((format, 128) for format in [*CODE_RANGES, "lut4", "mxfp4"]), ("int8", -1), ("int2", -1)],
)
def test_the_largest_products_do_not_saturate(format, group_size):
    levels = np.float32([-128, 127, *range(14)]) if format == "lut4" else None
    ends = CODE_RANGES.get(format) or ((-6, 6) if format == "mxfp4" else (-128, 127))
    codes = np.tile(np.array(ends, np.int8 if format in CODE_RANGES else np.float32), (512, 8))
    scales = None if group_size == -1 else np.ones((4, 16), SCALE_DTYPES.get(format, np.float16))
    w = Weights(format, codes, 1.0, group_size, scales, levels=levels)
    for m in (1, 14):
        for ends in ([-128, 127], [127, -128]):
            x = np.repeat(np.resize(np.int8(ends), m)[:, None], 512, axis=1)
            np.testing.assert_array_equal(matmul(x, w, "int8"), x.astype(np.float64) @ codes)


@pytest.mark.parametrize(("format", "group_size"), [("int8", -1), ("int8", 16), ("int6", 64)])
def test_int16_activations(format, group_size):
    w = random_weights((K, N), format, group_size, with_zeros=True)
    for m in (1, 9):
        x = random_inputs(m, K)
        assert_product(matmul(x, w, "int16"), x, w, "int16")


def test_a_table_of_bytes_gives_exact_sums():
    w = dataclasses.replace(table_weights((40000, 16), IQ4_LEVELS / 128, -1), channel_scales=1)
    x = np.abs(random_inputs(2, 40000, dtype=np.int8) // 2)
    np.testing.assert_array_equal(matmul(x, w, "int8"), np.float32(x @ w.matrix))


@pytest.mark.parametrize("odd_level", [0.5, 128, -129, 1e-3, 0])
def test_each_matrix_of_a_stack_has_its_own_table(odd_level):
    """All but the last odd level rule bytes out."""
    levels = np.stack([IQ4_LEVELS / 4, IQ4_LEVELS])
    levels[1, 8] = odd_level
    w, x = table_weights((2, K, 20), levels, 32), random_inputs(2, 3, K)
    assert_product(matmul(x, w, "int8"), x, w, "int8")


@pytest.mark.skipif(active_isa() not in WITH_BFLOAT16, reason="no instruction multiplies it")
@pytest.mark.parametrize(("format", "group_size", "with_zeros"), ENCODINGS)
def test_bfloat16_loses_nothing(format, group_size, with_zeros):
    w = weights_of_bytes(format, group_size, with_zeros)
    x = random_inputs(31, K, dtype=jnp.bfloat16)
    x[0] *= 1e30
    x[1, -1] = np.nan
    y = matmul(x, w)
    assert np.isnan(y[1]).all()
    assert_product(y[:1], x[:1], w)
    assert_product(y[2:], x[2:], w)


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_more_tokens_than_are_prepared_at_once(activations):
    w, x = random_weights((3, 2, 5)), random_inputs(3, 7001, 2)
    assert_product(matmul(x, w, activations), x, w, activations)


@pytest.mark.parametrize("m", [2, 3, 4, 6])
def test_each_size_of_pass(m):
    for group_size in (32, -1):
        w, x = random_weights((100, 20), group_size=group_size), random_inputs(m, 100)
        assert_product(matmul(x, w, "int8"), x, w, "int8")


@pytest.mark.parametrize("m", [1, 4])
def test_wide_blocks(m):
    w, x = random_weights((300, 4500)), random_inputs(m, 300)
    assert_product(matmul(x, w, "int8"), x, w, "int8")


def test_the_cap_is_obeyed():
    cap = os.environ.get("JAXQ_CPU_ISA")
    assert cap not in native.module("cpu").available_isas() or active_isa() == cap


def test_the_plan_names_the_instructions():
    lone, many = {
        "baseline": ["16-bit"] * 2,
        "dotprod": ["sdot"] * 2,
        "i8mm": ["smmla"] * 2,
        "avx2": ["pmaddubsw"] * 2,
        "avx512": ["pmaddubsw"] * 2,
        "amx": ["vpdpbusd", "tdpbssd"],
    }.get(isa := active_isa(), ["vpdpbusd"] * 2)
    plan = native.module("cpu").plan_cpu
    assert plan(1, "int8")[0] == f"integer GEMM ({isa}, {lone})"
    assert plan(64, "int8")[0] == f"integer GEMM ({isa}, {many})"
    assert plan(64, x_is_bfloat16=True)[0].startswith(
        "bfloat16" if isa in WITH_BFLOAT16 else "panel"
    )


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_explain_says_which_formats_multiply_bytes(format):
    qw = oracle.random_weights(np.random.default_rng(0), (64, 16), oracle.Scheme(format, 16)).qw
    activations = "fp8" if format == "fp8" else "int8"
    explanation = jaxq.explain(np.ones(64, np.float32), qw, activations)
    assert explanation.startswith("streaming" if format in ("fp8", "nf4") else "integer GEMM")
    assert ("if the table is int8" in explanation) == (format == "lut4")
