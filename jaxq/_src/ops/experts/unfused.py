"""What a layer of experts means, as calls of `ragged_dot`, which have every rule of their own."""

import dataclasses

import jax

from jaxq._src.ops.experts.operands import Operands, Options, Projection
from jaxq._src.ops.experts.routing import mix
from jaxq._src.ops.override import use_kernel
from jaxq._src.ops.ragged.api import ragged_dot
from jaxq._src.runtime.meshes import mesh_axes, with_auto_axes


def unfused(operands: Operands, options: Options) -> jax.Array:
    return with_auto_axes(_Unfused(options), split_by_tokens(operands.x), operands)


def split_by_tokens(x: jax.Array) -> jax.P:
    """How a result lies over Explicit axes."""
    *tokens, _ = mesh_axes(jax.typeof(x).sharding.spec, x.ndim)
    return jax.P(*(axes or None for axes in tokens), None)


@dataclasses.dataclass(frozen=True)
class _Unfused:
    """Unlike closures, equal ones share a trace."""

    options: Options

    def __call__(self, operands: Operands) -> jax.Array:
        x, choices, weights, ups, down = operands
        options = self.options

        def network(rows: jax.Array, sizes: jax.Array) -> jax.Array:
            def project(rows: jax.Array, by: Projection) -> jax.Array:
                return ragged_dot(rows, by.qw, sizes, bias=by.bias, activations=options.activations)

            return project(options.gating([project(rows, up) for up in ups]), down)

        with use_kernel(options.kernel):
            return mix(network, down.qw.shape[0], x, choices, weights).astype(options.out_dtype)
