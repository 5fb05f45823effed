"""The primitive of `cached_attention`: how a mesh splits it, and how it is batched."""

from typing import Any

import jax

from jaxq._src.ops.cached.lowering import lower_cached_attention
from jaxq._src.ops.cached.operands import Operands, Options
from jaxq._src.ops.define import MappedAxis, Op, define_op, to_front
from jaxq._src.ops.signature import Signature

Results = tuple[jax.Array, ...]  # Attention's result, and then the cache's leaves.


def _describe(operands: Operands, _: Options) -> Signature:
    """It is split by batch and by heads, so that no device waits for another."""
    cache = operands.cache
    batch = [f"batch{axis}" for axis in range(cache.lengths.ndim)]
    # Every device keeps a lone head of keys, so the query heads can be split in any way.
    kv_heads = None if cache.kv_heads == 1 else "heads"
    stored = *batch, kv_heads, None, None
    query: Any = jax.P(*batch, None, "heads", None)
    new: Any = jax.P(*batch, None, kv_heads, None)
    names = Operands(
        query=query,
        key=new,
        value=new,
        cache=jax.tree.map(lambda leaf: jax.P(*stored[: leaf.ndim]), cache),
        lengths=jax.tree.map(lambda _: jax.P(*batch), operands.lengths),
        sinks=jax.tree.map(lambda _: jax.P("heads"), operands.sinks),
        rotary=jax.tree.map(lambda _: jax.P(None, None), operands.rotary),
    )
    updated = (f"cache.{path[0].name}" for path, _ in jax.tree.leaves_with_path(cache))
    return Signature(operands, names, ("query", *updated), moving="query", resident="cache.keys")


def _batch(
    operands: Operands, mapped: Any, new: MappedAxis, options: Options
) -> tuple[Results, int]:
    """The mapped axis joins the batch, unless it maps what all of a call's rows share."""
    if jax.tree.leaves(mapped[5:]):
        each = to_front(operands, mapped, new)
        return jax.lax.map(lambda one: cached_attention_op(one, options), each), 0
    rows = to_front(operands[:5], mapped[:5], new)
    return cached_attention_op(Operands._make((*rows, *operands[5:])), options), 0


def _refuse_derivative(*_: Any) -> Any:
    raise TypeError(
        "jaxq.cached_attention is for inference, and has no derivative. Train with "
        "jaxq.dot_product_attention or jax.nn.dot_product_attention, or pass its inputs through "
        "jax.lax.stop_gradient"
    )


cached_attention_op: Op[Operands, Options, Results] = define_op(
    "cached_attention", _describe, lower_cached_attention, batch=_batch, jvp=_refuse_derivative
)
