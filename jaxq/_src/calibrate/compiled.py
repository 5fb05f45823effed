"""`jax.jit` for models and batches that hold other things than arrays, such as flags."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np


def is_array(leaf: Any) -> bool:
    """Arrays are traced. Anything else is a constant of the trace."""
    return isinstance(leaf, jax.Array | np.ndarray)


def describe_leaf(leaf: Any) -> Hashable:
    """Equal for the leaves that one trace serves."""
    if is_array(leaf):
        aval: Hashable = jax.typeof(leaf)
        return aval
    return (type(leaf), leaf) if isinstance(leaf, Hashable) else id(leaf)


def jit_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled: dict[Hashable, Any] = {}

    def call(*arguments: Any) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten(arguments)
        constants = {place: leaf for place, leaf in enumerate(leaves) if not is_array(leaf)}

        def on_arrays(arrays: list[Any]) -> Any:
            return function(
                *structure.unflatten(constants.get(*pair) for pair in enumerate(arrays))
            )

        key = structure, *((place, describe_leaf(leaf)) for place, leaf in constants.items())
        if key not in compiled:
            compiled[key] = jax.jit(on_arrays)
        return compiled[key]([leaf if is_array(leaf) else None for leaf in leaves])

    return call
