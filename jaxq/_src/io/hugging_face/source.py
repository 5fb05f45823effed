"""Opens a Hugging Face checkpoint, float or quantized."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.io.errors import BadFileError, printable
from jaxq._src.io.hugging_face.bitnet import bitnet_layers
from jaxq._src.io.hugging_face.compressed_tensors import compressed_layers
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.gptq import awq_layers, gptq_layers
from jaxq._src.io.hugging_face.layer import Layer, Settings, choice
from jaxq._src.io.json_file import read_json
from jaxq._src.io.repack import decoding, notice
from jaxq._src.io.source import Entry, Source

_METHODS = {
    "gptq": ("GPTQ", gptq_layers),
    "awq": ("AWQ", awq_layers),
    "compressed-tensors": ("compressed-tensors", compressed_layers),
    "bitnet": ("BitNet", bitnet_layers),
}
_OLD_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# These are stored [K, N]: Flax's kernels, and in PyTorch only GPT-2's Conv1D layers.
_FLAX_WEIGHTS = ("kernel",)
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_CONV1D_WEIGHTS = ("c_attn.weight", "q_attn.weight", "c_proj.weight", "c_fc.weight")


def read_config(folder: Path) -> Settings:
    return read_json(folder / "config.json") if (folder / "config.json").exists() else {}


def open_hugging_face(path: Path, shards: Shards) -> Source:
    config = read_config(shards.path.parent)
    layout, layers = _find_layers(shards, config)
    warn = notice(
        path,
        "jaxq has no format for the groups of some layers, so those are rounded to int8; it keeps "
        "equal groups of a multiple of 32 inputs",
    )
    owners = {prefix + part: prefix for prefix, layer in layers.items() for part in layer.parts}
    has_conv1d = config.get("model_type") in _CONV1D_MODELS
    upright = _FLAX_WEIGHTS + (_CONV1D_WEIGHTS if has_conv1d else ())
    entries = {}
    for name in shards.tensors:
        if name not in owners:
            entries[name] = _plain_entry(shards, name, name.endswith(upright))
        elif (weight := owners[name] + "weight") not in entries:
            entries[weight] = _layer_entry(shards, owners[name], layers[owners[name]], warn)
    return Source(path, layout, config, entries, shards.paths)


def _find_layers(shards: Shards, config: Settings) -> tuple[str, dict[str, Layer]]:
    file, settings = _find_settings(shards.path.parent, config)
    if settings is None:
        for part in ("qweight", "weight_packed", "weight_scale", "weight_scale_inv"):
            if prefixes := shards.layers_with(part):
                raise BadFileError(
                    shards.path,
                    f"'{printable(prefixes[0] + part)}' belongs to a quantized layer, but no "
                    "config.json beside the file has a quantization_config",
                )
        return "safetensors", {}
    try:
        if not isinstance(settings, dict):
            raise ValueError("quantization_config must be a JSON object")
        method = settings.get("quant_method")
        spelled = {"quant_method": method.replace("_", "-") if isinstance(method, str) else method}
        layout, find = _METHODS[choice(spelled, "quant_method", tuple(_METHODS))]
        prefixes, describe = find(shards, settings)
    except ValueError as error:
        raise BadFileError(file, str(error)) from None
    layers = {}
    for prefix in prefixes:
        with decoding(shards.path, prefix + "weight"):
            layers[prefix] = describe(prefix)
    return layout, layers


def _find_settings(folder: Path, config: Settings) -> tuple[Path, object]:
    for key in ("quantization_config", "compression_config"):
        if config.get(key) is not None:
            return folder / "config.json", config[key]
    for name, method in _OLD_SETTINGS_FILES.items():
        if (folder / name).exists():
            return folder / name, {"quant_method": method} | read_json(folder / name)
    return folder, None


def _plain_entry(shards: Shards, name: str, upright: bool) -> Entry:
    info = shards.tensors[name]
    load = functools.partial(shards.read, name)
    if upright or len(info.shape) != 2 or not jnp.issubdtype(info.dtype, np.floating):
        return Entry(info.dtype.name, info.shape, info.nbytes, None, load)
    return Entry(info.dtype.name, info.shape[::-1], info.nbytes, None, lambda: load().T)


def _layer_entry(shards: Shards, prefix: str, layer: Layer, warn: Callable[[], None]) -> Entry:
    parts = [prefix + part for part in layer.parts if prefix + part in shards.tensors]
    repackable = layer.is_repackable

    def load() -> QArray:
        if not repackable:
            warn()
        with decoding(shards.homes[parts[0]].path, prefix + "weight"):
            return layer.load()

    nbytes = sum(shards.tensors[part].nbytes for part in parts)
    format = layer.format if repackable else "int8"
    return Entry(layer.stored, (layer.k, layer.n), nbytes, format, load)
