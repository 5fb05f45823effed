"""What a fused call means, as separate calls. These run wherever its kernel does not."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._src.formats.layout import TILE_N, ceil_div
from jaxq._src.ops.fused.operands import NO_GATE, Operands, Options
from jaxq._src.ops.matmul.api import matmul
from jaxq._src.ops.override import use_kernel

GATES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


Multiply = Callable[[Operands, Options], Sequence[jax.Array]]  # Gives each part's product.


def unfused(
    operands: Operands, options: Options, multiply: Multiply | None = None
) -> list[jax.Array]:
    with use_kernel(options.kernel):
        products = list((multiply or _products)(normalized(operands, options), options))
    if options.out_dtype is None:
        return products
    y = products[0].astype(jnp.float32)
    if options.gate != NO_GATE:
        y = GATES[options.gate](y) * products[1].astype(jnp.float32)
    if operands.residual is not None:
        y += operands.residual.astype(jnp.float32)
    return [y.astype(options.out_dtype)]


def normalized(operands: Operands, options: Options) -> Operands:
    """With the norm applied to x."""
    x = operands.x
    if operands.gain is not None:
        x = x.astype(jnp.float32)
        x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + options.epsilon)
        x *= lax.broadcast_to_rank(operands.gain.astype(jnp.float32) + options.gain_offset, x.ndim)
    return operands._replace(x=x.astype(options.x_dtype), gain=None)


def _products(operands: Operands, options: Options) -> list[jax.Array]:
    multiply = functools.partial(matmul, operands.x, activations=options.activations)

    @functools.cache
    def whole(matrix: int, dtype: jnp.dtype) -> jax.Array:
        return multiply(operands.matrices[matrix], out_dtype=dtype)

    products = []
    for part, bias in zip(options.parts, operands.biases, strict=True):
        qw, stop = operands.matrices[part.matrix], part.first + part.channels
        if part.channels == qw.shape[-1]:
            products.append(multiply(qw, bias, out_dtype=part.dtype))
            continue
        # A slice of packed weights is a copy, which pays only if it spares most of them.
        if 2 * sum(p.channels for p in options.parts if p.matrix == part.matrix) > qw.shape[-1]:
            y = whole(part.matrix, part.dtype)[..., part.first : stop]
        else:
            start = part.first // TILE_N * TILE_N
            tiles = qw[:, start : ceil_div(stop, TILE_N) * TILE_N]
            y = multiply(tiles, out_dtype=part.dtype)
            y = y[..., part.first - start : stop - start]
        if bias is not None:
            y = y.astype(jnp.float32) + lax.broadcast_to_rank(bias.astype(jnp.float32), y.ndim)
        products.append(y.astype(part.dtype))
    return products
