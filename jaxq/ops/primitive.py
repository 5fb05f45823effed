"""The matmul primitive and its rules for JAX's transformations.

Its operands are the leaves of an `Operands`, and its `tree` parameter puts them back together.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxq.ops.lowering import lower_matmul
from jaxq.ops.operands import Operands, Options, result_shape, spread

matmul_p = Primitive("jaxq_matmul")


def bind(operands: Operands, options: Options) -> jax.Array:
    leaves, tree = jax.tree.flatten(operands)
    result: jax.Array = matmul_p.bind(*leaves, tree=tree, options=options)
    return result


def _abstract_eval(*avals: Any, tree: Any, options: Options) -> Any:
    operands = tree.unflatten(avals)
    shape = result_shape(operands, options)
    return operands.x.update(shape=shape, dtype=options.out_dtype, weak_type=False)


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, tree: Any, options: Options
) -> tuple[jax.Array, int]:
    size = next(leaf.shape[a] for leaf, a in zip(leaves, axes, strict=True) if a is not None)
    operands, mapped = tree.unflatten(leaves), tree.unflatten(axes)

    if jax.tree.leaves(mapped.qw):
        # The mapped axis joins the stack of matrices.
        stacked = [batching.bdim_at_front(*pair, size) for pair in zip(leaves, axes, strict=True)]
        return bind(tree.unflatten(stacked), options), 0

    # The mapped axis joins the tokens, so the weights are still read once.
    axis = operands.qw.ndim - 2
    x = jnp.moveaxis(batching.bdim_at_front(operands.x, mapped.x, size), 0, axis)
    if mapped.bias is None:
        return bind(operands._replace(x=x), options), axis

    # The kernels take one bias per matrix, so a bias per token is added outside.
    bias = jnp.moveaxis(operands.bias, mapped.bias, axis).astype(jnp.float32)
    y = bind(Operands(x, operands.qw), Options(np.dtype(jnp.float32)))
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
    if not isinstance(dots.x, ad.Zero):
        terms.append(bind(Operands(dots.x, operands.qw), options))
    if dots.bias is not None and not isinstance(dots.bias, ad.Zero):
        # Broadcast in float32, so that the transpose sums over tokens in float32.
        bias_dot = spread(dots.bias.astype(jnp.float32), operands)
        terms.append(jnp.broadcast_to(bias_dot, y.shape).astype(y.dtype))
    return y, functools.reduce(jnp.add, terms) if terms else ad.Zero(jax.typeof(y))


def _transpose(cotangent: Any, *leaves: Any, tree: Any, options: Options) -> list[Any]:
    x, qw, bias = tree.unflatten(leaves)
    if bias is not None or not ad.is_undefined_primal(x):
        raise NotImplementedError("jaxq.matmul is linear only in x, and only without a bias")
    if isinstance(cotangent, ad.Zero):
        return [None] * len(leaves)
    x_bar = bind(Operands(cotangent, qw), Options(x.aval.dtype, not options.transposed))
    return [x_bar] + [None] * (len(leaves) - 1)


def _lower(platform: str, *leaves: jax.Array, tree: Any, options: Options) -> jax.Array:
    return lower_matmul(platform, tree.unflatten(leaves), options)


matmul_p.def_impl(functools.partial(xla.apply_primitive, matmul_p))
matmul_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[matmul_p] = _batch
ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
for _platform in ("cpu", "cuda", None):
    _rule = mlir.lower_fun(functools.partial(_lower, _platform or "other"), multiple_results=False)
    mlir.register_lowering(matmul_p, _rule, platform=_platform)
