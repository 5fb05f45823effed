"""Chooses each matrix's format and group size, for the least loss within a mean size."""

import collections
import dataclasses
import glob
import heapq
import math
import numbers
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxq._src.formats import get_format
from jaxq._src.formats.layout import GROUP_SIZES, PER_CHANNEL, TileFormat
from jaxq._src.quantize.estimates import Sensitivity, estimate_errors, packed_bits
from jaxq._src.quantize.patterns import layer_of
from jaxq._src.quantize.rules import Policy, Scheme

Key = TypeVar("Key", bound=Hashable)

_FORMATS = "int2", "int3", "int4", "lut4", "int5", "int6", "int8"
# The share of the loss that is put down to plain error, for what the samples failed to reach.
_PLAIN_SHARE = 0.02
_FUSED_NAMES = {
    "attention": re.compile(r"(attn_|w|to_)?([qkv]|query|key|value)(_proj|_lin)?"),
    "mlp": re.compile(r"(ffn_)?(gate|up)(_proj|_exps)?|w[13]|wi_[01]"),
}


class Item(NamedTuple):
    """A matrix, or a stack of them, that counts towards the budget."""

    path: str
    shape: tuple[int, ...]  # [*stack, K, N]
    scheme: Scheme  # The budget chooses another where this is the policy's default.
    matrices: Callable[[], Iterable[Any]]  # Gives each one's weights [K, N].
    sensitivity: Sensitivity | None = None


def check_bits(bits: float | None, default: Scheme) -> None:
    if bits is None:
        return
    if isinstance(bits, bool) or not isinstance(bits, numbers.Real) or not 0 < bits < math.inf:
        raise ValueError(f"bits must be a positive number, the mean size of a weight; got {bits!r}")
    if default.plain != Scheme.create("int4"):
        raise ValueError(
            f"bits chooses each format and group size, so it cannot go with {default.plain}; "
            "fix a layer's with a rule"
        )


class _Problem(NamedTuple):
    schemes: list[Scheme]
    groups: list[list[Any]]  # The keys of the items that get one scheme.
    sizes: np.ndarray  # In bits: [groups, schemes]
    budget: float  # For those.


def check_within(
    bits: float, policy: Policy, items: Mapping[Key, Item], shared: Iterable[Collection[Key]]
) -> _Problem:
    """Raises unless the budget can be met."""
    free = [key for key, item in items.items() if policy.is_default(item.scheme)]
    if not free:
        raise ValueError("bits has nothing to choose, since no matrix is left to it by the rules")
    schemes, groups = _candidates(policy.default), _join(free, shared)
    weights = sum(math.prod(item.shape) for item in items.values())
    fixed = sum(_fixed_bits(item) for item in items.values() if not policy.is_default(item.scheme))
    each = {key: [packed_bits(items[key].shape, scheme) for scheme in schemes] for key in free}
    sizes = np.array([np.sum([each[key] for key in group], axis=0) for group in groups])
    if (least := fixed + sizes.min(axis=1).sum()) > bits * weights:
        raise ValueError(
            f"bits={bits} cannot be met: the smallest mean size of these matrices, with their "
            f"scales and the rules, is {math.ceil(1000 * least / weights) / 1000:g} bits"
        )
    return _Problem(schemes, groups, sizes, bits * weights - fixed)


def choose_within(
    bits: float, policy: Policy, items: Mapping[Key, Item], shared: Iterable[Collection[Key]]
) -> dict[Key, Scheme]:
    """For the items that no rule decides. Those in one set of `shared` get one scheme."""
    schemes, groups, sizes, budget = check_within(bits, policy, items, shared)
    free = [key for group in groups for key in group]
    losses = dict(zip(free, _estimate([items[key] for key in free], schemes), strict=True))
    chosen = _spend(budget, sizes, np.array([sum(losses[key] for key in g) for g in groups]))
    found = {key: schemes[c] for group, c in zip(groups, chosen, strict=True) for key in group}
    return {key: found[key] for key in items if key in found}


