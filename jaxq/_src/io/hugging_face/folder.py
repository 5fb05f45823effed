"""The files of a Hugging Face checkpoint: its settings, and its tensors across shards."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxq._src.io.errors import BadFileError, printable, read_start
from jaxq._src.io.safetensors_file import SafetensorsFile, TensorInfo

_MAIN_FILE, INDEX_SUFFIX = "model.safetensors", ".index.json"
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\.)\d+\.safetensors$")
_LARGEST_JSON = 2**27


class Shards:
    """The tensors of one or more safetensors files."""

    def __init__(self, path: Path) -> None:
        """`path` is a folder, an index, or a single file."""
        self.path = _find_weights(path) if path.is_dir() else path
        if self.path.name.endswith(INDEX_SUFFIX):
            self.homes = _follow_index(self.path)
            self.files = list(dict.fromkeys(self.homes.values()))
        else:
            self.files = [SafetensorsFile(self.path)]
            self.homes = dict.fromkeys(self.files[0].tensors, self.files[0])
        self.tensors = {name: file.tensors[name] for name, file in self.homes.items()}

    def read(self, name: str) -> np.ndarray:
        return self.homes[name].read(name)

    def expect(self, name: str, dtype: Any, *shapes: tuple[int | None, ...]) -> TensorInfo:
        """Raises unless the tensor is of that kind and one of the shapes. None is any size."""
        if name not in self.tensors:
            raise ValueError(f"'{printable(name)}' is missing")
        info = self.tensors[name]
        if not jnp.issubdtype(info.dtype, dtype):
            raise ValueError(f"'{printable(name)}' is {info.dtype}, not {dtype.__name__}")
        if not any(_matches(info.shape, shape) for shape in shapes):
            options = " or ".join(str(list(shape)).replace("None", "*") for shape in shapes)
            raise ValueError(f"'{printable(name)}' has shape {list(info.shape)}, not {options}")
        return info

    def layers_with(self, part: str) -> list[str]:
        """The prefixes, such as "mlp.up.", of the tensors with this last name."""
        return [name.removesuffix(part) for name in self.tensors if name.split(".")[-1] == part]


def read_json(path: Path) -> dict[str, Any]:
    read_start(path)
    if path.stat().st_size > _LARGEST_JSON:
        raise BadFileError(path, "it is too large for a JSON file of settings")
    try:
        fields = json.loads(path.read_bytes())  # Given bytes, it heeds a byte order mark.
    except (ValueError, RecursionError) as error:
        raise BadFileError(path, f"it is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise BadFileError(path, "it does not hold a JSON object")
    return fields


def _matches(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    return len(shape) == len(pattern) and all(
        size > 0 and wanted in (None, size) for size, wanted in zip(shape, pattern, strict=True)
    )


def _find_weights(folder: Path) -> Path:
    for name in (_MAIN_FILE + INDEX_SUFFIX, _MAIN_FILE):
        if (folder / name).exists():
            return folder / name
    found = sorted(folder.glob("*.safetensors" + INDEX_SUFFIX))
    found = found or sorted(folder.glob("*.safetensors"))
    if any(_ONE_OF_SEVERAL.search(path.name) for path in found):
        raise BadFileError(folder, f"it has shards, but {_MAIN_FILE}{INDEX_SUFFIX} is missing")
    if len(found) == 1:
        return found[0]
    if found:
        names = printable(", ".join(path.name for path in found))
        raise BadFileError(folder, f"it holds several checkpoints; name one of {names}")
    if any(path.suffix in (".bin", ".pt", ".pth", ".ckpt") for path in folder.iterdir()):
        raise BadFileError(
            folder, "its weights are pickles, which jaxq never opens; convert them to safetensors"
        )
    raise BadFileError(folder, f"it has no {_MAIN_FILE}, nor any other safetensors or GGUF file")


def _follow_index(index: Path) -> dict[str, SafetensorsFile]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or {type(shard) for shard in names.values()} != {str}:
        raise BadFileError(index, "its weight_map must map tensors' names to files' names")
    homes: dict[str, SafetensorsFile] = {}
    for shard in sorted(set(names.values())):
        # By name only: in Hugging Face's cache every file is a link to another folder.
        if PureWindowsPath(shard).name != shard or shard in ("", ".."):
            raise BadFileError(index, f"it points outside its folder, to '{printable(shard)}'")
        try:
            present = index.with_name(shard).is_file()
        except (OSError, ValueError):  # No file can have such a name.
            present = False
        if not present:
            raise BadFileError(index, f"its shard '{printable(shard)}' is missing")
        file = SafetensorsFile(index.with_name(shard))
        homes |= {name: file for name in file.tensors if names.get(name, shard) == shard}
    for name, shard in names.items():
        if name not in homes:
            raise BadFileError(
                index.with_name(shard), f"it lacks '{printable(name)}', which the index puts there"
            )
    return homes
