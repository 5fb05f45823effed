"""`cached_attention` in plain JAX, in float32.

Each row goes through its own keys a block at a time, with a running softmax. So its time follows
its length, and its bits depend on no other row.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.activations import quantize_groups
from jaxq._src.ops.cached.cache import DTYPES, KVCache
from jaxq._src.ops.cached.operands import (
    Operands,
    Options,
    count_new,
    new_positions,
    overflows,
    pad_heads,
    rotated,
)
from jaxq._src.runtime.meshes import vary_with

_BLOCK_KEYS = 128
_BLOCK_QUERIES = 128
_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def plain_attention(operands: Operands, options: Options) -> tuple[jax.Array, KVCache]:
    dtype, tokens = operands.query.dtype, operands.query.shape[1]
    operands = rotated(operands)
    failed = overflows(operands)
    counts = jnp.where(failed, 0, count_new(operands))
    is_new = jnp.arange(tokens)[None] < counts[:, None]
    cache = _append(operands, is_new)
    result, blocks_read = _attend(operands._replace(cache=cache, lengths=counts), options)
    result = jnp.where(is_new[..., None, None], result, 0)
    result = jnp.where(failed[:, None, None, None], jnp.nan, result)
    lengths = cache.lengths + count_new(operands)
    # The counters stay zero, but XLA cannot know that. Through them the next call's writes wait for
    # this one's reads; otherwise XLA would copy the cache, to let both happen at once.
    counters = cache.counters + jnp.minimum(blocks_read, 0)[:, None, None]
    return result.astype(dtype), dataclasses.replace(cache, lengths=lengths, counters=counters)


def _append(operands: Operands, is_new: jax.Array) -> KVCache:
    """The cache with the new tokens written, and its old lengths."""
    cache = operands.cache
    rows, heads = jnp.arange(len(is_new))[:, None, None], jnp.arange(cache.kv_heads)[None, None]
    places = jnp.where(is_new, new_positions(operands), cache.capacity)[..., None]
    places += cache.counters[:, None, :, 0]

    def write(buffer: jax.Array, new: jax.Array) -> jax.Array:
        return buffer.at[rows, heads, places].set(new, mode="drop")

    def store(new: jax.Array, buffer: jax.Array, scales: jax.Array | None) -> Any:
        if scales is not None:
            new, new_scales = quantize_groups(new, cache.format)
            scales = write(scales, new_scales[..., 0])
        stored = pad_heads(new, cache).astype(DTYPES[cache.format]).view(buffer.dtype)
        return write(buffer, stored), scales

    keys, key_scales = store(operands.key, cache.keys, cache.key_scales)
    values, value_scales = store(operands.value, cache.values, cache.value_scales)
    return dataclasses.replace(
        cache, keys=keys, values=values, key_scales=key_scales, value_scales=value_scales
    )


def _attend(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    """The result, which holds anything for padding, and how many blocks each row has read."""
    batch, tokens, heads, dim = operands.query.shape
    size = min(tokens, _BLOCK_QUERIES)
    blocks = -(-tokens // size)
    padded = jnp.pad(operands.query, [(0, 0), (0, blocks * size - tokens), (0, 0), (0, 0)])
    starts, counts = operands.cache.lengths, count_new(operands)

    def attend_block(item: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index, queries = item
        row, skipped = index // blocks, index % blocks * size
        count = jnp.clip(counts[row] - skipped, 0, size)
        return _attend_in_row(queries, row, starts[row] + skipped, count, operands, options)

    grouped = padded.reshape(batch * blocks, size, operands.cache.kv_heads, -1, dim)
    result, read = jax.lax.map(attend_block, (jnp.arange(batch * blocks), grouped))
    return result.reshape(batch, blocks * size, heads, dim)[:, :tokens], read[::blocks]


def _attend_in_row(
    queries: jax.Array,
    row: jax.Array,
    start: jax.Array,
    count: jax.Array,
    operands: Operands,
    options: Options,
) -> tuple[jax.Array, jax.Array]:
    """For queries [tokens, kv_heads, group, dim] from position `start` on, `count` of them real."""
    cache = operands.cache
    size = min(_BLOCK_KEYS, cache.capacity)
    window = options.window or cache.capacity
    first, end = (
        jnp.clip(start - window + 1, 0, cache.capacity),
        jnp.where(count > 0, start + count, 0),
    )
    queries = queries.transpose(1, 2, 0, 3)
    own = (start + jnp.arange(queries.shape[2]))[:, None]

    def add_block(state: Any) -> Any:
        block, peak, total, sums = state
        # The last block may be moved back to fit, and then overlaps the one before it.
        offset = jnp.minimum(block * size, cache.capacity - size)
        positions = offset + jnp.arange(size)
        is_used = (positions >= jnp.maximum(first, block * size)) & (positions < end)
        keys, values = _read(cache, row, offset, size)
        logits = _einsum("hgtd,hkd->hgtk", queries, keys) * options.scale
        if options.softcap is not None:
            logits = options.softcap * jnp.tanh(logits / options.softcap)
        behind = own - positions[None]
        is_seen = is_used[None] & (behind >= 0) & (behind < window)
        logits = jnp.where(is_seen[None, None], logits, -jnp.inf)
        new_peak = jnp.maximum(peak, logits.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
        values = jnp.where(is_used[None, :, None], values, 0)  # A stale NaN would survive 0 * NaN.
        total = decay * total + weights.sum(axis=-1, keepdims=True)
        return block + 1, new_peak, total, decay * sums + _einsum("hgtk,hkd->hgtd", weights, values)

    sinks = jnp.full((*queries.shape[:-1], 1), -jnp.inf, jnp.float32)
    if operands.sinks is not None:
        of_heads = operands.sinks.astype(jnp.float32).reshape(cache.kv_heads, -1, 1, 1)
        sinks = jnp.broadcast_to(of_heads, sinks.shape)
    peak = jnp.maximum(sinks, np.finfo(np.float32).min)
    state = vary_with(
        (first // size, peak, jnp.exp(sinks - peak), jnp.zeros_like(queries)), queries
    )
    last, _, total, sums = jax.lax.while_loop(lambda s: s[0] * size < end, add_block, state)
    return (sums / total).transpose(2, 0, 1, 3), last - first // size


def _read(cache: KVCache, row: jax.Array, offset: jax.Array, size: int) -> list[jax.Array]:
    """A block of keys and one of values, in float32 [kv_heads, size, head_dim]."""

    def block(array: jax.Array) -> jax.Array:
        corner = [jnp.asarray(i, jnp.int32) for i in (row, 0, offset, 0)[: array.ndim]]
        shape = (1, cache.kv_heads, size, cache.head_dim)[: array.ndim]
        return jax.lax.dynamic_slice(array, corner, shape, allow_negative_indices=False)[0]

    def floats(buffer: jax.Array, scales: jax.Array | None) -> jax.Array:
        stored = block(buffer).view(DTYPES[cache.format]).astype(jnp.float32)
        return stored if scales is None else stored * block(scales)[..., None]

    return [floats(cache.keys, cache.key_scales), floats(cache.values, cache.value_scales)]
