"""Weights that are packed in NumPy, and direct calls of the CPU's handlers.

They leave XLA almost nothing to compile, so the tests can run again for each instruction set.
"""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle
from jaxq._src.runtime import native

HALVES = [jnp.bfloat16, jnp.float16]
E4M3 = jnp.float8_e4m3fn
LARGEST_CODE = {"int8": 127, "int16": 32767, "int4": 7, "fp8": 448}
CODE_RANGES = {f"int{bits}": (-(2**bits) // 2, 2**bits // 2 - 1) for bits in (2, 3, 4, 5, 6, 8)}
CODE_RANGES["ternary"] = -1, 1
SCALE_DTYPES = {"mxfp4": jnp.float8_e8m0fnu, "nvfp4": E4M3}
ABSENT = np.zeros(0, np.float32)


@pytest.fixture(autouse=True)
def on_cpu():
    """For the modules that import it."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def active_isa():
    kernel, _ = native.module("cpu").plan_cpu(1)
    return re.search(r"\((\w+)", kernel)[1]


def pad(array, *multiples):
    """Pads the last axes with zeros."""
    multiples = (1,) * (array.ndim - len(multiples)) + multiples
    return np.pad(array, [(0, -size % m) for size, m in zip(array.shape, multiples, strict=True)])


def pack(codes, format, levels):
    scales = np.ones((*codes.shape[:-2], 1, codes.shape[-1]), np.float32)
    own_levels = levels if format == "lut4" else None
    weights = oracle.Weights(codes, scales, None, oracle.Scheme(format, -1), own_levels)
    return np.asarray(weights.qw.codes)


@dataclasses.dataclass
class Weights:
    format: str
    codes: np.ndarray  # [..., K, N]: int8, e4m3, or the levels of a table or of e2m1
    channel_scales: np.ndarray | float = 1.0
    group_size: int = -1
    group_scales: np.ndarray | None = None  # [..., groups, N], as are the zeros
    zeros: np.ndarray | None = None
    levels: np.ndarray | None = None  # [..., 16]

    def __post_init__(self):
        *stack, _, n = self.codes.shape
        self.channel_scales = np.full((*stack, n), self.channel_scales, np.float32)
        scales, zeros = (
            ABSENT if a is None else pad(a, 16) for a in (self.group_scales, self.zeros)
        )
        self.operands = [
            pack(self.codes, self.format, self.levels),
            self.channel_scales,
            scales.view(np.uint8) if scales.itemsize == 1 else scales,
            zeros if self.levels is None else self.levels,
        ]

    @property
    def matrix(self):
        w = self.codes.astype(np.float64)
        group = np.arange(w.shape[-2]) // self.group_depth
        if self.zeros is not None:
            w -= self.zeros[..., group, :]
        if self.group_scales is not None:
            w *= self.group_scales[..., group, :].astype(np.float64)
        return w * self.channel_scales[..., None, :]

    @property
    def group_depth(self):
        return self.codes.shape[-2] if self.group_size == -1 else self.group_size

    def call(self, operation, result, *operands, **attributes):
        attributes |= {"format": self.format, "group_size": np.int64(self.group_size)}
        call = jax.ffi.ffi_call(native.target(operation), result)
        return np.asarray(call(*self.operands, *operands, **attributes))


class Sub1Weights(Weights):
    """The codes are symbols."""

    def __post_init__(self):
        *stack, k, n = self.codes.shape
        rows = np.ascontiguousarray(self.codes.mT).reshape(-1, n, k)
        streams, offsets = zip(*map(native.module("cpu").encode_sub1, rows), strict=True)
        longest = max(map(len, streams))
        codes = np.reshape([pad(stream, longest) for stream in streams], (*stack, longest))
        starts = np.stack(offsets)[:, :-1].reshape(*stack, n)
        sizes = np.random.default_rng(0).uniform(0.5, 2, (2, *stack, n)).astype(np.float32)
        self.levels = [0, -sizes[0][..., None, :], sizes[1][..., None, :]]
        self.operands = [codes, sizes[1], -sizes[0], starts]

    @property
    def matrix(self):
        return np.choose(self.codes, self.levels).astype(np.float64)


def matmul(x, w, activations="float", bias=ABSENT, x_scale=ABSENT, out_dtype=np.float32):
    result = jax.ShapeDtypeStruct((*x.shape[:-1], w.codes.shape[-1]), out_dtype)
    return w.call("matmul", result, x, bias, x_scale, activations=activations)


def ragged_dot(x, w, sizes):
    result = jax.ShapeDtypeStruct((len(x), w.codes.shape[-1]), np.float32)
    return w.call("ragged_dot", result, x, np.int32(sizes))


def dequantize(w, dtype=np.float32):
    return w.call("dequantize", jax.ShapeDtypeStruct(w.codes.mT.shape, dtype), ABSENT).mT


def random_weights(shape, format="int4", group_size=32, with_zeros=False):
    rng = np.random.default_rng(0)
    *stack, k, n = shape
    if format == "sub1":
        return Sub1Weights(format, random_symbols(shape, np.resize([0.885, 0, 1, 0.5, 0.99], n)))
    levels = oracle.NF4_LEVELS if format == "nf4" else None
    if format == "lut4":
        levels = rng.uniform(-1, 1, (*stack, 16)).astype(np.float32)
        codes = np.take_along_axis(levels[..., None, :], rng.integers(16, size=shape), axis=-1)
    elif format in CODE_RANGES:
        codes = rng.integers(*CODE_RANGES[format], shape, np.int8, endpoint=True)
    else:
        codes = rng.choice(every_e4m3() if format == "fp8" else oracle.FIXED_LEVELS[format], shape)
    per_group = (*stack, 1 if group_size == -1 else -(-k // group_size), n)
    scale_dtype = SCALE_DTYPES.get(format, np.float16)
    scales = None if group_size == -1 else rng.uniform(0.5, 2, per_group).astype(scale_dtype)
    zeros = rng.uniform(-3, 3, per_group).astype(np.float16) if with_zeros else None
    channel_scales = rng.uniform(0.5, 2, (*stack, n)) / LARGEST_CODE.get(format, 1)
    return Weights(format, codes, channel_scales, group_size, scales, zeros, levels)


def random_symbols(shape, share_of_zeros):
    rng = np.random.default_rng(0)
    return rng.integers(1, 3, shape, np.uint8) * (rng.random(shape) >= share_of_zeros)


def every_e4m3():
    return np.delete(np.arange(256, dtype=np.uint8), [0x7F, 0xFF]).view(E4M3)


def random_inputs(*shape, dtype=np.float32):
    rng = np.random.default_rng(1)
    if np.issubdtype(dtype, np.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)
    return rng.standard_normal(shape).astype(dtype)


def to_codes(x, activations):
    """Codes and their scale, in float64, for one group along the last axis."""
    x, largest = x.astype(np.float32), np.float32(LARGEST_CODE[activations])
    peak = np.maximum(np.abs(x).max(-1, keepdims=True), np.float32(2**-110))
    scaled = x * (largest / peak)
    codes = scaled.astype(E4M3) if activations == "fp8" else np.rint(scaled)
    return codes.astype(np.float64), np.float64(peak / largest)


def assert_product(y, x, w, activations="float"):
    if activations != "float":
        groups = np.split(x, range(w.group_depth, x.shape[-1], w.group_depth), -1)
        x = np.concatenate([np.multiply(*to_codes(group, activations)) for group in groups], -1)
    x, w = x.astype(np.float64), w.matrix
    error = y - x @ w
    assert np.all(np.abs(error) <= 1e-5 * (np.abs(x) @ np.abs(w)))
    if error.size >= 256:
        assert np.linalg.norm(error) <= 1e-5 * np.linalg.norm(x @ w)
