"""Each CUDA kernel, forced with `use_kernel`, so that one card tests those of all the others."""

import itertools

import numpy as np
import pytest

import cases
import jaxq
from cases import FLOAT_AND_QUANTIZED, USUAL_SCHEMES, random_call
from code_products import native_only, rounded_in_plain_jax, scaled_integers_over_stacks
from jaxq._src.runtime import native
from oracle import (
    BF16,
    F16,
    F32,
    FORMATS,
    FP4_FORMATS,
    INT8,
    INT16,
    SCHEMES,
    WITHOUT_ZEROS,
    Call,
    Scheme,
    check_calls,
    normal,
    random_weights,
)

pytestmark = pytest.mark.gpu

KERNELS = ["decode", "wgmma", "mma", "dp4a"]
MAIN_PAIRS = [("int4", None), ("int8", None), ("int4", "int8"), ("int8", "int8"), ("fp8", "fp8")]
MAIN_PAIRS += [("int2", None), ("ternary", None), ("ternary", "int8")]
MAIN_PAIRS += [(format, None) for format in ("int3", "int5", "int6", "lut4", "mxfp4", "nvfp4")]
SCALED_PAIRS = [(format, "int8") for format in ("int8", "int4", "int2", "ternary")]
SCALED_PAIRS += [("int4", "fp8"), ("fp8", "fp8")]

every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def check(kernel, calls):
    architecture, _, _, has_wgmma = native.cuda_device()
    if (kernel in ("decode", "mma") and architecture < 75) or (kernel == "wgmma" and not has_wgmma):
        pytest.skip(f"this card cannot run {kernel}")
    if kernel == "wgmma":
        calls = [call for call in calls if call.activations != "int16" and call.x.dtype != INT16]
    check_calls([call._replace(kernel=kernel) for call in calls])


def schemes_of(format, kinds):
    """Those of the (group size, symmetric) that the format has."""
    return [
        Scheme(format, group_size, symmetric)
        for group_size, symmetric in kinds
        if symmetric or format not in WITHOUT_ZEROS
        if group_size != -1 or format not in FP4_FORMATS
    ]


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


@pytest.mark.sanitizer
@every_kernel
def test_a_few_small_calls(rng, kernel):
    """K is long enough for most pipelines to reuse their stages."""
    m = 9 if kernel == "decode" else 19
    kinds = [
        (1104, Scheme("int4", 32, False), None),
        (1101, Scheme("int8", -1), "int8"),
        (1101, Scheme("fp8", -1), "fp8"),
        (1101, Scheme("int2", 64, False), None),
        (1104, Scheme("ternary", 128), None),
        (1101, Scheme("ternary", 128), "int8"),
        (1101, Scheme("int3", 16, False), None),
        (1104, Scheme("int6", 16), None),
        (1101, Scheme("lut4", 32), None),
        (1101, Scheme("nvfp4", 16), None),
    ]
    check(kernel, [random_call(rng, random_weights(rng, (k, 19), s), m, a) for k, s, a in kinds])


@pytest.mark.parametrize("k", [pytest.param(50_001, marks=pytest.mark.sanitizer), 2**20 + 1])
def test_decode_encodes_long_tokens_itself(rng, k):
    """Both outlast the ring. Two tokens of the longer do not fit in shared memory."""
    kinds = [
        (Scheme("int4", 128), None, F32),
        (Scheme("nf4", 64), None, BF16),
        (Scheme("ternary", 128), "int8", BF16),
        (Scheme("int8", -1), "int8", BF16),
        (Scheme("fp8", -1), "fp8", F32),
    ]
    calls = []
    for scheme, activations, dtype in kinds:
        weights = random_weights(rng, (k, 5), scheme)
        calls += [random_call(rng, weights, m, activations, dtype) for m in (1, 2)]
    check("decode", calls)


@pytest.mark.sanitizer
@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
def test_small_calls_in_each_tile(rng, kernel):
    """A stack gives each tile a block of its own, and so the widest tile that its tokens fill."""
    weights = random_weights(rng, (70, 900, 16), Scheme("int4", 128))
    calls = [random_call(rng, weights, m) for m in (20, 60, 90, 120, 170, 250)]
    check(kernel, calls + [random_call(rng, weights, m, "int8") for m in (120, 190)])


@every_kernel
@pytest.mark.parametrize("format", FORMATS)
def test_every_scheme_and_input(rng, kernel, format):
    few, many = (5, 13) if kernel == "decode" else (21, 150)
    aligned = cases.every_input(rng, format, many, 384, 144)
    check(kernel, native_only(cases.every_input(rng, format, few, 333, 90) + aligned))


@every_kernel
@pytest.mark.parametrize(
    "make_calls",
    [
        cases.every_bias_and_result,
        cases.stacks,
        cases.forms_of_x_scale,
        rounded_in_plain_jax,
        scaled_integers_over_stacks,
    ],
)
def test_other_operands(rng, kernel, make_calls):
    check(kernel, make_calls(rng, 35))


