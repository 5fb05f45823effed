"""Random quantized weights, what they mean in float64 NumPy, and the error that jaxq may add."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxq

BF16, F16, F32 = DTYPES = [np.dtype(dtype) for dtype in (jnp.bfloat16, np.float16, np.float32)]
CODE_BITS = {"int4": 4, "int8": 8}
FORMATS = list(CODE_BITS)
GROUP_SIZES = [32, 64, 128, -1]
MANY_TOKENS = 300  # More than any back end's fused kernel takes.


class Scheme(NamedTuple):
    format: str = "int4"
    group_size: int = 32
    symmetric: bool = True

    def __str__(self):
        groups = "channel" if self.group_size == -1 else self.group_size
        return f"{self.format}-{groups}-{'symmetric' if self.symmetric else 'zeros'}"


SCHEMES = [Scheme(*row) for row in itertools.product(FORMATS, GROUP_SIZES, [True, False])]
# Between them, each format in groups and per channel, with and without zeros.
FEW_SCHEMES = [
    Scheme("int4", 128, True),
    Scheme("int4", -1, False),
    Scheme("int8", 32, False),
    Scheme("int8", -1, True),
]

_from_codes = jax.jit(jaxq.from_codes, static_argnames="format")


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
        """On the default device, but packed on the CPU, where compiling is quicker."""
        with jax.default_device(jax.devices("cpu")[0]):
            packed = _from_codes(self.codes, self.scales, self.scheme.format, self.zeros)
        return jax.device_put(jax.device_get(packed))


def random_weights(rng, shape, scheme=None, magnitude=None):
    """Weights of about the given magnitude, by default K^-0.5, which jaxq can store exactly."""
    scheme = scheme or Scheme()
    *stack, k, n = shape
    limit = 2 ** (CODE_BITS[scheme.format] - 1)
    groups = (*stack, 1 if scheme.group_size == -1 else -(-k // scheme.group_size), n)
    codes = rng.integers(-limit, limit, shape, np.int8)
    mantissas = (rng.uniform(0.5, 2.5, groups) * rng.choice([-1, 1], groups)).astype(F16)
    unit = 2.0 ** round(np.log2((magnitude or k**-0.5) / limit))
    zeros = (rng.uniform(-0.4, 0.4, groups) * limit).astype(F16).astype(F32)
    scales = (mantissas.astype(np.float64) * unit).astype(F32)
    return Weights(codes, scales, None if scheme.symmetric else zeros, scheme)


def weights_of(qw):
    """For QArrays that `quantize` made. test_codes.py checks `to_codes` itself."""
    codes, scales, zeros = jax.device_get(jax.jit(jaxq.to_codes)(qw))
    return Weights(codes, scales, zeros, Scheme(qw.format, qw.group_size, zeros is None))


def normal(rng, shape, dtype=F32):
    return rng.standard_normal(shape).astype(dtype)


def float64(array):
    return np.asarray(array).astype(np.float64)


def tolerance(dtype):
    in_float32 = 1e-5 if jax.default_backend() == "cpu" else 1e-3
    return {BF16: 8e-3, F16: 1e-3}.get(np.dtype(dtype), in_float32)


def assert_product(y, x, w, bias=None, label=""):
    """Asserts that y is x @ w + bias, within the error promised for the dtypes of x and y."""
    allowed = max(tolerance(x.dtype), tolerance(y.dtype))
    label = f"{label} {x.dtype}{list(x.shape)} @ {list(w.shape)} -> {y.dtype}"
    exact, reach = float64(x) @ w, np.abs(float64(x)) @ np.abs(w)
    if bias is not None:
        exact, reach = exact + float64(bias), reach + np.abs(float64(bias))
    assert y.shape == exact.shape, label

    error = np.abs(float64(y) - exact)
    info = jnp.finfo(y.dtype)
    _, exponent = np.frexp(np.maximum(np.abs(exact), float(info.tiny)))
    ulp = np.ldexp(float(info.eps), exponent - 1)
    wrong = np.argwhere(~(error <= allowed * reach + ulp))
    assert len(wrong) == 0, f"{label}: {len(wrong)} wrong, first at {wrong[:4].tolist()}"
    if y.size >= 256:
        assert np.linalg.norm(error) <= allowed * np.linalg.norm(exact), label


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


def run_calls(calls):
    """Runs all the matmuls as one program, since compiling takes longer than anything else."""

    @jax.jit
    def run(operands):
        pairs = zip(operands, calls, strict=True)
        return [jaxq.matmul(*arguments, out_dtype=call.out_dtype) for arguments, call in pairs]

    return jax.device_get(run([(call.x, call.weights.qw, call.bias) for call in calls]))


def check_calls(calls):
    """Runs the matmuls, checks each against float64, and returns the results."""
    results = run_calls(calls)
    for y, (x, weights, bias, out_dtype) in zip(results, calls, strict=True):
        assert y.dtype == (x.dtype if out_dtype is None else out_dtype)
        per_token = bias if bias is None or bias.ndim == 1 else bias[..., None, :]
        assert_product(y, x, weights.dense, per_token, str(weights.scheme))
    return results


def abstract_qarray(shape, format="int4", **options):
    """A QArray of shapes alone, for tests that compile but do not run."""
    quantize = functools.partial(jaxq.quantize, format=format, **options)
    return jax.eval_shape(quantize, jax.ShapeDtypeStruct(shape, F32))
