"""`dot_product_attention` against float64, on any back end."""

import functools

import jax
import numpy as np
import pytest

import attention_cases as cases
from attention_cases import check, gaussian, run_alone
from jaxq._src.ops.attention.exact import exact_attention
from jaxq._src.ops.attention.operands import Operands, Options
from oracle import BF16, F16, F32

# Compiling is what costs, so the tests share these shapes, and vary the values and the lengths.
SETTINGS = {
    "full-fp8": {"dim": 128, "heads": (4, 2), "dtype": BF16, "pv": "fp8"},
    "causal-f16": {"dim": 64, "heads": (2, 2), "dtype": F16, "pv": "f16", "causal": True},
}


@pytest.fixture(params=SETTINGS)
def call(request, rng):
    lengths = {"q_lengths": [270, 270, 70], "kv_lengths": [300, 300, 131]}
    return gaussian(rng, 270, 300, batch=3, **lengths, **SETTINGS[request.param])


def test_gaussian_inputs(call):
    check(call, run_alone(call))


def test_keys_with_a_large_shared_offset(rng, call):
    call = cases.with_key_offset(rng, call)
    check(call, run_alone(call))


def test_awkward_lengths(call):
    for q_lengths, kv_lengths in [
        ([1, 63, 65], [1, 63, 65]),
        ([65, 129, 2**31 - 1], [63, 128, 2**31 - 1]),
        ([0, 9, 200], [9, 0, 257]),
        ([-1, 9, 0], [9, -(2**31), 0]),
    ]:
        short = call.but(q_lengths=q_lengths, kv_lengths=kv_lengths).padded_with(np.nan)
        check(short, run_alone(short))


def test_padding_changes_no_bit(call):
    assert len({run_alone(padded).tobytes() for padded in cases.paddings(call)}) == 1


def test_all_zero_inputs(call):
    for zeroed in cases.zero_inputs(call):
        check(zeroed, run_alone(zeroed))


def test_huge_logits_stay_finite(call):
    for huge in cases.huge_logits(call):
        assert np.isfinite(run_alone(huge).astype(F32)).all()


@pytest.mark.parametrize("pv", ["fp8", "f16"])
def test_one_large_logit_among_many_equal_ones(pv):
    call = cases.long_tail(pv=pv)
    cases.check_long_tail(call, run_alone(call))


def test_exact_attention_in_float16_keeps_a_long_tail():
    call = cases.long_tail()
    call = call.but(q=call.q[:1], k=call.k[:1], v=call.v[:1])
    options = Options(1 / 2, False, "f16", "auto")
    attend = jax.jit(functools.partial(exact_attention, options=options, on_gpu=True))
    cases.check_long_tail(call, np.asarray(attend(Operands(*call.arrays()))))


@pytest.mark.parametrize(("dim", "value_dim"), [(128, 40), (24, 128)])
def test_values_of_another_width(rng, dim, value_dim):
    lengths = {"q_lengths": [270, 270, 70], "kv_lengths": [300, 300, 131]}
    call = gaussian(rng, 270, 300, batch=3, heads=(4, 2), dim=dim, **lengths)
    call = cases.with_value_width(rng, call, value_dim)
    check(call, run_alone(call))


def test_nan_in_a_query_spoils_only_its_own_result(call):
    expected = run_alone(call).astype(F32)
    call.q[1, 7, 1, 3] = expected[1, 7, 1] = np.nan
    np.testing.assert_array_equal(run_alone(call).astype(F32), expected)


def test_later_tokens_change_a_causal_result_only_by_rounding(rng):
    call = gaussian(rng, 270, 300, batch=3, **SETTINGS["causal-f16"])
    call = call.but(q_lengths=[270] * 3, kv_lengths=[300] * 3)
    before = run_alone(call)[:, :100]
    for array in (call.q, call.k, call.v):
        array[:, 100:] = rng.standard_normal(array[:, 100:].shape)
    assert 0 < cases.relative_l1(run_alone(call)[:, :100], np.float64(before)) < 0.02


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (1, 1, {"scale": 0.0}),
        (63, 65, {"dim": 80, "scale": -0.1, "pv": "f16"}),
        (65, 63, {"dim": 8, "dtype": F16, "causal": True}),
        (1000, 1000, {"causal": True}),
    ],
)
def test_awkward_shapes(rng, queries, keys, options):
    call = gaussian(rng, queries, keys, **options)
    check(call, run_alone(call))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_arrays(rng, batch, queries, keys):
    call = gaussian(rng, queries, keys, batch=batch)
    np.testing.assert_array_equal(run_alone(call), np.zeros_like(call.q), strict=True)


def test_the_exact_path_keeps_the_promises_about_padding(call):
    """Short queries on a GPU take it, and so does any call on an old one."""
    call = call.but(q_lengths=[270, 9, 70], kv_lengths=[300, 0, 131]).padded_with(np.nan)
    options = Options(call.q.shape[-1] ** -0.5, call.causal, call.pv, "auto")
    result = jax.jit(functools.partial(exact_attention, options=options))(Operands(*call.arrays()))
    check(call, np.asarray(result), with_model=False)
    assert cases.relative_l1(result, cases.exact(call)) < 0.005
