"""What the fused primitive takes and gives."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxq._src.array.qarray import QArray

NO_GATE = "none"


class Operands(NamedTuple):
    x: jax.Array  # [*tokens, K]
    matrices: tuple[QArray, ...]  # Each [K, N], without an input transform.
    biases: tuple[jax.Array | None, ...]  # [channels], for each part.
    gain: jax.Array | None = None  # [K]. With it, x goes through an RMS norm first.
    residual: jax.Array | None = None  # As the result, of which there must be only one.


class Part(NamedTuple):
    """A product with a run of one matrix's channels."""

    matrix: int
    first: int
    channels: int
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Options:
    parts: tuple[Part, ...]
    x_dtype: np.dtype  # In which x is multiplied, after any norm.
    kernel: str  # What `use_kernel` asked for.
    # With a gate there are two parts of one size, and the result is gate(first) * second.
    gate: str = NO_GATE
    out_dtype: np.dtype | None = None  # After a gate or a residual.
    # The norm is x * rsqrt(mean(x^2) + epsilon) * (gain + gain_offset).
    epsilon: float = 0.0
    gain_offset: float = 0.0
    activations: str | None = None  # What x is quantized to, after any norm.


def result_types(x: jax.Array, options: Options) -> list[jax.ShapeDtypeStruct]:
    parts = options.parts
    if options.out_dtype is not None:
        parts = (parts[0]._replace(dtype=options.out_dtype),)
    return [jax.ShapeDtypeStruct((*x.shape[:-1], part.channels), part.dtype) for part in parts]
