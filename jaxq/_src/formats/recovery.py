"""Recovers a matrix's table and its tensor's scale from the plain floats of `to_codes`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.levels import E4M3, TABLE_SIZE

# One e4m3 value for each mantissa, as large as it can be.
_PEAKS = np.array([256, 288, 320, 352, 384, 416, 448, 240], np.float32)
# A quotient may be this many steps of float32 from the factor that gave a rounded product.
_NUDGES = np.array([0, -1, 1, -2, 2, -3, 3], np.int32)
_TOLERANCE = 2.0**-21  # For products that were rounded in some other way.


@jax.jit
def distinct_values(codes: jax.Array) -> jax.Array:
    """[..., K, N] -> each matrix's 16 least values, [..., 16], with the last one repeated."""
    codes = codes.astype(jnp.float32)

    def advance(level: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        following = jnp.where(codes > level[..., None, None], codes, jnp.inf).min(axis=(-2, -1))
        return jnp.where(following == jnp.inf, level, following), level

    _, levels = jax.lax.scan(advance, jnp.nanmin(codes, axis=(-2, -1)), length=TABLE_SIZE)
    return jnp.moveaxis(levels, 0, -1)


@jax.jit
def factor_e4m3(scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """float32 [..., groups, N] -> e4m3 values of that shape, and a float [..., N] for each channel.

    The values are NaN in a channel that has no such factors.
    """
    peak = jnp.abs(scales).max(axis=-2, keepdims=True)

    def try_factor(best: tuple[jax.Array, jax.Array], guess: tuple[jax.Array, jax.Array]) -> Any:
        peak_code, nudge = guess
        factor = ((peak / peak_code).view(jnp.int32) + nudge).view(jnp.float32)
        misses = jnp.abs(E4M3.round(scales / factor, None) * factor - scales)
        error = jnp.where(scales == 0, 0, misses / jnp.abs(scales)).max(axis=-2, keepdims=True)
        wins = (error < best[0]) & (peak > 0)
        return (jnp.where(wins, error, best[0]), jnp.where(wins, factor, best[1])), None

    guesses = jnp.tile(_PEAKS, len(_NUDGES)), jnp.repeat(_NUDGES, len(_PEAKS))
    start = jnp.where(peak == 0, 0, jnp.full_like(peak, jnp.inf)), jnp.ones_like(peak)
    (error, factor), _ = jax.lax.scan(try_factor, start, guesses)
    values = jnp.where(error <= _TOLERANCE, E4M3.round(scales / factor, None), jnp.nan)
    return values, factor[..., 0, :]
