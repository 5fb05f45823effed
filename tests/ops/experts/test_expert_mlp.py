"""`expert_mlp` against float64, on whichever back end runs the tests, and its arguments."""

import re

import jax
import numpy as np
import pytest

import jaxq
from expert_cases import check_layer, random_call, random_layer
from jaxq._src.runtime import native
from oracle import BF16, F16, F32, SUB1, Scheme, abstract_qarray, normal

SIZES = E, K, H, N = 6, 136, 48, 72
MIXED = Scheme("int8", -1), Scheme("nf4", 64), Scheme("int4", 16, False)


@pytest.mark.parametrize(
    ("tokens", "dtype", "options"),
    [
        (1, BF16, {"out_dtype": F32}),
        (37, F32, {"apart": True, "schemes": MIXED, "bias": F32, "gate": "gelu"}),
        (5, F32, {"gate": "gelu_tanh"}),
        (20, F16, {"interleaved": True, "clamp": (1.7, 0.9), "bias": F16}),
        (20, F32, {"activations": "int8", "schemes": (Scheme(), Scheme("int8", -1))}),
        (3, F32, {"schemes": (Scheme(), SUB1)}),
    ],
    ids=["one-token", "apart", "gelu_tanh", "gpt-oss", "int8", "sub1"],
)
def test_against_float64(rng, tokens, dtype, options):
    check_layer(rng, random_layer(rng, SIZES, **options), tokens, 3, dtype)


def test_odd_widths_in_plain_jax(rng):
    with jaxq.use_kernel("dequantize"):
        check_layer(rng, random_layer(rng, (3, 37, 11, 5), bias=F32), 4, 2, F32)


@pytest.mark.parametrize(("tokens", "top"), [((0,), 2), ((2,), 0), ((), 1)])
def test_empty_calls_and_a_lone_token(rng, tokens, top):
    layer = random_layer(rng, SIZES)
    call = random_call(rng, layer, tokens, top, F32)
    layer.check(layer.run(*call, *layer.arrays), *call)


def test_wide_choices_do_not_wrap_into_range(rng):
    layer = random_layer(rng, SIZES)
    x, _, weights = random_call(rng, layer, (), 1, F32)
    assert not np.any(layer.run(x, np.int64([2**32 + 1]), weights, *layer.arrays))


@pytest.mark.parametrize("tokens", [1, 512, "m"])
def test_on_cuda_it_is_one_call(tokens):
    (m,) = jax.export.symbolic_shape(str(tokens))
    arrays = [
        jax.ShapeDtypeStruct((m, width), t) for width, t in ((256, F32), (8, "int32"), (8, F32))
    ]
    matrices = abstract_qarray((64, 256, 256)), abstract_qarray((64, 128, 256), "int8")
    if reason := native.obstacle("cuda"):
        pytest.skip(reason)
    export = jax.export.export(
        jax.jit(jaxq.expert_mlp), platforms=["cuda"], disabled_checks=jaxq.export.disabled_checks()
    )
    text = export(*arrays, *matrices).mlir_module()
    assert re.findall(r"custom_call @(jaxq_\w+)", text) == [native.target("expert_mlp")]
    assert not re.search(r"stablehlo\.(sort|gather|reduce)", text)


def test_bad_arguments(rng):
    layer = random_layer(rng, SIZES)
    (gate_up, down), _ = layer.arrays
    x, choices, weights = random_call(rng, layer, (4,), 2, F32)
    half, bias = abstract_qarray((E, K, H)), normal(rng, (E, H))
    good = {"x": x, "choices": choices, "weights": weights, "gate_up": gate_up, "down": down}
    for change, error, message in [
        ({"x": choices}, TypeError, "x must"),
        ({"x": x[:, 1:]}, ValueError, rf"need \({E}, {K - 1}, {2 * H}\)"),
        ({"x": x[0, 0]}, ValueError, "scalar"),
        ({"choices": weights}, TypeError, "choices must have an integer dtype"),
        ({"choices": choices[1:]}, ValueError, r"needs \[4, top\]"),
        ({"weights": weights[:, 1:]}, ValueError, "weights has shape"),
        ({"gate_up": x}, TypeError, "gate_up"),
        ({"gate_up": [half] * 3}, ValueError, "got 3 items"),
        ({"gate_up": (half, gate_up)}, ValueError, "for each"),
        ({"gate_up": (half, half), "interleaved": True}, ValueError, "not a pair"),
        ({"gate_up": (half, half), "gate_up_bias": bias}, ValueError, "must be a pair"),
        ({"gate_up_bias": bias}, ValueError, "gate_up_bias has shape"),
        ({"down": abstract_qarray((H, N))}, ValueError, r"down must be a stack"),
        ({"down_bias": bias}, ValueError, "down_bias has shape"),
        ({"gate": "relu"}, ValueError, "gate must be one of"),
        ({"clamp": (1, 0)}, ValueError, "two positive numbers"),
        ({"clamp": (1, 7), "gate": "gelu"}, ValueError, "only for the gate 'silu'"),
        ({"activations": "int16"}, ValueError, "cannot be used with int4"),
        ({"out_dtype": np.int32}, TypeError, "out_dtype"),
    ]:
        with pytest.raises(error, match=message):
            jaxq.expert_mlp(**good | change)
