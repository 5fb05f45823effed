"""Refuses a tensor that may bear on a weight, but that no importer has taken."""

import re
from collections.abc import Iterator, Mapping

import jax.numpy as jnp

from jaxq._src.io.errors import BadFileError, printable
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import Layer
from jaxq._src.io.hugging_face.neutral import NEUTRAL_PARTS

# Names that only quantizers give, also those whose layouts jaxq does not read.
_QUANTIZERS_NAME = re.compile(
    r"(^|\.)(qweight|qzeros|q?scale_weight|SCB|W_q|trellis|comfy_quant|weight\.(absmax|_data))$"
    r"|(weight_(packed|qdata|zero_point|global_scale|scale(_2)?)|_scale_inv|pre_quant_scale)$"
)
_SCALES = "scale", "scales", "biases", "scaler", "scale_factor"


def looks_quantized(shards: Shards, name: str, has_settings: bool = True) -> bool:
    """Without settings, integers or 8-bit floats that have no scale may be just that."""
    if _QUANTIZERS_NAME.search(name):
        return True
    info = shards.tensors[name]
    is_narrow = info.dtype.itemsize == 1 or jnp.issubdtype(info.dtype, jnp.integer)
    if not is_narrow or len(info.shape) < 2:
        return False
    stems = [name + "_", name + "."]
    if name.endswith(("weight", "kernel")):
        if has_settings:
            return True
        stems.append(name[: -len("weight")])
    return any(stem + scale in shards.tensors for stem in stems for scale in _SCALES)


def refuse_strays(
    shards: Shards, layers: Mapping[str, Layer], layout: str | None, has_settings: bool
) -> None:
    taken = {part for layer in layers.values() for part in layer.parts}
    for name in shards.tensors:
        if name in taken:
            continue
        if owner := next(filter(layers.__contains__, _owners(name)), None):
            cause = f"is no part of '{printable(owner)}' that jaxq knows, and may change its values"
        elif not looks_quantized(shards, name, has_settings) or _is_unit_scale(shards, name):
            continue
        elif layout is None:
            cause = (
                "belongs to a quantized layer, but no config.json beside the file has a "
                "quantization_config"
            )
        else:
            cause = f"belongs to a quantized layer, but not to a whole one in {layout}'s layout"
        raise BadFileError(shards.homes[name].path, f"'{printable(name)}' {cause}")


def _is_unit_scale(shards: Shards, name: str) -> bool:
    """ComfyUI's converters may give one to the layers that they leave in float."""
    weights = name.removesuffix("scale_weight") + "weight"
    is_scale = name.endswith(".scale_weight") and weights in shards.tensors
    return is_scale and bool((shards.read(name) == 1).all())


def _owners(name: str) -> Iterator[str]:
    """The weights that a tensor of this name would be a part of, unless it is a neutral one."""
    yield name
    for cut in re.finditer(r"[._]", name):
        head, rest = name[: cut.start()], name[cut.end() :]
        if NEUTRAL_PARTS.fullmatch(rest):
            continue
        yield head
        if cut[0] == "." and ("." not in rest or "_quantizer." in rest):
            yield f"{head}.weight"
