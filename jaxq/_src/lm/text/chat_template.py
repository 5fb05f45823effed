"""Renders a chat template, with the names and filters that transformers offers one."""

import datetime
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from jaxq._src.io.errors import printable
from jaxq._src.runtime.extras import require

# It marks the assistant's text for training, and does not change it.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


def render(template: str, variables: Mapping[str, Any]) -> str:
    environment = _sandbox()
    try:
        compiled = _compile(environment, template)
        text: str = compiled.render(**variables)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"the chat template failed: {printable(error, 400)}") from error
    return text


@functools.cache
def _sandbox() -> Any:
    """A template is code from a downloaded file."""
    environment = require("jinja2.sandbox", "a chat template").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = _now
    return environment


@functools.lru_cache(maxsize=8)
def _compile(environment: Any, template: str) -> Any:
    return environment.from_string(_GENERATION_TAG.sub(r"\1with\2", template))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _now(format: str) -> str:
    return datetime.datetime.now().strftime(format)
