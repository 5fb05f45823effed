"""Reports how much of a checkpoint has been read."""

import contextlib
import sys
from collections.abc import Callable, Iterator

# Called with the bytes that have been read, and those of the whole checkpoint.
Report = Callable[[int, int], object]


@contextlib.contextmanager
def reporting(progress: bool | Report | None) -> Iterator[Report]:
    """True keeps a line up to date on stderr, and so does None if that is a terminal."""
    if callable(progress):
        yield progress
    elif progress or (progress is None and sys.stderr is not None and sys.stderr.isatty()):
        try:
            yield _show
        finally:
            print(file=sys.stderr)
    else:
        yield lambda done, total: None


def _show(done: int, total: int) -> None:
    line = f"\rReading: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB"
    print(line, end="", file=sys.stderr, flush=True)
