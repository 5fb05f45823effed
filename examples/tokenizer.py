"""A checkpoint's tokenizer, chat template and stop tokens."""

from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

import jaxq.io
from checkpoint import folder_of, read_json
from gguf_tokenizer import build_tokenizer, special_tokens, stop_tokens


class Tokenizer:
    def __init__(self, checkpoint: Path) -> None:
        if checkpoint.suffix.lower() == ".gguf":
            self._read_gguf(checkpoint)
        else:
            self._read_folder(folder_of(checkpoint))

    def _read_gguf(self, path: Path) -> None:
        metadata = jaxq.io.open_source(path).metadata
        try:
            self._codec = _compiled(build_tokenizer(metadata))
            self._settings = special_tokens(metadata)
        except KeyError as missing:
            raise ValueError(f"{path}: its tokenizer lacks {missing}") from None
        except (ValueError, IndexError) as error:
            raise ValueError(f"{path}: {error}") from error
        self._template = metadata.get("tokenizer.chat_template")
        self.stop_tokens = stop_tokens(metadata)

    def _read_folder(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise ValueError(f"{folder} has no tokenizer.json")
        self._codec = _compiled(tokenizers.Tokenizer.from_file(str(path)))
        self._settings = _read_optional(folder / "tokenizer_config.json")
        self._template = _chat_template(folder, self._settings)
        self.stop_tokens = _stop_tokens(folder)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self._codec.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, message: str) -> list[int]:
        """Encodes a user's turn, or plain text if the model has no chat template."""
        if self._template is None:
            return self.encode(message)
        # A template is code from a downloaded file, hence the sandbox.
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        text = environment.from_string(self._template).render(
            messages=[{"role": "user", "content": message}],
            add_generation_prompt=True,
            bos_token=self._special_token("bos_token"),
            eos_token=self._special_token("eos_token"),
            strftime_now=datetime.now().strftime,
            raise_exception=_refuse_chat,
        )
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self._codec.decode(tokens)

    def _special_token(self, name: str) -> str:
        token = self._settings.get(name) or ""
        return token["content"] if isinstance(token, dict) else token


def _compiled(tokenizer: tokenizers.Tokenizer) -> Any:
    """From tokenizers 1.0 on, only a compiled tokenizer encodes and decodes."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def _stop_tokens(folder: Path) -> tuple[int, ...]:
    for name in ("generation_config.json", "config.json"):
        tokens = _read_optional(folder / name).get("eos_token_id")
        if tokens is not None:
            return tuple(tokens) if isinstance(tokens, list) else (tokens,)
    return ()


def _refuse_chat(message: str) -> NoReturn:
    raise ValueError(f"the chat template refused the prompt: {message}")
