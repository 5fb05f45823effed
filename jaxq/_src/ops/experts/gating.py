"""What joins the products with the gate's and the up matrix."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from jaxq._src.ops.fused.unfused import GATES


@dataclasses.dataclass(frozen=True)
class Gating:
    """The fields are `expert_mlp`'s arguments of those names."""

    gate: str
    clamp: tuple[float, float] | None
    interleaved: bool

    @classmethod
    def create(cls, gate: str, clamp: Sequence[float] | None, interleaved: bool) -> Self:
        if not isinstance(gate, str) or gate not in GATES:
            raise ValueError(f"gate must be one of {', '.join(map(repr, GATES))}; got {gate!r}")
        if clamp is None:
            return cls(gate, None, bool(interleaved))
        is_pair = isinstance(clamp, tuple | list) and len(clamp) == 2
        if not is_pair or not all(isinstance(c, numbers.Real) and 0 < c < math.inf for c in clamp):
            raise ValueError(f"clamp must be two positive numbers, (slope, limit); got {clamp!r}")
        if gate != "silu":
            raise ValueError(f"clamp is only for the gate 'silu', not {gate!r}")
        return cls(gate, (float(clamp[0]), float(clamp[1])), bool(interleaved))

    def __call__(self, products: Sequence[jax.Array]) -> jax.Array:
        """Two of [rows, H], or one of [rows, 2 * H] -> [rows, H], computed in float32."""
        a, b = (side.astype(jnp.float32) for side in split_sides(products, self.interleaved))
        if self.clamp is None:
            return (GATES[self.gate](a) * b).astype(products[0].dtype)
        slope, limit = self.clamp
        a, b = jnp.minimum(a, limit), jnp.clip(b, -limit, limit)
        return (a * jax.nn.sigmoid(slope * a) * (b + 1)).astype(products[0].dtype)


def split_sides(products: Sequence[jax.Array], interleaved: bool) -> Sequence[jax.Array]:
    if len(products) == 2:
        return products
    (both,) = products
    if not interleaved:
        return jnp.split(both, 2, axis=-1)
    pairs = both.reshape(both.shape[0], both.shape[1] // 2, 2)
    return pairs[..., 0], pairs[..., 1]
