"""One batch on its way through the float model and the quantized one, paused at a matmul."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Var

from jaxq._src.calibrate.program import Call, Step


class Pair(NamedTuple):
    """A value in both models. They share one array until a quantized layer has touched it."""

    exact: jax.Array
    rounded: jax.Array


class Run:
    def __init__(self, steps: Sequence[Step], values: dict[Var, Pair]) -> None:
        self._steps = steps
        self._values = values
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

    def rows(self, var: Any, slot: int) -> Pair:
        """The part of an operand or a residual that belongs to one of the call's matrices."""
        pair = self._values[var]
        if len(self.numbers) == 1:
            return pair
        return Pair(*(array.reshape(len(self.numbers), -1)[slot] for array in pair))

    def sample(self, slot: int) -> tuple[Pair, Pair | None]:
        """The input and the residual of one of the call's matrices."""
        residual = self.call.residual
        return self.rows(self.call.x, slot), None if residual is None else self.rows(residual, slot)

    def resume(self, result: Pair | None) -> None:
        """Takes the call's result, if that is needed, and goes on to the next call."""
        step = self._steps[self.position]
        if result is not None:
            self._values[step.call.y] = result
        self._values = {var: self._values[var] for var in step.live}
        self.position += 1
        self._advance()

    def _advance(self) -> None:
        if self.is_finished:
            return
        step = self._steps[self.position]
        pairs = [self._values[var] for var in step.inputs]
        exact = rounded = step.function(*(pair.exact for pair in pairs))
        if any(pair.exact is not pair.rounded for pair in pairs):
            rounded = step.function(*(pair.rounded for pair in pairs))
        self._values.update(zip(step.outputs, map(Pair, exact, rounded), strict=True))
        wanted = step.live | step.call.reads
        self._values = {var: pair for var, pair in self._values.items() if var in wanted}
        # Where routing differs between the two models, the float one decides.
        numbers = np.asarray(self._values[step.call.numbers].exact)
        self.numbers: tuple[int, ...] = tuple(numbers.ravel().tolist())
        jax.block_until_ready(rounded)  # Or every batch's temporaries could be alive at once.
