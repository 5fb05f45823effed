"""The leaves of a tree of parameters, and the float array that a packed one stands for."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxq._src.accelerate.adapters import Adapted, AdaptedMatrices
from jaxq._src.accelerate.digits import CACHE_SIZE, Digit, Digits, count, flat, regroup
from jaxq._src.accelerate.held import Held
from jaxq._src.accelerate.kernels import Kernel, PackedKernel
from jaxq._src.accelerate.matrices import Matrices, PackedMatrices, RescaledMatrices
from jaxq._src.accelerate.views import Packing, View
from jaxq._src.array.qarray import QArray, check_qarray
from jaxq._src.array.rescaled import Rescaled
from jaxq._src.array.transposed import Transposed
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize.patterns import path_of
from jaxq._src.runtime.meshes import MeshAxes, count_shards, mesh_axes

Packed = QArray | Transposed | Rescaled | PackedKernel | Adapted
Array = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def flatten(tree: Any) -> tuple[list[str], list[Any], Any]:
    """The leaves' paths, the leaves, among which a packed weight is one, and the structure."""
    pairs, structure = jax.tree.flatten_with_path(tree, lambda n: isinstance(n, Packed | Kernel))
    return [path_of(keys) for keys, _ in pairs], [leaf for _, leaf in pairs], structure


def is_float_array(leaf: Any) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jnp.floating)


class Opened(NamedTuple):
    """A packed leaf, as the walk and a running program take it."""

    view: View
    held: Held
    aval: Any  # The type of the float array.


def open_leaf(leaf: Packed, name: str) -> Opened:
    if isinstance(leaf, Adapted):
        return _with_adapter(open_leaf(leaf.base, name), leaf)
    kernel = as_kernel(leaf)
    matrices: Any = kernel.matrix
    if isinstance(matrices, Rescaled):
        matrices = RescaledMatrices(matrices, kernel.activations)
    elif not isinstance(matrices, Matrices):
        matrices = PackedMatrices(matrices, kernel.activations)
    parts, structure = jax.tree.flatten(matrices)
    types = tuple(map(jax.typeof, parts))
    try:
        # A bare QArray has no type of its own: as in `x @ qw`, it takes that of x.
        view, aval = _describe(structure, types, kernel.folding, kernel.dtype, kernel is not leaf)
    except (TypeError, ValueError) as error:
        raise type(error)(f"the packed leaf {name!r} is malformed: {error}") from None
    return Opened(view.replace(names=(name,)), Held(matrices, {}), aval)


@functools.lru_cache(CACHE_SIZE)
def _describe(
    structure: Any, types: tuple[Any, ...], folding: Folding, dtype: Any, is_weak: bool
) -> tuple[View, Any]:
    matrices = structure.unflatten(types)
    if isinstance(matrices, PackedMatrices):
        check_qarray(matrices.qw)
    storage, layout = matrices.shape, (structure, tuple(part.shape for part in types))
    packing = Packing(matrices.blocks, folding.is_table, layout, matrices.kind)
    view = View(
        (), storage, _unfold(folding, storage), (0,) * len(storage), np.dtype(dtype), packing
    )
    return view, _type_of(view, matrices, is_weak)


def _with_adapter(base: Opened, leaf: Adapted) -> Opened:
    matrices, packing = AdaptedMatrices(base.held.matrices, *leaf.adapter), base.view.packing
    assert packing is not None
    layout = packing.layout, leaf.lora_b.shape, leaf.lora_scale
    view = base.view.replace(packing=packing._replace(layout=layout, kind=None, has_adapter=True))
    return Opened(view, Held(matrices, {}), base.aval)


def as_kernel(leaf: Packed) -> PackedKernel:
    """Without any adapter."""
    if isinstance(leaf, Adapted):
        return as_kernel(leaf.base)
    if isinstance(leaf, PackedKernel):
        return leaf
    inputs = (1,) if isinstance(leaf, Transposed) else (0,)
    qw: Any = leaf.mT if isinstance(leaf, Transposed) else leaf
    return PackedKernel(qw, Folding(leaf.shape[-2:], inputs), leaf.dtype, None)


def _unfold(folding: Folding, storage: tuple[int, ...]) -> tuple[Digits, ...]:
    """The digits of the kernel's axes. Inside shard_map, `storage` is only a shard's."""
    depth = len(storage) - len(folding.folded_shape)
    if depth < 0:
        raise ValueError(_misfit(folding, storage))
    parts = [*((axis,) for axis in folding.batch), folding.inputs, folding.outputs]
    digits: dict[int, Digits] = {}
    for stored, axes in enumerate(parts, depth):
        for place, axis in enumerate(axes):
            stride = math.prod(folding.sizes(axes[place + 1 :]))
            size = folding.split_shape[axis]
            digits[axis] = (Digit(stored, stride, size),) if size > 1 else ()
    leading = tuple((Digit(axis, 1, size),) for axis, size in enumerate(storage[:depth]))
    own = regroup(flat(digits[axis] for axis in sorted(digits)), folding.shape)
    assert own is not None

    def fitted(digit: Digit) -> Digit:
        assert digit.axis is not None
        if (
            digit.axis >= depth
            and digit.stride * digit.size < folding.folded_shape[digit.axis - depth]
        ):
            return digit
        return digit._replace(size=storage[digit.axis] // digit.stride)

    fit = (map(fitted, group) for group in leading + own)
    axes_of_leaf = tuple(tuple(digit for digit in group if digit.size != 1) for group in fit)
    if count(flat(axes_of_leaf)) != math.prod(storage):
        raise ValueError(_misfit(folding, storage))
    return axes_of_leaf


def _misfit(folding: Folding, storage: tuple[int, ...]) -> str:
    return (
        f"it stands for an array of shape {folding.shape}, but its matrices "
        f"have shape {storage}; only its leading axes can be sliced outside accelerate"
    )


def _type_of(view: View, matrices: Matrices, weak_type: bool) -> Any:
    first = jax.tree.leaves(matrices)[0]
    sharding = first.sharding.update(spec=jax.P(*[None] * len(view.axes)))
    if isinstance(matrices, PackedMatrices) and any(first.sharding.spec):
        stored = matrices.qw._logical_spec(first.sharding.spec)
        sharding = unfold_spec(view, sharding.update(spec=stored))
    return first.update(shape=view.shape, dtype=view.dtype, weak_type=weak_type, sharding=sharding)


def unfold_spec(view: View, sharding: NamedSharding) -> NamedSharding:
    """A sharding of the matrices -> one of the float array, as far as there is such a one."""
    stored = mesh_axes(sharding.spec, len(view.storage))
    spec: list[MeshAxes | None] = [None] * len(view.axes)
    for axis, digits in enumerate(view.axes):
        if digits and (major := digits[0]).axis is not None:
            leads = major.stride * major.size == view.storage[major.axis]
            if leads and major.size % count_shards(stored[major.axis], sharding.mesh) == 0:
                spec[axis] = stored[major.axis] or None
    return sharding.update(spec=jax.P(*spec))
