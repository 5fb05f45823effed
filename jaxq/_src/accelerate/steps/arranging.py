"""Operations that only rearrange, cast or scale a weight, and so give another view of it."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxq._src.accelerate.digits import flat, merge, whole
from jaxq._src.accelerate.held import Held
from jaxq._src.accelerate.views import NeedsFloatError, Rows, View
from jaxq._src.accelerate.walk import Outcome, Site
from jaxq._src.runtime.jaxprs import type_of


def _viewing(follow: Callable[[JaxprEqn, View], list[View]]) -> Callable[[Site], Outcome]:
    """The rule for an operation that costs nothing when the program runs."""

    def rule(site: Site) -> Outcome:
        if any(type_of(var).size == 0 for var in site.eqn.outvars):
            raise NeedsFloatError
        results = follow(site.eqn, site.weight())
        return Outcome(lambda held, *_: [held] * len(results), results)

    return rule


def _transpose(eqn: JaxprEqn, view: View) -> list[View]:
    return [view.keeping(eqn.params["permutation"])]


def _reshape(eqn: JaxprEqn, view: View) -> list[View]:
    if eqn.params["dimensions"] is not None:
        view = view.keeping(eqn.params["dimensions"])
    return [view.reshaped(type_of(eqn.outvars[0]).shape)]


def _squeeze(eqn: JaxprEqn, view: View) -> list[View]:
    return [_without(view, *eqn.params["dimensions"])]


def _broadcast(eqn: JaxprEqn, view: View) -> list[View]:
    kept = dict(zip(eqn.params["broadcast_dimensions"], view.axes, strict=True))
    axes = (
        kept.get(axis) or whole(None, size)
        for axis, size in enumerate(type_of(eqn.outvars[0]).shape)
    )
    return [view.replace(axes=tuple(axes))]


def _slice(eqn: JaxprEqn, view: View) -> list[View]:
    steps = eqn.params["strides"] or itertools.repeat(1)
    cuts = zip(eqn.params["start_indices"], type_of(eqn.outvars[0]).shape, steps, strict=False)
    for axis, (start, size, step) in enumerate(cuts):
        view = view.sliced(axis, int(start), size, int(step))
    return [view]


def _split(eqn: JaxprEqn, view: View) -> list[View]:
    sizes = list(map(int, eqn.params["sizes"]))
    starts = itertools.accumulate(sizes, initial=0)
    return [view.sliced(eqn.params["axis"], *cut) for cut in zip(starts, sizes, strict=False)]


def _unstack(eqn: JaxprEqn, view: View) -> list[View]:
    axis = eqn.params["axis"]
    return [_without(view.sliced(axis, index, 1), axis) for index in range(view.shape[axis])]


def _reverse(eqn: JaxprEqn, view: View) -> list[View]:
    for axis in eqn.params["dimensions"]:
        view = view.reversed(axis)
    return [view]


def _convert(eqn: JaxprEqn, view: View) -> list[View]:
    dtype = type_of(eqn.outvars[0]).dtype
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise NeedsFloatError(f"it is cast to {dtype}")
    return [view.replace(dtype=dtype)]


def _reduce_precision(eqn: JaxprEqn, view: View) -> list[View]:
    """`jax.checkpoint` adds these, without losing a bit, to keep XLA from moving casts."""
    if eqn.params["mantissa_bits"] < jnp.finfo(view.dtype).nmant:  # type: ignore[no-untyped-call]
        raise NeedsFloatError
    return [view]


def _without(view: View, *axes: int) -> View:
    return view.keeping(axis for axis in range(len(view.axes)) if axis not in axes)


def _dynamic_slice(site: Site) -> Outcome:
    before = view = site.weight()
    cuts = {}
    for axis, size in enumerate(site.out.shape):
        if size == before.shape[axis]:
            continue
        digits = cuts[axis] = merge(before.axes[axis])
        if size == 0 or (size > 1 and len(digits) > 1):
            raise NeedsFloatError("it cuts across axes that a reshape has merged")
        view = view.with_axis(axis, () if size == 1 else (digits[0]._replace(size=size),))
        if size == 1:
            view = view.noting(indexed=view.notes.indexed + digits)
    if moved := tuple(digit for digit in flat(cuts.values()) if digit.axis is not None):
        within = before.digits_of(axis for axis in range(len(view.axes)) if axis not in cuts)
        view = view.replace(shifted=view.shifted | {digit.axis for digit in moved})
        view = view.noting(rows=view.notes.rows or Rows("dynamic_slice", within, moved))

    def run(held: Held, *starts: jax.Array) -> list[Held]:
        shifts = dict(held.shifts)
        for axis, digits in cuts.items():
            last = before.shape[axis] - view.shape[axis]
            index = jnp.clip(jnp.asarray(starts[axis]).astype(jnp.int32), 0, last)
            for digit in reversed(digits):
                index, value = (index, index) if len(digits) == 1 else divmod(index, digit.size)
                if digit.axis is not None:
                    key = digit.axis - len(view.storage)
                    shifts[key] = shifts.get(key, 0) + value * digit.stride
        return [held._replace(shifts=shifts)]

    return Outcome(run, [view])


def _scale(site: Site) -> Outcome:
    """A product with a scalar, a quotient by one, or a negation."""
    name = site.eqn.primitive.name
    place = int(name == "mul" and site.inputs[0].aval.size == 1)
    others = [atom for index, atom in enumerate(site.inputs) if index != place]
    if any(atom.aval.size != 1 for atom in others):
        raise NeedsFloatError
    view = site.weight(place)
    if site.out.shape != view.shape:
        raise NeedsFloatError

    def run(*operands: Any) -> list[Held]:
        held = operands[place]
        factor = jnp.asarray(-1 if name == "neg" else operands[1 - place], jnp.float32).reshape(())
        factor = 1 / factor if name == "div" else factor
        return [held._replace(scale=factor if held.scale is None else held.scale * factor)]

    return Outcome(run, [view.replace(is_scaled=True, dtype=site.out.dtype)])


def _stop_gradient(site: Site) -> Outcome:
    """The packed matrices are frozen already, but a scalar factor or an adapter is not."""
    return Outcome(lambda held: [lax.stop_gradient(held)], [site.weight()])


def _barrier(site: Site) -> Outcome:
    return Outcome(lambda *operands: lax.optimization_barrier(operands), site.views)


def _stack(site: Site) -> Outcome:
    views = [view for view in site.views if view == site.views[0] and view is not None]
    if len(views) < len(site.views):
        raise NeedsFloatError("the arrays are not all packed alike")
    names = tuple(dict.fromkeys(name for view in views for name in view.names))
    stacked = views[0].stacked(len(views), site.params["axis"]).replace(names=names)
    return Outcome(
        lambda *helds: [jax.tree.map(lambda *leaves: jnp.stack(leaves), *helds)], [stacked]
    )


def _device_put(site: Site) -> Outcome:
    """Fetches weights that are kept in host memory. Their split stays that of the packed leaves."""
    spaces = [type_of(var).memory_space for var in site.eqn.outvars]
    moves = [
        atom.aval.memory_space != space for atom, space in zip(site.inputs, spaces, strict=True)
    ]
    views, devices = site.views, site.params["devices"]

    def run(*operands: Any) -> list[Any]:
        return [
            operand if view and not move else jax.device_put(operand, space if view else device)
            for operand, view, move, space, device in zip(
                operands, views, moves, spaces, devices, strict=True
            )
        ]

    return Outcome(run, views)


# Hints and labels for the float array, which mean nothing to the packed one.
_UNCHANGED = ("copy", "name", "sharding_constraint", "layout_constraint", "pvary")

REARRANGEMENTS = {
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "rev": _reverse,
    "convert_element_type": _convert,
    "reduce_precision": _reduce_precision,
}

RULES = {
    **dict.fromkeys(_UNCHANGED, _viewing(lambda _, view: [view])),
    **{name: _viewing(follow) for name, follow in REARRANGEMENTS.items()},
    "dynamic_slice": _dynamic_slice,
    **dict.fromkeys(("mul", "div", "neg"), _scale),
    "stop_gradient": _stop_gradient,
    "optimization_barrier": _barrier,
    "stack": _stack,
    "device_put": _device_put,
}
