"""The attention primitive and its rules for JAX's transformations.

Its operands are the leaves of an `Operands`, and its `tree` parameter puts them back together.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from jaxq._src.ops.attention.exact import exact_attention
from jaxq._src.ops.attention.lowering import lower_attention
from jaxq._src.ops.attention.operands import Operands, Options
from jaxq._src.ops.attention.split import describe_attention
from jaxq._src.ops.partition import register_lowerings
from jaxq._src.ops.split import result_aval
from jaxq._src.runtime.meshes import typed_like, with_auto_axes

attention_p = Primitive("jaxq_attention")


def bind(operands: Operands, options: Options) -> jax.Array:
    leaves, tree = jax.tree.flatten(operands)
    result: jax.Array = attention_p.bind(*leaves, tree=tree, options=options)
    return result


def _abstract_eval(*avals: Any, tree: Any, options: Options) -> Any:
    return result_aval(describe_attention(tree.unflatten(avals), options), avals[0].dtype)


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, tree: Any, options: Options
) -> tuple[jax.Array, int]:
    pairs = list(zip(leaves, axes, strict=True))
    size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    batched = [batching.bdim_at_front(leaf, axis, size) for leaf, axis in pairs]
    return bind(tree.unflatten(batched), options), 0


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, tree: Any, options: Options
) -> tuple[jax.Array, jax.Array]:
    operands = tree.unflatten(primals)
    result = bind(operands, options)
    aval = jax.typeof(result)

    def exact(*arrays: jax.Array) -> jax.Array:
        varied = Operands(*arrays, *operands[3:])
        return typed_like(with_auto_axes(_jitted_exact(options), aval.sharding.spec, varied), aval)

    dots = tuple(ad.instantiate_zeros(tangent) for tangent in tangents[:3])
    return result, jax.jvp(exact, operands[:3], dots)[1]


@functools.lru_cache
def _jitted_exact(options: Options) -> Callable[[Operands], jax.Array]:
    """The same function each time, so that a gradient outside jit is compiled only once."""
    return jax.jit(functools.partial(exact_attention, options=options))


def _lower_shard(platform: str, operands: Operands, options: Options, *_: Any) -> jax.Array:
    return lower_attention(platform, operands, options)


attention_p.def_impl(functools.partial(xla.apply_primitive, attention_p))
attention_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[attention_p] = _batch
ad.primitive_jvps[attention_p] = _jvp
register_lowerings(attention_p, describe_attention, _lower_shard)
