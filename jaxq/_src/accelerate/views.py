"""What is known, before anything runs, about an array that is a weight in another arrangement."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxq._src.accelerate.digits import Digit, Digits, along, count, flat, merge, regroup, whole
from jaxq._src.accelerate.matrices import FusionKind


class NeedsFloatError(Exception):
    """An operation cannot work on packed weights. The message, if there is one, says why."""


class Packing(NamedTuple):
    """The facts about a packed leaf that its shape does not give."""

    blocks: tuple[int, int]  # The most shards that K and N can be split into.
    is_table: bool  # Whether each of its rows is a channel.
    layout: Hashable  # Equal for the leaves that can be stacked.
    kind: FusionKind | None
    has_adapter: bool = False  # Which, unlike packed weights, has a gradient.


class Rows(NamedTuple):
    """A look-up in a float leaf."""

    operation: str
    within: Digits  # Those that run along a row.
    across: Digits  # Those that chose it.


class Notes(NamedTuple):
    """What has been done to a float leaf, as far as that bears on how it should be packed."""

    indexed: Digits = ()  # By a loop, or by a traced index.
    sharded: Digits = ()  # By shard_map.
    rows: Rows | None = None


@dataclasses.dataclass(frozen=True)
class View:
    """An array whose elements are some of a leaf's, perhaps cast and times a scalar.

    A packed leaf is stored as [*stack, K, N]. A float one, which `pack` follows to see how it is
    used, is stored in its own shape.
    """

    names: tuple[str, ...] = dataclasses.field(compare=False)  # Several after `jnp.stack`.
    storage: tuple[int, ...]
    axes: tuple[Digits, ...]
    offsets: tuple[int, ...]  # Of the first element, along each stored axis.
    dtype: np.dtype
    packing: Packing | None = None
    shifted: frozenset[int] = frozenset()  # The stored axes whose offset has a traced part.
    is_scaled: bool = False
    notes: Notes = dataclasses.field(default_factory=Notes)

    @classmethod
    def of_float(cls, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Self:
        axes = tuple(whole(axis, size) for axis, size in enumerate(shape))
        return cls((name,), shape, axes, (0,) * len(shape), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(count, self.axes))

    @property
    def k_axis(self) -> int:
        return len(self.storage) - 2

    @property
    def n_axis(self) -> int:
        return len(self.storage) - 1

    @property
    def inputs(self) -> Digits:
        return along(self.k_axis, flat(self.axes))

    @property
    def channels(self) -> Digits:
        return along(self.n_axis, flat(self.axes))

    @property
    def stack(self) -> Digits:
        return flat([along(axis, flat(self.axes)) for axis in range(self.k_axis)])

    def digits_of(self, axes: Iterable[int]) -> Digits:
        return flat(self.axes[axis] for axis in axes)

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)  # Much faster than `dataclasses.replace`.

    def noting(self, **changes: Any) -> Self:
        return self if self.packing else self.replace(notes=self.notes._replace(**changes))

    def with_axis(self, axis: int, digits: Digits) -> Self:
        return self.replace(axes=(*self.axes[:axis], digits, *self.axes[axis + 1 :]))

    def keeping(self, axes: Iterable[int]) -> Self:
        """A transpose, or a squeeze."""
        return self.replace(axes=tuple(self.axes[axis] for axis in axes))

    def reshaped(self, shape: Sequence[int]) -> Self:
        if (axes := regroup(flat(self.axes), shape)) is None:
            raise NeedsFloatError("its new axes cut across the old ones")
        return self.replace(axes=axes)

    def sliced(self, axis: int, start: int, size: int, step: int = 1) -> Self:
        digits = merge(self.axes[axis])
        if size == count(digits):
            return self
        if size == 0:
            raise NeedsFloatError
        major, minor = digits[0], digits[1:]
        inner = count(minor)
        first, within = divmod(start, inner)
        moved = self._moved(major, first)
        if within + (size - 1) * step < inner:
            return moved.with_axis(axis, minor).sliced(axis, within, size, step)
        if within or size % inner or (minor and step != 1):
            raise NeedsFloatError("it cuts across axes that a reshape has merged")
        return moved.with_axis(
            axis, (Digit(major.axis, major.stride * step, size // inner), *minor)
        )

    def reversed(self, axis: int) -> Self:
        view = self
        for digit in self.axes[axis]:
            view = view._moved(digit, digit.size - 1)
        return view.with_axis(axis, tuple(d._replace(stride=-d.stride) for d in self.axes[axis]))

    def restacked(self, groups: Sequence[Digits]) -> Self:
        """The same array, once each group of the stack's digits is a stored axis."""
        renamed = {
            digit: Digit(axis, count(group[place + 1 :]), digit.size)
            for axis, group in enumerate(groups)
            for place, digit in enumerate(group)
        }
        return self.over_stack(tuple(map(count, groups)), renamed)

    def over_stack(self, stack: tuple[int, ...], renamed: dict[Digit, Digit]) -> Self:
        """The view of another stack of such matrices, given what its stack's digits become."""
        growth = len(stack) - self.k_axis

        def convert(digit: Digit) -> Digit:
            if digit.axis is not None and digit.axis >= self.k_axis:
                return digit._replace(axis=digit.axis + growth)
            return renamed.get(digit, digit)

        return self.replace(
            storage=stack + self.storage[-2:],
            axes=tuple(tuple(map(convert, digits)) for digits in self.axes),
            offsets=(0,) * len(stack) + self.offsets[-2:],
            shifted=frozenset(axis + growth for axis in self.shifted if axis >= self.k_axis),
        )

    def stacked(self, length: int, axis: int) -> Self:
        """`jnp.stack` of such views, over their matrices stacked along a new first axis."""
        if self.shifted or self.is_scaled:
            raise NeedsFloatError
        view, new = self, whole(None, length)
        if self.packing:
            renamed = {digit: digit._replace(axis=(digit.axis or 0) + 1) for digit in self.stack}
            view = self.over_stack((length, *self.storage[:-2]), renamed)
            view, new = view.replace(offsets=(0, *self.offsets)), whole(0, length)
        return view.replace(axes=(*view.axes[:axis], new, *view.axes[axis:]))

    def _moved(self, digit: Digit, steps: int) -> Self:
        if digit.axis is None:
            return self
        offsets = list(self.offsets)
        offsets[digit.axis] += steps * digit.stride
        return self.replace(offsets=tuple(offsets))
