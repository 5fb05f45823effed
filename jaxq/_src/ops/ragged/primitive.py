"""The ragged_dot primitive and its rules for JAX's transformations.

Its operands are the leaves of a `RaggedOperands`, and its `tree` parameter puts them back together.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from jaxq._src.ops.partition import register_lowerings
from jaxq._src.ops.ragged.groups import effective_sizes, experts_of_rows
from jaxq._src.ops.ragged.lowering import RaggedOperands, RaggedOptions
from jaxq._src.ops.shards import describe_ragged_dot, ragged_dot_shard
from jaxq._src.ops.split import result_aval
from jaxq._src.runtime.meshes import typed_like

ragged_dot_p = Primitive("jaxq_ragged_dot")


def bind(operands: RaggedOperands, options: RaggedOptions) -> jax.Array:
    leaves, tree = jax.tree.flatten(operands)
    result: jax.Array = ragged_dot_p.bind(*leaves, tree=tree, options=options)
    return result


def _abstract_eval(*avals: Any, tree: Any, options: RaggedOptions) -> Any:
    return result_aval(describe_ragged_dot(tree.unflatten(avals), options), options.out_dtype)


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, tree: Any, options: RaggedOptions
) -> tuple[jax.Array, int]:
    """All the calls become one, which reads an expert once however many of them use it."""
    calls = next(leaf.shape[a] for leaf, a in zip(leaves, axes, strict=True) if a is not None)
    (x, qw, sizes), mapped = tree.unflatten(leaves), tree.unflatten(axes)
    x = batching.bdim_at_front(x, mapped.x, calls)
    rows = x.shape[1]
    own_experts = bool(jax.tree.leaves(mapped.qw))

    if not own_experts and mapped.sizes is None:
        # With the calls' rows interleaved, each group stays in one piece.
        x = _merge(x.swapaxes(0, 1))
        y = bind(RaggedOperands(x, qw, sizes.clip(0, rows) * calls), options)
        return y.reshape(rows, calls, y.shape[1]), 1

    sizes = batching.bdim_at_front(sizes, mapped.sizes, calls)
    experts = jax.vmap(lambda sizes: experts_of_rows(sizes, rows))(sizes)
    counts = effective_sizes(sizes, rows)
    if own_experts:
        qw = jax.tree.map(
            lambda leaf, axis: _merge(batching.bdim_at_front(leaf, axis, calls)), qw, mapped.qw
        )
        keys, counts = experts == sizes.shape[1], _merge(counts)  # Rows in no group go last.
    else:
        keys, counts = experts, counts.sum(axis=0, dtype=jnp.int32)
    order = jnp.argsort(_merge(keys), stable=True)
    y = bind(RaggedOperands(_merge(x)[order], qw, counts), options)
    return y[jnp.argsort(order)].reshape(calls, rows, y.shape[1]), 0


def _merge(array: jax.Array) -> jax.Array:
    return jax.lax.collapse(array, 0, 2)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, tree: Any, options: RaggedOptions
) -> tuple[jax.Array, Any]:
    operands, x_dot = tree.unflatten(primals), tree.unflatten(tangents).x
    y = bind(operands, options)
    if isinstance(x_dot, ad.Zero):  # The weights are frozen, so their tangents are dropped.
        return y, ad.Zero(jax.typeof(y))
    return y, bind(operands._replace(x=x_dot), options)


def _transpose(cotangent: Any, *leaves: Any, tree: Any, options: RaggedOptions) -> list[Any]:
    x, qw, sizes = tree.unflatten(leaves)
    if not ad.is_undefined_primal(x):
        raise NotImplementedError("jaxq.ragged_dot is linear only in x")
    if isinstance(cotangent, ad.Zero):
        return [None] * len(leaves)
    back = dataclasses.replace(options, out_dtype=x.aval.dtype, transposed=not options.transposed)
    x_bar = typed_like(bind(RaggedOperands(cotangent, qw, sizes), back), x.aval)
    return [x_bar] + [None] * (len(leaves) - 1)


ragged_dot_p.def_impl(functools.partial(xla.apply_primitive, ragged_dot_p))
ragged_dot_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[ragged_dot_p] = _batch
ad.primitive_jvps[ragged_dot_p] = _jvp
ad.primitive_transposes[ragged_dot_p] = _transpose
register_lowerings(ragged_dot_p, describe_ragged_dot, ragged_dot_shard)
