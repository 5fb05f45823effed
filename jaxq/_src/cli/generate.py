"""Answer a prompt with a language model, quantized as it loads."""

import argparse
import sys
from typing import Any

from jaxq._src.cli import models
from jaxq._src.lm.generation.replies import Reply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from stdin")
    parser.add_argument("--raw", action="store_true", help="continue it, without the chat template")
    models.add_reply_arguments(parser, max_new_tokens=128)


@models.stopping_at_once()
def run(arguments: argparse.Namespace) -> None:
    options = models.reply_options(arguments)
    prompt: Any = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if not (prompt if arguments.raw else prompt.strip()):
        raise ValueError("the prompt is empty")
    if arguments.raw and arguments.system is not None:
        raise ValueError("--system needs the chat template, which --raw skips")
    checkpoint = models.open_model(arguments)
    messages = models.opening_messages(arguments)
    if messages or not (arguments.raw or checkpoint.tokenizer.chat_template is None):
        prompt = [*messages, {"role": "user", "content": prompt}]
    reply = Reply(prompt, options, checkpoint.config, checkpoint.tokenizer)
    models.print_reply(models.load_model(checkpoint, arguments), reply, options)
