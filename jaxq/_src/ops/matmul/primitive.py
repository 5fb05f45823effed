"""The matmul primitive and its rules for JAX's transformations.

Its operands are the leaves of an `Operands`, and its `tree` parameter puts them back together.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from jaxq._src.formats.activations import FLOAT
from jaxq._src.ops.matmul.operands import Operands, Options, scale_tokens, spread
from jaxq._src.ops.partition import register_lowerings
from jaxq._src.ops.shards import describe_matmul, matmul_shard
from jaxq._src.ops.split import result_aval
from jaxq._src.runtime.meshes import explicit_sharding, typed_like

matmul_p = Primitive("jaxq_matmul")


def bind(operands: Operands, options: Options) -> jax.Array:
    leaves, tree = jax.tree.flatten(operands)
    result: jax.Array = matmul_p.bind(*leaves, tree=tree, options=options)
    return result


def _in_float32_without_bias(operands: Operands, options: Options) -> jax.Array:
    options = dataclasses.replace(options, out_dtype=np.dtype(jnp.float32))
    return bind(operands._replace(bias=None), options)


def _abstract_eval(*avals: Any, tree: Any, options: Options) -> Any:
    return result_aval(describe_matmul(tree.unflatten(avals), options), options.out_dtype)


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, tree: Any, options: Options
) -> tuple[jax.Array, int]:
    size = next(leaf.shape[a] for leaf, a in zip(leaves, axes, strict=True) if a is not None)
    operands, mapped = tree.unflatten(leaves), tree.unflatten(axes)

    # The mapped axis joins the stack of matrices, or else the tokens: the weights are read once.
    joins_stack = bool(jax.tree.leaves(mapped.qw))
    axis = 0 if joins_stack else operands.qw.ndim - 2
    x = jnp.moveaxis(batching.bdim_at_front(operands.x, mapped.x, size), 0, axis)
    x_scale = operands.x_scale
    if x_scale is not None and (x_scale.ndim or mapped.x_scale is not None):
        x_scale = batching.bdim_at_front(x_scale, mapped.x_scale, size)
        if x_scale.ndim == 1:  # A scalar for each call becomes a scale for each token.
            x_scale = jax.lax.broadcast_in_dim(x_scale, x.shape[:-1], (axis,))
        else:
            x_scale = jnp.moveaxis(x_scale, 0, axis)
    operands = operands._replace(x=x, x_scale=x_scale)

    if joins_stack:
        qw, bias = jax.tree.map(
            lambda leaf, leaf_axis: batching.bdim_at_front(leaf, leaf_axis, size),
            (operands.qw, operands.bias),
            (mapped.qw, mapped.bias),
        )
        return bind(operands._replace(qw=qw, bias=bias), options), axis
    if mapped.bias is None:
        return bind(operands, options), axis

    # The kernels take one bias per matrix, so a bias per token is added outside.
    bias = jnp.moveaxis(operands.bias, mapped.bias, axis).astype(jnp.float32)
    y = _in_float32_without_bias(operands, options)
    y += jnp.expand_dims(bias, tuple(range(axis + 1, y.ndim - 1)))
    return y.astype(options.out_dtype), axis


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, tree: Any, options: Options
) -> tuple[jax.Array, Any]:
    operands, dots = tree.unflatten(primals), tree.unflatten(tangents)
    y = bind(operands, options)
    # The weights' tangents are dropped here. After a stop_gradient the weights would be new values,
    # which a scan copies to keep them for the backward pass.
    terms = []
    if jnp.issubdtype(operands.x.dtype, jnp.floating) and not isinstance(dots.x, ad.Zero):
        straight_through = dataclasses.replace(options, activations=FLOAT)
        terms.append(bind(Operands(dots.x, operands.qw), straight_through))
    if dots.x_scale is not None and not isinstance(dots.x_scale, ad.Zero):
        unscaled = _in_float32_without_bias(operands._replace(x_scale=None), options)
        terms.append(scale_tokens(unscaled, dots.x_scale).astype(y.dtype))
    if dots.bias is not None and not isinstance(dots.bias, ad.Zero):
        # Broadcast in float32, so that the transpose sums over tokens in float32.
        bias_dot = spread(dots.bias.astype(jnp.float32), operands)
        bias_dot = jnp.broadcast_to(bias_dot, y.shape, out_sharding=explicit_sharding(y))
        terms.append(typed_like(bias_dot, jax.typeof(y)).astype(y.dtype))
    return y, functools.reduce(jnp.add, terms) if terms else ad.Zero(jax.typeof(y))


def _transpose(cotangent: Any, *leaves: Any, tree: Any, options: Options) -> list[Any]:
    x, qw, bias, _ = tree.unflatten(leaves)
    if bias is not None or options.activations != FLOAT or not ad.is_undefined_primal(x):
        raise NotImplementedError(
            "jaxq.matmul is linear only in x, and only without a bias or quantized activations"
        )
    if isinstance(cotangent, ad.Zero):
        return [None] * len(leaves)
    back = Options(x.aval.dtype, options.kernel, transposed=not options.transposed)
    x_bar = typed_like(bind(Operands(cotangent, qw), back), x.aval)
    return [x_bar] + [None] * (len(leaves) - 1)


matmul_p.def_impl(functools.partial(xla.apply_primitive, matmul_p))
matmul_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[matmul_p] = _batch
ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
register_lowerings(matmul_p, describe_matmul, matmul_shard)
