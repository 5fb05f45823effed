"""fp8: e4m3 bytes, packed as int8's are."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.bitfields import BitFields
from jaxq._src.formats.layout import PER_CHANNEL

_MANTISSA_BITS = 3
_LEAST_NORMAL_EXPONENT = -6


class E4m3(BitFields):
    code_dtype = np.dtype(jnp.float8_e4m3fn)
    allows_zeros = False

    def round(self, values: jax.Array) -> jax.Array:
        # Not a cast, which XLA may drop as "excess precision" or round twice, through float16.
        biased = jnp.maximum(values.view(jnp.int32) >> 23 & 255, 127 + _LEAST_NORMAL_EXPONENT)
        step = (biased - _MANTISSA_BITS) << 23
        steps = jnp.round(values * ((254 << 23) - step).view(jnp.float32))
        return jnp.clip(steps * step.view(jnp.float32), self.min_code, self.max_code)

    @property
    def peak_codes(self) -> np.ndarray:
        # The grid repeats with each octave, and a lower octave only loses range.
        return np.geomspace(self.max_code, self.max_code / 2, 17, endpoint=False, dtype=np.float32)

    def pack(self, codes: jax.Array) -> jax.Array:
        return super().pack(codes.astype(self.code_dtype).view(jnp.int8))

    def unpack(self, words: jax.Array) -> jax.Array:
        return super().unpack(words).view(self.code_dtype)

    def unpack_channels(self, words: jax.Array, channels: jax.Array) -> jax.Array:
        return super().unpack_channels(words, channels).view(self.code_dtype)


FP8 = E4m3(
    "fp8",
    tile_k=64,
    tile_words=256,
    min_code=-448,
    max_code=448,
    default_group_size=PER_CHANNEL,
    activations=("fp8",),
)
