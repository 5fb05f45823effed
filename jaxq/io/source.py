"""An open checkpoint: its tensors are listed at once, and read on demand."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq.array import QArray


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor, as far as the headers describe it."""

    stored: str  # Its type in the file, such as "bfloat16" or "Q4_K".
    shape: tuple[int, ...]  # Of the result.
    nbytes: int  # In the file.
    format: str | None  # The format that it is packed in; None for a plain array.
    # A NumPy array may be a read-only view of the memory map.
    load: Callable[[], QArray | np.ndarray] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Source(Mapping[str, QArray | jax.Array]):
    """Maps names to tensors. Each look-up reads one from the file."""

    path: Path
    layout: str  # Such as "GGUF" or "GPTQ".
    metadata: dict[str, Any]  # GGUF's keys and values, or config.json.
    entries: dict[str, Entry]

    def __getitem__(self, name: str) -> QArray | jax.Array:
        tensor = self.entries[name].load()
        if isinstance(tensor, np.ndarray):  # A CPU device might otherwise share the file's pages.
            array: jax.Array = jax.device_put(tensor.copy(order="K"))
            return array
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"Source({str(self.path)!r}, {self.layout}, {len(self)} tensors)"
