"""The oracle accepts all that rounding does, and rejects the faults that kernels really have."""

import dataclasses

import numpy as np
import pytest

from oracle import (
    BF16,
    DTYPES,
    F16,
    F32,
    TABLE_FORMATS,
    Scheme,
    float64,
    normal,
    product_mismatch,
    random_weights,
    random_x,
)

GROUP = 32
SHAPES = [(1, 64, 2), (1, 4096, 2), (2, 333, 3), (17, 14336, 3), (5, 1024, 51), (16, 4096, 40)]
LONGEST = (2, 64 * 65535 + 70, 3)


def operands(rng, m, k, n):
    return normal(rng, (m, k), BF16), normal(rng, (k, n), np.float64) * k**-0.5


def rejected(y, x, w, dtype):
    """On a GPU, whose bound is the wider one."""
    return product_mismatch(y.astype(dtype), x.astype(dtype), w, platform="gpu") is not None


@pytest.mark.parametrize("shape", [*SHAPES, LONGEST], ids=str)
def test_zeros_and_swapped_channels_are_rejected(rng, shape):
    x, w = operands(rng, *shape)
    y = float64(x) @ w
    swapped = y[:, [1, 0, *range(2, shape[2])]]
    for dtype in [BF16] if shape == LONGEST else DTYPES:
        assert not rejected(y, x, w, dtype)
        assert rejected(np.zeros_like(y), x, w, dtype)
        assert rejected(swapped, x, w, dtype)


@pytest.mark.parametrize("shape", [(1, 4096, 1), *SHAPES], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_dropped_group_is_rejected(rng, shape, dtype):
    x, w = operands(rng, *shape)
    y = float64(x) @ w
    terms = [float64(x[:, i : i + GROUP]) @ w[i : i + GROUP] for i in range(0, shape[1], GROUP)]
    # In one or two outputs a group's sum can be about zero by chance, and then nothing is wrong.
    terms.sort(key=np.linalg.norm)
    for term in terms[-1:] if y.size <= 2 else terms[:: -(-len(terms) // 4)]:
        assert rejected(y - term, x, w, dtype)


def test_a_group_dropped_from_millions_of_inputs_is_rejected_in_float32(rng):
    """It is 0.3% of the result, which is less than a 16-bit type or a tensor core keeps."""
    x, w = operands(rng, *LONGEST)
    y = float64(x[:, GROUP:]) @ w[GROUP:]
    assert product_mismatch(y.astype(F32), x.astype(F32), w, platform="cpu")


def as_tensor_cores_do(x, weights, dtype):
    """Rounds x, the scales and the scaled weights to `dtype`, and truncates each partial sum."""

    def rounded(values):
        return float64(values.astype(dtype))

    k, size = x.shape[-1], weights.scheme.group_size
    group = np.arange(k) // (k if size == -1 else size)
    scales = float64(weights.scales[group]) * 2**8  # Away from float16's subnormal numbers.
    zeros = 0 if weights.zeros is None else float64(weights.zeros[group])
    whole = np.rint(zeros)
    w = rounded((weights.codes - whole) * rounded(scales) + rounded((whole - zeros) * scales))
    x, total = rounded(x), np.zeros((len(x), w.shape[1]))
    for i in range(0, k, 16):
        mantissa, exponent = np.frexp(total + x[:, i : i + 16] @ w[i : i + 16])
        total = np.ldexp(np.trunc(mantissa * 2**24), exponent - 24)
    return total / 2**8


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 9), (200, 200, 200), (3, 8192, 40)])
@pytest.mark.parametrize(
    "scheme", [Scheme("int4", 128), Scheme("int4", -1, False), Scheme("int8", 32, False)], ids=str
)
def test_the_coarsest_honest_kernel_is_accepted(rng, m, k, n, scheme):
    weights = random_weights(rng, (k, n), scheme)
    for x in (random_x(rng, (m, k), F32), rng.uniform(5, 6, (m, k))):
        for dtype, multiplied_in in [(BF16, BF16), (F16, F16), (F32, F16)]:
            y = as_tensor_cores_do(x.astype(dtype), weights, multiplied_in).astype(F32)
            assert product_mismatch(y, x.astype(dtype), weights.dense, platform="gpu") is None


@pytest.mark.parametrize(("m", "k", "n"), [(40, 1, 400), (3, 4096, 40)])
@pytest.mark.parametrize("format", TABLE_FORMATS)
def test_a_kernel_may_round_a_tables_levels(rng, m, k, n, format):
    weights, x = random_weights(rng, (k, n), Scheme(format)), random_x(rng, (m, k), F32)
    for dtype, multiplied_in in [(BF16, BF16), (F16, F16), (F32, F16)]:
        rounded = dataclasses.replace(weights, codes=float64(weights.codes.astype(multiplied_in)))
        y = as_tensor_cores_do(x.astype(dtype), rounded, multiplied_in).astype(F32)
        operands = x.astype(dtype), weights.dense
        assert product_mismatch(y, *operands, platform="gpu", has_table=True) is None
        assert product_mismatch(1.05 * y, *operands, platform="gpu", has_table=True)
