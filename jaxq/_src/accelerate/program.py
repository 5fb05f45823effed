"""A jaxpr with packed weights: a list of steps to run, and what each does with the weights."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from jaxq._src.accelerate.digits import Digits, count
from jaxq._src.accelerate.held import with_type
from jaxq._src.accelerate.views import View
from jaxq._src.formats.layout import TILE_N
from jaxq._src.ops.fused.operands import Options
from jaxq._src.runtime.jaxprs import bind, read

Run = Callable[..., Sequence[Any]]  # Takes arrays, and a Held for each view. Gives the same.


class Kind(enum.Enum):
    MATMUL = "matmul"
    RAGGED = "ragged dot"
    GRADIENT = "gradient"
    LOOK_UP = "look-up"
    FLOAT = "float"
    FUSED = "fused"  # A launch, beside the use that each of its matrices has.


class Use(NamedTuple):
    """One place at which a weight's values are read."""

    view: View
    kind: Kind
    operation: str
    inputs: Digits = ()  # Those that are contracted, or that run along a row.
    outputs: Digits = ()
    x: jax.ShapeDtypeStruct | None = None  # [tokens, K]: what each matrix multiplies.
    obstacle: str = ""  # Why the operation needs floats, unless it always does.
    source: Any = None
    fused: Options | None = None

    @classmethod
    def as_float(cls, view: View, operation: str, obstacle: str = "", source: Any = None) -> "Use":
        """For an operation that takes `view` as a float array. A few rows are only a look-up."""
        if (rows := view.notes.rows) is not None:
            return cls(view, Kind.LOOK_UP, rows.operation, rows.within, rows.across)
        if view.packing and not obstacle:
            channels = count(view.channels)
            if channels < view.storage[-1] and (view.packing.is_table or channels <= TILE_N):
                return cls(view, Kind.LOOK_UP, "slice", view.inputs, view.channels)
        return cls(view, Kind.FLOAT, operation, obstacle=obstacle, source=source)


@dataclasses.dataclass(slots=True, eq=False)
class Step:
    """Computes the results of one equation, or of several that are fused."""

    eqn: JaxprEqn
    inputs: Sequence[Any]  # Variables and literals.
    outputs: Sequence[Any]
    run: Run | None = None  # None to bind the equation as it is.
    floats: Mapping[int, View] | None = None  # The inputs to dequantize first.
    uses: Sequence[Use] = ()
    last_reads: Sequence[Var] = ()

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        if self.run is None and not self.floats:
            return bind(self.eqn, arguments)
        with self.eqn.ctx.manager:
            _dequantize(arguments, self.inputs, self.floats or {})
            return bind(self.eqn, arguments) if self.run is None else self.run(*arguments)


# JAX would spell out every step for its error messages, each time it wraps a program.
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    constants: Mapping[Var, Any]
    inputs: Sequence[Var]
    steps: Sequence[Step]
    outputs: Sequence[Any]
    results: Sequence[View | None]  # The outputs that are still views.
    floats: Mapping[int, View]  # Those that are dequantized at the end.
    uses: Sequence[Use]
    _wrappers: dict[Hashable, Run] = dataclasses.field(default_factory=dict, init=False)

    __name__ = "accelerated"  # What `jit` calls it.

    def __call__(self, *arguments: Any) -> list[Any]:
        values = {**self.constants, **dict(zip(self.inputs, arguments, strict=True))}
        scope = source_info_util.current_name_stack()
        for step in self.steps:
            source = step.eqn.source_info  # For profiles and errors.
            with source_info_util.user_context(
                source.traceback, name_stack=scope + source.name_stack
            ):
                results = step(read(values, step.inputs))
            values.update(zip(step.outputs, results, strict=True))
            for var in step.last_reads:  # Outside `jit` this frees the array.
                del values[var]
        outputs = read(values, self.outputs)
        _dequantize(outputs, self.outputs, self.floats)
        return outputs

    def traced_once(self, key: Hashable, wrapper: Run) -> Run:
        """For a loop around this program, which would otherwise trace it again on every call."""
        return self._wrappers.setdefault(key, jax.jit(wrapper, inline=True))

    def with_float_results(self, places: Iterable[int], operation: str) -> "Program":
        floats = {place: view for place in places if (view := self.results[place])}
        if not floats:
            return self
        return dataclasses.replace(
            self,
            results=[None if place in floats else view for place, view in enumerate(self.results)],
            floats={**self.floats, **floats},
            uses=[*self.uses, *(Use.as_float(view, operation) for view in floats.values())],
        )


def _dequantize(values: list[Any], atoms: Sequence[Any], views: Mapping[int, View]) -> None:
    for place, view in views.items():
        values[place] = with_type(
            atoms[place].aval, lambda held, view=view: held.dequantize(view), values[place]
        )
