"""The types that activations can be quantized to. cc/activations.h has the same arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats import FORMATS, FP8
from jaxq._src.formats.layout import Format
from jaxq._src.runtime.meshes import MeshAxes

FLOAT = "float"  # What the primitive and the handlers call activations that stay as they are.

_LARGEST_CODES = {"int8": 127, "int16": 32767, "int4": 7, "fp8": 448}
_LEAST_PEAK = np.float32(2.0**-110)  # Keeps a scale and its reciprocal finite and normal.


def check_activations(activations: object, codec: Format, origin: str | None = None) -> None:
    """Raises unless they suit the weights. `origin` names what in the call asked for them."""
    if activations is None or (isinstance(activations, str) and activations in codec.activations):
        return
    pairs = "; ".join(
        f"{name} weights take {', '.join(map(repr, format.activations)) or 'none'}"
        for name, format in FORMATS.items()
    )
    origin = origin or f"activations={activations!r}"
    raise ValueError(f"{origin} cannot be used with {codec.name} weights. The valid pairs: {pairs}")


def quantize_groups(
    groups: jax.Array, activations: str, split_over: MeshAxes = ()
) -> tuple[jax.Array, jax.Array]:
    """Floats [..., group size] -> codes of that shape and scales [..., 1], both in float32.

    The devices along `split_over` each hold a part of every group.
    """
    groups = groups.astype(jnp.float32)
    largest = np.float32(_LARGEST_CODES[activations])
    # As integers, magnitudes keep their order and NaN is the largest, on every back end.
    peak = (groups.view(jnp.int32) & 0x7FFFFFFF).max(axis=-1, keepdims=True)
    if split_over:
        peak = jax.lax.pmax(peak, split_over)
    peak = jnp.maximum(peak, _LEAST_PEAK.view(np.int32)).view(jnp.float32)
    steps = groups * _divide_exactly(largest, peak)
    return FP8.round(steps) if activations == "fp8" else jnp.round(steps), peak / largest


def _divide_exactly(dividend: np.float32, divisors: jax.Array) -> jax.Array:
    """The correctly rounded quotient of positive numbers, by long division of their mantissas.

    XLA's division is approximate on GPUs and TPUs, and its last bit decides codes near a tie.
    """
    top, bottom = jnp.asarray(dividend).view(jnp.int32), divisors.view(jnp.int32)
    remainder, divisor = (bits & 0x7FFFFF | 0x800000 for bits in (top, bottom))
    quotient = jnp.zeros_like(divisor)
    steps, step_bits = 4, 7
    for _ in range(steps):
        digit, remainder = jnp.divmod(remainder << step_bits, divisor)
        quotient = (quotient << step_bits) + digit
    rounded = (quotient | jnp.minimum(remainder, 1)).astype(jnp.float32)
    exponent = (top >> 23) - (bottom >> 23) - steps * step_bits
    return (rounded.view(jnp.int32) + (exponent << 23)).view(jnp.float32)
