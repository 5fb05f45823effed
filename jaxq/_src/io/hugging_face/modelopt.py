"""NVIDIA's Model Optimizer: fp8, int8, MXFP8, MXFP4 and NVFP4, also mixed in one model."""

import numpy as np

from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import Layer, Layers, first_fit, layer_name, part_of
from jaxq._src.io.hugging_face.scaled import BLOCKS, BY_CHANNEL, FLOAT8, MX, PER_TENSOR, Scaled
from jaxq._src.io.hugging_face.settings import Settings, choice, refuse_unknown, sections

_Scheme = tuple[str, tuple[int, int]]
_ALGORITHMS: dict[str, _Scheme] = {
    "fp8": ("fp8", PER_TENSOR),
    "fp8_per_channel_per_token": ("fp8", BY_CHANNEL),
    "fp8_pb_wo": ("fp8", BLOCKS),
    "fp8_block_scales": ("fp8", BLOCKS),
    "mxfp8": ("fp8", MX),
    "w8a16": ("int8", BY_CHANNEL),
    **dict.fromkeys(("mxfp4", "w4a8_mxfp4_fp8", "w4a16_mxfp4"), ("mxfp4", MX)),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "nvfp4_awq"), ("nvfp4", (1, 16))),
    "w4a8_nvfp4_fp8": ("nvfp4", (1, 32)),
}
# config_groups repeats quant_algo for other programs, and pre_quant_scale announces a tensor.
_KEYS = "quant_algo", "group_size", "quantized_layers", "config_groups", "pre_quant_scale"


def modelopt_layers(shards: Shards, settings: Settings) -> Layers:
    own = {name: _scheme(fields) for name, fields in sections(settings, "quantized_layers").items()}
    if own and str(settings.get("quant_algo")).lower() == "mixed_precision":
        refuse_unknown(settings, _KEYS)
        usual = list(dict.fromkeys(own.values()))  # Experts are listed by their parent's name.
    else:
        usual = [_scheme(settings)]

    def describe(name: str) -> Layer:
        def by(scheme: _Scheme) -> Layer:
            scales, inverse = (part_of(name, f"weight_scale{end}") for end in ("", "_inv"))
            factor = part_of(name, "weight_scale_2") if scheme[0] == "nvfp4" else None
            scales = inverse if inverse in shards.tensors else scales
            return Scaled(name, scales, *scheme, factor).describe(shards)

        return first_fit([own[layer_name(name)]] if layer_name(name) in own else usual, by)

    return shards.weights_of(*FLOAT8, np.uint8, np.int8), describe


def _scheme(settings: Settings) -> _Scheme:
    refuse_unknown(settings, _KEYS)
    element, spans = _ALGORITHMS[choice(settings, "quant_algo", tuple(_ALGORITHMS))]
    if element == "nvfp4":
        return element, (1, choice(settings, "group_size", (16, 32), spans[1]))
    if spans == MX:
        choice(settings, "group_size", (32,), 32)
    return element, spans
