"""A program's steps as a graph, for patterns to be looked for in it."""

import collections
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxq._src.accelerate.program import Step
from jaxq._src.runtime.jaxprs import type_of, variables

# All are smooth, so that two expressions in them that agree at many points agree everywhere.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "integer_pow": np.power,
    "neg": np.negative,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "convert_element_type": np.positive,
    "copy": np.positive,
}
# These keep the elements in their order, though a broadcast may repeat them.
RELAYOUTS = ("convert_element_type", "copy", "reshape", "squeeze", "broadcast_in_dim", "pvary")
_EPSILONS = {
    np.dtype(jnp.bfloat16): 2**-7,
    np.dtype("float16"): 2**-10,
    np.dtype("float32"): 2**-23,
}
_PASSING = {*RELAYOUTS, "transpose", "add", "sub"}


class Term(NamedTuple):
    """A flat array: each element of `atom` comes `inner` times, and all of that `outer` times."""

    atom: Any
    outer: int = 1
    inner: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.atom.aval.shape)


class Graph:
    """A `precision` is the rounding error that a fused call may have, as a type's epsilon.

    An operation that rounds more coarsely does so on purpose, and no pattern includes it.
    """

    def __init__(
        self, steps: Sequence[Step], outputs: Sequence[Any], constants: Mapping[Var, Any]
    ) -> None:
        self.places = {step: place for place, step in enumerate(steps)}
        self.makers = {var: step for step in steps for var in step.outputs}
        self.claimed: set[Step] = set()  # By a fused call, so their results no longer exist.
        self.readers: dict[Var, list[Step]] = collections.defaultdict(list)
        self._outputs = set(variables(outputs))
        self._scalars = {
            var: float(value)
            for var, value in constants.items()
            if _is_float(var) and not type_of(var).shape and not isinstance(value, jax.core.Tracer)
        }
        for step in steps:
            for var in dict.fromkeys(variables(step.inputs)):
                self.readers[var].append(step)
            name = step.eqn.primitive.name
            is_simple = (name in ARITHMETIC or name in RELAYOUTS) and step.run is None
            if is_simple and self.constant(step.inputs[0]) is not None:
                values = list(map(self.constant, step.inputs))
                if None not in values and _is_float(step.outputs[0]):
                    self._scalars[step.outputs[0]] = float(evaluate(step.eqn, values))

    def constant(self, atom: Any) -> float | None:
        """The value of all its elements, if that is known."""
        if isinstance(atom, Literal):
            is_real = not type_of(atom).shape and not np.iscomplexobj(atom.val)
            return float(atom.val) if is_real else None
        return self._scalars.get(atom)

    def is_plain(self, step: Step, precision: float) -> bool:
        """Whether a fused call can take over this step."""
        if step.run is not None or step.floats or step in self.claimed or not step.outputs:
            return False
        return 0 < epsilon(getattr(step.outputs[0].aval, "dtype", None)) <= precision

    def maker(self, atom: Any, precision: float) -> JaxprEqn | None:
        step = None if isinstance(atom, Literal) else self.makers.get(atom)
        return step.eqn if step and self.is_plain(step, precision) else None

    def only_reader(self, var: Var) -> Step | None:
        readers = self.readers[var]
        return readers[0] if len(readers) == 1 and var not in self._outputs else None

    def is_closed(self, steps: Collection[Step], result: Var) -> bool:
        """Whether nothing else needs anything of these steps but `result`."""
        inner = (var for step in steps for var in step.outputs if var is not result)
        return all(
            var not in self._outputs and all(reader in steps for reader in self.readers[var])
            for var in inner
        )

    def reaches_only(self, var: Var, steps: Collection[Step]) -> bool:
        """Whether only these steps read `var`, perhaps in another shape."""
        return var not in self._outputs and all(
            reader in steps
            or (self._passed_on(reader.eqn) and self.reaches_only(reader.outputs[0], steps))
            for reader in self.readers[var]
        )

    def descendants(self, sources: Collection[Step]) -> set[Var]:
        """What depends on these steps, or on an effect."""
        found: set[Var] = set()
        for step in self.places:
            if step in sources or step.eqn.effects or not found.isdisjoint(variables(step.inputs)):
                found.update(step.outputs)
        return found

    def origin(self, term: Term, precision: float) -> Term:
        """The same values, before any casts, reshapes and broadcasts."""
        while (eqn := self.maker(term.atom, precision)) and (passed := self._passed_on(eqn)):
            term = _within(term, passed)
        return term

    def operand(self, term: Term, eqn: JaxprEqn, place: int, precision: float) -> Term | None:
        """The origin of an operand of the elementwise `eqn` that made `term`."""
        spread = _spread(eqn.invars[place], type_of(eqn.invars[place]).shape, term.atom.aval.shape)
        return spread and self.origin(_within(term, spread), precision)

    def _passed_on(self, eqn: JaxprEqn) -> Term | None:
        """The result as a term of the operand, if it is one."""
        name = eqn.primitive.name
        if name not in _PASSING or not _is_float(source := eqn.invars[0]):
            return None
        shape = type_of(source).shape
        if name == "broadcast_in_dim":
            sizes = dict(zip(eqn.params["broadcast_dimensions"], shape, strict=True))
            result = type_of(eqn.outvars[0]).shape
            return _spread(source, [sizes.get(axis, 1) for axis in range(len(result))], result)
        if name in ("add", "sub"):  # Flax's RMSNorm subtracts a mean of zeros.
            is_zero = self.constant(eqn.invars[1]) == 0
            return _spread(source, shape, type_of(eqn.outvars[0]).shape) if is_zero else None
        order = eqn.params.get("dimensions" if name == "reshape" else "permutation") or ()
        moved = [axis for axis in order if shape[axis] != 1]
        return Term(source) if moved == sorted(moved) else None


def evaluate(eqn: JaxprEqn, operands: Iterable[Any]) -> Any:
    """In float64, for arithmetic or a relayout."""
    exponent = [eqn.params["y"]] if eqn.primitive.name == "integer_pow" else []
    with np.errstate(all="ignore"):
        return ARITHMETIC.get(eqn.primitive.name, np.positive)(*operands, *exponent)


def epsilon(dtype: Any) -> float:
    """0 for a type that a fused call neither takes nor gives."""
    return _EPSILONS.get(dtype, 0)


def _is_float(atom: Any) -> bool:
    return epsilon(getattr(atom.aval, "dtype", None)) > 0


def _within(term: Term, inner: Term) -> Term:
    return Term(inner.atom, term.outer * inner.outer, term.inner * inner.inner)


def _spread(atom: Any, shape: Sequence[int], result: Sequence[int]) -> Term | None:
    """`atom`, once it is broadcast from `shape` to `result`."""
    if shape == result:
        return Term(atom)
    varying = [axis for axis, size in enumerate(shape) if size != 1]
    first, stop = (varying[0], varying[-1] + 1) if varying else (len(result),) * 2
    if tuple(shape[first:stop]) != tuple(result[first:stop]):
        return None
    return Term(atom, math.prod(result[:first]), math.prod(result[stop:]))
