"""Follows a product's result for as long as a kernel's epilogue can do what is done to it."""

from collections.abc import Collection
from typing import Any, NamedTuple

from jax.extend.core import Var

from jaxq._src.accelerate.digits import count, flat, is_run, merge
from jaxq._src.accelerate.fusion.graph import Graph, Term
from jaxq._src.accelerate.fusion.projections import Projection
from jaxq._src.accelerate.program import Step
from jaxq._src.accelerate.steps.arranging import REARRANGEMENTS
from jaxq._src.accelerate.views import NeedsFloatError, View

_SLICES = ("slice", "split", "unstack")


class Track(NamedTuple):
    """`var` is `view` of the product [tokens, N], with any bias added. `steps` make it."""

    projection: Projection
    var: Any
    view: View
    steps: tuple[Step, ...]
    bias: Any = None
    bias_first: int = 0  # The channel of the bias's first element.
    before_widening: "Track | None" = None  # If only relayouts have followed such a cast.

    @property
    def first(self) -> int:
        return self.view.offsets[1]

    @property
    def channels(self) -> int:
        return count(self.view.channels)

    @property
    def layout(self) -> Any:
        return self.view.shape, merge(flat(self.view.axes))

    def unwidened(self) -> "Track":
        """Without a last cast to a wider type, which a norm after it would rather take in."""
        return self.before_widening or self

    def after(self, step: Step, **changes: Any) -> "Track":
        moved = self._replace(var=step.outputs[0], steps=(*self.steps, step), before_widening=None)
        return moved._replace(**changes)


class Tracker(NamedTuple):
    graph: Graph
    late: Collection[Var]  # What depends on a product, and so may not be there at the launch.

    def start(self, projection: Projection) -> Track:
        step, result = projection.step, projection.result
        return self.follow(Track(projection, step.outputs[0], result, (step,), projection.bias))

    def follow(self, track: Track, takes_bias: bool = True) -> Track:
        """Through casts, reshapes, transposes and a bias, while nothing else needs the values."""
        while step := self._next(track):
            if takes_bias and track.bias is None and (bias := self._bias(track, step)):
                track = track.after(step, bias=bias.atom, bias_first=track.first)
            elif step.eqn.primitive.name not in _SLICES and (views := _views(step, track.view)):
                narrow = track.unwidened()
                is_wider = step.outputs[0].aval.dtype.itemsize > narrow.var.aval.dtype.itemsize
                track = track.after(
                    step, view=views[0], before_widening=narrow if is_wider else None
                )
            else:
                break
        return track

    def slices(self, track: Track) -> list[Track]:
        """The runs of channels that are cut from it, as the halves of a merged gate and up."""
        return [
            self.follow(track.after(step, var=var, view=view))
            for step in self.graph.readers[track.var]
            if step.eqn.primitive.name in _SLICES
            and self.graph.is_plain(step, track.projection.precision)
            for var, view in zip(step.outputs, _views(step, track.view), strict=False)
        ]

    def residual(self, track: Track) -> tuple[Step, Any] | None:
        """The step that adds another array of its shape, and that array."""
        step = self._next(track)
        other = step and _addend(step, track.var)
        return (step, other) if step and other and other.aval.shape == track.view.shape else None

    def _next(self, track: Track) -> Step | None:
        step = self.graph.only_reader(track.var)
        return step if step and self.graph.is_plain(step, track.projection.precision) else None

    def _bias(self, track: Track, step: Step) -> Term | None:
        other, digits = _addend(step, track.var), flat(track.view.axes)
        if other is None or (isinstance(other, Var) and other in self.late):
            return None
        place = int(step.inputs[0] is track.var)
        bias = self.graph.operand(Term(track.var), step.eqn, place, track.projection.precision)
        channels = track.view.channels
        if not bias or not channels or bias.size != track.channels:
            return None
        if track.var.aval.ndim > 1 and bias.atom.aval.shape == track.view.shape:
            return None  # The residual of a single token.
        start = digits.index(channels[0])
        is_aligned = digits[start : start + len(channels)] == channels
        return bias if is_aligned and bias.outer == count(digits[:start]) else None


def _addend(step: Step, var: Any) -> Any:
    if step.eqn.primitive.name != "add" or step.outputs[0].aval.shape != var.aval.shape:
        return None
    return next((atom for atom in step.inputs if atom is not var), None)


def _views(step: Step, view: View) -> list[View]:
    """The step's results, if each has every token once, and a run of the channels."""
    if (follow := REARRANGEMENTS.get(step.eqn.primitive.name)) is None:
        return []
    try:
        views = follow(step.eqn, view)
    except NeedsFloatError:
        return []
    are_runs = all(
        count(one.inputs) == view.storage[0]
        and is_run(one.inputs + one.channels)
        and len(one.inputs + one.channels) == len(flat(one.axes))
        for one in views
    )
    return views if are_runs else []
