"""The values of `matmul`, over formats, dtypes and shapes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from oracle import (
    BF16,
    DTYPES,
    F32,
    FEW_SCHEMES,
    FORMATS,
    MANY_TOKENS,
    SCHEMES,
    Call,
    Scheme,
    assert_product,
    check_calls,
    normal,
    random_weights,
)


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", FORMATS)
def test_every_decode_variant(rng, format):
    matrices = [random_weights(rng, (333, 90), s) for s in SCHEMES if s.format == format]
    check_calls(
        [
            Call(normal(rng, (m, 333), dtype), weights, normal(rng, 90, dtype))
            for weights, dtype, m in itertools.product(matrices, DTYPES, [3, 13])
        ]
    )


def test_long_wide_and_stacked_matrices(rng):
    shapes = [(4700, 2100), (8200, 17), (1100, 12300), (3, 1024, 48)]
    matrices = [random_weights(rng, *pair) for pair in zip(shapes, FEW_SCHEMES, strict=True)]
    check_calls(
        [
            Call(
                normal(rng, (*weights.codes.shape[:-2], m, weights.codes.shape[-2]), dtype), weights
            )
            for weights, dtype, m in itertools.product(matrices, DTYPES, [1, 16])
        ]
    )


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_whole_tiles(rng, scheme):
    weights = random_weights(rng, (1024, 256), scheme)
    sizes = itertools.product(DTYPES, [1, 8, 9, 16, MANY_TOKENS])
    check_calls([Call(normal(rng, (m, 1024), dtype), weights) for dtype, m in sizes])


def test_every_small_batch(rng):
    weights = random_weights(rng, (200, 70))
    check_calls([Call(normal(rng, (m, 200), BF16), weights) for m in [*range(19), 33, 65]])


@pytest.mark.parametrize("scheme", FEW_SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("k", "n"), [(10944, 32), (2880, 1), (100, 73448), (1, 1), (1, 300), (129, 17), (40000, 48)]
)
def test_awkward_sizes(rng, k, n, scheme):
    weights = random_weights(rng, (k, n), scheme)
    sizes = [*itertools.product(DTYPES, [1, 16]), (BF16, 17)]
    check_calls([Call(normal(rng, (m, k), dtype), weights) for dtype, m in sizes])


@pytest.mark.parametrize("seed", range(12))
def test_random_problems(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    calls = []
    for _ in range(3):
        k, n = (int(2 ** rng.uniform(0, 11)) for _ in "kn")
        stack = pick([(), (), (2,), (2, 3)])
        weights = random_weights(rng, (*stack, k, n), pick(SCHEMES))
        for m in (rng.integers(1, 9), rng.integers(9, 17), rng.integers(17, 200)):
            bias = pick([None, normal(rng, (*stack, n), pick(DTYPES))])
            x = normal(rng, (*stack, m, k), pick(DTYPES))
            calls.append(Call(x, weights, bias, pick([None, *DTYPES])))
    check_calls(calls)


@pytest.mark.parametrize("m", [5, MANY_TOKENS])
def test_bias_and_result_dtypes(rng, m):
    weights = random_weights(rng, (160, 75))
    check_calls(
        [
            Call(normal(rng, (m, 160), x_dtype), weights, normal(rng, 75, bias_dtype), out_dtype)
            for x_dtype, bias_dtype, out_dtype in itertools.product(DTYPES, repeat=3)
        ]
    )


def test_leading_axes_of_x(rng):
    weights, bias = random_weights(rng, (100, 40)), normal(rng, 40)
    batches = [(), (0,), (2, 0), (2, 3), (2, 1, 4), (5, 7)]
    check_calls([Call(normal(rng, (*batch, 100)), weights, bias) for batch in batches])


@pytest.mark.parametrize(
    ("stack", "batches"),
    [
        ((3,), [(), (4,), (3, 4), (1, 4), (2, 3, 4), (3, 0), (3, MANY_TOKENS)]),
        ((1,), [(), (4,), (5, 2)]),
        ((2, 1), [(4,), (3, 4), (2, 3, 4)]),
    ],
)
def test_stacks_broadcast_as_in_numpy(rng, stack, batches):
    weights = random_weights(rng, (*stack, 70, 20), Scheme(symmetric=False))
    calls = [Call(normal(rng, (*batch, 70)), weights) for batch in batches]
    biases = [normal(rng, 20), normal(rng, (*stack, 20))]
    check_calls(calls + [Call(normal(rng, (*stack, 4, 70)), weights, bias) for bias in biases])


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_operator(rng, convert):
    weights, x = random_weights(rng, (100, 40)), normal(rng, (3, 100))
    y = convert(x) @ weights.qw
    assert isinstance(y, jax.Array)
    assert_product(y, x, weights.dense)


@pytest.mark.parametrize("m", [3, MANY_TOKENS])
def test_disable_jit(rng, m):
    weights, x, bias = random_weights(rng, (100, 40)), normal(rng, (m, 100)), normal(rng, 40)
    qw = weights.qw
    with jax.disable_jit():
        y = jaxq.matmul(x, qw, bias)
    assert_product(y, x, weights.dense, bias)


def test_weights_as_constants_of_a_jit(rng):
    weights, x = random_weights(rng, (100, 40)), normal(rng, (3, 100))
    qw = weights.qw
    assert_product(jax.jit(lambda x: x @ qw)(x), x, weights.dense)


def test_other_float_types_are_multiplied_in_float32(rng):
    weights, x = random_weights(rng, (100, 40)), normal(rng, (3, 100), jnp.float8_e4m3fn)
    check_calls([Call(x, weights, out_dtype=F32)])


def test_x64(rng):
    with jax.enable_x64():
        weights = random_weights(rng, (100, 40), Scheme(symmetric=False))
        sizes = itertools.product([BF16, F32, np.float64], [3, MANY_TOKENS])
        bias = normal(rng, 40, np.float64)
        check_calls([Call(normal(rng, (m, 100), dtype), weights, bias) for dtype, m in sizes])


def test_strict_dtype_promotion(rng):
    with jax.numpy_dtype_promotion("strict"):
        weights, bias = random_weights(rng, (90, 40), Scheme(symmetric=False)), normal(rng, 40)
        sizes = itertools.product(DTYPES, [3, MANY_TOKENS])
        check_calls([Call(normal(rng, (m, 90), dtype), weights, bias) for dtype, m in sizes])
