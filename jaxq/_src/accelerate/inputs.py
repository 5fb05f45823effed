"""Tells where each matrix's input comes from: which norm scaled it, and who else multiplies it."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxq._src.runtime.jaxprs import open_jaxpr, type_of

_CASTS = ("convert_element_type", "sharding_constraint", "reshard", "name", "copy", "stop_gradient")
_REARRANGING = (*_CASTS, "reshape", "squeeze", "broadcast_in_dim", "transpose")
_SELECTING = ("slice", "dynamic_slice", "gather", "split")


class Gain(NamedTuple):
    """A leaf, or a part of it, plus a number."""

    leaf: int
    offset: float = 0.0

    def for_matrices(self, values: Any, shape: tuple[int, ...]) -> Any:
        """The leaf's `values` as float32 [*stack, K] for matrices of `shape`, if they fit those."""
        *stack, k, _ = shape
        *leading, length = values.shape
        if isinstance(values, jax.ShapeDtypeStruct) or (length, leading) != (
            k,
            stack[: len(leading)],
        ):
            return None
        is_local = isinstance(values, np.ndarray) or (
            not isinstance(values, jax.core.Tracer) and values.is_fully_addressable
        )
        xp: Any = np if is_local else jnp  # NumPy's arrays go to whichever device needs them.
        gains = xp.asarray(values).astype(np.float32) + self.offset
        gains = gains.reshape(*leading, *[1] * (len(stack) - len(leading)), k)
        return xp.broadcast_to(gains, (*stack, k))


class Inputs(NamedTuple):
    """Leaves are known by their index."""

    gains: dict[int, Gain]  # For each matrix whose every input is scaled by one.
    shared: list[set[int]]  # Matrices that multiply the same value, and so can be fused.


class _Data(NamedTuple):
    source: int  # Equal for the rearrangements of one value.
    gain: Gain | None = None  # What its last axis was multiplied by.


_Value = Gain | _Data | None  # A matrix is a Gain too, until it is multiplied. None is a constant.


def trace_inputs(jaxpr: Any, leaves: Sequence[int | None]) -> Inputs:
    """`leaves` has an index for each input that is a parameter, and None for the others."""
    tracer = _Tracer()
    tracer.through(jaxpr, [tracer.new() if leaf is None else Gain(leaf) for leaf in leaves])
    gains = {leaf: found.pop() for leaf, found in tracer.gains.items() if len(found) == 1}
    return Inputs(
        {leaf: gain for leaf, gain in gains.items() if gain is not None},
        [users for users in tracer.users.values() if len(users) > 1],
    )


class _Tracer:
    def __init__(self) -> None:
        self.gains: dict[int, set[Gain | None]] = collections.defaultdict(set)
        self.users: dict[int, set[int]] = collections.defaultdict(set)
        self._sources = itertools.count()

    def new(self, gain: Gain | None = None) -> _Data:
        return _Data(next(self._sources), gain)

    def through(self, closed: Any, values: Sequence[_Value]) -> list[_Value]:
        jaxpr, _ = open_jaxpr(closed)
        # Every primitive hands its last operands to its jaxpr.
        known = dict(zip(reversed(jaxpr.invars), reversed(values), strict=False))

        def read(atoms: Sequence[Any]) -> list[_Value]:
            return [None if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

        for eqn in jaxpr.eqns:
            operands = read(eqn.invars)
            inner = [self.through(body, operands) for body in jaxprs_in_params(eqn.params)]
            if len(inner) == 1 and len(inner[0]) == len(eqn.outvars):
                known.update(zip(eqn.outvars, inner[0], strict=True))
            else:
                known.update((var, self._result(eqn, operands)) for var in eqn.outvars)
        return read(jaxpr.outvars)

    def _result(self, eqn: JaxprEqn, operands: list[_Value]) -> _Value:
        name = eqn.primitive.name
        if all(operand is None for operand in operands):
            return None
        if name in ("dot_general", "ragged_dot_general"):
            self._note_product(eqn, operands[:2])
        elif name in (*_REARRANGING, *_SELECTING):
            return self._moved(eqn, operands[0])
        elif name in ("mul", "add"):
            for side in (0, 1):
                if (found := self._combined(eqn, operands, side)) is not None:
                    return found
        return self.new()

    def _moved(self, eqn: JaxprEqn, value: _Value) -> _Value:
        before, after = (type_of(atom).shape for atom in (eqn.invars[0], eqn.outvars[0]))
        keeps_last = before[-1:] == after[-1:]
        if isinstance(value, Gain):
            is_look_up = eqn.primitive.name == "gather" and len(before) == 2
            return self.new() if is_look_up else value
        if value is None:
            return self.new()
        gain = value.gain if keeps_last else None
        return self.new(gain) if eqn.primitive.name in _SELECTING else _Data(value.source, gain)

    def _combined(self, eqn: JaxprEqn, operands: list[_Value], side: int) -> _Value:
        """What is known of a product or a sum from its operand on one side, if anything."""
        own, other, is_product = operands[side], operands[1 - side], eqn.primitive.name == "mul"
        if isinstance(own, _Data) and own.gain is not None:
            # It may be multiplied by the rest of the norm, or get the norm's bias.
            return self.new(own.gain) if is_product != isinstance(other, Gain) else None
        if not isinstance(own, Gain):
            return None
        if isinstance(number := eqn.invars[1 - side], Literal) and not np.ndim(number.val):
            return own if is_product else own._replace(offset=own.offset + float(number.val))
        is_on_last_axis = type_of(eqn.invars[side]).shape[-1:] not in ((), (1,))
        return (
            self.new(own) if is_product and isinstance(other, _Data) and is_on_last_axis else None
        )

    def _note_product(self, eqn: JaxprEqn, operands: list[_Value]) -> None:
        numbers = eqn.params.get("ragged_dot_dimension_numbers")
        contracted, _ = (
            numbers.dot_dimension_numbers if numbers else eqn.params["dimension_numbers"]
        )
        for side, (x, w) in enumerate((operands, operands[::-1])):
            if isinstance(x, _Data) and isinstance(w, Gain):
                is_last = tuple(contracted[side]) == (type_of(eqn.invars[side]).ndim - 1,)
                self.gains[w.leaf].add(x.gain if is_last else None)
                self.users[x.source].add(w.leaf)
