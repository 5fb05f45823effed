"""What the matmul primitive becomes on each platform."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxq.array import QArray
from jaxq.codes import dequantize
from jaxq.ops import native
from jaxq.ops.operands import Operands, Options, result_shape, spread
from jaxq.ops.plan import DEQUANTIZE, count_tokens, plan_matmul
from jaxq.scales import HALF_HEADROOM


def lower_matmul(platform: str, operands: Operands, options: Options) -> jax.Array:
    x, qw, _ = operands
    shape = result_shape(operands, options)
    if 0 in shape:
        return jnp.zeros(shape, options.out_dtype)
    if platform == "other" or not native.usable(platform):
        dtype = jnp.bfloat16 if x.dtype == jnp.bfloat16 and platform != "cpu" else jnp.float32
        return _finish(_dot(platform, x, dequantize(qw, dtype).mT, options), operands, options)
    plan = plan_matmul(platform, count_tokens(x.shape, qw), x.dtype, qw)
    if options.transposed or plan.kernel == DEQUANTIZE:
        return _dequantize_and_dot(platform, operands, options)
    return _fused_matmul(operands, options)


def _fused_matmul(operands: Operands, options: Options) -> jax.Array:
    x, qw, bias = operands
    result = jax.ShapeDtypeStruct(result_shape(operands, options), options.out_dtype)
    return _call("matmul", result, qw, x, _or_empty(bias, jnp.float32))


def _dequantize_and_dot(platform: str, operands: Operands, options: Options) -> jax.Array:
    x, qw, _ = operands
    # float16 cannot hold weights of every magnitude, so its channel scales come after the dot.
    # Transposed, they would come before it, where they could overflow just the same.
    in_float32 = platform == "cpu" or (x.dtype == jnp.float16 and options.transposed)
    dtype = jnp.float32 if in_float32 else x.dtype
    *stack, k, n = qw.shape
    # The handler ignores x. As an operand it stops XLA from making every layer's matrix at once.
    weights = _call("dequantize", jax.ShapeDtypeStruct((*stack, n, k), dtype), qw, x)
    y = _dot(platform, x, weights, options)
    if dtype == jnp.float16:
        y *= spread(qw.channel_scales / HALF_HEADROOM, operands)
    return _finish(y, operands, options)


def _dot(platform: str, x: jax.Array, weights: jax.Array, options: Options) -> jax.Array:
    """x times float weights [*stack, N, K], in float32."""
    stack = tuple(range(weights.ndim - 2))
    contracted = weights.ndim - (2 if options.transposed else 1)
    precision: jax.lax.PrecisionLike = jax.lax.Precision.DEFAULT
    if weights.dtype == jnp.float32:
        # A GPU's default, TF32, would use up nearly all of the error that jaxq allows itself.
        three_passes = jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3
        on_tensor_cores = platform == "cuda" and native.obstacle(platform) is None
        precision = three_passes if on_tensor_cores else jax.lax.Precision.HIGHEST
    return jax.lax.dot_general(
        x.astype(weights.dtype),
        weights,
        (((x.ndim - 1,), (contracted,)), (stack, stack)),
        precision=precision,
        preferred_element_type=jnp.float32,
    )


def _finish(y: jax.Array, operands: Operands, options: Options) -> jax.Array:
    if operands.bias is not None:
        y += spread(operands.bias.astype(jnp.float32), operands)
    return y.astype(options.out_dtype)


def _call(
    operation: str, result: jax.ShapeDtypeStruct, qw: QArray, *operands: jax.Array
) -> jax.Array:
    """Calls a handler. Each takes the weights first, with empty arrays for absent leaves."""
    return jax.ffi.ffi_call(native.target(operation), result)(
        qw.codes,
        qw.channel_scales,
        _or_empty(qw.group_scales, jnp.float16),
        _or_empty(qw.zeros, jnp.float16),
        *operands,
        format=qw.format,
        group_size=np.int64(qw.group_size),
    )


def _or_empty(array: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    return jnp.zeros(0, dtype) if array is None else array
