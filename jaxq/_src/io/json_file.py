"""Reads a file of settings."""

import json
from pathlib import Path
from typing import Any

from jaxq._src.io.errors import BadFileError
from jaxq._src.io.mapped_file import MappedFile

_LARGEST_JSON = 2**27


def read_json(file: Path | MappedFile) -> dict[str, Any]:
    file = file if isinstance(file, MappedFile) else MappedFile(file)
    if file.size > _LARGEST_JSON:
        file.fail("it is too large for a JSON file of settings")
    try:
        return parse_object(file.read(0, file.size))
    except ValueError as error:
        raise BadFileError(file.path, str(error)) from None


def parse_object(text: str | bytes) -> dict[str, Any]:
    try:
        fields = json.loads(text)  # Given bytes, it heeds a byte order mark.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError("it does not hold a JSON object")
    return fields
