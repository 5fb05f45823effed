"""Checks prompts and options, and keeps the reply to each prompt as it grows."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxq._src.lm.generation.sampling import NOT_FINITE, Sampler, make_sampler
from jaxq._src.lm.model.config import Config
from jaxq._src.lm.text.pieces import Pieces
from jaxq._src.lm.text.tokenizer import Tokenizer
from jaxq._src.ops.cached.cache import check_count


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `generate`, which explains them."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Iterable[str] | None = None
    stop_tokens: int | Iterable[int] | None = None
    ignore_eos: bool = False
    chat: bool = False
    template_args: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_count(self.max_new_tokens, "max_new_tokens")
        stop, tokens = _as_tuple(self.stop), _as_tuple(self.stop_tokens)
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must be strings that are not empty, got {self.stop!r}")
        tokens = tuple(check_count(token, "each of stop_tokens", least=0) for token in tokens)
        vars(self).update(stop=stop, stop_tokens=tokens)
        self.sampler()

    def sampler(self) -> Sampler:
        return make_sampler(
            self.temperature, self.top_k, self.top_p, self.min_p, self.repetition_penalty, self.seed
        )


class Reply:
    """To a prompt of text or messages it is text. To one of token ids it is token ids."""

    def __init__(self, prompt: Any, options: Options, config: Config, tokenizer: Tokenizer) -> None:
        self.is_text = isinstance(prompt, str) or _is_conversation(prompt)
        ids = _encode(prompt, options, tokenizer) if self.is_text else prompt
        self.prompt: list[int] = check_ids(ids, config, "the prompt", rank=1).tolist()
        if not self.prompt:
            raise ValueError("the prompt is empty")
        if len(self.prompt) >= config.context:
            raise PromptTooLongError(
                f"the prompt has {len(self.prompt)} tokens, which leaves no room in the model's "
                f"context of {config.context}"
            )
        if not self.is_text and (options.stop or options.chat):
            raise ValueError("stop strings and chat=True need a prompt of text, not of token ids")
        self.limit = min(options.max_new_tokens, config.context - len(self.prompt))
        self._is_cut_short = self.limit < options.max_new_tokens
        ends = tokenizer.text_stop_tokens if self.is_text else tokenizer.stop_tokens
        self._stop_tokens = {*_as_tuple(options.stop_tokens), *(() if options.ignore_eos else ends)}
        self._text = Pieces(tokenizer.decode, _as_tuple(options.stop)) if self.is_text else None
        self._pieces: list[Any] = []
        self.tokens: list[int] = []  # With the one that stopped it.
        self.is_done = False

    def add(self, token: int) -> None:
        if token == NOT_FINITE:
            raise ValueError(
                "the model's logits are NaN or infinite: its weights are damaged, or its "
                "activations overflow, as they can in float16"
            )
        self.tokens.append(token)
        self.is_done = token in self._stop_tokens
        if not self.is_done:
            self._pieces.append(token if self._text is None else self._text.add(token))
            self.is_done = self._text is not None and self._text.has_stopped
        if not self.is_done and len(self.tokens) == self.limit:
            self.is_done = True
            if self._is_cut_short:
                warnings.warn("a reply was cut off at the end of the model's context", stacklevel=2)
        if self.is_done and self._text is not None:
            self._pieces.append(self._text.finish())

    def take(self) -> list[Any]:
        """The pieces of text or the tokens that have come since the last call."""
        pieces, self._pieces = self._pieces, []
        return [piece for piece in pieces if piece != ""]


class PromptTooLongError(ValueError):
    pass


def is_one_prompt(value: Any) -> bool:
    """As opposed to a list of them."""
    if isinstance(value, str) or _is_conversation(value):
        return True
    if isinstance(value, bytes | Mapping) or not isinstance(value, Iterable):
        raise TypeError(
            "a prompt must be a string, a list of messages or a list of token ids; got "
            f"{type(value).__name__}"
        )
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim == 1 and value.dtype.kind not in "OUT"
    return (
        isinstance(value, Sequence)
        and len(value) > 0
        and np.isscalar(value[0])
        and (not isinstance(value[0], str | bytes))
    )


def check_ids(value: Any, config: Config, name: str, rank: int) -> np.ndarray:
    wanted = f"{name} must be integers of shape {'[tokens]' if rank == 1 else '[batch, tokens]'}"
    try:
        ids = np.asarray(value)
    except ValueError:
        raise ValueError(f"{wanted}, but its rows differ in length") from None
    if ids.ndim != rank or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"{wanted}, got {ids.dtype} of shape {ids.shape}")
    if (outside := ids[(ids < 0) | (ids >= config.vocabulary)]).size:
        raise ValueError(
            f"{name} has the token {outside[0]}, but the vocabulary has {config.vocabulary}"
        )
    return ids.astype(np.int32)


def _encode(prompt: Any, options: Options, tokenizer: Tokenizer) -> list[int]:
    if isinstance(prompt, str):
        if not prompt:
            raise ValueError("the prompt is empty")
        if not options.chat:
            return tokenizer.encode(prompt)
        prompt = [{"role": "user", "content": prompt}]
    if not all(isinstance(message, Mapping) and "role" in message for message in prompt):
        raise ValueError("each message must be a dict with a 'role' and its 'content'")
    return tokenizer.encode_chat(prompt, **options.template_args or {})


def _is_conversation(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
