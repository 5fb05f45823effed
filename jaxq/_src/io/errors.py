"""The error for bad files, and text that is safe to show from one."""

import os

PathLike = str | os.PathLike[str]

_LONGEST_NAME = 200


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
