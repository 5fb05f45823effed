"""What the matmul primitive takes."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxq.array import QArray


class Operands(NamedTuple):
    x: jax.Array  # [*stack, *tokens, K], or [*stack, *tokens, N] when transposed
    qw: QArray  # [*stack, K, N], without an input transform
    bias: jax.Array | None = None  # [*stack, N]


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: np.dtype
    transposed: bool = False  # Multiply by the transpose of the weights, as a gradient does.


def result_shape(operands: Operands, options: Options) -> tuple[int, ...]:
    k, n = operands.qw.shape[-2:]
    return (*operands.x.shape[:-1], k if options.transposed else n)


def token_axes(operands: Operands) -> tuple[int, ...]:
    return tuple(range(operands.qw.ndim - 2, operands.x.ndim - 1))


def spread(per_channel: jax.Array, operands: Operands) -> jax.Array:
    """Gives [*stack, N] the rank of the result."""
    return jax.numpy.expand_dims(per_channel, token_axes(operands))
