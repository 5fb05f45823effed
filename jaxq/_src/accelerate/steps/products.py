"""`dot_general` and `ragged_dot_general` with a weight, as calls of the kernels."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._src.accelerate.digits import Digits, count, flat, rearrange, select, spread
from jaxq._src.accelerate.held import Held, with_type
from jaxq._src.accelerate.matrices import Matrices
from jaxq._src.accelerate.program import Kind, Step, Use
from jaxq._src.accelerate.steps.dots import Dot, distribute, is_one_hot
from jaxq._src.accelerate.steps.look_ups import one_hot_look_up
from jaxq._src.accelerate.views import NeedsFloatError, View
from jaxq._src.accelerate.walk import Outcome, Site
from jaxq._src.runtime.meshes import vary_with


@dataclasses.dataclass(frozen=True)
class Product:
    """Brings x to [*stack, *tokens, K], calls a kernel, and gives the result the dot's shape."""

    view: View
    place: int  # The weight's, among the operands.
    x_axes: tuple[Digits, ...]
    out_axes: tuple[Digits, ...]
    tokens: tuple[Digits, ...]
    out: Any  # The result's type.
    is_transposed: bool  # Whether it contracts the channels, as a gradient does.
    experts: Digits | None = None  # For a ragged dot.
    precision: Any = None
    reads_all_channels: bool = False  # Even where the view has only some.

    def __call__(self, *operands: Any) -> list[jax.Array]:
        held, x = operands[self.place], operands[1 - self.place]
        return [self._traced_once(held, x, *operands[2:])]

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def _traced_once(self, *operands: Any) -> jax.Array:
        return with_type(self.out, self._multiply, *operands)

    def _multiply(self, held: Held, x: Any, *sizes: jax.Array) -> jax.Array:
        view = self.view
        stack = [(digit,) for digit in view.stack] if self.experts is None else []
        matrices = held.restacked(view, stack if self.experts is None else [self.experts]).matrices
        k_offset, n_offset = (held.offset(view, axis) for axis in (view.k_axis, view.n_axis))
        if count(view.channels) < view.storage[-1] and isinstance(n_offset, int):
            matrices, n_offset = self._narrow(matrices, n_offset)
        k, n = matrices.shape[-2:]
        sides = [(view.inputs, k_offset, k), (view.channels, n_offset, n)]
        (inputs, *into), (outputs, offset, _) = sides[::-1] if self.is_transposed else sides

        x = jnp.asarray(x)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            x = x.astype(self.out.dtype)
        rows = [*stack, *([flat(self.tokens)] if stack else self.tokens)]
        x = spread(rearrange(x, self.x_axes, [*rows, inputs]), inputs, *into)

        summed = [axis for axis, (digit,) in enumerate(stack) if digit not in flat(self.out_axes)]
        dtype = jnp.dtype(jnp.float32) if summed or view.is_scaled else self.out.dtype
        y = self._call(matrices, x, sizes, dtype)
        y = select(y, y.ndim - 1, outputs, offset)
        if summed:
            y, rows = y.sum(summed), [row for axis, row in enumerate(rows) if axis not in summed]
        return rearrange(held.scaled(y, self.out.dtype), [*rows, outputs], self.out_axes)

    def _narrow(self, matrices: Matrices, offset: int) -> tuple[Matrices, int]:
        if self.reads_all_channels:
            return matrices, offset
        reaches = [digit.stride * (digit.size - 1) for digit in self.view.channels]
        start = offset + sum(min(reach, 0) for reach in reaches)
        matrices, first = matrices.around_channels(start, start + sum(map(abs, reaches)) + 1)
        return matrices, offset - first

    def _call(self, matrices: Matrices, x: jax.Array, sizes: Sequence[Any], dtype: Any) -> Any:
        def kernel(x: jax.Array, dtype: Any) -> jax.Array:
            if self.experts is not None:
                return matrices.ragged_dot(x, sizes[0], dtype, self.precision)
            return matrices.matmul(x, dtype)

        if not self.is_transposed:
            return kernel(x, dtype)
        zeros = jnp.zeros((*x.shape[:-1], matrices.shape[-2]), dtype)
        zeros, x = vary_with((zeros, x), matrices)
        return jax.vjp(functools.partial(kernel, dtype=x.dtype), zeros)[1](x)[0]