@every_kernel
def test_stacks_of_every_format(rng, kernel):
    """Each matrix has its own scales and, in lut4, its own table. Blocks may take several."""
    calls, dtypes = [], itertools.cycle([BF16, F16, F32])
    for format in FORMATS:
        weights = random_weights(rng, (3, 200, 41), Scheme(format, 16, format in WITHOUT_ZEROS))
        calls += [random_call(rng, weights, m, None, next(dtypes)) for m in (2, 35)]
    tables = random_weights(rng, (300, 72, 24), Scheme("lut4"))
    check(kernel, calls + [random_call(rng, tables, 19, None, next(dtypes)) for _ in range(3)])


@every_kernel
def test_huge_activations_and_tiny_weights(rng, kernel):
    """The result is in range, though x times a code times a group's stored scale is not."""
    matrices = [random_weights(rng, (200, 40), scheme, 1e-6) for scheme in USUAL_SCHEMES.values()]
    calls = [
        Call((normal(rng, (m, 200)) * 1e32).astype(dtype), weights)
        for weights, (m, dtype) in itertools.product(matrices, [(2, F32), (11, F32), (11, BF16)])
    ]
    check(kernel, calls)


@every_kernel
@pytest.mark.parametrize("make_calls", cases.AWKWARD)
def test_awkward_input(rng, kernel, make_calls):
    check(kernel, make_calls(rng, 11 if kernel == "decode" else 18))


@every_kernel
def test_tokens_around_the_tile_sizes(rng, kernel):
    calls = []
    for format, activations in FLOAT_AND_QUANTIZED:
        weights = random_weights(rng, (200, 40), USUAL_SCHEMES[format])
        calls += [
            random_call(rng, weights, m, activations) for m in [1, *around(8, 16, 32, 64, 128, 256)]
        ]
    check(kernel, calls)


@every_kernel
def test_every_token_tile_with_every_kind_of_scale(rng, kernel):
    kinds = [
        (-1, True),
        (-1, False),
        (128, False),
        (32, False),
        (64, True),
        (16, True),
        (16, False),
    ]
    dtypes = itertools.cycle([F32, F16, BF16, F32])
    calls = []
    for format, activations in FLOAT_AND_QUANTIZED:
        for scheme in schemes_of(format, kinds):
            weights = random_weights(rng, (260, 24), scheme)
            calls += [
                random_call(rng, weights, m, activations, next(dtypes)) for m in (50, 100, 250)
            ]
    check(kernel, native_only(calls))


@every_kernel
@pytest.mark.parametrize("axis", ["channels", "inputs"])
def test_matrices_around_the_tile_sizes(rng, kernel, axis):
    if axis == "channels":
        shapes = [(136, n) for n in [1, *around(16, 128, 256)]]
    else:
        shapes = [(k, 24) for k in [1, *around(32, 64, 128)]]
    m = 10 if kernel == "decode" else 33
    calls = []
    for shape, format in itertools.product(shapes, FORMATS):
        weights = random_weights(rng, shape, USUAL_SCHEMES[format])
        kinds = [kind for kind in cases.inputs_of(format) if kind[1] in (BF16, INT8, INT16)]
        calls += [random_call(rng, weights, m, *kind) for kind in kinds]
    check(kernel, native_only(calls))


# Few tiles, so that blocks split K; and many, so that a persistent block takes several.
FEW_TILES = [(100, 2100, 130), (33, 4096, 260)]
MANY_TILES = [(300, 200, 9000), (1030, 300, 4500), (2100, 1100, 2200)]


@every_kernel
@pytest.mark.parametrize(("m", "k", "n"), FEW_TILES)
def test_long_sums_in_few_tiles(rng, kernel, m, k, n):
    calls = []
    for scheme in [*USUAL_SCHEMES.values(), Scheme("int4", 32, False), Scheme("int6", 16, False)]:
        weights = random_weights(rng, (k, n), scheme)
        kinds = [
            kind for kind in cases.inputs_of(scheme.format) if kind[0] is None or kind[1] == BF16
        ]
        calls += [random_call(rng, weights, m, *kind) for kind in kinds]
    check(kernel, native_only(calls))


@pytest.mark.parametrize(
    ("m", "tokens"), [(20, 32), (60, 64), (90, 96), (120, 128), (170, 176), (250, 256)]
)
@pytest.mark.parametrize("format", FORMATS)
def test_each_wgmma_tile_overlaps_its_stages_safely(rng, format, m, tokens):
    """Each loop decodes while the last product runs. The stack gives every tile a whole block."""
    # The matrices share one x, since the reference would spend most of its time on many.
    calls, x = [], normal(rng, (m, 520))
    for scheme in schemes_of(format, [(-1, True), (128, True), (64, False), (16, True)]):
        weights = random_weights(rng, (100, 520, 16), scheme)
        calls += [Call(x.astype(dtype), weights, out_dtype=F32) for dtype in (BF16, F16)]
    if native.cuda_device()[1::2] == (132, True):
        with jaxq.use_kernel("wgmma"):
            plans = [jaxq.explain(call.x, call.weights.qw) for call in calls[:2]]
        assert any(f"tiles have {tokens} tokens" in plan for plan in plans)
    check("wgmma", calls)


