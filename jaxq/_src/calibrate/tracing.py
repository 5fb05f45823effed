"""Starts a run for each batch, tracing the model once for each shape of batch."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq._src.calibrate.inline import inline, open_jaxpr
from jaxq._src.calibrate.program import Step, count_uses, cut_into_steps
from jaxq._src.calibrate.run import Pair, Run
from jaxq._src.calibrate.segments import Compiler


def read_batches(batches: Iterable[Any]) -> list[tuple[Any, ...]]:
    """The model's arguments for each batch."""
    if isinstance(batches, str | bytes | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(
            "calibration must be an iterable of batches, each the model's input or a tuple of its "
            f"inputs; got {type(batches).__name__}"
        )

    def own(leaf: Any) -> Any:
        # A copy, since a data loader may fill the same buffer again.
        return (
            jnp.asarray(leaf.copy()) if isinstance(leaf, np.ndarray | np.number | np.bool) else leaf
        )

    inputs = [jax.tree.map(own, batch if type(batch) is tuple else (batch,)) for batch in batches]
    if not inputs:
        raise ValueError("calibration holds no batches; an iterator can be read only once")
    return inputs


class MarkedModel:
    """A model with marked layers. `leaves` is its state, and `numbers` the layers' among them."""

    def __init__(self, model: Any, leaves: list[Pair], numbers: Sequence[jax.Array]) -> None:
        self._graph, state = nnx.split(model, graph=True)
        self._structure: Any = jax.tree.structure(state)
        self._leaves = leaves
        self._numbers = {id(array) for array in numbers}
        self._compiler = Compiler()
        self._programs: dict[Hashable, tuple[Any, list[Step]]] = {}
        self.reused: set[int] = set()  # The ids of those `numbers` that a batch reads repeatedly.

    def start(self, inputs: tuple[Any, ...]) -> Run:
        leaves, structure = jax.tree.flatten(inputs)
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        key = structure, tuple(map(_describe, leaves))
        if key not in self._programs:
            self._programs[key] = self._trace(leaves, structure, arrays)
        flat, steps = self._programs[key]
        jaxpr, consts = open_jaxpr(flat)
        pairs = [*(Pair(c, c) for c in consts), *self._leaves, *(Pair(a, a) for a in arrays)]
        return Run(steps, dict(zip([*jaxpr.constvars, *jaxpr.invars], pairs, strict=True)))

    def _trace(
        self, leaves: list[Any], structure: Any, arrays: list[jax.Array]
    ) -> tuple[Any, list[Step]]:
        def forward(state: list[jax.Array], traced: list[jax.Array]) -> list[jax.Array]:
            rest = iter(traced)
            inputs = (next(rest) if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
            model = nnx.merge(self._graph, self._structure.unflatten(state))
            outputs = jax.tree.leaves(model(*structure.unflatten(inputs)))
            return [leaf for leaf in outputs if isinstance(leaf, jax.Array)]

        state = [pair.exact for pair in self._leaves]
        try:
            nested = jax.make_jaxpr(forward)(state, arrays)
        except Exception as error:
            shapes = ", ".join(str(jax.typeof(array)) for array in arrays) or "no arrays"
            error.add_note(f"Calibration was tracing model(*batch), for a batch of {shapes}.")
            raise
        flat = jax.make_jaxpr(lambda *args: inline(nested, args))(*state, *arrays)
        jaxpr, _ = open_jaxpr(flat)
        inputs = zip(jaxpr.invars, state, strict=False)
        numbers = {var: leaf for var, leaf in inputs if id(leaf) in self._numbers}
        for var, uses in count_uses(jaxpr, numbers).items():
            if uses > numbers[var].size:
                self.reused.add(id(numbers[var]))
        return flat, cut_into_steps(jaxpr, self._compiler)


def _describe(leaf: Any) -> Hashable:
    """Arrays are traced. Anything else, such as a flag, is a constant of the trace."""
    if isinstance(leaf, jax.Array):
        aval: Hashable = jax.typeof(leaf)
        return aval
    return (type(leaf), leaf) if isinstance(leaf, Hashable) else id(leaf)
