"""Attention over a cache in float64, and calls of `cached_attention` that are checked by it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from oracle import BF16, E4M3, F16, F32, INT8, assert_same_bits, float64, normal

STORED = {"bfloat16": BF16, "float16": F16, "float32": F32, "int8": INT8, "fp8": E4M3}
FORMATS = list(STORED)
LARGEST = {"int8": 127, "fp8": 448}
# The most relative error against unquantized attention, on Gaussian inputs.
PROMISED = {"bfloat16": 0.01, "float16": 0.01, "float32": 1e-5, "int8": 0.03, "fp8": 0.07}


@functools.partial(jax.jit, static_argnames=("scale", "window", "softcap"))
def attend(q, k, v, cache, **options):
    return jaxq.cached_attention(q, k, v, cache, **options)


def encode(x, format):
    """Floats [..., dim] -> what a cache stores of them, and its scales or None."""
    x = np.asarray(x, F32)
    if format not in LARGEST:
        return x.astype(STORED[format]), None
    largest = F32.type(LARGEST[format])
    peak = np.maximum(np.abs(x).max(axis=-1), F32.type(2.0**-110))
    steps = x * (largest / peak)[..., None]
    return (np.rint(steps) if format == "int8" else steps).astype(STORED[format]), peak / largest


def contents(cache):
    """Keys and values in float64, [batch, kv_heads, capacity, stored head size]."""
    pairs = (cache.keys, cache.key_scales), (cache.values, cache.value_scales)
    return [
        float64(np.asarray(bits).view(STORED[cache.format]))
        * (1 if scales is None else float64(scales)[..., None])
        for bits, scales in pairs
    ]


def filled_cache(rng, lengths, capacity, kv_heads, dim, format):
    """Each row holds Gaussian tokens up to its length, and then the worst that could be stale."""
    empty = jax.eval_shape(
        lambda: jaxq.KVCache.empty(len(lengths), capacity, kv_heads, dim, format)
    )
    fields = {"lengths": np.int32(lengths), "counters": np.zeros(empty.counters.shape, np.int32)}
    for name in ("key", "value"):
        stale = 127 if format == "int8" else np.nan
        stored = np.full(empty.keys.shape, stale, STORED[format])
        scales = np.full(stored.shape[:-1], np.nan, F32)
        for row, length in enumerate(np.clip(lengths, 0, capacity)):
            codes, of_row = encode(rng.standard_normal((kv_heads, length, dim), F32), format)
            stored[row, :, :length] = 0
            stored[row, :, :length, :dim] = codes
            scales[row, :, :length] = of_row
        fields[f"{name}s"] = stored.view(empty.keys.dtype)
        fields[f"{name}_scales"] = scales if format in LARGEST else None
    return dataclasses.replace(empty, **fields)


def new_tokens(rng, cache, tokens, group, dtype=F32, lengths=None):
    """q, k and v, with NaN in their padding."""
    batch, kv_heads = len(cache.lengths), cache.kv_heads
    arrays = [
        normal(rng, (batch, tokens, heads, cache.head_dim), dtype)
        for heads in (group * kv_heads, kv_heads, kv_heads)
    ]
    for array in arrays:
        for row, length in enumerate(() if lengths is None else lengths):
            array[row, max(length, 0) :] = np.nan
    return arrays


def rotary_tables(positions, rotated):
    angles = np.arange(positions)[:, None] * 1e4 ** -(np.arange(0, rotated, 2) / rotated)
    return np.cos(angles).astype(F32), np.sin(angles).astype(F32)


def rotate(x, start, rotary):
    """x is [tokens, heads, dim], from position `start` on."""
    x = float64(x)
    if rotary is None:
        return x
    cos, sin = (float64(table)[start : start + len(x), None] for table in rotary)
    half = cos.shape[-1]
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * (cos + 1j * sin)
    return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], axis=-1)


def exact_row(q, keys, values, scale=None, window=None, softcap=None, sinks=None):
    """For queries [tokens, heads, dim] that are the last of keys [kv_heads, length, dim]."""
    tokens, heads, dim = q.shape
    kv_heads, length, _ = keys.shape
    grouped = float64(q).transpose(1, 0, 2).reshape(kv_heads, -1, dim)
    logits = (grouped @ keys.mT).reshape(heads, tokens, length)
    logits *= dim**-0.5 if scale is None else scale
    if softcap is not None:
        logits = softcap * np.tanh(logits / softcap)
    behind = np.arange(length - tokens, length)[:, None] - np.arange(length)
    logits = np.where((behind >= 0) & (behind < (window or length)), logits, -np.inf)
    peak = logits.max(axis=-1, keepdims=True)
    weights = np.exp(logits - peak)
    total = weights.sum(axis=-1, keepdims=True)
    if sinks is not None:
        total += np.exp(float64(sinks)[:, None, None] - peak)
    weights = (weights / total).reshape(kv_heads, -1, length)
    return (weights @ values).reshape(heads, tokens, dim).transpose(1, 0, 2)


def relative_error(actual, expected, axis=None):
    norm = functools.partial(np.linalg.norm, axis=axis)
    return norm(float64(actual) - expected) / norm(expected)


def check_call(rng, cache, tokens, group, dtype=F32, lengths=None, **options):
    """Makes one call, checks all that it gives, and returns the new cache."""
    lengths = None if lengths is None else np.int32(lengths)
    inputs = new_tokens(rng, cache, tokens, group, dtype, lengths)
    result, after = attend(*inputs, cache, lengths=lengths, **options)
    check_results(result, after, inputs, cache, lengths, **options)
    return after


def check_results(result, after, inputs, before, lengths=None, rotary=None, **options):
    """The new tokens are stored well, all else is kept, and the result suits what is stored."""
    q, k, v = inputs
    assert (result.shape, result.dtype) == (q.shape, q.dtype)
    result, after, before = jax.device_get((result, after, before))
    tokens, dim = q.shape[1], q.shape[-1]
    counts = np.full(len(q), tokens) if lengths is None else np.clip(lengths, 0, tokens)
    assert_same_bits(after.lengths, (before.lengths + counts).astype(np.int32))
    assert not after.counters.any()
    is_written = np.zeros(before.keys.shape[:3], bool)
    keys, values = contents(after)
    for row, (start, count) in enumerate(zip(before.lengths, counts, strict=True)):
        end = start + count
        if start < 0 or end > before.capacity:
            assert np.isnan(float64(result[row])).all(), f"row {row} overflows"
            continue
        assert not float64(result[row, count:]).any(), f"row {row}'s padding"
        if count == 0:
            continue
        is_written[row, :, start:end] = True
        _check_stored(keys[row, :, start:end], rotate(k[row, :count], start, rotary), before.format)
        _check_stored(values[row, :, start:end], float64(v[row, :count]), before.format)
        queries = rotate(q[row, :count], start, rotary)
        held = keys[row, :, :end, :dim], values[row, :, :end, :dim]
        errors = relative_error(result[row, :count], exact_row(queries, *held, **options), axis=-1)
        assert errors.max() < _tolerance(q.dtype, before.format), f"row {row}: {errors.max()}"
    for name in ("keys", "values", "key_scales", "value_scales"):
        if (old := getattr(before, name)) is not None:
            assert getattr(after, name)[~is_written].tobytes() == old[~is_written].tobytes(), name


def _check_stored(stored, new, format):
    """Each value is within half a step, and the dimensions past the head's are zeros."""
    new = new.transpose(1, 0, 2)
    peak = np.abs(new).max(axis=-1, keepdims=True)
    if format == "int8":
        half_step = peak / 254
    else:
        least = peak / 448 * 2.0**-6 if format == "fp8" else 2.0**-14
        half_step = np.maximum(np.abs(new), least) * float(jnp.finfo(STORED[format]).eps) / 2
    dim = new.shape[-1]
    assert (np.abs(stored[..., :dim] - new) <= half_step + 1e-6 * peak).all()
    assert not stored[..., dim:].any()


def _tolerance(dtype, format):
    """Of each query of each head. The kernel rounds queries, weights and results to 16 bits."""
    if jax.default_backend() == "gpu" and format != "float32":
        return 0.015
    return max(float(jnp.finfo(dtype).eps), 2e-5)
