"""Calls the native handlers. cc/ffi/validate.h lists their operands."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxq._src.array.qarray import QArray
from jaxq._src.runtime import native


def call(
    operation: str,
    results: Sequence[jax.ShapeDtypeStruct | jax.Array],
    *operands: jax.Array,
    workspace_bytes: int = 0,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """A handler's results. One that is given as an operand is that operand, updated in place.

    A workspace is a last result that only the handler sees.
    """
    aliases: dict[int, int] = {}
    for target, result in enumerate(results):
        if not isinstance(result, jax.ShapeDtypeStruct):
            # One array may serve as two operands, such as the keys and values of an empty cache.
            sources = (i for i, x in enumerate(operands) if x is result and i not in aliases)
            aliases[next(sources)] = target
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    if workspace_bytes != 0:
        types.append(jax.ShapeDtypeStruct((workspace_bytes,), jnp.uint8))
    handler = jax.ffi.ffi_call(native.target(operation), types, input_output_aliases=aliases)
    return handler(*operands, **attributes)[: len(results)]


def call_with_weights(
    operation: str,
    result: jax.ShapeDtypeStruct | jax.Array,
    qw: QArray,
    *operands: jax.Array,
    **keywords: Any,
) -> jax.Array:
    """The result of a handler that takes packed weights first."""
    keywords |= {"format": qw.format, "group_size": np.int64(qw.group_size)}
    return call(operation, [result], *qw._handler_operands(), *operands, **keywords)[0]


def or_empty(array: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    return jnp.zeros(0, dtype) if array is None else array
