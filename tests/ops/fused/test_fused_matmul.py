"""The fused call against float64, on the default back end."""

import jax
import numpy as np
import pytest

from fused_cases import (
    GATES,
    MERGED_PAIR,
    MERGED_QKV,
    ONE,
    PAIR,
    QKV,
    RAGGED_PAIR,
    check,
    make_call,
)
from jaxq._src.ops.fused.primitive import fused_matmul
from oracle import BF16, F16, F32, SCHEMES, Scheme, assert_same_bits, float64


def test_each_feature(rng):
    check(
        make_call(rng, QKV, gain=BF16, bias=BF16),
        make_call(rng, MERGED_QKV, gain=F32, offset=1.0, bias=F32, dtype=F32),
        make_call(rng, ONE, bias=F16, residual=F32, dtype=F32),
        make_call(rng, PAIR, gate="silu", gain=BF16, x_dtype=F32),
        make_call(rng, MERGED_PAIR, gate="gelu", bias=BF16, residual=BF16),
        make_call(rng, RAGGED_PAIR, gate="gelu_tanh", dtype=F16),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_format(rng, scheme):
    check(
        make_call(rng, QKV, 1, 1032, scheme, gain=BF16, bias=BF16),
        make_call(rng, MERGED_PAIR, 9, 328, scheme, gain=F32, gate="silu"),
        make_call(rng, QKV, 40, 520, scheme, bias=BF16),
        make_call(rng, MERGED_QKV, 70, 328, scheme),
        make_call(rng, ONE, 3, 2048, scheme, residual=BF16),
    )


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 9, 16, 17, 130])
def test_every_layout_and_gate(rng, tokens):
    check(
        *(make_call(rng, one, tokens, gain=BF16, offset=1.0) for one in (ONE, QKV, MERGED_QKV)),
        make_call(rng, MERGED_QKV, tokens, 8, bias=F32, dtype=F32),
        make_call(rng, ONE, tokens, gain=F32, bias=BF16, residual=F16, dtype=F16),
        make_call(rng, PAIR, tokens, gate="silu", bias=BF16, residual=F32, dtype=F32),
        *(make_call(rng, PAIR, tokens, gate=gate, gain=BF16) for gate in GATES),
        make_call(rng, MERGED_PAIR, tokens, gate="gelu_tanh", bias=F32),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 256])
def test_a_large_models_sizes(rng, tokens):
    scheme = Scheme("int4", 128)
    qkv = [(0, 0, 4096), (1, 0, 1024), (2, 0, 1024)], [4096, 1024, 1024]
    pair = [(0, 0, 4864), (0, 4864, 4864)], [9728]
    check(
        make_call(rng, qkv, tokens, 4096, scheme, gain=BF16),
        make_call(rng, pair, tokens, 896, scheme, gain=BF16, gate="silu"),
        make_call(rng, ([(0, 0, 1024)], [1024]), tokens, 14336, scheme, residual=BF16),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("k", [pytest.param(50_008, marks=pytest.mark.sanitizer), 2**19 + 8])
def test_a_norm_of_long_tokens(rng, k):
    """Both outlast the ring. Two tokens of the longer do not fit in shared memory."""
    pair = [(0, 0, 5), (1, 0, 5)], [5, 5]
    check(*(make_call(rng, pair, m, k, gain=BF16, gate="silu", residual=BF16) for m in (1, 2)))


def test_a_token_of_nan_spoils_no_other(rng):
    operands, options, _ = make_call(rng, PAIR, gain=BF16, gate="silu")
    call = jax.jit(lambda operands: fused_matmul(operands, options)[0])
    spoiled = operands.x.copy()
    spoiled[1] = np.nan
    clean, y = np.asarray(call(operands)), np.asarray(call(operands._replace(x=spoiled)))
    assert np.isnan(float64(y[1])).all()
    assert_same_bits(y[::2], clean[::2])
