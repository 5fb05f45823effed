"""Index arithmetic that follows an array through transposes, reshapes and slices.

An index along an axis is written as a number in mixed radix. Each of its digits moves along one
axis of the stored array, by some stride. A transpose permutes axes, a reshape regroups digits, and
a slice shortens a digit, so none of them has to touch the stored array.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# A model's layers are alike, so whatever is worked out for one is remembered for the next.
CACHE_SIZE = 4096


class Digit(NamedTuple):
    axis: int | None  # Of the stored array. None if it moves along none, as after a broadcast.
    stride: int
    size: int


Digits = tuple[Digit, ...]  # The most significant first. None of them has size 1.


def whole(axis: int | None, size: int) -> Digits:
    """The digits of an index that runs over all of `axis`."""
    return () if size == 1 else (Digit(axis, 0 if axis is None else 1, size),)


def count(digits: Iterable[Digit]) -> int:
    return math.prod([digit.size for digit in digits])


def flat(groups: Iterable[Digits]) -> Digits:
    return sum(groups, ())


@functools.lru_cache(CACHE_SIZE)
def along(axis: int, digits: Digits) -> Digits:
    """Those that move along a stored axis, in the order in which they are stored."""
    own = (digit for digit in digits if digit.axis == axis)
    return tuple(sorted(own, key=lambda digit: -abs(digit.stride)))


def merge(digits: Iterable[Digit]) -> Digits:
    """The fewest digits that visit the same elements in the same order."""
    merged: list[Digit] = []
    for digit in digits:
        if merged and merged[-1][:2] == (digit.axis, digit.stride * digit.size):
            merged[-1] = digit._replace(size=merged[-1].size * digit.size)
        else:
            merged.append(digit)
    return tuple(merged)


def regroup(digits: Iterable[Digit], shape: Sequence[int]) -> tuple[Digits, ...] | None:
    """The digits of each axis after a reshape, or None if an axis would end inside a digit."""
    pending = list(merge(digits))
    groups = []
    for size in shape:
        group: list[Digit] = []
        while (missing := size // count(group)) > 1:
            digit = pending.pop(0)
            if missing % digit.size:
                rest, remainder = divmod(digit.size, missing)
                if remainder:
                    return None
                pending.insert(0, digit._replace(size=rest))
                digit = Digit(digit.axis, digit.stride * rest, missing)
            group.append(digit)
        groups.append(tuple(group))
    return tuple(groups)


def positions(digits: Digits, offset: Any) -> jax.Array:
    """The places along one stored axis that its digits visit."""
    if is_run(digits):
        return lax.add(
            lax.iota(jnp.int32, count(digits)), lax.convert_element_type(offset, jnp.int32)
        )
    found = jnp.full(1, offset, jnp.int32)
    for digit in merge(digits):
        found = (found[:, None] + digit.stride * lax.iota(jnp.int32, digit.size)[None]).ravel()
    return found


def select(array: jax.Array, axis: int, digits: Digits, offset: Any) -> jax.Array:
    """Keeps only `positions(digits, offset)` of an axis. The offset may be traced."""
    if not is_run(digits):
        return jnp.take(array, positions(digits, offset), axis, mode="clip")
    size = count(digits)
    if size == array.shape[axis]:
        return array
    if isinstance(offset, int):
        return lax.slice_in_dim(array, offset, offset + size, axis=axis)
    return lax.dynamic_slice_in_dim(array, offset, size, axis, allow_negative_indices=False)


def spread(array: jax.Array, digits: Digits, offset: Any, size: int) -> jax.Array:
    """The inverse of `select` for the last axis, which gets zeros in the other places."""
    if is_run(digits) and array.shape[-1] == size:
        return array
    if is_run(digits) and isinstance(offset, int):
        return jnp.pad(
            array, [(0, 0)] * (array.ndim - 1) + [(offset, size - offset - count(digits))]
        )
    zeros = jnp.zeros_like(array, shape=(*array.shape[:-1], size))
    return zeros.at[..., positions(digits, offset)].set(array, unique_indices=True)


def rearrange(array: jax.Array, have: Sequence[Digits], want: Sequence[Digits]) -> jax.Array:
    """Reorders the digits of the leading axes. The array is repeated along those that it lacks."""
    present = list(flat(have))
    # Digits that move along no axis may be equal, so each gets a stride to tell it by.
    wanted = tuple(
        digit._replace(stride=place) if digit.axis is None else digit
        for place, digit in enumerate(flat(want))
    )
    rest = array.shape[len(have) :]
    if tuple(present) != wanted:
        missing = [digit for digit in wanted if digit not in present]
        array = lax.reshape(array, (*(digit.size for digit in present), *rest))
        if missing:
            array = lax.broadcast(array, [digit.size for digit in missing])
        order = [(missing + present).index(digit) for digit in wanted]
        array = lax.transpose(array, (*order, *range(len(order), array.ndim)))
    return lax.reshape(array, (*map(count, want), *rest))


def is_run(digits: Digits) -> bool:
    """Whether they visit neighbouring elements, in order, along each stored axis."""
    return all(digit.stride == 1 for digit in merge(digits))
