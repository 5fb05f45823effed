"""`save` and `load`."""

import operator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.accelerate.adapters import Adapted
from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.array.qarray import QArray
from jaxq._src.io.errors import PathLike
from jaxq._src.io.own.file import NAME_IN_FOLDER, OwnFile, OwnFileWriter, write_own_file
from jaxq._src.io.own.nest import SCALARS, Key, KeyPath, Stored, StoredKernel, StoredKey, join
from jaxq._src.io.own.restore import Restorer
from jaxq._src.io.own.walk import IS_EMBEDDING, LORA_SCALE, branch, is_nnx, lora_scale_of, unwrap
from jaxq._src.io.safetensors_file import SafetensorsFile


def save(path: PathLike, tree: Any) -> None:
    """Writes a safetensors file, one tensor at a time. If that fails, `path` stays as it was.

    Args:
        path: the file to create or replace.
        tree: a pytree of arrays, QArrays and Python scalars, an `nnx.State` or an NNX model.
            An array that occurs twice is stored once.
    """
    with write_own_file(path) as writer:
        writer.tree = _Saver(writer).store(tree, ())


def load(path: PathLike, like: Any = None, shardings: Any = None) -> Any:
    """Reads what `save` or `jaxq quantize` wrote. A damaged file raises `jaxq.io.BadFileError`.

    Args:
        path: the file, or the folder that `jaxq quantize` made.
        like: a tree or an NNX model, which may be abstract, with the paths and shapes of the
            saved one. The result is a copy of it with the file's values, dtypes and formats. A
            float model's layers become quantized ones where the file's are. Without `like`, the
            result is a nest of dicts, lists and tuples.
        shardings: one sharding for everything, or a nest that gives some for subtrees or leaves.
            Quantized weights take the sharding of the float array that they stand for. Where
            there is none, a leaf of `like` that lies on a mesh gives its own.
    """
    if Path(path, NAME_IN_FOLDER).is_file():
        path = Path(path, NAME_IN_FOLDER)
    file = OwnFile(SafetensorsFile(path))
    return Restorer(file, shardings).restore_all(file.tree if like is None else like)


class _Saver:
    def __init__(self, writer: OwnFileWriter) -> None:
        self._writer = writer
        self._names: dict[int, tuple[str, Any]] = {}  # Holding the tensor keeps its id unique.

    def store(self, node: Any, path: KeyPath) -> Any:
        """Writes the tensors of `node`, and returns the nest that describes it."""
        node = unwrap(node)
        if is_nnx(node, "Pytree"):
            from jaxq._src.io.own.models import model_variables

            node = model_variables(node)
        if (level := branch(node)) is None:
            return self._store_leaf(node, path)
        keyed = {_as_key(key, path): child for key, child in level[0].items()}
        if len(set(map(str, keyed))) < len(keyed):
            raise ValueError(f"cannot save {join(path)!r}: two of its keys are the same as text")
        stored = {key: self.store(child, (*path, key)) for key, child in keyed.items()}
        if type(node) in (list, tuple):
            return type(node)(stored.values())
        if isinstance(node, Adapted):
            return stored | {LORA_SCALE: node.lora_scale, IS_EMBEDDING: node.is_embedding}
        for child in keyed.values():
            if (scale := lora_scale_of(child)) is not None:
                stored[LORA_SCALE] = scale
        return stored

    def _store_leaf(self, leaf: Any, path: KeyPath) -> Any:
        if isinstance(leaf, PackedKernel):
            name = self._add(leaf.matrix, path)
            return StoredKernel(name, leaf.folding, np.dtype(leaf.dtype), leaf.activations)
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            name = self._add(jax.random.key_data(leaf), path)
            return StoredKey(name, str(jax.random.key_impl(leaf)))
        if isinstance(leaf, SCALARS) and not isinstance(leaf, np.number):
            return leaf
        if leaf is None or callable(leaf):  # Code, such as an activation, comes from `like`.
            return None
        return Stored(self._add(leaf, path))

    def _add(self, tensor: Any, path: KeyPath) -> str:
        for array in jax.tree.leaves(tensor):
            if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
                raise TypeError(f"cannot save {join(path)!r}: it is abstract, or traced")
        if not isinstance(tensor, QArray | jax.Array | np.ndarray | np.generic):
            raise TypeError(
                f"cannot save {join(path)!r}: it is a {type(tensor).__name__}, not an array, a "
                "QArray or a Python scalar"
            )
        if id(tensor) not in self._names:
            array = np.asarray(tensor) if isinstance(tensor, np.generic) else tensor
            self._names[id(tensor)] = self._writer.add(join(path) or "value", array), tensor
        return self._names[id(tensor)][0]


def _as_key(key: Any, path: KeyPath) -> Key:
    try:
        return key if isinstance(key, str) else operator.index(key)
    except TypeError:
        raise TypeError(
            f"cannot save {join(path)!r}: its key {key!r} is neither a string nor an integer"
        ) from None
