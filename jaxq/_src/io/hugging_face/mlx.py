"""MLX: a stream of codes for each channel, with `scales`, and for integers `biases`."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxq._src.io.codes import Codes, affine
from jaxq._src.io.columns import columns, stream
from jaxq._src.io.errors import printable
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import Layer, Layers, layer_name, part_of, scale_columns
from jaxq._src.io.hugging_face.scaled import Scaled
from jaxq._src.io.hugging_face.settings import Settings, choice, refuse_unknown
from jaxq._src.io.repack import Quantized, Reader

_KEYS = "bits", "group_size", "mode", "global_scale"
_NVFP4_PEAK = 6 * 448  # The largest code times scale. `global_scale` is the weight that it means.
# The bits and the group sizes of each mode, with the default first.
_MODES = {
    "affine": ((4, 2, 3, 5, 6, 8), (64, 16, 32, 128)),
    "mxfp4": ((4,), (32,)),
    "mxfp8": ((8,), (32,)),
    "nvfp4": ((4,), (16,)),
}


class _Scheme(NamedTuple):
    mode: str
    bits: int
    block: int


def mlx_layers(shards: Shards, settings: Settings) -> Layers:
    # Any other key is a layer's path. Its settings inherit nothing.
    own = {key: _scheme(value) for key, value in settings.items() if isinstance(value, dict)}
    flags = [
        key
        for key, value in settings.items()
        if value is True and f"{key}.weight" in shards.tensors
    ]
    usual = _scheme({key: v for key, v in settings.items() if key not in own and key not in flags})
    for key, scheme in own.items():
        is_alike = scheme != usual and scheme.bits * scheme.block == usual.bits * usual.block
        if is_alike and f"{key}.weight" not in shards.tensors:
            raise ValueError(
                f"it has settings for '{printable(key)}', which is no layer, and shapes cannot "
                "tell which layer is meant"
            )

    def describe(name: str) -> Layer:
        mode, bits, block = own.get(layer_name(name), usual)
        ranks = ((None,) * axes for axes in (2, 3, 4))
        *outer, words = shards.expect(name, np.uint32, *ranks).shape
        k, scales = words * 32 // bits, part_of(name, "scales")
        if words * 32 % (bits * block):
            raise ValueError(
                f"its rows of {words} words are not groups of {block} {bits}-bit codes"
            )
        shards.expect(scales, jnp.floating if mode == "affine" else np.uint8, (*outer, k // block))
        if mode == "affine":
            return _affine(shards, name, (*outer, k), bits, block)
        peak = part_of(name, "global_scale")
        factor = peak if mode == "nvfp4" and peak in shards.tensors else None
        element = "fp8" if mode == "mxfp8" else mode
        layout = Scaled(name, scales, element, (1, block), factor, lambda f: f / _NVFP4_PEAK)
        return layout.describe(shards, (*outer, k))

    scaled = [
        name
        for name in shards.weights_with("scales")
        if len(shards.tensors[part_of(name, "scales")].shape) > 1
    ]
    return list(dict.fromkeys(shards.weights_of(np.uint32) + scaled)), describe


def _scheme(settings: Settings) -> _Scheme:
    refuse_unknown(settings, _KEYS)
    mode = choice(settings, "mode", tuple(_MODES), "affine")
    bits, sizes = _MODES[mode]
    return _Scheme(
        mode,
        choice(settings, "bits", bits, bits[0]),
        choice(settings, "group_size", sizes, sizes[0]),
    )


def _affine(shards: Shards, name: str, shape: tuple[int, ...], bits: int, block: int) -> Layer:
    *stack, n, k = shape
    parts = part_of(name, "scales"), part_of(name, "biases")
    shards.expect(parts[1], jnp.floating, (*stack, n, k // block))

    def open() -> Reader:
        rows = shards.read_bytes(name).reshape(math.prod(stack), n, -1)
        grids = {part: shards.read(part).reshape(len(rows), n, -1) for part in parts}

        def read(index: int, channels: slice) -> Codes:
            scales, offsets = (scale_columns(grids[p][index, channels], p) for p in parts)
            return affine(stream(columns(rows[index, channels]), bits, k), bits, scales, offsets)

        return read

    weights = Quantized(f"MLX {bits}-bit", (*stack, k, n), f"int{bits}", block, open)
    return Layer(weights, (name, *parts))
