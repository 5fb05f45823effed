"""The `jaxq` command."""

import argparse
import contextlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from jaxq._src.cli import bench, chat, evaluate, generate, info, inspect
from jaxq._src.cli.quantize import command as quantize
from jaxq._src.io.errors import printable

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "evaluate": evaluate,
    "info": info,
    "inspect": inspect,
    "quantize": quantize,
    "bench": bench,
}
# What a bad file, argument or installation raises. XLA's errors are RuntimeErrors.
_EXPECTED = (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Others may use the GPU.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), _cleaning_up_when_stopped():
            warnings.showwarning = _show_warning
            _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `jaxq inspect FILE | head`.
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.close()
    except KeyboardInterrupt:
        return 130
    except _EXPECTED as error:
        if arguments.traceback:
            raise
        print(f"jaxq: error: {_describe(error)}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxq", description="Quantized matmul for JAX.")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


@contextlib.contextmanager
def _cleaning_up_when_stopped() -> Iterator[None]:
    """By default these signals end Python on the spot, which would leave partial files behind."""
    can_handle = threading.current_thread() is threading.main_thread()
    numbers = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    with contextlib.ExitStack() as restorers:
        for number in numbers:
            if can_handle and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores one.
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                restorers.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return printable(f"{error.filename}: {error.strerror}", 2000)
    return printable(str(error).replace("\n", " ") or type(error).__name__, 2000)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"jaxq: warning: {printable(message, 2000)}", file=sys.stderr)