def _dot_general(site: Site) -> Outcome:
    if (outcome := distribute(site)) is not None:
        return outcome
    contracted, batch = site.params["dimension_numbers"]
    dots = [Dot(view, place, contracted, batch) for place, view in enumerate(site.views) if view]
    if not dots:
        raise NeedsFloatError
    dot = max(dots, key=Dot.merit) if len(dots) > 1 else dots[0]
    site.weight(dot.place)
    if is_one_hot(site, dot) and (outcome := one_hot_look_up(site, dot)) is not None:
        return outcome
    return Outcome(_plan(site, dot, Kind.MATMUL))


def _ragged_dot_general(site: Site) -> Outcome:
    numbers = site.params["ragged_dot_dimension_numbers"]
    contracted, batch = numbers.dot_dimension_numbers
    is_plain = site.inputs[0].aval.ndim == 2 and len(numbers.rhs_group_dimensions) == 1
    if not is_plain or batch[0] or site.params["group_offset"] is not None:
        raise NeedsFloatError("it is not a product of rows with a stack of experts")
    view = site.weight(1)
    dot = Dot(view, 1, contracted, batch, tuple(numbers.rhs_group_dimensions))
    experts = view.digits_of(dot.groups)
    if view.packing and set(experts) != set(view.stack):
        raise NeedsFloatError("its experts are not the stack that it was packed as")
    product = _plan(site, dot, Kind.RAGGED)
    precision = site.params["precision"]
    if precision is not None and not isinstance(precision, tuple):  # An algorithm of XLA's.
        precision = jax.lax.Precision.HIGHEST
    return Outcome(dataclasses.replace(product, experts=experts, precision=precision))


def _plan(site: Site, dot: Dot, kind: Kind) -> Product:
    view, x = dot.view, site.inputs[1 - dot.place].aval
    if not jnp.issubdtype(site.out.dtype, jnp.floating):
        raise NeedsFloatError(f"its result is {site.out.dtype}")
    if not view.packing and not dot.merit()[1]:
        raise NeedsFloatError("it is not multiplied as a matrix")
    is_transposed = view.packing is not None and _is_transposed(site, dot)
    x_axes, out_axes, tokens = dot.label_axes(x.shape)
    rows = jax.ShapeDtypeStruct((count(flat(tokens)), count(dot.inputs)), x.dtype)
    kind = Kind.GRADIENT if is_transposed else kind
    site.uses.append(Use(view, kind, site.eqn.primitive.name, dot.inputs, dot.outputs, rows))
    return Product(view, dot.place, x_axes, out_axes, tokens, site.out, is_transposed)


def _is_transposed(site: Site, dot: Dot) -> bool:
    """Raises unless a kernel has this product. A stack's digits may play any part in it."""
    view = dot.view

    def fits(inputs: Digits, outputs: Digits) -> bool:
        return set(inputs) <= set(dot.inputs) and set(outputs) <= set(dot.outputs)

    if any(digit.axis is None for digit in dot.inputs + dot.outputs):
        raise NeedsFloatError("it is repeated along an axis of its matrices")
    if fits(view.inputs, view.channels):
        return False
    if site.is_backward and fits(view.channels, view.inputs):
        return True
    raise NeedsFloatError("it is contracted along other axes than it was packed for")


def share_products(steps: list[Step]) -> None:
    """Slices of one matrix that multiply one x, as those of a fused q, k and v do, share a call.

    Each multiplies the whole matrix and slices the result, and XLA merges the equal calls. Slicing
    the packed weights instead would copy them.
    """
    groups = collections.defaultdict(list)
    for step in steps:
        if isinstance(product := step.run, Product):
            view, x = product.view, step.inputs[1 - product.place]
            if view.packing and count(view.channels) < view.storage[-1]:
                groups[id(x), view.names, view.offsets[:-1]].append((step, product))
    for group in groups.values():
        views = [product.view for _, product in group]
        if 2 * sum(count(view.channels) for view in views) > views[0].storage[-1]:
            for step, product in group:
                step.run = dataclasses.replace(product, reads_all_channels=True)


RULES = {"dot_general": _dot_general, "ragged_dot_general": _ragged_dot_general}
