"""`matmul` refuses bad arguments at trace time, and names them."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from oracle import F32, abstract_qarray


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
