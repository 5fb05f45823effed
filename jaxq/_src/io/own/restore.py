"""Fills a tree with a file's tensors, by path."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.accelerate.adapters import Adapted
from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.array.qarray import QArray
from jaxq._src.io.errors import printable
from jaxq._src.io.own import nest
from jaxq._src.io.own.file import OwnFile
from jaxq._src.io.own.nest import KeyPath, Stored, StoredKernel, StoredKey, join
from jaxq._src.io.own.placement import Shardings, place
from jaxq._src.io.own.walk import IS_EMBEDDING, LORA_SCALE, branch, is_nnx, lora_scale_of, unwrap
from jaxq._src.io.source import copy_from_file
from jaxq._src.ops.contraction import Folding


class Restorer:
    def __init__(self, file: OwnFile, shardings: Any) -> None:
        self._file = file
        self._leaves = {_as_text(path): leaf for path, leaf in nest.leaves(file.tree)}
        self._shardings = Shardings(shardings, self._leaves)
        self._values: dict[tuple[Stored, Any], Any] = {}  # A shared tensor is read once.

    def restore_all(self, like: Any) -> Any:
        result = self.restore(like, ())
        used = {leaf.name for leaf, _ in self._values}
        if unused := [printable(name) for name in self._file.entries if name not in used]:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise self.mismatch(f"`like` has no place for {', '.join(unused[:3])}{more}")
        return result

    def restore(self, like: Any, path: KeyPath) -> Any:
        if is_nnx(like, "Variable"):
            variable = like.replace(self.restore(unwrap(like), path))
            scale = self.find((*path[:-1], LORA_SCALE))
            if scale is not None and lora_scale_of(like) is not None:
                variable.set_metadata(LORA_SCALE, scale)
            return variable
        if is_nnx(like, "Pytree"):
            from jaxq._src.io.own.models import restore_model

            return restore_model(self, like, path)
        if all(self.find((*path, field)) is not None for field in (LORA_SCALE, IS_EMBEDDING)):
            return self._restore_adapted(like, path)
        if (level := branch(like)) is not None:
            children, rebuild = level
            return rebuild({key: self.restore(c, (*path, key)) for key, c in children.items()})
        leaf = self.find(path)
        if leaf is None and (like is None or (callable(like) and not hasattr(like, "shape"))):
            return like
        if leaf is None:
            raise self.mismatch(f"the file has no {join(path)!r}")
        if not isinstance(leaf, Stored):
            if np.shape(like):
                raise self.mismatch(f"{join(path)!r} is a scalar in the file")
            return leaf
        if not isinstance(like, Stored):
            self._check_fit(leaf, like, join(path))
        sharding = self._shardings.find(path, like)
        key = leaf, tuple(jax.tree.leaves(sharding))
        if key not in self._values:
            self._values[key] = place(self._read(leaf), sharding, join(path))
        return self._values[key]

    def _restore_adapted(self, like: Any, path: KeyPath) -> Adapted:
        """The file gives the adapter's rank and scale, so `like` need not have one."""
        base = like.base if isinstance(like, Adapted) else like
        base = base["base"] if isinstance(base, dict) else base  # As `load` without `like` has it.
        fields = [(*path, field) for field in ("lora_a", "lora_b", LORA_SCALE, IS_EMBEDDING)]
        others = (self.restore(self.find(field), field) for field in fields)
        return Adapted(self.restore(base, (*path, "base")), *others)

    def find(self, path: KeyPath) -> Any:
        return self._leaves.get(_as_text(path))

    def as_kernel(self, path: KeyPath, folding: Folding, dtype: Any) -> None:
        """Makes the bare QArray at `path` read as a layer's kernel."""
        self._leaves[_as_text(path)] = StoredKernel(
            self.find(path).name, folding, np.dtype(dtype), None
        )

    def is_bare_qarray(self, path: KeyPath) -> bool:
        leaf = self.find(path)
        return type(leaf) is Stored and self._file.entries[leaf.name].format is not None

    def mismatch(self, cause: str) -> ValueError:
        return ValueError(f"{self._file.path} does not fit `like`: {cause}")

    def _check_fit(self, leaf: Stored, like: Any, name: str) -> None:
        entry = self._file.entries[leaf.name]
        kind: type | None = None if entry.format is None else QArray
        shape = entry.shape
        if isinstance(leaf, StoredKernel):
            kind, shape = PackedKernel, shape[: -2 - len(leaf.folding.batch)] + leaf.folding.shape
        elif isinstance(leaf, StoredKey):
            shape = shape[:-1]
        if isinstance(like, QArray | PackedKernel) and not (kind and isinstance(like, kind)):
            found = f"a {kind.__name__}" if kind else f"a {entry.stored} array"
            raise self.mismatch(f"{name!r} is {found} in the file, but a {type(like).__name__}")
        if shape != (expected := tuple(getattr(like, "shape", ()))):
            raise self.mismatch(f"{name!r} has shape {shape} in the file, but {expected}")

    def _read(self, leaf: Stored) -> Any:
        tensor = self._file.entries[leaf.name].load()
        if isinstance(leaf, StoredKey):
            with self._file.blaming_tensor(leaf.name):
                return jax.random.wrap_key_data(jnp.array(tensor), impl=leaf.impl)
        if not isinstance(tensor, QArray):
            return copy_from_file(tensor)
        if isinstance(leaf, StoredKernel):
            return PackedKernel(tensor, leaf.folding, leaf.dtype, leaf.activations)
        return tensor


def _as_text(path: KeyPath) -> tuple[str, ...]:
    """Flax and Orbax turn integer keys into strings and back."""
    return tuple(map(str, path))
