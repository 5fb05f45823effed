"""The attention primitive and its rules for JAX's transformations.

Its operands are the leaves of an `Operands`, and its `tree` parameter puts them back together.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxq.ops.attention_exact import exact_attention
from jaxq.ops.attention_lowering import lower_attention
from jaxq.ops.attention_operands import Operands, Options

attention_p = Primitive("jaxq_attention")


def bind(operands: Operands, options: Options) -> jax.Array:
    leaves, tree = jax.tree.flatten(operands)
    result: jax.Array = attention_p.bind(*leaves, tree=tree, options=options)
    return result


def _abstract_eval(query: Any, *others: Any, tree: Any, options: Options) -> Any:
    return query.update(weak_type=False)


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

    def exact(*arrays: jax.Array) -> jax.Array:
        return exact_attention(Operands(*arrays, *operands[3:]), options)

    dots = tuple(ad.instantiate_zeros(tangent) for tangent in tangents[:3])
    return bind(operands, options), jax.jvp(exact, operands[:3], dots)[1]


def _lower(platform: str, *leaves: jax.Array, tree: Any, options: Options) -> jax.Array:
    return lower_attention(platform, tree.unflatten(leaves), options)


attention_p.def_impl(functools.partial(xla.apply_primitive, attention_p))
attention_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[attention_p] = _batch
ad.primitive_jvps[attention_p] = _jvp
for _platform in ("cuda", None):
    _rule = mlir.lower_fun(functools.partial(_lower, _platform or "other"), multiple_results=False)
    mlir.register_lowering(attention_p, _rule, platform=_platform)
