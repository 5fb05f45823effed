"""Finds out what a function does with each of its float parameters."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq._src.accelerate.flow import Flow, trace_flow
from jaxq._src.accelerate.foldings import choose_folding, is_tiny
from jaxq._src.accelerate.inputs import Inputs, trace_inputs
from jaxq._src.accelerate.kernels import TrainableKernel
from jaxq._src.accelerate.leaves import Array, Packed, flatten, is_float_array, open_leaf
from jaxq._src.accelerate.notices import describe_float_use
from jaxq._src.accelerate.program import Kind, Use
from jaxq._src.accelerate.tracing import Call, unique
from jaxq._src.accelerate.views import View
from jaxq._src.accelerate.walker import WALKER
from jaxq._src.ops.contraction import Folding
from jaxq._src.runtime.meshes import known_sharding

_MOST_EXPERTS = 4096


class Finding(NamedTuple):
    folding: Folding | None = None  # None unless it is multiplied or looked up.
    is_table: bool = False
    float_because: str | None = None  # Unless a rule says otherwise.
    is_missed: bool = False  # Whether it is multiplied, but only after an operation on floats.


class Survey:
    """One trace of `fn(params, *args)` in which every array is abstract. Nothing is computed."""

    def __init__(self, fn: Callable[..., Any], params: Any, args: Sequence[Any]) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function of the parameters, got {type(fn).__name__}")
        self.paths, self.leaves, self.structure = flatten(params)
        self.names = unique([path or "params" for path in self.paths])
        # The lambda keeps the leaves of `fn` itself out of the call's.
        call = Call(lambda *arguments: fn(*arguments), (params, *args), {})  # noqa: PLW0108
        types = {
            place: _type_of(leaf, self.names[place - 1] if place <= len(self.names) else "")
            for place, leaf in enumerate(call.leaves)
            if isinstance(leaf, Array | Packed | TrainableKernel)
        }
        self.traced = call.trace(types)
        # For each of the jaxpr's inputs, the index of its leaf in `params`, or None for data.
        self.inputs = [p - 1 if p <= len(self.leaves) else None for p in self.traced.replaced]
        self.inputs += [None] * len(self.traced.parts)

    def find_inputs(self) -> Inputs:
        gains, shared = trace_inputs(self.traced.jaxpr, self.inputs)
        leaves = self.leaves
        return Inputs({i: g for i, g in gains.items() if is_float_array(leaves[g.leaf])}, shared)

    def find(self) -> dict[int, Finding]:
        """For each float leaf that is not a scalar, by its index."""
        floats = {
            index: leaf
            for index, leaf in enumerate(self.leaves)
            if is_float_array(leaf) and leaf.ndim > 0 and leaf.size > 0
        }
        views: dict[int | None, View] = {
            index: View.of_float(self.names[index], leaf.shape, np.dtype(_canonical(leaf)))
            for index, leaf in floats.items()
            if leaf.ndim > 1
        }
        program = WALKER.walk(self.traced.jaxpr, [views.get(index) for index in self.inputs])
        looked_up = [
            place for place, view in enumerate(program.results) if view and view.notes.rows
        ]
        names = [None if index is None else self.names[index] for index in self.inputs]
        flow = trace_flow(self.traced.jaxpr, names)

        # Leaves that are one array share their uses, and so stay one copy.
        ties = {self.names[index]: tie_of(leaf, index) for index, leaf in floats.items()}
        uses = collections.defaultdict(list)
        for use in program.with_float_results(looked_up, "fn's result").uses:
            for name in use.view.names if use.kind is not Kind.FUSED else ():
                # A loop's counter indexes a stack of norms or biases, and not a table.
                if use.operation != "dynamic_slice" or name in flow.indexed:
                    uses[ties[name]].append(use)
        found = {
            self.names[index]: _find(leaf, uses[ties[self.names[index]]], self.names[index], flow)
            for index, leaf in floats.items()
        }
        routers = {name for name, one in found.items() if one.float_because == _ROUTER}
        for name, choices in flow.indexed.items():
            if choices & routers and name in found and found[name].is_table:
                found[name] = found[name]._replace(float_because="a vector for each expert")
        return {index: found[self.names[index]] for index in floats}


_ROUTER = "a router"


def tie_of(leaf: Any, index: int) -> Any:
    """Equal for the leaves that are one array. Abstract ones may be one object by chance."""
    return (index,) if isinstance(leaf, jax.ShapeDtypeStruct) else id(leaf)


def _find(leaf: Any, uses: list[Use], name: str, flow: Flow) -> Finding:
    if leaf.ndim < 2:
        return Finding(float_because="a vector")
    packable = [use for use in uses if use.kind is not Kind.FLOAT]
    sharding = known_sharding(leaf)
    sharded = [axis for axis, names in enumerate(sharding.spec if sharding else ()) if names]
    folding = choose_folding(packable, sharded) if packable else None
    if folding is None:
        readers = ", ".join(dict.fromkeys(map(describe_float_use, uses)))
        is_missed = name in flow.multiplied and not is_tiny(Folding(leaf.shape[-2:], (0,)))
        reason = f"read by {readers}" if uses else "not multiplied or looked up"
        return Finding(float_because=reason, is_missed=is_missed)
    is_table = any(use.kind is Kind.LOOK_UP for use in packable)
    *stack, k, n = folding.folded_shape
    if name in flow.routing and not is_table and math.prod(stack) * n <= min(k, _MOST_EXPERTS):
        return Finding(folding, float_because=_ROUTER)
    return Finding(folding, is_table, f"tiny: {k} x {n}" if is_tiny(folding) else None)


def _canonical(leaf: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)


def _type_of(leaf: Any, name: str) -> Any:
    """Without the leaf's device or memory, so that parameters on the host meet any arguments."""
    if isinstance(leaf, Packed):
        return open_leaf(leaf, name).aval
    if isinstance(leaf, TrainableKernel):
        leaf = leaf.weights
    return jax.typeof(leaf).update(memory_space=jax.memory.Space.Device)
