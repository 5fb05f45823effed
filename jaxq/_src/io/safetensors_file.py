"""Reads a safetensors file one tensor at a time, from a memory map.

The safetensors library would open the file again by its path, which may name another file by then.
Nor can it give float8 or mapped arrays to NumPy.
"""

import dataclasses
import math
import sys
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxq._src.io.errors import BadFileError, PathLike, printable
from jaxq._src.io.json_file import parse_object
from jaxq._src.io.mapped_file import MappedFile

LENGTH_BYTES = 8  # The header's length comes first.
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_MOST_AXES = 32

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
}


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int  # From the start of the file.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class SafetensorsFile:
    """A checked file. Opening it reads only the header, and it needs no closing."""

    def __init__(self, file: MappedFile | PathLike) -> None:
        self._file = file if isinstance(file, MappedFile) else MappedFile(file)
        self.path = self._file.path
        length = self._header_length()
        try:
            header = parse_object(self._file.read(LENGTH_BYTES, length))
        except ValueError as error:
            raise self._corrupt(str(error)) from None
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        if not isinstance(self.metadata, dict) or set(map(type, self.metadata.values())) - {str}:
            raise self._corrupt("its metadata must map text to text")
        tensors = {
            name: self._describe(name, header[name], LENGTH_BYTES + length) for name in header
        }
        self.tensors = dict(sorted(tensors.items(), key=lambda t: (t[1].offset, t[1].nbytes)))
        self._check_tiling(LENGTH_BYTES + length)

    def read(self, name: str) -> np.ndarray:
        """A read-only view of the file, which may be unaligned. Dropping it frees its memory."""
        if name not in self.tensors:
            self._file.fail(f"it has no tensor '{printable(name)}'")
        info = self.tensors[name]
        return self._file.view(info.offset, info.nbytes).view(info.dtype).reshape(info.shape)

    def _header_length(self) -> int:
        size, start = self._file.size, self._file.start
        length = int.from_bytes(start[:LENGTH_BYTES], "little")
        if start.startswith(b"GGUF"):
            cause = "it is a GGUF file, not safetensors; open it with jaxq.io.read"
        elif size <= LENGTH_BYTES:
            cause = f"the file is truncated: it has only {size} bytes"
        elif not start[LENGTH_BYTES:].lstrip().startswith(b"{"):
            cause = "it is not a safetensors file"
        elif LENGTH_BYTES + length > size:
            cause = (
                f"the file is truncated or corrupt: its header claims {length} bytes, but the "
                f"whole file has {size}"
            )
        elif length > _LONGEST_HEADER:
            cause = f"its header claims {length} bytes; safetensors allows {_LONGEST_HEADER}"
        else:
            return length
        raise BadFileError(self.path, cause)

    def _describe(self, name: str, entry: Any, data_start: int) -> TensorInfo:
        tensor = f"tensor '{printable(name)}'"
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if all(
                type(size) is int and size >= 0 for size in (*shape, begin, end)
            ):
                if dtype not in DTYPES:
                    self._file.fail(f"{tensor} has the unsupported dtype {printable(dtype)}")
                # The file's size does not bound the other axes of an empty tensor.
                if len(shape) > _MOST_AXES or math.prod(filter(None, shape)) > sys.maxsize // 8:
                    self._file.fail(f"{tensor} has the impossible shape {printable(shape)}")
                info = TensorInfo(DTYPES[dtype], tuple(shape), data_start + begin)
                if info.nbytes == end - begin:
                    return info
        raise self._corrupt(f"{tensor} needs a dtype, a shape, and data_offsets that fit them")

    def _check_tiling(self, end: int) -> None:
        """The tensors must fill the rest of the file, which bounds every allocation."""
        for name, info in self.tensors.items():
            if info.offset != end:
                raise self._corrupt(
                    f"tensor '{printable(name)}' overlaps another, or follows a gap"
                )
            end += info.nbytes
        if end != (size := self._file.size):
            state = "truncated or corrupt" if end > size else "corrupt"
            self._file.fail(
                f"the file is {state}: its header describes {end} bytes, but it has {size}"
            )

    def _corrupt(self, cause: str) -> BadFileError:
        return BadFileError(self.path, f"the safetensors header is corrupt: {cause}")
