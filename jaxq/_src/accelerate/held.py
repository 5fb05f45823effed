"""What a running program holds in place of a view, and how it reads the view from that."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._src.accelerate.digits import (
    Digits,
    along,
    count,
    flat,
    positions,
    rearrange,
    select,
)
from jaxq._src.accelerate.matrices import Matrices
from jaxq._src.accelerate.views import View


class Held(NamedTuple):
    matrices: Matrices
    # The traced parts of the offsets. Axes count from the end, which restacking leaves as it is.
    shifts: dict[int, jax.Array]
    scale: jax.Array | None = None

    def offset(self, view: View, axis: int) -> Any:
        shift = self.shifts.get(axis - len(view.storage))
        if shift is None:
            return view.offsets[axis]
        return shift + view.offsets[axis] if view.offsets[axis] else shift

    def restacked(self, view: View, groups: Sequence[Digits]) -> "Held":
        """What `view.restacked(groups)` is a view of. Only the matrices in `view` are kept."""
        stored = [along(axis, flat(groups)) for axis in range(view.k_axis)]
        if not stored and not groups:
            return self

        def restack(leaf: jax.Array) -> jax.Array:
            for axis, digits in enumerate(stored):
                leaf = select(leaf, axis, digits, self.offset(view, axis))
            return rearrange(leaf, stored, groups)

        shifts = {axis: shift for axis, shift in self.shifts.items() if axis >= -2}
        return Held(jax.tree.map(restack, self.matrices), shifts, self.scale)

    def scaled(self, array: jax.Array, dtype: Any) -> jax.Array:
        """Finishes a result that was computed from the matrices alone."""
        if self.scale is not None:
            array = array.astype(jnp.float32) * self.scale
        return lax.convert_element_type(array, dtype)

    def dequantize(self, view: View) -> jax.Array:
        """The float array. Matrices and channels outside the view are not read."""
        stack = [view.stack] if view.stack else []
        matrices = self.restacked(view, stack).matrices
        if count(view.channels) < view.storage[-1]:
            ids = positions(view.channels, self.offset(view, view.n_axis))
            weights = channels_of_each(matrices, ids).mT
        else:
            weights = matrices.dequantize(jnp.dtype(jnp.float32))
            weights = select(weights, len(stack) + 1, view.channels, self.offset(view, view.n_axis))
        weights = select(weights, len(stack), view.inputs, self.offset(view, view.k_axis))
        weights = self.scaled(weights, view.dtype)
        return rearrange(weights, [*stack, view.inputs, view.channels], view.axes)


def channels_of_each(matrices: Matrices, ids: jax.Array) -> jax.Array:
    """[*stack, *ids, K], for one matrix or a stack with one axis."""
    look_up = operator.methodcaller("channels", ids)
    rows: jax.Array = (look_up if len(matrices.shape) == 2 else jax.vmap(look_up))(matrices)
    return rows


def with_type(aval: Any, function: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    """Calls `function`, and gives its result the place on the mesh that `aval` has.

    Explicit axes would refuse some of the reshapes around a kernel, so XLA partitions the call.
    """
    mesh = aval.sharding.mesh
    if mesh.empty:
        return function(*arguments)
    avals = [aval, *map(jax.typeof, jax.tree.leaves(arguments))]
    if any(any(one.sharding.spec) for one in avals):
        auto = functools.partial(jax.sharding.auto_axes, axes=mesh.explicit_axes)
        with jax.sharding.use_abstract_mesh(mesh):
            result = jax.jit(auto(function, out_sharding=aval.sharding.spec))(*arguments)
    else:
        result = function(*arguments)
    return varying_like(result, aval)


def varying_like(array: jax.Array, aval: Any) -> jax.Array:
    """Under shard_map, `array` as one that differs between the same devices as `aval`."""
    varying = aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    typed: jax.Array = lax.pcast(array, tuple(varying), to="varying") if varying else array
    return typed
