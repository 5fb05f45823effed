"""The functions of a QArray that also take what `pack` gives, by the float arrays' axes."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxq._src.accelerate.adapters import Adapted
from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.leaves import Packed, as_kernel, open_leaf, unfold_spec
from jaxq._src.array import codes
from jaxq._src.array import sharding as of_qarray
from jaxq._src.array.qarray import QArray
from jaxq._src.quantize.patterns import path_of
from jaxq._src.runtime.meshes import constrain

Tree = TypeVar("Tree")


def dequantize(qw: QArray | PackedKernel, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The float array that a QArray [..., K, N], or a leaf that `pack` made, stands for."""
    if isinstance(qw, PackedKernel):
        return qw.folding.unfold(codes.dequantize(qw.matrix, dtype))
    return codes.dequantize(qw, dtype)


def shard(qw: Tree, sharding: Any) -> Tree:
    """Places `qw` as `jax.device_put` would place the float arrays that it stands for.

    Shards must be whole tiles: any other split is refused, with the sizes that would work. If one
    ends inside a group of 128, the result holds the same weights in groups of 64. sub1 cannot be
    split along K.

    Args:
        qw: a QArray, a leaf that `pack` made, or a tree with such leaves. Its arrays may be traced,
            or ShapeDtypeStructs, except where sub1 is first split along N, which moves its codes.
        sharding: a NamedSharding over the axes of `qw.shape`, a PartitionSpec for the mesh of
            `jax.set_mesh`, or any sharding that splits nothing. For a tree, a tree of these, or a
            prefix of one, in which None leaves a leaf where it is.
    """

    def of_float(array: Any, where: Any) -> Any:
        if isinstance(where, jax.P):
            where = NamedSharding(of_qarray.current_mesh(array), where)
        place = constrain if isinstance(where, NamedSharding) else jax.device_put
        return place(array, where)

    return _by_float_axes(of_qarray.shard, of_float, qw, sharding)


def leaf_specs(qw: Tree, spec: Any, mesh: Mesh | AbstractMesh | None = None) -> Tree:
    """`qw` with PartitionSpecs for arrays, which split it as `spec` would split the float arrays.

    It serves as `in_specs` or `out_specs` of `jax.shard_map`, and as `jax.jit`'s shardings.

    Args:
        qw: as in `shard`. It may be abstract.
        spec: over the axes of `qw.shape`. For a tree, a tree of these, or a prefix of one.
        mesh: if given, the split is checked as in `shard`. Otherwise a bad one is refused later,
            by `shard_map` or `matmul`, in terms of the leaves.
    """
    return _by_float_axes(
        lambda matrix, own: of_qarray.leaf_specs(matrix, own, mesh), lambda _, own: own, qw, spec
    )


def sharding_of(qw: QArray | PackedKernel) -> NamedSharding | None:
    """The sharding over the axes of `qw.shape`, or None if it is not known to lie on a mesh."""
    if not isinstance(qw, PackedKernel):
        return of_qarray.sharding_of(qw)
    found = of_qarray.sharding_of(qw.matrix)
    return found and unfold_spec(open_leaf(qw, "qw").view, found)


def _by_float_axes(
    of_matrix: Callable[[Any, Any], Any], of_float: Callable[[Any, Any], Any], tree: Tree, how: Any
) -> Tree:
    """Calls a function on each leaf and its sharding or spec, folded as the leaf is."""
    if isinstance(tree, QArray) or jax.tree_util.all_leaves([tree]):
        single: Tree = of_matrix(tree, how)
        return single

    def on_leaf(path: Any, leaf: Any, where: Any) -> Any:
        if isinstance(leaf, Adapted):
            a = of_float(leaf.lora_a, _folded(where, as_kernel(leaf), whole=-1))
            b = of_float(leaf.lora_b, _folded(where, as_kernel(leaf), whole=-2))
            base = on_leaf(path, leaf.base, where)
            return dataclasses.replace(leaf, base=base, lora_a=a, lora_b=b)
        try:
            if not isinstance(leaf, Packed):
                return of_float(leaf, where) if hasattr(leaf, "shape") else leaf
            kernel = as_kernel(leaf)
            qw = of_matrix(kernel.matrix, _folded(where, kernel))
        except ValueError as error:
            raise ValueError(f"leaf {path_of(path)!r}: {error}" if path else error) from None
        if kernel is leaf:
            return dataclasses.replace(kernel, matrix=qw)
        return qw if isinstance(leaf, QArray) else qw.mT

    def on_subtree(root: Any, where: Any, subtree: Any) -> Any:
        if where is None:
            return subtree
        return jax.tree.map_with_path(
            lambda path, leaf: on_leaf(root + path, leaf, where),
            subtree,
            is_leaf=lambda node: isinstance(node, Packed),
        )

    mapped: Tree = jax.tree.map_with_path(on_subtree, how, tree, is_leaf=lambda node: node is None)
    return mapped


def _folded(where: Any, kernel: PackedKernel, whole: int | None = None) -> Any:
    """For the kernel's matrices, or for an adapter's factor, whose rank is the axis `whole`."""
    if isinstance(where, NamedSharding):
        return where.update(spec=_folded(where.spec, kernel, whole))
    if not isinstance(where, jax.P):
        return where
    if len(where) > kernel.ndim:
        raise ValueError(f"{where} has more entries than the shape {kernel.shape} has axes")
    spec = kernel.folding.fold_spec(where, kernel.ndim)
    return jax.P(*(None if axis == whole else names for axis, names in enumerate(spec, -len(spec))))
