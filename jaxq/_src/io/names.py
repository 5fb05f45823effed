"""What the files of a checkpoint are called, in a folder and on the Hub."""

import re
from pathlib import Path, PureWindowsPath

from jaxq._src.io.errors import BadFileError, printable
from jaxq._src.io.json_file import read_json
from jaxq._src.io.mapped_file import MappedFile

INDEX_SUFFIX = ".index.json"
# Of transformers, diffusers and Mistral. Where a folder has several, the first is the model.
USUAL_WEIGHTS = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "consolidated.safetensors",
)
# Quantizers' settings, and the method that a file implies if it names none.
SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
}

SHARD_ENDING = re.compile(r"-\d+-of-(?!0*1\.)\d+\.safetensors$")
_SPLIT_GGUF = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", re.IGNORECASE)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def gguf_parts(name: str) -> list[str]:
    """The names of all the parts of a split file, given any one. Otherwise just `name`."""
    if (split := _SPLIT_GGUF.fullmatch(name)) is None:
        return [name]
    parts = [f"{split[1]}{number:05}{split[2]}" for number in range(1, int(split[3]) + 1)]
    return parts if name in parts else [name]


def read_index(file: Path | MappedFile) -> dict[str, str]:
    """The name of the file that holds each tensor."""
    index = file.path if isinstance(file, MappedFile) else file
    homes = read_json(file).get("weight_map")
    if not isinstance(homes, dict) or {type(shard) for shard in homes.values()} != {str}:
        raise BadFileError(index, "its weight_map must map tensors' names to files' names")
    for shard in set(homes.values()):
        # By name only: in Hugging Face's cache every file is a link to another folder.
        if PureWindowsPath(shard).name != shard or shard in ("", ".."):
            raise BadFileError(index, f"it points outside its folder, to '{printable(shard)}'")
    return homes


def is_one_of_several(path: Path) -> bool:
    """Whether it is a safetensors file that its name, or an index beside it, marks as a shard."""
    if not path.is_file() or path.suffix.lower() != ".safetensors":
        return False
    indexes = path.parent.glob(f"[!.]*.safetensors{INDEX_SUFFIX}")
    return bool(SHARD_ENDING.search(path.name)) or any(
        set(read_index(index).values()) > {path.name} for index in indexes
    )


def file_or_index(file: Path | None, index: Path | None) -> Path | None:
    """Saving a model as one file leaves its old index behind, so the file wins.

    The exception is an index that lists the file as one shard of several.
    """
    if file is None or index is None:
        return file or index
    return index if set(read_index(index).values()) > {file.name} else file
