"""Says in one line when a model or its caches do not fit."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.sharding import Mesh

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def first_device(mesh: Mesh | None) -> jax.Device:
    """The mesh's first in this process, or the one that JAX uses by default."""
    device: jax.Device = mesh.local_devices[0] if mesh else jax.device_put(0).device
    return device


def capacity_of(device: jax.Device | None) -> int | None:
    """In bytes, if it is known. None stands for the host."""
    if device is not None and device.platform != "cpu":
        limit: int | None = (device.memory_stats() or {}).get("bytes_limit")
        return limit
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, ValueError):  # It says "max" if there is none.
        limits.append(int(_CONTAINER_LIMIT.read_text(encoding="utf-8")))
    return min(limits)


@contextlib.contextmanager
def needing_memory(
    nbytes: float, device: jax.Device | None, what: str, cure: str
) -> Iterator[None]:
    """Refuses what cannot fit before it starts: on a CPU the system would kill the process."""
    owner = "this machine" if device is None or device.platform == "cpu" else device.device_kind
    needs = f"out of memory: {what} need about {nbytes / 1e9:.1f} GB"
    if (limit := capacity_of(device)) is not None and nbytes > limit:
        raise MemoryError(f"{needs}, and {owner} has {limit / 1e9:.1f}; {cure}")
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(f"{needs}, and {owner} ran out; {cure}") from error
