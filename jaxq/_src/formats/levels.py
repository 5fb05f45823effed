"""What a format's packed fields mean.

A code is a level's value: what a weight is, before its zero and scale. Methods take the `table`
of a format whose matrices have their own, float32 [*stack, 16] for values [*stack, ...].
"""

import abc
import dataclasses
import itertools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.floats import power_of_two, round_mantissa, spacing

TABLE_SIZE = 16
E2M1_SIGN = 8  # The bit of a field.
_CANDIDATES = 17

Table = jax.Array | None


@dataclasses.dataclass(frozen=True)
class Search:
    """What the search for a group's scale tries."""

    usual_peak: float  # The code of the largest weight in plain rounding, which it must beat.
    peaks: tuple[float, ...]  # Other codes for that weight.
    steps: tuple[float, ...] = ()  # With zeros: into how many steps to cut the group's range.

    @classmethod
    def between(
        cls, usual_peak: float, peaks: tuple[float, float], steps: tuple[float, float] | None = None
    ) -> Self:
        def spread(ends: tuple[float, float]) -> tuple[float, ...]:
            return tuple(np.linspace(*ends, _CANDIDATES).tolist())

        return cls(usual_peak, spread(peaks), () if steps is None else spread(steps))


class Levels(abc.ABC):
    low: float
    high: float

    dtype: ClassVar[np.dtype]  # Of codes.
    has_own_table: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def count(self) -> int: ...

    @property
    def allows_zeros(self) -> bool:
        return False

    @property
    def is_lopsided(self) -> bool:
        """Whether a scale's sign should put the group's largest weight on one side."""
        return self.low != -self.high

    @property
    @abc.abstractmethod
    def search(self) -> Search: ...

    @abc.abstractmethod
    def round(self, values: jax.Array, table: Table) -> jax.Array:
        """The nearest codes to float32 values, as float32."""

    @abc.abstractmethod
    def around(self, values: jax.Array, table: Table) -> tuple[jax.Array, jax.Array]:
        """The nearest codes at or below and above, or twice the end that a value lies beyond."""

    @abc.abstractmethod
    def encode(self, codes: jax.Array, table: Table) -> jax.Array:
        """The int8 fields of valid codes, of any dtype."""

    @abc.abstractmethod
    def decode(self, fields: jax.Array, table: Table) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class Integers(Levels):
    low: int
    high: int

    dtype = np.dtype(np.int8)

    @classmethod
    def of(cls, bits: int) -> Self:
        """In two's complement."""
        return cls(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    @property
    def count(self) -> int:
        return self.high - self.low + 1

    @property
    def allows_zeros(self) -> bool:
        return self.count > 3

    @property
    def search(self) -> Search:
        steps = self.high - self.low
        return Search.between(self.high, (self.low - 1, self.low + 1), (steps - 0.5, steps + 1.5))

    def round(self, values: jax.Array, table: Table) -> jax.Array:
        return jnp.clip(jnp.round(values), self.low, self.high)

    def around(self, values: jax.Array, table: Table) -> tuple[jax.Array, jax.Array]:
        return self.round(jnp.floor(values), None), self.round(jnp.floor(values) + 1, None)

    def encode(self, codes: jax.Array, table: Table) -> jax.Array:
        return codes.astype(jnp.int8)

    def decode(self, fields: jax.Array, table: Table) -> jax.Array:
        return fields


class _E4m3(Levels):
    low, high, count = -448, 448, 253
    dtype = np.dtype(jnp.float8_e4m3fn)

    _FLOAT = 3, -6  # The mantissa's bits, and the least normal exponent.

    @property
    def search(self) -> Search:
        # The grid repeats with each octave, and a lower octave only loses range.
        peaks = np.geomspace(self.high, self.high / 2, _CANDIDATES, endpoint=False)
        return Search(self.high, tuple(peaks.tolist()))

    def round(self, values: jax.Array, table: Table) -> jax.Array:
        return jnp.clip(round_mantissa(values, *self._FLOAT), self.low, self.high)

    def around(self, values: jax.Array, table: Table) -> tuple[jax.Array, jax.Array]:
        exponent = spacing(values, *self._FLOAT)
        step = power_of_two(exponent)
        below = jnp.floor(values * power_of_two(-exponent)) * step
        return jnp.clip(below, self.low, self.high), jnp.clip(below + step, self.low, self.high)

    def encode(self, codes: jax.Array, table: Table) -> jax.Array:
        return codes.astype(self.dtype).view(jnp.int8)

    def decode(self, fields: jax.Array, table: Table) -> jax.Array:
        return fields.view(self.dtype)


class LookedUp(Levels):
    """A field is an index into 16 values. Integer codes are taken to be such indices."""

    count = TABLE_SIZE
    dtype = np.dtype(np.float32)

    def __init__(self, values: list[float]) -> None:
        self.values = np.array(values, np.float32)
        self.low, self.high = min(values), max(values)

    @property
    def search(self) -> Search:
        return Search.between(self.high, (0.8 * self.high, 1.28 * self.high))

    def round(self, values: jax.Array, table: Table) -> jax.Array:
        levels = self._entries(table, values.ndim, ordered=True)
        codes = jnp.broadcast_to(levels[0], values.shape)
        for lower, upper in itertools.pairwise(levels):
            codes = jnp.where(values > (lower + upper) / 2, upper, codes)
        return codes

    def around(self, values: jax.Array, table: Table) -> tuple[jax.Array, jax.Array]:
        levels = self._entries(table, values.ndim, ordered=True)
        below = above = jnp.broadcast_to(levels[0], values.shape)
        for level, following in zip(levels, [*levels[1:], levels[-1]], strict=True):
            reached = values >= level
            below, above = jnp.where(reached, level, below), jnp.where(reached, following, above)
        return below, above

    def encode(self, codes: jax.Array, table: Table) -> jax.Array:
        if jnp.issubdtype(codes.dtype, jnp.integer):
            return codes.astype(jnp.int8)
        codes, fields = codes.astype(jnp.float32), jnp.zeros(codes.shape, jnp.int8)
        for index, level in reversed(list(enumerate(self._entries(table, codes.ndim)))):
            fields = jnp.where(codes == level, np.int8(index), fields)
        return fields

    def decode(self, fields: jax.Array, table: Table) -> jax.Array:
        # Selects, a bit at a time, fuse with what follows and shard freely. A gather does neither.
        levels = self._entries(table, fields.ndim)
        for bit in (1, 2, 4, 8):
            pairs = zip(levels[::2], levels[1::2], strict=True)
            levels = [jnp.where(fields & bit == 0, clear, set_) for clear, set_ in pairs]
        codes: jax.Array = levels[0]
        return codes

    def _entries(self, table: Table, rank: int, ordered: bool = False) -> list[Any]:
        """Each level, ready to broadcast against an array of `rank` axes."""
        if table is None:
            assert not self.has_own_table
            return list(np.sort(self.values) if ordered else self.values)
        levels = jnp.unstack(jnp.sort(table) if ordered else table, axis=-1)
        return [level.reshape(level.shape + (1,) * (rank - level.ndim)) for level in levels]


class _OwnTable(LookedUp):
    """`values` is where fitting starts. A fitted table keeps its largest level at 1."""

    has_own_table = True
    is_lopsided = True


class _E2m1(LookedUp):
    def round(self, values: jax.Array, table: Table) -> jax.Array:
        return jnp.clip(round_mantissa(values, 1, 0), self.low, self.high)

    def encode(self, codes: jax.Array, table: Table) -> jax.Array:
        if jnp.issubdtype(codes.dtype, jnp.integer):
            return codes.astype(jnp.int8)
        codes = codes.astype(jnp.float32)
        sizes = super().encode(jnp.abs(codes), None)
        return jnp.where(jnp.signbit(codes), sizes | E2M1_SIGN, sizes)


E4M3 = _E4m3()
E2M1 = _E2m1([sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)])
# QLoRA's quantiles of the normal distribution, as bitsandbytes rounds them.
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]
NORMAL_FLOAT, OWN_TABLE = LookedUp(_NF4), _OwnTable(_NF4)
