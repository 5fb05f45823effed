"""Where `load` puts each tensor."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.array.qarray import QArray
from jaxq._src.array.sharding import shard, sharding_of
from jaxq._src.io.own.nest import KeyPath, join
from jaxq._src.io.own.walk import branch, unwrap
from jaxq._src.io.source import would_narrow
from jaxq._src.runtime.meshes import known_sharding


class Shardings:
    """The `shardings` argument of `load`, for a file with leaves at `paths`."""

    def __init__(self, shardings: Any, paths: Iterable[KeyPath]) -> None:
        self._by_path = dict(_flatten(shardings, ()))
        known = {"", *(prefix for path in paths for prefix in _prefixes(path))}
        if unknown := [path for path in self._by_path if path not in known]:
            raise ValueError(f"shardings names {unknown[0]!r}, which is not in the file")

    def find(self, path: KeyPath, like: Any) -> Any:
        given = (self._by_path[prefix] for prefix in _prefixes(path) if prefix in self._by_path)
        sharding = next(given, None)
        return _own_sharding(like) if sharding is None else sharding


def place(value: Any, sharding: Any, name: str) -> Any:
    if isinstance(value, np.ndarray) and would_narrow(value):
        return value
    if sharding is None:
        return jax.device_put(value) if isinstance(value, np.ndarray) else value
    try:
        if isinstance(value, PackedKernel):
            is_folded = isinstance(sharding, PackedKernel)
            folded = sharding.matrix if is_folded else _fold(value, sharding)
            return dataclasses.replace(value, matrix=_place_qarray(value.matrix, folded))
        if isinstance(value, QArray):
            return _place_qarray(value, sharding)
        return jax.device_put(value, sharding)
    except ValueError as error:
        raise ValueError(f"cannot place {name!r}: {error}") from None


def _place_qarray(qw: QArray, sharding: Any) -> QArray:
    if isinstance(sharding, QArray):  # A sharding for each leaf. That of the codes says it all.
        codes: Any = sharding.codes
        if isinstance(codes, NamedSharding):
            return shard(qw, codes.update(spec=qw._logical_spec(codes.spec)))
        sharding = qw._logical_spec(codes) if isinstance(codes, jax.P) else codes
    return shard(qw, sharding)


def _fold(kernel: PackedKernel, sharding: Any) -> Any:
    """A sharding of the kernel's axes -> that of its matrix."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_fold(kernel, sharding.spec))
    if not isinstance(sharding, jax.P):
        return sharding
    if len(sharding) > kernel.ndim:
        raise ValueError(f"{sharding} has more axes than a kernel of shape {kernel.shape}")
    return kernel.folding.fold_spec(sharding, kernel.ndim)


def _own_sharding(like: Any) -> Any:
    if isinstance(like, PackedKernel):
        folded = _own_sharding(like.matrix)
        return None if folded is None else dataclasses.replace(like, matrix=folded)
    sharding = sharding_of(like) if isinstance(like, QArray) else known_sharding(like)
    if sharding is None or isinstance(sharding.mesh, Mesh):
        return sharding
    # An abstract array may know only its spec.
    return None if jax.sharding.get_abstract_mesh().empty else sharding.spec


def _flatten(node: Any, path: KeyPath) -> Iterator[tuple[str, Any]]:
    node = unwrap(node)
    if isinstance(node, Sharding | jax.P | QArray | PackedKernel):
        yield join(path), node
    elif (level := branch(node)) is not None:
        for key, child in level[0].items():
            yield from _flatten(child, (*path, key))
    elif node is not None:
        raise TypeError(
            f"shardings must hold Shardings, PartitionSpecs or None, but {join(path)!r} is a "
            f"{type(node).__name__}"
        )


def _prefixes(path: KeyPath) -> list[str]:
    """The longest first."""
    return [join(path[:length]) for length in range(len(path), -1, -1)]
