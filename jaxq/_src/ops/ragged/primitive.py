"""The ragged_dot primitive: how a mesh splits it, and its rules for JAX's transformations."""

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
from jaxq._src.ops.matmul.primitive import dot_with_weights
from jaxq._src.ops.ragged.bias import bias_of_rows
from jaxq._src.ops.ragged.lowering import (
    RaggedOperands,
    RaggedOptions,
    lower_ragged_dot,
    result_shape,
)
from jaxq._src.ops.ragged.merging import as_one_call
from jaxq._src.ops.signature import Result, Shard, Signature
from jaxq._src.runtime.meshes import MeshAxes

_FLOAT32 = np.dtype(np.float32)


def _describe(operands: RaggedOperands, options: RaggedOptions) -> Signature:
    """Rows are never split, since which of them an expert takes is known only at run time."""
    x, qw, sizes, bias = operands
    calls = [f"calls{axis}" for axis in range(x.ndim - 2)]
    inputs, outputs = "nk" if options.transposed else "kn"
    names = (
        jax.P(*calls, None, inputs),
        qw._leaf_specs(*calls[: qw.ndim - 3], "experts", "k", "n"),
        jax.P(*calls[: sizes.ndim - 1], None),
        jax.tree.map(lambda _: jax.P(*calls[: qw.ndim - 3], "experts", "n"), bias),
    )
    shape = result_shape(operands, options)
    result = Result(jax.P(*calls, None, outputs), shape, options.out_dtype)
    max_shards = dict(zip("kn", qw._blocks, strict=True))
    return Signature(operands, RaggedOperands._make(names), (result,), "x", "qw.codes", max_shards)


def lower_shard(operands: RaggedOperands, options: RaggedOptions, shard: Shard) -> jax.Array:
    shape, out_dtype = result_shape(operands, options), options.out_dtype
    if 0 in shape:
        return jnp.zeros(shape, out_dtype)
    if shard.summed_over:
        options = dataclasses.replace(options, out_dtype=_FLOAT32)
    if "k" in shard.split:
        operands, options = _with_part_of_k(operands, options, shard.split["k"])
    multiply = functools.partial(lower_ragged_dot, shard.platform, options=options)
    first_expert = None
    if "experts" in shard.split:
        first_expert = jax.lax.axis_index(shard.split["experts"]) * operands.qw.shape[-3]
    y = as_one_call(multiply, operands, first_expert)
    return jax.lax.psum(y, shard.summed_over).astype(out_dtype) if shard.summed_over else y


def _with_part_of_k(
    operands: RaggedOperands, options: RaggedOptions, split_over: MeshAxes
) -> tuple[RaggedOperands, RaggedOptions]:
    """Only one device adds the bias, and a token's scale needs every device's inputs."""
    x, qw, _, bias = operands
    if bias is not None:
        bias = jnp.where(jax.lax.axis_index(split_over) == 0, bias, 0)
    if options.activations != FLOAT and qw.group_size == PER_CHANNEL:
        codes, scales = quantize_groups(x, options.activations, split_over)
        x, options = codes * scales, dataclasses.replace(options, activations=FLOAT)
    return operands._replace(x=x, bias=bias), options


def _batch(
    operands: RaggedOperands, mapped: Any, new: MappedAxis, options: RaggedOptions
) -> tuple[jax.Array, int]:
    x, qw, sizes, bias = operands
    axis = qw.ndim - 3
    if jax.tree.leaves(mapped.qw):
        (qw, bias), axis = to_front((qw, bias), (mapped.qw, mapped.bias), new), 0
    elif mapped.bias is not None:
        # The kernels take one bias for each matrix, so a bias for each call is added outside.
        def one(x: jax.Array, sizes: jax.Array, bias: Any) -> jax.Array:
            in_float32 = dataclasses.replace(options, out_dtype=_FLOAT32)
            y = ragged_dot_op(RaggedOperands(x, qw, sizes), in_float32)
            return (y + bias_of_rows(bias, sizes, y)).astype(options.out_dtype)

        return jax.vmap(one, (mapped.x, mapped.sizes, mapped.bias))(x, sizes, bias), 0
    x = to_front(x, mapped.x, new)
    if sizes.ndim > 1 or mapped.sizes is not None:
        sizes = to_front(sizes, mapped.sizes, new)
        # Sizes that the calls of an inner vmap shared get its axes.
        sizes = jnp.expand_dims(sizes, range(sizes.ndim - 1, x.ndim - 2))
        sizes = jnp.broadcast_to(sizes, (*x.shape[:-2], sizes.shape[-1]))
        sizes = jnp.moveaxis(sizes, 0, axis)
    return ragged_dot_op(RaggedOperands(jnp.moveaxis(x, 0, axis), qw, sizes, bias), options), axis


def _jvp(operands: RaggedOperands, dots: Any, options: RaggedOptions) -> tuple[jax.Array, Any]:
    y = ragged_dot_op(operands, options)
    terms = []  # The weights are frozen, so their tangents are dropped.
    if not isinstance(dots.x, ad.Zero):
        straight_through = dataclasses.replace(options, activations=FLOAT)
        terms.append(ragged_dot_op(operands._replace(x=dots.x, bias=None), straight_through))
    if dots.bias is not None and not isinstance(dots.bias, ad.Zero):
        terms.append(bias_of_rows(dots.bias, operands.sizes, y).astype(y.dtype))
    return y, functools.reduce(jnp.add, terms) if terms else ad.Zero(jax.typeof(y))


def _transpose(cotangent: jax.Array, operands: RaggedOperands, options: RaggedOptions) -> jax.Array:
    if operands.bias is not None or options.activations != FLOAT:
        raise NotImplementedError(
            "jaxq.ragged_dot is linear only in x, and only without a bias or quantized activations"
        )
    dtype = operands.x.aval.dtype
    back = dataclasses.replace(options, out_dtype=dtype, transposed=not options.transposed)
    return ragged_dot_op(operands._replace(x=cotangent), back)


def _as_dot(operands: RaggedOperands, options: RaggedOptions) -> Dot:
    """Each row meets one matrix, so the experts are not a batch axis."""
    *stack, _, k, n = operands.qw.shape
    return dot_with_weights(operands.x, (*stack, k, n), options.transposed)


ragged_dot_op: Op[RaggedOperands, RaggedOptions, jax.Array] = define_op(
    "ragged_dot",
    _describe,
    lower_shard,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
    as_dot=_as_dot,
)
