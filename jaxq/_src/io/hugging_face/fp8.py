"""fp8 by tensor, by channel and by block, as DeepSeek, Mistral, transformers and vLLM store it."""

import functools

import numpy as np

from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.fused_experts import fused_with, has_inputs_first
from jaxq._src.io.hugging_face.layer import Layer, Layers, first_fit, part_of
from jaxq._src.io.hugging_face.scaled import BLOCKS, BY_CHANNEL, FLOAT8, MX, PER_TENSOR, Scaled
from jaxq._src.io.hugging_face.settings import Settings, block_sizes, choice, refuse_unknown

# Every one multiplies, even the "inverse".
_SCALES = "weight_scale_inv", "weight_scale", "scale", "qscale_weight"
_AUTO_ROUND_KEYS = "bits", "data_type", "group_size", "sym"  # They repeat the others.
_FUSED_SCALE = "_scale_inv"
_KEYS = "weight_block_size", "weight_per_tensor", "fmt", "scale_fmt", "expert_dtype", "store_dtype"


def fp8_layers(shards: Shards, settings: Settings, model_type: object) -> Layers:
    refuse_unknown(
        settings, (*_KEYS, *_AUTO_ROUND_KEYS) if "autoround_version" in settings else _KEYS
    )
    choice(settings, "fmt", ("e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"), "e4m3")
    choice(settings, "scale_fmt", ("float", "ue8m0"), "float")
    for key in ("expert_dtype", "store_dtype"):  # The tensors' types tell these too.
        choice(settings, key, ("fp8", "fp4", "mxfp4"), "fp8")
    spans = [MX] if settings["quant_method"] == "mxfp8" else [PER_TENSOR, BY_CHANNEL]
    if settings.get("weight_block_size") is not None:
        spans = [block_sizes(settings, "weight_block_size")]

    def describe(name: str) -> Layer:
        is_fused = not name.endswith("weight")
        scales = name + _FUSED_SCALE if is_fused else _scales_of(shards, name)
        inputs_first = is_fused and has_inputs_first(shards, name, model_type)
        layout = functools.partial(Scaled, name, scales, inputs_first=inputs_first)
        if shards.tensors[name].dtype == np.int8:
            return layout("mxfp4", MX).describe(shards)
        return first_fit(spans, lambda span: layout("fp8", span).describe(shards))

    names = shards.weights_of(*FLOAT8, np.int8) + fused_with(shards, _FUSED_SCALE)
    return list(dict.fromkeys(names)), describe


def unlabelled_fp8_layers(shards: Shards) -> Layers:
    """With no settings. If no matrix has a scale, they are plain arrays of 8-bit floats."""

    def describe(name: str) -> Layer:
        scales = _scales_of(shards, name, usual)
        # Only DeepSeek's converter calls it that, and its blocks have one size.
        spans = [BLOCKS, PER_TENSOR] if scales == part_of(name, "scale") else [PER_TENSOR]
        spans.append(BY_CHANNEL)
        return first_fit(spans, lambda span: Scaled(name, scales, "fp8", span).describe(shards))

    names = [name for name in shards.weights_of(*FLOAT8) if len(shards.tensors[name].shape) == 2]
    used = [part for name in names for part in _SCALES if part_of(name, part) in shards.tensors]
    usual = used[0] if used else ""
    return names if used else [], describe


def _scales_of(shards: Shards, name: str, usual: str | None = None) -> str:
    """The name of its scales, or that which they should have had."""
    present = (part for part in _SCALES if part_of(name, part) in shards.tensors)
    if (part := next(present, usual)) is None:
        part = next((part for part in _SCALES if shards.weights_with(part)), _SCALES[0])
    return part_of(name, part)
