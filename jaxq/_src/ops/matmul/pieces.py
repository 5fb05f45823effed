"""Multiplies by the transposed weights a piece at a time, so that few are ever floats at once."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxq._src.array.qarray import QArray
from jaxq._src.formats.layout import ceil_div

# Of a piece, unpacked. An accelerator needs larger ones to keep its dot at full speed.
PIECE_BYTES = {"cpu": 2**22, "cuda": 2**28, "other": 2**27}
_CHANNEL_STEP = 128  # Whole tiles, of the weights and of a dot.


def transposed_in_pieces(
    multiply: Callable[[jax.Array, QArray], jax.Array], x: jax.Array, qw: QArray, platform: str
) -> jax.Array:
    """`multiply(x, qw)`, which takes x [*stack, *tokens, N] to float32 [*stack, *tokens, K]."""
    weight_bytes = 2 if platform == "cuda" and x.dtype == jnp.bfloat16 else 4
    size, most = math.prod(qw.shape), PIECE_BYTES[platform] // weight_bytes
    if not isinstance(size, int) or size <= most:
        return multiply(x, qw)
    if qw.ndim > 2:
        y: jax.Array = jax.lax.map(
            lambda pair: transposed_in_pieces(multiply, pair[0], pair[1], platform), (x, qw)
        )
        return y

    n = qw.shape[-1]
    width = _CHANNEL_STEP * ceil_div(n, _CHANNEL_STEP * ceil_div(size, most))
    whole = (n - 1) // width  # The pieces before the last, which may be narrower.

    def add_piece(index: jax.Array, total: jax.Array) -> jax.Array:
        columns = jax.lax.dynamic_slice_in_dim(x, index * width, width, axis=-1)
        return total + multiply(columns, qw.storage.channel_window(qw, index * width, width))

    y = multiply(x[..., whole * width :], qw[:, whole * width :])
    return jax.lax.fori_loop(0, whole, add_piece, y) if whole else y
