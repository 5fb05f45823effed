"""Chooses the axes along which to pack a float leaf, from the places where it is used."""

import math
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from jaxq._src.accelerate.digits import Digit, Digits, along, flat
from jaxq._src.accelerate.program import Kind, Use
from jaxq._src.ops.contraction import Folding

Role = Literal["stack", "input", "output"]

# A matrix with a shorter side, or fewer weights, gains nothing: tiles are padded beyond that.
_LEAST_SIDE, _LEAST_SIZE = 32, 2048


class _Part(NamedTuple):
    """An axis of the leaf, or one of those that it is split into."""

    size: int
    role: Role
    is_sharded: bool


def choose_folding(uses: Sequence[Use], sharded_axes: Collection[int]) -> Folding | None:
    """The folding that suits the products and look-ups in `uses` best."""
    sharded = flat(use.view.notes.sharded for use in uses)

    def foldings(cuts_inputs: bool) -> list[Folding | None]:
        return [_fold_for(use, sharded, sharded_axes, cuts_inputs) for use in uses]

    # Slices of K that are all alike, such as the experts of [E * F, D], become a stack.
    candidates = foldings(cuts_inputs=True)
    if len(set(candidates)) > 1 or candidates[0] is None or is_tiny(candidates[0]):
        candidates = foldings(cuts_inputs=False)
    found = [(folding, use) for folding, use in zip(candidates, uses, strict=True) if folding]
    if not found:
        return None
    # A look-up can only read along K, and a gradient's product works either way round.
    first = max(found, key=lambda pair: (not is_tiny(pair[0]), pair[1].kind is Kind.LOOK_UP))[0]
    alike = [folding for folding, _ in found if _input_axes(folding) == _input_axes(first)]
    # A stack can play any part in a product, so the folding with the most matrices suits all.
    return min(alike, key=lambda one: (is_tiny(one), math.prod(one.folded_shape[-2:])))


def is_tiny(folding: Folding) -> bool:
    k, n = folding.folded_shape[-2:]
    return min(k, n) < _LEAST_SIDE or k * n < _LEAST_SIZE


def default_folding(shape: tuple[int, ...]) -> Folding:
    """For a leaf that a rule packs though it is never multiplied, such as a convolution's."""
    if len(shape) == 1:
        return Folding(shape, (0,), split=(*shape, 1))
    axes = range(len(shape))
    return Folding(shape, tuple(axes[:-1] if shape[-1] >= shape[0] else axes[1:]))


def _input_axes(folding: Folding) -> tuple[int, set[int]]:
    """K, and its axes counted from the end, which is the same under any stack."""
    return folding.folded_shape[-2], {axis - len(folding.split_shape) for axis in folding.inputs}


def _fold_for(
    use: Use, sharded: Digits, sharded_axes: Collection[int], cuts_inputs: bool
) -> Folding | None:
    view = use.view
    roles: dict[Digit, Role] = dict.fromkeys(view.notes.indexed, "stack")
    if use.kind is not Kind.LOOK_UP:
        roles |= dict.fromkeys(flat(view.axes), "stack")
    roles |= dict.fromkeys(use.inputs, "input")
    roles |= dict.fromkeys(use.outputs, "output")
    axes = []
    for axis, size in enumerate(view.storage):
        # From each of these strides up to the next, the axis plays one part.
        starts = {abs(digit.stride): roles[digit] for digit in roles if digit.axis == axis}
        ends = {digit.stride * digit.size for digit in along(axis, sharded)}
        if cuts_inputs and not ends and (inputs := along(axis, use.inputs)):
            end = inputs[0].stride * inputs[0].size
            is_aligned = view.offsets[axis] % end == 0 and axis not in view.shifted
            if max(starts) < end < size and is_aligned:
                starts[end] = "stack"
        if axis in sharded_axes:
            ends.add(size)
        if (parts := _cut(size, starts, ends)) is None:
            return None
        axes.append(parts)
    return _assemble(view.storage, axes)


def _cut(size: int, starts: dict[int, Role], sharded_ends: set[int]) -> list[_Part] | None:
    """Splits an axis where its role changes, and above each sharded digit."""
    parts = []
    role, start = starts[min(starts)] if starts else "stack", 1
    for stride in sorted({*starts, *sharded_ends, size}):
        following = starts.get(stride, role)
        if stride == size or following != role or stride in sharded_ends:
            if stride % start or stride > size:
                return None
            parts.append(_Part(stride // start, role, stride in sharded_ends))
            role, start = following, stride
    return parts[::-1]


def _assemble(shape: tuple[int, ...], axes: list[list[_Part]]) -> Folding | None:
    # Leading axes stay outside the folding, where `scan` and `vmap` over the leaf can drop them.
    while len(axes) > 1 and [part.role for part in axes[0]] == ["stack"]:
        shape, axes = shape[1:], axes[1:]
    parts = [part for axis in axes for part in axis]

    def having(role: Role) -> tuple[int, ...]:
        """With a sharded axis first, since a shard must be a run of K or of N."""
        found = [axis for axis, part in enumerate(parts) if part.role == role]
        return tuple(sorted(found, key=lambda axis: role == "stack" or not parts[axis].is_sharded))

    inputs, outputs = having("input"), having("output")
    if not inputs or not outputs:
        return None
    split = tuple(part.size for part in parts)
    first_output = None if outputs[0] == min(outputs) else outputs[0]
    return Folding(shape, inputs, having("stack"), None if split == shape else split, first_output)
