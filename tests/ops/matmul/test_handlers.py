"""The FFI handlers, called without the checks that `matmul` makes first."""

import jax
import numpy as np
import pytest

from code_products import FLOAT_ONLY_SCHEMES
from jaxq._src.formats.scales import HALF_HEADROOM
from jaxq._src.runtime import native
from oracle import (
    DTYPES,
    F16,
    F32,
    FEW_SCHEMES,
    Scheme,
    assert_product,
    float64,
    normal,
    random_weights,
    tolerance,
)

ABSENT = np.zeros(0, F32)
DEFAULTS = {"activations": "float", "kernel": "auto"}
INT8_X = {"x": np.zeros((2, 100), np.int8), "activations": "int8"}


def weight_operands(qw):
    names = "codes", "channel_scales", "group_scales", "zeros"
    return dict(zip(names, qw._handler_operands(), strict=True))


def overwrite(operation, out, qw, *operands, **attributes):
    """Calls a handler with `out` as the memory of its result."""
    operands = [*weight_operands(qw).values(), *operands, out]
    result = jax.ShapeDtypeStruct(out.shape, out.dtype)
    call = jax.ffi.ffi_call(
        native.target(operation), result, input_output_aliases={len(operands) - 1: 0}
    )
    return call(*operands, format=qw.format, group_size=np.int64(qw.group_size), **attributes)


@pytest.mark.parametrize(("k", "n"), [(1, 1), (100, 33), (2880, 1000)])
def test_matmul_writes_every_element(rng, k, n):
    weights = random_weights(rng, (k, n))
    inputs = [normal(rng, (m, k), dtype) for dtype in DTYPES for m in (1, 7, 9, 16)]
    outputs = [np.full((len(x), n), np.nan, x.dtype) for x in inputs]

    @jax.jit
    def run(inputs, outputs, qw):
        pairs = zip(inputs, outputs, strict=True)
        return [overwrite("matmul", out, qw, x, ABSENT, ABSENT, **DEFAULTS) for x, out in pairs]

    for y, x in zip(run(inputs, outputs, weights.qw), inputs, strict=True):
        assert_product(y, x, weights.dense)


@pytest.mark.sanitizer
@pytest.mark.parametrize("shape", [(333, 90), (2, 136, 17)])
def test_dequantize_writes_every_element(rng, shape):
    dtypes = [F32] if jax.default_backend() == "cpu" else DTYPES
    schemes = [*FEW_SCHEMES, Scheme("fp8"), Scheme("ternary", 16), *FLOAT_ONLY_SCHEMES]
    matrices = [random_weights(rng, shape, scheme) for scheme in schemes]
    outputs = [np.full(matrices[0].dense.mT.shape, np.nan, dtype) for dtype in dtypes]

    @jax.jit
    def run(outputs, qws):
        return [[overwrite("dequantize", out, qw) for out in outputs] for qw in qws]

    for results, weights in zip(run(outputs, [w.qw for w in matrices]), matrices, strict=True):
        for result in results:
            dense = float64(result).mT
            if result.dtype == F16:  # The caller applies its channel scales.
                dense = dense * float64(weights.qw.channel_scales)[..., None, :] / HALF_HEADROOM
            # A zero can cancel a code, so the error is relative to the largest weight.
            allowed = tolerance(result.dtype) * np.abs(weights.dense).max()
            np.testing.assert_allclose(dense, weights.dense, rtol=0, atol=allowed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codes": np.zeros((1, 3, 128), np.uint32)}, r"codes has shape \[1, 3, 128\]"),
        ({"codes": np.zeros((2, 3, 128), np.int32)}, "codes has the wrong dtype"),
        ({"channel_scales": np.zeros(40, F16)}, "channel_scales has the wrong dtype"),
        ({"channel_scales": np.zeros((), F32)}, "channel_scales must have shape"),
        ({"channel_scales": np.zeros(0, F32)}, "K and N must be"),
        ({"channel_scales": np.zeros((3, 40), F32)}, "x must have shape"),
        ({"group_scales": np.zeros(0, F16)}, "group_scales has shape"),
        ({"zeros": np.zeros((4, 40), F16)}, "zeros has shape"),
        ({"x": np.zeros((2, 200), F32)}, "codes has shape"),
        ({"x": np.zeros((2, 100), np.int32)}, "x must be"),
        ({"x": np.zeros((), F32)}, "x must have shape"),
        ({"bias": np.zeros(39, F32)}, "bias has shape"),
        ({"bias": np.zeros(40, np.int32)}, "bias must be"),
        ({"x_scale": None}, "the call has too few operands"),
        ({"x_scale": np.ones((), F32)}, "x_scale needs an integer x"),
        (INT8_X | {"x_scale": np.ones(3, F32)}, "x_scale has shape"),
        (INT8_X | {"x_scale": np.ones(2, F16)}, "x_scale has the wrong dtype"),
        (INT8_X | {"activations": "int4"}, "an int8 x needs int8 activations"),
        ({"x": np.zeros((2, 100), np.int16)}, "an int16 x needs int16 activations"),
        pytest.param({"activations": "int16"}, "activations does not suit", marks=pytest.mark.gpu),
        ({"activations": "int3"}, "activations is unknown"),
        ({"activations": None}, "activations is missing"),
        ({"result": np.zeros((1, 40), F32)}, "the result has shape"),
        ({"result": np.zeros((2, 40), np.int32)}, "the result must be"),
        ({"format": "int7"}, "format is unknown"),
        ({"format": "nf4"}, "levels has the wrong dtype"),
        ({"format": "mxfp4"}, "group_scales has the wrong dtype"),
        ({"format": "int8"}, "codes has shape"),
        ({"format": None}, "format is missing"),
        ({"group_size": np.int64(48)}, "group_size must be"),
        ({"group_size": np.int64(64)}, "group_scales has shape"),
        ({"operation": "dequantize"}, "codes has shape"),
        ({"operation": "dequantize", "result": np.zeros((39, 100), F32)}, "the result has shape"),
        ({"operation": "dequantize", "result": np.zeros(100, F32)}, "the result must have shape"),
    ],
)
def test_bad_calls_return_an_error(rng, change, message):
    qw = random_weights(rng, (100, 40), Scheme(symmetric=False)).qw
    operands = weight_operands(qw) | {"x": np.zeros((2, 100), F32), "bias": np.zeros(40, F32)}
    operands["x_scale"] = ABSENT
    attributes = {"format": "int4", "group_size": np.int64(32)} | DEFAULTS
    operands, attributes = (
        {name: new for name, old in good.items() if (new := change.get(name, old)) is not None}
        for good in (operands, attributes)
    )
    target = native.target(change.get("operation", "matmul"))
    call = jax.ffi.ffi_call(target, change.get("result", np.zeros((2, 40), F32)))
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jaxq: {message}"):
        call(*operands.values(), **attributes).block_until_ready()
