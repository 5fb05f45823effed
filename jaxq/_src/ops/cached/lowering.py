"""What the primitive of `cached_attention` becomes on each platform."""

import dataclasses
import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.ops.cached.cache import DIM_MULTIPLE, KVCache
from jaxq._src.ops.cached.operands import Operands, Options, pad_heads, rotated
from jaxq._src.ops.cached.plain import plain_attention
from jaxq._src.ops.handlers import call, or_empty
from jaxq._src.ops.signature import Shard
from jaxq._src.runtime import native
from jaxq._src.runtime.meshes import vary_with

_MAX_KERNEL_DIM = 256
_LEAST_WORKSPACE_BYTES = 16


def lower_cached_attention(
    operands: Operands, options: Options, shard: Shard
) -> tuple[jax.Array, ...]:
    """The result, and then the cache's leaves."""
    given = [operands.query, *jax.tree.leaves(operands.cache)]
    if 0 in operands.query.shape:
        return tuple(given)
    operands = vary_with(operands, ())
    batch = operands.cache.lengths.shape
    rows = jax.tree.map(lambda x: x.reshape(math.prod(batch), *x.shape[len(batch) :]), operands[:5])
    attend: Any = plain_attention
    if _has_kernel(shard.platform, operands.cache):
        attend = functools.partial(_call_kernel, shard.platform)
    results = jax.tree.leaves(attend(Operands._make((*rows, *operands[5:])), options))
    return tuple(result.reshape(like.shape) for result, like in zip(results, given, strict=True))


def _has_kernel(platform: str, cache: KVCache) -> bool:
    on_gpu = platform == "cuda"
    if platform == "other" or (on_gpu and cache.format == "float32") or not native.usable(platform):
        return False
    if cache.head_dim > _MAX_KERNEL_DIM:
        _warn_of_plain_jax(f"its kernels serve head dimensions up to {_MAX_KERNEL_DIM}")
        return False
    if on_gpu and native.oldest_cuda_architecture() < 80:
        _warn_of_plain_jax("its kernels need a GPU of compute capability 8.0 or later")
        return False
    return True


@functools.cache
def _warn_of_plain_jax(reason: str) -> None:
    """Warns once for each reason."""
    message = f"jaxq.cached_attention falls back to plain JAX, which is slower, because {reason}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _call_kernel(platform: str, operands: Operands, options: Options) -> tuple[jax.Array, KVCache]:
    dtype, cache = operands.query.dtype, operands.cache
    if operands.rotary is not None and 2 * operands.rotary[0].shape[1] % DIM_MULTIPLE:
        operands = rotated(operands)
    query, key, value = (pad_heads(array, cache) for array in operands[:3])
    window = options.window or 0
    names = "keys", "values", "lengths", "counters", "key_scales", "value_scales"
    updated = {name: leaf for name in names if (leaf := getattr(cache, name)) is not None}
    result, *leaves = call(
        "cached_attention",
        [jax.ShapeDtypeStruct(query.shape, query.dtype), *updated.values()],
        query,
        key,
        value,
        cache.keys,
        cache.values,
        or_empty(cache.key_scales, jnp.float32),
        or_empty(cache.value_scales, jnp.float32),
        cache.lengths,
        cache.counters,
        or_empty(operands.lengths, jnp.int32),
        or_empty(operands.sinks, jnp.float32),
        *(or_empty(table, jnp.float32) for table in operands.rotary or (None, None)),
        workspace_bytes=_workspace_bytes(query.shape, cache, window) if platform == "cuda" else 0,
        scale=np.float32(options.scale),
        softcap=np.float32(options.softcap or 0),
        window=np.int64(window),
    )
    changes: dict[str, Any] = dict(zip(updated, leaves, strict=True))
    return result[..., : cache.head_dim].astype(dtype), dataclasses.replace(cache, **changes)


def _workspace_bytes(query: tuple[int, ...], cache: KVCache, window: int) -> Any:
    batch, tokens, heads, dim = query
    head_bytes = native.module("cpu").plan_cached_attention(
        tokens=tokens,
        kv_heads=cache.kv_heads,
        group_heads=heads // cache.kv_heads,
        head_dim=dim,
        capacity=cache.capacity,
        window=window,
    )
    return jax.core.max_dim(_LEAST_WORKSPACE_BYTES, batch * cache.kv_heads * head_bytes)
