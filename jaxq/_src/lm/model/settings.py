"""Reads a model's settings, and names the one that is wrong."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from jaxq._src.io.errors import printable


class Settings:
    """A setting that is absent or null takes the default that the caller gives, if any."""

    def __init__(self, fields: Any, name: str = "") -> None:
        if not isinstance(fields, Mapping):
            raise ValueError(f"{name} must be a JSON object, not {printable(repr(fields))}")
        self.fields = dict(fields)
        self._prefix = f"{name}." if name else ""

    def get(self, name: str, default: Any = None) -> Any:
        value = self.fields.get(name)
        return default if value is None else value

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < least:
            raise self.error(name, "it must be a positive integer")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(name, "it must be a positive number")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        if (value := self.get(name, default)) not in (False, True):
            raise self.error(name, "it must be true or false")
        return bool(value)

    def choice(self, name: str, choices: Collection[Any], default: Any = None) -> Any:
        if (value := self.get(name, default)) not in list(choices):
            raise self.error(name, f"jaxq.lm supports only {', '.join(map(repr, choices))}")
        return value

    def refuse_others(self, known: Collection[str]) -> None:
        for name, value in self.fields.items():
            if name not in known and value is not None:
                raise self.error(name, "jaxq.lm does not know this setting")

    def error(self, name: str, cause: str) -> ValueError:
        value = printable(repr(self.fields[name])) if name in self.fields else "missing"
        return ValueError(f"{self._prefix}{printable(name)} is {value}, but {cause}")
