"""ComfyUI's single files: scaled fp8, MXFP8 and NVFP4. Their settings are in the file itself."""

import numpy as np

from jaxq._src.io.errors import printable
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import Layer, Layers, layer_name, part_of
from jaxq._src.io.hugging_face.scaled import FLOAT8, MX, PER_TENSOR, Scaled
from jaxq._src.io.hugging_face.settings import Settings, choice, refuse_unknown, section
from jaxq._src.io.json_file import parse_object

_MARKER, _OLD_SCALE = "scaled_fp8", "scale_weight"
_LABEL, _METADATA = "comfy_quant", "_quantization_metadata"
_FORMATS = "float8_e4m3fn", "float8_e5m2", "mxfp8", "nvfp4"


def comfy_layers(shards: Shards) -> Layers:
    listed = _listed_layers(shards)
    markers = tuple(name for name in shards.tensors if name.rpartition(".")[2] == _MARKER)
    scopes = tuple(marker.removesuffix(_MARKER) for marker in markers)

    def settings_of(name: str) -> Settings | None:
        if (label := part_of(name, _LABEL)) in shards.tensors:
            try:
                return parse_object(shards.read_bytes(label).tobytes())
            except ValueError as error:
                raise ValueError(f"'{printable(label)}': {error}") from None
        # The list may lack a prefix that all the tensors were given later.
        words = layer_name(name).split(".")
        tails = (".".join(words[start:]) for start in range(len(words)))
        return next((listed[tail] for tail in tails if tail in listed), None)

    def describe(name: str) -> Layer:
        if (settings := settings_of(name)) is None:
            layer = Scaled(name, part_of(name, _OLD_SCALE), "fp8", PER_TENSOR).describe(shards)
            return layer.with_parts(*markers)
        refuse_unknown(settings, ("format",))
        format, scales = choice(settings, "format", _FORMATS), part_of(name, "weight_scale")
        if format == "nvfp4":
            factor = part_of(name, "weight_scale_2")
            layout = Scaled(
                name, scales, format, (1, 16), factor, high_nibble_first=True, tiled_scales=True
            )
        elif format == "mxfp8":
            layout = Scaled(name, scales, "fp8", MX, tiled_scales=True)
        else:
            layout = Scaled(name, scales, "fp8", PER_TENSOR)
        return layout.describe(shards).with_parts(part_of(name, _LABEL))

    def is_scaled(name: str) -> bool:
        is_marked = name.startswith(scopes) and len(shards.tensors[name].shape) == 2
        return is_marked or part_of(name, _OLD_SCALE) in shards.tensors

    names = shards.weights_with(_LABEL) + list(filter(is_scaled, shards.weights_of(*FLOAT8)))
    if listed:
        names += filter(settings_of, shards.weights_of(*FLOAT8, np.uint8, np.int8))
    return list(dict.fromkeys(names)), describe


def _listed_layers(shards: Shards) -> dict[str, Settings]:
    try:
        header = parse_object(shards.files[0].metadata.get(_METADATA, "{}"))
        layers = section(header, "layers")
        return {
            name: {"format": value} if isinstance(value, str) else section(layers, name)
            for name, value in layers.items()
        }
    except ValueError as error:
        raise ValueError(f"its header's {_METADATA}: {error}") from None
