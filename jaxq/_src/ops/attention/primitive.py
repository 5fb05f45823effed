"""The attention primitive: how a mesh splits it, and its derivative."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import ad

from jaxq._src.ops.attention.exact import exact_attention
from jaxq._src.ops.attention.lowering import lower_attention
from jaxq._src.ops.attention.operands import Operands, Options
from jaxq._src.ops.define import Op, define_op
from jaxq._src.ops.signature import Signature
from jaxq._src.runtime.meshes import typed_like, with_auto_axes


def _describe(operands: Operands, _: Options) -> Signature:
    """It is split by batch and by heads, so that no device waits for another."""
    batch = [f"batch{axis}" for axis in range(operands.query.ndim - 3)]
    query = jax.P(*batch, None, "heads", None)
    # Every device needs a lone head of keys, so the query heads can be split in any way.
    key = jax.P(*batch, None, None if operands.key.shape[-2] == 1 else "heads", None)
    lengths = jax.tree.map(lambda _: jax.P(*batch), operands[3:])
    names = Operands._make((query, key, key, *lengths))
    return Signature(operands, names, results=("query",), moving="query", resident="key")


def _jvp(operands: Operands, tangents: Any, options: Options) -> tuple[jax.Array, jax.Array]:
    result = attention_op(operands, options)
    aval = jax.typeof(result)

    def exact(*arrays: jax.Array) -> jax.Array:
        varied = Operands._make((*arrays, *operands[3:]))
        return typed_like(with_auto_axes(_jitted_exact(options), aval.sharding.spec, varied), aval)

    dots = tuple(ad.instantiate_zeros(tangent) for tangent in tangents[:3])
    return result, jax.jvp(exact, operands[:3], dots)[1]


@functools.lru_cache
def _jitted_exact(options: Options) -> Callable[[Operands], jax.Array]:
    """The same function each time, so that a gradient outside jit is compiled only once."""
    return jax.jit(functools.partial(exact_attention, options=options))


attention_op: Op[Operands, Options, jax.Array] = define_op(
    "attention", _describe, lower_attention, jvp=_jvp
)
