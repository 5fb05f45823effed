"""The matmul primitive: how a mesh splits it, and its rules for JAX's transformations."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxq._src.formats.activations import FLOAT, quantize_groups
from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.ops.define import Dot, MappedAxis, Op, define_op, to_front
from jaxq._src.ops.matmul.lowering import finish, lower_matmul
from jaxq._src.ops.matmul.operands import (
    Operands,
    Options,
    result_shape,
    scale_tokens,
    spread,
    token_axes,
)
from jaxq._src.ops.signature import Result, Shard, Signature
from jaxq._src.runtime.meshes import explicit_sharding, typed_like

_FLOAT32 = np.dtype(np.float32)


def _describe(operands: Operands, options: Options) -> Signature:
    stack = [f"stack{axis}" for axis in range(operands.qw.ndim - 2)]
    rows = [*stack, *(f"tokens{axis}" for axis in token_axes(operands))]
    inputs, outputs = "nk" if options.transposed else "kn"
    names = (
        jax.P(*rows, inputs),
        operands.qw._leaf_specs(*stack, "k", "n"),
        jax.tree.map(lambda _: jax.P(*stack, "n"), operands.bias),
        jax.tree.map(lambda scale: jax.P(*rows[: scale.ndim]), operands.x_scale),
    )
    result = Result(jax.P(*rows, outputs), result_shape(operands, options), options.out_dtype)
    max_shards = dict(zip("kn", operands.qw._blocks, strict=True))
    return Signature(operands, Operands._make(names), (result,), "x", "qw.codes", max_shards)


def _lower(operands: Operands, options: Options, shard: Shard) -> jax.Array:
    if not shard.summed_over:
        return lower_matmul(shard.platform, operands, options)
    x, qw, x_scale = operands.x, operands.qw, operands.x_scale
    activations = options.activations
    quantizes = activations != FLOAT and jnp.issubdtype(x.dtype, jnp.floating)
    if quantizes and qw.group_size == PER_CHANNEL:  # A token's scale needs every device's inputs.
        codes, scales = quantize_groups(x, activations, shard.summed_over)
        x, x_scale = codes.astype(_holder_of_codes(options)), scales[..., 0]
        activations = FLOAT if activations == "fp8" else x.dtype.name
    in_float32 = dataclasses.replace(options, out_dtype=_FLOAT32, activations=activations)
    y = jax.lax.psum(lower_matmul(shard.platform, Operands(x, qw), in_float32), shard.summed_over)
    return finish(y, operands._replace(x_scale=x_scale), options)


def _holder_of_codes(options: Options) -> np.dtype:
    """A type of x that the kernels take, and that holds the activations' codes exactly."""
    if options.activations == "fp8":
        return options.out_dtype if options.out_dtype == jnp.bfloat16 else _FLOAT32
    return np.dtype(np.int16 if options.activations == "int16" else np.int8)


def _in_float32_without_bias(operands: Operands, options: Options) -> jax.Array:
    return matmul_op(operands._replace(bias=None), dataclasses.replace(options, out_dtype=_FLOAT32))


def _batch(
    operands: Operands, mapped: Any, new: MappedAxis, options: Options
) -> tuple[jax.Array, int]:
    # The mapped axis joins the stack of matrices, or else the tokens: the weights are read once.
    joins_stack = bool(jax.tree.leaves(mapped.qw))
    axis = 0 if joins_stack else operands.qw.ndim - 2
    x = jnp.moveaxis(to_front(operands.x, mapped.x, new), 0, axis)
    x_scale = operands.x_scale
    if x_scale is not None and (x_scale.ndim or mapped.x_scale is not None):
        x_scale = to_front(x_scale, mapped.x_scale, new)
        if x_scale.ndim == 1:  # A scalar for each call becomes a scale for each token.
            x_scale = jax.lax.broadcast_in_dim(x_scale, x.shape[:-1], (axis,))
        else:
            x_scale = jnp.moveaxis(x_scale, 0, axis)
    operands = operands._replace(x=x, x_scale=x_scale)

    if joins_stack:
        qw, bias = to_front((operands.qw, operands.bias), (mapped.qw, mapped.bias), new)
        return matmul_op(operands._replace(qw=qw, bias=bias), options), axis
    if operands.bias is None or mapped.bias is None:
        return matmul_op(operands, options), axis

    # The kernels take one bias per matrix, so a bias per token is added outside.
    bias = jnp.moveaxis(operands.bias, mapped.bias, axis).astype(jnp.float32)
    y = _in_float32_without_bias(operands, options)
    y += jnp.expand_dims(bias, tuple(range(axis + 1, y.ndim - 1)))
    return y.astype(options.out_dtype), axis


def _jvp(operands: Operands, dots: Any, options: Options) -> tuple[jax.Array, Any]:
    y = matmul_op(operands, options)
    # The weights' tangents are dropped here. After a stop_gradient the weights would be new values,
    # which a scan copies to keep them for the backward pass.
    terms = []
    if jnp.issubdtype(operands.x.dtype, jnp.floating) and not isinstance(dots.x, ad.Zero):
        straight_through = dataclasses.replace(options, activations=FLOAT)
        terms.append(matmul_op(Operands(dots.x, operands.qw), straight_through))
    if dots.x_scale is not None and not isinstance(dots.x_scale, ad.Zero):
        unscaled = _in_float32_without_bias(operands._replace(x_scale=None), options)
        terms.append(scale_tokens(unscaled, dots.x_scale).astype(y.dtype))
    if dots.bias is not None and not isinstance(dots.bias, ad.Zero):
        # Broadcast in float32, so that the transpose sums over tokens in float32.
        bias_dot = spread(dots.bias.astype(jnp.float32), operands)
        bias_dot = jnp.broadcast_to(bias_dot, y.shape, out_sharding=explicit_sharding(y))
        terms.append(typed_like(bias_dot, jax.typeof(y)).astype(y.dtype))
    return y, functools.reduce(jnp.add, terms) if terms else ad.Zero(jax.typeof(y))


def _transpose(cotangent: jax.Array, operands: Operands, options: Options) -> jax.Array:
    if operands.bias is not None or options.activations != FLOAT:
        raise NotImplementedError(
            "jaxq.matmul is linear only in x, and only without a bias or quantized activations"
        )
    back = Options(operands.x.aval.dtype, options.kernel, transposed=not options.transposed)
    return matmul_op(Operands(cotangent, operands.qw), back)


def _as_dot(operands: Operands, options: Options) -> Dot:
    return dot_with_weights(operands.x, operands.qw.shape, options.transposed)


def dot_with_weights(x: jax.Array, shape: tuple[int, ...], transposed: bool) -> Dot:
    """The dot of x [*stack, *tokens, inputs] and float weights [*stack, K, N]."""
    stack = tuple(range(len(shape) - 2))
    contracted = (x.ndim - 1,), (len(stack) + transposed,)
    return x, jax.core.ShapedArray(shape, x.dtype), (contracted, (stack, stack))


matmul_op: Op[Operands, Options, jax.Array] = define_op(
    "matmul", _describe, _lower, batch=_batch, jvp=_jvp, transpose=_transpose, as_dot=_as_dot
)
MATMUL = matmul_op.primitive.name
