"""What the matmul primitive takes."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.formats.activations import FLOAT


class Operands(NamedTuple):
    x: jax.Array  # [*stack, *tokens, K], or [*stack, *tokens, N] when transposed
    qw: QArray  # [*stack, K, N], without an input transform
    bias: jax.Array | None = None  # [*stack, N]
    x_scale: jax.Array | None = None  # float32 [] or [*stack, *tokens], only for an integer x


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: np.dtype
    kernel: str  # What `use_kernel` asked for.
    activations: str = FLOAT  # What a float x is quantized to, or the type of an integer x.
    transposed: bool = False  # Multiply by the transpose of the weights, as a gradient does.


def result_shape(operands: Operands, options: Options) -> tuple[int, ...]:
    k, n = operands.qw.shape[-2:]
    return (*operands.x.shape[:-1], k if options.transposed else n)


def token_axes(operands: Operands) -> tuple[int, ...]:
    return tuple(range(operands.qw.ndim - 2, operands.x.ndim - 1))


def scale_tokens(y: jax.Array, x_scale: jax.Array) -> jax.Array:
    return y * (x_scale[..., None] if x_scale.ndim else x_scale)


def spread(per_channel: jax.Array, operands: Operands) -> jax.Array:
    """Gives [*stack, N] the rank of the result."""
    return jax.numpy.expand_dims(per_channel, token_axes(operands))
