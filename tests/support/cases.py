"""Lists of calls that every implementation of `matmul` must get right."""

import itertools

import numpy as np

from oracle import (
    ACTIVATIONS,
    ALL_SCHEMES,
    BF16,
    CODE_BITS,
    DTYPES,
    E4M3,
    F16,
    F32,
    FORMATS,
    INT8,
    INT16,
    INTEGER_DTYPES,
    LARGEST_CODES,
    PAIRS,
    WITHOUT_ZEROS,
    Call,
    Scheme,
    Weights,
    normal,
    random_weights,
    random_x,
)

USUAL_SCHEMES = {
    "int4": Scheme("int4", 128),
    "int8": Scheme("int8", -1),
    "fp8": Scheme("fp8", -1),
    "int2": Scheme("int2", 128),
    "ternary": Scheme("ternary", 128),
    "int3": Scheme("int3", 128),
    "int5": Scheme("int5", 128),
    "int6": Scheme("int6", 128),
    "nf4": Scheme("nf4", 64),
    "lut4": Scheme("lut4", 32),
    "mxfp4": Scheme("mxfp4", 32),
    "nvfp4": Scheme("nvfp4", 16),
}
FLOAT_AND_QUANTIZED = [(format, None) for format in FORMATS] + PAIRS


def inputs_of(format):
    """Every (activations, dtype of x) that the format takes."""
    floats = itertools.product([None, *ACTIVATIONS[format]], DTYPES)
    return [*floats, *((None, dtype) for dtype in INTEGER_DTYPES[format])]


def random_call(rng, weights, m, activations=None, dtype=BF16, out_dtype=F32):
    """The default result, float32, hides no error in its rounding."""
    *stack, k, _ = weights.codes.shape
    x, x_scale = random_x(rng, (*stack, m, k), dtype), None
    if dtype in (INT8, INT16):
        x_scale = (rng.uniform(1, 3, (*stack, m)) / np.iinfo(dtype).max).astype(F32)
    return Call(x, weights, None, out_dtype, activations, x_scale)


def unit_weights(codes, format):
    return Weights(codes, np.ones((1, codes.shape[1]), F32), None, Scheme(format, -1))


def every_input(rng, format, m, k, n, schemes=ALL_SCHEMES):
    matrices = [random_weights(rng, (k, n), s) for s in schemes if s.format == format]
    return [random_call(rng, w, m, *kind) for w in matrices for kind in inputs_of(format)]


def every_bias_and_result(rng, m):
    kinds = [("int4", None, BF16), ("int8", "int8", F16), ("fp8", "fp8", F32), ("int8", None, INT8)]
    calls = []
    for (format, activations, dtype), n in itertools.product(kinds, [75, 144]):
        weights = random_weights(rng, (160, n), USUAL_SCHEMES[format])
        for index, out_dtype in enumerate([*DTYPES, None]):
            call = random_call(rng, weights, m, activations, dtype, out_dtype)
            calls.append(call._replace(bias=normal(rng, n, DTYPES[(index + n) % 3])))
    return calls


def stacks(rng, m):
    calls = []
    schemes = Scheme("int4", 64, False), Scheme("int8", -1), Scheme("fp8", 128), Scheme("lut4")
    for scheme in schemes:
        weights, bias = random_weights(rng, (3, 201, 41), scheme), normal(rng, (3, 41))
        kinds = [kind for kind in inputs_of(scheme.format) if kind[1] != F16]
        calls += [random_call(rng, weights, m, *kind)._replace(bias=bias) for kind in kinds]
    return calls


def forms_of_x_scale(rng, m):
    weights = random_weights(rng, (2, 150, 40), Scheme("int8", 64, False))
    calls = [random_call(rng, weights, m, dtype=dtype, out_dtype=None) for dtype in (INT8, INT16)]
    return [
        call._replace(x_scale=x_scale)
        for call in calls
        for x_scale in (None, np.array(-0.37, F32), call.x_scale[..., None].astype(BF16))
    ]


