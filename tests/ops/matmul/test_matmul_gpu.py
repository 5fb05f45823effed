"""`matmul` at sizes that strain a CUDA grid, and across devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from cases import random_call
from oracle import (
    BF16,
    F16,
    F32,
    FORMATS,
    INT8,
    WITHOUT_ZEROS,
    Call,
    Scheme,
    assert_product,
    check_calls,
    normal,
    random_weights,
    weights_of,
)

pytestmark = pytest.mark.gpu

MAX_GRID_AXIS = 65535


def check_with_dequantize(calls):
    check_calls([*calls, calls[-1]._replace(kernel="dequantize")])


@pytest.mark.parametrize("scheme", [Scheme("int4", 128), Scheme("int8", -1)], ids=str)
@pytest.mark.parametrize(("k", "n"), [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)])
def test_llama_sizes(rng, k, n, scheme):
    weights, x = random_weights(rng, (k, n), scheme), normal(rng, (34, k), BF16)
    multiply = jax.jit(lambda batches, qw: [batch @ qw for batch in batches])
    results = jax.device_get(multiply(np.split(x, [1, 9, 18]), weights.qw))  # M = 1, 8, 9 and 16.
    assert_product(np.concatenate(results), x, weights.dense)


@pytest.mark.parametrize("scheme", [Scheme("int4"), Scheme("lut4"), Scheme("nvfp4", 16)], ids=str)
def test_stack_longer_than_a_grid_axis(rng, scheme):
    count = MAX_GRID_AXIS + 3
    weights = random_weights(rng, (count, 5, 3), scheme)
    calls = [Call(normal(rng, (count, m, 5), BF16), weights) for m in (2, 17)]
    check_with_dequantize([random_call(rng, weights, 2, dtype=INT8), *calls])


def test_more_channel_tiles_than_a_grid_axis(rng):
    weights = random_weights(rng, (40, 16 * MAX_GRID_AXIS + 21))
    check_with_dequantize([Call(normal(rng, (m, 40), BF16), weights) for m in (1, 17)])


def test_more_input_tiles_than_a_grid_axis(rng):
    k = 64 * MAX_GRID_AXIS + 70
    weights = random_weights(rng, (k, 3))
    check_with_dequantize(
        [Call(normal(rng, (m, k), dtype), weights) for m, dtype in [(2, F16), (17, BF16)]]
    )


def test_more_than_2_to_the_31_outputs(rng):
    m, k, n, period = 32769, 32, 65536, 9
    weights, distinct = random_weights(rng, (k, n)), normal(rng, (period, k), BF16)
    y = jax.jit(jaxq.matmul)(np.tile(distinct, (m // period, 1)), weights.qw)
    assert y.shape == (m, n)

    @jax.jit
    def extremes(y):
        """Over the repeats of each token, so that every element is checked on the device."""
        repeats = y.reshape(-1, period, n)
        return repeats.min(axis=0), repeats.max(axis=0), jnp.isnan(repeats).any()

    lowest, highest, has_nan = extremes(y)
    assert not has_nan
    assert_product(lowest, distinct, weights.dense)
    assert_product(highest, distinct, weights.dense)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_the_gradient_of_a_matrix_in_several_pieces(rng, dtype):
    weights = random_weights(rng, (1024, 33000), Scheme("int4", 128))
    x, cotangent = normal(rng, (3, 1024), dtype), normal(rng, (3, 33000), dtype)
    pull_back = jax.jit(lambda x, qw, y_bar: jax.vjp(lambda x: x @ qw, x)[1](y_bar)[0])
    assert_product(pull_back(x, weights.qw, cotangent), cotangent, weights.dense.T)


@pytest.mark.parametrize("format", FORMATS)
def test_weights_quantized_on_the_cpu(rng, format):
    cpu, gpu = jax.devices("cpu")[0], jax.devices()[0]
    on_cpu = jaxq.quantize(
        jax.device_put(normal(rng, (300, 70)), cpu), format, symmetric=format in WITHOUT_ZEROS
    )
    on_gpu = jax.device_put(on_cpu, gpu)
    x, dense = normal(rng, (5, 300), F32), weights_of(on_cpu).dense
    for qw, device in [(on_cpu, cpu), (on_gpu, gpu)]:
        y = jax.jit(jaxq.matmul)(x, qw)
        assert y.devices() == {device}
        assert_product(y, x, dense)
    assert " on cpu" in jaxq.explain(x, on_cpu)
    assert jaxq.explain(x, on_gpu).startswith("decode on cuda")
