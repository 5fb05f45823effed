"""What must be known of a whole matrix before any of its channels is rounded."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxq._src.formats.layout import PER_CHANNEL, TileFormat, ceil_div, pad_axis
from jaxq._src.formats.levels import OWN_TABLE, TABLE_SIZE
from jaxq._src.quantize.search import divide, in_peaks

# A row's mean square is mostly noise in a matrix of fewer channels than this.
_NOISY_CHANNELS = 32
# Keeps a dead input, whose row is nearly zero, from outweighing the rest of its group.
_ENERGY_FLOOR = 1 / 16
# Trained norms also shrink the inputs that are huge, so a tiny gain does not prove a tiny input.
_GAIN_FLOOR = 1 / 64

_SAMPLE_WEIGHTS = 2**17  # A table of 16 levels gains nothing from more.
_FITTING_STEPS = 24
_OVERSHOOT = 1.8  # Neighbouring levels hold each other back, so plain steps converge slowly.


class Survey(NamedTuple):
    discounts: jax.Array  # [groups, group size, 1]: by how much an input's errors count less.
    table: jax.Array | None  # [16], in a format whose matrices have their own levels.

    def importance(self, unit: jax.Array, codec: TileFormat) -> jax.Array:
        """A guess, without data, at how much each weight's squared error costs the model.

        Large weights matter more, though a coarse grid cannot afford to follow them. So do rows
        that are small in every channel: in the trained model of docs/performance.md, favouring
        them lowers the error of its predictions.
        """
        return (jnp.ones_like(unit) if codec.is_coarse else jnp.abs(unit)) / self.discounts


def as_groups(w: jax.Array, group_size: int) -> jax.Array:
    """[K, N] -> float32 [groups, group size, N]."""
    length = w.shape[0] if group_size == PER_CHANNEL else group_size
    return pad_axis(w, 0, length).reshape(-1, length, w.shape[1]).astype(jnp.float32)


def sum_energy(groups: jax.Array, codec: TileFormat) -> jax.Array:
    """Each input's squares, over the channels. Sums of several runs of channels can be added."""
    unit, _ = in_peaks(groups, codec)
    # A channel that holds NaN must not spoil the others.
    return jnp.square(jnp.where(jnp.isfinite(unit), unit, 0)).sum(axis=2, keepdims=True)


def discounts_from(energy: jax.Array, channels: int, gains: jax.Array | None) -> jax.Array:
    """`gains` [K] are those of the norm that the inputs come from, if they come from one."""
    energy = energy / channels
    relative = divide(energy, energy.mean(axis=1, keepdims=True))
    discounts = jnp.square(relative + _ENERGY_FLOOR + _NOISY_CHANNELS / channels)
    if gains is None:
        return discounts
    gains = jnp.where(jnp.isfinite(gains), gains, 0)
    squares = jnp.square(divide(gains, jnp.abs(gains).max()))
    shares = divide(squares, squares.mean()) + _GAIN_FLOOR
    # Equal gains give exactly 1 here, and so the result of having none.
    shares = jnp.where(shares == shares.max(), 1, shares / shares.max())
    padded = jnp.pad(shares, (0, discounts.size - len(shares)), constant_values=1)
    return discounts / padded.reshape(discounts.shape)


def sample_stride(k: int, n: int) -> int:
    """A table is fitted to the channels `[::stride]`. It is odd, to meet every place in a head."""
    return ceil_div(k * n, _SAMPLE_WEIGHTS) | 1


def fit_table(groups: jax.Array, codec: TileFormat) -> jax.Array:
    """Levels [16] of least squared error: Lloyd's algorithm, in turns with each group's scale."""
    unit, peak = in_peaks(jnp.where(jnp.isfinite(groups), groups, 0), codec)
    # Groups count by their size within their channel, since a sample may miss the large channels.
    shares = jnp.square(divide(peak, jnp.abs(peak).max(axis=0, keepdims=True)))[:, None]

    def improve(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        table, scales = state
        codes = codec.round(divide(unit, scales), table)
        scales = divide(*((codes * a).sum(axis=1, keepdims=True) for a in (unit, codes)))
        members = codes[None] == table.reshape(TABLE_SIZE, 1, 1, 1)
        pulls, masses = (
            jnp.where(members, (shares * scales * a)[None], 0).sum(axis=(1, 2, 3))
            for a in (unit, scales)
        )
        table += _OVERSHOOT * jnp.where(masses > 0, divide(pulls, masses) - table, 0)
        return table / table.max(), scales * table.max()

    start = jnp.asarray(OWN_TABLE.values), jnp.ones_like(shares)
    table: jax.Array = jax.lax.fori_loop(0, _FITTING_STEPS, improve, start)[0]
    return table
