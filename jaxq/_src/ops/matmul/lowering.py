"""What the matmul primitive becomes on each platform."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxq._src.array.codes import dequantize
from jaxq._src.array.qarray import QArray
from jaxq._src.formats.activations import FLOAT
from jaxq._src.formats.scales import HALF_HEADROOM
from jaxq._src.ops.handlers import call_with_weights, or_empty
from jaxq._src.ops.matmul.code_dot import code_dot
from jaxq._src.ops.matmul.operands import Operands, Options, result_shape, scale_tokens, spread
from jaxq._src.ops.matmul.pieces import transposed_in_pieces
from jaxq._src.ops.matmul.plan import DEQUANTIZE, count_tokens, plan_matmul, rounds_in_jax
from jaxq._src.quantize.fake import fake_quantize_activations
from jaxq._src.runtime import native


def lower_matmul(platform: str, operands: Operands, options: Options) -> jax.Array:
    shape = result_shape(operands, options)
    if 0 in shape:
        return jnp.zeros(shape, options.out_dtype)
    if rounds_in_jax(platform, operands.qw, options.activations, options.kernel):
        operands = operands._replace(x=_quantized_values(operands, options), x_scale=None)
        options = dataclasses.replace(options, activations=FLOAT)
    x, qw = operands.x, operands.qw
    has_kernels = platform != "other" and native.usable(platform)
    if has_kernels and not options.transposed:
        tokens = count_tokens(x.shape, qw)
        plan = plan_matmul(platform, tokens, x.dtype, qw, options.activations, options.kernel)
        if plan.kernel != DEQUANTIZE:
            return _fused_matmul(operands, options, plan.workspace_bytes)
    if options.activations != FLOAT:
        return finish(code_dot(x, qw, options.activations), operands, options)
    float_dot = _dequantize_and_dot if has_kernels else _plain_dot
    multiply = functools.partial(float_dot, platform=platform, options=options)
    y = transposed_in_pieces(multiply, x, qw, platform) if options.transposed else multiply(x, qw)
    return finish(y, operands, options)


def _quantized_values(operands: Operands, options: Options) -> jax.Array:
    """What x stands for once it is quantized. A narrower type than float32 would round it again."""
    x = operands.x.astype(jnp.float32)
    if jnp.issubdtype(operands.x.dtype, jnp.floating):
        return fake_quantize_activations(x, options.activations, operands.qw.group_size)
    return x if operands.x_scale is None else scale_tokens(x, operands.x_scale)


def _fused_matmul(operands: Operands, options: Options, workspace_bytes: int) -> jax.Array:
    x, qw, bias, x_scale = operands
    return call_with_weights(
        "matmul",
        jax.ShapeDtypeStruct(result_shape(operands, options), options.out_dtype),
        qw,
        x,
        or_empty(bias, jnp.float32),
        or_empty(x_scale, jnp.float32),
        workspace_bytes=workspace_bytes,
        activations=options.activations,
        kernel=options.kernel,
    )


def _plain_dot(x: jax.Array, qw: QArray, platform: str, options: Options) -> jax.Array:
    dtype = jnp.bfloat16 if x.dtype == jnp.bfloat16 and platform != "cpu" else jnp.float32
    return _dot(platform, x, dequantize(qw, dtype).mT, options)


def _dequantize_and_dot(x: jax.Array, qw: QArray, platform: str, options: Options) -> jax.Array:
    # float16 cannot hold weights of every magnitude, so the handler leaves the channel scales out,
    # and they multiply the result. Transposed, they would have to multiply x, and could overflow.
    half_serves = qw._dequantizes_to_half and not options.transposed
    if (
        x.dtype == jnp.bfloat16
        and half_serves
        and platform == "cuda"
        and not _multiplies_bfloat16(platform)
    ):
        halves, token_scales = _as_float16(x)
        return _dequantize_and_dot(halves, qw, platform, options) * token_scales
    in_float32 = platform == "cpu" or (x.dtype == jnp.float16 and not half_serves)
    dtype = jnp.float32 if in_float32 else x.dtype
    *stack, k, n = qw.shape
    # The handler ignores x. As an operand it stops XLA from making every layer's matrix at once.
    weights = call_with_weights("dequantize", jax.ShapeDtypeStruct((*stack, n, k), dtype), qw, x)
    y = _dot(platform, x, weights, options)
    if dtype == jnp.float16:
        y *= spread(qw.channel_scales / HALF_HEADROOM, Operands(x, qw))
    return y


def _multiplies_bfloat16(platform: str) -> bool:
    """On tensor cores."""
    on_gpu = platform == "cuda" and native.obstacle(platform) is None
    return on_gpu and native.oldest_cuda_architecture() >= 80


def _as_float16(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With the power of two that each token was divided by, which brings its peak under 2^15."""
    x = x.astype(jnp.float32)
    _, exponent = jnp.frexp(jnp.abs(x).max(axis=-1, keepdims=True))
    biased = jnp.maximum(exponent - 15, -126) + 127
    multiplier, scale = (
        jax.lax.bitcast_convert_type(field << 23, jnp.float32) for field in (254 - biased, biased)
    )
    return (x * multiplier).astype(jnp.float16), scale


def _dot(platform: str, x: jax.Array, weights: jax.Array, options: Options) -> jax.Array:
    """x times float weights [*stack, N, K], in float32."""
    stack = tuple(range(weights.ndim - 2))
    contracted = weights.ndim - (2 if options.transposed else 1)
    precision: jax.lax.PrecisionLike = jax.lax.Precision.DEFAULT
    if weights.dtype == jnp.float32:
        # A GPU's default, TF32, would use up nearly all of the error that jaxq allows itself.
        three_passes = jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3
        precision = three_passes if _multiplies_bfloat16(platform) else jax.lax.Precision.HIGHEST
    return jax.lax.dot_general(
        x.astype(weights.dtype),
        weights,
        (((x.ndim - 1,), (contracted,)), (stack, stack)),
        precision=precision,
        preferred_element_type=jnp.float32,
    )


def finish(y: jax.Array, operands: Operands, options: Options) -> jax.Array:
    """Applies the scale of x, the bias and the result's dtype to a float32 product."""
    if operands.x_scale is not None:
        y = scale_tokens(y, operands.x_scale)
    if operands.bias is not None:
        y += spread(operands.bias.astype(jnp.float32), operands)
    return y.astype(options.out_dtype)
