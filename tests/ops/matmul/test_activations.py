"""The values of `matmul` with quantized activations and with an integer x."""

import dataclasses

import jax
import numpy as np
import pytest

import cases
import jaxq
from cases import USUAL_SCHEMES, random_call
from code_products import native_only, rounded_in_plain_jax, scaled_integers_over_stacks
from jaxq._src.array.transform import InputTransform
from jaxq._src.formats.activations import quantize_groups
from oracle import (
    BF16,
    CODE_PRODUCT_FORMATS,
    E4M3,
    F32,
    FORMATS,
    INT8,
    INT16,
    INTEGER_DTYPES,
    LARGEST_CODES,
    MANY_TOKENS,
    PAIRS,
    WITHOUT_ZEROS,
    Call,
    Scheme,
    assert_same_bits,
    check_calls,
    random_weights,
    random_x,
    run_calls,
)

cpu_only = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="test_cuda_kernels.py runs these calls on a GPU"
)


def in_plain_jax(calls):
    return [call._replace(kernel="dequantize") for call in calls]


@cpu_only
@pytest.mark.parametrize("format", FORMATS)
def test_every_scheme_and_input(rng, format):
    check_calls(native_only(cases.every_input(rng, format, 5, 333, 90)))


def test_weights_without_a_kernel_for_the_activations(rng):
    calls = rounded_in_plain_jax(rng, 9)
    assert {call.activations for call in calls} == set(LARGEST_CODES)
    check_calls(calls + in_plain_jax(calls[-1:]))


def test_scaled_integers_over_stacks(rng):
    check_calls(scaled_integers_over_stacks(rng, 5))


@cpu_only
@pytest.mark.parametrize(
    "make_calls",
    [*cases.AWKWARD, cases.every_bias_and_result, cases.stacks, cases.forms_of_x_scale],
)
def test_awkward_input_and_other_operands(rng, make_calls):
    check_calls(make_calls(rng, 9))


@cpu_only
@pytest.mark.parametrize("make_calls", [*cases.AWKWARD, cases.forms_of_x_scale])
def test_plain_jax(rng, make_calls):
    check_calls(in_plain_jax(make_calls(rng, 9)))


@cpu_only
def test_plain_jax_on_stacks(rng):
    check_calls(in_plain_jax(call for call in cases.stacks(rng, 9) if call.x.dtype != F32))


@pytest.mark.parametrize("activations", LARGEST_CODES)
def test_plain_jax_gives_the_specified_codes_at_every_magnitude(rng, activations):
    x = (rng.uniform(-1, 1, (20000, 4)) * 2 ** rng.uniform(-100, 127, (20000, 1))).astype(F32)
    x[:, 1] = x[:, 0] / 2  # Near a tie, where the first is the peak.
    largest = np.float32(LARGEST_CODES[activations])
    steps = x * (largest / np.abs(x).max(axis=1, keepdims=True))
    codes, _ = jax.jit(quantize_groups, static_argnums=1)(x, activations)
    np.testing.assert_array_equal(
        codes, steps.astype(E4M3).astype(F32) if activations == "fp8" else np.rint(steps)
    )


@pytest.mark.parametrize(("format", "activations"), PAIRS)
def test_any_number_of_tokens(rng, format, activations):
    weights = random_weights(rng, (200, 70), USUAL_SCHEMES[format])
    calls = [random_call(rng, weights, m, activations) for m in (0, 1, 16, 17, MANY_TOKENS)]
    shapes = [(200,), (2, 3, 200)]
    check_calls(calls + [calls[0]._replace(x=random_x(rng, shape, BF16)) for shape in shapes])


@pytest.mark.parametrize("format", [*CODE_PRODUCT_FORMATS, "nvfp4"])
def test_a_token_ignores_its_batch(rng, format):
    schemes = [USUAL_SCHEMES[format], Scheme(format, 32, format in WITHOUT_ZEROS)]
    kinds = [(kind, BF16) for name, kind in PAIRS if name == format]
    kinds += [(None, dtype) for dtype in INTEGER_DTYPES[format]]
    batches = [slice(None), slice(15, 16), slice(1, 6), slice(3, 12)]
    matrices = [random_weights(rng, (2100, 150), scheme) for scheme in schemes]
    wholes = [
        random_call(rng, w, 16, *kind)._replace(x_scale=None) for w in matrices for kind in kinds
    ]
    results = iter(
        run_calls([call._replace(x=call.x[rows]) for call in wholes for rows in batches])
    )
    for call in wholes:
        whole = next(results)
        for rows in batches[1:]:
            assert_same_bits(next(results), whole[rows], f"{call}, tokens {rows}")


def test_x_scale_broadcasts_with_x_against_a_stack(rng):
    weights = random_weights(rng, (2, 1, 70, 20), Scheme("int8", -1))
    check_calls(
        [
            Call(
                random_x(rng, (*batch, 70), INT8),
                weights,
                x_scale=np.array(rng.uniform(1, 2, batch), F32),
            )
            for batch in [(), (4,), (3, 4), (2, 3, 4), (5, 1, 1, 2)]
        ]
    )


def test_an_integer_x_may_name_its_own_type_and_a_python_scale(rng):
    call = Call(random_x(rng, (3, 70), INT8), random_weights(rng, (70, 20)), x_scale=np.array(0.25))
    assert call.mismatch(jaxq.matmul(call.x, call.weights.qw, None, "int8", 0.25)) is None


def test_activations_are_quantized_after_the_input_transform(rng):
    weights, x = random_weights(rng, (96, 20)), random_x(rng, (3, 96), F32)
    permutation = rng.permutation(96).astype(np.int32)
    qw = dataclasses.replace(weights.qw, transform=InputTransform(permutation))
    y = jax.jit(lambda x, qw: jaxq.matmul(x, qw, activations="int4"))(x, qw)
    assert Call(x[:, permutation], weights, activations="int4").mismatch(y) is None


@cpu_only
def test_x64_and_strict_dtype_promotion(rng):
    matrices = {
        format: random_weights(rng, (90, 40), Scheme(format, 64, format in WITHOUT_ZEROS))
        for format in FORMATS
    }
    kinds = [("int4", "int8", np.float64), ("fp8", "fp8", BF16), ("int8", None, INT16)]
    calls = [random_call(rng, matrices[format], 3, *kind) for format, *kind in kinds]
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        check_calls([*calls, *in_plain_jax(calls)])
