"""A product with one packed matrix, whether `fn` wrote it as a dot or called `jaxq.matmul`."""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq._src.accelerate.digits import (
    CACHE_SIZE,
    Digit,
    count,
    flat,
    is_run,
    rearrange,
    regroup,
    whole,
)
from jaxq._src.accelerate.fusion.graph import epsilon
from jaxq._src.accelerate.matrices import FusionKind, PackedMatrices
from jaxq._src.accelerate.program import Step
from jaxq._src.accelerate.steps.products import Product
from jaxq._src.accelerate.views import View
from jaxq._src.array.qarray import QArray
from jaxq._src.formats.activations import FLOAT
from jaxq._src.ops.matmul.primitive import MATMUL
from jaxq._src.ops.override import AUTO, forced_kernel


class Projection(NamedTuple):
    step: Step
    x: Any
    weights: Any  # The variable of a view, or a QArray of variables.
    bias: Any
    product: Product | None  # None for `jaxq.matmul`.
    kind: FusionKind
    result: View  # Of the product [tokens, N] with the whole matrix.

    @property
    def tokens(self) -> int:
        return self.result.storage[0]

    @property
    def k(self) -> int:
        return math.prod(self.x.aval.shape) // self.tokens

    @property
    def precision(self) -> float:
        return max(epsilon(self.x.aval.dtype), epsilon(self.result.dtype))

    @property
    def reads_rows(self) -> bool:
        """Whether x is [tokens, K], but for a reshape."""
        if (product := self.product) is None:
            return True
        return flat(product.x_axes) == flat(product.tokens) + product.view.inputs

    def rows(self, x: jax.Array) -> jax.Array:
        """x as [*tokens, K]. The tokens keep their axes, so that a mesh may split each."""
        if self.product and not self.reads_rows:
            x = rearrange(x, self.product.x_axes, [*self.product.tokens, self.product.view.inputs])
        cuts = (axis for axis in range(x.ndim) if math.prod(x.shape[axis:]) == self.k)
        tokens = (self.tokens,) if (cut := max(cuts, default=None)) is None else x.shape[:cut]
        return jax.lax.reshape(x, (*tokens, self.k))

    def identify(self, weights: Any) -> Hashable:
        """Equal for the projections that read one matrix, given their `weights`' values."""
        layer = self.product and self.product.view.offsets[:-2]
        return layer, *map(id, jax.tree.leaves(weights))

    def matrix(self, weights: Any) -> QArray:
        qw: QArray = weights
        return weights.restacked(self.product.view, []).matrices.qw if self.product else qw


def as_projection(step: Step) -> Projection | None:
    """None unless the step is a product that a fused call can make."""
    if step.floats:
        return None
    if isinstance(step.run, Product):
        x = step.inputs[1 - step.run.place]
        is_plain = forced_kernel() == AUTO and _suits(x.aval, step.run.out)
        return _of_product(step, step.run) if is_plain else None
    if step.eqn.primitive.name == MATMUL and _suits(step.inputs[0].aval, step.outputs[0].aval):
        return _of_matmul(step)
    return None


def _suits(*avals: Any) -> bool:
    return all(
        epsilon(aval.dtype)
        and all(isinstance(size, int) and size > 0 for size in aval.shape)
        and not aval.sharding.mesh.explicit_axes
        for aval in avals
    )


def _of_product(step: Step, product: Product) -> Projection | None:
    view = product.view
    if not view.packing or view.packing.kind is None or not (result := _result_of(product)):
        return None
    x, weights = step.inputs[1 - product.place], step.inputs[product.place]
    result = result.replace(names=view.names)
    return Projection(step, x, weights, None, product, view.packing.kind, result)


@functools.lru_cache(CACHE_SIZE)
def _result_of(product: Product) -> View | None:
    view, tokens = product.view, flat(product.tokens)
    if product.experts is not None:
        return None
    if view.stack or view.is_scaled or product.is_transposed or view.n_axis in view.shifted:
        return None
    if count(view.inputs) < view.storage[-2] or not is_run(view.inputs + view.channels):
        return None
    renamed = {digit: digit._replace(axis=1) for digit in view.channels}
    renamed |= {d: Digit(0, count(tokens[i + 1 :]), d.size) for i, d in enumerate(tokens)}
    axes = tuple(tuple(renamed[digit] for digit in digits) for digits in product.out_axes)
    storage, offsets = (count(tokens), view.storage[-1]), (0, view.offsets[-1])
    return View((), storage, axes, offsets, product.out.dtype)


def _of_matmul(step: Step) -> Projection | None:
    tree, options, out = step.eqn.params["tree"], step.eqn.params["options"], step.outputs[0].aval
    operands, qw = tree.unflatten(step.inputs), tree.unflatten(a.aval for a in step.inputs).qw
    kind = PackedMatrices(qw, None if options.activations == FLOAT else options.activations).kind
    is_plain = options.kernel == AUTO and not options.transposed
    if not is_plain or kind is None or qw.ndim > 2:
        return None
    k, n = qw.shape
    tokens = math.prod(out.shape[:-1])
    axes = regroup(whole(0, tokens) + whole(1, n), out.shape)
    assert axes is not None
    result = View((f"{qw.format}[{k}, {n}]",), (tokens, n), axes, (0, 0), np.dtype(out.dtype))
    return Projection(step, operands.x, operands.qw, operands.bias, None, kind, result)
