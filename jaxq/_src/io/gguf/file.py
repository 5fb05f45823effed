"""GGUF's header. The gguf package's reader trusts the sizes in it, and refuses newer types."""

import dataclasses
import struct
from typing import Any, NoReturn, TypeGuard

import numpy as np

from jaxq._src.io.errors import printable
from jaxq._src.io.mapped_file import MappedFile

MAGIC = b"GGUF"

_VERSIONS = (2, 3)
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_AXES = 8  # ggml computes with 4, but converters also store 3D convolutions, with 5.
_MOST_NESTING = 4
# Far above any model's, and low enough that a corrupt count cannot fill the memory.
_MOST_NAMES, _MOST_ITEMS, _LONGEST_STRING = 2**17, 2**22, 2**27


@dataclasses.dataclass(frozen=True)
class Record:
    name: str
    shape: tuple[int, ...]  # Slowest axis first: [..., N, K].
    type_id: int
    offset: int  # From the start of the data.


class GgufFile:
    """The metadata and the tensors' records of one file, and a memory map of its data."""

    def __init__(self, file: MappedFile) -> None:
        self.path, self._file = file.path, file
        if not file.start.startswith(MAGIC):
            self.fail("it is not a GGUF file")
        self._bytes = file.view(0, file.size).data
        self._position = len(MAGIC)
        self._check_version()
        tensors, keys = (
            self._count("tensors", 24, _MOST_NAMES),
            self._count("keys", 13, _MOST_NAMES),
        )
        self.metadata: dict[str, Any] = {}
        for _ in range(keys):
            if (key := self._string()) in self.metadata:
                self.fail(f"the key '{printable(key)}' occurs twice")
            self.metadata[key] = self._value(self._number("I"))
        self.records = [self._record() for _ in range(tensors)]

        self.alignment = self.metadata.get("general.alignment", 32)
        if not is_power_of_two(self.alignment):
            self.fail(f"general.alignment must be a power of two, got {printable(self.alignment)}")
        self._data_start = self._position + -self._position % self.alignment
        self.data_bytes = max(len(self._bytes) - self._data_start, 0)

    def read(self, offset: int, size: int) -> np.ndarray:
        """A read-only view of the data's bytes."""
        return self._file.view(self._data_start + offset, size)

    def fail(self, cause: str) -> NoReturn:
        self._file.fail(cause)

    def _check_version(self) -> None:
        version = self._number("I")
        if version in [known << 24 for known in _VERSIONS]:
            self.fail("it is a big-endian GGUF file, and only little-endian ones are supported")
        if version not in _VERSIONS:
            age = "newer" if version > max(_VERSIONS) else "older"
            self.fail(f"GGUF version {version} is {age} than the versions jaxq reads, 2 and 3")

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > len(self._bytes):
            self.fail(
                f"the file is truncated: it ends inside its header, at byte {len(self._bytes)}"
            )
        return bytes(self._bytes[start : self._position])

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize(code)))[0]

    def _count(self, things: str, least_bytes: int, most: int = _MOST_ITEMS) -> int:
        count: int = self._number("Q")
        if count * least_bytes > len(self._bytes) - self._position:
            self.fail(
                f"the file is truncated or corrupt: its header claims {count} {things}, which "
                f"exceeds the file's {len(self._bytes)} bytes"
            )
        if count > most:
            self.fail(f"the file is corrupt: its header claims {count} {things}")
        return count

    def _string(self) -> str:
        size = self._count("bytes of text", 1, _LONGEST_STRING)
        return self._take(size).decode(errors="replace")

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            self.fail(f"the header is corrupt: a value has the unknown type {kind}")
        if depth == _MOST_NESTING:
            self.fail("the header is corrupt: its arrays are nested too deeply")
        kind = self._number("I")
        if kind not in _NUMBERS:
            return [self._value(kind, depth + 1) for _ in range(self._count("array items", 8))]
        dtype = np.dtype("<" + _NUMBERS[kind])
        count = self._count("array items", dtype.itemsize, _LONGEST_STRING // dtype.itemsize)
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _record(self) -> Record:
        name, axes = self._string(), self._number("I")
        if axes > _MOST_AXES:
            self.fail(
                f"tensor '{printable(name)}' has {axes} axes, but jaxq reads up to {_MOST_AXES}"
            )
        shape = tuple(self._number("Q") for _ in range(axes))[::-1]
        return Record(name, shape, self._number("I"), self._number("Q"))


def is_power_of_two(value: object) -> TypeGuard[int]:
    return type(value) is int and value > 0 and value.bit_count() == 1
