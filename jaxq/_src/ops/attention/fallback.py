"""Serves the arguments that the kernels cannot, with the exact attention of JAX or of Flax."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxq._src.ops.attention.exact import jax_attention
from jaxq._src.ops.attention.operands import Operands, clear_padding, keep_first


class Logits(NamedTuple):
    """All that shapes the logits, but for the lengths."""

    scale: float
    is_causal: bool
    bias: jax.Array | None  # These two broadcast to [*batch, heads, queries, keys].
    mask: jax.Array | None
    window: tuple[int, int] | None


def through_jax(operands: Operands, logits: Logits, **keywords: Any) -> Any:
    def attend(operands: Operands, bias: jax.Array | None, mask: jax.Array | None) -> Any:
        if operands.query.ndim > 4:
            size = operands.query.shape[0]
            spread = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), (bias, mask))
            return jax.vmap(attend)(operands, *spread)
        query, key, value, queries, keys = clear_padding(operands, logits.is_causal)
        results = jax_attention(
            query,
            key,
            value,
            bias=bias,
            mask=mask,
            scale=logits.scale,
            is_causal=logits.is_causal,
            query_seq_lengths=queries,
            key_value_seq_lengths=keys,
            local_window_size=logits.window,
            **keywords,
        )
        if queries is None:
            return results
        if isinstance(results, tuple):
            return keep_first(results[0], queries), results[1]
        return keep_first(results, queries)

    return attend(operands, logits.bias, logits.mask)


def through_flax(operands: Operands, logits: Logits, **keywords: Any) -> jax.Array:
    """For the keywords that only Flax has. It takes no scale, lengths, window or groups."""
    from flax import linen, nnx

    query, key, value, queries, keys = clear_padding(operands, logits.is_causal)
    *_, heads, dim = query.shape
    key, value = (jnp.repeat(array, heads // array.shape[-2], axis=-2) for array in (key, value))
    query = query * (logits.scale * math.sqrt(dim))

    shape = (*[1] * (query.ndim - 2), query.shape[-3], key.shape[-3])
    rows, columns = (jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - i) for i in (2, 1))
    masks = [] if logits.mask is None else [logits.mask]
    if logits.is_causal:
        masks.append(columns <= rows)
    if logits.window is not None:
        masks += [columns >= rows - logits.window[0], columns <= rows + logits.window[1]]
    if keys is not None:
        masks.append(columns < keys[..., None, None, None])
    mask = functools.reduce(jnp.logical_and, masks) if masks else None

    # Each API has its own way to sow the weights.
    attend: Any = functools.partial(linen.dot_product_attention, force_fp32_for_softmax=True)
    if isinstance(keywords.get("module"), nnx.Module):
        attend = nnx.dot_product_attention
    with jax.numpy_rank_promotion("allow"):
        result: jax.Array = attend(query, key, value, logits.bias, mask, **keywords)
    return (result if queries is None else keep_first(result, queries)).astype(query.dtype)
