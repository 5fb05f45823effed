"""What the ragged_dot primitive takes, and what it becomes on each platform."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.formats.activations import FLOAT
from jaxq._src.formats.layout import ceil_div
from jaxq._src.ops.handlers import call_with_weights
from jaxq._src.ops.matmul.lowering import lower_matmul
from jaxq._src.ops.matmul.operands import Operands, Options
from jaxq._src.ops.matmul.plan import DEQUANTIZE, plan_matmul
from jaxq._src.ops.ragged.groups import group_ends
from jaxq._src.runtime import native

_TILE_STEP = 16
_TILE_FOR_SYMBOLIC_SIZES = 128


class RaggedOperands(NamedTuple):
    """vmap adds the leading axes: `stack` for calls with experts of their own, else `calls`."""

    x: jax.Array  # [*stack, *calls, M, K], or [..., M, N] when transposed
    qw: QArray  # [*stack, E, K, N], without an input transform
    sizes: jax.Array  # int32 [*stack, *calls, E], or [E] for all


@dataclasses.dataclass(frozen=True)
class RaggedOptions:
    out_dtype: np.dtype
    kernel: str  # What `use_kernel` asked for.
    full_precision: bool  # Keep every bit of a float32 x, which a GPU's kernels do not.
    transposed: bool = False  # Multiply by the transpose of the weights, as a gradient does.


def result_shape(operands: RaggedOperands, options: RaggedOptions) -> tuple[int, ...]:
    k, n = operands.qw.shape[-2:]
    return *operands.x.shape[:-1], k if options.transposed else n


def lower_ragged_dot(platform: str, operands: RaggedOperands, options: RaggedOptions) -> jax.Array:
    """For a single call, with at least one row."""
    x, qw, sizes = operands
    shape = result_shape(operands, options)
    if options.full_precision and platform == "cuda":
        platform = "other"
    if platform != "other" and native.usable(platform) and not options.transposed:
        plan = plan_matmul(platform, x.shape[0], x.dtype, qw, FLOAT, options.kernel, ragged=True)
        if plan.kernel != DEQUANTIZE:
            result = jax.ShapeDtypeStruct(shape, options.out_dtype)
            keywords = {"workspace_bytes": plan.workspace_bytes, "kernel": options.kernel}
            return call_with_weights("ragged_dot", result, qw, x, sizes, **keywords)
    return _tile_by_tile(platform, operands, options)


def _tile_by_tile(platform: str, operands: RaggedOperands, options: RaggedOptions) -> jax.Array:
    """A loop whose every step dequantizes one expert and multiplies a tile of its rows."""
    x, qw, sizes = operands
    rows, width = result_shape(operands, options)
    tile = _tile_rows(rows, qw.shape[0])
    ends = group_ends(sizes, rows)
    x = jnp.pad(x, ((0, tile), (0, 0)))
    dense = Options(options.out_dtype, "dequantize", transposed=options.transposed)

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, y = state
        expert = (ends <= first).sum()
        count = jnp.minimum(ends[expert] - first, tile)
        matrix = jax.tree.map(lambda leaf: leaf[expert], qw)
        inputs = jax.lax.dynamic_slice_in_dim(x, first, tile)
        product = lower_matmul(platform, Operands(inputs, matrix), dense)
        # The rest of the tile is overwritten by later steps, unless it is in no group.
        product = jnp.where(jnp.arange(tile)[:, None] < count, product, 0)
        return first + count, jax.lax.dynamic_update_slice_in_dim(y, product, first, 0)

    start = jnp.zeros_like(ends[0]), jnp.zeros_like(x, options.out_dtype, (rows + tile, width))
    _, y = jax.lax.while_loop(lambda state: state[0] < ends[-1], step, start)
    return y[:rows]


def _tile_rows(rows: int, experts: int) -> int:
    """The size of the mean group.

    However the rows fall, that takes at most two steps for each expert, and wastes about as much
    arithmetic as it uses.
    """
    if not isinstance(rows, int) or not isinstance(experts, int):
        return _TILE_FOR_SYMBOLIC_SIZES
    return min(rows, _TILE_STEP * ceil_div(rows, _TILE_STEP * experts))