def awkward_tokens(rng, m):
    """Needs 7 tokens. Their sizes differ so much that only the check of each element counts."""
    calls = []
    for index, (format, activations) in enumerate(FLOAT_AND_QUANTIZED):
        schemes = [USUAL_SCHEMES[format], Scheme(format, 32, format in WITHOUT_ZEROS)]
        for scheme, dtype in zip(schemes, [BF16, F32][:: (-1) ** index], strict=True):
            weights = random_weights(rng, (205, 40), scheme)
            call = random_call(rng, weights, m, activations, dtype)
            call.x[0] = 0
            call.x[1, 0], call.x[3, -1] = np.nan, -np.inf  # Next to the ends of tokens 0 and 4.
            call.x[2, :128] = 0
            call.x[4] *= 1e-20
            call.x[5] *= 1e20
            call.x[6] *= 0.01
            call.x[6, 130] = 1e5
            calls.append(call)
    return calls


def small_float16(rng, m):
    """The reciprocals of these scales overflow float16."""
    x = np.resize(np.array([[0, 0, 0.1, 0.1], [6e-8, 0, -2e-7, 0], [6e4, 1, 0, -6e4]], F16), (m, 4))
    return [
        Call(x, random_weights(rng, (4, 20), USUAL_SCHEMES[format]), None, F32, activations)
        for format, activations in PAIRS
    ]


def peaks_below_the_least_scale(rng, m):
    x = (normal(rng, (m, 100)) * 2.0**-114).astype(F32)
    return [
        Call(x, random_weights(rng, (100, 20), USUAL_SCHEMES[format], 1e12), None, F32, activations)
        for format, activations in PAIRS
    ]


def ties(rng, m):
    """Halfway cases, whose codes the identity matrix shows one by one."""
    halfway = {
        "int4": np.arange(-6.5, 7),
        "int8": np.arange(-126.5, 127),
        "int16": np.arange(-300.5, 300),
        "fp8": np.outer(np.arange(-31, 32, 2), 2.0 ** np.arange(-10, 4)).ravel(),
    }
    calls = []
    for format, activations in PAIRS:
        x = rng.choice(halfway[activations], (m, 64))
        x[:, 5] = LARGEST_CODES[activations]
        x[1::2] *= rng.uniform(1, 2, (m // 2, 1))  # Then the division's last bit decides.
        identity = unit_weights(np.eye(64, dtype=E4M3 if format == "fp8" else INT8), format)
        calls.append(Call(x.astype(F32), identity, activations=activations))
    return calls


def every_fp8_code(rng, m):
    codes = np.delete(np.arange(256, dtype=np.uint8), [127, 255]).view(E4M3)
    weights = unit_weights(np.stack([rng.permutation(codes) for _ in range(m)]), "fp8")
    kinds = inputs_of("fp8")
    return [Call(np.eye(m, dtype=dtype), weights, None, F32, kind) for kind, dtype in kinds]


def sums_that_overflow_int32(rng, m):
    calls = []
    for k, dtype in [(131072, INT8), (4096, INT16)]:
        weights = unit_weights(np.full((k, 3), -128, INT8), "int8")
        calls += [
            Call(np.full((m, k), np.iinfo(dtype).min, dtype), weights, exact=True),
            Call(np.full((m, k), -1, BF16), weights, None, F32, dtype.name),
        ]
    longer = unit_weights(np.full((140001, 3), -128, INT8), "int8")
    return [*calls, Call(np.full((m, 140001), -1, BF16), longer, None, F32, "int8")]


def exact_integer_sums(rng, m):
    """The operands are positive, so that the sums pass 2^24 and a second rounding would show."""
    calls = []
    for format, k in itertools.product(["int4", "int8"], [100, 4100, 65536]):
        limit = 2 ** (CODE_BITS[format] - 1)
        weights = unit_weights(rng.integers(limit // 2, limit, (k, 17), INT8), format)
        for dtype in INTEGER_DTYPES[format]:
            x = random_x(rng, (m, k), dtype)
            x[1:] &= np.iinfo(dtype).max
            calls.append(Call(x, weights, exact=True))
    return calls


def extreme_weights(rng, m):
    calls = []
    for format, activations in FLOAT_AND_QUANTIZED:
        for magnitude, x_magnitude in [(1e-8, 1e4), (1e6, 1e-3)]:
            weights = random_weights(rng, (200, 40), USUAL_SCHEMES[format], magnitude)
            weights.scales[:, 5] = 0
            x = (rng.uniform(-1, 1, (m, 200)) * x_magnitude).astype(F16)
            calls.append(Call(x, weights, activations=activations))
    return calls


AWKWARD = [
    awkward_tokens,
    small_float16,
    peaks_below_the_least_scale,
    ties,
    every_fp8_code,
    sums_that_overflow_int32,
    exact_integer_sums,
    extreme_weights,
]
