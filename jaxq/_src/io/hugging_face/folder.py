"""The files of a Hugging Face checkpoint: its settings, and its tensors across shards."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxq._src.io.errors import BadFileError, printable
from jaxq._src.io.mapped_file import MappedFile
from jaxq._src.io.names import INDEX_SUFFIX, read_index
from jaxq._src.io.safetensors_file import SafetensorsFile, TensorInfo


class Shards:
    """The tensors of one or more safetensors files."""

    def __init__(self, file: MappedFile) -> None:
        """`file` holds the tensors, or is an index."""
        self.path = file.path
        if self.path.name.endswith(INDEX_SUFFIX):
            self.homes = _follow_index(self.path)
            self.files = list(dict.fromkeys(self.homes.values()))
        else:
            self.files = [SafetensorsFile(file)]
            self.homes = dict.fromkeys(self.files[0].tensors, self.files[0])
        self.tensors = {name: file.tensors[name] for name, file in self.homes.items()}
        self.paths = tuple(dict.fromkeys([*(shard.path for shard in self.files), self.path]))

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


def _matches(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    return len(shape) == len(pattern) and all(
        size > 0 and wanted in (None, size) for size, wanted in zip(shape, pattern, strict=True)
    )


def _follow_index(index: Path) -> dict[str, SafetensorsFile]:
    names = read_index(index)
    homes: dict[str, SafetensorsFile] = {}
    for shard in sorted(set(names.values())):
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
