"""Fused calls, and what they mean in float64."""

import math

import jax
import numpy as np

from jaxq._src.ops.fused.operands import Operands, Options, Part
from jaxq._src.ops.fused.primitive import fused_matmul
from oracle import BF16, float64, normal, random_weights, random_x, tolerance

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
        has.get("multiplied_as", BF16),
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
            allowed = tolerance(own.x_dtype) * (
                1 if own.gate == "none" else 2
            )  # One for each factor.
            sizes = np.linalg.norm(expected, axis=-1)
            assert (np.linalg.norm(error, axis=-1) <= allowed * sizes).all(), own
