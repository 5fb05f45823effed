"""Reads a `dot_general`: the part that each axis plays, and where its operands came from."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxq._src.accelerate.digits import Digit, Digits, count
from jaxq._src.accelerate.views import View
from jaxq._src.accelerate.walk import Outcome, Site
from jaxq._src.runtime.jaxprs import open_jaxpr, type_of

Pairs = tuple[Sequence[int], Sequence[int]]  # Axes of the left operand, and of the right one.


class Dot(NamedTuple):
    """A product, seen from the weight at `place`. The other operand is x."""

    view: View
    place: int
    contracted: Pairs
    batch: Pairs
    groups: tuple[int, ...] = ()  # The axis of a ragged dot's experts.

    @property
    def free(self) -> list[int]:
        paired = (*self.contracted[self.place], *self.batch[self.place], *self.groups)
        return [axis for axis in range(len(self.view.axes)) if axis not in paired]

    @property
    def inputs(self) -> Digits:
        return self.view.digits_of(self.contracted[self.place])

    @property
    def outputs(self) -> Digits:
        return self.view.digits_of(self.free)

    def merit(self) -> tuple[bool, int]:
        """Of two weights the larger matrix stays packed, unless it is rows that were looked up."""
        k, n = (
            count(digit for digit in digits if digit.axis is not None)
            for digits in (self.inputs, self.outputs)
        )
        size = k * n if min(k, n) > 1 else 0
        return size > 0 and self.view.notes.rows is None, size

    def label_axes(self, x_shape: Sequence[int]) -> tuple[tuple[Digits, ...], ...]:
        """The digits of the axes of x, of the result, and of the tokens.

        A token's digits get a negative axis, which tells them from the weight's. Where the weight
        is only repeated along a batch axis, that too counts as tokens.
        """
        own, other = self.place, 1 - self.place
        pairs = (zip(p[other], p[own], strict=True) for p in (self.contracted, self.batch))
        paired = {x_axis: self.view.axes[axis] for x_axis, axis in itertools.chain(*pairs)}
        x_axes, tokens = [], []
        for axis, size in enumerate(x_shape):
            digits = paired.get(axis, (Digit(None, 0, size),) if size != 1 else ())
            labels = tuple(
                Digit(-1 - axis, place, digit.size) if digit.axis is None else digit
                for place, digit in enumerate(digits)
            )
            x_axes.append(labels)
            if (new := tuple(d for d in labels if d not in digits)) or axis not in paired:
                tokens.append(new)
        of_x = [labels for axis, labels in enumerate(x_axes) if axis not in paired]
        of_weight = [self.view.axes[axis] for axis in self.free]
        free = of_x + of_weight if self.place else of_weight + of_x
        batch = [x_axes[axis] for axis in self.batch[other]]
        return tuple(x_axes), (*batch, *free), tuple(tokens)


def distribute(site: Site) -> Outcome | None:
    """Turns a product with concatenated weights into a product with each, if it is one."""
    for place in (1, 0):
        joined = _producer(site.scope.producers, site.inputs[place])
        if joined is None or joined.primitive.name != "concatenate":
            continue
        views = [site.scope.view_of(part) for part in joined.invars]
        if site.views[1 - place] is None and all(view and not view.notes.rows for view in views):
            return _distribute(site, place, joined)
    return None


def _distribute(site: Site, place: int, joined: JaxprEqn) -> Outcome | None:
    axis, dtype = joined.params["dimension"], site.inputs[place].aval.dtype
    contracted, batch = site.params["dimension_numbers"]
    if axis in batch[place] or site.params["out_sharding"] is not None:
        return None
    ranks = [atom.aval.ndim for atom in site.inputs]
    out_dtype = site.out.dtype

    def multiply(x: jax.Array, part: jax.Array, result: Any) -> jax.Array:
        lhs, rhs = (x, part.astype(dtype)) if place else (part.astype(dtype), x)
        return lax.dot_general(lhs, rhs, (contracted, batch), site.params["precision"], result)

    def each(x: jax.Array, *parts: jax.Array) -> jax.Array:
        if axis in contracted[place]:
            x_axis = contracted[1 - place][list(contracted[place]).index(axis)]
            xs = lax.split(x, [part.shape[axis] for part in parts], x_axis)
            wide = jnp.promote_types(out_dtype, jnp.float32)
            terms = [multiply(*pair, wide) for pair in zip(xs, parts, strict=True)]
            return sum(terms[1:], terms[0]).astype(out_dtype)
        first = ranks[0] - len(contracted[0]) if place else len(batch[0])
        earlier = set(range(axis)) - {*contracted[place], *batch[place]}
        return lax.concatenate([multiply(x, p, out_dtype) for p in parts], first + len(earlier))

    site.read([site.inputs[1 - place], *joined.invars])
    with site.eqn.ctx.manager:
        jaxpr = jax.make_jaxpr(each)(*(atom.aval for atom in site.inputs))
    return Outcome(site.enter(jaxpr, site.views)[0])


def is_one_hot(site: Site, dot: Dot) -> bool:
    """Whether x compares ids with a count along the contracted axis, as `jax.nn.one_hot` does."""
    axes = dot.contracted[1 - dot.place]
    if len(axes) != 1 or dot.batch[0]:
        return False
    producers: Mapping[Var, JaxprEqn] = site.scope.producers
    eqn = _producer(producers, site.inputs[1 - dot.place])
    while eqn is not None and eqn.primitive.name == "jit" and len(eqn.outvars) == 1:
        jaxpr, _ = open_jaxpr(eqn.params["jaxpr"])
        producers = {var: inner for inner in jaxpr.eqns for var in inner.outvars}
        eqn = _producer(producers, jaxpr.outvars[0])
    if eqn is None or eqn.primitive.name != "eq":
        return False
    return any(
        _counts_along(producers, counter, axes[0])
        and type_of(ids).shape[axes[0] :][:1] in ((), (1,))
        for counter, ids in itertools.permutations(eqn.invars)
    )


def _counts_along(producers: Mapping[Var, JaxprEqn], atom: Any, axis: int) -> bool:
    """Whether no two elements along `axis` are equal."""
    eqn = None if isinstance(atom, Literal) else producers.get(atom)
    if eqn is not None and eqn.primitive.name == "broadcast_in_dim":
        kept, source = list(eqn.params["broadcast_dimensions"]), eqn.invars[0]
        is_kept = axis in kept and type_of(source).shape[kept.index(axis)] == atom.aval.shape[axis]
        return is_kept and _counts_along(producers, source, kept.index(axis))
    if eqn is None or eqn.primitive.name != "iota" or eqn.params["dimension"] != axis:
        return False
    return bool(atom.aval.dtype.itemsize >= 4)  # A narrower count may wrap around, or round.


def _producer(producers: Mapping[Var, JaxprEqn], atom: Any) -> JaxprEqn | None:
    """The equation that made `atom`, apart from casts that lose next to nothing."""
    eqn = None if isinstance(atom, Literal) else producers.get(atom)
    if eqn is not None and eqn.primitive.name == "convert_element_type":
        is_wide = jnp.issubdtype(atom.aval.dtype, jnp.floating) and atom.aval.dtype.itemsize > 1
        return _producer(producers, eqn.invars[0]) if is_wide else eqn
    return eqn
