"""`accelerate`: runs a function that was written for float weights on packed ones."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jaxq._src.accelerate.leaves import Packed, open_leaf
from jaxq._src.accelerate.notices import warn_of_floats
from jaxq._src.accelerate.program import Program
from jaxq._src.accelerate.tracing import Call
from jaxq._src.accelerate.walk import Views
from jaxq._src.accelerate.walker import WALKER

Result = TypeVar("Result")


def accelerate(fn: Callable[..., Result]) -> Callable[..., Result]:
    """`fn` for packed weights, whose products and look-ups run on jaxq's kernels.

    `fn` is traced with a float array in place of each packed leaf, so its code needs no change.
    Any other use of such a leaf dequantizes it there, with a warning. A leaf that `fn` returns as
    it got it stays packed. Matmuls are fused with each other, and with the norms, gates, biases and
    residuals around them, also where `fn` calls `matmul` or jaxq's layers itself.

    Put `jax.jit` around the result, or it is traced on every call.

    Args:
        fn: a pure function. Any of its arguments may hold leaves that `pack` made, or QArrays,
            which stand for `dequantize(qw)` in the type of what they meet. Its other arguments
            reach it untouched.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        call = Call(fn, args, kwargs)
        opened = {
            place: open_leaf(leaf, call.names[place])
            for place, leaf in enumerate(call.leaves)
            if isinstance(leaf, Packed)
        }
        traced = call.trace({place: leaf.aval for place, leaf in opened.items()})
        inputs = [opened[place] for place in traced.replaced]
        views = [*(leaf.view for leaf in inputs), *[None] * len(traced.parts)]
        program, returned = plan_call(traced.jaxpr, views)
        warn_of_floats(program.uses)
        outputs = program(*(leaf.held for leaf in inputs), *traced.parts)
        for output, index in returned.items():
            outputs[output] = call.leaves[traced.replaced[index]]
        return traced.rebuild(outputs)

    return accelerated


class Planned(NamedTuple):
    program: Program
    returned: dict[int, int]  # For each output that is a packed leaf, its place among the inputs.


def plan_call(jaxpr: Any, views: Views) -> Planned:
    program = WALKER.walk(jaxpr, views)
    places = {(view.names, view): place for place, view in enumerate(views) if view}
    returned = {
        output: places[view.names, view]
        for output, view in enumerate(program.results)
        if view and (view.names, view) in places
    }
    others = (output for output in range(len(program.results)) if output not in returned)
    return Planned(program.with_float_results(others, "fn's result"), returned)
