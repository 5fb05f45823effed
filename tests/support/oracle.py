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
CODE_BITS = {"int4": 4, "int8": 8, "fp8": 8, "int2": 2}
FORMATS = [*CODE_BITS, "ternary"]  # Those in tiles, which is all but sub1.
TILE_K = {"int4": 64, "int8": 64, "fp8": 64, "int2": 128, "ternary": 128}
WITHOUT_ZEROS = ["fp8", "ternary", "sub1"]
GROUP_SIZES = [32, 64, 128, -1]
MANY_TOKENS = 300  # More than any back end streams the weights for.
ACTIVATIONS = {
    "int4": ["int8", "int4", "fp8"],
    "int8": ["int8", "int16"],
    "fp8": ["fp8"],
    "int2": ["int8"],
    "ternary": ["int8"],
    "sub1": [],
}
PAIRS = [(format, activations) for format in FORMATS for activations in ACTIVATIONS[format]]
INTEGER_DTYPES = {
    "int4": [INT8],
    "int8": [INT8, INT16],
    "fp8": [],
    "int2": [INT8],
    "ternary": [INT8],
    "sub1": [],
}
LARGEST_CODES = {"int4": 7, "int8": 127, "int16": 32767, "fp8": 448}


class Scheme(NamedTuple):
    format: str = "int4"
    group_size: int = 32
    symmetric: bool = True

    def __str__(self):
        groups = "channel" if self.group_size == -1 else self.group_size
        return f"{self.format}-{groups}-{'symmetric' if self.symmetric else 'zeros'}"


SCHEMES = [
    Scheme(format, group_size, symmetric)
    for format, group_size, symmetric in itertools.product(FORMATS, GROUP_SIZES, [True, False])
    if symmetric or format not in WITHOUT_ZEROS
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
    codes: np.ndarray  # [..., K, N]
    scales: np.ndarray  # [..., groups, N]
    zeros: np.ndarray | None
    scheme: Scheme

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
        channel_scales, group_scales = self.scales[..., 0, :], None
        if self.scheme.group_size != -1:
            channel_scales = _channel_scales(self.scales, self.zeros)
            group_scales = self.scales / channel_scales[..., None, :]
        per_group = [
            None if array is None else _pad(array.astype(F16), 1, 16)
            for array in (group_scales, self.zeros)
        ]
        fields = _pad(self.codes.view(np.uint8), tile_k, 16)
        words = _pack_digits(fields) if format == "ternary" else _pack_words(fields, format)
        static = get_format(format), self.scheme.group_size, -k % tile_k, -n % 16
        return jax.device_put(jaxq.QArray(words, channel_scales.copy(), *per_group, None, *static))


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


def _pack_words(fields, format):
    *stack, k, n = fields.shape
    bits, tile_k = CODE_BITS[format], TILE_K[format]
    pairs = 16 // bits
    # [matrix and K tile, vector, c, pair, t, half, N tile, g, r]
    fields = (fields & (2**bits - 1)).reshape(
        -1, bits * tile_k // 256, 2, pairs, 4, 2, n // 16, 8, 2
    )
    words = sum(
        fields[:, :, :, pair, :, half].astype(np.uint32)
        << (16 * half + 8 * (pair % 2) + bits * (pair // 2))
        for pair, half in np.ndindex(pairs, 2)
    )
    return words.transpose(0, 4, 1, 5, 3, 2, 6).reshape(*stack, k // tile_k, n // 16, -1)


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
    is_ternary = scheme.format == "ternary"
    limit = 1 if is_ternary else 2 ** (CODE_BITS[scheme.format] - 1)
    groups = (*stack, 1 if scheme.group_size == -1 else -(-k // scheme.group_size), n)
    codes = rng.integers(-limit, limit, shape, np.int8, endpoint=is_ternary)
    if scheme.format == "fp8":
        codes = np.where(codes & 127 == 127, codes - 1, codes).view(E4M3)  # All but NaN.
    mantissas = (rng.uniform(0.5, 2.5, groups) * rng.choice([-1, 1], groups)).astype(F16)
    unit = 2.0 ** round(np.log2((magnitude or k**-0.5) / limit))
    zeros = (rng.uniform(-0.4, 0.4, groups) * limit).astype(F16).astype(F32)
    scales = (mantissas.astype(np.float64) * unit).astype(F32)
    return Weights(codes, scales, None if scheme.symmetric else zeros, scheme)


def weights_of(qw):
    """For QArrays that `quantize` made. test_codes.py checks `to_codes` itself."""
    codes, scales, zeros = jax.device_get(jax.jit(jaxq.to_codes)(qw))
    kind = SparseWeights if qw.format == "sub1" else Weights
    return kind(codes, scales, zeros, Scheme(qw.format, qw.group_size, zeros is None))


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


def _rounding_reach(x, w, bias, exact):
    """How far each output can move, for each unit of relative error in the terms of its sum.

    The sum of the terms' magnitudes is the worst case, but in a long sum it dwarfs the result.
    Roundings of x, of a scale and of a scaled weight are nearly independent, with a deviation of
    half a unit at most, so they add up as squares. Four times that root is eight deviations.
    Two errors do not average out: one that all terms share, which follows the result, and that of
    equal weights, which round alike and so follow the mean of x.
    """
    sizes = np.abs(w)
    worst = np.abs(x) @ sizes
    independent = 4 * np.sqrt(np.square(x) @ np.square(w))
    mean = np.abs(x.sum(axis=-1, keepdims=True)) / max(x.shape[-1], 1)
    alike = mean @ sizes.sum(axis=-2, keepdims=True)
    return np.minimum(worst, independent + np.abs(exact) + alike) + np.abs(bias)


def _ulp(values, dtype):
    info = jnp.finfo(dtype)
    _, exponent = np.frexp(np.maximum(np.abs(values), float(info.tiny)))
    return np.ldexp(float(info.eps), exponent - 1)


def product_mismatch(y, x, w, bias=None, platform=None):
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
    bound = (allowed + drift) * _rounding_reach(x, w, bias, product)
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
    assert mismatch is None, f"{label} {x.dtype}{list(x.shape)} @ {list(w.shape)} -> {y.dtype}"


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
        return product_mismatch(y, self.effective_x(), self.weights.dense, bias)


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
