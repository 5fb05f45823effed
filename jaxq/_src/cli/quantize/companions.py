"""The files of a model's folder that are not weights: its config, tokenizer and so on."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxq._src.cli.quantize.destination import Destination
from jaxq._src.io.json_file import read_json
from jaxq._src.io.names import INDEX_SUFFIX, SETTINGS_FILES, USUAL_WEIGHTS
from jaxq._src.io.source import Source
from jaxq._src.lm.sources.saving import marked_as_quantized

_CONFIG = "config.json"
_WEIGHTS = re.compile(
    r"\.(safetensors|gguf|ggml|bin|pth?|ckpt|h5|keras|msgpack|ot|onnx([._]data)?|tflite|mlmodel"
    r"|nemo)(\.index\.json)?$",
    re.IGNORECASE,
)


class Companions:
    """There are none unless DST is a folder, and SRC a model's folder or its main file."""

    def __init__(self, location: Path, source: Source, destination: Destination) -> None:
        self._destination = destination
        self.files: dict[str, Path] = {}
        self.other_weights: list[str] = []  # Such as a copy of the model for ONNX.
        is_main_file = location.name.endswith(INDEX_SUFFIX) or (
            location.name in USUAL_WEIGHTS and location.with_name(_CONFIG).is_file()
        )
        folder = location.parent if is_main_file else location
        if not (destination.is_folder and folder.is_dir()):
            return
        read = {file.name for file in source.files}
        for path in _walk(folder, skip={destination.folder}):
            name = path.relative_to(folder).as_posix()
            if name in read or name in SETTINGS_FILES:
                continue
            if _WEIGHTS.search(name):
                self.other_weights.append(name)
            else:
                self.files[name] = path

    def copy(self) -> None:
        for name, path in self.files.items():
            # Opened first, so that a source that cannot be read is not blamed on the copy.
            with path.open("rb") as original, self._destination.writing(name) as copy:
                if name == _CONFIG:
                    text = json.dumps(marked_as_quantized(read_json(path)), indent=2)
                    copy.write_text(text + "\n", encoding="utf-8")
                else:
                    with copy.open("wb") as file:
                        shutil.copyfileobj(original, file)


def _walk(folder: Path, skip: set[Path]) -> Iterator[Path]:
    """Follows links, and leaves out what Git, the Hub's client and macOS keep for themselves."""
    skip = skip | {Path(os.path.realpath(folder))}
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            if not path.name.startswith(".") and Path(os.path.realpath(path)) not in skip:
                yield from _walk(path, skip)
        elif path.is_file() and not path.name.startswith("._") and path.name != ".git":
            yield path
