"""The fused call against float64: its kernel on a GPU, and its separate calls elsewhere."""

import math

import jax
import numpy as np
import pytest

from jaxq._src.ops.fused.operands import Operands, Options, Part
from jaxq._src.ops.fused.primitive import fused_matmul
from oracle import (
    BF16,
    F16,
    F32,
    SCHEMES,
    Scheme,
    assert_same_bits,
    float64,
    normal,
    random_weights,
    random_x,
    tolerance,
)

GATES = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
EPSILON = 0.25  # Large enough to show.
# For each part: its matrix, its first channel and its channels. Then each matrix's N.
ONE = [(0, 0, 77)], [77]
QKV = [(0, 0, 200), (1, 0, 33), (2, 0, 64)], [200, 33, 64]
MERGED_QKV = [(0, 0, 128), (0, 128, 32), (0, 160, 23)], [183]
PAIR = [(0, 0, 137), (1, 0, 137)], [137, 137]
MERGED_PAIR = [(0, 144, 144), (0, 0, 144)], [288]
RAGGED_PAIR = [(0, 0, 40), (0, 40, 40)], [300]  # Its second part starts inside a tile.


def make_call(rng, layout, tokens=3, k=328, scheme=None, *, x_dtype=BF16, dtype=BF16, **has):
    """The operands, the options and the exact results. `has` names the dtypes of what it has."""
    parts, widths = layout
    weights = [random_weights(rng, (k, n), scheme) for n in widths]
    x, gate, offset = random_x(rng, (tokens, k), x_dtype), has.get("gate"), has.get("offset", 0.0)

    def draw(name, *shape):
        return normal(rng, shape, has[name]) if name in has else None

    biases = tuple(draw("bias", n) if place != 2 else None for place, (*_, n) in enumerate(parts))
    gain, residual = draw("gain", k), draw("residual", tokens, parts[0][2])
    rows = float64(x)
    if gain is not None:
        rows /= np.sqrt(np.square(rows).mean(-1, keepdims=True) + EPSILON)
        rows *= float64(gain) + offset
    exact = [
        rows @ weights[matrix].dense[:, first : first + n] + (0 if bias is None else float64(bias))
        for (matrix, first, n), bias in zip(parts, biases, strict=True)
    ]
    exact = [GATES[gate](exact[0]) * exact[1]] if gate else exact
    exact = exact if residual is None else [exact[0] + float64(residual)]
    options = Options(
        tuple(Part(*part, dtype) for part in parts),
        BF16,
        "auto",
        gate or "none",
        dtype if gate or residual is not None else None,
        EPSILON,
        offset,
    )
    return Operands(x, tuple(one.qw for one in weights), biases, gain, residual), options, exact


def check(*calls):
    """In one program, since compiling takes longer than running."""
    operands, options, exacts = zip(*calls, strict=True)
    found = jax.jit(lambda operands: list(map(fused_matmul, operands, options)))(operands)
    for own, ys, exact in zip(options, found, exacts, strict=True):
        for y, expected in zip(ys, exact, strict=True):
            assert (y.shape, y.dtype) == (expected.shape, own.parts[0].dtype)
            error = np.abs(float64(y) - expected)
            allowed = tolerance(BF16) * (1 if own.gate == "none" else 2)  # One for each factor.
            sizes = np.linalg.norm(expected, axis=-1)
            assert (np.linalg.norm(error, axis=-1) <= allowed * sizes).all(), own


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


def test_a_token_of_nan_spoils_no_other(rng):
    operands, options, _ = make_call(rng, PAIR, gain=BF16, gate="silu")
    call = jax.jit(lambda operands: fused_matmul(operands, options)[0])
    spoiled = operands.x.copy()
    spoiled[1] = np.nan
    clean, y = np.asarray(call(operands)), np.asarray(call(operands._replace(x=spoiled)))
    assert np.isnan(float64(y[1])).all()
    assert_same_bits(y[::2], clean[::2])
