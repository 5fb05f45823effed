"""Quantized attention in plain JAX, a tile of keys at a time, rounding as cc/cuda/attention does.

Axes: b batch, t query, s key in its tile, k key-value head, g query head in its group, d channel.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.transform import InputTransform
from jaxq._src.formats import FP8
from jaxq._src.formats.activations import quantize_groups
from jaxq._src.formats.layout import pad_axis
from jaxq._src.ops.attention.operands import (
    Operands,
    Options,
    count_valid,
    keep_first,
    smooth,
    split_tokens,
)

TILE_KEYS = 128
_KEY_SCALES = 4  # In a tile. Key j has scale j % 8 // 2.
_MIX = 4  # Neighbouring channels that are rotated together.
_LARGEST_FACTOR = np.float32(2.0**100)  # Times any sum of int8 products, it stays finite.
_MOST_OCTAVES_DOWN = 40  # From the largest weight to a tile's scale, so that no sum overflows.


class _State(NamedTuple):
    """For each query. Scores are in base 2, and P is the softmax before it is normalised."""

    largest: jax.Array  # Of the scores so far.
    top: jax.Array  # The score that has a P of 448 in the two sums.
    total: jax.Array  # The sum of P.
    sums: jax.Array  # The sum of P times V.


def blockwise_attention(operands: Operands, options: Options) -> jax.Array:
    """For operands with one batch axis."""
    query, key, value, _, _ = operands
    batch, tokens, heads, dim = query.shape
    kv_heads = key.shape[2]
    queries, keys = count_valid(operands, options.is_causal)

    grouped = keep_first(query, queries).reshape(batch, tokens, kv_heads, heads // kv_heads, dim)
    query_codes, query_scales = quantize_groups(_mix(grouped.transpose(0, 2, 3, 1, 4)), "int8")
    query_codes *= math.copysign(1, options.scale)
    query_factors = query_scales * (abs(options.scale) * math.log2(math.e) * _MIX**2)
    key_codes, key_scales = _quantize_keys(split_tokens(_mix(smooth(key, keys)), TILE_KEYS))
    value_codes, value_scales = _quantize_values(keep_first(value, keys), options.pv)

    seen = keys[:, None]
    if options.is_causal:
        seen = jnp.minimum(seen, jnp.arange(1, tokens + 1, dtype=jnp.int32)[None])

    def add_tile(state: _State, tile: tuple[jax.Array, ...]) -> tuple[_State, None]:
        index, key_codes, key_scales, value_codes = tile
        factors = jnp.minimum(query_factors * key_scales[:, :, None, None], _LARGEST_FACTOR)
        scores = jnp.einsum("bkgtd,bksd->bkgts", query_codes, key_codes) * factors
        positions = index * TILE_KEYS + jax.lax.broadcasted_iota(jnp.int32, scores.shape, 4)
        scores = jnp.where(positions < seen[:, None, None, :, None], scores, -jnp.inf)
        # P follows the tile's own largest score, since beside the largest of all, a long tail of
        # small weights would round to zero.
        top = scores.max(axis=-1, keepdims=True)
        largest = jnp.maximum(state.largest, top)
        top = jnp.maximum(top, largest - _MOST_OCTAVES_DOWN)
        weights = _round(jnp.exp2(scores - top) * FP8.max_code, options.pv)
        # A TPU's default precision holds every e4m3, but not every float16.
        precision = "highest" if options.pv == "f16" else None
        added = jnp.einsum("bkgts,bskd->bkgtd", weights, value_codes, precision=precision)
        rescale = jnp.exp2(state.top - top)
        # Summed as they were rounded, the weights make 1.
        total = state.total * rescale + weights.sum(axis=-1, keepdims=True)
        return _State(largest, top, total, state.sums * rescale + added), None

    lowest = jnp.full_like(query_scales, np.finfo(np.float32).min)
    start = _State(lowest, lowest, jnp.zeros_like(lowest), jnp.zeros_like(query_codes[..., :dim]))
    indices = jnp.arange(key_codes.shape[0], dtype=jnp.int32)
    tiles = indices, key_codes, key_scales, split_tokens(value_codes, TILE_KEYS)
    (_, _, total, sums), _ = jax.lax.scan(add_tile, start, tiles)

    result = sums / jnp.maximum(total, 1) * value_scales[:, :, None, None]
    result = result.transpose(0, 3, 1, 2, 4).reshape(query.shape)
    # Rounding can carry the largest values past the end of their type.
    largest = float(jnp.finfo(query.dtype).max)  # type: ignore[no-untyped-call]
    return keep_first(jnp.clip(result, -largest, largest), queries).astype(query.dtype)


def _mix(array: jax.Array) -> jax.Array:
    """Spreads large channels over their neighbours, divided by _MIX so that no sum overflows."""
    padded = pad_axis(array.astype(jnp.float32), -1, _MIX)
    return InputTransform(hadamard_block=_MIX).apply(padded / _MIX)


def _quantize_keys(tiles: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[tiles, b, s, k, d] -> codes [tiles, b, k, s, d], and each key's scale [tiles, b, k, s]."""
    tiles = tiles.swapaxes(2, 3)
    *outer, _, dim = tiles.shape
    classes = tiles.reshape(*outer, TILE_KEYS // 8, _KEY_SCALES, 2, dim).swapaxes(3, 4)
    codes, scales = quantize_groups(classes.reshape(*outer, _KEY_SCALES, -1), "int8")
    codes = codes.reshape(classes.shape).swapaxes(3, 4).reshape(tiles.shape)
    return codes, scales[..., np.arange(TILE_KEYS) % 8 // 2, 0]


def _quantize_values(value: jax.Array, pv: str) -> tuple[jax.Array, jax.Array]:
    """[b, keys, k, d] -> codes of that shape, and scales [b, k, d]."""
    channels = jnp.moveaxis(value.astype(jnp.float32), 1, -1)
    codes, scales = quantize_groups(channels, "fp8")
    if pv == "f16":
        codes = _round(channels / scales, pv)
    return jnp.moveaxis(codes, -1, 1), scales[..., 0]


def _round(values: jax.Array, pv: str) -> jax.Array:
    return FP8.round(values) if pv == "fp8" else values.astype(jnp.float16).astype(jnp.float32)
