"""Checks the arguments of `dot_product_attention`, and gives them a batch axis if they lack one."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxq._src.ops.attention.operands import Operands
from jaxq._src.runtime.checks import as_array, as_float_array


def check_operands(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    query_lengths: ArrayLike | None,
    key_lengths: ArrayLike | None,
    dtype: DTypeLike | None,
) -> Operands:
    q, k, v = map(as_float_array, (query, key, value), ("query", "key", "value"))
    shapes = f"query has shape {q.shape}, key {k.shape} and value {v.shape}"
    if min(q.ndim, k.ndim) < 3:
        raise ValueError(f"{shapes}, but each must be [..., tokens, heads, dim]")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"{shapes}, but key and value may differ only in their last axis")
    dtype = jnp.result_type(q, k, v) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, got {dtype}")
    q, k, v = ((x[None] if x.ndim == 3 else x).astype(dtype) for x in (q, k, v))
    batch = q.shape[:-3]
    if k.shape[:-3] != batch or k.shape[-1] != q.shape[-1]:
        raise ValueError(f"{shapes}, but their batch axes and head dimensions must be the same")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"{shapes}, but query's heads must be a multiple of key's")
    return Operands(
        q,
        k,
        v,
        _check_lengths(query_lengths, "query_seq_lengths", batch),
        _check_lengths(key_lengths, "key_value_seq_lengths", batch),
    )


def check_scale(scale: ArrayLike | None, dim: int) -> float | jax.Array:
    """A float, unless it is traced."""
    if scale is None:
        return 1 / math.sqrt(max(dim, 1))
    array = as_array(scale, "scale")
    if array.ndim or jnp.iscomplexobj(array):
        raise ValueError(f"scale must be a real scalar, got {array.dtype} of shape {array.shape}")
    if isinstance(array, jax.core.Tracer):
        return array
    if not math.isfinite(number := float(np.asarray(array))):
        raise ValueError(f"scale must be finite, got {scale}")
    return number


def check_flag(flag: Any, name: str) -> bool:
    if isinstance(flag, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python bool, not traced; make it a static argument")
    return bool(flag)


def check_like_logits(value: ArrayLike, name: str, operands: Operands) -> jax.Array:
    """A mask or a bias, with as many axes as the logits."""
    array = as_array(value, name)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, got {array.dtype}")
    *batch, queries, heads, _ = operands.query.shape
    logits = (*batch, heads, queries, operands.key.shape[-3])
    shape = (1,) * (len(logits) - array.ndim) + array.shape
    if array.ndim > len(logits) or any(a not in (1, b) for a, b in zip(shape, logits, strict=True)):
        raise ValueError(
            f"{name} has shape {array.shape}, which does not broadcast to [..., heads, queries, "
            f"keys], {logits}"
        )
    return array.reshape(shape)


def _check_lengths(value: ArrayLike | None, name: str, batch: tuple[int, ...]) -> jax.Array | None:
    if value is None:
        return None
    lengths = as_array(value, name)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {lengths.dtype}")
    if lengths.shape != batch and (lengths.shape, batch) != ((), (1,)):
        raise ValueError(f"{name} has shape {lengths.shape}, but the batch has shape {batch}")
    if not np.can_cast(lengths.dtype, np.int32):
        lengths = jnp.clip(lengths, 0, np.iinfo(np.int32).max)
    return lengths.astype(jnp.int32).reshape(batch)
