"""Writes a safetensors file atomically, one tensor at a time.

The safetensors library needs every tensor in memory at once.
"""

import contextlib
import errno
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from jaxq._src.io.errors import PathLike
from jaxq._src.io.safetensors_file import DTYPES, LENGTH_BYTES, TensorInfo

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_COPY_BYTES = 2**22


class SafetensorsWriter:
    """The header comes first but is known last, so tensors wait in a scratch file."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self.metadata: dict[str, str] = {}
        self.tensors: dict[str, TensorInfo] = {}
        self._scratch = scratch

    def add(self, name: str, array: np.ndarray) -> None:
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        if dtype not in _DTYPE_NAMES:
            raise TypeError(f"{name!r} has the dtype {dtype}, which safetensors cannot hold")
        self.tensors[name] = TensorInfo(dtype, array.shape, self._scratch.tell())
        self._scratch.write(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data)

    def write_to(self, file: IO[bytes]) -> None:
        # The format allows no gaps. With the widest types first, every tensor is still aligned.
        order = sorted(self.tensors.items(), key=lambda item: -item[1].dtype.itemsize)
        header: dict[str, object] = {"__metadata__": self.metadata}
        end = 0
        for name, info in order:
            begin, end = end, end + info.nbytes
            dtype = _DTYPE_NAMES[info.dtype]
            header[name] = {"dtype": dtype, "shape": info.shape, "data_offsets": [begin, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % LENGTH_BYTES)
        file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        for _, info in order:
            self._scratch.seek(info.offset)
            for done in range(0, info.nbytes, _COPY_BYTES):
                file.write(self._scratch.read(min(_COPY_BYTES, info.nbytes - done)))


@contextlib.contextmanager
def write_safetensors(path: PathLike) -> Iterator[SafetensorsWriter]:
    """`path` is replaced when the block ends, and is untouched if anything fails before that."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    if path.exists() and not path.is_file():
        raise FileExistsError(errno.EEXIST, "It exists, and is not a regular file", str(path))
    partial = path.with_name(f".jaxq-{secrets.token_hex(8)}.partial")
    with tempfile.TemporaryFile(dir=path.parent) as scratch:
        writer = SafetensorsWriter(scratch)
        yield writer
        try:
            with partial.open("xb") as file:
                writer.write_to(file)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
