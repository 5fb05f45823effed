"""`cached_attention`, and the checks of its arguments."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq._src.ops.attention.checks import check_scale
from jaxq._src.ops.cached.cache import KVCache, check_count, check_lengths
from jaxq._src.ops.cached.operands import Operands, Options, Rotary
from jaxq._src.ops.cached.primitive import cached_attention_op
from jaxq._src.runtime.checks import as_float_array
from jaxq._src.runtime.meshes import vary_with

_KERNEL_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


def cached_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cache: KVCache,
    scale: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    *,
    rotary: tuple[ArrayLike, ArrayLike] | None = None,
) -> tuple[jax.Array, KVCache]:
    """Appends keys and values to each row of a cache, and attends causally to all that it holds.

    Under `jit` a cache that is donated, or carried by a loop, is updated in place. New tokens are
    attended as they are stored, so after quantizing. A row that would outgrow the capacity is not
    written, and its result is NaN; where the lengths are not traced, that is an error.

    Args:
        q: floats [batch, tokens, heads, head_dim].
        k: [batch, tokens, kv_heads, head_dim], where `heads` is a multiple of `kv_heads`.
        v: of the same shape as `k`.
        scale: of the logits; by default 1 / sqrt(head_dim).
        lengths: integers [batch], how many of each row's tokens are real; by default all. The
            others are padding, which may hold anything, and gives zeros.
        window: a query sees only this many positions, its own included.
        softcap: logits become `softcap * tanh(logit / softcap)`.
        sinks: floats [heads]. Each is one more logit in its head's softmax, without a value.
        rotary: cosines and sines [positions, R / 2], with a position for each of the cache's. They
            rotate the first R dimensions of `q` and `k`, pairing i with i + R / 2.

    Returns:
        An array like `q`, and the cache with the new tokens.
    """
    query, key, value = map(as_float_array, (q, k, v), "qkv")
    _check_shapes(query, key, value, cache)
    batch, tokens, heads, dim = query.shape
    cache = dataclasses.replace(
        cache, lengths=check_lengths(cache.lengths, (batch,), "cache.lengths")
    )
    lengths = None if lengths is None else check_lengths(lengths, (batch,), "lengths")
    _check_room(cache, tokens, lengths)
    if window is not None and (window := check_count(window, "window")) >= cache.capacity:
        window = None
    sinks = None if sinks is None else _check_sinks(sinks, heads)
    tables = None if rotary is None else _check_rotary(rotary, cache)

    result_dtype = query.dtype
    scale = check_scale(scale, dim)
    if isinstance(scale, jax.Array):  # Traced, so it goes into the queries.
        query, scale = query.astype(jnp.float32) * scale.astype(jnp.float32), 1.0
    if not query.dtype == key.dtype == value.dtype or query.dtype not in _KERNEL_DTYPES:
        query, key, value = (array.astype(jnp.float32) for array in (query, key, value))
    operands = Operands(query, key, value, cache, lengths, sinks, tables)
    options = Options(scale, window, _check_softcap(softcap))
    result, *leaves = cached_attention_op(_typed_as_results(operands), options)
    return result.astype(result_dtype), jax.tree.unflatten(jax.tree.structure(cache), leaves)


def _typed_as_results(operands: Operands) -> Operands:
    """A result has its operand's type, which under shard_map must vary with all that it needs."""
    cache = operands.cache
    written = vary_with(cache, (operands.key, operands.value, operands.lengths, operands.rotary))
    cache = dataclasses.replace(written, lengths=vary_with(cache.lengths, operands.lengths))
    return operands._replace(query=vary_with(operands.query, operands), cache=cache)


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a jaxq.KVCache, got {type(cache).__name__}")
    if cache.keys.ndim != 4:
        raise ValueError(f"cache is a stack, {cache}; take one from it, or use jax.vmap")
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if q.ndim != 4 or k.ndim != 4:
        raise ValueError(f"{shapes}, but each must be [batch, tokens, heads, head_dim]")
    if k.shape != v.shape:
        raise ValueError(f"{shapes}, but k and v must have the same shape")
    if q.shape[:2] != k.shape[:2] or q.shape[3] != k.shape[3]:
        raise ValueError(f"{shapes}, but their batch, tokens and head_dim must be the same")
    if (k.shape[0], *k.shape[2:]) != (cache.keys.shape[0], cache.kv_heads, cache.head_dim):
        raise ValueError(f"k has shape {k.shape}, which does not fit {cache}")
    if q.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(f"{shapes}, but q's heads must be a multiple of k's")


def _check_room(cache: KVCache, tokens: int, lengths: jax.Array | None) -> None:
    """Raises for an overflow that does not depend on traced values."""
    if isinstance(lengths, jax.core.Tracer):
        return
    if isinstance(cache.lengths, jax.core.Tracer) and tokens <= cache.capacity:
        return
    with jax.ensure_compile_time_eval():
        new = jnp.asarray(tokens) if lengths is None else jnp.clip(lengths, 0, tokens)
        if (most := int(new.max(initial=0))) > cache.capacity:
            raise ValueError(f"{most} new tokens exceed the cache's capacity of {cache.capacity}")
        if isinstance(cache.lengths, jax.core.Tracer):
            return
        if (least := int(cache.lengths.min(initial=0))) < 0:
            raise ValueError(f"cache.lengths must not be negative, got {least}")
        if (excess := int((cache.lengths - cache.capacity + new).max(initial=0))) > 0:
            raise ValueError(
                f"a row would hold {cache.capacity + excess} tokens, which exceeds the cache's "
                f"capacity of {cache.capacity}"
            )


def _check_softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    if isinstance(softcap, jax.core.Tracer):
        raise TypeError("softcap must be a Python float, not traced; make it a static argument")
    is_number = isinstance(softcap, numbers.Real) or getattr(softcap, "shape", None) == ()
    if not is_number or not 0 < float(softcap) < math.inf:
        raise ValueError(f"softcap must be a positive, finite number or None, got {softcap!r}")
    return float(softcap)


def _check_sinks(value: ArrayLike, heads: int) -> jax.Array:
    sinks = as_float_array(value, "sinks")
    if sinks.shape != (heads,):
        raise ValueError(f"sinks has shape {sinks.shape}, but q has {heads} heads")
    return sinks if sinks.dtype in _KERNEL_DTYPES else sinks.astype(jnp.float32)


def _check_rotary(rotary: Any, cache: KVCache) -> Rotary:
    if not isinstance(rotary, tuple | list) or len(rotary) != 2:
        raise TypeError(f"rotary must be a pair (cos, sin), got {type(rotary).__name__}")
    cos, sin = (as_float_array(table, "rotary").astype(jnp.float32) for table in rotary)
    shapes = f"rotary's tables have shapes {cos.shape} and {sin.shape}"
    if cos.ndim != 2 or cos.shape != sin.shape or not 0 < 2 * cos.shape[1] <= cache.head_dim:
        raise ValueError(f"{shapes}, but both must be [positions, 1 to {cache.head_dim // 2}]")
    if len(cos) < cache.capacity:
        raise ValueError(f"{shapes}, but the cache has {cache.capacity} positions")
    return cos, sin
