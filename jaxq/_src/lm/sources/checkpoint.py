"""An open model: its settings are checked, and its weights are not yet read."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxq._src.io.errors import BadFileError, PathLike
from jaxq._src.io.hub import download
from jaxq._src.io.json_file import read_json
from jaxq._src.io.reading import open_source
from jaxq._src.io.source import Source
from jaxq._src.lm.model.config import Config, parse_config
from jaxq._src.lm.sources import gguf_config
from jaxq._src.lm.sources.tensors import Found, find_tensors
from jaxq._src.lm.text.tokenizer import Tokenizer

CONFIG_FILE = "config.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    source: Source
    fields: dict[str, Any]  # config.json's, or a GGUF file's in those terms.
    config: Config
    tokenizer: Tokenizer
    tensors: Found

    @property
    def is_quantized(self) -> bool:
        return any(part.entry.format for _, parts in self.tensors for part in parts)

    @property
    def activations(self) -> Mapping[str, str]:
        """By weight, those that the model had when `save` wrote it."""
        settings = self.fields.get("quantization_config")
        is_own = self.source.layout == "jaxq" and isinstance(settings, dict)
        found = settings.get("activations", {}) if is_own and settings else {}
        if not isinstance(found, dict):
            raise BadFileError(self.source.path, "its activations must be a JSON object")
        return found


def open_checkpoint(
    name: PathLike, revision: str | None = None, token: str | bool | None = None
) -> Checkpoint:
    if str(name).startswith("~"):
        name = Path(name).expanduser()
    return as_checkpoint(open_source(download(name, revision=revision, token=token)))


def as_checkpoint(source: Source) -> Checkpoint:
    is_gguf = source.layout == "GGUF"
    folder = source.path if source.path.is_dir() else source.path.parent
    origin = source.path if is_gguf else folder / CONFIG_FILE
    if not origin.exists():
        raise FileNotFoundError(f"{folder} has no {CONFIG_FILE}, which says what the model is")
    try:
        fields = gguf_config.config_fields(source) if is_gguf else read_json(origin)
        config = parse_config(fields)
    except BadFileError:
        raise
    except ValueError as error:
        raise BadFileError(origin, str(error)) from None
    tokenizer = Tokenizer.of_gguf(source) if is_gguf else Tokenizer.of_folder(folder, fields)
    return Checkpoint(source, fields, config, tokenizer, find_tensors(source, config))
