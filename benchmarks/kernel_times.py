"""Prints where a program's time goes on a GPU, kernel by kernel."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

ROWS = 20


def kernel_events(trace: jax.profiler.ProfileData) -> Iterator[tuple[str, float]]:
    """Yields (name, microseconds) for each launch."""
    for plane in trace.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:") and line.name.startswith("Stream"):
                yield from ((event.name, event.duration_ns / 1e3) for event in line.events)


def print_kernel_times(run: Callable[[], Any], steps: int) -> None:
    durations = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(run())
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        for name, microseconds in kernel_events(trace):
            durations[name].append(microseconds)
            durations["(all kernels)"].append(microseconds)

    print(f"{'us/step':>10}{'calls/step':>12}{'us/call':>10}  kernel")
    for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))[:ROWS]:
        total, calls = sum(times), len(times)
        print(f"{total / steps:>10.1f}{calls / steps:>12.1f}{total / calls:>10.2f}  {name[:90]}")
