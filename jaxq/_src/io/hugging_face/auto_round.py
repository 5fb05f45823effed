"""AutoRound's own format, whose tensors are GPTQ's, AWQ's or compressed-tensors'."""

import re

import numpy as np

from jaxq._src.io.hugging_face.awq import awq_layer
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.gptq import Gptq, Scheme, read_scheme
from jaxq._src.io.hugging_face.layer import Layer, Layers, first_fit, layer_name
from jaxq._src.io.hugging_face.scaled import FLOAT8, MX, Scaled
from jaxq._src.io.hugging_face.settings import Settings, choice, pattern, refuse_unknown, sections

_PATH = re.compile(r"[\w.]+")
_LAYER_KEYS = "bits", "group_size", "sym", "data_type"
_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptq:exllamav2": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:exllamav2": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:llm_compressor": "floats",
}
_MX_TYPES = "mx_fp", "mx_fp4", "mx_fp4e2m1", "mx_fp8", "mx_fp8e4m3", "mx_fp_rceil"
_NV_TYPES = "nv_fp", "nv_fp4"


def auto_round_layers(shards: Shards, settings: Settings) -> Layers:
    refuse_unknown(settings, (*_LAYER_KEYS, "packing_format", "extra_config"))
    # Early versions give the packing as their `backend`.
    default = settings["backend"] if settings.get("backend") in tuple(_PACKINGS) else None
    packing = _PACKINGS[choice(settings, "packing_format", tuple(_PACKINGS), default)]
    overrides = {}
    for key, fields in sections(settings, "extra_config").items():
        if fields.get("bits") not in (16, 32):  # Those layers stay float.
            refuse_unknown(fields, _LAYER_KEYS)
            overrides[key] = settings | fields
    if packing == "floats":
        return _float_layers(shards, [settings, *overrides.values()])
    usual, own = _scheme(settings), {key: _scheme(fields) for key, fields in overrides.items()}
    gptq, others = Gptq(shards, version_1=packing == "gptq"), list(dict.fromkeys(own.values()))
    patterns = {
        pattern(key, "extra_config"): scheme
        for key, scheme in own.items()
        if not _PATH.fullmatch(key)
    }

    def by(name: str, scheme: Scheme) -> Layer:
        if packing != "awq":
            return gptq.describe(name, scheme)
        choice(scheme._asdict(), "bits", (4,))
        return awq_layer(shards, name, scheme.block)

    def describe(name: str) -> Layer:
        layer = layer_name(name)
        # A key may also be a pattern. If it is another name for the layer, the shapes choose.
        matched = [scheme for regex, scheme in patterns.items() if regex.search(layer)]
        options = [own[layer]] if layer in own else [*matched, usual, *others]
        return first_fit(options, lambda scheme: by(name, scheme))

    return shards.weights_with("qweight", "qzeros"), describe


def _scheme(settings: Settings) -> Scheme:
    choice(settings, "data_type", ("int", "int_sym", "int_asym"), "int")
    return read_scheme(settings, tuple(range(2, 9)))


def _float_layers(shards: Shards, schemes: list[Settings]) -> Layers:
    """MXFP4, MXFP8 and NVFP4. A layer's tensors tell which of the schemes is its own."""
    elements = list(dict.fromkeys(map(_element, schemes)))

    def by(name: str, element: str) -> Layer:
        codes, scales = name if element == "fp8" else f"{name}_packed", f"{name}_scale"
        if element != "nvfp4":
            return Scaled(codes, scales, element, MX).describe(shards)
        divisor = f"{name}_global_scale"
        return Scaled(codes, scales, element, (1, 16), divisor, np.reciprocal).describe(shards)

    names = shards.weights_with("weight_packed") + shards.weights_of(*FLOAT8)
    return names, lambda name: first_fit(elements, lambda element: by(name, element))


def _element(settings: Settings) -> str:
    is_nvfp4 = choice(settings, "data_type", _MX_TYPES + _NV_TYPES) in _NV_TYPES
    bits = choice(settings, "bits", (4,) if is_nvfp4 else (4, 8))
    choice(settings, "group_size", (16,) if is_nvfp4 else (32,))
    return "nvfp4" if is_nvfp4 else "mxfp4" if bits == 4 else "fp8"
