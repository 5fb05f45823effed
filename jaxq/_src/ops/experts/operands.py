"""What the expert_mlp primitive takes."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.ops.experts.gating import Gating


class Projection(NamedTuple):
    qw: QArray  # [E, inputs, outputs]
    bias: jax.Array | None  # [E, outputs]


class Operands(NamedTuple):
    x: jax.Array  # [*tokens, K]
    choices: jax.Array  # int32 [*tokens, top]
    weights: jax.Array  # [*tokens, top]
    ups: tuple[Projection, ...]  # The gate's and up, or one with the channels of both.
    down: Projection

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.down, *self.ups

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.down.qw.shape[-1]


@dataclasses.dataclass(frozen=True)
class Options:
    gating: Gating
    out_dtype: np.dtype
    kernel: str  # What `use_kernel` asked for.
    activations: str | None  # What the input of each matrix is quantized to.
