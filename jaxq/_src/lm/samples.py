"""Token ids to fit a model to, where no text is at hand."""

import contextlib
import itertools

import numpy as np

from jaxq._src.lm.language_model import LanguageModel
from jaxq._src.lm.model.config import Config
from jaxq._src.lm.scoring import CHUNK_TOKENS
from jaxq._src.lm.text.tokenizer import Tokenizer

_PROBE_SHAPE = 2, 256


def sample_chunks(model: LanguageModel, count: int) -> list[np.ndarray]:
    """Batches [1, tokens] that the model writes. If it can chat, every second one is a chat."""
    opening, chat = _openings(model.tokenizer)
    # Each document starts with another word, or all would be of the model's favourite kind.
    words = np.random.default_rng(0).integers(model.config.vocabulary, size=count).tolist()
    size = min(CHUNK_TOKENS, model.config.context)
    chat = chat if len(chat) < size // 2 else []
    chunks = []
    for prompts in (
        [[*opening, word] for word in words[:: 2 if chat else 1]],
        [chat] * (count // 2 if chat else 0),
    ):
        if prompts:
            replies = model.generate(
                prompts,
                size - len(prompts[0]),
                temperature=1.0,
                seed=0,
                ignore_eos=True,
                batch_size=16,
            )
            chunks.append(
                [np.array([a + b], np.int32) for a, b in zip(prompts, replies, strict=True)]
            )
    return [part[row] for row in range(count) for part in chunks if row < len(part)]


def random_ids(config: Config) -> np.ndarray:
    """By Zipf's law, since tokenizers number the common tokens first."""
    rows, tokens = _PROBE_SHAPE
    shares = np.random.default_rng(0).random((rows, min(tokens, config.context)))
    rarest, commonest = config.vocabulary, min(256, config.vocabulary // 2)
    return (commonest * (rarest / commonest) ** shares).astype(np.int32)


def _openings(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that start a document, and those before a user's first message, if there are any."""
    opening: list[int] = []
    chat: list[int] = []
    with contextlib.suppress(OSError, ValueError):  # There may be no tokenizer, or no template.
        opening = tokenizer.encode("")
        a, b = (tokenizer.encode_chat([{"role": "user", "content": text}]) for text in "ab")
        chat = [
            token
            for token, _ in itertools.takewhile(lambda p: p[0] == p[1], zip(a, b, strict=False))
        ]
    return opening, chat