def fused_by_name(paths: Mapping[Key, str]) -> list[list[Key]]:
    """Without a trace: a module's q, k and v, and its gate and up."""
    groups = collections.defaultdict(list)
    for key, path in paths.items():
        module, _, name = layer_of(path).rpartition("/")
        for kind, pattern in _FUSED_NAMES.items():
            if pattern.fullmatch(name):
                groups[module, kind].append(key)
    return list(groups.values())


def print_rules(policy: Policy, chosen: Mapping[str, Scheme]) -> None:
    """As Python, after the caller's own rules. `chosen` is by path."""
    print("rules = {")
    for pattern, rule in policy.rules.items():
        print(f"    {pattern!r}: {rule!r},")
    for path, scheme in chosen.items():
        options = {"format": scheme.format, "group_size": scheme.group_size}
        print(f"    {glob.escape(path)!r}: {options!r},")
    print("}")


def _candidates(default: Scheme) -> list[Scheme]:
    # lut4 loses less than int4, but has no fast kernel for quantized activations.
    skipped = "int4" if default.activations is None else "lut4"
    return [
        dataclasses.replace(default, format=name, group_size=size)
        for name in _FORMATS
        if name != skipped and default.activations in (None, *get_format(name).activations)
        for size in GROUP_SIZES
        # Nor have groups of 16, and a scale for a whole token costs more than is estimated here.
        if default.activations is None or size not in (16, PER_CHANNEL)
    ]


def _fixed_bits(item: Item) -> int:
    if not isinstance(get_format(item.scheme.format), TileFormat):
        raise ValueError(
            f"bits cannot count {item.path!r}, since sub1's size depends on its values"
        )
    return packed_bits(item.shape, item.scheme)


def _join(keys: Sequence[Key], shared: Iterable[Collection[Key]]) -> list[list[Key]]:
    """The keys in groups, such that none of `shared` is split."""
    homes = {key: [key] for key in keys}
    for together in shared:
        parts = {id(homes[key]): homes[key] for key in together if key in homes}
        merged = [key for part in parts.values() for key in part]
        homes |= dict.fromkeys(merged, merged)
    return list({id(group): group for group in homes.values()}.values())


def _estimate(items: Sequence[Item], schemes: Sequence[Scheme]) -> np.ndarray:
    """[items, schemes]: each one's part in the loss."""
    found = []
    for item in items:
        try:
            found.append(estimate_errors(item.matrices, item.sensitivity, schemes))
        except ValueError as error:
            raise ValueError(f"{item.path!r}: {error}") from error
    weighted, plain = (part / (part.sum() or 1) for part in np.swapaxes(found, 0, 1))
    losses: np.ndarray = weighted + _PLAIN_SHARE * plain
    return losses


def _spend(budget: float, sizes: np.ndarray, costs: np.ndarray) -> list[int]:
    """A scheme for each row: from the smallest, always the step that gains most for each bit."""
    chosen = [int(np.lexsort((cost, size))[0]) for size, cost in zip(sizes, costs, strict=True)]
    left = budget - sizes.min(axis=1).sum()
    steps: list[tuple[float, int, int]] = []

    def offer(row: int) -> None:
        extra, gain = sizes[row] - sizes[row, chosen[row]], costs[row, chosen[row]] - costs[row]
        rates = np.where((extra <= left) & (gain > 0), gain / np.maximum(extra, 1), 0)
        if rates.any():
            heapq.heappush(steps, (-rates.max(), row, int(rates.argmax())))

    for row in range(len(sizes)):
        offer(row)
    while steps:
        _, row, scheme = heapq.heappop(steps)
        if (extra := sizes[row, scheme] - sizes[row, chosen[row]]) <= left:
            chosen[row], left = scheme, left - extra
        offer(row)
    return chosen