@pytest.mark.parametrize(("m", "tokens"), [(120, 128), (190, 192), (380, 192)])
@pytest.mark.parametrize(("format", "activations"), SCALED_PAIRS)
def test_each_wgmma_tile_scales_its_groups_sums(rng, format, activations, m, tokens):
    calls, x = [], normal(rng, (m, 900), BF16)
    for scheme in schemes_of(format, [(128, True), (128, False)]):
        weights = random_weights(rng, (66, 900, 200), scheme)
        calls.append(Call(x, weights, activations=activations, out_dtype=F32))
    if native.cuda_device()[1::2] == (132, True):
        with jaxq.use_kernel("wgmma"):
            plan = jaxq.explain(x, calls[0].weights.qw, activations=activations)
        assert f"tiles have {tokens} tokens by 128 channels" in plan
    check("wgmma", calls)


@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
@pytest.mark.parametrize(
    ("m", "n"), [(17, 4400), (57, 3000), (125, 2100), (170, 2100), (250, 3000)]
)
def test_blocks_that_share_k_add_up_their_sums(rng, kernel, m, n):
    """With a ragged last tile, and results that are stored in pairs and singly."""
    calls = []
    for format, activations in [("int4", None), ("int8", "int8"), ("int4", "int8")]:
        weights = random_weights(rng, (8200, n - (format == "int8")), USUAL_SCHEMES[format])
        call = random_call(rng, weights, m, activations, out_dtype=F32 if activations else BF16)
        calls.append(call._replace(bias=normal(rng, weights.codes.shape[1])))
    if native.cuda_device()[1] == 132:
        with jaxq.use_kernel(kernel if native.cuda_device()[3] else "mma"):
            assert "K is split" in jaxq.explain(calls[0].x, calls[0].weights.qw)
    check(kernel, calls)


@pytest.mark.parametrize(
    ("kernel", "m", "k", "n"),
    [
        (kernel, *shape)
        for shape in MANY_TILES
        for kernel in KERNELS
        if kernel in ("wgmma", "mma") or shape == MANY_TILES[0]
    ],
)
def test_many_tiles(rng, kernel, m, k, n):
    formats = dict(MAIN_PAIRS)
    matrices = {format: random_weights(rng, (k, n), USUAL_SCHEMES[format]) for format in formats}
    check(
        kernel,
        [
            random_call(rng, matrices[format], m, kind, out_dtype=None)
            for format, kind in MAIN_PAIRS
        ],
    )


@pytest.mark.parametrize(("format", "activations"), [("int4", None), ("int4", "int8")])
def test_pairs_of_blocks_share_the_activations(rng, format, activations):
    """Only long calls do. The last pairs split K, and the tiles at both edges are short."""
    weights = random_weights(rng, (4100, 4090), USUAL_SCHEMES[format])
    call = random_call(rng, weights, 3300, activations)
    if native.cuda_device()[1::2] == (132, True):
        plan = jaxq.explain(call.x, weights.qw, activations=activations)
        assert "pairs of blocks" in plan
        assert "K is split" in plan
    check("wgmma", [call])


# XLA compiles a program for each of these, so they are few. test_activations.py has the rest.
@pytest.mark.parametrize(
    "scheme", [Scheme("int4", 32, False), Scheme("int8", -1), Scheme("fp8", 128)], ids=str
)
def test_dequantize(rng, scheme):
    weights = random_weights(rng, (333, 90), scheme)
    kinds = [kind for kind in cases.inputs_of(scheme.format) if kind[0] is None or kind[1] == BF16]
    check("dequantize", [random_call(rng, weights, 21, *kind) for kind in kinds])


def test_dequantize_every_format(rng):
    """One shape and three dtypes, so that XLA compiles only three dots."""
    matrices = [random_weights(rng, (2, 333, 90), scheme) for scheme in SCHEMES]
    dtypes = itertools.cycle([BF16, F16, F32])
    check("dequantize", [random_call(rng, w, 21, None, next(dtypes)) for w in matrices])


def test_dequantize_keeps_the_range_of_bfloat16(rng):
    """On Turing the dot is in float16."""
    calls = []
    for magnitude, token_sizes in [(1e-6, [1e32, 1e-20, 1]), (1e6, [1e-30, 1e20, 0])]:
        weights = random_weights(rng, (333, 90), Scheme("int4", 32, False), magnitude)
        x = normal(rng, (21, 333)) * np.resize(token_sizes, (21, 1))
        x[3, 5], x[4, 0] = np.nan, np.inf
        calls.append(Call(x.astype(BF16), weights, out_dtype=F32))
    check("dequantize", calls)


def test_dequantize_rounds_as_the_kernels_do(rng):
    check("dequantize", cases.ties(rng, 18)[-3:] + cases.exact_integer_sums(rng, 18)[-2:])
