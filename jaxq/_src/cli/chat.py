"""Talk with a language model, a line for each turn. Ctrl-D ends it."""

import argparse
import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterator

from jaxq._src.cli import models
from jaxq._src.lm.generation.batch import History
from jaxq._src.lm.generation.replies import Options, PromptTooLongError, Reply
from jaxq._src.lm.sources.checkpoint import Checkpoint

Messages = list[dict[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser)
    models.add_reply_arguments(parser, max_new_tokens=512)


@models.stopping_at_once()
def run(arguments: argparse.Namespace) -> None:
    options, opening = models.reply_options(arguments), models.opening_messages(arguments)
    checkpoint = models.open_model(arguments)
    checkpoint.tokenizer.encode_chat([*opening, {"role": "user", "content": "Hello"}])  # A check.
    model, history = models.load_model(checkpoint, arguments), History()
    turns: Messages = []
    for line in _lines():
        try:
            asked = [*turns, {"role": "user", "content": line}]
            turns, reply = _fit(opening, asked, options, checkpoint)
        except PromptTooLongError as error:
            if not sys.stdin.isatty():
                raise
            print(f"jaxq: error: {error}", file=sys.stderr)
            continue
        text = models.print_reply(model, reply, options, history)
        turns.append({"role": "assistant", "content": text})


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It gives `input` editing keys and a history.
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_terminal else "").strip():
                yield line


def _fit(
    opening: Messages, turns: Messages, options: Options, checkpoint: Checkpoint
) -> tuple[Messages, Reply]:
    """Forgets the oldest exchanges, until the context has room for a reply."""
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    most = config.context - min(options.max_new_tokens, config.context // 4)
    kept = turns
    while len(kept) > 1 and len(tokenizer.encode_chat(opening + kept)) > most:
        kept = kept[2:]
    reply = Reply(opening + kept, options, config, tokenizer)
    if kept is not turns:
        warnings.warn("the model's context is full, so it forgets the oldest turns", stacklevel=1)
    return kept, reply
