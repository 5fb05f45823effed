"""AutoRound's own format, whose tensors are GPTQ's or AWQ's."""

import re

from jaxq._src.io.hugging_face.awq import awq_layer
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.gptq import Gptq, Scheme, read_scheme
from jaxq._src.io.hugging_face.layer import Layer, Layers, first_fit, layer_name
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
}


def auto_round_layers(shards: Shards, settings: Settings) -> Layers:
    refuse_unknown(settings, (*_LAYER_KEYS, "packing_format", "extra_config"))
    # Early versions give the packing as their `backend`.
    default = settings["backend"] if settings.get("backend") in tuple(_PACKINGS) else None
    packing = _PACKINGS[choice(settings, "packing_format", tuple(_PACKINGS), default)]
    usual, own = _scheme(settings), {}
    for key, fields in sections(settings, "extra_config").items():
        if fields.get("bits") not in (16, 32):  # Those layers stay float.
            refuse_unknown(fields, _LAYER_KEYS)
            own[key] = _scheme(settings | fields)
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
