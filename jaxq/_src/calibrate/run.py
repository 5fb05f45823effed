"""One batch on its way through the float model and the quantized one, paused at a matmul."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.extend.core import Var

from jaxq._src.calibrate.marker import NO_MATRIX
from jaxq._src.calibrate.program import Call, Step

_FEWEST_SLOTS = 64  # That single rows are padded to.


class Pair(NamedTuple):
    """A value in both models. They share one array until a quantized layer has touched it."""

    exact: Any
    rounded: Any


class Run:
    """A call has a slot for each matrix of a stack, or for each row that chose an expert.

    Where it has several, the host picks those of one matrix, which takes no compilation.
    """

    def __init__(self, steps: Sequence[Step], values: dict[Var, Pair]) -> None:
        self._steps = steps
        self._values = values
        self._result: Pair | None = None  # Of the call, as far as it has been given.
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
        return self._pick(self._values[self.call.x], number)

    def identify_inputs(self, number: int) -> Hashable:
        return self, self.call.x, self._slot_count, self.slots[number].tobytes()

    def residual(self, number: int) -> Pair | None:
        """What its product is added to, in the order of the product's elements."""
        if (residual := self.call.residual) is None:
            return None
        pair = self._values[residual.var]
        for shape, order in reversed(residual.transposes):
            pair = Pair(*(np.asarray(a).reshape(shape).transpose(np.argsort(order)) for a in pair))
        return self._pick(pair, number)

    def give(self, number: int, product: Pair) -> None:
        """Takes the product of `inputs(number)` with its matrix."""
        if self._slot_count == 1:
            self._result = product
            return
        slots = self.slots[number]
        self._result = self._result or self._zeros()
        for whole, part in zip(self._result, product, strict=True):
            whole[slots] = np.asarray(part).reshape(self._padded(slots), -1)[: len(slots)]

    def resume(self) -> None:
        """Goes on to the next call. This one's result is zero where no product was given."""
        step = self._steps[self.position]
        if self.needs_result:
            like: Any = step.call.y.aval
            parts = (_between_meshes(part, like) for part in self._result or self._zeros())
            self._values[step.call.y] = Pair(
                *(part.reshape(like.shape).astype(like.dtype) for part in parts)
            )
        self._values = {var: self._values[var] for var in step.live}
        self.position += 1
        self._advance()

    def _advance(self) -> None:
        self._result = None
        if self.is_finished:
            return
        step = self._steps[self.position]
        pairs = [self._values[var] for var in step.inputs]
        exact, decisions = step.function([pair.exact for pair in pairs], [])
        rounded = exact
        if any(pair.exact is not pair.rounded for pair in pairs):
            # The float model chooses the experts, so that a row is the same token in both.
            rounded, _ = step.function([pair.rounded for pair in pairs], decisions)
        self._values.update(zip(step.outputs, map(Pair, exact, rounded), strict=True))
        wanted = step.live | step.call.reads
        self._values = {var: pair for var, pair in self._values.items() if var in wanted}
        numbers = np.asarray(self._values[step.call.numbers].exact).ravel()
        self._slot_count = numbers.size
        # The slots of each matrix, by its number. An index out of range gives the least integer.
        self.slots: dict[int, np.ndarray] = {
            int(number): np.flatnonzero(numbers == number)
            for number in np.unique(numbers[numbers > NO_MATRIX])
        }
        jax.block_until_ready(rounded)  # Or every batch's temporaries could be alive at once.

    def _pick(self, pair: Pair, number: int) -> Pair:
        if self._slot_count == 1:
            return Pair(*(_between_meshes(array, jax.typeof(array)) for array in pair))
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


def _between_meshes(array: Any, aval: Any) -> Any:
    """A product may run with Explicit axes made Auto. NumPy's arrays fit on either side of that."""
    mesh = aval.sharding.mesh
    return array if mesh.empty or mesh == jax.sharding.get_abstract_mesh() else np.asarray(array)
