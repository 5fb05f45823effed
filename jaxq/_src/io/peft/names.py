"""Pairs PEFT's names of modules with a model's matrices."""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from jaxq._src.quantize.patterns import layer_of

# From a layer's path and a matrix's index in its stack, to the module's name if it has one.
Namer = Callable[[str, tuple[int, ...]], str | None]
Key = TypeVar("Key", bound=Hashable)

_LISTS = r"(?:^|(?<=\.))(layers?|blocks?|h|experts)"  # What PyTorch's models call their lists.


def usual_name(path: str, index: tuple[int, ...]) -> str | None:
    """`layers.3.up`, for `params/layers_3/up`, and for matrix 3 of the stack `layers/up`."""
    name = re.sub(
        rf"{_LISTS}_(?=\d+(\.|$))", r"\1.", path.removeprefix("params/").replace("/", ".")
    )
    if not index:
        return name
    unnumbered = re.compile(rf"{_LISTS}(?=$|\.(?!\d))")
    if len(unnumbered.findall(name)) != len(index):
        return None
    numbers = iter(index)
    return unnumbered.sub(lambda match: f"{match[0]}.{next(numbers)}", name)


def name_matrix(namer: Namer, path: str, index: tuple[int, ...]) -> str | None:
    name = namer(layer_of(path), index)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"names must give a string or None, but gave {name!r} for {path!r}")
    return name


def pair_up(modules: Iterable[str], own: Mapping[str, set[Key]]) -> dict[str, set[Key]]:
    """For each module, the matrices with its name, or else with one that only starts differently.

    One side often has a prefix that the other lacks, such as `model.` or `transformer.`.
    """
    longer: dict[str, set[Key]] = collections.defaultdict(set)
    for name, keys in own.items():
        for ending in _endings(name):
            longer[ending] |= keys

    def find(module: str) -> set[Key]:
        shorter = (own[ending] for ending in _endings(module) if ending in own)
        return own.get(module) or longer.get(module) or next(shorter, set())

    return {module: find(module) for module in modules}


def _endings(name: str) -> list[str]:
    """The longest first."""
    return [name[dot.end() :] for dot in re.finditer(r"\.", name)]
