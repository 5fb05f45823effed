"""Random quantized weights, what they mean in float64 NumPy, and the error that jaxq may add."""

import contextlib
import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq._src.array.packing import from_streams
from jaxq._src.formats import dictionary, get_format

BF16, F16, F32 = DTYPES = [np.dtype(dtype) for dtype in (jnp.bfloat16, np.float16, np.float32)]
E4M3, INT8, INT16 = (np.dtype(dtype) for dtype in (jnp.float8_e4m3fn, np.int8, np.int16))
CODE_BITS = {"int4": 4, "int8": 8, "fp8": 8, "int2": 2}  # Those whose codes are plain bit fields.
DENSE_BITS = {"int3": 3, "int5": 5, "int6": 6}
TABLE_FORMATS, FP4_FORMATS = ["nf4", "lut4"], ["mxfp4", "nvfp4"]
# Kernels multiply these by quantized activations, in groups of 32 or more.
CODE_PRODUCT_FORMATS = [*CODE_BITS, "ternary"]
FORMATS = [*CODE_PRODUCT_FORMATS, *DENSE_BITS, *TABLE_FORMATS, *FP4_FORMATS]  # All but sub1.
TILE_K = dict.fromkeys(FORMATS, 64) | {"int2": 128, "ternary": 128}
WITHOUT_ZEROS = ["fp8", "ternary", "sub1", *TABLE_FORMATS, *FP4_FORMATS]
GROUP_SIZES = [16, 32, 64, 128, -1]
MANY_TOKENS = 300  # More than any back end streams the weights for.
ACTIVATIONS = {
    "int4": ["int8", "int4", "fp8"],
    "int8": ["int8", "int16"],
    "fp8": ["fp8"],
    "int2": ["int8"],
    "ternary": ["int8"],
    "sub1": [],
    **{format: ["int8", "int16", "fp8"] for format in DENSE_BITS},
    **{format: ["int8", "fp8"] for format in TABLE_FORMATS + FP4_FORMATS},
}
ALL_PAIRS = [(format, activations) for format in FORMATS for activations in ACTIVATIONS[format]]
PAIRS = [pair for pair in ALL_PAIRS if pair[0] in CODE_PRODUCT_FORMATS]
INTEGER_DTYPES = {
    format: [dtype for dtype in (INT8, INT16) if dtype.name in activations]
    for format, activations in ACTIVATIONS.items()
}
LARGEST_CODES = {"int4": 7, "int8": 127, "int16": 32767, "fp8": 448}

