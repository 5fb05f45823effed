"""Opens a checkpoint of any supported layout."""

from pathlib import Path

from jaxq._src.io.errors import BadFileError, PathLike, printable
from jaxq._src.io.gguf.file import MAGIC
from jaxq._src.io.gguf.source import open_gguf
from jaxq._src.io.hub import locate
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.settings import read_config
from jaxq._src.io.hugging_face.source import open_hugging_face
from jaxq._src.io.mapped_file import MappedFile
from jaxq._src.io.names import (
    INDEX_SUFFIX,
    SHARD_ENDING,
    USUAL_WEIGHTS,
    file_or_index,
    gguf_parts,
    is_gguf_name,
)
from jaxq._src.io.own.file import OwnFile, is_own_file
from jaxq._src.io.progress import Report, reporting
from jaxq._src.io.source import Source, Tensor


def read(
    path_or_name: PathLike,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    progress: bool | Report | None = None,
) -> dict[str, Tensor]:
    """The tensors of a checkpoint, by name. Quantized ones stay packed, and matrices are [K, N].

    Args:
        path_or_name: a GGUF file, a Hugging Face folder, a safetensors file, or a name on the
            Hugging Face Hub, as `download` takes it. A `Path` is always local.
        revision: the branch, tag or commit of a name on the Hub.
        token: for a gated or private model on the Hub.
        progress: whether to show on stderr how much has been read; by default, if that is a
            terminal. Or a function, which gets the bytes read and their total after each tensor.

    Raises:
        BadFileError: a file is damaged, or in a layout that jaxq does not know.
        FileNotFoundError: there is nothing of that name.
    """
    source = open_source(path_or_name, revision=revision, token=token)
    tensors, done, total = {}, 0, sum(entry.nbytes for entry in source.entries.values())
    with reporting(progress) as report:
        for name, entry in source.entries.items():
            tensors[name] = source[name]
            done += entry.nbytes
            report(done, total)
    return tensors


def open_source(
    path_or_name: PathLike, *, revision: str | None = None, token: str | bool | None = None
) -> Source:
    """As `read`, but it only checks the headers, and reads a tensor when it is looked up."""
    path = locate(path_or_name, revision, token)
    file = MappedFile(_find_weights(path) if path.is_dir() else path)
    if is_gguf_name(file.path.name) or file.start.startswith(MAGIC):
        return open_gguf(file)
    shards = Shards(file)
    if len(shards.files) == 1 and is_own_file(shards.files[0]):
        config = read_config(path) if path.is_dir() else {}
        own = OwnFile(shards.files[0])
        return Source(path, "jaxq", config, own.entries, shards.paths, own.tree)
    return open_hugging_face(path, shards)


def _find_weights(folder: Path) -> Path:
    """The folder's one checkpoint: a file, an index, or a part of a split GGUF."""
    # Hidden files are not models: macOS leaves a "._name" beside each file that it copies.
    files = {path.name: path for path in sorted(folder.iterdir()) if not path.name.startswith(".")}

    def saved_as(name: str) -> Path | None:
        return file_or_index(files.get(name), files.get(name + INDEX_SUFFIX))

    def only(names: list[str], kinds: str) -> str:
        if len(names) > 1:
            listed = printable(", ".join(names))
            raise BadFileError(folder, f"it holds several {kinds}; name one of {listed}")
        return names[0]

    indexed = [n.removesuffix(INDEX_SUFFIX) for n in files if n.endswith(INDEX_SUFFIX)]
    indexed = [name for name in indexed if name.endswith(".safetensors")]
    singles = [name for name in files if name.lower().endswith(".safetensors")]
    if usual := next(filter(None, map(saved_as, USUAL_WEIGHTS)), None):
        return usual
    if not indexed and (shard := next(filter(SHARD_ENDING.search, singles), None)):
        index = SHARD_ENDING.sub(".safetensors", shard) + INDEX_SUFFIX
        raise BadFileError(folder, f"it has shards, but {printable(index)} is missing")
    if (indexed or singles) and (weights := saved_as(only(indexed or singles, "checkpoints"))):
        return weights
    # One name for each model, which is that of its first part if that is here.
    if models := {gguf_parts(name)[0]: name for name in reversed(files) if is_gguf_name(name)}:
        return files[only(sorted(models.values()), "GGUF files")]
    if any(path.suffix in (".bin", ".pt", ".pth", ".ckpt") for path in files.values()):
        raise BadFileError(
            folder, "its weights are pickles, which jaxq never opens; convert them to safetensors"
        )
    raise BadFileError(
        folder, f"it has no {USUAL_WEIGHTS[0]}, nor any other safetensors or GGUF file"
    )
