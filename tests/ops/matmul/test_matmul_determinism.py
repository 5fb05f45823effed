"""The same call gives the same bits, and up to M = 16 a token's bits ignore its batch."""

import jax
import pytest

import jaxq
from oracle import (
    BF16,
    DTYPES,
    F32,
    FEW_SCHEMES,
    LOW_BIT_SCHEMES,
    MANY_TOKENS,
    Call,
    assert_same_bits,
    normal,
    random_weights,
    run_calls,
)


@pytest.mark.parametrize("m", [1, 16, MANY_TOKENS])
def test_repeated_calls(rng, m):
    qw, x = random_weights(rng, (4096, 300)).qw, normal(rng, (m, 4096), BF16)
    multiply = jax.jit(lambda x, qw: jaxq.matmul(x, qw, out_dtype=F32))
    first = multiply(x, qw)
    for _ in range(10):
        assert_same_bits(multiply(x, qw), first)


@pytest.mark.parametrize("scheme", [*FEW_SCHEMES, *LOW_BIT_SCHEMES], ids=str)
@pytest.mark.parametrize(("k", "n"), [(333, 50), (4096, 1100)])
def test_a_token_ignores_its_batch(rng, scheme, k, n):
    weights, bias = random_weights(rng, (k, n), scheme), normal(rng, n)
    batches = [slice(0, 1), slice(15, 16), slice(5, 7), slice(1, 6), slice(8, 16), slice(3, 12)]
    for dtype in DTYPES:
        x = normal(rng, (16, k), dtype)
        # A float32 result keeps the last bits, where another order of summation would show.
        calls = [Call(x[rows], weights, bias, F32) for rows in [slice(None), *batches]]
        whole, *parts = run_calls(calls)
        for rows, part in zip(batches, parts, strict=True):
            assert_same_bits(part, whole[rows], f"{dtype}, tokens {rows}")


def test_vmap_and_stacks_keep_the_bits(rng):
    first, second = (random_weights(rng, (1000, 50)).qw for _ in range(2))

    @jax.jit
    def run(x, first, second):
        mapped = jax.vmap(jaxq.matmul, (0, None))(x, first)
        return x @ first, mapped, (x @ jaxq.stack([second, first]))[1]

    plain, mapped, stacked = run(normal(rng, (12, 1000)), first, second)
    assert_same_bits(mapped, plain)
    assert_same_bits(stacked, plain)
