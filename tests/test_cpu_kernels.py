"""The CPU kernels of each instruction set, against float64 NumPy.

A process chooses its instruction set once. So the tests here run on the best one, and
`test_other_instruction_sets` runs them again in a subprocess for each of the others.
"""

import concurrent.futures
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.ops import native

ISAS = ["baseline", "avx2", "avx512"]
BITS = {"int4": 4, "int8": 8}
HALVES = [jnp.bfloat16, jnp.float16]

matmul = jax.jit(jaxq.matmul, static_argnames="out_dtype")


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def active_isa():
    kernel, _ = native.module("cpu").plan_cpu(1)
    return re.search(r"\((\w+)\)", kernel)[1]


def random_weights(shape, format="int4", group_size=32, with_zeros=False):
    """A QArray and the float64 matrix that it stands for."""
    rng = np.random.default_rng(0)
    *stack, k, n = shape
    limit = 2 ** (BITS[format] - 1)
    group_size = k if group_size == -1 else group_size
    per_group = (*stack, -(-k // group_size), n)
    codes = rng.integers(-limit, limit, shape, dtype=np.int8)
    scales = (rng.uniform(0.5, 2, per_group) / limit).astype(np.float16).astype(np.float32)
    zeros = rng.uniform(-3, 3, per_group).astype(np.float16) if with_zeros else None

    def per_input(values):
        return np.repeat(values.astype(np.float64), group_size, axis=-2)[..., :k, :]

    w = (codes - (per_input(zeros) if with_zeros else 0)) * per_input(scales)
    return jaxq.from_codes(codes, scales, format, zeros=zeros), w


def random_inputs(*shape, dtype=np.float32):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def assert_product(y, x, w):
    x = x.astype(np.float64)
    error = np.asarray(y, np.float64) - x @ w
    assert np.all(np.abs(error) <= 1e-5 * (np.abs(x) @ np.abs(w)))
    if error.size >= 256:
        assert np.linalg.norm(error) <= 1e-5 * np.linalg.norm(x @ w)


def call_handler(operation, result, qw, *operands):
    """Calls a handler without the checks and shortcuts of `jaxq.matmul`."""
    absent = np.zeros(0, np.float16)
    optional = [absent if leaf is None else leaf for leaf in (qw.group_scales, qw.zeros)]
    call = jax.ffi.ffi_call(native.target(operation), result)
    attributes = {"format": qw.format, "group_size": np.int64(qw.group_size)}
    return np.asarray(call(qw.codes, qw.channel_scales, *optional, *operands, **attributes))


@pytest.mark.parametrize("format", BITS)
@pytest.mark.parametrize(
    ("group_size", "with_zeros"), [(32, True), (64, False), (128, False), (-1, False), (-1, True)]
)
def test_every_encoding(format, group_size, with_zeros):
    k, n = 512 + 65, 83  # Several times the kernels' depth, and ending inside a tile and a group.
    qw, w = random_weights((2, k, n), format, group_size, with_zeros)
    for m in (1, 11, 29):
        x = random_inputs(2, m, k)
        assert_product(matmul(x, qw), x, w)
    transposed = call_handler("dequantize", jax.ShapeDtypeStruct((2, n, k), np.float32), qw, x)
    np.testing.assert_allclose(transposed.swapaxes(1, 2), w, rtol=2**-22)


@pytest.mark.parametrize(("k", "n"), [(1, 1), (31, 17), (100, 1100), (131072, 16)])
def test_awkward_shapes(k, n):
    qw, w = random_weights((k, n), with_zeros=True)
    for m in (16, 17):
        x = random_inputs(m, k)
        assert_product(matmul(x, qw), x, w)


def test_several_blocks_of_tokens():
    qw, w = random_weights((300, 130))
    x = random_inputs(601, 300)
    assert_product(matmul(x, qw), x, w)


@pytest.mark.parametrize("m", [1, 17])
def test_a_long_sum_of_equal_terms_does_not_drift(m):
    codes = np.full((131072, 16), 7, np.int8)
    qw = jaxq.from_codes(codes, np.ones((4096, 16), np.float32), "int4")
    x = np.full((m, 131072), 0.1, np.float32)
    assert_product(matmul(x, qw), x, codes.astype(np.float64))


@pytest.mark.parametrize("m", [1, 17])
def test_an_outlier_that_meets_a_zero_weight_leaves_no_trace(m):
    codes = np.random.default_rng(0).integers(-8, 8, (64, 16))
    codes[5] = 3
    qw = jaxq.from_codes(codes, np.ones(16), "int4", zeros=np.full(16, 3.0))
    x = random_inputs(m, 64)
    x[:, 5] = 1e12
    assert_product(matmul(x, qw), x, codes - 3.0)


def test_a_tokens_bits_do_not_depend_on_its_batch():
    qw, _ = random_weights((2500, 200), with_zeros=True)  # Threaded only at the larger M.
    x = random_inputs(16, 2500)
    together = np.asarray(matmul(x, qw))
    for m in (1, 2, 3, 4, 5, 6, 7, 13):
        np.testing.assert_array_equal(matmul(x[-m:], qw), together[-m:])


@pytest.mark.parametrize("m", [3, 19])
@pytest.mark.parametrize("dtype", [np.float32, *HALVES])
def test_nan_stays_in_its_token(m, dtype):
    qw, w = random_weights((37, 21), with_zeros=True)
    x = random_inputs(m, 37, dtype=dtype)
    x[1] = np.nan
    y = np.asarray(matmul(x, qw, out_dtype=np.float32))
    assert np.isnan(y[1]).all()
    assert_product(np.delete(y, 1, axis=0), np.delete(x, 1, axis=0), w)


def test_a_fused_bias_gives_the_bits_of_a_separate_one():
    qw, _ = random_weights((100, 45), "int8", -1)
    x, bias = random_inputs(5, 100), random_inputs(45)
    np.testing.assert_array_equal(matmul(x, qw, bias), np.asarray(matmul(x, qw)) + bias)


@pytest.mark.parametrize("dtype", HALVES)
@np.errstate(all="ignore")
def test_every_16_bit_value_and_tie_converts_as_in_numpy(dtype):
    def through_bias(bias, out_dtype):
        qw = jaxq.from_codes(np.zeros((1, bias.size), np.int8), np.ones(bias.size), "int4")
        result = jax.ShapeDtypeStruct((1, bias.size), out_dtype)
        y = call_handler("matmul", result, qw, np.zeros((1, 1), np.float32), bias)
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


def test_no_tokens():
    qw, _ = random_weights((37, 21))
    result = jax.ShapeDtypeStruct((0, 21), np.float32)
    y = call_handler("matmul", result, qw, random_inputs(0, 37), random_inputs(0))
    assert y.shape == (0, 21)


def test_dequantize_refuses_16_bit_results():
    qw, _ = random_weights((37, 21))
    with pytest.raises(Exception, match="must be float32"):
        call_handler("dequantize", jax.ShapeDtypeStruct((21, 37), np.float16), qw, np.zeros(1))


def test_concurrent_calls():
    qw, _ = random_weights((1024, 1024))
    inputs = jax.device_put(list(random_inputs(32, 4, 1024)), jax.devices("cpu")[0])
    expected = [np.asarray(matmul(x, qw)) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: np.asarray(matmul(x, qw)), inputs))
    np.testing.assert_array_equal(results, expected)


def run_python(isa, *arguments):
    env = os.environ | {"JAXQ_CPU_ISA": isa, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-P", *arguments]  # -P: import the same jaxq as an install would.
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("isa", ISAS[:-1])
def test_other_instruction_sets(isa):
    if ISAS.index(isa) >= ISAS.index(active_isa()):
        pytest.skip(f"this process runs {active_isa()}")
    child = run_python(isa, "-m", "pytest", "-q", __file__, "-k", "not instruction_set")
    assert child.returncode == 0, child.stdout + child.stderr


def test_the_cap_is_obeyed():
    assert ISAS.index(active_isa()) <= ISAS.index(os.environ.get("JAXQ_CPU_ISA") or ISAS[-1])


def test_an_unknown_instruction_set_is_refused():
    child = run_python("sse9", "-c", "import jaxq._cpu as cpu; cpu.plan_cpu(1)")
    assert "ValueError: JAXQ_CPU_ISA must be baseline, avx2 or avx512" in child.stderr
