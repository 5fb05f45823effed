"""What the attention primitive becomes on each platform."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.ops.attention.blockwise import TILE_KEYS, blockwise_attention
from jaxq._src.ops.attention.exact import exact_attention
from jaxq._src.ops.attention.operands import Operands, Options, count_valid, smooth
from jaxq._src.ops.handlers import call, or_empty
from jaxq._src.ops.override import AUTO
from jaxq._src.ops.signature import Shard
from jaxq._src.runtime import native

KERNELS = ("wgmma", "mma")
HEAD_DIMS = (64, 128)
MIN_KERNEL_QUERIES = 64  # Fewer do not repay quantizing the keys and values.


@functools.cache
def warn_of_exact_attention(reason: str) -> None:
    """Warns once for each reason."""
    warnings.warn(
        f"jaxq.dot_product_attention falls back to exact attention, unquantized, because {reason}.",
        RuntimeWarning,
        stacklevel=3,
    )


def lower_attention(operands: Operands, options: Options, shard: Shard) -> jax.Array:
    shape = operands.query.shape
    batch = shape[:-3]
    flat = jax.tree.map(lambda x: x.reshape(math.prod(batch), *x.shape[len(batch) :]), operands)
    if 0 in shape:  # vmap over nothing.
        return operands.query
    attend = _on_cuda if shard.platform == "cuda" else blockwise_attention
    return attend(flat, options).reshape(shape)


def _on_cuda(operands: Operands, options: Options) -> jax.Array:
    _, queries, _, dim = operands.query.shape
    short = isinstance(queries, int) and queries < MIN_KERNEL_QUERIES
    if (short and options.kernel == AUTO) or not native.usable("cuda"):
        return exact_attention(operands, options, on_gpu=True)
    head_dim = min(size for size in HEAD_DIMS if size >= dim)
    kernel, head_bytes = _plan(operands.key.shape[1], head_dim, options)
    if kernel == "none":
        warn_of_exact_attention("its kernels need a GPU of compute capability 8.0 or later")
        return exact_attention(operands, options, on_gpu=True)
    return _call_kernel(operands, options, head_dim, head_bytes)


def _plan(keys: int, head_dim: int, options: Options) -> tuple[str, int]:
    """The kernel's name, and the bytes of workspace for each head of keys."""
    if not isinstance(keys, int):  # Symbolic. A long sequence's workspace is linear in its tiles.
        many = 2**13
        kernel, size = _plan(many * TILE_KEYS, head_dim, options)
        tile_bytes = _plan((many + 1) * TILE_KEYS, head_dim, options)[1] - size
        return kernel, size + tile_bytes * (keys // TILE_KEYS + 1 - many)
    plan = functools.partial(
        native.module("cpu").plan_attention,
        keys=keys,
        head_dim=head_dim,
        pv=options.pv,
        kernel=options.kernel,
    )
    kernels, sizes = zip(
        *native.for_cuda_cards(lambda card: plan(device=card)).values(), strict=True
    )
    return "none" if "none" in kernels else kernels[0], max(sizes)


def _call_kernel(operands: Operands, options: Options, head_dim: int, head_bytes: int) -> jax.Array:
    query, key, value, query_lengths, key_lengths = operands
    batch, _, kv_heads, dim = key.shape
    dtype = query.dtype
    if dtype == jnp.float32:
        # Smoothed first, or an offset that the keys share would use up bfloat16's few bits.
        key = smooth(key, count_valid(operands, options.is_causal)[1])
        query, key, value = (array.astype(jnp.bfloat16) for array in (query, key, value))
    if dim != head_dim:
        widths = [(0, 0)] * 3 + [(0, head_dim - dim)]
        query, key, value = (jnp.pad(array, widths) for array in (query, key, value))
    (result,) = call(
        "attention",
        [jax.ShapeDtypeStruct(query.shape, query.dtype)],
        query,
        key,
        value,
        or_empty(query_lengths, jnp.int32),
        or_empty(key_lengths, jnp.int32),
        workspace_bytes=batch * kv_heads * head_bytes,
        scale=np.float32(options.scale),
        is_causal=options.is_causal,
        pv=options.pv,
        kernel=options.kernel,
    )
    return result[..., :dim].astype(dtype)
