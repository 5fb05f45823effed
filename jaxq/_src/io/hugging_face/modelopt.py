"""NVIDIA's Model Optimizer: fp8, int8, int4, MXFP8, MXFP4 and NVFP4, also mixed in one model."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxq._src.array.transform import ExtendedTransform
from jaxq._src.formats.layout import count_groups
from jaxq._src.io.codes import Codes
from jaxq._src.io.columns import centre, columns, stream
from jaxq._src.io.errors import printable
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.fused_experts import fused_with, has_inputs_first
from jaxq._src.io.hugging_face.layer import (
    Layer,
    Layers,
    first_fit,
    layer_name,
    part_of,
    read_scales,
    scale_columns,
)
from jaxq._src.io.hugging_face.scaled import BLOCKS, BY_CHANNEL, FLOAT8, MX, PER_TENSOR, Scaled
from jaxq._src.io.hugging_face.settings import (
    Settings,
    block_size,
    choice,
    refuse_unknown,
    sections,
)
from jaxq._src.io.repack import Quantized, Reader

_Scheme = tuple[str, tuple[int, int]]
_ALGORITHMS: dict[str, _Scheme] = {
    "fp8": ("fp8", PER_TENSOR),
    "fp8_per_channel_per_token": ("fp8", BY_CHANNEL),
    **dict.fromkeys(("fp8_pb_wo", "fp8_block_scales"), ("fp8", BLOCKS)),
    "mxfp8": ("fp8", MX),
    **dict.fromkeys(("w8a16", "w8a8_sq_per_channel"), ("int8", BY_CHANNEL)),
    **dict.fromkeys(("w4a16_awq", "w4a8_awq"), ("int4", (1, 128))),
    **dict.fromkeys(("mxfp4", "w4a8_mxfp4_fp8", "w4a16_mxfp4"), ("mxfp4", MX)),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "nvfp4_awq"), ("nvfp4", (1, 16))),
    "w4a8_nvfp4_fp8": ("nvfp4", (1, 32)),
}
# config_groups repeats quant_algo for other programs, and pre_quant_scale announces a tensor.
_KEYS = "quant_algo", "group_size", "quantized_layers", "config_groups", "pre_quant_scale"


def modelopt_layers(shards: Shards, settings: Settings, model_type: object) -> Layers:
    own = {name: _scheme(fields) for name, fields in sections(settings, "quantized_layers").items()}
    if own and str(settings.get("quant_algo")).lower() == "mixed_precision":
        refuse_unknown(settings, _KEYS)
        usual = list(dict.fromkeys(own.values()))  # Experts are listed by their parent's name.
    else:
        usual = [_scheme(settings)]
    fused = fused_with(shards, "_weight_scale")

    def by(name: str, scheme: _Scheme) -> Layer:
        if scheme[0] == "int4":
            return _int4(shards, name, scheme[1][1])
        scales = f"{name}_weight_scale" if name in fused else f"{name}_scale"
        factor = f"{scales}_2" if scheme[0] == "nvfp4" else None
        scales = inverse if (inverse := f"{scales}_inv") in shards.tensors else scales
        inputs_first = name in fused and has_inputs_first(shards, name, model_type)
        layout = Scaled(
            name, scales, *scheme, factor, squeezed_blocks=True, inputs_first=inputs_first
        )
        return layout.describe(shards)

    def describe(name: str) -> Layer:
        options = [own[layer_name(name)]] if layer_name(name) in own else usual
        if name in fused and ("fp8", BY_CHANNEL) in options:  # Some have one scale an expert.
            options = [*options, ("fp8", PER_TENSOR)]
        layer = first_fit(options, lambda scheme: by(name, scheme))
        return _with_input_factors(layer, shards, part_of(name, "pre_quant_scale"))

    return shards.weights_of(*FLOAT8, np.uint8, np.int8) + fused, describe


def _scheme(settings: Settings) -> _Scheme:
    refuse_unknown(settings, _KEYS)
    element, spans = _ALGORITHMS[choice(settings, "quant_algo", tuple(_ALGORITHMS))]
    if element == "nvfp4":
        return element, (1, choice(settings, "group_size", (16, 32), spans[1]))
    if spans == MX:
        choice(settings, "group_size", (32,), 32)
    elif element == "int4" or spans == BLOCKS:
        size = block_size(settings.get("group_size") or spans[1])
        spans = size if spans == BLOCKS else 1, size
    return element, spans


def _int4(shards: Shards, name: str, block: int) -> Layer:
    """A byte holds one input's signed codes for two channels."""
    pairs, k = shards.expect(name, np.uint8, (None, None)).shape
    shards.expect(scales := f"{name}_scale", jnp.floating, (2 * pairs, count_groups(k, block)))

    def open() -> Reader:
        rows, sizes = shards.read(name), shards.read(scales)

        def read(_: int, channels: slice) -> Codes:
            run = rows[channels.start // 2 : channels.stop // 2]
            codes = columns(stream(run ^ 0x88, 4, 2 * len(run)))
            return Codes(centre(codes, 4), scale_columns(sizes[channels], scales))

        return read

    # W4A8's second scale is that of the fp8 which its kernels turn the weights into.
    parts = name, scales, f"{scales}_2"
    return Layer(Quantized("modelopt int4", (k, 2 * pairs), "int4", block, open), parts)


def _with_input_factors(layer: Layer, shards: Shards, name: str) -> Layer:
    """AWQ and SmoothQuant leave these wherever no norm before the layer could take them."""
    if name not in shards.tensors:
        return layer
    shards.expect(name, jnp.floating, (layer.weights.shape[-2],))
    factors: Any = read_scales(shards, name)
    if not factors.all():
        raise ValueError(f"'{printable(name)}' holds 0")
    return layer.with_weights(transform=ExtendedTransform(factors=factors)).with_parts(name)