E2M1_LEVELS = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(F32)
NF4_LEVELS = np.array(
    [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
    F32,
)
FIXED_LEVELS = {"nf4": NF4_LEVELS, "mxfp4": E2M1_LEVELS, "nvfp4": E2M1_LEVELS}


class Scheme(NamedTuple):
    format: str = "int4"
    group_size: int = 32
    symmetric: bool = True

    def __str__(self):
        groups = "channel" if self.group_size == -1 else self.group_size
        return f"{self.format}-{groups}-{'symmetric' if self.symmetric else 'zeros'}"


ALL_SCHEMES = [
    Scheme(format, group_size, symmetric)
    for format, group_size, symmetric in itertools.product(FORMATS, GROUP_SIZES, [True, False])
    if symmetric or format not in WITHOUT_ZEROS
    if group_size != -1 or format not in FP4_FORMATS
]
# Every format and every group size, and both kinds of zeros, in a fraction of the time.
SCHEMES = [
    *(Scheme("int4", size, symmetric) for size in GROUP_SIZES for symmetric in (True, False)),
    *(Scheme("int8", 16), Scheme("int8", 32, False), Scheme("int8", 128)),
    *(Scheme("int8", -1), Scheme("int8", -1, False)),
    *(Scheme("fp8", 16), Scheme("fp8", 32), Scheme("fp8", 128), Scheme("fp8", -1)),
    *(Scheme("int2", 16, False), Scheme("int2", 32), Scheme("int2", 64, False)),
    *(Scheme("int2", 128), Scheme("int2", -1, False)),
    *(Scheme("ternary", 16), Scheme("ternary", 64), Scheme("ternary", 128), Scheme("ternary", -1)),
    *(Scheme("int3", 16), Scheme("int3", 128, False), Scheme("int5", 32, False)),
    *(Scheme("int5", -1), Scheme("int6", 16), Scheme("int6", 64, False)),
    *(Scheme("nf4", 64), Scheme("nf4", -1), Scheme("lut4", 16), Scheme("lut4", 32)),
    *(Scheme("mxfp4", 32), Scheme("mxfp4", 128), Scheme("nvfp4", 16), Scheme("nvfp4", 64)),
]
SUB1 = Scheme("sub1", -1)
# Between them, each integer format in groups and per channel, with and without zeros.
FEW_SCHEMES = [
    Scheme("int4", 128, True),
    Scheme("int4", -1, False),
    Scheme("int8", 32, False),
    Scheme("int8", -1, True),
]
LOW_BIT_SCHEMES = [Scheme("int2", 64, False), Scheme("ternary", 128), SUB1]


@dataclasses.dataclass(frozen=True)
class Weights:
    codes: np.ndarray  # [..., K, N]. In a format with a table, the levels themselves.
    scales: np.ndarray  # [..., groups, N]
    zeros: np.ndarray | None
    scheme: Scheme
    levels: np.ndarray | None = None  # lut4's, [..., 16]

    @functools.cached_property
    def dense(self):
        k, group_size = self.codes.shape[-2], self.scheme.group_size
        group = [0] if group_size == -1 else np.arange(k) // group_size
        dense = self.codes.astype(np.float64)
        if self.zeros is not None:
            dense -= self.zeros[..., group, :]
        dense *= self.scales[..., group, :]
        return dense

    @functools.cached_property
    def qw(self):
        """Packed in NumPy, which compiles nothing. test_codes.py holds `from_codes` to it."""
        *_, k, n = self.codes.shape
        format, tile_k = self.scheme.format, TILE_K[self.scheme.format]
        channel_scales, group_scales = self.scales[..., 0, :].copy(), None
        if format in FP4_FORMATS:
            channel_scales, group_scales = _byte_scales(self.scales, format)
        elif self.scheme.group_size != -1:
            channel_scales = _channel_scales(self.scales, self.zeros)
            group_scales = (self.scales / channel_scales[..., None, :]).astype(F16)
        zeros = None if self.zeros is None else self.zeros.astype(F16)
        per_group = [None if leaf is None else _pad(leaf, 1, 16) for leaf in (group_scales, zeros)]
        words = _pack(_pad(self.fields, tile_k, 16), format)
        static = get_format(format), self.scheme.group_size, -k % tile_k, -n % 16
        qw = jaxq.QArray(words, channel_scales, *per_group, None, *static, levels=self.levels)
        return jax.device_put(qw)

    @property
    def fields(self):
        """uint8 [..., K, N]: the codes' bits, or their places in the table."""
        table = FIXED_LEVELS.get(self.scheme.format, self.levels)
        if table is None:
            return self.codes.view(np.uint8)
        bits, fields = self.codes.astype(F32).view(np.int32), np.zeros(self.codes.shape, np.uint8)
        for index in reversed(range(16)):
            fields[bits == table.view(np.int32)[..., index, None, None]] = index
        return fields


class SparseWeights(Weights):
    """sub1. The scales are [..., 2, N]: the sizes of the negative and the positive level."""

    @functools.cached_property
    def dense(self):
        negative, positive = np.split(float64(self.scales), 2, axis=-2)
        return (self.codes > 0) * positive - (self.codes < 0) * negative

    @functools.cached_property
    def qw(self):
        *stack, k, n = self.codes.shape
        symbols = np.array([0, 2, 1], np.uint8)[self.codes].swapaxes(-1, -2).reshape(-1, n, k)
        streams, offsets = zip(*map(encode_rows, symbols), strict=True)
        longest = max(map(len, streams))
        codes = np.stack([np.pad(stream, (0, longest - len(stream))) for stream in streams])
        return jax.device_put(
            from_streams(
                codes=codes.reshape(*stack, longest),
                channel_scales=self.scales[..., 1, :].copy(),
                lows=-self.scales[..., 0, :],
                starts=np.stack(offsets)[:, :-1].reshape(*stack, n),
                k=k,
            )
        )


@functools.cache
def _extensions():
    """[entry, pair] -> the entry that is one pair longer, or -1. The last row is the empty run."""
    index = {entry: code for code, entry in enumerate([*dictionary.entries(), ()])}
    table = np.full((len(index), 9), -1)
    for code, entry in enumerate(dictionary.entries()):
        table[index[entry[:-2]], entry[-2] + 3 * entry[-1]] = code
    return table


def encode_rows(symbols):
    """QMoE's longest-match code of symbols [N, K]: uint16 codes, and int32 offsets [N + 1]."""
    symbols, table = _pad(symbols, 1, 2), _extensions()
    pairs = (symbols[:, ::2] + 3 * symbols[:, 1::2]).T
    ended, entry = np.empty(pairs.shape, np.int32), table[-1, pairs[0]]
    for step, pair in enumerate(pairs[1:]):  # All rows at once.
        longer = table[entry, pair]
        ended[step] = np.where(longer < 0, entry, -1)
        entry = np.where(longer < 0, table[-1, pair], longer)
    ended[-1] = entry
    offsets = np.append(0, (ended >= 0).sum(axis=0).cumsum())
    return ended.T[ended.T >= 0].astype(np.uint16), offsets.astype(np.int32)


def _pad(array, rows, columns):
    *stack, k, n = array.shape
    return np.pad(array, [(0, 0)] * len(stack) + [(0, -k % rows), (0, -n % columns)])


def _channel_scales(scales, zeros):
    reach = np.abs(scales) * (1 if zeros is None else np.maximum(1, np.abs(zeros) / 128))
    peak = reach.max(axis=-2)
    exponent = np.clip(np.frexp(peak)[1] - 15, -126, 126)
    return np.ldexp(np.float32(1), np.where(peak <= 65504, np.minimum(exponent, 0), exponent))


def _byte_scales(scales, format):
    """Each channel's power of two brings its largest scale as near to 448 as it can."""
    peak = float64(scales).max(axis=-2)
    channel_scales = 2.0 ** np.ceil(np.log2(np.maximum(peak / 448, 2.0**-126)))
    sizes = (scales / channel_scales[..., None, :]).astype(F32)
    stored = sizes.view(np.uint32) >> 23 if format == "mxfp4" else sizes.astype(E4M3).view(np.uint8)
    return channel_scales.astype(F32), stored.astype(np.uint8)


def _pack(fields, format):
    if format == "ternary":
        return _pack_digits(fields)
    if format in DENSE_BITS:
        return _pack_densely(fields, DENSE_BITS[format])
    return _pack_words(fields, CODE_BITS.get(format, 4), TILE_K[format], format in TABLE_FORMATS)


def _pack_words(fields, bits, tile_k, pairs_share_bytes=False):
    *stack, k, n = fields.shape
    pairs = 16 // bits
    # [matrix and K tile, vector, c, pair, t, half, N tile, g, r]
    fields = (fields & (2**bits - 1)).reshape(
        -1, bits * tile_k // 256, 2, pairs, 4, 2, n // 16, 8, 2
    )

    def shift(pair, half):
        if pairs_share_bytes:
            return 8 * pair + 4 * half
        return 16 * half + 8 * (pair % 2) + bits * (pair // 2)

    words = sum(
        fields[:, :, :, pair, :, half].astype(np.uint32) << shift(pair, half)
        for pair, half in np.ndindex(pairs, 2)
    )
    return words.transpose(0, 4, 1, 5, 3, 2, 6).reshape(*stack, k // tile_k, n // 16, -1)


def _pack_densely(fields, width):
    bits = 4 if width <= 4 else 8
    wide = _pack_words(fields & (2**width - 1), bits, 64)
    tiles = wide.shape[:-1]
    words = wide.reshape(*tiles, -1, 32, 4).swapaxes(-1, -2).reshape(*tiles, bits, 32)
    stored, every_field = words[..., :width, :].copy(), 0xFFFFFFFF // (2**bits - 1)
    spare = itertools.product(range(width), range(width, bits))
    left_over = itertools.product(range(width, bits), range(width))
    for (carrier, place), (word, bit) in zip(spare, left_over, strict=True):
        stored[..., carrier, :] |= (words[..., word, :] >> bit & every_field) << place
    return stored.reshape(*tiles, -1)


def _pack_digits(fields):
    *stack, k, n = fields.shape
    tiles = (fields + np.uint8(1)).reshape(*stack, k // 128, 128, n // 16, 16).swapaxes(-2, -3)
    lane, byte = np.ogrid[:32, :4]

    def expanded(word):
        """The digits [..., lane, byte] of a word that an 8-bit format would have."""
        inputs = word // 2 * 16 + byte % 2 * 8 + lane % 4 * 2 + byte // 2
        return tiles[..., inputs, lane // 4 * 2 + word % 2].astype(np.uint16)

    values = [sum(expanded(5 * i + n) * 3 ** (4 - n) for n in range(5)) for i in range(3)]
    parts = [((256 * value + 242) // 243).reshape(*tiles.shape[:-2], 128) for value in values]
    parts.append(sum(expanded(15)[..., field] << 2 * field for field in range(4)))
    return np.concatenate(parts, axis=-1).astype(np.uint8, order="C").view(np.uint32)


def sparse_weights(rng, shape, magnitude=None, share_of_zeros=0.885):
    """sub1 weights. The share of zeros may be an array, such as one for each channel."""
    *stack, k, n = shape
    codes = rng.choice(np.array([-1, 1], INT8), shape) * (rng.random(shape) >= share_of_zeros)
    sizes = rng.uniform(1, 5, (*stack, 2, n)) * (magnitude or k**-0.5)
    return SparseWeights(codes, sizes.astype(F32), None, SUB1)


def random_weights(rng, shape, scheme=None, magnitude=None):
    """Weights of about the given magnitude, by default K^-0.5, which jaxq can store exactly."""
    scheme = scheme or Scheme()
    if scheme.format == "sub1":
        return sparse_weights(rng, shape, magnitude)
    *stack, k, n = shape
    groups = (*stack, 1 if scheme.group_size == -1 else -(-k // scheme.group_size), n)
    codes, limit, levels = _random_codes(rng, shape, scheme.format)
    mantissas = (rng.uniform(0.5, 2.5, groups) * rng.choice([-1, 1], groups)).astype(F16)
    if scheme.format == "mxfp4":
        mantissas = 2.0 ** rng.integers(-1, 2, groups)
    elif scheme.format == "nvfp4":
        mantissas = np.abs(mantissas).astype(E4M3)
    unit = 2.0 ** round(np.log2((magnitude or k**-0.5) / limit))
    zeros = (rng.uniform(-0.4, 0.4, groups) * limit).astype(F16).astype(F32)
    scales = (mantissas.astype(np.float64) * unit).astype(F32)
    return Weights(codes, scales, None if scheme.symmetric else zeros, scheme, levels)


def _random_codes(rng, shape, format):
    """The codes, about their largest size, and lut4's tables, which are in no order."""
    if format == "lut4":
        levels = rng.uniform(-4, 4, (*shape[:-2], 16)).astype(F32)
        codes = np.take_along_axis(levels[..., None, :], rng.integers(16, size=shape), axis=-1)
        return codes, 4, levels
    if format in FIXED_LEVELS:
        return rng.choice(FIXED_LEVELS[format], shape), float(FIXED_LEVELS[format].max()), None
    limit = 1 if format == "ternary" else 2 ** ((CODE_BITS | DENSE_BITS)[format] - 1)
    codes = rng.integers(-limit, limit, shape, np.int8, endpoint=format == "ternary")
    if format == "fp8":
        codes = np.where(codes & 127 == 127, codes - 1, codes).view(E4M3)  # All but NaN.
    return codes, limit, None


def weights_of(qw):
    """For QArrays that `quantize` made. test_codes.py checks `to_codes` itself."""
    codes, scales, zeros = jax.device_get(jax.jit(jaxq.to_codes)(qw))
    kind = SparseWeights if qw.format == "sub1" else Weights
    scheme = Scheme(qw.format, qw.group_size, zeros is None)
    return kind(codes, scales, zeros, scheme, jax.device_get(qw.levels))


def normal(rng, shape, dtype=F32):
    return rng.standard_normal(shape).astype(dtype)


def random_x(rng, shape, dtype):
    """Integers of the whole range, or floats whose size differs by token and along K."""
    if dtype in (INT8, INT16):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    by_token, by_input = (
        rng.uniform(0.3, 3, (*shape[:-1], 1)),
        1.5 + np.sin(np.arange(shape[-1]) / 29),
    )
    return (rng.standard_normal(shape) * by_token * by_input).astype(dtype)


def quantize_activations(x, activations, group_size):
    """The float64 values that x stands for, once it is quantized in float32."""
    k, largest = x.shape[-1], np.float32(LARGEST_CODES[activations])
    size = k if group_size == -1 else group_size
    x = x.astype(F32)
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, k, size), axis=-1)
    peaks = np.maximum(peaks, np.float32(2.0**-110))[..., np.arange(k) // size]
    steps = x * (largest / peaks)
    codes = steps.astype(E4M3) if activations == "fp8" else np.rint(steps)
    return float64(codes) * float64(peaks / largest)


def float64(array):
    return np.asarray(array).astype(np.float64)


def tolerance(dtype, platform=None):
    """The relative error that the manual promises: two roundings in the type that multiplies."""
    in_float32 = 1e-5 if (platform or jax.default_backend()) == "cpu" else 1e-3
    return {BF16: 8e-3, F16: 1e-3}.get(np.dtype(dtype), in_float32)


def _rounding_reach(x, w, bias, exact, roundings):
    """How far each output can move, for each unit of relative error in the terms of its sum.

    The sum of the terms' magnitudes is the worst case, but in a long sum it dwarfs the result.
    Roundings of x, of a scale and of a scaled weight are nearly independent, with a deviation of
    half a unit at most, so they add up as squares. Four times that root is eight deviations.
    Two errors do not average out: one that all terms share, which follows the result, and that of
    equal weights, which round alike and so follow the mean of x.
    """
    sizes = np.abs(w)
    worst = np.abs(x) @ sizes * (roundings / 2)
    independent = 4 * np.sqrt(np.square(x) @ np.square(w))
    mean = np.abs(x.sum(axis=-1, keepdims=True)) / max(x.shape[-1], 1)
    alike = mean @ sizes.sum(axis=-2, keepdims=True)
    return np.minimum(worst, independent + np.abs(exact) + alike) + np.abs(bias)


def _ulp(values, dtype):
    info = jnp.finfo(dtype)
    _, exponent = np.frexp(np.maximum(np.abs(values), float(info.tiny)))
    return np.ldexp(float(info.eps), exponent - 1)


def product_mismatch(y, x, w, bias=None, platform=None, has_table=False):
    """How y differs from x @ w + bias by more than rounding can explain, or None."""
    platform = platform or jax.default_backend()
    allowed = max(tolerance(x.dtype, platform), tolerance(y.dtype, platform))
    x, w = float64(x), np.asarray(w, np.float64)
    product = x @ w
    bias = 0 if bias is None else float64(bias)
    exact = product + bias
    if y.shape != exact.shape:
        return f"shape {y.shape}, not {exact.shape}"

    # Tensor cores truncate their float32 sum after every 16 inputs, so a long one drifts to zero.
    drift = 0 if platform == "cpu" else x.shape[-1] / 16 * 2.0**-25
    actual = float64(y)
    error = np.abs(actual - exact)
    # A GPU also rounds a table's levels, and float32 x beside them. Only a short sum shows that.
    roundings = 4 if has_table and platform != "cpu" else 2
    bound = (allowed + drift) * _rounding_reach(x, w, bias, product, roundings)
    right = error <= bound
    if not right.all():
        right = error <= bound + _ulp(exact, y.dtype)
    # Over many outputs the deviations average out, and the promise itself must hold.
    distance, size = np.linalg.norm(error), np.linalg.norm(exact)
    if right.all() and (y.size < 256 or distance <= allowed * size):
        return None
    return f"L2 error {distance / (size or 1):.1e}" + _locate(~right, actual, exact)


def _locate(wrong, actual, expected):
    if not wrong.any():
        return ""
    places = np.argwhere(wrong)
    box = ", ".join(f"{a}..{b}" for a, b in zip(places.min(0), places.max(0), strict=True))
    first = tuple(places[0])
    return f", {len(places)} wrong in [{box}], first {actual[first]:.9g} for {expected[first]:.9g}"


def assert_product(y, x, w, bias=None, label=""):
    """Asserts that y is x @ w + bias, within the error promised for the dtypes of x and y."""
    mismatch = product_mismatch(y, x, w, bias)
    call = f"{x.dtype}{list(x.shape)} @ {list(w.shape)} -> {y.dtype}"
    assert mismatch is None, f"{label} {call}: {mismatch}"


def assert_same_bits(actual, expected, label=""):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype, label
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits), label, strict=True)


class Call(NamedTuple):
    x: np.ndarray
    weights: Weights
    bias: np.ndarray | None = None
    out_dtype: np.dtype | None = None
    activations: str | None = None
    x_scale: np.ndarray | None = None
    kernel: str | None = None
    exact: bool = False  # The result must be the exact product, rounded once.

    def __str__(self):
        *stack, k, n = self.weights.codes.shape
        parts = [
            self.kernel,
            self.weights.scheme,
            self.activations and f"as {self.activations}",
            f"x={self.x.dtype}{list(self.x.shape[:-1])} K={k} N={n}",
            stack and f"stack={stack}",
            self.bias is not None and f"bias={self.bias.dtype}",
            self.x_scale is not None and f"x_scale={list(self.x_scale.shape)}",
            self.out_dtype is not None and f"out={np.dtype(self.out_dtype)}",
        ]
        return " ".join(str(part) for part in parts if part)

    def effective_x(self):
        """What the weights are multiplied by. In float64 it earns no tolerance of its own."""
        if self.x.dtype in (INT8, INT16):
            x_scale = np.ones(()) if self.x_scale is None else float64(self.x_scale)
            return self.x * (x_scale.reshape(*self.x.shape[:-1], 1) if x_scale.ndim else x_scale)
        if self.activations is None:
            return self.x
        return quantize_activations(self.x, self.activations, self.weights.scheme.group_size)

    def mismatch(self, y):
        """What is wrong with y as the result of this call, or None."""
        default = F32 if self.x.dtype in (INT8, INT16) else self.x.dtype
        if y.dtype != (default if self.out_dtype is None else self.out_dtype):
            return f"the result is {y.dtype}"
        if (spoiled := ~np.isfinite(float64(self.x)).all(axis=-1)).any():
            if np.isfinite(float64(y[spoiled])).any():
                return "a token that holds NaN or Inf gives finite results"
            return self._replace(x=self.x[~spoiled]).mismatch(y[~spoiled])
        if self.exact:
            expected = (self.effective_x() @ self.weights.dense).astype(y.dtype)
            return (
                None if (y == expected).all() else "inexact" + _locate(y != expected, y, expected)
            )
        bias = self.bias if self.bias is None or self.bias.ndim == 1 else self.bias[..., None, :]
        has_table = self.weights.scheme.format in TABLE_FORMATS
        return product_mismatch(y, self.effective_x(), self.weights.dense, bias, None, has_table)


def run_calls(calls):
    """Runs all the matmuls as one program, since compiling takes longer than anything else."""

    def multiply(call, x, qw, bias, x_scale):
        with jaxq.use_kernel(call.kernel) if call.kernel else contextlib.nullcontext():
            return jaxq.matmul(x, qw, bias, call.activations, x_scale, call.out_dtype)

    @jax.jit
    def run(operands):
        return [multiply(call, *arrays) for call, arrays in zip(calls, operands, strict=True)]

    return jax.device_get(
        run([(call.x, call.weights.qw, call.bias, call.x_scale) for call in calls])
    )


def check_calls(calls):
    """Runs the matmuls, checks each against float64, and returns the results."""
    results = run_calls(calls)
    mismatches = [(call, call.mismatch(y)) for call, y in zip(calls, results, strict=True)]
    if wrong := [f"{call}: {mismatch}" for call, mismatch in mismatches if mismatch]:
        pytest.fail(
            "\n".join([f"{len(wrong)} of {len(calls)} calls are wrong", *wrong]), pytrace=False
        )
    return results


def abstract_qarray(shape, format="int4", **options):
    """A QArray of shapes alone, for tests that compile but do not run."""
    quantize = functools.partial(jaxq.quantize, format=format, **options)
    return jax.eval_shape(quantize, jax.ShapeDtypeStruct(shape, F32))
