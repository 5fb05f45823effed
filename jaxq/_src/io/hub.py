"""Tells a local path from a name on the Hugging Face Hub, and downloads the latter."""

import errno
import glob
import os
import re
from pathlib import Path

from jaxq._src.io.errors import PathLike, printable
from jaxq._src.io.gguf.source import SPLIT_NAME

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/((?:\w[\w.+-]*/)*\w[\w.+-]*\.gguf))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")
_FOLDER_PATTERNS = ["*config.json", "model*.safetensors*", "gptq_model*.safetensors*"]


def locate(path_or_name: PathLike, also: tuple[str, ...] = ()) -> Path:
    """A path that exists. Of a folder on the Hub, it fetches the weights, settings and `also`."""
    path = Path(path_or_name)
    if path.exists():
        return path
    match = _HUB_NAME.fullmatch(path_or_name) if isinstance(path_or_name, str) else None
    if not match or match[1].endswith(_FILE_SUFFIXES):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    repository, file = match.groups()
    if file is None:
        return _download(match[0], repository, [*_FOLDER_PATTERNS, *also])
    split = SPLIT_NAME.fullmatch(file)
    pattern = f"{glob.escape(split[1])}-?????-of-{split[3]}.gguf" if split else glob.escape(file)
    return _download(match[0], repository, [pattern], file)


def _download(name: str, repository: str, patterns: list[str], file: str = "") -> Path:
    missing = f"'{name}' is not a file or folder here"
    try:
        import huggingface_hub
    except ImportError:
        raise FileNotFoundError(
            f"{missing}; to look for it on Hugging Face, pip install 'jaxq[io]'"
        ) from None
    try:
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:  # Its HTTP client's errors share no other base.
        raise FileNotFoundError(
            f"{missing}, and Hugging Face did not serve it: {printable(error)}"
        ) from error
    if not any(folder.glob(file or "*.safetensors")):
        hint = "" if file else f"; name a GGUF file as '{repository}/FILE.gguf'"
        raise FileNotFoundError(f"{missing}, and {repository} has no {file or 'safetensors'}{hint}")
    return folder / file
