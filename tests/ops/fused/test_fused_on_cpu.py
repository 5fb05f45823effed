"""The CPU's fused call, which takes float32, any number of tokens, and quantized activations."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from accelerated import launches
from cpu_cases import on_cpu  # noqa: F401
from fused_cases import GATES, MERGED_PAIR, MERGED_QKV, ONE, PAIR, QKV, check, make_call
from jaxq._src.ops.fused.primitive import fused_matmul
from jaxq._src.ops.fused.unfused import unfused
from oracle import BF16, F16, F32, Scheme, assert_same_bits, float64

in_float32 = functools.partial(make_call, x_dtype=F32, dtype=F32, multiplied_as=F32)


@pytest.mark.parametrize("tokens", [1, 5, 270])
def test_every_layout_and_gate(rng, tokens):
    calls = [
        in_float32(rng, QKV, tokens, 333, Scheme("int6", 16), gain=BF16, bias=F16),
        in_float32(rng, MERGED_QKV, tokens, 7, Scheme("int8", -1, False), gain=F32, offset=1.0),
        in_float32(rng, ONE, tokens, 520, Scheme("mxfp4", 32), gain=F32, residual=BF16),
        *(in_float32(rng, PAIR, tokens, gate=gate, bias=F32, residual=F32) for gate in GATES),
        make_call(rng, MERGED_PAIR, tokens, gate="silu", gain=BF16),
        make_call(rng, ONE, tokens, x_dtype=F16, dtype=F16, multiplied_as=F16, gain=F16),
    ]
    check(*calls)
    for operands, options, _ in calls[::3]:
        text = jax.jit(fused_matmul, static_argnums=1).lower(operands, options).as_text()
        assert launches(text) == ["fused_matmul"]
        assert "rsqrt" not in text


@pytest.mark.parametrize("gate", GATES)
def test_a_gate_over_its_whole_range(rng, gate):
    operands, options, _ = in_float32(rng, PAIR, 1, gate=gate, bias=F32)
    inputs = np.float32([*np.linspace(-12, 12, 129), -1e30, -200, -88, -1e-20, 0, 89, 200, 1e30])
    operands = operands._replace(x=0 * operands.x, biases=(inputs, np.ones_like(inputs)))
    (y,) = fused_matmul(operands, options)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(y[0], GATES[gate](float64(inputs)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("scheme", [Scheme("int4", 32), Scheme("int8", -1), Scheme("nf4")], ids=str)
def test_quantized_activations_give_the_bits_of_separate_matmuls(rng, tokens, scheme):
    operands, options, _ = in_float32(rng, QKV, tokens, scheme=scheme, bias=F32)
    options = dataclasses.replace(options, activations="int8")
    both = jax.jit(lambda operands: (fused_matmul(operands, options), unfused(operands, options)))
    for together, apart in zip(*both(operands), strict=True):
        assert_same_bits(together, apart)


def test_activations_are_quantized_after_the_norm(rng):
    operands, options, (exact,) = in_float32(rng, PAIR, 20, gate="silu", gain=F32)
    options = dataclasses.replace(options, activations="int8")
    (y,), (apart,) = (
        fused_matmul(operands, options),
        jax.jit(unfused, static_argnums=1)(operands, options),
    )
    # The norm's last bit can change a code that is near a tie, but only in a rare token.
    errors = np.linalg.norm(y - apart, axis=1) / np.linalg.norm(exact, axis=1)
    assert (
        np.quantile(errors, 0.8) < 1e-5 < 1e-3 < np.linalg.norm(y - exact) / np.linalg.norm(exact)
    )
