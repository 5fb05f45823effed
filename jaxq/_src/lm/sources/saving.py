"""Writes a model's folder, in the layout that `jaxq quantize` gives one."""

import json
import tempfile
from pathlib import Path
from typing import Any

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.io.errors import PathLike
from jaxq._src.io.names import INDEX_SUFFIX
from jaxq._src.io.own.file import NAME_IN_FOLDER, is_own_file, write_own_file
from jaxq._src.io.own.nest import Stored
from jaxq._src.io.safetensors_file import SafetensorsFile
from jaxq._src.lm.model.config import Config
from jaxq._src.lm.model.layout import Params, slots
from jaxq._src.lm.model.placement import to_host
from jaxq._src.lm.sources.checkpoint import CONFIG_FILE
from jaxq._src.lm.sources.tensors import is_stored_transposed
from jaxq._src.lm.text.tokenizer import FILES, Tokenizer

_QUANTIZER_KEYS = "quantization_config", "compression_config", "quantization"


def companion_files(
    fields: dict[str, Any], tokenizer: Tokenizer, params: Params
) -> dict[str, bytes]:
    """The contents of all files but the weights."""
    config = marked_as_quantized(fields)
    packed = {name: w for name, w in params.items() if isinstance(w, PackedKernel)}
    if activations := {name: w.activations for name, w in packed.items() if w.activations}:
        config["quantization_config"]["activations"] = activations
    return tokenizer.files | {CONFIG_FILE: (json.dumps(config, indent=2) + "\n").encode()}


def write_weights(path: Path, config: Config, params: Params) -> None:
    with write_own_file(path) as writer:
        for slot in slots(config, params):
            weight = to_host(params[slot.name])
            if isinstance(weight, PackedKernel):
                weight = weight.matrix
            elif is_stored_transposed(config, slot):
                weight = weight.mT
            writer.tree[slot.name] = Stored(writer.add(slot.name, weight))


def check_folder(given: PathLike) -> Path:
    """Refuses to spoil any other checkpoint than one of jaxq's own."""
    folder = Path(given).expanduser()
    if folder.suffix.lower() in (".safetensors", ".gguf") or folder.is_file():
        raise ValueError(f"a model is saved as a folder, with its tokenizer; got {folder}")
    weights = folder / NAME_IN_FOLDER
    if weights.is_file() and is_own_file(SafetensorsFile(weights)):
        return folder
    for name in (NAME_IN_FOLDER, NAME_IN_FOLDER + INDEX_SUFFIX, CONFIG_FILE, *FILES):
        if (folder / name).exists():
            raise FileExistsError(f"{folder / name} belongs to another model; choose a new folder")
    return folder


def write_folder(folder: Path, config: Config, params: Params, files: dict[str, bytes]) -> None:
    """The files wait in a hidden folder until all are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".jaxq-", folder) as staging:
        write_weights(Path(staging, NAME_IN_FOLDER), config, params)
        for name, contents in files.items():
            Path(staging, name).write_bytes(contents)
        for name in (NAME_IN_FOLDER, *files):
            Path(staging, name).replace(folder / name)
    for name in set(FILES) - set(files):  # Left by the model that was saved here before.
        (folder / name).unlink(missing_ok=True)


def marked_as_quantized(config: dict[str, Any]) -> dict[str, Any]:
    """So that other programs take the folder neither for a float model nor for their own."""
    return _without_quantizer(config) | {"quantization_config": {"quant_method": "jaxq"}}


def _without_quantizer(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantizer(value) if isinstance(value, dict) and "config" in key else value
        for key, value in config.items()
        if key not in _QUANTIZER_KEYS
    }
