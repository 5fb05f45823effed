"""`dot_product_attention` on each CUDA kernel, forced with `use_kernel`."""

import itertools

import numpy as np
import pytest

import attention_cases as cases
from attention_cases import check, gaussian, run
from gpus import skip_without_attention_kernels
from jaxq._src.ops.attention.lowering import MIN_KERNEL_QUERIES
from jaxq._src.runtime import native
from oracle import BF16, F16, F32

pytestmark = pytest.mark.gpu

# Each is compiled apart.
VARIANTS = [{"dim": dim, "pv": pv} for dim in (64, 128) for pv in ("fp8", "f16")]
every_mask = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


@pytest.fixture(params=["wgmma", "mma"])
def kernel(request):
    architecture, _, _, has_wgmma = native.cuda_device()
    if architecture < 80 or (request.param == "wgmma" and not has_wgmma):
        pytest.skip(f"this card cannot run {request.param}")
    return request.param


def check_calls(calls, kernel):
    results = run(calls, kernel)
    for call, result in zip(calls, results, strict=True):
        check(call, result)
    return results


@pytest.mark.sanitizer
def test_one_small_call(rng, kernel):
    call = gaussian(rng, 200, 930, batch=2, dim=128, q_lengths=[200, 70], kv_lengths=[930, 129])
    check_calls([call], kernel)


@every_mask
def test_every_variant(rng, kernel, causal):
    calls = [
        gaussian(rng, 200, 300, batch=2, heads=(4, 2), dtype=dtype, causal=causal, **variant)
        for variant, dtype in itertools.product(VARIANTS, (BF16, F16))
    ]
    check_calls(calls, kernel)


@every_mask
def test_many_tiles(rng, kernel, causal):
    shapes = [(1000, 1000), (1100, 1024)] if causal else [(200, 1000), (65, 2200)]
    calls = [
        gaussian(rng, *shape, heads=(1, 1), causal=causal, **variant)
        for shape, variant in zip(shapes + shapes[::-1], VARIANTS, strict=True)
    ]
    check_calls(calls, kernel)


@every_mask
def test_awkward_shapes(rng, kernel, causal):
    shapes = [(1, 1), (1, 1000), (1000, 1), (63, 63), (64, 64), (65, 65), (127, 129), (128, 128)]
    shapes += [(129, 127), (191, 65), (192, 192), (193, 256), (385, 63)]
    calls = [
        gaussian(rng, *shape, batch=2, heads=(3, 1), causal=causal, **variant)
        for shape, variant in zip(shapes, itertools.cycle(VARIANTS))
    ]
    check_calls(calls, kernel)


@every_mask
def test_awkward_lengths(rng, kernel, causal):
    calls = [cases.awkward_lengths(rng, heads=(1, 1), causal=causal, **v) for v in VARIANTS]
    one = gaussian(rng, 130, 140, batch=2, causal=causal)
    calls += [one.but(q_lengths=[3, 129]), one.but(kv_lengths=[129, 0])]
    check_calls([call.padded_with(np.nan) for call in calls], kernel)


@every_mask
def test_padding_changes_no_bit(rng, kernel, causal):
    lengths = {"q_lengths": [70, 150, 9], "kv_lengths": [131, 5, 0]}
    calls = [
        padded
        for variant, dtype in [(VARIANTS[1], F16), (VARIANTS[2], BF16)]
        for padded in cases.paddings(
            gaussian(rng, 150, 270, batch=3, dtype=dtype, causal=causal, **lengths, **variant)
        )
    ]
    results = run(calls, kernel)
    for index, result in enumerate(results):
        assert result.tobytes() == results[index // 4 * 4].tobytes(), str(calls[index])


def test_offsets_zeros_scales_and_padded_heads(rng, kernel):
    call = gaussian(rng, 100, 300, dim=128)
    calls = [cases.with_key_offset(rng, call.but(pv=pv)) for pv in ("fp8", "f16")]
    calls += cases.zero_inputs(call)
    calls += [call.but(scale=scale, causal=True) for scale in (0.0, -0.09, 0.02)]
    calls += [gaussian(rng, 100, 140, dim=dim) for dim in (40, 80)]
    calls += [cases.with_value_width(rng, calls[-2], width) for width in (24, 96)]
    check_calls(calls, kernel)


def test_one_large_logit_among_many_equal_ones(kernel):
    calls = [cases.long_tail(pv=pv) for pv in ("fp8", "f16")]
    for call, result in zip(calls, run(calls, kernel), strict=True):
        cases.check_long_tail(call, result)


def test_float32_keeps_the_bits_under_a_key_offset(rng, kernel):
    call = cases.with_key_offset(rng, gaussian(rng, 100, 300, dtype=F32, kv_lengths=[290]), 1000)
    call = call.padded_with(np.nan)
    check(call, run([call], kernel)[0], with_model=False)


def test_huge_logits_stay_finite(rng, kernel):
    calls = [
        huge
        for variant, dtype in zip(VARIANTS, (BF16, BF16, F16, F16), strict=True)
        for huge in cases.huge_logits(gaussian(rng, 140, 270, dtype=dtype, causal=True, **variant))
    ]
    for call, result in zip(calls, run(calls, kernel), strict=True):
        assert np.isfinite(result.astype(F32)).all(), str(call)


def test_the_largest_values_stay_finite(rng, kernel):
    call = gaussian(rng, 70, 140, dtype=F16)
    call = call.but(v=np.full_like(call.v, np.finfo(F16).max))
    check(call, run([call], kernel)[0], with_model=False)


def test_only_long_queries_are_quantized_by_default(rng):
    skip_without_attention_kernels()
    long = gaussian(rng, MIN_KERNEL_QUERIES, 200, heads=(1, 1))
    check_calls([long], "auto")
    short = gaussian(rng, 5, 200, batch=3, q_lengths=[5, 2, 5], kv_lengths=[130, 200, 0])
    short = short.padded_with(np.nan)
    (result,) = run([short])
    check(short, result, with_model=False)
    assert cases.relative_l1(result, cases.exact(short)) < 0.005
