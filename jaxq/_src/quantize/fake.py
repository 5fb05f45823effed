"""Rounding that a gradient passes straight through, for quantization-aware training."""

import functools
from collections.abc import Callable

import jax
from jax.typing import ArrayLike

from jaxq._src.array.codes import dequantize
from jaxq._src.formats import sub1
from jaxq._src.formats.activations import quantize_groups
from jaxq._src.formats.layout import PER_CHANNEL, Format, TileFormat, pad_axis
from jaxq._src.quantize.rounding import check_arguments, round_to_extremes, round_weights
from jaxq._src.runtime.meshes import with_auto_axes


def fake_quantize(
    w: ArrayLike, format: str, *, group_size: int | None = None, symmetric: bool = True
) -> jax.Array:
    """`dequantize(quantize(w, ...))` in the dtype of `w`, with the gradient of the identity.

    The arguments are those of `quantize`. Nothing stays packed, so sub1 works under `jit` too.
    """
    w, codec, group_size = check_arguments(w, format, group_size, symmetric)
    return _straight_through(lambda w: _round_trip(w, codec, group_size, bool(symmetric)), w)


def fake_quantize_activations(x: jax.Array, activations: str, group_size: int) -> jax.Array:
    """The values that `matmul` puts in place of x, [..., K]."""
    k = x.shape[-1]
    length = k if group_size == PER_CHANNEL else group_size

    def round_trip(x: jax.Array) -> jax.Array:
        padded = pad_axis(x, -1, length)
        groups = padded.reshape(*x.shape[:-1], padded.shape[-1] // length, length)
        codes, scales = quantize_groups(groups, activations)
        return (codes * scales).reshape(padded.shape)[..., :k].astype(x.dtype)

    return _straight_through(round_trip, x)


def _straight_through(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    spec = jax.typeof(x).sharding.spec
    # `x + stop_gradient(function(x) - x)` would leave the result off the grid by a rounding error.
    wrapped = jax.custom_jvp(lambda x: with_auto_axes(function, spec, x))
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), tangents[0]))
    result: jax.Array = wrapped(x)
    return result


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _round_trip(w: jax.Array, codec: Format, group_size: int, symmetric: bool) -> jax.Array:
    if isinstance(codec, TileFormat):
        return dequantize(round_weights(w, codec, group_size, symmetric), w.dtype)
    return sub1.weights(*round_to_extremes(w)).astype(w.dtype)
