"""The structure of a saved tree, and its form in JSON."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxq._src.io.safetensors_file import DTYPES
from jaxq._src.ops.contraction import Folding

Key = str | int
KeyPath = tuple[Key, ...]

SCALARS = (bool, int, float, str)
_DTYPES_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}


@dataclasses.dataclass(frozen=True)
class Stored:
    """A leaf that is one of the file's tensors."""

    name: str


@dataclasses.dataclass(frozen=True)
class StoredKey(Stored):
    """The data of a typed random key."""

    impl: str


@dataclasses.dataclass(frozen=True)
class StoredKernel(Stored):
    """The matrix of a PackedKernel."""

    folding: Folding
    dtype: np.dtype
    activations: str | None


def join(path: KeyPath) -> str:
    return "/".join(map(str, path))


def leaves(nest: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(nest, dict | list | tuple):
        for key, child in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from leaves(child, (*path, key))
    elif nest is not None:
        yield path, nest


def to_json(nest: Any) -> Any:
    match nest:
        case dict():
            return {"dict": [[key, to_json(child)] for key, child in nest.items()]}
        case list() | tuple():
            return {type(nest).__name__: [to_json(child) for child in nest]}
        case StoredKey(name, impl):
            return {"key": name, "impl": impl}
        case StoredKernel(name, folding, dtype, activations):
            axes = {k: v for k, v in dataclasses.asdict(folding).items() if v is not None}
            return {"kernel": name, **axes, "dtype": dtype.name, "activations": activations}
        case Stored(name):
            return name
    return {"value": nest}


def from_json(node: Any) -> Any:
    match node:
        case {"dict": [*items]} if all(map(_is_item, items)):
            return {key: from_json(child) for key, child in items}
        case {"list": [*children]}:
            return [from_json(child) for child in children]
        case {"tuple": [*children]}:
            return tuple(from_json(child) for child in children)
        case {"key": str(name), "impl": str(impl)}:
            return StoredKey(name, impl)
        case {
            "kernel": str(name),
            "shape": [*shape],
            "inputs": [*inputs],
            "batch": [*batch],
            "dtype": str(dtype),
            "activations": str() | None as activations,
        } if dtype in _DTYPES_BY_NAME and all(type(n) is int for n in shape + inputs + batch):
            folding = Folding(tuple(shape), tuple(inputs), tuple(batch), *_finer_axes(node))
            return StoredKernel(name, folding, _DTYPES_BY_NAME[dtype], activations)
        case str(name):
            return Stored(name)
        case {"value": value} if value is None or isinstance(value, SCALARS):
            return value
    raise ValueError(f"{node!r} is not a node")


def _finer_axes(kernel: dict[str, Any]) -> tuple[tuple[int, ...] | None, int | None]:
    """The fields of a Folding that most kernels leave out."""
    split, first_output = kernel.get("split", []), kernel.get("first_output")
    if any(type(n) is not int for n in [*split, first_output or 0]):
        raise ValueError(f"{kernel!r} is not a node")
    return tuple(split) or None, first_output


def _is_item(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str | int)
