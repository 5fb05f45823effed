"""The places in a model that can take an adapter, and the adapter of each as PEFT's updates."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.accelerate.adapters import Adapted, Adapter
from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.leaves import Packed, as_kernel, flatten, is_float_array
from jaxq._src.accelerate.merging import merge_into
from jaxq._src.accelerate.packing import pack_kernel_quietly
from jaxq._src.array.qarray import QArray
from jaxq._src.array.sharding import sharding_of
from jaxq._src.io.peft.folder import Update
from jaxq._src.ops.contraction import Axes, Folding
from jaxq._src.quantize.rules import Rule

Index = tuple[int, ...]  # Of a matrix in a stack.


@dataclasses.dataclass(eq=False)
class Holder:
    """A layer of an NNX model, or a leaf of a tree."""

    paths: list[str]
    weights: Any  # Packed, or a float array.
    folding: Folding | None  # None for a float leaf, until an update shows which way round it is.
    adapter: Adapter | None
    is_embedding: bool
    store: Callable[["Holder"], None]  # Puts the weights and the adapter in their place.

    @classmethod
    def of_leaf(cls, path: str, leaf: Any, put: Callable[[Any], None]) -> "Holder | None":
        def store(holder: Holder) -> None:
            weights, adapter = holder.weights, holder.adapter
            put(weights if adapter is None else Adapted(weights, *adapter, holder.is_embedding))

        if isinstance(leaf, Adapted):
            folding = as_kernel(leaf).folding
            return cls([path], leaf.base, folding, leaf.adapter, leaf.is_embedding, store)
        if isinstance(leaf, Packed):
            return cls([path], leaf, as_kernel(leaf).folding, None, False, store)
        is_matrix = is_float_array(leaf) and leaf.ndim > 1
        return cls([path], leaf, None, None, False, store) if is_matrix else None

    @property
    def is_packed(self) -> bool:
        return isinstance(self.weights, Packed)

    @property
    def shape(self) -> tuple[int, ...]:
        """[*stack, K, N]."""
        shape: tuple[int, ...] = self.weights.shape
        if self.folding is None:
            return shape
        return shape[: -len(self.folding.shape)] + self.folding.folded_shape

    def take(self, updates: Mapping[Index, tuple[str, Update]]) -> None:
        """Sets the adapter from the named updates. A stack's other matrices get zeros."""
        if self.adapter is not None:
            raise ValueError(f"{self.paths[0]!r} has an adapter already; load into the base model")
        _, first = next(iter(updates.values()))
        self.folding = self.folding or self._guess_folding(first)
        *stack, k, n = self.shape
        rank = max(len(update.b) for _, update in updates.values())
        scale = max((update.scale for _, update in updates.values()), key=abs)
        a, b = np.zeros((*stack, k, rank), np.float32), np.zeros((*stack, rank, n), np.float32)
        rows, columns = self._orders()
        for index, (name, update) in updates.items():
            shapes = {(len(update.a), update.b.shape[1]), getattr(update.base, "shape", (k, n))}
            if shapes != {(k, n)} or (stack and update.base is not None):
                raise ValueError(
                    f"the adapter's {name!r} is for a matrix of {max(shapes - {(k, n)} or shapes)} "
                    f"inputs and outputs, but {self.paths[0]!r} has {self.shape}"
                )
            own = len(update.b)
            a[index][:, :own] = update.a[rows]
            b[index][:own] = update.b[:, columns] * (update.scale / scale if scale else 1)
            if update.base is not None:
                self._replace_weights(update.base[rows][:, columns])
        self.adapter = Adapter(jnp.asarray(a), jnp.asarray(b), scale)
        self.is_embedding = first.is_embedding

    def merge(self, format: Rule, key: jax.Array) -> None:
        adapter, self.adapter = self.adapter, None
        assert adapter is not None
        if self.is_packed:
            kernel = as_kernel(self.weights)
            self._set_kernel(merge_into(kernel, adapter, format, key, repr(self.paths[0])))
        else:
            update = adapter.scale * jnp.matmul(adapter.a, adapter.b, precision="highest")
            self._set_floats(self.weights + self._unfold(update))

    def updates(self) -> Iterator[tuple[Index, Update]]:
        """Those of the matrices that have an adapter."""
        assert self.adapter is not None
        a, b = (np.asarray(factor) for factor in self.adapter[:2])
        rows, columns = map(np.argsort, self._orders())
        for index in np.ndindex(self.shape[:-2]):
            if not index or a[index].any() or b[index].any():
                factors = a[index][rows], b[index][:, columns]
                yield index, Update(*factors, self.adapter.scale, self.is_embedding)

    def _guess_folding(self, update: Update) -> Folding:
        """Libraries store a matrix either way round."""
        shape, k, n = self.shape[-2:], len(update.a), update.b.shape[1]
        if shape == (k, n) == (n, k) and not update.is_embedding:
            raise ValueError(
                f"{self.paths[0]!r} is a square float matrix, so nothing says which of its axes is "
                "the input; pack it first, with a rule if pack leaves it out"
            )
        return Folding(shape, (1,) if shape == (n, k) else (0,))

    def _orders(self) -> tuple[np.ndarray, np.ndarray]:
        """PEFT's place for each input and output. Packing puts a sharded axis first."""
        folding = self.folding
        assert folding is not None

        def order(axes: Axes) -> np.ndarray:
            sizes = folding.sizes(sorted(axes))
            places = np.arange(math.prod(sizes)).reshape(sizes)
            return places.transpose([sorted(axes).index(axis) for axis in axes]).ravel()

        return order(folding.inputs), order(folding.outputs)

    def _replace_weights(self, matrix: np.ndarray) -> None:
        if not self.is_packed:
            self._set_floats(self._unfold(matrix))
            return
        old, name = as_kernel(self.weights), repr(self.paths[0])
        folding, sharding = Folding(matrix.shape, (0,)), sharding_of(old.matrix)
        new = pack_kernel_quietly(matrix, folding, old.scheme, name, sharding)
        self._set_kernel(dataclasses.replace(old, matrix=new.matrix))

    def _set_kernel(self, kernel: PackedKernel) -> None:
        """A bare QArray stays one."""
        if isinstance(self.weights, PackedKernel):
            self.weights = kernel
        else:
            self.weights = kernel.matrix if isinstance(self.weights, QArray) else kernel.matrix.mT

    def _set_floats(self, weights: jax.Array) -> None:
        is_placed = isinstance(self.weights, jax.Array) and self.weights.committed
        sharding = self.weights.sharding if is_placed else None
        self.weights = jax.device_put(weights.astype(self.weights.dtype), sharding)

    def _unfold(self, matrices: Any) -> jax.Array:
        assert self.folding is not None
        return self.folding.unfold(matrices)


def open_tree(tree: Any) -> tuple[list[Holder], Callable[[], Any]]:
    """Its holders, and a function that gives a copy with what they have stored."""
    paths, leaves, structure = flatten(tree)
    holders = (
        Holder.of_leaf(path, leaf, functools.partial(leaves.__setitem__, index))
        for index, (path, leaf) in enumerate(zip(paths, leaves, strict=True))
    )
    return list(filter(None, holders)), lambda: structure.unflatten(leaves)
