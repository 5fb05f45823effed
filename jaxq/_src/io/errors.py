"""The error for bad files, and the checks that every kind of file gets first."""

import os
import stat
from pathlib import Path

PathLike = str | os.PathLike[str]

_LONGEST_NAME = 200
_OTHER_KINDS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the data; run `git lfs pull`",
    b"<!doctype html": "it is a web page; download the file itself",
    b"<html": "it is a web page; download the file itself",
    b"pk\x03\x04\x00": "it is a zip archive, such as a PyTorch pickle, which jaxq never unpickles",
    b"pk\x03\x04\x14": "it is a zip archive, such as a PyTorch pickle, which jaxq never unpickles",
    b"\x80\x02\x8a\x0a": "it is a PyTorch pickle, which jaxq never unpickles",
}


class BadFileError(ValueError):
    """A file is damaged, or is not of a kind that jaxq reads. The message names it and says why."""

    def __init__(self, path: PathLike, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{printable(self.path, 1000)}: {printable(self.cause, 1000)}"


def printable(name: object, limit: int = _LONGEST_NAME) -> str:
    """`name` on one line of bounded length, with what could steer a terminal escaped."""
    text = str(name)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
    return shown if len(text) <= limit else f"{shown}..."


def read_start(path: PathLike) -> bytes:
    """The first 64 bytes. Raises if `path` is no file, is empty, or stands in for the weights."""
    path = Path(path)
    if not stat.S_ISREG(path.stat().st_mode):
        raise BadFileError(path, "it is a folder" if path.is_dir() else "it is not a regular file")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise BadFileError(path, "the file is empty")
    for prefix, cause in _OTHER_KINDS.items():
        if start.lstrip().lower().startswith(prefix):
            raise BadFileError(path, cause)
    return start
