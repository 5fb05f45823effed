"""A model's tokenizer, chat template and stop tokens."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from jaxq._src.io.errors import BadFileError, printable
from jaxq._src.io.json_file import parse_object
from jaxq._src.io.source import Source
from jaxq._src.lm.text import gguf_tokenizer
from jaxq._src.lm.text.chat_template import render
from jaxq._src.runtime.extras import require

Message = Mapping[str, Any]

_VOCABULARY, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_GENERATION, _SPECIAL_TOKENS = "generation_config.json", "special_tokens_map.json"
_TEMPLATE, _TEMPLATE_IN_JSON = "chat_template.jinja", "chat_template.json"
FILES = _VOCABULARY, _SETTINGS, _GENERATION, _SPECIAL_TOKENS, _TEMPLATE, _TEMPLATE_IN_JSON


class Tokenizer:
    """Its files are parsed when text first needs them, so a model that lacks them runs on ids."""

    def __init__(
        self, origin: Path, files: Callable[[], dict[str, bytes]], stop_tokens: Iterable[int] = ()
    ) -> None:
        self._origin, self._files = origin, files
        self.stop_tokens = frozenset(stop_tokens)

    @classmethod
    def of_folder(cls, folder: Path, config: Mapping[str, Any]) -> Self:
        files = {name: (folder / name).read_bytes() for name in FILES if (folder / name).is_file()}
        tokenizer = cls(folder, files.copy)
        for fields in (config, config.get("text_config"), tokenizer._json(_GENERATION)):
            ids = fields.get("eos_token_id") if isinstance(fields, Mapping) else None
            listed = ids if isinstance(ids, list) else [ids]
            tokenizer.stop_tokens |= {token for token in listed if type(token) is int}
        return tokenizer

    @classmethod
    def of_gguf(cls, source: Source) -> Self:
        metadata, stop_tokens = source.metadata, gguf_tokenizer.stop_tokens(source.metadata)

        def files() -> dict[str, bytes]:
            contents = {_GENERATION: {"eos_token_id": stop_tokens}}
            try:
                if "tokenizer.ggml.tokens" in metadata:
                    contents[_VOCABULARY] = gguf_tokenizer.tokenizer_json(metadata)
                    contents[_SETTINGS] = gguf_tokenizer.tokenizer_config_json(metadata)
                return {name: json.dumps(fields).encode() for name, fields in contents.items()}
            except KeyError as missing:
                raise BadFileError(source.path, f"its tokenizer lacks {missing}") from None
            except (ValueError, IndexError, TypeError) as error:
                raise BadFileError(source.path, str(error)) from None

        return cls(source.path, files, stop_tokens)

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """Under their names on the Hub."""
        return self._files()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` adds those that open a sequence, if the model has any."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the text is not valid UTF-8") from None
        return list(self._codec.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Iterable[int]) -> str:
        """Without special tokens."""
        text: str = self._codec.decode([int(token) for token in ids])
        return text

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """A conversation, up to the assistant's reply. The template gets `variables`."""
        if self.chat_template is None:
            raise ValueError(f"{self._origin} has no chat template, so its prompts must be text")
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        names = self._special_tokens | usual | variables | {"messages": messages}
        return self.encode(render(self.chat_template, names), add_special_tokens=False)

    @functools.cached_property
    def chat_template(self) -> str | None:
        if _TEMPLATE in self.files:
            return self.files[_TEMPLATE].decode("utf-8-sig")
        template = (self._json(_TEMPLATE_IN_JSON) | self._json(_SETTINGS)).get("chat_template")
        if isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict))
            template = {entry.get("name"): entry.get("template") for entry in named}.get("default")
        return template if isinstance(template, str) else None

    @functools.cached_property
    def text_stop_tokens(self) -> frozenset[int]:
        """With the tokenizer's own end, which a fine-tune may have changed only here."""
        end = self._special_tokens.get("eos_token")
        token = None if end is None else self._codec.token_to_id(end)
        return self.stop_tokens if token is None else self.stop_tokens | {token}

    @functools.cached_property
    def _special_tokens(self) -> dict[str, str]:
        fields = self._json(_SPECIAL_TOKENS) | self._json(_SETTINGS)
        texts = {name: v.get("content") if isinstance(v, dict) else v for name, v in fields.items()}
        return {name: v for name, v in texts.items() if name.endswith("_token") and type(v) is str}

    @functools.cached_property
    def _codec(self) -> Any:
        if _VOCABULARY not in self.files:
            lacks = f"no {_VOCABULARY}" if self._origin.is_dir() else "no tokenizer"
            raise FileNotFoundError(f"{self._origin} has {lacks}, which text needs")
        tokenizers = require("tokenizers", "turning text into tokens")
        try:
            codec = tokenizers.Tokenizer.from_str(self.files[_VOCABULARY].decode("utf-8-sig"))
            # Training may have left padding and truncation switched on in the file.
            if hasattr(codec, "compile"):  # From tokenizers 1.0 on.
                codec.padding = codec.truncation = None
                return codec.compile()
            codec.no_padding()
            codec.no_truncation()
        except Exception as error:  # It raises nothing narrower.
            cause = f"its {_VOCABULARY} cannot be read: {printable(error)}"
            raise BadFileError(self._origin, cause) from None
        return codec

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return parse_object(self.files.get(name, "{}"))
        except ValueError as error:
            raise BadFileError(self._origin / name, str(error)) from None
