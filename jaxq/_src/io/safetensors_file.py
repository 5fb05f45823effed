"""Reads a safetensors file one tensor at a time, from a memory map.

The safetensors library checks the header. It cannot give float8 or mapped arrays to NumPy.
"""

import dataclasses
import json
import math
import mmap
import sys
import weakref
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxq._src.io.errors import BadFileError, PathLike, printable, read_start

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

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        start = read_start(path)
        with self.path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        offset = self._find_data(start)
        try:
            with safetensors.safe_open(self.path, "numpy") as opened:
                self.metadata: dict[str, str] = opened.metadata() or {}
                self.tensors: dict[str, TensorInfo] = {}
                for name in opened.offset_keys():  # The library has made sure there are no gaps.
                    self.tensors[name] = self._describe(name, opened.get_slice(name), offset)
                    offset += self.tensors[name].nbytes
        except safetensors.SafetensorError as error:
            cause = self._wrong_size(offset) or f"the safetensors header is corrupt ({error})"
            raise BadFileError(path, cause) from None

    def read(self, name: str) -> np.ndarray:
        """A read-only view of the file, which may be unaligned. Dropping it frees its memory."""
        if name not in self.tensors:
            raise BadFileError(self.path, f"it has no tensor '{printable(name)}'")
        info = self.tensors[name]
        if self._map.size() < len(self._map):  # Touching a lost page would kill the process.
            raise BadFileError(self.path, "the file was truncated after it was opened")
        data = np.frombuffer(self._map, np.uint8, info.nbytes, info.offset)
        if info.nbytes and hasattr(mmap, "MADV_DONTNEED"):
            lead = info.offset % mmap.PAGESIZE
            pages = info.offset - lead, info.nbytes + lead
            weakref.finalize(data, self._map.madvise, mmap.MADV_DONTNEED, *pages)
        return data.view(info.dtype).reshape(info.shape)

    def _find_data(self, start: bytes) -> int:
        size, length = len(self._map), int.from_bytes(start[:LENGTH_BYTES], "little")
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
            return LENGTH_BYTES + length
        raise BadFileError(self.path, cause)

    def _describe(self, name: str, entry: Any, offset: int) -> TensorInfo:
        dtype, shape = entry.get_dtype(), tuple(entry.get_shape())
        if dtype not in DTYPES:
            raise BadFileError(
                self.path, f"tensor '{printable(name)}' has the unsupported dtype {dtype}"
            )
        # The file's size does not bound the other axes of an empty tensor.
        if len(shape) > _MOST_AXES or math.prod(filter(None, shape)) > sys.maxsize // 8:
            raise BadFileError(
                self.path, f"tensor '{printable(name)}' has the impossible shape {printable(shape)}"
            )
        return TensorInfo(DTYPES[dtype], shape, offset)

    def _wrong_size(self, data_offset: int) -> str | None:
        """The cause in words, if the header can be read and asks for a file of another size."""
        try:
            header = json.loads(self._map[LENGTH_BYTES:data_offset])
            header.pop("__metadata__", None)
            needed = data_offset + max(int(entry["data_offsets"][1]) for entry in header.values())
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            return None
        if needed == len(self._map):
            return None
        state = "truncated or corrupt" if needed > len(self._map) else "corrupt"
        return (
            f"the file is {state}: its header describes {needed} bytes, but it has {len(self._map)}"
        )
