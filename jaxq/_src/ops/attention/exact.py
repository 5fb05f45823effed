"""JAX's exact attention, with jaxq's promises about padding, in memory linear in the tokens."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._src.ops.attention.operands import (
    Operands,
    Options,
    clear_padding,
    keep_first,
    split_tokens,
)

_BLOCK_QUERIES = 256
# JAX rounds the weights to the values' type. In float16 each may lose 2^-25, however small it is.
_MOST_KEYS_IN_FLOAT16 = 2**14


def exact_attention(operands: Operands, options: Options, on_gpu: bool = False) -> jax.Array:
    if operands.query.ndim > 4:
        return jax.vmap(functools.partial(exact_attention, options=options, on_gpu=on_gpu))(
            operands
        )
    query, key, value, queries, keys = clear_padding(operands, options.is_causal)
    tokens = query.shape[1]
    if options.is_causal:  # No query sees the keys after the last query.
        seen = jax.core.min_dim(tokens, key.shape[1])
        key, value = key[:, :seen], value[:, :seen]
    few_keys = isinstance(key.shape[1], int) and key.shape[1] <= _MOST_KEYS_IN_FLOAT16
    function = jax.nn.dot_product_attention if on_gpu and few_keys else jax_attention
    attend = functools.partial(function, scale=options.scale, key_value_seq_lengths=keys)
    if isinstance(tokens, int) and tokens <= _BLOCK_QUERIES:
        result = attend(query, key, value, is_causal=options.is_causal)
    else:
        result = _in_blocks(attend, query, key, value, options.is_causal)
    return result if queries is None else keep_first(result, queries)


def jax_attention(query: jax.Array, key: jax.Array, value: jax.Array, **keywords: Any) -> Any:
    """`jax.nn.dot_product_attention`, whose own float16 does not compile for a CPU or a TPU."""
    dtype = query.dtype
    if dtype == jnp.float16 and keywords.get("implementation") != "cudnn":
        query, key, value = (array.astype(jnp.float32) for array in (query, key, value))
    results = jax.nn.dot_product_attention(query, key, value, **keywords)
    return jax.tree.map(lambda result: result.astype(dtype), results)


def _in_blocks(
    attend: functools.partial[Any],
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    is_causal: bool,
) -> jax.Array:
    """A block of queries at a time. The gradient computes each block's scores again."""
    batch, tokens, heads, dim = query.shape
    # So that the blocks' gradients are summed in float32.
    key, value = key.astype(jnp.float32), value.astype(jnp.float32)

    def attend_block(block: tuple[jax.Array, jax.Array]) -> Any:
        first, rows = block
        mask = None
        if is_causal:
            mask = jnp.arange(key.shape[1])[None] <= first + jnp.arange(_BLOCK_QUERIES)[:, None]
        return attend(rows, key.astype(rows.dtype), value.astype(rows.dtype), mask=mask)

    blocks = split_tokens(query, _BLOCK_QUERIES)
    firsts = jnp.arange(blocks.shape[0]) * _BLOCK_QUERIES
    results = jax.lax.map(jax.checkpoint(attend_block, prevent_cse=False), (firsts, blocks))
    return jnp.moveaxis(results, 0, 1).reshape(batch, -1, heads, dim)[:, :tokens]
