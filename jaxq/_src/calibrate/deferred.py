"""Values of a batch that are computed again for each use, since all batches' would not fit."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax.extend.core import Var

_COSTLIEST = 6  # A gated MLP's hidden values take 4. A longer chain is cut by keeping its end.


class Pair(NamedTuple):
    """A value in both models. They share one array until a quantized layer has touched it."""

    exact: Any
    rounded: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """One call of `function` gives several values."""

    function: Callable[[dict[Var, Pair]], dict[Var, Pair]]
    inputs: Mapping[Var, "Pair | Deferred"]

    @property
    def cost(self) -> int:
        """The calls that it takes."""
        return 1 + sum(each.cost for each in deferred_among(self.inputs))

    @property
    def is_affordable(self) -> bool:
        return self.cost <= _COSTLIEST

    def __call__(self) -> dict[Var, Pair]:
        return self.function(computed(self.inputs))


def deferred_among(values: Mapping[Var, Pair | Deferred]) -> set[Deferred]:
    return {value for value in values.values() if isinstance(value, Deferred)}


def computed(values: Mapping[Var, Pair | Deferred]) -> dict[Var, Pair]:
    results = {each: each() for each in deferred_among(values)}
    return {
        var: results[value][var] if isinstance(value, Deferred) else value
        for var, value in values.items()
    }
