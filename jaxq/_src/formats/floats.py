"""Exact arithmetic on the bits of float32."""

import jax
import jax.numpy as jnp


def power_of_two(exponent: jax.Array) -> jax.Array:
    """For exponents from -126 to 127. -127 gives 0."""
    return ((exponent.astype(jnp.int32) + 127) << 23).view(jnp.float32)


def exponent_of(values: jax.Array) -> jax.Array:
    """floor(log2(|values|)), or -127 for 0."""
    return (values.view(jnp.int32) >> 23 & 255) - 127


def spacing(values: jax.Array, mantissa_bits: int, least_exponent: int) -> jax.Array:
    """The exponent of the step, at `values`, of a narrow float type."""
    return jnp.maximum(exponent_of(values), least_exponent) - mantissa_bits


def round_mantissa(values: jax.Array, mantissa_bits: int, least_exponent: int) -> jax.Array:
    """Rounds as a cast to a narrow float type would, with no upper limit.

    XLA may drop a real cast as "excess precision", or round twice, through float16.
    """
    step = spacing(values, mantissa_bits, least_exponent)
    return jnp.round(values * power_of_two(-step)) * power_of_two(step)


def round_to_half(values: jax.Array) -> jax.Array:
    # Without the barrier XLA may drop a round trip through float16 as "excess precision".
    rounded: jax.Array = jax.lax.optimization_barrier(values.astype(jnp.float16))
    return rounded
