"""Opens a Hugging Face checkpoint, float or quantized."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.io.errors import BadFileError
from jaxq._src.io.hugging_face import bitsandbytes, fp8, gpt_oss, modelopt
from jaxq._src.io.hugging_face.accounting import looks_quantized, refuse_strays
from jaxq._src.io.hugging_face.auto_round import auto_round_layers
from jaxq._src.io.hugging_face.awq import awq_layers
from jaxq._src.io.hugging_face.bitnet import bitnet_layers
from jaxq._src.io.hugging_face.comfy import comfy_layers
from jaxq._src.io.hugging_face.compressed_tensors import compressed_layers
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.gptq import gptq_layers
from jaxq._src.io.hugging_face.layer import Layer, Layers
from jaxq._src.io.hugging_face.mlx import mlx_layers
from jaxq._src.io.hugging_face.settings import Settings, choice, find_settings, read_config
from jaxq._src.io.repack import decoding, notice
from jaxq._src.io.source import Entry, Source

# Layouts that have no settings, and are known by their tensors' names and types.
_UNLABELLED: dict[str, Callable[[Shards], Layers]] = {
    "ComfyUI": comfy_layers,
    "bitsandbytes": bitsandbytes.unlabelled_bitsandbytes_layers,
    "gpt-oss": gpt_oss.gpt_oss_layers,
    "fp8": fp8.unlabelled_fp8_layers,
}
# These end with N already: Flax's kernels, experts' biases, and GPT-2's Conv1D layers.
_UPRIGHT = ("kernel", "bias")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_CONV1D_WEIGHTS = ("c_attn.weight", "q_attn.weight", "c_proj.weight", "c_fc.weight")


def _methods(config: Settings) -> dict[str, tuple[str, Callable[[Shards, Settings], Layers]]]:
    """The layout's name and its importer, for each `quant_method`."""
    fp8_layers, modelopt_layers = (
        functools.partial(importer, model_type=config.get("model_type"))
        for importer in (fp8.fp8_layers, modelopt.modelopt_layers)
    )
    return {
        "gptq": ("GPTQ", gptq_layers),
        "awq": ("AWQ", awq_layers),
        "auto-round": ("AutoRound", auto_round_layers),
        "compressed-tensors": ("compressed-tensors", compressed_layers),
        **dict.fromkeys(("fp8", "mxfp8", "fbgemm-fp8"), ("fp8", fp8_layers)),
        "modelopt": ("modelopt", modelopt_layers),
        "mxfp4": ("gpt-oss", gpt_oss.mxfp4_layers),
        "bitsandbytes": ("bitsandbytes", bitsandbytes.bitsandbytes_layers),
        "mlx": ("MLX", mlx_layers),
        "bitnet": ("BitNet", bitnet_layers),
    }


def open_hugging_face(path: Path, shards: Shards) -> Source:
    config = read_config(shards.path.parent)
    layout, layers = _find_layers(shards, config)
    warn = notice(
        path,
        "jaxq has no format for the groups of some layers, so those are rounded to int8; it keeps "
        "equal groups of a multiple of 16 inputs",
    )
    owners = {part: name for name, layer in layers.items() for part in layer.parts}
    has_conv1d = config.get("model_type") in _CONV1D_MODELS
    upright = _UPRIGHT + (_CONV1D_WEIGHTS if has_conv1d else ())
    entries = {}
    for name, info in shards.tensors.items():
        if name not in owners:
            # MLX's float experts are laid out as its quantized ones are.
            is_stack = layout == "MLX" and ".switch_" in name and name.endswith(".weight")
            is_matrix = len(info.shape) == 2 or (is_stack and len(info.shape) == 3)
            entries[name] = _plain_entry(shards, name, is_matrix and not name.endswith(upright))
        elif (owner := owners[name]) not in entries:
            entries[owner] = _layer_entry(shards, owner, layers[owner], warn)
    return Source(path, layout, config, entries, shards.paths)


def _find_layers(shards: Shards, config: Settings) -> tuple[str, dict[str, Layer]]:
    has_codes = any(looks_quantized(shards, name) for name in shards.tensors)
    if (found := find_settings(shards.path.parent, config, has_codes)) is None:
        return _find_unlabelled(shards)
    file, settings = found
    with _blaming(file):
        methods = _methods(config)
        layout, importer = methods[choice(settings, "quant_method", tuple(methods))]
        names, describe = importer(shards, settings)
    layers = _describe(shards, names, describe)
    refuse_strays(shards, layers, layout, has_settings=True)
    return layout, layers


def _find_unlabelled(shards: Shards) -> tuple[str, dict[str, Layer]]:
    for layout, importer in _UNLABELLED.items():
        with _blaming(shards.path):
            names, describe = importer(shards)
        if layers := _describe(shards, names, describe):
            refuse_strays(shards, layers, layout, has_settings=False)
            return layout, layers
    refuse_strays(shards, {}, None, has_settings=False)
    return "safetensors", {}


def _describe(
    shards: Shards, names: list[str], describe: Callable[[str], Layer]
) -> dict[str, Layer]:
    layers = {}
    for name in names:
        with decoding(shards.path, name):
            layers[name] = describe(name)
    return layers


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except BadFileError:
        raise
    except ValueError as error:
        raise BadFileError(file, str(error)) from None


def _plain_entry(shards: Shards, name: str, is_transposed: bool) -> Entry:
    info = shards.tensors[name]
    load = functools.partial(shards.read, name)
    if not is_transposed or not jnp.issubdtype(info.dtype, np.floating):
        return Entry(info.dtype.name, info.shape, info.nbytes, None, load)
    *stack, n, k = info.shape
    return Entry(info.dtype.name, (*stack, k, n), info.nbytes, None, lambda: load().mT)


def _layer_entry(shards: Shards, name: str, layer: Layer, warn: Callable[[], None]) -> Entry:
    parts = [part for part in layer.parts if part in shards.tensors]
    weights, is_rounded = layer.weights, layer.weights.group_size is None

    def load() -> QArray:
        if is_rounded:
            warn()
        with decoding(shards.homes[parts[0]].path, name):
            return weights.load()

    nbytes = sum(shards.tensors[part].nbytes for part in parts)
    format = "int8" if is_rounded else weights.format
    return Entry(weights.stored, weights.shape, nbytes, format, load)
