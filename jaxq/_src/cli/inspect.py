"""List the tensors of a checkpoint."""

import argparse
import collections
import math
from collections.abc import Sequence

from jaxq._src.cli.common import add_source_arguments, find_source, format_bytes, print_table
from jaxq._src.io.errors import printable
from jaxq._src.io.reading import open_source
from jaxq._src.io.source import Entry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, "FILE")
    parser.add_argument("--summary", action="store_true", help="print only the totals")
    parser.add_argument(
        "--check", action="store_true", help="read every tensor, and not just the headers"
    )


def run(arguments: argparse.Namespace) -> None:
    source = open_source(find_source(arguments))
    print(f"{printable(source.path, 1000)}: {source.layout}\n")
    if not arguments.summary:
        rows = [("name", "shape", "stored as", "loads as", "size", "bits")]
        for name, entry in source.entries.items():
            types = printable(entry.stored), entry.format or "array"
            rows.append((printable(name), str(list(entry.shape)), *types, *_sizes([entry])))
        print_table(rows, "<<<<>>")
        print()

    kinds = collections.defaultdict(list)
    for entry in source.entries.values():
        kinds[printable(entry.stored)].append(entry)
    totals = [("stored as", "tensors", "values", "size", "bits")]
    for kind, entries in (*kinds.items(), ("total", list(source.entries.values()))):
        totals.append((kind, str(len(entries)), f"{_count_values(entries):,}", *_sizes(entries)))
    print_table(totals, "<>>>>")

    if arguments.check:
        for entry in source.entries.values():
            entry.load()
        print("\nEvery tensor can be read.")


def _count_values(entries: Sequence[Entry]) -> int:
    return sum(math.prod(entry.shape) for entry in entries)


def _sizes(entries: Sequence[Entry]) -> tuple[str, str]:
    """In the file, and in bits a value."""
    nbytes, values = sum(entry.nbytes for entry in entries), _count_values(entries)
    return format_bytes(nbytes), f"{8 * nbytes / values:.2f}" if values else "-"
