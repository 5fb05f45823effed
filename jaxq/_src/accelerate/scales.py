"""`Scales`: what can be trained of packed weights without changing their codes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax

from jaxq._src.accelerate.adapters import Adapted
from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.leaves import Packed, as_kernel, flatten
from jaxq._src.array.qarray import QArray, check_qarray
from jaxq._src.array.rescaled import Changes, Rescaled

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Scales:
    """Changes to the scales and level tables of a tree's packed leaves, as a pytree to train.

    Its arrays are float32 and relative, so that one learning rate suits all of them.
    """

    changes: dict[str, Changes]
    # For each packed leaf, its key in `changes`. Leaves that were one array share it.
    keys: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> Self:
        """Zeros, which change nothing."""
        first: dict[int, str] = {}
        changes, keys = {}, []
        for path, leaf in zip(*flatten(tree)[:2], strict=True):
            if isinstance(leaf, Packed):
                check_qarray(qw := as_kernel(leaf).matrix, f"leaf {path!r}")
                keys.append(first.setdefault(id(qw.codes), path))
                if keys[-1] not in changes:
                    changes[path] = Changes.none_for(qw)
        if not changes:
            raise ValueError("the tree has no packed leaf, so it has no scales to train")
        return cls(changes, tuple(keys))

    def attach(self, tree: Tree) -> Tree:
        """`tree` with these changes, for `accelerate`, `matmul` or jaxq's layers under `grad`."""
        return self._replace(tree, lambda rescaled: rescaled)

    def merge(self, tree: Tree) -> Tree:
        """`tree` with these changes in its own scales: of the same format, size and speed."""

        def merged(rescaled: Rescaled) -> QArray:
            def placed(new: jax.Array, old: Any) -> jax.Array:
                is_placed = not isinstance(old, jax.core.Tracer) and getattr(
                    old, "committed", False
                )
                return jax.device_put(new, old.sharding) if is_placed else new

            old = rescaled.base
            new: QArray = jax.tree.map(placed, rescaled.merged(), old)
            return dataclasses.replace(new, codes=old.codes)  # So that they are held once.

        return self._replace(tree, merged)

    def _replace(self, tree: Tree, convert: Callable[[Rescaled], Any]) -> Tree:
        paths, leaves, structure = flatten(tree)
        packed = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Packed)]
        if len(packed) != len(self.keys):
            raise ValueError(
                f"these scales are for {len(self.keys)} packed leaves, and not for {len(packed)}"
            )
        done: dict[str, Any] = {}
        for index, key in zip(packed, self.keys, strict=True):
            check_qarray(qw := as_kernel(leaves[index]).matrix, f"leaf {paths[index]!r}")
            if _shapes(self.changes[key]) != _shapes(jax.eval_shape(Changes.none_for, qw)):
                raise ValueError(
                    f"leaf {paths[index]!r} is {qw!r}, but these scales were made for another"
                )
            if key not in done:
                done[key] = convert(Rescaled(qw, self.changes[key]))
            leaves[index] = _holding(leaves[index], done[key])
        result: Tree = structure.unflatten(leaves)
        return result


def _shapes(changes: Changes) -> list[tuple[int, ...] | None]:
    return [None if part is None else part.shape for part in changes]


def _holding(leaf: Packed, matrix: Any) -> Any:
    """The same kind of leaf, around another matrix."""
    if isinstance(leaf, Adapted):
        return dataclasses.replace(leaf, base=_holding(leaf.base, matrix))
    if isinstance(leaf, QArray):
        return matrix
    if isinstance(leaf, PackedKernel) or isinstance(matrix, Rescaled):
        return dataclasses.replace(as_kernel(leaf), matrix=matrix)
    return matrix.mT
