"""Opens a checkpoint of any supported layout."""

from pathlib import Path

from jaxq._src.io.errors import BadFileError, PathLike, printable, read_start
from jaxq._src.io.gguf.file import MAGIC
from jaxq._src.io.gguf.source import SPLIT_NAME, open_gguf
from jaxq._src.io.hub import locate
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.source import open_hugging_face, read_config
from jaxq._src.io.own.file import OwnFile, is_own_file
from jaxq._src.io.source import Source, Tensor


def read(path_or_name: PathLike) -> dict[str, Tensor]:
    """The tensors of a checkpoint, by name. Quantized ones stay packed, and matrices are [K, N].

    Args:
        path_or_name: a GGUF file, a Hugging Face folder, a safetensors file, or on the Hugging
            Face Hub "owner/model" or "owner/model/file.gguf". A `Path` is always local.

    Raises:
        BadFileError: a file is damaged, or in a layout that jaxq does not know.
        FileNotFoundError: there is nothing of that name.
    """
    return dict(open_source(path_or_name))


def open_source(path_or_name: PathLike) -> Source:
    """As `read`, but it only checks the headers, and reads a tensor when it is looked up."""
    path = locate(path_or_name)
    if path.is_dir():
        if gguf := _only_gguf(path):
            return open_gguf(gguf)
    elif path.suffix.lower() == ".gguf" or read_start(path).startswith(MAGIC):
        return open_gguf(path)
    shards = Shards(path)
    if len(shards.files) == 1 and is_own_file(shards.files[0]):
        config = read_config(path) if path.is_dir() else {}
        return Source(path, "jaxq", config, OwnFile(shards.files[0]).entries)
    return open_hugging_face(path, shards)


def _only_gguf(folder: Path) -> Path | None:
    if any(folder.glob("*.safetensors*")):
        return None
    models: dict[str, Path] = {}
    for path in sorted(folder.glob("*.gguf")):
        split = SPLIT_NAME.fullmatch(path.name)
        models.setdefault(split[1] if split else path.name, path)
    if len(models) > 1:
        names = printable(", ".join(path.name for path in models.values()))
        raise BadFileError(folder, f"it holds several GGUF files; name one of {names}")
    return next(iter(models.values()), None)
