"""What GPTQModel adds to GPTQ and AWQ: settings for single layers, and a rotation."""

from collections.abc import Callable

from jaxq._src.io.errors import printable
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import Layer, Layers, Option, first_fit, layer_name
from jaxq._src.io.hugging_face.rotation import rotation_of
from jaxq._src.io.hugging_face.settings import Settings, choice, pattern, refuse_unknown, sections

PARTS = "qweight", "qzeros", "scales"
# AutoRound also writes these layouts, with its `data_type`.
KEYS = (
    *("bits", "group_size", "sym", "format", "checkpoint_format", "method", "pack_dtype"),
    *("dynamic", "rotation", "data_type"),
)
# A single layer's settings. Those after the first five only steer how its codes were chosen.
_LAYER_KEYS = (
    *("bits", "group_size", "sym", "pack_dtype", "data_type"),
    *("fallback", "failsafe", "foem", "hessian", "smooth", "smoother"),
)
_ROTATED = "mlp.down_proj.weight"


def with_options(
    shards: Shards,
    settings: Settings,
    scheme: Callable[[Settings], Option],
    describe: Callable[[str, Option], Layer],
) -> Layers:
    """`scheme` reads a layer's settings, and `describe` checks its tensors against them."""
    choice(settings, "method", (settings["quant_method"],), settings["quant_method"])
    choice(settings, "data_type", ("int",), "int")
    is_rotated = choice(settings, "rotation", ("hadamard", "random", None)) is not None
    usual, own = scheme(settings), {}
    for key, fields in sections(settings, "dynamic").items():
        if not key.startswith("-:") and fields.get("bits") != 16:  # Those layers stay float.
            refuse_unknown(fields, _LAYER_KEYS)
            own[pattern(key.removeprefix("+:"), "dynamic")] = scheme(settings | fields)

    def describe_layer(name: str) -> Layer:
        matched = [option for regex, option in own.items() if regex.match(layer_name(name))]
        # The patterns name the model's modules, which the file may call otherwise.
        layer = first_fit([*matched, usual, *own.values()], lambda option: describe(name, option))
        if is_rotated and name.endswith(_ROTATED):
            return layer.with_weights(transform=rotation_of(layer.weights.shape[-2]))
        return layer

    if is_rotated and (floats := [name for name in shards.tensors if name.endswith(_ROTATED)]):
        raise ValueError(f"rotation is set, but '{printable(floats[0])}' is not quantized")
    return shards.weights_with("qweight", "qzeros"), describe_layer
