"""`gather` from a weight: it looks up rows of a table, or picks matrices from a stack."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._src.accelerate.digits import Digits, count, positions, rearrange, select, whole
from jaxq._src.accelerate.held import Held, channels_of_each, with_type
from jaxq._src.accelerate.program import Kind, Use
from jaxq._src.accelerate.steps.dots import Dot
from jaxq._src.accelerate.views import NeedsFloatError, Rows, View
from jaxq._src.accelerate.walk import Outcome, Site

_MISSING = -1  # The number of a row or a matrix whose index is out of range.


@dataclasses.dataclass(frozen=True)
class _Gather:
    """A gather that takes some axes whole. It can then be done on the numbers of their slices."""

    view: View
    out: Any  # The result's type.
    dimension_numbers: lax.GatherDimensionNumbers
    slice_sizes: tuple[int, ...]
    mode: lax.GatherScatterMode
    fill_value: Any

    @property
    def fills(self) -> bool:
        return self.mode == lax.GatherScatterMode.FILL_OR_DROP

    @functools.cached_property
    def kept(self) -> dict[int, int]:
        """The result's axis for each of the operand's that is taken whole."""
        numbers, sizes = self.dimension_numbers, self.slice_sizes
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        sliced = [axis for axis in range(len(sizes)) if axis not in dropped]
        pairs = zip(sliced, numbers.offset_dims, strict=True)
        return {axis: out for axis, out in pairs if sizes[axis] == self.view.shape[axis]}

    def within(self, digits: Digits) -> list[int] | None:
        """The axes that consist of `digits`, if they are all taken whole."""
        axes = [axis for axis, own in enumerate(self.view.axes) if set(own) & set(digits)]
        is_whole = set(self.view.digits_of(axes)) == set(digits) and set(axes) <= set(self.kept)
        return axes if is_whole else None

    def numbers(self, table: jax.Array, axes: Sequence[int], indices: jax.Array) -> jax.Array:
        """Gathers from `table`, which is like the view but has size 1 along `axes`."""
        sizes = [1 if a in axes else size for a, size in enumerate(self.slice_sizes)]
        found = lax.gather(
            table, indices, self.dimension_numbers, sizes, mode=self.mode, fill_value=_MISSING
        )
        return found.squeeze([self.kept[axis] for axis in axes])

    def result_axes(
        self, view: View, axes: Sequence[int], others: Sequence[Digits]
    ) -> tuple[Digits, ...]:
        """The result's digits: those of the view's `axes`, with `others` around them."""
        own, rest = {self.kept[axis]: view.axes[axis] for axis in axes}, iter(others)
        return tuple(own[axis] if axis in own else next(rest) for axis in range(self.out.ndim))

    def other_sizes(self, axes: Sequence[int]) -> list[int]:
        own = [self.kept[axis] for axis in axes]
        return [size for axis, size in enumerate(self.out.shape) if axis not in own]


def _gather(site: Site) -> Outcome:
    view, names = site.weight(), ("dimension_numbers", "slice_sizes", "mode", "fill_value")
    gather = _Gather(view, site.out, *(site.params[name] for name in names))
    if not view.packing:
        return Outcome(lambda *_: [], [_follow_float(gather)])
    if site.out.size and (axes := gather.within(view.inputs + view.channels)) is not None:
        return _pick_matrices(gather, axes)
    if (axes := gather.within(view.inputs)) is None:
        raise NeedsFloatError("it picks along the axes that the weight was packed to contract")
    site.uses.append(Use(view, Kind.LOOK_UP, "gather", view.inputs, view.channels))
    return Outcome(lambda *operands: [_look_up(gather, tuple(axes), *operands)])


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _look_up(gather: _Gather, axes: tuple[int, ...], *operands: Any) -> jax.Array:
    view = gather.view

    def look_up(held: Held, indices: jax.Array) -> jax.Array:
        ids = gather.numbers(_number_rows(view, held, axes), axes, indices)
        rows = held.scaled(_read_rows(view, held, ids), gather.out.dtype)
        if gather.fills:
            fill = jnp.nan if gather.fill_value is None else gather.fill_value
            rows = jnp.where((ids == _MISSING)[..., None], jnp.asarray(fill, rows.dtype), rows)
        others = [whole(-1 - axis, size) for axis, size in enumerate(ids.shape)]
        return rearrange(rows, [*others, view.inputs], gather.result_axes(view, axes, others))

    return with_type(gather.out, look_up, *operands)


def _follow_float(gather: _Gather) -> View:
    """Whether these are rows or matrices shows only where they are used."""
    view, axes = gather.view, list(gather.kept)
    across = view.digits_of(axis for axis in range(len(view.axes)) if axis not in axes)
    others = [whole(None, size) for size in gather.other_sizes(axes)]
    result = view.replace(axes=gather.result_axes(view, axes, others))
    if all(digit.axis is None for digit in across):
        return result
    rows = Rows("gather", view.digits_of(axes), across)
    return result.noting(indexed=view.notes.indexed + across, rows=rows)


def _pick_matrices(gather: _Gather, axes: list[int]) -> Outcome:
    view, shape = gather.view, gather.other_sizes(axes)
    fill = math.nan if gather.fill_value is None else gather.fill_value
    if gather.fills and fill != 0 and not math.isnan(fill):
        raise NeedsFloatError("it fills matrices with a number other than zero")

    def pick(held: Held, indices: jax.Array) -> list[Held]:
        table = lax.iota(jnp.int32, count(view.stack))
        ids = gather.numbers(rearrange(table, [view.stack], _emptied(view, axes)), axes, indices)
        held = held.restacked(view, [view.stack])

        def take(leaf: jax.Array) -> jax.Array:
            taken = jnp.take(leaf, ids, axis=0, mode="clip")
            if not gather.fills or not jnp.issubdtype(leaf.dtype, jnp.floating):
                return taken
            # The scales carry the filling to every weight.
            missing = jnp.expand_dims(ids == _MISSING, range(ids.ndim, taken.ndim))
            return jnp.where(missing, fill, taken)

        return [held._replace(matrices=jax.tree.map(take, held.matrices))]

    picked = view.over_stack(tuple(shape), {})
    others = [whole(axis, size) for axis, size in enumerate(shape)]
    return Outcome(pick, [picked.replace(axes=gather.result_axes(picked, axes, others))])


def one_hot_look_up(site: Site, dot: Dot) -> Outcome | None:
    """A product with one-hot rows as a look-up, unless the weight is packed for the product."""
    view, (x_axis,) = dot.view, dot.contracted[1 - dot.place]
    if view.packing and (set(dot.outputs) != set(view.inputs) or not view.channels):
        return None
    if not view.packing and not dot.merit()[1]:
        return None
    site.uses.append(Use(view, Kind.LOOK_UP, "one_hot", dot.outputs, dot.inputs))
    x_axes, out_axes, _ = dot.label_axes(site.inputs[1 - dot.place].aval.shape)
    tokens, out = [*x_axes[:x_axis], *x_axes[x_axis + 1 :]], site.out

    def look_up(*operands: Any) -> jax.Array:
        held, x = operands[dot.place], operands[1 - dot.place]
        ids = _number_rows(view, held, dot.free).ravel()[x.argmax(x_axis)]
        # An id out of range has a row of zeros.
        rows = jnp.where(x.any(x_axis)[..., None], _read_rows(view, held, ids), 0)
        return rearrange(held.scaled(rows, out.dtype), [*tokens, view.inputs], out_axes)

    return Outcome(lambda *operands: [with_type(out, look_up, *operands)])


def _number_rows(view: View, held: Held, axes: Sequence[int]) -> jax.Array:
    """`matrix * N + channel` for each row of the view, with size 1 along its `axes`."""
    numbers = positions(view.channels, held.offset(view, view.n_axis))[None]
    if view.stack:
        numbers += view.storage[-1] * lax.iota(jnp.int32, count(view.stack))[:, None]
    return rearrange(numbers, [view.stack, view.channels], _emptied(view, axes))


def _read_rows(view: View, held: Held, numbers: jax.Array) -> jax.Array:
    """[*numbers, inputs]."""
    if view.stack:
        matrix, channel = jnp.divmod(numbers, view.storage[-1])
        rows = channels_of_each(held.restacked(view, [view.stack]).matrices, channel)
        rows = jnp.take_along_axis(rows, matrix[None, ..., None], axis=0)[0]
    else:
        rows = held.restacked(view, []).matrices.channels(numbers)
    return select(rows, numbers.ndim, view.inputs, held.offset(view, view.k_axis))


def _emptied(view: View, axes: Sequence[int]) -> list[Digits]:
    return [() if axis in axes else digits for axis, digits in enumerate(view.axes)]


RULES = {"gather": _gather}
