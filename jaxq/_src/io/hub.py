"""Tells a local path from a name on the Hugging Face Hub, and downloads the latter.

Files are asked for by name, because a mirror may serve a model's files but not its listing.
"""

import errno
import os
import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxq._src.io.errors import PathLike, printable
from jaxq._src.io.json_file import read_json
from jaxq._src.io.names import (
    INDEX_SUFFIX,
    SETTINGS_FILES,
    USUAL_WEIGHTS,
    file_or_index,
    gguf_parts,
    is_gguf_name,
    read_index,
)
from jaxq._src.runtime.extras import require

# What a model needs besides its weights and settings.
_COMPANIONS = (
    "added_tokens.json",
    "bpe.codes",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "normalizer.json",
    "params.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "source.spm",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "target.spm",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
)
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.+-]*)*)", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")
_DOWNLOADS_AT_ONCE = 8


def download(
    path_or_name: PathLike, *, revision: str | None = None, token: str | bool | None = None
) -> Path:
    """Fetches a model's weights, settings and tokenizer, and returns their folder or file.

    Args:
        path_or_name: "owner/model" on the Hugging Face Hub, perhaps followed by a folder or by a
            GGUF or safetensors file in it. A path that exists is returned as it is.
        revision: a branch, tag or commit. By default the main branch.
        token: for a gated or private model. By default the one that `hf auth login` saved.

    Raises:
        FileNotFoundError: there is nothing of that name, here or on the Hub.
    """
    return locate(path_or_name, revision, token, also=_COMPANIONS)


def locate(
    path_or_name: PathLike, revision: str | None, token: str | bool | None, also: Sequence[str] = ()
) -> Path:
    """A path that exists. Beside safetensors it fetches their settings, and those of `also`."""
    path = Path(path_or_name)
    if path.exists():
        if revision is not None:
            raise ValueError(f"revision is for names on the Hub, but {path} is a local path")
        return path
    match = _HUB_NAME.fullmatch(path_or_name) if isinstance(path_or_name, str) else None
    if not match or match[1].lower().endswith(_FILE_SUFFIXES):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    inside = match[2].lstrip("/")
    is_file = inside.lower().endswith(_FILE_SUFFIXES)
    folder, name = posixpath.split(inside) if is_file else (inside, "")
    try:
        return _fetch_checkpoint(_Folder(match[1], folder, revision, token), name, also)
    except _NotServedError as error:
        message = f"'{match[0]}' is not a file or folder here, and {error}"
        raise FileNotFoundError(message) from error.__cause__


class _NotServedError(Exception):
    pass


class _Folder:
    """A folder of a repository on the Hub."""

    def __init__(
        self, repository: str, folder: str, revision: str | None, token: str | bool | None
    ) -> None:
        try:
            self._hub = require("huggingface_hub", "looking on Hugging Face")
        except ModuleNotFoundError as error:
            raise _NotServedError(error) from None
        self.name = posixpath.join(repository, folder).rstrip("/")
        self._repository, self._folder = repository, folder
        self._options = {"revision": revision, "token": token}
        self._copy: Path | None = None
        self._last_absence: Exception | None = None
        self._outage = self._find_outage()
        if self._outage is not None:
            self._options["local_files_only"] = True

    def find(self, *names: str) -> list[Path | None]:
        """Fetches those of the files that exist."""
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            paths = list(pool.map(self._fetch, names))
        for path in filter(None, paths):
            self._copy = self._copy or path.parent
            if path.parent != self._copy:  # The cache has a folder for each commit.
                raise _NotServedError(f"{self.name} changed during the download; try again")
        return paths

    def get(self, *names: str) -> Path:
        """Fetches all of the files, and returns the first."""
        paths = dict(zip(names, self.find(*names), strict=True))
        if absent := [name for name, path in paths.items() if path is None]:
            raise self.lacks(printable(absent[0]))
        return next(filter(None, paths.values()))

    def lacks(self, what: str, hint: str = "") -> _NotServedError:
        if self._outage is not None:
            return _NotServedError(
                f"Hugging Face cannot be reached ({printable(self._outage, 400)}), nor has {what} "
                "been downloaded from it before"
            )
        # If nothing at all came, the cause may be the connection or the revision.
        cause = "" if self._copy else f" ({printable(self._last_absence, 400)})"
        return _NotServedError(f"Hugging Face served no {what} from {self.name}{hint}{cause}")

    def _find_outage(self) -> Exception | None:
        """Asks once. Without a network, the client would retry each absent file for 20 seconds."""
        hub, errors = self._hub, require("huggingface_hub.errors", "looking on Hugging Face")
        try:
            url = hub.hf_hub_url(
                self._repository, "config.json", revision=self._options["revision"]
            )
            hub.get_hf_file_metadata(url, token=self._options["token"])
        except (errors.HfHubHTTPError, errors.EntryNotFoundError, ValueError):
            return None  # It answered, or the name is invalid. Fetching says which.
        except Exception as error:  # Its HTTP client's errors share no other base.
            return error
        return None

    def _fetch(self, name: str) -> Path | None:
        file = posixpath.join(self._folder, name)
        try:
            return Path(self._hub.hf_hub_download(self._repository, file, **self._options))
        except self._hub.errors.EntryNotFoundError as error:
            self._last_absence = error
            return None
        except Exception as error:  # Its HTTP client's errors share no other base.
            cause = printable(" ".join(str(error).split()), 600)
            raise _NotServedError(f"Hugging Face did not serve it: {cause}") from error


def _fetch_checkpoint(folder: _Folder, name: str, also: Sequence[str]) -> Path:
    if is_gguf_name(name):
        return folder.get(*gguf_parts(name)).with_name(name)
    folder.find("config.json", *SETTINGS_FILES)
    weights = folder.get(name) if name else _find_weights(folder)
    if weights.name.endswith(INDEX_SUFFIX):
        folder.get(*sorted(set(read_index(weights).values())))
    folder.find(*also)
    return weights if name else weights.parent


def _find_weights(folder: _Folder) -> Path:
    names = list(USUAL_WEIGHTS)
    if settings := folder.find("quantize_config.json")[0]:  # AutoGPTQ names its file after them.
        fields = read_json(settings)
        usual = f"gptq_model-{fields.get('bits')}bit-{fields.get('group_size')}g"
        stems = (str(fields.get("model_file_base_name") or usual), usual)
        names += [f"{stem}.safetensors" for stem in stems if re.fullmatch(r"[\w.-]+", stem)]
    for name in names:
        if weights := file_or_index(*folder.find(name, name + INDEX_SUFFIX)):
            return weights
    hint = f"; name its file as '{folder.name}/FILE.gguf' or '{folder.name}/FILE.safetensors'"
    if pipeline := folder.find("model_index.json")[0]:
        parts = [part for part, kind in read_json(pipeline).items() if isinstance(kind, list)]
        hint = f"; name one of its parts, as '{folder.name}/PART': {printable(', '.join(parts))}"
    raise folder.lacks(USUAL_WEIGHTS[0], hint)
