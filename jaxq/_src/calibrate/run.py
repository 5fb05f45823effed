"""One batch on its way through the float model and the quantized one, paused at a matmul."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.extend.core import Var

from jaxq._src.calibrate.deferred import Deferred, Pair, computed
from jaxq._src.calibrate.marker import NO_MATRIX
from jaxq._src.calibrate.program import Call, Step
from jaxq._src.runtime.jaxprs import type_of

_FEWEST_SLOTS = 64  # That single rows are padded to.


class Run:
    """A call has a slot for each matrix of a stack, or for each row that chose an expert.

    Where it has several, the host picks those of one matrix, which takes no compilation.
    """

    def __init__(self, steps: Sequence[Step], values: dict[Var, Pair]) -> None:
        self._steps = steps
        self._values: dict[Var, Pair | Deferred] = dict(values)
        self._result: Pair | Deferred | None = None  # Of the call, as far as it has been given.
        self._slot_count = 0
        self.position = 0
        self._advance()

    @property
    def is_finished(self) -> bool:
        return self.position == len(self._steps)

    @property
    def call(self) -> Call:
        return self._steps[self.position].call

    @property
    def needs_result(self) -> bool:
        return self.call.y in self._steps[self.position].live

    def is_level_with(self, other: Self) -> bool:
        return self.position == other.position or not self.slots.keys().isdisjoint(other.slots)

    def inputs(self, number: int) -> Pair:
        """What one of the call's matrices multiplies, perhaps with rows of zeros after it."""
        return self._pick(self._value(self.call.x), number)

    def identify_inputs(self, number: int) -> Hashable:
        return self, self.call.x, self._slot_count, self.slots[number].tobytes()

    def residual(self, number: int) -> Pair | None:
        """What its product is added to, in the order of the product's elements."""
        if (residual := self.call.residual) is None:
            return None
        pair = self._value(residual.var)
        for shape, order in reversed(residual.transposes):
            pair = Pair(*(np.asarray(a).reshape(shape).transpose(np.argsort(order)) for a in pair))
        return self._pick(pair, number)

    def give(self, number: int, multiply: Callable[[Pair], Pair], may_defer: bool) -> None:
        """Takes the function that multiplies `inputs(number)` by its matrix."""
        if self._slot_count == 1:
            call = self.call
            product = Deferred(
                functools.partial(_multiply_whole, call, multiply), self._held([call.x])
            )
            is_deferred = may_defer and product.is_affordable
            self._result = product if is_deferred else jax.block_until_ready(product()[call.y])
            return
        slots = self.slots[number]
        if not isinstance(self._result, Pair):
            self._result = self._zeros()
        for whole, part in zip(self._result, multiply(self.inputs(number)), strict=True):
            whole[slots] = np.asarray(part).reshape(self._padded(slots), -1)[: len(slots)]

    def resume(self) -> None:
        """Goes on to the next call. This one's result is zero where no product was given."""
        step = self._steps[self.position]
        if self.needs_result:
            y, result = step.call.y, self._result or self._zeros()
            self._values[y] = result if isinstance(result, Deferred) else _typed_as(y, result)
        self._values = {var: self._values[var] for var in step.live}
        self.position += 1
        self._advance()

    def _advance(self) -> None:
        self._result = None
        if self.is_finished:
            return
        step = self._steps[self.position]
        self._values.update(self._outputs_of(step))
        wanted = step.live | step.call.reads
        self._values = {var: pair for var, pair in self._values.items() if var in wanted}
        numbers = np.asarray(self._value(step.call.numbers).exact).ravel()
        self._slot_count = numbers.size
        # The slots of each matrix, by its number. An index out of range gives the least integer.
        self.slots: dict[int, np.ndarray] = {
            int(number): np.flatnonzero(numbers == number)
            for number in np.unique(numbers[numbers > NO_MATRIX])
        }

    def _outputs_of(self, step: Step) -> dict[Var, Pair | Deferred]:
        """Those that are as large as a deferred input are deferred too."""
        again = Deferred(functools.partial(_run_step, step), self._held(step.inputs))
        sizes = [
            type_of(var).size for var in step.inputs if isinstance(self._values[var], Deferred)
        ]
        large = [
            v
            for v in step.outputs
            if sizes and type_of(v).size >= min(sizes) and again.is_affordable
        ]
        # Without waiting, every batch's temporaries could be alive at once.
        found = again() if len(large) < len(step.outputs) else {}
        jax.block_until_ready(list(found.values()))
        return {**found, **dict.fromkeys(large, again)}

    def _held(self, variables: Sequence[Var]) -> dict[Var, Pair | Deferred]:
        return {var: self._values[var] for var in variables}

    def _value(self, var: Var) -> Pair:
        return computed(self._held([var]))[var]

    def _pick(self, pair: Pair, number: int) -> Pair:
        if self._slot_count == 1:
            return _outside_its_mesh(pair)
        slots = self.slots[number]
        padding = (0, self._padded(slots) - len(slots)), (0, 0)
        by_slot = (np.asarray(array).reshape(self._slot_count, -1) for array in pair)
        return Pair(*(np.pad(array[slots], padding) for array in by_slot))

    def _padded(self, slots: np.ndarray) -> int:
        """A power of two, so that few shapes are compiled however the tokens are routed."""
        x: Any = self.call.x.aval
        are_rows = x.size == self._slot_count * x.shape[-1]
        return max(1 << (len(slots) - 1).bit_length(), _FEWEST_SLOTS if are_rows else 1)

    def _zeros(self) -> Pair:
        like: Any = self.call.y.aval
        shape = self._slot_count, like.size // max(self._slot_count, 1)
        return Pair(np.zeros(shape, np.float32), np.zeros(shape, np.float32))


def _run_step(step: Step, values: dict[Var, Pair]) -> dict[Var, Pair]:
    pairs = [values[var] for var in step.inputs]
    exact, decisions = step.function([pair.exact for pair in pairs], [])
    rounded = exact
    if any(pair.exact is not pair.rounded for pair in pairs):
        # The float model chooses the experts, so that a row is the same token in both.
        rounded, _ = step.function([pair.rounded for pair in pairs], decisions)
    return dict(zip(step.outputs, map(Pair, exact, rounded), strict=True))


def _multiply_whole(
    call: Call, multiply: Callable[[Pair], Pair], values: dict[Var, Pair]
) -> dict[Var, Pair]:
    return {call.y: _typed_as(call.y, multiply(_outside_its_mesh(values[call.x])))}


def _typed_as(var: Var, pair: Pair) -> Pair:
    like = type_of(var)
    parts = (_between_meshes(part, like) for part in pair)
    return Pair(*(part.reshape(like.shape).astype(like.dtype) for part in parts))


def _outside_its_mesh(pair: Pair) -> Pair:
    return Pair(*(_between_meshes(array, jax.typeof(array)) for array in pair))


def _between_meshes(array: Any, aval: Any) -> Any:
    """A product may run with Explicit axes made Auto. NumPy's arrays fit on either side of that."""
    mesh = aval.sharding.mesh
    return array if mesh.empty or mesh == jax.sharding.get_abstract_mesh() else np.asarray(array)
