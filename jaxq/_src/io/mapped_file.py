"""A file that is opened once. Renaming or replacing it afterwards does not change what is read."""

import mmap
import os
import stat
import weakref
from pathlib import Path
from typing import NoReturn

import numpy as np

from jaxq._src.io.errors import BadFileError, PathLike

_START_BYTES = 64
_OTHER_KINDS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the data; run `git lfs pull`",
    b"<!doctype html": "it is a web page; download the file itself",
    b"<html": "it is a web page; download the file itself",
    b"pk\x03\x04\x00": "it is a zip archive, such as a PyTorch pickle, which jaxq never unpickles",
    b"pk\x03\x04\x14": "it is a zip archive, such as a PyTorch pickle, which jaxq never unpickles",
    b"\x80\x02\x8a\x0a": "it is a PyTorch pickle, which jaxq never unpickles",
}


class MappedFile:
    """Refuses what is no file, is empty, or stands in for the weights. It needs no closing."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._handle = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would block.
        weakref.finalize(self, os.close, self._handle)
        status = os.fstat(self._handle)
        if not stat.S_ISREG(mode := status.st_mode):
            self.fail("it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file")
        self.size, self._written = status.st_size, status.st_mtime_ns
        self.start = self.read(0, _START_BYTES)
        if not self.start:
            self.fail("the file is empty")
        for prefix, cause in _OTHER_KINDS.items():
            if self.start.lstrip().lower().startswith(prefix):
                self.fail(cause)
        self._map = mmap.mmap(self._handle, self.size, access=mmap.ACCESS_READ)

    def read(self, offset: int, size: int) -> bytes:
        """A copy of a few bytes, or of fewer where the file ends."""
        return os.pread(self._handle, size, offset)

    def view(self, offset: int, size: int) -> np.ndarray:
        """Read-only bytes, which are fetched as they are touched. Dropping them frees them."""
        status = os.fstat(self._handle)
        if status.st_size < self.size:  # Touching a lost page would kill the process.
            self.fail("the file was truncated after it was opened")
        if status.st_mtime_ns != self._written:
            self.fail("the file was written to after it was opened; open it again")
        if size == 0:
            return np.zeros(0, np.uint8)
        data, lead = np.frombuffer(self._map, np.uint8, size, offset), offset % mmap.PAGESIZE
        weakref.finalize(data, self._map.madvise, mmap.MADV_DONTNEED, offset - lead, size + lead)
        return data

    def fail(self, cause: str) -> NoReturn:
        raise BadFileError(self.path, cause)


def forget_pages(view: np.ndarray) -> None:
    """If `view` is part of a file, the pages that were read leave this process's memory."""
    owner: object = view
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap):
        owner.madvise(mmap.MADV_DONTNEED)
