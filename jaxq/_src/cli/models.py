"""What the commands that run a language model share."""

import argparse
import contextlib
import dataclasses
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxq._src.cli.common import add_source_arguments, find_source
from jaxq._src.formats import FORMATS
from jaxq._src.formats.layout import GROUP_SIZES
from jaxq._src.io.errors import printable
from jaxq._src.lm.generation.batch import History
from jaxq._src.lm.generation.replies import Options, Reply
from jaxq._src.lm.language_model import LanguageModel, stream_reply
from jaxq._src.lm.loading import choose_types, load_checkpoint
from jaxq._src.lm.model.placement import check_mesh
from jaxq._src.lm.recipe import Recipe
from jaxq._src.lm.sources.checkpoint import Checkpoint, open_checkpoint
from jaxq._src.ops.cached.cache import DTYPES

_FLOAT = "none", "float"


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, "MODEL")
    group = parser.add_argument_group("the model")
    group.add_argument(
        "--format",
        choices=[*FORMATS, *_FLOAT],
        help="for a float model; default: int4. A quantized model runs as it is stored",
    )
    group.add_argument("--group-size", type=int, choices=GROUP_SIZES, help="default: the format's")
    group.add_argument("--asymmetric", action="store_true", help="give each group a zero point")
    group.add_argument(
        "--activations",
        choices=["int8", "int16", "int4", "fp8"],
        help="quantize them too; on a CPU, int8 is the fastest setting",
    )
    group.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: bfloat16, or float32 on a CPU",
    )
    group.add_argument("--cache", choices=DTYPES, help="the KV cache's format; default: --dtype")
    group.add_argument("--mesh", type=int, metavar="DEVICES", help="split it over several devices")


def add_reply_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    group = parser.add_argument_group("the reply")
    for flag, kind, default, meaning in (
        ("--max-new-tokens", int, max_new_tokens, f"default: {max_new_tokens}"),
        ("--temperature", float, 0.0, "default: 0, which takes the likeliest token"),
        ("--top-k", int, None, "draw only from this many tokens"),
        ("--top-p", float, 1.0, "draw only from the likeliest tokens that add up to this"),
        ("--min-p", float, 0.0, "draw only from tokens this likely, relative to the likeliest"),
        ("--repetition-penalty", float, 1.0, "above 1, it discourages repeats"),
        ("--seed", int, None, "default: a new one each time"),
    ):
        group.add_argument(flag, type=kind, default=default, help=meaning, metavar="N")
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the reply at this text")
    group.add_argument("--system", metavar="TEXT", help="a system message for the chat template")


def reply_options(arguments: argparse.Namespace) -> Options:
    names = (field.name for field in dataclasses.fields(Options))
    return Options(**{name: getattr(arguments, name) for name in names if name in arguments})


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


def open_model(arguments: argparse.Namespace) -> Checkpoint:
    """Reads no weights yet, so that a mistake in the rest of the command shows at once."""
    _keep_compiled_programs()
    check_mesh(arguments.mesh)
    checkpoint = open_checkpoint(find_source(arguments))
    is_packing = arguments.format not in (None, *_FLOAT) or arguments.group_size
    if checkpoint.is_quantized and (is_packing or arguments.asymmetric):
        raise ValueError(
            f"{arguments.source} is quantized already; omit --format, --group-size and --asymmetric"
        )
    return checkpoint


def load_model(checkpoint: Checkpoint, arguments: argparse.Namespace) -> LanguageModel:
    format = None if arguments.format in _FLOAT else arguments.format or "int4"
    recipe = Recipe(format, arguments.group_size, not arguments.asymmetric, arguments.activations)
    mesh = check_mesh(arguments.mesh)
    types = choose_types(arguments.dtype, arguments.cache, mesh)
    return load_checkpoint(checkpoint, recipe, *types, mesh)


def print_reply(
    model: LanguageModel, reply: Reply, options: Options, history: History | None = None
) -> str:
    """Streams the text to stdout, prints the speed to stderr, and returns the text."""
    history, pieces = history or History(), []
    progress = [(time.perf_counter(), 0)]
    for grown in stream_reply(model, reply, options, history):
        progress.append((time.perf_counter(), len(reply.tokens)))
        pieces += grown
        print(_harmless("".join(grown)), end="", flush=True)
    print(flush=True)
    # The first burst of steps includes their compilation, so it counts only if it is the last.
    (began, before), (ended, count) = progress[min(2, len(progress) - 2)], progress[-1]
    cached = f" ({history.skipped} cached)" if history.skipped else ""
    print(
        f"{len(reply.prompt)} prompt tokens{cached} in {progress[1][0] - progress[0][0]:.2f} s; "
        f"{count} tokens, {(count - before) / (ended - began):.1f} tokens/s on "
        f"{jax.devices()[0].device_kind}",
        file=sys.stderr,
    )
    return "".join(pieces)


@contextlib.contextmanager
def stopping_at_once() -> Iterator[None]:
    """Ctrl-C ends the process. Python itself would wait for downloads and for the device."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def stop(*_: Any) -> None:
        os.write(2, b"\n")
        os._exit(130)

    signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _harmless(text: str) -> str:
    """A model must not steer the terminal."""
    if not sys.stdout.isatty():
        return text
    return "".join(printable(c) if c < " " and c not in "\n\t" else c for c in text)


def _keep_compiled_programs() -> None:
    """In the user's cache folder, unless JAX has been given another."""
    if jax.config.jax_compilation_cache_dir is None:
        with contextlib.suppress(OSError, RuntimeError):  # There may be no home to write to.
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxq")
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
