"""An open checkpoint: its tensors are listed at once, and read on demand."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.io.mapped_file import forget_pages

Tensor = QArray | jax.Array | np.ndarray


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
class Source(Mapping[str, Tensor]):
    """Maps names to tensors. Each look-up reads one from the file."""

    path: Path
    layout: str  # Such as "GGUF" or "GPTQ".
    metadata: dict[str, Any]  # GGUF's keys and values, or config.json.
    entries: dict[str, Entry]
    files: tuple[Path, ...] = ()  # Those that hold the tensors, and then their index if any.
    tree: Any = None  # In jaxq's own files, the nest that the tensors came from.

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.entries[name].load()
        if isinstance(tensor, QArray):
            return tensor
        copy = copy_from_file(tensor)  # A CPU device might otherwise share the file's pages.
        if would_narrow(copy):
            return copy
        array: jax.Array = jax.device_put(copy)
        return array

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"Source({str(self.path)!r}, {self.layout}, {len(self)} tensors)"


def would_narrow(array: np.ndarray) -> bool:
    """Whether JAX would cut its values to 32 bits."""
    return bool(jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype)


def copy_from_file(view: np.ndarray) -> np.ndarray:
    """A copy. If `view` is part of a memory map, the pages that were read leave the memory."""
    copy = view.copy(order="K")
    forget_pages(view)
    return copy
