"""`dot_product_attention`: chooses between the quantized primitive and exact attention."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxq._src.ops.attention.checks import (
    check_flag,
    check_like_logits,
    check_operands,
    check_scale,
)
from jaxq._src.ops.attention.fallback import Logits, through_flax, through_jax
from jaxq._src.ops.attention.lowering import HEAD_DIMS, KERNELS, warn_of_exact_attention
from jaxq._src.ops.attention.masks import split_mask
from jaxq._src.ops.attention.operands import Operands, Options, clear_padding
from jaxq._src.ops.attention.primitive import attention_op
from jaxq._src.ops.override import AUTO, forced_kernel
from jaxq._src.runtime.meshes import vary_with

_KERNEL_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    pv: str = "fp8",
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    # Flax's. Linen passes only the keywords that the signature names.
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
) -> Any:
    """`jax.nn.dot_product_attention` with 8-bit products, by the method of SageAttention.

    It also serves as a Flax layer's `attention_fn`. The gradient is that of exact attention,
    through JAX's own. On a GPU, queries too short to gain take exact attention.

    These take exact attention, and warn once: `bias`, `mask`, `local_window_size`,
    `implementation`, `return_residual`, active dropout, `precision`, `module`, Linen's einsums,
    and a head dimension above 128. The softmax of the quantized path is always in float32.

    Args:
        query: floats [..., queries, heads, dim].
        key: [..., keys, kv_heads, dim], where `heads` is a multiple of `kv_heads`.
        value: [..., keys, kv_heads, value_dim].
        bias: added to the logits. It broadcasts to [..., heads, queries, keys], as does `mask`.
        mask: True where a query sees a key. Numbers mean the same if they are whole, none is
            negative and not all are 0, as Flax's are. Others, such as 0 and -inf, are a bias.
        scale: of the logits; by default 1 / sqrt(dim).
        is_causal: query i sees keys 0 to i.
        query_seq_lengths: integers [...]. Later queries are padding, and give zeros.
        key_value_seq_lengths: integers [...]. Later keys and values are padding, which may hold
            anything. A sequence with no keys gives zeros.
        pv: the type in which the softmax meets the values: "fp8", or "f16" for more accuracy.
        dtype: what the inputs are converted to; by default their common type.

    Returns:
        [..., queries, heads, value_dim]. With `return_residual`, also each query's log-sum-exp.
    """
    if not isinstance(pv, str) or pv not in ("fp8", "f16"):
        raise ValueError(f"pv must be 'fp8' or 'f16', got {pv!r}")
    is_causal = check_flag(is_causal, "is_causal")
    operands = check_operands(query, key, value, query_seq_lengths, key_value_seq_lengths, dtype)
    dtype, value_dim = operands.query.dtype, operands.value.shape[-1]
    scale = check_scale(scale, operands.query.shape[-1])
    operands = _of_one_width(operands)
    if isinstance(scale, jax.Array):  # Traced, so it goes into the queries.
        operands = clear_padding(_widened(operands), is_causal)
        operands, scale = operands._replace(query=operands.query * scale), 1.0
    elif dtype.itemsize == 1:
        operands = _widened(operands)
    if isinstance(local_window_size, int):
        local_window_size = (local_window_size, local_window_size)
    bias = None if bias is None else check_like_logits(bias, "bias", operands)
    mask = None if mask is None else check_like_logits(mask, "mask", operands)
    logits = Logits(scale, is_causal, bias, mask, local_window_size)
    if mask is not None and mask.dtype != bool:
        mask, added = split_mask(mask, dtype if implementation == "cudnn" else jnp.float32)
        logits = logits._replace(mask=mask, bias=added if bias is None else bias + added)

    for_jax = _given(implementation=implementation, return_residual=return_residual or None)
    for_flax = _given(
        dropout_rate=None if deterministic else dropout_rate or None,
        precision=None if precision in ("default", jax.lax.Precision.DEFAULT) else precision,
        module=module,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    if for_jax and for_flax:
        raise ValueError(f"{' and '.join(for_jax)} cannot be used with {' and '.join(for_flax)}")
    if "dropout_rate" in for_flax and dropout_rng is None:
        raise ValueError(f"dropout_rate={dropout_rate} needs a dropout_rng, or deterministic=True")
    unserved = _given(bias=bias, mask=mask, local_window_size=local_window_size, **for_jax)
    reasons = [f"its kernels cannot serve `{name}`" for name in unserved | for_flax]
    if operands.query.shape[-1] > max(HEAD_DIMS):
        reasons.append(f"its kernels serve head dimensions up to {max(HEAD_DIMS)}")
    for reason in reasons:
        warn_of_exact_attention(reason)

    if for_flax:
        dropout = {"dropout_rng": dropout_rng, "broadcast_dropout": broadcast_dropout}
        results = through_flax(operands, logits, **dropout, **for_flax)
    elif reasons:
        results = through_jax(operands, logits, **for_jax)
    else:
        results = _quantized(operands, scale, is_causal, pv)
    if np.ndim(query) == 3:
        results = jax.tree.map(lambda x: x[0], results)
    if return_residual:
        return results[0][..., :value_dim].astype(dtype), results[1].astype(dtype)
    return results[..., :value_dim].astype(dtype)


def _quantized(operands: Operands, scale: float, is_causal: bool, pv: str) -> jax.Array:
    if 0 in operands.query.shape + operands.key.shape:
        return jnp.zeros_like(operands.query)
    if operands.query.dtype not in _KERNEL_DTYPES:
        operands = _widened(operands)
    kernel = forced_kernel()
    options = Options(scale, is_causal, pv, kernel if kernel in KERNELS else AUTO)
    return attention_op(vary_with(operands, ()), options)


def _of_one_width(operands: Operands) -> Operands:
    """Pads the narrower heads with zeros, which change no logit and no channel of the result."""
    width = max(operands.key.shape[-1], operands.value.shape[-1])

    def pad(array: jax.Array) -> jax.Array:
        missing = width - array.shape[-1]
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array

    query, key, value = map(pad, operands[:3])
    return operands._replace(query=query, key=key, value=value)


def _widened(operands: Operands) -> Operands:
    query, key, value = (array.astype(jnp.float32) for array in operands[:3])
    return operands._replace(query=query, key=key, value=value)


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: argument for name, argument in arguments.items() if argument is not None}
