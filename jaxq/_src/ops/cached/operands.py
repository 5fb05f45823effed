"""What the primitive of `cached_attention` takes, and what each back end does to it first."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxq._src.ops.cached.cache import KVCache

Rotary = tuple[jax.Array, jax.Array]  # Cosines and sines, float32 [positions, rotated dims / 2].


class Operands(NamedTuple):
    query: jax.Array  # [*batch, tokens, heads, head_dim]
    key: jax.Array  # [*batch, tokens, kv_heads, head_dim], as is `value`.
    value: jax.Array
    cache: KVCache
    lengths: jax.Array | None  # int32 [*batch]
    sinks: jax.Array | None = None  # [heads]
    rotary: Rotary | None = None


class Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None


def count_new(operands: Operands) -> jax.Array:
    """The tokens that each row appends."""
    tokens = operands.query.shape[-3]
    if operands.lengths is None:
        return jnp.full_like(operands.cache.lengths, tokens)
    return jnp.clip(operands.lengths, 0, tokens)


def overflows(operands: Operands) -> jax.Array:
    """For each row, whether its new tokens would lie outside the cache."""
    cache = operands.cache
    return (cache.lengths < 0) | (cache.lengths > cache.capacity - count_new(operands))


def new_positions(operands: Operands) -> jax.Array:
    """[batch, tokens]."""
    return operands.cache.lengths[:, None] + jnp.arange(operands.query.shape[1])[None]


def rotated(operands: Operands) -> Operands:
    """With float32 queries, keys and values, and the rotary tables applied."""
    query, key, value = (array.astype(jnp.float32) for array in operands[:3])
    if operands.rotary is not None:
        positions = new_positions(operands)
        cos, sin = (table.at[positions].get(mode="clip")[:, :, None] for table in operands.rotary)
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
    return operands._replace(query=query, key=key, value=value, rotary=None)


def pad_heads(array: jax.Array, cache: KVCache) -> jax.Array:
    """With zeros up to the cache's stored head size."""
    extra = cache.keys.shape[-1] - array.shape[-1]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)]) if extra else array


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
