"""Where the result goes: never over the source, and whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxq._src.io.names import INDEX_SUFFIX, is_gguf_name
from jaxq._src.io.own.file import NAME_IN_FOLDER
from jaxq._src.io.source import Source


class Destination:
    def __init__(self, given: Path) -> None:
        if is_gguf_name(given.name):
            raise ValueError(f"{given}: jaxq does not write GGUF; name a .safetensors file")
        given = given.expanduser()
        self.is_folder = given.suffix.lower() != ".safetensors"
        # Resolved first, since "new/../model" leads nowhere until "new" has been made.
        self.folder = Path(os.path.realpath(given if self.is_folder else given.parent))
        self.weights = self.folder / (NAME_IN_FOLDER if self.is_folder else given.name)
        if (index := self.folder / (self.weights.name + INDEX_SUFFIX)).exists():
            raise ValueError(f"{index} would hide the result; choose another DST")
        # Calibration's. It is beside the destination, which an interrupted run leaves as it was.
        whole = self.folder if self.is_folder else self.weights
        self.progress = whole.parent / f".{whole.name}.jaxq-calibration"
        self._staged: dict[str, None] = {}  # In order, and each once.

    def refuse_to_harm(self, source: Source, location: Path, others: Mapping[str, Path]) -> None:
        """`location` is SRC on disk, and `others` are its files that the folder will get."""
        holds_weights = location.is_dir() or location.name.endswith(INDEX_SUFFIX)
        if (holds_weights and _same(self.folder, source.files[0].parent)) or any(
            _same(self.weights, file) for file in source.files
        ):
            raise ValueError(
                f"{self.weights} would replace or join the source's weights; choose another DST"
            )
        needed = {place for file in (*source.files, *others.values()) for place in _links(file)}
        for target in (self.folder / name for name in others):
            if os.path.lexists(target) and _place(target) in needed:
                raise ValueError(f"{target} would replace a source's file; choose another DST")

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """The files of `writing` wait in a hidden folder, and take their places on success."""
        new_folders = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _blaming(self.folder):
                staging = tempfile.TemporaryDirectory(".partial", ".jaxq-", self.folder)
            with staging:
                self._staging = Path(staging.name)
                yield
                for name in self._staged:
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                for name in self._staged:
                    with _blaming(self.folder / name):
                        (self._staging / name).replace(self.folder / name)
        except BaseException:
            for path in new_folders:
                with contextlib.suppress(OSError):
                    path.rmdir()
            raise

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """The path to write to, for the folder's file of that name. The last write wins."""
        staged, target = self._staging / name, self.folder / name
        if target.exists() and not target.is_file():
            raise ValueError(f"{target} exists, and is not a regular file")
        with _blaming(target):
            staged.parent.mkdir(parents=True, exist_ok=True)
            yield staged
            if target.exists() and not target.is_symlink():
                shutil.copymode(target, staged)
        self._staged[name] = None


@contextlib.contextmanager
def _blaming(target: Path) -> Iterator[None]:
    """The error of a full disk names no path, and others name a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(target)) from error


def _same(path: Path, other: Path) -> bool:
    return path.exists() and path.samefile(other)


def _links(path: Path) -> Iterator[tuple[int, ...]]:
    """The places of `path` and of each link's target in turn. Replacing any would change it."""
    yield _place(path)
    if path.is_symlink():
        yield from _links(path.parent / path.readlink())


def _place(path: Path) -> tuple[int, ...]:
    """Equal for all spellings of a folder's entry, but not for a hard link in another folder."""
    entry = path.lstat()
    return entry.st_dev, entry.st_ino, path.parent.stat().st_ino
