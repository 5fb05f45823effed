"""What the ragged_dot primitive takes, and what it becomes on each platform."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.formats.activations import FLOAT
from jaxq._src.formats.layout import ceil_div
from jaxq._src.ops.handlers import call_with_weights, or_empty
from jaxq._src.ops.matmul.lowering import lower_matmul
from jaxq._src.ops.matmul.operands import Operands, Options
from jaxq._src.ops.matmul.plan import DEQUANTIZE, plan_matmul, rounds_in_jax
from jaxq._src.ops.ragged.groups import group_ends
from jaxq._src.quantize.fake import fake_quantize_activations
from jaxq._src.runtime import native

_TILE_STEP = 16
_TILE_FOR_SYMBOLIC_SIZES = 128


class RaggedOperands(NamedTuple):
    """vmap adds the leading axes: `stack` for calls with experts of their own, else `calls`."""

    x: jax.Array  # [*stack, *calls, M, K], or [..., M, N] when transposed
    qw: QArray  # [*stack, E, K, N], without an input transform
    sizes: jax.Array  # int32 [*stack, *calls, E], or [E] for all
    bias: jax.Array | None = None  # [*stack, E, N]


@dataclasses.dataclass(frozen=True)
class RaggedOptions:
    out_dtype: np.dtype
    kernel: str  # What `use_kernel` asked for.
    full_precision: bool  # Keep every bit of a float32 x, which a GPU's kernels do not.
    transposed: bool = False  # Multiply by the transpose of the weights, as a gradient does.
    activations: str = FLOAT  # What x is quantized to.


def result_shape(operands: RaggedOperands, options: RaggedOptions) -> tuple[int, ...]:
    k, n = operands.qw.shape[-2:]
    return *operands.x.shape[:-1], k if options.transposed else n


def lower_ragged_dot(platform: str, operands: RaggedOperands, options: RaggedOptions) -> jax.Array:
    """For a single call, with at least one row."""
    x, qw, sizes, bias = operands
    shape = result_shape(operands, options)
    if rounds_in_jax(platform, qw, options.activations, options.kernel):
        x = fake_quantize_activations(x.astype(jnp.float32), options.activations, qw.group_size)
        options = dataclasses.replace(options, activations=FLOAT)
    if options.full_precision and platform == "cuda":
        platform = "other"
    if platform != "other" and native.usable(platform) and not options.transposed:
        settings = {"activations": options.activations, "kernel": options.kernel}
        plan = plan_matmul(
            platform, x.shape[0], x.dtype, qw, options.activations, options.kernel, ragged=True
        )
        if plan.kernel != DEQUANTIZE:
            result = jax.ShapeDtypeStruct(shape, options.out_dtype)
            arrays = x, sizes, or_empty(bias, jnp.float32)
            return call_with_weights(
                "ragged_dot", result, qw, *arrays, workspace_bytes=plan.workspace_bytes, **settings
            )
    return _tile_by_tile(platform, operands._replace(x=x), options)


def _tile_by_tile(platform: str, operands: RaggedOperands, options: RaggedOptions) -> jax.Array:
    """A loop whose every step dequantizes one expert and multiplies a tile of its rows."""
    x, qw, sizes, bias = operands
    rows, width = result_shape(operands, options)
    tile = _tile_rows(rows, qw.shape[0])
    ends = group_ends(sizes, rows)
    x = jnp.pad(x, ((0, tile), (0, 0)))
    dense = Options(options.out_dtype, "dequantize", options.activations, options.transposed)

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, y = state
        expert = (ends <= first).sum()
        count = jnp.minimum(ends[expert] - first, tile)
        matrix, own_bias = jax.tree.map(lambda leaf: leaf[expert], (qw, bias))
        inputs = jax.lax.dynamic_slice_in_dim(x, first, tile)
        product = lower_matmul(platform, Operands(inputs, matrix, own_bias), dense)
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
