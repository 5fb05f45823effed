"""Which calls have kernels for their quantized activations, and calls of those that have none."""

import itertools

from cases import USUAL_SCHEMES, random_call
from oracle import (
    ACTIVATIONS,
    BF16,
    CODE_PRODUCT_FORMATS,
    DTYPES,
    FORMATS,
    INT8,
    INT16,
    INTEGER_DTYPES,
    WITHOUT_ZEROS,
    Scheme,
    normal,
    random_weights,
)

# One for each format that has no such kernels at all.
FLOAT_ONLY_SCHEMES = [
    *(Scheme("int3", 128), Scheme("int5", 32, False), Scheme("int6", 16)),
    *(Scheme("nf4", 64), Scheme("lut4", 32), Scheme("mxfp4", 32), Scheme("nvfp4", 16)),
]


def has_code_product(scheme):
    return scheme.format in CODE_PRODUCT_FORMATS and scheme.group_size != 16


def native_only(calls):
    """Without the calls whose x is first rounded in plain JAX, which XLA is slow to compile."""
    return [
        call
        for call in calls
        if has_code_product(call.weights.scheme)
        or (call.activations is None and call.x.dtype not in (INT8, INT16))
    ]


def rounded_in_plain_jax(rng, m):
    """A call for each format, which between them have each kind of activations."""
    calls, dtypes = [], itertools.cycle(DTYPES)
    for index, format in enumerate(FORMATS):
        scheme = USUAL_SCHEMES[format]
        if has_code_product(scheme):
            scheme = Scheme(format, 16, format in WITHOUT_ZEROS)
        elif format == "int5":
            scheme = Scheme(format, -1, False)
        activations = ACTIVATIONS[format][(index + 1) % len(ACTIVATIONS[format])]
        weights = random_weights(rng, (205, 40), scheme)
        call = random_call(rng, weights, m, activations, next(dtypes))
        call.x[0], call.x[1, 0], call.x[3, -1] = 0, float("nan"), float("inf")
        calls.append(call._replace(bias=normal(rng, 40, BF16)))
    return calls


def scaled_integers_over_stacks(rng, m):
    """Each token of each matrix has a scale of its own, and each lut4 matrix a table."""
    schemes = [*USUAL_SCHEMES.values(), Scheme("int4", 16, False), Scheme("int8", 32, False)]
    return [
        random_call(rng, random_weights(rng, (2, 3, 150, 40), scheme), m, dtype=dtype)
        for scheme in schemes
        for dtype in INTEGER_DTYPES[scheme.format]
    ]
