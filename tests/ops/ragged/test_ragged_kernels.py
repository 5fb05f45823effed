"""`ragged_dot` on each CUDA kernel, forced with `use_kernel`."""

import itertools

import pytest

import ragged_cases
from jaxq._src.runtime import native
from oracle import BF16, DTYPES, F32, Scheme, random_weights, random_x
from ragged_cases import INT32, SCHEMES, Ragged, check_ragged, random_sizes

pytestmark = pytest.mark.gpu

TILE_KERNELS = ["decode", "wgmma", "mma", "dp4a"]

every_kernel = pytest.mark.parametrize("kernel", [*TILE_KERNELS, "gather"])


def schemes_of(kernel):
    """Skips the test if this card cannot run the kernel."""
    architecture, _, _, has_wgmma = native.cuda_device()
    if (kernel in ("decode", "mma") and architecture < 75) or (kernel == "wgmma" and not has_wgmma):
        pytest.skip(f"this card cannot run {kernel}")
    return [scheme for name, scheme in SCHEMES.items() if (name == "sub1") == (kernel == "gather")]


def check(rng, kernel, make_calls, *arguments):
    calls = [call for scheme in schemes_of(kernel) for call in make_calls(rng, scheme, *arguments)]
    check_ragged(calls, kernel)


@pytest.mark.sanitizer
@every_kernel
def test_a_few_small_calls(rng, kernel):
    schemes = schemes_of(kernel)
    routings = [[2, 0, 17], [-3, 1, 4], [18, INT32.max, 1]]
    calls = [
        Ragged(random_x(rng, (19, k), dtype), random_weights(rng, (3, k, 19), scheme), routings)
        for scheme, (k, dtype) in zip(schemes[::2], itertools.cycle([(264, BF16), (261, F32)]))
    ]
    check_ragged(calls, kernel)


@every_kernel
def test_awkward_sizes(rng, kernel):
    check(rng, kernel, ragged_cases.awkward_sizes, (1, 2, 7, 16, 45, 150, 9))


@every_kernel
def test_every_dtype(rng, kernel):
    check(rng, kernel, ragged_cases.every_dtype, 13 if kernel == "decode" else 70)


@every_kernel
def test_many_experts(rng, kernel):
    check(rng, kernel, ragged_cases.many_experts)


@every_kernel
def test_groups_around_the_tiles(rng, kernel):
    check(rng, kernel, ragged_cases.groups_around_the_tiles, DTYPES)


@every_kernel
def test_experts_without_rows_do_not_matter(rng, kernel):
    check(rng, kernel, ragged_cases.idle_experts_of_nan)


@pytest.mark.parametrize("kernel", TILE_KERNELS)
def test_every_kind_of_scale(rng, kernel):
    schemes_of(kernel)
    kinds = [("int4", 32, False), ("int4", -1, True), ("int8", 64, False), ("fp8", 128, True)]
    kinds += [("int4", 16, False), ("int8", 16, True), ("int2", 16, False), ("ternary", 16, True)]
    kinds += [("fp8", 16, True), ("int3", 16, False), ("int6", -1, False), ("lut4", -1, True)]
    calls = [
        call for kind in kinds for call in ragged_cases.awkward_sizes(rng, Scheme(*kind), (45, 7))
    ]
    check_ragged(calls, kernel)


@every_kernel
def test_long_sums_and_many_tiles(rng, kernel):
    """Blocks split K where the tiles are few, and take several where they are many."""
    schemes = [s for s in schemes_of(kernel) if s.format in ("int4", "lut4", "mxfp4", "sub1")]
    sizes, calls = [((3, 4100, 130), (2, 8, 100)), ((12, 200, 2100), (8, 700))], []
    for scheme, (shape, tokens) in itertools.product(schemes, sizes):
        weights = random_weights(rng, shape, scheme)
        for m in tokens:
            routings = [random_sizes(rng, shape[0], m), random_sizes(rng, shape[0], m // 2)]
            calls.append(Ragged(random_x(rng, (m, shape[1]), BF16), weights, routings, F32))
    check_ragged(calls, kernel)
