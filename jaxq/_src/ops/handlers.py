"""Calls the native handlers. cc/ffi/validate.h lists their operands."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxq._src.array.qarray import QArray
from jaxq._src.runtime import native


class Slice(NamedTuple):
    """`value` has the bytes of one of the equal layers of `stack`."""

    value: jax.Array
    stack: jax.Array
    layers: int
    at: jax.Array  # Which one, as an int32.


Slices = dict[int, Slice]  # By the id of their values.

_SLICES: contextvars.ContextVar[Slices | None] = contextvars.ContextVar("slices", default=None)


@contextlib.contextmanager
def reading_in_place(slices: Slices) -> Iterator[None]:
    """In this context a CPU's handler gets the stack in place of such a slice."""
    token = _SLICES.set(slices)
    try:
        yield
    finally:
        _SLICES.reset(token)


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
    if slices := _SLICES.get():
        operands, attributes = _with_stacks(operands, attributes, slices)
    return handler(*operands, **attributes)[: len(results)]


def _with_stacks(
    operands: tuple[jax.Array, ...], attributes: dict[str, Any], slices: Slices
) -> tuple[tuple[jax.Array, ...], dict[str, Any]]:
    """As cc/ffi/slices.h reads them. The first slice is of the weights, and decides the index."""
    found = {i: slices[id(operand)] for i, operand in enumerate(operands) if id(operand) in slices}
    if not found:
        return operands, attributes
    index = next(iter(found.values())).at
    stacks = {
        place: one.stack.reshape(one.layers, *one.value.shape)
        for place, one in found.items()
        if one.at is index
    }
    replaced = (stacks.get(place, operand) for place, operand in enumerate(operands))
    return (*replaced, index), attributes | {"stacked": np.int64(sum(1 << i for i in stacks))}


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
