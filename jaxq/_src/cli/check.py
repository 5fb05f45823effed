"""`jaxq bench --check`: runs each kernel on the default device, and compares it with float64."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.codes import to_codes
from jaxq._src.array.joining import stack
from jaxq._src.array.qarray import QArray
from jaxq._src.cli import info
from jaxq._src.cli.common import print_table
from jaxq._src.cli.samples import random_weights
from jaxq._src.formats import FORMATS
from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.ops.attention.api import dot_product_attention
from jaxq._src.ops.cached.api import cached_attention
from jaxq._src.ops.cached.cache import KVCache
from jaxq._src.ops.experts.api import expert_mlp
from jaxq._src.ops.fused.operands import Operands, Options, Part
from jaxq._src.ops.fused.primitive import fused_matmul
from jaxq._src.ops.matmul.api import matmul
from jaxq._src.ops.matmul.explain import explain, platform_of
from jaxq._src.ops.override import AUTO, use_kernel
from jaxq._src.ops.ragged.api import ragged_dot
from jaxq._src.quantize.rules import Scheme
from jaxq._src.runtime import native

_K, _N = 2200, 136  # Neither fills its last tile, and K laps the rings.
_SCHEMES = [*map(Scheme.create, FORMATS), Scheme.create("int4", 32, False)]
_PAIRS = [("int8", "int8"), ("int8", "int16"), ("int4", "int8"), ("int4", "int4"), ("fp8", "fp8")]
_FEW, _MANY = (1, 13), (40, 300)
_TOKENS_OF_CUDA_KERNEL = {
    "decode": _FEW,
    "wgmma": _MANY,
    "mma": _MANY,
    "dp4a": _FEW,
    "gather": _FEW,
    "dequantize": _MANY[:1],
}
_LARGEST_CODES = {"int4": 7, "int8": 127, "int16": 32767, "fp8": 448}
# Relative L2 errors. Attention's are those of its 8-bit products and caches.
_BFLOAT16_ERROR, _FLOAT_ERROR, _ATTENTION_ERROR = 8e-3, 1e-3, 6e-2


class _Case(NamedTuple):
    name: str
    function: Callable[..., jax.Array]
    arguments: tuple[Any, ...]
    exact: np.ndarray
    allowed_error: float


def check_kernels() -> None:
    """Prints a report. Raises RuntimeError after it, if any kernel is wrong."""
    print_table(_describe_machine(), "<<")
    rng = np.random.default_rng(0)
    on_gpu = platform_of() == "cuda" and not native.obstacle("cuda")
    weights = {scheme: _weights(rng, _K, _N, scheme) for scheme in _SCHEMES}
    kernels = _TOKENS_OF_CUDA_KERNEL if on_gpu else {AUTO: (*_FEW, _MANY[0])}
    checks = [
        (f"matmul, {kernel}" if on_gpu else "matmul", kernel, _matmuls(rng, weights, tokens))
        for kernel, tokens in kernels.items()
    ]
    checks += [(name, AUTO, make_cases(rng)) for name, make_cases in _OTHER_CHECKS.items()]
    rows = [("kernel", "calls", "largest error", "allowed", "result")]
    for name, kernel, cases in checks:
        with use_kernel(kernel):
            rows.append((name, *_run(list(cases))))
    print()
    print_table(rows, "<>>><")
    print(flush=True)
    if wrong := [row[0] for row in rows if row[-1].startswith("FAILED")]:
        raise RuntimeError(f"the check failed for: {'; '.join(wrong)}. Please report the above")


def _describe_machine() -> list[tuple[str, str]]:
    device, version = jax.local_devices()[0], info.installed_version("jaxq") or "from source"
    rows = [
        ("versions", f"jaxq {version}, jax {jax.__version__}"),
        ("device", info.describe_device(device)),
    ]
    if device not in native.cuda_devices():
        return rows
    rows.append(("CUDA kernels", native.obstacle("cuda") or info.describe_cuda_kernels()))
    if not native.obstacle("cuda"):
        architecture, multiprocessors, shared_bytes, _ = native.cuda_card(device)
        sizes = f"{multiprocessors} multiprocessors, {shared_bytes // 1024} KB of shared memory"
        rows.append(("planned for", f"sm_{architecture}, {sizes}"))
    return rows


def _run(cases: Sequence[_Case]) -> tuple[str, str, str, str]:
    """The cells of a row. Its errors are those of the call that is nearest to its limit."""
    if not cases:
        return "0", "", "", "not for this card"

    # One program, since compiling takes far longer than running.
    def run_all(arguments: list[tuple[Any, ...]]) -> list[jax.Array]:
        return [case.function(*own) for case, own in zip(cases, arguments, strict=True)]

    try:
        results = jax.device_get(jax.jit(run_all)([case.arguments for case in cases]))
    except RuntimeError as error:
        return str(len(cases)), "", "", f"FAILED: {str(error).splitlines()[0]}"
    errors = [_error(result, case.exact) for result, case in zip(results, cases, strict=True)]
    largest, case = max(zip(errors, cases, strict=True), key=lambda e: e[0] / e[1].allowed_error)
    result = "ok" if largest <= case.allowed_error else f"FAILED: {case.name}"
    return str(len(cases)), f"{largest:.1e}", f"{case.allowed_error:.0e}", result


def _error(result: np.ndarray, exact: np.ndarray) -> float:
    error = np.linalg.norm(result.astype(np.float64) - exact) / np.linalg.norm(exact)
    return float(error) if np.isfinite(error) else np.inf


def _weights(rng: np.random.Generator, k: int, n: int, scheme: Scheme) -> tuple[QArray, np.ndarray]:
    """Also in float64."""
    qw = random_weights(rng, k, n, scheme)
    codes, scales, zeros = jax.device_get(to_codes(qw))

    def by_input(per_group: np.ndarray) -> np.ndarray:
        return per_group[:1] if qw.group_size == PER_CHANNEL else per_group.repeat(qw.group_size, 0)

    levels = codes.astype(np.float64) - (0 if zeros is None else by_input(zeros)[:k])
    return qw, levels * by_input(scales)[:k]


def _normal(rng: np.random.Generator, *shape: int, dtype: Any = jnp.bfloat16) -> np.ndarray:
    return rng.standard_normal(shape).astype(dtype)


def _codes(rng: np.random.Generator, m: int, activations: str) -> np.ndarray:
    """Tokens that quantizing leaves as they are, since every group holds the largest code."""
    largest = _LARGEST_CODES[activations]
    x = rng.integers(-largest, largest, (m, _K)).astype(np.float32)
    if activations == "fp8":
        x = x.astype(jnp.float8_e4m3fn).astype(np.float32)
    x[:, ::16] = largest
    return x


def _matmuls(
    rng: np.random.Generator,
    weights: dict[Scheme, tuple[QArray, np.ndarray]],
    tokens: Sequence[int],
) -> Iterator[_Case]:
    """Those that the forced kernel takes."""
    dtypes = itertools.cycle([jnp.bfloat16, jnp.float16, jnp.bfloat16, jnp.float32, jnp.bfloat16])
    kinds: list[tuple[Scheme, str | None]] = [(scheme, None) for scheme in weights]
    kinds += [(Scheme.create(format), activations) for format, activations in _PAIRS]
    for (scheme, activations), m in itertools.product(kinds, tokens):
        qw, w = weights[scheme]
        x = _codes(rng, m, activations) if activations else _normal(rng, m, _K, dtype=next(dtypes))
        try:
            explain(x, qw, activations)
        except ValueError:
            continue
        yield _Case(
            f"{scheme} by {activations or x.dtype}, M={m}",
            functools.partial(matmul, activations=activations),
            (x, qw),
            x.astype(np.float64) @ w,
            _BFLOAT16_ERROR if x.dtype == jnp.bfloat16 else _FLOAT_ERROR,
        )


def _silu(x: np.ndarray) -> np.ndarray:
    return np.asarray(x * (1 + np.tanh(x / 2)) / 2)


def _fused_matmuls(rng: np.random.Generator) -> Iterator[_Case]:
    """A norm, two matrices and a gate."""
    (gate, gate_floats), (up, up_floats) = (
        _weights(rng, _K, _N, Scheme.create("int4")) for _ in range(2)
    )
    dtype = np.dtype(jnp.bfloat16)
    options = Options((Part(0, 0, _N, dtype), Part(1, 0, _N, dtype)), dtype, AUTO, "silu", dtype)
    for m in _FEW:
        x, gain = _normal(rng, m, _K), _normal(rng, _K)
        wide = x.astype(np.float64)
        normed = wide / np.sqrt(np.mean(wide**2, -1, keepdims=True)) * gain.astype(np.float64)
        yield _Case(
            f"M={m}",
            lambda operands: fused_matmul(operands, options)[0],
            (Operands(jnp.asarray(x), (gate, up), (None, None), jnp.asarray(gain), None),),
            _silu(normed @ gate_floats) * (normed @ up_floats),
            2 * _BFLOAT16_ERROR,
        )


def _experts(rng: np.random.Generator) -> Iterator[_Case]:
    experts, size = 4, 256

    def matrices() -> tuple[QArray, np.ndarray]:
        pairs = [_weights(rng, size, size, Scheme.create("int4")) for _ in range(experts)]
        return stack([qw for qw, _ in pairs]), np.stack([w for _, w in pairs])

    (gate, gate_floats), (up, up_floats), (down, down_floats) = (matrices() for _ in range(3))
    for m in (1, 9, 150):
        x = _normal(rng, m, size)
        wide = x.astype(np.float64)
        choices, shares = rng.integers(experts, size=(m, 2)), rng.random((m, 2), np.float32)
        of_each = _silu(wide @ gate_floats) * (wide @ up_floats) @ down_floats
        exact = np.einsum("mt,mtn->mn", shares, of_each[choices, np.arange(m)[:, None]])
        arguments = x, choices, shares, (gate, up), down
        yield _Case(f"expert_mlp, M={m}", expert_mlp, arguments, exact, 3 * _BFLOAT16_ERROR)
        owners = np.sort(choices[:, 0])
        arguments_of_dot = x, up, np.bincount(owners, minlength=experts)
        exact = (wide @ up_floats)[owners, np.arange(m)]
        yield _Case(f"ragged_dot, M={m}", ragged_dot, arguments_of_dot, exact, _BFLOAT16_ERROR)


def _causal_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    q, k, v = (array.astype(np.float64).swapaxes(1, 2) for array in (q, k, v))
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1])))
    return np.asarray(weights @ v / weights.sum(-1, keepdims=True)).swapaxes(1, 2)


def _attention(rng: np.random.Generator) -> Iterator[_Case]:
    for pv, head_dim in [("fp8", 128), ("f16", 64)]:
        qkv = tuple(_normal(rng, 3, 1, 300, 2, head_dim))
        attend = functools.partial(dot_product_attention, is_causal=True, pv=pv)
        yield _Case(f"pv={pv}", attend, qkv, _causal_attention(*qkv), _ATTENTION_ERROR)


def _cached_attention(rng: np.random.Generator) -> Iterator[_Case]:
    """A prompt, and then one more token."""
    batch, tokens, heads, head_dim = 2, 600, 2, 128

    def attend(cache: KVCache, qkv: jax.Array) -> jax.Array:
        results = []
        for q, k, v in (qkv[:, :, :-1], qkv[:, :, -1:]):
            result, cache = cached_attention(q, k, v, cache)
            results.append(result)
        return jnp.concatenate(results, axis=1)

    def last_token(cache: KVCache, qkv: jax.Array) -> jax.Array:
        return attend(cache, qkv)[:, -1]

    qkv = _normal(rng, 3, batch, tokens, heads, head_dim)
    exact = _causal_attention(*qkv)
    for format, allowed in [("bfloat16", _BFLOAT16_ERROR), ("fp8", _ATTENTION_ERROR)]:
        arguments = KVCache.empty(batch, tokens, heads, head_dim, format), qkv
        yield _Case(f"{format}, a prompt", attend, arguments, exact, allowed)
        yield _Case(f"{format}, one token", last_token, arguments, exact[:, -1], allowed)


_OTHER_CHECKS = {
    "fused matmul": _fused_matmuls,
    "experts": _experts,
    "attention": _attention,
    "attention over a cache": _cached_attention,
}
