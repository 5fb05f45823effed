"""Options and output that several subcommands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from jaxq._src.formats import FORMATS
from jaxq._src.formats.layout import GROUP_SIZES
from jaxq._src.io.hub import download


def add_source_arguments(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument("source", metavar=metavar, help="anything that jaxq.io.read opens")
    parser.add_argument("--revision", help="the branch, tag or commit of a name on the Hub")


def find_source(arguments: argparse.Namespace) -> Path:
    """Downloads a name on the Hub."""
    name: str = arguments.source
    source = Path(name).expanduser() if name.startswith("~") else name
    return download(source, revision=arguments.revision)


def read_text(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def add_format_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, default="int4", help="default: int4")
    parser.add_argument(
        "--group-size",
        type=int,
        choices=GROUP_SIZES,
        help="inputs that share a scale, or -1 for all; default: the format's own",
    )
    parser.add_argument("--asymmetric", action="store_true", help="give each group a zero point")


def print_table(rows: Sequence[Sequence[str]], alignment: str) -> None:
    """`alignment` has a "<" or a ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignment, widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
