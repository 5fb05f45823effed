"""The files of a Hugging Face checkpoint: its tensors, across shards."""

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
            self.homes = _follow_index(file)
            self.files = list(dict.fromkeys(self.homes.values()))
        else:
            self.files = [SafetensorsFile(file)]
            self.homes = dict.fromkeys(self.files[0].tensors, self.files[0])
        self.tensors = {name: file.tensors[name] for name, file in self.homes.items()}
        self.paths = tuple(dict.fromkeys([*(shard.path for shard in self.files), self.path]))

    def read(self, name: str) -> np.ndarray:
        return self.homes[name].read(name)

    def read_bytes(self, name: str) -> np.ndarray:
        return self.read(name).reshape(-1).view(np.uint8)

    def expect(self, name: str, dtype: Any, *shapes: tuple[int | None, ...]) -> TensorInfo:
        """Raises unless the tensor has such a dtype and one of the shapes. None is any size."""
        if name not in self.tensors:
            raise ValueError(f"'{printable(name)}' is missing")
        info = self.tensors[name]
        kinds = dtype if isinstance(dtype, tuple) else (dtype,)
        if not any(jnp.issubdtype(info.dtype, kind) for kind in kinds):
            options = " or ".join(kind.__name__ for kind in kinds)
            raise ValueError(f"'{printable(name)}' is {info.dtype}, not {options}")
        if not any(_matches(info.shape, shape) for shape in shapes):
            options = " or ".join(
                str(list(shape)).replace("None", "*") for shape in dict.fromkeys(shapes)
            )
            raise ValueError(f"'{printable(name)}' has shape {list(info.shape)}, not {options}")
        return info

    def weights_with(self, *parts: str) -> list[str]:
        """The name of the weights, such as "mlp.up.weight", of each layer with one of the parts."""
        ends = (name.rpartition(".") for name in self.tensors)
        return list(
            dict.fromkeys(f"{layer}{dot}weight" for layer, dot, end in ends if end in parts)
        )

    def weights_of(self, *dtypes: Any) -> list[str]:
        """The tensors named "weight" that have one of these types, and two axes or more."""
        named = ((name, self.tensors[name]) for name in self.weights_with("weight"))
        return [name for name, info in named if info.dtype in dtypes and len(info.shape) > 1]


def _matches(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    return len(shape) == len(pattern) and all(
        size > 0 and wanted in (None, size) for size, wanted in zip(shape, pattern, strict=True)
    )


def _follow_index(listing: MappedFile) -> dict[str, SafetensorsFile]:
    index, names = listing.path, read_index(listing)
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
