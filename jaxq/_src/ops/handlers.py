"""Calls the native handlers. cc/ffi/validate.h lists their operands."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxq._src.array.qarray import QArray
from jaxq._src.runtime import native


def call(
    operation: str,
    results: Sequence[jax.ShapeDtypeStruct],
    qw: QArray,
    *operands: jax.Array,
    **attributes: str,
) -> jax.Array:
    """A handler's first result. Each takes the weights first."""
    return jax.ffi.ffi_call(native.target(operation), results)(
        *qw._handler_operands(),
        *operands,
        format=qw.format,
        group_size=np.int64(qw.group_size),
        **attributes,
    )[0]


def or_empty(array: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    return jnp.zeros(0, dtype) if array is None else array
