"""The product of quantized activations and quantized weights, in plain JAX."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxq._src.array.codes import to_codes
from jaxq._src.array.qarray import QArray
from jaxq._src.formats.activations import quantize_groups
from jaxq._src.formats.layout import PER_CHANNEL, ceil_div, pad_axis
from jaxq._src.ops.matmul.plan import count_tokens
from jaxq._src.runtime.meshes import vary_with

# Inputs that share their scales are summed as integers, a span at a time. A product of two bytes
# is under 2^15 in size, so int32 holds the sum of 2^16 of them.
_LONGEST_SPAN = 65536
# A float32 dot stands in for an integer one, on this many inputs at a time. Their products sum to
# 2^9 * 2^14 at most, and float32 holds every integer up to 2^24.
_EXACT_IN_FLOAT32 = 512
# The default precision may round factors to bfloat16, which holds every 8-bit code exactly.
_FASTEST = jax.lax.Precision.DEFAULT

# The codes and scales of x, and the codes, scales and zeros of the weights.
Span = tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array | None]


def code_dot(x: jax.Array, qw: QArray, activations: str) -> jax.Array:
    """x [*stack, *tokens, K] times `qw`, in float32. A float x is quantized first."""
    # The barrier keeps XLA from unpacking every layer's codes at once.
    x, words = jax.lax.optimization_barrier((x, qw.codes))
    codes, scales, zeros = to_codes(dataclasses.replace(qw, codes=words))
    *stack, k, n = qw.shape
    tokens = count_tokens(x.shape, qw)
    group_size = k if qw.group_size == PER_CHANNEL else qw.group_size
    groups = ceil_div(k, group_size)

    x_codes = pad_axis(x, -1, group_size).reshape(*stack, tokens, groups, group_size)
    if jnp.issubdtype(x.dtype, jnp.floating):
        x_codes, x_scales = quantize_groups(x_codes, activations)
    else:
        x_scales = jnp.ones((*stack, tokens, groups, 1), jnp.float32)

    # A span is a group, or a part of one that is too long to sum in int32.
    length = ceil_div(group_size, ceil_div(group_size, _LONGEST_SPAN))
    count = ceil_div(k, length)

    def by_span(array: jax.Array, axis: int) -> jax.Array:
        array = jnp.moveaxis(array, axis, 0)
        return jnp.broadcast_to(array, (count, *array.shape[1:]))

    spans = (
        by_span(pad_axis(x_codes, -1, length).reshape(*stack, tokens, count, length), -2),
        by_span(x_scales, -2),
        by_span(pad_axis(codes, -2, length).reshape(*stack, count, length, n), -3),
        by_span(scales[..., None, :], -3),
        None if zeros is None else by_span(zeros[..., None, :], -3),
    )

    def add_span(total: jax.Array, span: Span) -> tuple[jax.Array, None]:
        x_codes, x_scales, codes, scales, zeros = span
        sums = _sum_products(x_codes, codes, activations)
        if zeros is not None:
            sums -= zeros * x_codes.astype(jnp.float32).sum(axis=-1, keepdims=True)
        # The smaller scale comes first, so that nothing overflows unless the result does.
        x_is_smaller = x_scales < jnp.abs(scales)
        sums *= jnp.where(x_is_smaller, x_scales, scales)
        return total + sums * jnp.where(x_is_smaller, scales, x_scales), None

    # A loop, since the sums of all spans at once would be many times the size of the result.
    y, _ = jax.lax.scan(add_span, vary_with(jnp.zeros((*stack, tokens, n), jnp.float32), x), spans)
    return y.reshape(*x.shape[:-1], n)


def _sum_products(x: jax.Array, w: jax.Array, activations: str) -> jax.Array:
    """Codes [..., M, K] times codes [..., K, N]. Integer sums are exact, and rounded once."""
    if activations == "fp8":
        return jnp.matmul(x, w.astype(jnp.float32), precision=_FASTEST)
    if activations != "int16":
        return _int8_dot(x, w).astype(jnp.float32)
    # An int16 is 256 * (x >> 8) + (x & 255), so its product is made of those of two bytes. The low
    # byte loses 128 to fit an int8, and 128 times the sum of the weights makes up for that.
    x = x.astype(jnp.int32)
    low = _int8_dot((x & 255) - 128, w) + 128 * w.sum(axis=-2, keepdims=True, dtype=jnp.int32)
    high = _int8_dot(x >> 8, w) + (low >> 8)
    # The result, 256 * high + (low & 255), may not fit int32. It is cut at bit 20 into two parts
    # that float32 holds exactly, so only their sum is rounded.
    top, bottom = high >> 12, (high & 4095) << 8 | low & 255
    return top.astype(jnp.float32) * 2.0**20 + bottom.astype(jnp.float32)


def _int8_dot(x: jax.Array, w: jax.Array) -> jax.Array:
    """An exact int32 product of bytes. XLA's own int8 dot doubled some sums on Hopper GPUs."""
    length = min(x.shape[-1], _EXACT_IN_FLOAT32)
    x, w = pad_axis(x, -1, length), pad_axis(w, -2, length)

    def add_part(part: jax.Array, total: jax.Array) -> jax.Array:
        left, right = (
            jax.lax.dynamic_slice_in_dim(codes, part * length, length, axis).astype(jnp.float32)
            for codes, axis in ((x, x.ndim - 1), (w, w.ndim - 2))
        )
        return total + jnp.matmul(left, right, precision=_FASTEST).astype(jnp.int32)

    zeros = vary_with(jnp.zeros((*x.shape[:-1], w.shape[-1]), jnp.int32), x)
    sums: jax.Array = jax.lax.fori_loop(0, x.shape[-1] // length, add_part, zeros)
    return sums
