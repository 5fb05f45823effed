"""`matmul` refuses bad arguments at trace time, and names them."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxq
from jaxq._src.array.transform import InputTransform
from oracle import ACTIVATIONS, F32, FORMATS, LARGEST_CODES, abstract_qarray


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("x", "bias", "error", "message"),
    [
        (ones(2, 99), None, ValueError, r"x has shape \(2, 99\).*\[\.\.\., 100\](?!;)"),
        (ones(2, 128), None, ValueError, r"x has shape \(2, 128\)"),  # K with its padding.
        (ones(2, 40), None, ValueError, "transposed"),
        (ones(), None, ValueError, r"x has shape \(\)"),
        (ones(2, 100, dtype=np.int32), None, TypeError, "x must .* got int32"),
        (ones(2, 100, dtype=bool), None, TypeError, "x must .* got bool"),
        (ones(2, 100, dtype=np.complex64), None, TypeError, "x must .* got complex64"),
        (ones(2, 100), ones(48), ValueError, r"bias has shape \(48,\)"),
        (ones(2, 100), ones(2, 40), ValueError, r"bias has shape \(2, 40\)"),
        (ones(2, 100), ones(40, dtype=np.int32), TypeError, "bias must"),
    ],
)
def test_bad_arrays(x, bias, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(jaxq.matmul, x, abstract_qarray((100, 40)), bias)


@pytest.mark.parametrize("x", ["text", None, {}])
def test_x_that_is_no_array(x):
    with pytest.raises(TypeError, match="x must be an array"):
        jaxq.matmul(x, abstract_qarray((100, 40)))


def test_swapped_arguments():
    with pytest.raises(TypeError, match=r"qw must be a QArray.*jaxq\.quantize"):
        jaxq.matmul(abstract_qarray((100, 40)), ones(2, 100))


def test_integer_result():
    multiply = functools.partial(jaxq.matmul, out_dtype=np.int32)
    with pytest.raises(TypeError, match="out_dtype must"):
        jax.eval_shape(multiply, ones(2, 100), abstract_qarray((100, 40)))


def test_stack_that_does_not_broadcast():
    with pytest.raises(ValueError, match=r"leading axes of x, \(2, 5, 100\)"):
        jax.eval_shape(jaxq.matmul, ones(2, 5, 100), abstract_qarray((3, 100, 40)))


VALID_PAIRS = "int8 weights take 'int8', 'int16'; int4 .* 'int8', 'int4', 'fp8'; fp8 .* 'fp8'"


@pytest.mark.parametrize("format", FORMATS)
def test_other_pairs_list_the_valid_ones(format):
    qw = abstract_qarray((100, 40), format)
    for activations in [*LARGEST_CODES, "float", "int3", "", np.int8, True]:
        if activations not in ACTIVATIONS[format]:
            for function in (jaxq.matmul, jaxq.explain):
                with pytest.raises(ValueError, match=f"activations=.* {format} .*{VALID_PAIRS}"):
                    function(ones(2, 100), qw, activations=activations)


@pytest.mark.parametrize(
    ("format", "dtype", "options", "error", "message"),
    [
        ("int8", np.uint8, {}, TypeError, "x must .* int8 or int16, got uint8"),
        ("int8", jax.numpy.int4, {}, TypeError, "x must .* got int4"),
        ("int4", np.int16, {}, ValueError, f"an int16 x cannot .* int4 weights.*{VALID_PAIRS}"),
        ("fp8", np.int8, {}, ValueError, "an int8 x cannot be used with fp8 weights"),
        ("int4", np.int8, {"activations": "int4"}, ValueError, "int8 x is already quantized"),
        ("int8", F32, {"x_scale": 1.0}, ValueError, "x_scale is only for .* x is float32"),
        ("int8", F32, {"x_scale": 1.0, "activations": "int8"}, ValueError, "x_scale is only for"),
        ("int8", np.int8, {"x_scale": ones(100)}, ValueError, r"\(\), \(2,\) or \(2, 1\)"),
        ("int8", np.int8, {"x_scale": ones(1, 2)}, ValueError, r"x_scale has shape \(1, 2\)"),
        ("int8", np.int8, {"x_scale": 2}, TypeError, "x_scale must have a floating-point dtype"),
    ],
)
def test_bad_integer_x_or_x_scale(format, dtype, options, error, message):
    with pytest.raises(error, match=message):
        jaxq.matmul(ones(2, 100, dtype=dtype), abstract_qarray((100, 40), format), **options)


def test_integer_x_with_an_input_transform():
    qw = dataclasses.replace(abstract_qarray((64, 40)), transform=InputTransform(hadamard_block=4))
    with pytest.raises(ValueError, match="input transform, which an int8 x cannot go through"):
        jaxq.matmul(ones(2, 64, dtype=np.int8), qw)
