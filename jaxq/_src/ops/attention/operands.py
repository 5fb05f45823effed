"""What the attention primitive takes, and which of its tokens are padding."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Operands(NamedTuple):
    query: jax.Array  # [*batch, queries, heads, dim]
    key: jax.Array  # [*batch, keys, kv_heads, dim]
    value: jax.Array
    query_lengths: jax.Array | None = None  # int32 [*batch]
    key_lengths: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float
    is_causal: bool
    pv: str
    kernel: str


def count_valid(operands: Operands, is_causal: bool) -> tuple[jax.Array, jax.Array]:
    """How many queries give a result, and how many keys they attend to: each [*batch]."""

    def clamp(lengths: jax.Array | None, array: jax.Array) -> jax.Array:
        tokens = jnp.full(array.shape[:-3], array.shape[-3], jnp.int32)
        return tokens if lengths is None else jnp.clip(lengths, 0, tokens)

    queries = clamp(operands.query_lengths, operands.query)
    keys = clamp(operands.key_lengths, operands.key)
    if is_causal:
        keys = jnp.minimum(keys, queries)
    return jnp.where(keys > 0, queries, 0), keys


def keep_first(array: jax.Array, counts: jax.Array) -> jax.Array:
    """[*batch, tokens, heads, dim] with zeros from token `counts` on, whatever was there."""
    tokens = jax.lax.broadcasted_iota(jnp.int32, (*array.shape[:-2], 1, 1), array.ndim - 3)
    return jnp.where(tokens < counts[..., None, None, None], array, 0)


def clear_padding(operands: Operands, is_causal: bool) -> Operands:
    """With zeros for padding, and both lengths as `count_valid` gives them if there were any."""
    query, key, value, query_lengths, key_lengths = operands
    if query_lengths is None and key_lengths is None:
        return operands
    queries, keys = count_valid(operands, is_causal)
    return Operands(
        keep_first(query, queries), keep_first(key, keys), keep_first(value, keys), queries, keys
    )


def smooth(key: jax.Array, counts: jax.Array) -> jax.Array:
    """The first `counts` keys less their mean, in float32, and then zeros."""
    key = keep_first(key.astype(jnp.float32), counts)
    share = 1 / jnp.maximum(counts, 1).astype(jnp.float32)  # Applied first, so no sum overflows.
    mean = (key * share[..., None, None, None]).sum(axis=-3, keepdims=True)
    return keep_first(key - mean, counts)


def split_tokens(array: jax.Array, size: int) -> jax.Array:
    """[*batch, tokens, heads, dim] -> [blocks, *batch, size, heads, dim], padded with zeros."""
    *batch, tokens, heads, dim = array.shape
    blocks = (tokens + size - 1) // size
    padded = jnp.pad(array, [(0, 0)] * len(batch) + [(0, blocks * size - tokens), (0, 0), (0, 0)])
    return jnp.moveaxis(padded.reshape(*batch, blocks, size, heads, dim), -4, 0)
